/* The libuv shell, on real loopback sockets. */
#include "proto/net/net.h"
#include "tests/unit/testing.h"

static int opened, lost;

static void count_opened(void *owner UNUSED)
{
    opened++;
}

static int refuse_frame(void *owner UNUSED, const struct frame *frame, struct error *error)
{
    return frame_unexpected(frame, error);
}

static void count_lost(void *owner UNUSED, enum loss loss UNUSED, const char *reason UNUSED)
{
    lost++;
}

static const struct channel_handler handler = {
    .opened = count_opened, .receive = refuse_frame, .lost = count_lost};

static void accept_channel(struct listener *listener UNUSED, struct channel *channel)
{
    channel_start(channel, SIDE_SERVER, NULL, &handler, NULL);
}

static void a_loop_stops_with_several_connections_open(void **state UNUSED)
{
    struct net net;
    struct error error;
    struct address address;
    struct listener tcp = {.net = &net, .accepted = accept_channel}, local = tcp;
    assert_int_equal(net_init(&net, &error), 0);
    assert_int_equal(address_parse(&address, "127.0.0.1:0", &error), 0);
    assert_int_equal(net_listen(&tcp, &address, &error), 0);
    assert_int_equal(net_listen_locally(&local, &error), 0);
    const char *targets[] = {tcp.address, local.address, tcp.address};
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        assert_int_equal(address_parse(&address, targets[i], &error), 0);
        channel_start(net_dial(&net, &address, -1), SIDE_CLIENT, NULL, &handler, NULL);
    }
    net_leave(&net);
    while (opened < 6 && lost == 0)
        uv_run(&net.loop, UV_RUN_ONCE);
    net_stop(&net);
    net_free(&net);
    assert_int_equal(opened, 6);
    assert_int_equal(lost, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_loop_stops_with_several_connections_open)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

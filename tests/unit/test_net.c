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

#define FLOOD_FRAMES 50

static struct channel *quiet_end;
static int flood_frames, flood_frames_before_quiet;

/* Each frame of the flood takes a whole turn, and the first makes the other connection speak. */
static int take_slowly(void *owner UNUSED, const struct frame *frame, struct error *error UNUSED)
{
    if (frame->type == MESSAGE_QUERY) {
        flood_frames_before_quiet = flood_frames;
        return 0;
    }
    if (flood_frames++ == 0)
        channel_send(quiet_end, &((Pb__Query)PB__QUERY__INIT).base);
    uv_sleep(2);
    return 0;
}

static void accept_slowly(struct listener *listener UNUSED, struct channel *channel)
{
    static const struct channel_handler slow = {.receive = take_slowly, .lost = count_lost};
    channel_start(channel, SIDE_SERVER, NULL, &slow, NULL);
}

static void a_flood_starves_no_other_connection_and_loses_no_frame(void **state UNUSED)
{
    struct net net;
    struct error error;
    struct address address;
    struct listener tcp = {.net = &net, .accepted = accept_slowly};
    opened = lost = 0;
    assert_int_equal(net_init(&net, &error), 0);
    assert_int_equal(address_parse(&address, "127.0.0.1:0", &error), 0);
    assert_int_equal(net_listen(&tcp, &address, &error), 0);
    assert_int_equal(address_parse(&address, tcp.address, &error), 0);
    struct channel *flooder = net_dial(&net, &address, -1);
    quiet_end = net_dial(&net, &address, -1);
    channel_start(flooder, SIDE_CLIENT, NULL, &handler, NULL);
    channel_start(quiet_end, SIDE_CLIENT, NULL, &handler, NULL);
    net_leave(&net);
    while (opened < 2 && lost == 0)
        uv_run(&net.loop, UV_RUN_ONCE);
    for (int i = 0; i < FLOOD_FRAMES; i++)
        channel_send(flooder, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
    channel_close(flooder);
    net_leave(&net);
    while (lost == 0 || flood_frames_before_quiet == 0)
        uv_run(&net.loop, UV_RUN_ONCE);
    net_stop(&net);
    net_free(&net);
    assert_int_equal(flood_frames, FLOOD_FRAMES);
    assert_in_range(flood_frames_before_quiet, 1, FLOOD_FRAMES - 1);
}

#define BULK_BYTES (4 * MIB)
#define KERNEL_BYTES (32 * KIB)

/* A member of the convoy, as on a link of 1 MB/s, with BULK_BYTES to send. Returns its peer. */
static int start_bulk(struct net *net)
{
    static const uint8_t bulk[BULK_BYTES / 16];
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &(int){KERNEL_BYTES}, sizeof(int));
    struct socket *near = socket_of(net, ends[0]);
    assert_non_null(near);
    path_open(&near->path, near->fd, &near->channel);
    near->channel.bytes_per_ms = 1000;
    net_keep_abreast(&near->channel);
    channel_adopt(&near->channel, &handler, NULL);
    socket_connected(near);
    for (size_t sent = 0; sent < BULK_BYTES; sent += sizeof bulk)
        channel_send_copy(&near->channel, &((Pb__Piece)PB__PIECE__INIT).base, bulk, sizeof bulk);
    return ends[1];
}

static size_t drain(int fd)
{
    static uint8_t bytes[64 * KIB];
    size_t total = 0;
    for (ssize_t size; (size = read(fd, bytes, sizeof bytes)) > 0;)
        total += (size_t)size;
    return total;
}

/* As if all had become writable. The loop does not run, so no patience ends. */
static void write_again(struct net *net)
{
    for (struct socket *each = LIST_FIRST(&net->sockets); each; each = LIST_NEXT(each, in_net)) {
        each->blocked = false;
        channel_wake(&each->channel);
    }
    net_leave(net);
}

static void a_convoy_waits_for_its_slowest_but_not_for_ever(void **state UNUSED)
{
    struct net net;
    struct error error;
    assert_int_equal(net_init(&net, &error), 0);
    net.convoy = &(struct convoy){0};
    int fast = start_bulk(&net), slow = start_bulk(&net);
    size_t fast_bytes = 0, slow_bytes = 0;
    for (int turn = 0; turn < 100; turn++) {
        slow_bytes += turn % 10 == 0 ? drain(slow) : 0;
        write_again(&net);
        fast_bytes += drain(fast);
    }
    assert_in_range(slow_bytes, 5 * KERNEL_BYTES, BULK_BYTES / 2);
    assert_in_range(fast_bytes, slow_bytes, slow_bytes + 4 * KERNEL_BYTES);
    assert_true(uv_is_active((uv_handle_t *)&net.convoy_timer));
    while ((fast_bytes += drain(fast)) < BULK_BYTES)
        uv_run(&net.loop, UV_RUN_ONCE);
    while ((slow_bytes += drain(slow)) < BULK_BYTES)
        uv_run(&net.loop, UV_RUN_ONCE);
    net_stop(&net);
    net_free(&net);
    close(fast);
    close(slow);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_loop_stops_with_several_connections_open),
        cmocka_unit_test(a_flood_starves_no_other_connection_and_loses_no_frame),
        cmocka_unit_test(a_convoy_waits_for_its_slowest_but_not_for_ever),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

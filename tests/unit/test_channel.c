/* A channel and its handshake, with the bytes carried by hand. */
#include <sodium.h>

#include "proto/channel.h"
#include "tests/unit/testing.h"

static const struct secret secrets[2] = {{{1}}, {{2}}};

static struct party {
    struct channel channel;
    bool opened, lost, puts_off;
    enum loss loss;
    struct error reason;
    unsigned frames;
    char payload[32];
    uint8_t heard[256]; /* its first bytes */
    size_t heard_size;
} client, server;

static void on_opened(void *owner)
{
    ((struct party *)owner)->opened = true;
}

static int on_frame(void *owner, const struct frame *frame, struct error *error UNUSED)
{
    struct party *party = owner;
    if (party->puts_off)
        return FRAME_LATER;
    party->frames++;
    if (frame->payload_size > 0)
        memcpy(party->payload, frame->payload, min_u64(frame->payload_size, 31));
    return 0;
}

static void on_lost(void *owner, enum loss loss, const char *reason)
{
    struct party *party = owner;
    party->lost = true;
    party->loss = loss;
    error_format(&party->reason, "%s", reason);
}

static void on_change(struct channel *channel UNUSED)
{
}

static void begin(struct party *party, const struct secret *secret)
{
    static const struct channel_handler handler = {
        .opened = on_opened, .receive = on_frame, .lost = on_lost};
    channel_free(&party->channel);
    *party = (struct party){.channel.changed = on_change};
    channel_start(&party->channel, party == &client ? SIDE_CLIENT : SIDE_SERVER, secret, &handler,
                  party);
}

/* A byte at a time. Returns how many it took. */
static size_t feed(struct party *party, const void *bytes, size_t size)
{
    size_t at = 0;
    for (struct iovec input; at < size && (input = channel_input(&party->channel)).iov_len; at++) {
        *(uint8_t *)input.iov_base = ((const uint8_t *)bytes)[at];
        if (party->heard_size < sizeof party->heard)
            party->heard[party->heard_size++] = ((const uint8_t *)bytes)[at];
        channel_received(&party->channel, 1);
        while (channel_dispatch(&party->channel))
            continue;
    }
    return at;
}

static size_t carry(struct party *from, struct party *to, size_t most)
{
    struct iovec parts[CHANNEL_MAX_OUTPUTS];
    if (channel_output(&from->channel, parts) == 0)
        return 0;
    size_t size = feed(to, parts[0].iov_base, min_u64(parts[0].iov_len, most));
    channel_sent(&from->channel, size);
    return size;
}

static void carry_all(void)
{
    while (carry(&client, &server, SIZE_MAX) + carry(&server, &client, SIZE_MAX) > 0)
        continue;
}

static void connect_with(const struct secret *of_client, const struct secret *of_server)
{
    begin(&client, of_client);
    begin(&server, of_server);
    carry_all();
}

static void assert_lost(const struct party *party, enum loss loss, const char *reason)
{
    assert_true(party->lost);
    assert_int_equal(party->loss, loss);
    assert_contains(party->reason.text, reason);
    assert_int_equal(party->frames, 0);
}

/* ---- The handshake */

static void opens_with_the_same_secret_or_none(void **state UNUSED)
{
    connect_with(NULL, NULL);
    assert_true(client.opened && server.opened);
    connect_with(&secrets[0], &secrets[0]);
    assert_true(client.opened && server.opened);
}

static void assert_both_rejected(const char *reason)
{
    assert_false(client.opened || server.opened);
    assert_lost(&client, LOSS_REJECTED, reason);
    assert_lost(&server, LOSS_REJECTED, reason);
}

static void both_ends_learn_what_is_wrong_with_the_secret(void **state UNUSED)
{
    connect_with(&secrets[0], &secrets[1]);
    assert_both_rejected("different secrets");
    connect_with(NULL, &secrets[0]);
    assert_both_rejected("only psd, not its client, has a secret");
    connect_with(&secrets[0], NULL);
    assert_both_rejected("only the client, not psd, has a secret");
}

static void a_recorded_handshake_does_not_open_again(void **state UNUSED)
{
    for (struct party *party = &client; party; party = party == &client ? &server : NULL) {
        connect_with(&secrets[0], &secrets[0]);
        struct party recording = *party;
        assert_null(memmem(recording.heard, recording.heard_size, secrets[0].key, SECRET_BYTES));
        begin(party, &secrets[0]);
        feed(party, recording.heard, recording.heard_size);
        assert_false(party->opened);
        assert_lost(party, LOSS_REJECTED, "different secrets");
    }
}

static void an_echo_does_not_pass_for_a_server(void **state UNUSED)
{
    begin(&client, &secrets[0]);
    for (uint8_t byte = 0; !client.lost; feed(&client, &byte, 1)) {
        struct iovec parts[CHANNEL_MAX_OUTPUTS];
        assert_true(channel_output(&client.channel, parts) > 0);
        byte = *(const uint8_t *)parts[0].iov_base;
        channel_sent(&client.channel, 1);
    }
    assert_lost(&client, LOSS_REJECTED, "different secrets");
}

static void names_both_versions(void **state UNUSED)
{
    begin(&server, NULL);
    feed(&server, "psd\1\2\0\0\0\0\0\0\0\x08\x63", 14);
    assert_lost(&server, LOSS_REJECTED, "and its client 99");
}

static void a_secret_file_reads_alike_however_it_was_saved(void **state UNUSED)
{
    static const char *const texts[] = {"open sesame", "\xEF\xBB\xBFopen sesame\r\n",
                                        "open sesame!", " short \n"};
    struct secret read[COUNT_OF(texts)];
    struct error error;
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        FILE *file = fopen("secret", "we");
        assert_non_null(file);
        fputs(texts[i], file);
        fclose(file);
        assert_int_equal(secret_read(&read[i], "secret", &error), i < 3 ? 0 : -1);
    }
    assert_contains(error.text, "must hold 8 to");
    assert_memory_equal(&read[0], &read[1], sizeof *read);
    assert_memory_not_equal(&read[0], &read[2], sizeof *read);
}

/* ---- Frames */

static void check_nonsense(bool opened, const char *bytes, size_t size, const char *reason)
{
    if (opened)
        connect_with(NULL, NULL);
    else
        begin(&server, &secrets[0]);
    struct iovec input = channel_input(&server.channel);
    memcpy(input.iov_base, bytes, size);
    channel_received(&server.channel, size);
    channel_dispatch(&server.channel);
    assert_lost(&server, LOSS_NONSENSE, reason);
}

static void refuses_nonsense_by_its_first_bytes(void **state UNUSED)
{
    check_nonsense(false, "GET / HTTP/1.1", 14, "speaks HTTP");
    check_nonsense(false, "\x16", 1, "does not speak psd's protocol");
    check_nonsense(false, "psd\x12\0\0\0\0\0\0\0\1", 12, "type 18, which has no place here");
    check_nonsense(false, "psd\1\1\4\0\0\0\0\0\0", 12, "1025 bytes, and the limit is 1024");
    check_nonsense(true, "psd\xFF\0\0\0\0\0\0\0\0", 12, "type 255");
    check_nonsense(true, "psd\4\1\0\1\0\0\0\0\0", 12, "65537 bytes, and the limit is 65536");
    check_nonsense(true, "psd\6\0\0\0\0\1\0\0\0", 12, "Ask frame with 1 bytes");
    check_nonsense(true, "psd\x12\0\0\0\0\xFF\xFF\xFF\xFF", 12, "4294967295 bytes");
    check_nonsense(true, "psd\6\1\0\0\0\0\0\0\0\x08", 13, "malformed Ask header");
}

static void a_frame_that_is_put_off_comes_again_and_stops_the_reading(void **state UNUSED)
{
    connect_with(NULL, NULL);
    server.puts_off = true;
    channel_send_copy(&client.channel, &((Pb__Piece)PB__PIECE__INIT).base, "first", 5);
    channel_send(&client.channel, &((Pb__Ask)PB__ASK__INIT).base);
    carry_all();
    assert_int_equal(channel_backlog_bytes(&client.channel), FRAME_PREFIX_BYTES);
    server.puts_off = false;
    channel_resume(&server.channel);
    channel_dispatch(&server.channel);
    assert_string_equal(server.payload, "first");
    carry_all();
    assert_int_equal(server.frames, 2);
}

static void lent_memory_may_change_after_a_spill(void **state UNUSED)
{
    for (size_t sent = 0; sent < FRAME_PREFIX_BYTES + 8; sent++) {
        char memory[] = "abcd-efgh";
        struct gather gather = {0};
        gather_add(&gather, memory, 4);
        gather_add(&gather, memory + 5, 4);
        connect_with(NULL, NULL);
        channel_send_gather(&client.channel, &((Pb__Piece)PB__PIECE__INIT).base, &gather);
        channel_send(&client.channel, &((Pb__Ask)PB__ASK__INIT).base);
        for (size_t i = 0; i < sent; i++)
            carry(&client, &server, 1);
        channel_spill(&client.channel);
        memset(memory, 'x', sizeof memory);
        carry_all();
        assert_string_equal(server.payload, "abcdefgh");
        assert_int_equal(server.frames, 2);
    }
}

static void a_peer_that_never_reads_is_given_up(void **state UNUSED)
{
    static const char payload[MIB];
    connect_with(NULL, NULL);
    for (int i = 0; i < 70; i++)
        channel_send_copy(&server.channel, &((Pb__Piece)PB__PIECE__INIT).base, payload, MIB);
    assert_true(channel_backlog_bytes(&server.channel) <= MAX_BACKLOG_BYTES);
    channel_dispatch(&server.channel);
    assert_lost(&server, LOSS_BROKEN, "stopped reading");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(opens_with_the_same_secret_or_none),
        cmocka_unit_test(both_ends_learn_what_is_wrong_with_the_secret),
        cmocka_unit_test(a_recorded_handshake_does_not_open_again),
        cmocka_unit_test(an_echo_does_not_pass_for_a_server),
        cmocka_unit_test(names_both_versions),
        scratch_test(a_secret_file_reads_alike_however_it_was_saved),
        cmocka_unit_test(refuses_nonsense_by_its_first_bytes),
        cmocka_unit_test(a_frame_that_is_put_off_comes_again_and_stops_the_reading),
        cmocka_unit_test(lent_memory_may_change_after_a_spill),
        cmocka_unit_test(a_peer_that_never_reads_is_given_up),
    };
    return sodium_init() < 0 || cmocka_run_group_tests(tests, NULL, NULL);
}

/* A channel and its handshake, with the bytes carried by hand. */
#include <openssl/err.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proto/channel.h"
#include "tests/unit/testing.h"

static struct secret secrets[2] = {{.key = {1}}, {.key = {2}}};

static struct party {
    struct channel channel;
    bool opened, lost, puts_off;
    enum loss loss;
    struct error reason;
    unsigned frames;
    char payload[32];
    uint8_t heard[1024]; /* its first bytes */
    size_t heard_size;
    size_t damaged; /* the byte, counted from 1, that is changed on its way here */
} client, server;

/* Where large payloads come from and go to. */
static uint8_t source[MAX_CHUNK_BYTES], arena[MAX_CHUNK_BYTES];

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

static void *to_arena(void *owner UNUSED, const struct frame *frame UNUSED,
                      struct error *error UNUSED)
{
    return arena;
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

static void begin(struct party *party, struct secret *secret)
{
    static const struct channel_handler handler = {
        .opened = on_opened, .route = to_arena, .receive = on_frame, .lost = on_lost};
    channel_free(&party->channel);
    *party = (struct party){.channel.changed = on_change};
    channel_start(&party->channel, party == &client ? SIDE_CLIENT : SIDE_SERVER, secret, &handler,
                  party);
}

/* A byte at a time. Returns how many it took. */
static size_t feed(struct party *party, const void *bytes, size_t size)
{
    size_t at = 0;
    for (struct spans input; at < size && (input = channel_input(&party->channel)).count; at++) {
        *(uint8_t *)input.parts->iov_base = ((const uint8_t *)bytes)[at];
        if (party->heard_size < sizeof party->heard)
            party->heard[party->heard_size] = ((const uint8_t *)bytes)[at];
        if (++party->heard_size == party->damaged)
            *(uint8_t *)input.parts->iov_base ^= 1;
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

static void connect_with(struct secret *of_client, struct secret *of_server)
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

/* Each pass is one round trip. A stranger is not told the lanes. */
static void a_client_may_speak_after_two_round_trips(void **state UNUSED)
{
    for (int stranger = 0; stranger < 2; stranger++) {
        begin(&client, &secrets[stranger]);
        begin(&server, &secrets[0]);
        channel_tell_lanes(&server.channel, 3);
        for (int trip = 0; trip < 2; trip++) {
            assert_false(client.opened);
            carry(&client, &server, SIZE_MAX);
            carry(&server, &client, SIZE_MAX);
        }
        assert_int_equal(client.opened, !stranger);
        assert_int_equal(channel_lanes(&client.channel), stranger ? 0 : 3);
    }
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
        assert_lost(party, LOSS_BROKEN, "handshake was damaged");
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
    struct secret read[COUNT_OF(texts)], *chosen;
    struct error error;
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        FILE *file = fopen("secret", "we");
        assert_non_null(file);
        fputs(texts[i], file);
        fclose(file);
        assert_int_equal(secret_open(&read[i], "secret", SECRET_FOR_CLIENT, &chosen, &error),
                         i < 3 ? 0 : -1);
    }
    assert_contains(error.text, "must hold 8 to");
    assert_memory_equal(read[0].key, read[1].key, SECRET_BYTES);
    assert_memory_not_equal(read[0].key, read[2].key, SECRET_BYTES);
    /* From Python: hashlib.scrypt(b"open sesame", salt=b"psd secret", n=2**14, r=8, p=2) */
    assert_memory_equal(read[0].key, "\x3a\x2f\xee\x5b\x98\xef\x8e\x52", 8);
}

/* ---- Frames */

static void check_nonsense(bool opened, const char *bytes, size_t size, const char *reason)
{
    if (opened)
        connect_with(NULL, NULL);
    else
        begin(&server, &secrets[0]);
    struct spans input = channel_input(&server.channel);
    memcpy(input.parts->iov_base, bytes, size);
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

/* ---- Encryption */

static void send_text(struct party *party, const char *text)
{
    channel_send_copy(&party->channel, &((Pb__Piece)PB__PIECE__INIT).base, text, strlen(text));
}

static bool has_heard(const struct party *party, const char *text)
{
    assert_true(party->heard_size <= sizeof party->heard);
    return memmem(party->heard, party->heard_size, text, strlen(text)) != NULL;
}

static void begin_on_routes(const char *of_client, const char *of_server)
{
    begin(&client, &secrets[0]);
    begin(&server, &secrets[0]);
    snprintf(client.channel.route, ROUTE_BYTES, "%s", of_client);
    snprintf(server.channel.route, ROUTE_BYTES, "%s", of_server);
}

static void only_ends_that_see_one_route_within_the_host_speak_plainly(void **state UNUSED)
{
    static const char *const routes[][2] = {
        {"a b", "a b"}, {"a b", "c d"}, {"a b", ""}, {"", "a b"}, {"", ""}};
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        begin_on_routes(routes[i][0], routes[i][1]);
        carry_all();
        send_text(&client, "a gradient");
        send_text(&server, "a value");
        carry_all();
        assert_string_equal(server.payload, "a gradient");
        assert_string_equal(client.payload, "a value");
        assert_int_equal(has_heard(&server, "a gradient"), i == 0);
        assert_int_equal(has_heard(&client, "a value"), i == 0);
    }
}

/* Somebody on the way shows each end the route that it sees itself, and mends the unkeyed check. */
static void a_forged_route_does_not_turn_the_cipher_off(void **state UNUSED)
{
    begin_on_routes("a b", "a b");
    carry(&client, &server, SIZE_MAX);
    carry(&server, &client, SIZE_MAX);
    struct transcript *said = &server.channel.handshake.said;
    strcpy(said->route, "c d");
    said->plain = true;
    uint8_t input[sizeof *said + KEY_BYTES], check[KEY_BYTES];
    uint8_t *mac = mempcpy(input, said, sizeof *said);
    memcpy(mac, client.channel.handshake.derived.proofs[SIDE_CLIENT], KEY_BYTES);
    assert_true(crypto_sha256(check, input, sizeof input));
    Pb__Proof proof = PB__PROOF__INIT;
    proof.mac = (ProtobufCBinaryData){KEY_BYTES, mac};
    proof.check = (ProtobufCBinaryData){8, check};
    proof.plain = true;
    channel_sent(&client.channel, channel_backlog_bytes(&client.channel));
    channel_send(&client.channel, &proof.base);
    carry_all();
    assert_both_rejected("different secrets");
}

static void a_plain_frame_behind_the_proof_is_not_delivered(void **state UNUSED)
{
    begin_on_routes("", "");
    carry(&client, &server, SIZE_MAX);
    carry(&server, &client, SIZE_MAX);
    send_text(&client, "slipped in");
    size_t size = channel_backlog_bytes(&client.channel);
    memcpy(channel_input(&server.channel).parts->iov_base, client.channel.out.bytes, size);
    channel_received(&server.channel, size);
    while (channel_dispatch(&server.channel))
        continue;
    assert_lost(&server, LOSS_BROKEN, "damaged on the way");
}

/* Before that byte a Hello may be another program's, or another release's. */
#define FIRST_GUARDED_BYTE (FRAME_PREFIX_BYTES + 5)

static void any_changed_byte_breaks_or_stalls_and_is_no_refusal(void **state UNUSED)
{
    for (struct party *party = &client; party; party = party == &client ? &server : NULL) {
        struct party *peer = party == &client ? &server : &client;
        unsigned harmless = 0;
        begin_on_routes("", "");
        channel_tell_lanes(&server.channel, 2);
        carry_all();
        send_text(peer, "a value");
        carry_all();
        for (size_t at = FIRST_GUARDED_BYTE, last = party->heard_size; at <= last; at++) {
            begin_on_routes("", "");
            channel_tell_lanes(&server.channel, 2);
            party->damaged = at;
            carry_all();
            send_text(peer, "a value");
            carry_all();
            assert_int_equal(client.loss, LOSS_BROKEN);
            assert_int_equal(server.loss, LOSS_BROKEN);
            assert_string_equal(party->payload, party->frames ? "a value" : "");
            harmless += party->frames;
        }
        assert_in_range(harmless, 0, 2); /* TLS ignores the version in its one plain record */
    }
}

static void connect_and_lend(struct gather *gather)
{
    connect_with(&secrets[0], &secrets[0]);
    memset(arena, 0, sizeof arena);
    for (size_t i = 0; i < sizeof source; i++)
        source[i] = (uint8_t)(1 + i % 251);
    channel_send_gather(&client.channel, &((Pb__Piece)PB__PIECE__INIT).base, gather);
}

static void nothing_of_a_damaged_record_reaches_the_arena(void **state UNUSED)
{
    struct gather gather = {0};
    gather_add(&gather, source, sizeof source);
    connect_and_lend(&gather);
    server.damaged = server.heard_size + 40 * KIB; /* in the third record of the payload */
    carry_all();
    assert_lost(&server, LOSS_BROKEN, "from it were damaged on the way");
    assert_lost(&client, LOSS_BROKEN, "to it were damaged on the way");
    assert_memory_equal(arena, source, 32 * KIB);
    for (size_t i = 32 * KIB; i < sizeof arena; i++)
        assert_int_equal(arena[i], 0);
}

static void a_record_that_never_ends_is_silence(void **state UNUSED)
{
    connect_with(&secrets[0], &secrets[0]);
    assert_int_equal(channel_count_silence(&server.channel, 100, false), 0);
    server.damaged = server.heard_size + 4; /* the high byte of its length */
    for (int i = 1; i <= 3; i++) {
        send_text(&client, "a heartbeat");
        carry_all();
        assert_int_equal(channel_count_silence(&server.channel, 100, false), 100 * i);
    }
    assert_false(server.lost);
    assert_int_equal(channel_count_silence(&server.channel, 100, true), 0);
}

static void sealed_ranges_of_any_size_survive_a_spill(void **state UNUSED)
{
    static uint8_t expected[sizeof source];
    struct gather gather = {0};
    for (size_t i = 0, at = 0; i < 120; i++) {
        size_t size = i % 16 == 15 ? 30000 + i : 1 + i * 997 % 4500;
        gather_add(&gather, source + at, size);
        at += size + 1;
    }
    struct gather whole = gather;
    connect_and_lend(&gather);
    uint8_t *end = expected;
    for (unsigned i = 0; i < whole.count; i++)
        end = mempcpy(end, whole.parts[i].iov_base, whole.parts[i].iov_len);
    carry(&client, &server, TLS_BATCH_BYTES + 50 * KIB);
    carry(&client, &server, 100);
    assert_true(client.channel.lent.count > 0);
    channel_spill(&client.channel);
    memset(source, 0, sizeof source);
    carry_all();
    assert_int_equal(server.frames, 1);
    assert_memory_equal(arena, expected, whole.size);
    assert_true(client.channel.tls->sealed.capacity <= 3 * TLS_BATCH_BYTES);
}

static void what_waits_in_the_cipher_survives_a_pause_and_a_move(void **state UNUSED)
{
    connect_with(&secrets[0], &secrets[0]);
    server.puts_off = true;
    for (int i = 0; i < 3; i++)
        channel_send_copy(&client.channel, &((Pb__Piece)PB__PIECE__INIT).base, source, 9000);
    struct iovec parts[CHANNEL_MAX_OUTPUTS];
    assert_int_equal(channel_output(&client.channel, parts), 1);
    assert_false(channel_is_drained(&client.channel));
    memcpy(channel_input(&server.channel).parts->iov_base, parts[0].iov_base, parts[0].iov_len);
    channel_received(&server.channel, parts[0].iov_len);
    assert_false(channel_dispatch(&server.channel));
    server.puts_off = false;
    channel_resume(&server.channel);
    assert_true(channel_dispatch(&server.channel));

    struct channel moved = {.changed = on_change};
    channel_move(&moved, &server.channel);
    channel_adopt(&moved, server.channel.handler, &server);
    channel_refuse(&server.channel, false, "this would be in the clear");
    assert_int_equal(channel_output(&server.channel, parts), 0);
    while (channel_dispatch(&moved))
        continue;
    assert_int_equal(server.frames, 3);
    channel_free(&moved);
}

static void a_long_connection_changes_its_key(void **state UNUSED)
{
    connect_with(&secrets[0], &secrets[0]);
    size_t usual = 0, longer = 0;
    for (int i = 0; i <= TLS_RECORDS_PER_KEY; i++) {
        struct iovec parts[CHANNEL_MAX_OUTPUTS];
        send_text(&client, "x");
        channel_output(&client.channel, parts);
        usual = usual ? usual : parts[0].iov_len;
        longer += parts[0].iov_len > usual;
        memcpy(channel_input(&server.channel).parts->iov_base, parts[0].iov_base, parts[0].iov_len);
        channel_received(&server.channel, parts[0].iov_len);
        channel_sent(&client.channel, parts[0].iov_len);
        channel_dispatch(&server.channel);
    }
    assert_int_equal(longer, 1);
    assert_int_equal(server.frames, TLS_RECORDS_PER_KEY + 1);
}

static void the_callers_errors_of_openssl_stay_as_they_were(void **state UNUSED)
{
    uint8_t shared[KEY_BYTES], no_key[KEY_BYTES] = {0};
    ERR_raise(ERR_LIB_USER, 7);
    assert_false(crypto_agree(shared, secrets[0].key, no_key));
    assert_int_equal(ERR_GET_REASON(ERR_get_error()), 7);
    assert_int_equal(ERR_get_error(), 0);
}

static void a_child_encrypts_and_outlives_the_cleanup_of_openssl(void **state UNUSED)
{
    connect_with(&secrets[0], &secrets[0]);
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        connect_with(&secrets[0], &secrets[0]);
        OPENSSL_cleanup();
        send_text(&client, "too late");
        carry_all();
        channel_dispatch(&client.channel);
        _exit(client.opened && strstr(client.reason.text, "exiting") ? 0 : 1);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(opens_with_the_same_secret_or_none),
        cmocka_unit_test(a_client_may_speak_after_two_round_trips),
        cmocka_unit_test(both_ends_learn_what_is_wrong_with_the_secret),
        cmocka_unit_test(a_recorded_handshake_does_not_open_again),
        cmocka_unit_test(an_echo_does_not_pass_for_a_server),
        cmocka_unit_test(names_both_versions),
        scratch_test(a_secret_file_reads_alike_however_it_was_saved),
        cmocka_unit_test(refuses_nonsense_by_its_first_bytes),
        cmocka_unit_test(a_frame_that_is_put_off_comes_again_and_stops_the_reading),
        cmocka_unit_test(lent_memory_may_change_after_a_spill),
        cmocka_unit_test(a_peer_that_never_reads_is_given_up),
        cmocka_unit_test(only_ends_that_see_one_route_within_the_host_speak_plainly),
        cmocka_unit_test(a_forged_route_does_not_turn_the_cipher_off),
        cmocka_unit_test(a_plain_frame_behind_the_proof_is_not_delivered),
        cmocka_unit_test(any_changed_byte_breaks_or_stalls_and_is_no_refusal),
        cmocka_unit_test(nothing_of_a_damaged_record_reaches_the_arena),
        cmocka_unit_test(a_record_that_never_ends_is_silence),
        cmocka_unit_test(sealed_ranges_of_any_size_survive_a_spill),
        cmocka_unit_test(what_waits_in_the_cipher_survives_a_pause_and_a_move),
        cmocka_unit_test(a_long_connection_changes_its_key),
        cmocka_unit_test(the_callers_errors_of_openssl_stay_as_they_were),
        cmocka_unit_test(a_child_encrypts_and_outlives_the_cleanup_of_openssl),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

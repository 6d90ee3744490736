/* A Get, Got, Put or Lead that makes no sense costs its sender the connection, and the simulated
 * job nothing else. */
#include "libworker/core/client_state.h"
#include "psd/job/parts.h"
#include "tests/sim/sim.h"
#include "tests/unit/testing.h"

static void ignore_change(struct channel *channel UNUSED)
{
}

/* A data connection between two frames, or NULL. */
static struct end *find_link(const struct process *process)
{
    for (struct end *end = process->ends; end; end = end->next) {
        const struct channel *channel = &end->channel;
        if (channel->handler && channel->handler->route && !channel->closed && !channel->paused &&
            !channel->frame.header && channel->in.start == channel->in.end)
            return end;
    }
    return NULL;
}

static struct error loss;
static const struct channel_handler *real_handler;

static void note_loss(void *owner, enum loss kind, const char *reason)
{
    assert_int_equal(kind, LOSS_NONSENSE);
    error_format(&loss, "%s", reason);
    real_handler->lost(owner, kind, reason);
}

/* Returns why the connection was closed, or "". The job then has to end with every check. */
static const char *deliver(struct end *end, const ProtobufCMessage *header, size_t size_bytes,
                           unsigned count)
{
    static struct channel_handler spy;
    real_handler = end->channel.handler;
    spy = *real_handler;
    spy.lost = note_loss;
    end->channel.handler = &spy;
    loss.text[0] = '\0';
    focus->harmed = world.garbled = true;
    uint8_t payload[3 * SIM_CHUNK_ELEMENTS * sizeof(float)];
    memset(payload, 0xFF, sizeof payload); /* NaNs */
    struct channel press = {.changed = ignore_change};
    while (count-- > 0)
        channel_send_copy(&press, header, payload, size_bytes);
    wire_inject(end, press.out.bytes, press.out.end);
    channel_free(&press);
    while (scenario_advance())
        continue;
    scenario_end();
    return loss.text;
}

static const char *inject(uint64_t seed, bool at_shard, const ProtobufCMessage *header,
                          size_t size_bytes)
{
    scenario_begin(seed, true);
    focus->spec.steps = 30;
    focus->spec.total_samples = 0;
    struct end *end = NULL;
    while (focus_step() < 5 || !(end = find_link(at_shard ? &world.servers[0]->process
                                                          : trainer_process(focus->trainers[0]))))
        assert_true(scenario_advance());
    return deliver(end, header, size_bytes, 1);
}

static void a_shard_refuses_what_does_not_exist(void **state UNUSED)
{
    Pb__Get get = PB__GET__INIT;
    Pb__Put put = PB__PUT__INIT;
    get.chunk = put.chunk = SIM_CHUNKS;
    assert_contains(inject(0, true, &get.base, 0), "state that does not exist");
    assert_contains(inject(0, true, &put.base, 0), "a chunk that does not exist");
    assert_contains(inject(0, true, &put.base, 4), "a chunk that does not exist");
    put.chunk = 0;
    put.updates = MAX_COUNTER;
    assert_contains(inject(0, true, &put.base, 0), "state that cannot exist");
    assert_contains(inject(0, true, &((Pb__Got)PB__GOT__INIT).base, 4), "unexpected Got");
}

/* The size of the lane's first chunk, and whether its value is awaited, depend on the seed. */
static void a_shard_refuses_wrong_payloads(void **state UNUSED)
{
    Pb__Put put = PB__PUT__INIT;
    put.has_value = true;
    unsigned sizes = 0, numbers = 0, grants = 0;
    for (uint64_t seed = 0; seed < 60; seed++) {
        const char *reason = inject(seed, true, &put.base, SIM_CHUNK_ELEMENTS * sizeof(float));
        sizes += strstr(reason, "bytes for a chunk of") != NULL;
        numbers += strstr(reason, "not finite") != NULL;
        grants += strstr(reason, "still awaits") != NULL;
        assert_true(*reason);
    }
    assert_true(sizes > 0 && numbers > 0 && grants > 0);
}

static void a_worker_refuses_state_that_it_did_not_ask_for(void **state UNUSED)
{
    Pb__Got got = PB__GOT__INIT;
    assert_contains(inject(0, false, &got.base, 0), "not asked for");
    assert_contains(inject(0, false, &got.base, 128), "not asked for");
    got.chunk = SIM_CHUNKS;
    assert_contains(inject(0, false, &got.base, 128), "not asked for");
}

/* The control connection to the last shard, of a worker that has just sent a Claim and Queries. */
static struct end *find_hurried_claim(void)
{
    const struct client *client = focus->trainer_count ? trainer_client(focus->trainers[0]) : NULL;
    if (!client || client->member.phase != PHASE_CLAIMING || !client->joining.lead.has_looked)
        return NULL;
    struct channel *channel = client->controls.listed[world.shard_count - 1].remote.channel;
    return CONTAINER_OF(channel, struct end, channel);
}

/* Or it would make its plan without that shard's state. Shard 0 owes one Lead, and others none. */
static void a_worker_takes_no_lead_for_a_state(void **state UNUSED)
{
    unsigned tried[2] = {0};
    for (uint64_t seed = 0; !tried[0] || !tried[1]; seed++) {
        assert_true(seed < 1000);
        scenario_begin(seed, true);
        struct end *end = NULL;
        while (!end && scenario_advance())
            end = world.sets ? NULL : find_hurried_claim();
        if (!end) {
            scenario_end();
            continue;
        }
        bool alone = world.shard_count == 1;
        tried[alone]++;
        assert_contains(deliver(end, &((Pb__Lead)PB__LEAD__INIT).base, 0, 1 + alone),
                        "unexpected Lead");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_shard_refuses_what_does_not_exist),
        cmocka_unit_test(a_shard_refuses_wrong_payloads),
        cmocka_unit_test(a_worker_refuses_state_that_it_did_not_ask_for),
        cmocka_unit_test(a_worker_takes_no_lead_for_a_state),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

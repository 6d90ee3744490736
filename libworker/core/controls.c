#include "libworker/core/controls.h"

#include <inttypes.h>
#include <string.h>

#define FIRST_BACKOFF_MS 20
#define LONGEST_BACKOFF_MS 500
#define GREETING_TIMEOUT_MS 5000
#define SLICES_PERIOD_MS 100

/* A traced connection begins with this many round trips in a row, while no tensor is in the way. */
#define FIRST_TRIPS 8

bool controls_init(struct controls *controls)
{
    if (!shard_set_init(&controls->shards, controls->config->layout->shard_count))
        return false;
    for (uint32_t i = 0; i < controls->shards.count; i++) {
        controls->listed[i].set = controls;
        controls->listed[i].remote.address = controls->config->addresses[i];
        controls->shards.listed[i] = &controls->listed[i].remote;
    }
    return true;
}

void control_expect(struct control *control, bool expected)
{
    control->set->expected += expected - control->expected;
    control->expected = expected;
}

void control_request(struct control *control, const ProtobufCMessage *message)
{
    control_expect(control, true);
    channel_send(control->remote.channel, message);
}

/* ---- Losing connections */

static void hang_up(struct control *control)
{
    if (control->remote.channel)
        channel_close(control->remote.channel);
    control->remote.channel = NULL;
    control->remote.welcomed = false;
    control_expect(control, false);
    control->awaited.text[0] = '\0';
    control->redial_ms = control->trips = 0;
}

void controls_close(struct controls *controls)
{
    for (uint32_t i = 0; i < controls->shards.count; i++)
        hang_up(&controls->listed[i]);
    controls->ask_slices_ms = controls->timeout_ms = 0;
}

void controls_forget_troubles(struct controls *controls)
{
    for (uint32_t i = 0; i < controls->shards.count; i++) {
        controls->listed[i].backoff_ms = 0;
        controls->listed[i].trouble.text[0] = '\0';
    }
}

/* The first refusal may be of a key that was read before a shard here had made the file. */
static bool advise_on_secret(const struct control *control, struct error *advice)
{
    const struct controls *set = control->set;
    uint32_t first_refusals = set->listed->remote.welcomed ? 0 : set->listed->other_secrets;
    if (control->other_secrets < 2 || first_refusals == 1 || !set->config->secret)
        return false;
    const struct control *to_mend = first_refusals > 0 ? set->listed : control;
    shard_set_advise(&set->shards, &to_mend->remote, set->config->secret, advice);
    return true;
}

/* A worker that has never joined gives up on shards that will not have it. One that has joined
 * outlasts them: somebody has restarted a shard wrongly, and will put that right. */
static void lose(void *owner, enum loss loss, const char *reason)
{
    struct control *control = owner;
    const struct controls *set = control->set;
    const char *address = control->remote.address.text;
    bool joined = set->member->joined, connecting = set->member->phase == PHASE_CONNECTING;
    struct error text;
    control->remote.channel = NULL;
    if (!joined &&
        (loss == LOSS_REJECTED || (loss == LOSS_NONSENSE && !control->remote.welcomed))) {
        error_format(&text, "cannot use %s: %s", address, reason);
        set->hooks.failed(set->hooks.owner, LW_EREFUSED, text.text);
        return;
    }
    control->other_secrets = loss == LOSS_SECRET ? control->other_secrets + 1 : 0;
    bool advises = advise_on_secret(control, &text);
    reason = advises ? text.text : reason;
    if (connecting && advises && strcmp(reason, control->trouble.text) != 0)
        log_warning(set->config->log, "waiting for %s: %s", address, reason);
    else if (connecting && !control->trouble.text[0] && !joined && loss != LOSS_SECRET)
        log_info(set->config->log, "waiting for %s: %s", address, reason);
    if (connecting || set->member->phase == PHASE_LEAVING)
        hang_up(control); /* the others are still to hear how far a leaving worker came */
    else
        set->hooks.lost(set->hooks.owner, control, reason);
    error_format(&control->trouble, "%s", reason);
    control->backoff_ms = (uint32_t)min_u64(
        max_u64(2 * (uint64_t)control->backoff_ms, FIRST_BACKOFF_MS), LONGEST_BACKOFF_MS);
}

/* ---- Frames */

static bool wants_slices(const struct controls *controls)
{
    return controls->config->tracer && controls->config->tracer->slices_came;
}

static void ask_slices(struct control *control)
{
    if (!wants_slices(control->set))
        return;
    Pb__Heartbeat heartbeat = PB__HEARTBEAT__INIT;
    heartbeat.asked_ns = control->set->config->tracer->now_ns();
    channel_send(control->remote.channel, &heartbeat.base);
}

void controls_ask_slices(struct controls *controls)
{
    for (uint32_t i = 0; i < controls->shards.count; i++)
        ask_slices(&controls->listed[i]);
}

static void receive_welcome(struct control *control, const Pb__Welcome *welcome)
{
    struct controls *set = control->set;
    struct error error;
    if (shard_set_welcome(&set->shards, &control->remote, welcome, &error) == 0) {
        if (!set->timeout_ms || welcome->timeout_ms < set->timeout_ms)
            set->timeout_ms = welcome->timeout_ms;
        ask_slices(control);
    } else if (set->member->joined) {
        hang_up(control);
        control->trouble = error;
        control->backoff_ms = LONGEST_BACKOFF_MS;
    } else {
        set->hooks.failed(set->hooks.owner, LW_EREFUSED, error.text);
    }
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct control *control = owner;
    struct controls *set = control->set;
    struct remote *remote = &control->remote;
    if (remote->welcomed == (frame->type == MESSAGE_WELCOME))
        return frame_unexpected(frame, error);
    if (frame->type == MESSAGE_HEARTBEAT) {
        const Pb__Heartbeat *heartbeat = frame->header;
        error_format(&control->awaited, "%s", heartbeat->awaited);
        control->busy = heartbeat->busy;
    }
    if (frame->type == MESSAGE_WELCOME) {
        receive_welcome(control, frame->header);
    } else if (frame->type == MESSAGE_SLICES && wants_slices(set)) {
        struct tracer *tracer = set->config->tracer;
        tracer->slices_came(tracer, remote, frame->header, frame->payload, frame->payload_size);
        if (++control->trips < FIRST_TRIPS)
            ask_slices(control);
    } else if (set->member->worker && shard_set_relay(&set->shards, remote, frame)) {
        set->rosters += frame->type == MESSAGE_ROSTER;
        if (frame->type == MESSAGE_SAVED && remote->saved.persist && remote->failure.text[0])
            log_warning(set->config->log, "the checkpoint of step %" PRIu64 " failed on %s: %s",
                        remote->saved.point.step, remote->address.text, remote->failure.text);
    } else {
        return set->hooks.receive(set->hooks.owner, control, frame, error);
    }
    return 0;
}

static void introduce(void *owner)
{
    struct control *control = owner;
    remote_open(&control->remote, control->set->config->name, control->set->config->job, true);
}

static void pass_drained(void *owner)
{
    const struct control *control = owner;
    control->set->hooks.drained(control->set->hooks.owner, control);
}

static const struct channel_handler handler = {
    .opened = introduce,
    .receive = receive,
    .drained = pass_drained,
    .lost = lose,
};

/* ---- Time */

static uint64_t dial(struct control *control, uint64_t now_ms)
{
    const struct controls *set = control->set;
    struct remote *remote = &control->remote;
    if (!control->redial_ms)
        control->redial_ms = now_ms + control->backoff_ms;
    if (now_ms < control->redial_ms)
        return control->redial_ms;
    remote->channel = set->config->host->dial(set->config->host, &remote->address, DIAL_CONTROL);
    if (remote->channel)
        channel_start(remote->channel, SIDE_CLIENT, set->config->secret, &handler, control);
    else
        set->hooks.failed(set->hooks.owner, LW_ENOMEM, "out of memory");
    return UINT64_MAX;
}

uint64_t controls_poll(struct controls *controls, uint64_t now_ms)
{
    const struct membership *member = controls->member;
    uint64_t due_ms = UINT64_MAX;
    for (uint32_t i = 0; i < controls->shards.count && member->phase == PHASE_CONNECTING; i++) {
        if (!controls->listed[i].remote.channel)
            due_ms = min_u64(due_ms, dial(&controls->listed[i], now_ms));
    }
    /* A shard starts to trace with the first request of a member. */
    if (!wants_slices(controls) || member->phase < PHASE_LINKING || member->phase > PHASE_RUNNING)
        return due_ms;
    if (now_ms >= controls->ask_slices_ms) {
        controls->ask_slices_ms = now_ms + SLICES_PERIOD_MS;
        controls_ask_slices(controls);
    }
    return controls->ask_slices_ms;
}

void controls_tick(struct controls *controls, uint64_t awake_ms, const Pb__Heartbeat *heartbeat)
{
    for (uint32_t i = 0; i < controls->shards.count; i++) {
        struct remote *remote = &controls->listed[i].remote;
        uint64_t limit_ms = remote->welcomed ? remote->timeout_ms : GREETING_TIMEOUT_MS;
        if (remote->channel &&
            channel_count_silence(remote->channel, awake_ms, false) >= limit_ms) {
            struct error reason;
            error_format(&reason, "no answer in %g s", (double)limit_ms / 1000);
            channel_lose(remote->channel, LOSS_BROKEN, reason.text);
        } else if (remote->welcomed) {
            channel_send(remote->channel, &heartbeat->base);
        }
    }
}

#include "libworker/core/controls.h"

#include <inttypes.h>
#include <string.h>

#define FIRST_BACKOFF_MS 20
#define LONGEST_BACKOFF_MS 500
#define PATIENT_DIALS 16
#define DETOUR_TIMEOUT_MS 1000
#define GREETING_TIMEOUT_MS 5000
#define SLICES_PERIOD_MS 100

/* A traced connection begins with this many round trips in a row, while no tensor is in the way. */
#define FIRST_TRIPS 8

bool controls_init(struct controls *controls)
{
    const Pb__Charter *route = controls->routing->route;
    uint32_t count = route ? (uint32_t)route->jobs[0]->n_parts : controls->config->address_count;
    if (!controls->resize(controls, count) || !shard_set_init(&controls->shards, count))
        return false;
    for (uint32_t i = 0; i < count; i++) {
        struct remote *remote = controls->shards.listed[i] = &controls->listed[i].remote;
        controls->listed[i].set = controls;
        if (route)
            remote_follow(remote, route, i);
        else
            remote->address = controls->config->addresses[i];
    }
    return true;
}

int controls_found_set(struct controls *controls, struct error *error)
{
    if (controls->routing->route)
        return routing_lists(controls->routing, &controls->listed->remote);
    int result = controls->founding ? 1 : shard_set_found(&controls->shards, error);
    controls->founding = result > 0;
    return result < 0 ? -1 : !controls->founding;
}

bool controls_can_mend(const struct controls *controls)
{
    const struct client_config *config = controls->config;
    enum phase phase = controls->member->phase;
    return (phase == PHASE_RUNNING || phase == PHASE_ENLISTING) &&
           controls->listed->remote.post.set && controls->routing->route &&
           controls->routing->route->copies > 1 &&
           routing_lists(controls->routing, &controls->listed->remote) && !config->observer &&
           !spec_has_calls(config->spec);
}

static void set_resuming(struct control *control, bool resuming)
{
    control->set->resuming += resuming - control->remote.resuming;
    control->remote.resuming = resuming;
}

void control_note_mended(struct control *control)
{
    set_resuming(control, false);
    control->trouble.text[0] = '\0';
    control->backoff_ms = 0;
    log_warning(control->set->config->log, "%s has taken over shard %u, and no step is lost",
                control->remote.address.text, control->remote.index);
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
    control->set->founding = false;
}

void controls_close(struct controls *controls)
{
    for (uint32_t i = 0; i < controls->shards.count; i++) {
        hang_up(&controls->listed[i]);
        set_resuming(&controls->listed[i], false);
    }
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

static const Pb__Holders *holders_of(const struct control *control)
{
    const struct routing *routing = control->set->routing;
    return routing->route && routing_lists(routing, &control->remote)
               ? routing_placement(routing)->parts[control->remote.post.part]
               : NULL;
}

/* A shard that says why it drops a worker is alive, and has evicted it. So has one that welcomes it
 * back, and then hangs up. */
static bool awaits_successor(const struct control *control, enum loss loss, const char *reason)
{
    return controls_can_mend(control->set) &&
           !(control->remote.resuming && control->remote.welcomed) &&
           (loss == LOSS_BROKEN || strcmp(reason, EXIT_REASON) == 0 || !control->remote.welcomed);
}

static bool is_on_detour(const struct control *control)
{
    return strcmp(control->dialled.text, control->remote.address.text) != 0;
}

static void note_trouble(struct control *control, const char *reason)
{
    const Pb__Holders *holders = holders_of(control);
    if (holders && !holders->owner)
        holders_describe_vacancy(holders, &control->trouble);
    else if (strcmp(reason, MOVED_REASON) != 0 && (!holders || !is_on_detour(control)))
        error_format(&control->trouble, "%s", reason);
}

/* A worker that has never joined gives up on shards that will not have it. One that has joined
 * outlasts them: somebody has restarted a shard wrongly, and will put that right. */
static void lose(void *owner, enum loss loss, const char *reason)
{
    struct control *control = owner;
    struct controls *set = control->set;
    const char *address = control->remote.address.text;
    bool joined = set->member->joined, connecting = set->member->phase == PHASE_CONNECTING;
    struct error text;
    if (control->remote.channel->turned_away || strcmp(reason, STRANGER_REASON) == 0)
        routing_note_gone(set->routing, control->dialled.text);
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
    else if (connecting && !control->trouble.text[0] && !joined && loss != LOSS_SECRET &&
             strcmp(reason, MOVED_REASON) != 0)
        log_info(set->config->log, "waiting for %s: %s", address, reason);
    bool resumes = awaits_successor(control, loss, reason);
    if (resumes)
        set_resuming(control, true);
    if (connecting || set->member->phase == PHASE_LEAVING || resumes)
        hang_up(control); /* the others are still to hear how far a leaving worker came */
    else
        set->hooks.lost(set->hooks.owner, control, reason);
    note_trouble(control, reason);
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
    if (!wants_slices(control->set) || !control->remote.welcomed)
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
        control->dials = 0;
        if (control->remote.resuming)
            set->hooks.resumed(set->hooks.owner, control);
    } else if (set->member->joined) {
        hang_up(control);
        control->trouble = error;
        control->backoff_ms = LONGEST_BACKOFF_MS;
    } else {
        set->hooks.failed(set->hooks.owner, LW_EREFUSED, error.text);
    }
}

/* The part has another owner, or none. */
static void redirect(struct control *control)
{
    struct controls *set = control->set;
    struct remote *remote = &control->remote;
    bool mends = controls_can_mend(set) && holders_of(control)->owner;
    if (set->member->phase == PHASE_LEAVING) {
        hang_up(control);
        return;
    }
    if (!mends && set->member->phase > PHASE_CONNECTING)
        set->hooks.lost(set->hooks.owner, control, "its set has given it up");
    if (remote->welcomed)
        channel_refuse(remote->channel, false, MOVED_REASON);
    hang_up(control);
    set_resuming(control, mends);
    remote_follow(remote, set->routing->route, remote->post.part);
    control->backoff_ms = control->dials = 0;
    control->trouble.text[0] = '\0';
    note_trouble(control, MOVED_REASON);
}

/* Another placement takes effect when the worker next connects. */
static int receive_route(struct control *from, const struct frame *frame, struct error *error)
{
    struct controls *set = from->set;
    Pb__Charter *route = route_read(frame, from->remote.channel->peer, error);
    if (!route)
        return -1;
    if (set->routing->route && route->set != set->routing->route->set)
        routing_note_gone(set->routing, from->dialled.text);
    /* On the operator's word, a set may go on from an older charter than its lost members had. */
    if (!routing_take(set->routing, route, from->dials > PATIENT_DIALS))
        return 0;
    for (uint32_t i = 0; i < set->shards.count; i++) {
        const Pb__Holders *holders = holders_of(&set->listed[i]);
        if (holders && holders->owner != set->listed[i].remote.post.owner)
            redirect(&set->listed[i]);
    }
    if (set->resuming > 0 && !controls_can_mend(set))
        set->hooks.lost(set->hooks.owner, from, MOVED_REASON);
    return 0;
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct control *control = owner;
    struct controls *set = control->set;
    struct remote *remote = &control->remote;
    if (frame->type == MESSAGE_ROUTE)
        return receive_route(control, frame, error);
    if (remote->welcomed == (frame->type == MESSAGE_WELCOME))
        return frame_unexpected(frame, error);
    if (frame->type == MESSAGE_HEARTBEAT) {
        const Pb__Heartbeat *heartbeat = frame->header;
        error_format(&control->awaited, "%s", heartbeat->awaited);
        control->busy = heartbeat->busy;
        if (heartbeat->full && !control->full)
            log_warning(set->config->log,
                        "%s is full: it refuses new rows, whose gradients are lost, and keeps all "
                        "others. " FULL_ADVICE,
                        remote->address.text);
        control->full = heartbeat->full;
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

/* A member tells its sessions of each change. */
static bool hears_any(const struct controls *controls)
{
    for (uint32_t i = 0; i < controls->shards.count; i++) {
        const struct remote *remote = &controls->listed[i].remote;
        if (remote->channel && remote->welcomed && remote->channel->silent_ms == 0)
            return true;
    }
    return false;
}

static bool list_anew(struct controls *controls)
{
    controls_close(controls);
    if (controls_init(controls))
        return true;
    controls->hooks.failed(controls->hooks.owner, LW_ENOMEM, "out of memory");
    return false;
}

static uint64_t dial(struct control *control, uint64_t now_ms)
{
    const struct controls *set = control->set;
    struct remote *remote = &control->remote;
    if (!control->redial_ms)
        control->redial_ms = now_ms + control->backoff_ms;
    if (now_ms < control->redial_ms)
        return control->redial_ms;
    bool detours = set->routing->route && control->dials % 2 == 1 && !hears_any(set);
    control->dialled = detours
                           ? routing_detour(set->routing, control->dials / 2, remote->post.part + 1)
                           : remote->address;
    control->dials++;
    remote->channel = set->config->host->dial(set->config->host, &control->dialled, DIAL_CONTROL);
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
    if (member->phase == PHASE_CONNECTING &&
        !routing_lists(controls->routing, &controls->listed->remote) && !list_anew(controls))
        return UINT64_MAX;
    for (uint32_t i = 0; i < controls->shards.count &&
                         (member->phase == PHASE_CONNECTING || controls->resuming > 0);
         i++) {
        const struct remote *remote = &controls->listed[i].remote;
        if (remote->channel && !remote->welcomed && is_on_detour(&controls->listed[i]) &&
            hears_any(controls))
            hang_up(&controls->listed[i]);
        if (!remote->channel && (remote->resuming || member->phase == PHASE_CONNECTING))
            due_ms = min_u64(due_ms, dial(&controls->listed[i], now_ms));
    }
    /* A shard starts to trace with the first request of a member. */
    if (!wants_slices(controls) || member->phase < PHASE_LINKING || member->phase > PHASE_RUNNING)
        return due_ms;
    if (now_ms >= controls->ask_slices_ms) {
        controls->ask_slices_ms = now_ms + SLICES_PERIOD_MS;
        controls_ask_slices(controls);
    }
    return min_u64(due_ms, controls->ask_slices_ms);
}

void controls_tick(struct controls *controls, uint64_t awake_ms, const Pb__Heartbeat *heartbeat)
{
    for (uint32_t i = 0; i < controls->shards.count; i++) {
        struct remote *remote = &controls->listed[i].remote;
        uint64_t limit_ms = remote->welcomed                     ? remote->timeout_ms
                            : is_on_detour(&controls->listed[i]) ? DETOUR_TIMEOUT_MS
                                                                 : GREETING_TIMEOUT_MS;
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

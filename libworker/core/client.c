#include <string.h>

#include "libworker/core/client_state.h"

#define FIRST_BACKOFF_MS 20
#define LONGEST_BACKOFF_MS 500
#define GREETING_TIMEOUT_MS 5000
#define HURRIED_FLUSH_MS 2000 /* of a leave without finishing, */
#define HURRIED_LEAVE_MS 3000 /* and the whole of it */

void client_enter(struct client *client, enum phase phase)
{
    client->phase = phase;
    client->phase_ms = client->now_ms;
    spans_note_phase(client);
    client->config.host->progressed = true;
}

/* ---- Losing connections */

static void hang_up(struct control *control)
{
    if (control->remote.channel)
        channel_close(control->remote.channel);
    control->remote.channel = NULL;
    control->remote.welcomed = false;
    control->expected = false;
    control->awaited.text[0] = '\0';
    control->redial_ms = 0;
}

/* A shard that is frozen or slow may still hold grants, and a closed socket the pages of a
 * gradient, so the arenas move out of their reach before the caller gets them back. */
static void end_membership(struct client *client, bool grants_open)
{
    for (uint32_t i = 0; i < client->shards.count; i++)
        hang_up(&client->controls[i]);
    bool had_links = client->member.links;
    causes_gather(client);
    links_close(client);
    transfers_cancel(client);
    joining_free_parts(client);
    struct client_host *host = client->config.host;
    if (grants_open && host->renew_arenas(host, &client->error) < 0)
        client->failure = LW_ESYSTEM;
    const struct reach *reach = reach_of(client->config.values, client->layout->arena_bytes);
    if (had_links && (reach->horizon | reach->position) < MAX_COUNTER)
        steps_note_reach(client, reach->horizon, reach->position);
    client->member = (struct membership){0};
    for (uint32_t i = 0; i < client->layout->variable_count; i++)
        client->variables[i].missing = 0;
}

void client_close(struct client *client)
{
    end_membership(client, client->member.missing > 0);
    client_enter(client, PHASE_CLOSED);
}

void client_fail(struct client *client, int code, const char *format, ...)
{
    struct error error;
    va_list arguments;
    va_start(arguments, format);
    error_format_list(&error, format, arguments);
    va_end(arguments);
    client_close(client);
    client->error = error;
    client->failure = code;
}

void client_miss_end(struct client *client, struct point end)
{
    if (client->caller != CALLER_LEAVING)
        log_warning(client->log,
                    "the job ended at step %" PRIu64 " while this worker was away, so its values "
                    "are not the final ones",
                    end.step);
    client->ended = client->stale = true;
    client->last = end;
    client_close(client);
}

void client_start_over(struct client *client, const struct control *lost, const char *reason)
{
    if (client->done) {
        client_close(client);
        return;
    }
    if (client->ended || client->stopping) {
        client_miss_end(client, client->ended ? client->last : client->point);
        return;
    }
    bool was_member = client->phase >= PHASE_LOADING;
    log_line(client->log, was_member ? LOG_WARNING : LOG_DEBUG, "lost shard %u at %s: %s%s",
             lost->remote.index, lost->remote.address.text, reason,
             client->caller == CALLER_LEAVING ? "" : "; joining again");
    end_membership(client, client->member.missing > 0);
    client->stale |= client->caller == CALLER_IN_STEP;
    client_enter(client, client->failure ? PHASE_CLOSED : PHASE_DORMANT);
}

/* A worker that has never joined gives up on shards that will not have it. One that has joined
 * outlasts them: somebody has restarted a shard wrongly, and will put that right. */
static void lose_control(void *owner, enum loss loss, const char *reason)
{
    struct control *control = owner;
    struct client *client = control->client;
    const char *address = control->remote.address.text;
    control->remote.channel = NULL;
    if (!client->joined &&
        (loss == LOSS_REJECTED || (loss == LOSS_NONSENSE && !control->remote.welcomed))) {
        client_fail(client, LW_EREFUSED, "cannot use %s: %s", address, reason);
        return;
    }
    /* The first refusal may be of a key that was read before a shard here had made the file. */
    struct error advice;
    control->other_secrets = loss == LOSS_SECRET ? control->other_secrets + 1 : 0;
    const struct control *first = &client->controls[0];
    uint32_t first_refusals = first->remote.welcomed ? 0 : first->other_secrets;
    bool advises = control->other_secrets > 1 && first_refusals != 1 && client->config.secret;
    if (advises) {
        const struct control *to_mend = first_refusals > 0 ? first : control;
        shard_set_advise(&client->shards, &to_mend->remote, client->config.secret, &advice);
        reason = advice.text;
    }
    if (client->phase == PHASE_CONNECTING) {
        if (advises && strcmp(reason, control->trouble.text) != 0)
            log_warning(client->log, "waiting for %s: %s", address, reason);
        else if (!control->trouble.text[0] && !client->joined && loss != LOSS_SECRET)
            log_info(client->log, "waiting for %s: %s", address, reason);
        hang_up(control);
    } else if (client->phase == PHASE_LEAVING) {
        hang_up(control); /* the others are still to hear how far this worker came */
    } else {
        client_start_over(client, control, reason);
    }
    error_format(&control->trouble, "%s", reason);
    control->backoff_ms = (uint32_t)min_u64(
        max_u64(2 * (uint64_t)control->backoff_ms, FIRST_BACKOFF_MS), LONGEST_BACKOFF_MS);
}

/* ---- Control frames */

static void open_control(void *owner)
{
    struct control *control = owner;
    remote_open(&control->remote, control->client->config.name, control->client->config.job, true);
}

static void receive_welcome(struct control *control, const Pb__Welcome *welcome)
{
    struct client *client = control->client;
    struct error error;
    if (shard_set_welcome(&client->shards, &control->remote, welcome, &error) == 0) {
        spans_welcome(control);
        if (shard_set_is_whole(&client->shards))
            joining_begin(client);
    } else if (client->joined) {
        hang_up(control);
        control->trouble = error;
        control->backoff_ms = LONGEST_BACKOFF_MS;
    } else {
        client_fail(client, LW_EREFUSED, "%s", error.text);
    }
}

static void receive_heartbeat(struct control *control, const Pb__Heartbeat *heartbeat)
{
    struct client *client = control->client;
    error_format(&control->awaited, "%s", heartbeat->awaited);
    control->busy = heartbeat->busy;
    if (heartbeat->stopping && client->joined && client->phase < PHASE_RUNNING) {
        client_miss_end(client, client->point);
        return;
    }
    if (heartbeat->stopping && !client->stopping && client->phase == PHASE_RUNNING) {
        Pb__Stop stop = PB__STOP__INIT; /* psctl may not have reached shard 0 */
        stop.alone = client->stopping = true;
        channel_send(client_shard(client, 0)->remote.channel, &stop.base);
    }
    if (client->config.observer && control->remote.index == 0 && !client->ended &&
        client->phase == PHASE_RUNNING) {
        client->stats.job_steps = (int64_t)heartbeat->step;
        client->stats.job_samples = (int64_t)heartbeat->position;
        client->config.host->progressed = true;
    }
}

void client_send_end(struct client *client, struct point end)
{
    Pb__Point point = point_message(end);
    Pb__End message = PB__END__INIT;
    message.point = &point;
    shard_set_send(&client->shards, NULL, &message.base);
}

static void tell_end(struct client *client)
{
    if (!client->member.end_told)
        client_send_end(client, client->last);
    client->member.end_told = true;
    client->saw_end |= client->joined;
    results_tell_stored(client);
}

static int receive_end(struct control *control, struct point point, bool ended, struct error *error)
{
    struct client *client = control->client;
    if (point.job != client->point.job || point.generation != client->point.generation)
        return error_set(error, "it told of the end of another job");
    client->last = point;
    client->member.has_last = true;
    client->ended |= ended && client->joined;
    if (ended)
        tell_end(client);
    if (ended && !client->joined)
        client_start_over(client, control, "its job has just ended");
    return 0;
}

static int receive_token(struct control *control, const struct frame *frame, struct error *error)
{
    struct membership *member = &control->client->member;
    const Pb__Token *token = frame->header;
    if (!member->asked || member->has_token || token->samples > control->client->config.samples ||
        (token->step | token->end_position | token->position) >= MAX_COUNTER - 1 ||
        (!control->client->config.spec->async && token->step < member->used))
        return frame_unexpected(frame, error);
    member->token = *token;
    member->token.base = (ProtobufCMessage){0};
    member->token.delays = NULL;
    member->has_token = true;
    causes_note(control->client, &control->client->causes.sums, token->delays);
    return 0;
}

static void note_news(struct control *control, const struct frame *frame)
{
    struct client *client = control->client;
    if (frame->type == MESSAGE_SAVED && control->remote.saved.persist &&
        control->remote.failure.text[0])
        log_warning(client->log, "the checkpoint of step %" PRIu64 " failed on %s: %s",
                    control->remote.saved.point.step, control->remote.address.text,
                    control->remote.failure.text);
    if (frame->type == MESSAGE_ROSTER)
        client->stats.roster_changes += client->seen_roster++ > 0;
}

static int receive_as_member(struct control *control, const struct frame *frame,
                             struct error *error)
{
    struct client *client = control->client;
    if (shard_set_relay(&client->shards, &control->remote, frame)) {
        note_news(control, frame);
        return 0;
    }
    client->config.host->progressed = true;
    switch (frame->type) {
    case MESSAGE_TOKEN:
        return receive_token(control, frame, error);
    case MESSAGE_LAST:
        causes_note(client, &client->causes.sums, ((const Pb__Last *)frame->header)->delays);
        return receive_end(control, point_from(((const Pb__Last *)frame->header)->point), false,
                           error);
    case MESSAGE_END:
        return receive_end(control, point_from(((const Pb__End *)frame->header)->point), true,
                           error);
    case MESSAGE_LEFT:
        control->expected = false;
        return 0;
    default:
        return joining_receive(control, frame, error);
    }
}

static int receive_control(void *owner, const struct frame *frame, struct error *error)
{
    struct control *control = owner;
    if (control->remote.welcomed == (frame->type == MESSAGE_WELCOME))
        return frame_unexpected(frame, error);
    if (frame->type == MESSAGE_WELCOME)
        receive_welcome(control, frame->header);
    else if (frame->type == MESSAGE_HEARTBEAT)
        receive_heartbeat(control, frame->header);
    else if (frame->type == MESSAGE_SLICES)
        return spans_receive(control, frame, error);
    else if (control->client->member.worker)
        return receive_as_member(control, frame, error);
    else
        return joining_receive(control, frame, error);
    return 0;
}

static const struct channel_handler control_handler = {
    .opened = open_control,
    .receive = receive_control,
    .drained = joining_send_seed,
    .lost = lose_control,
};

/* ---- Time */

static uint64_t dial_controls(struct client *client)
{
    uint64_t due_ms = UINT64_MAX;
    for (uint32_t i = 0; i < client->shards.count && client->phase == PHASE_CONNECTING; i++) {
        struct control *control = &client->controls[i];
        struct remote *remote = &control->remote;
        if (remote->channel)
            continue;
        if (!control->redial_ms)
            control->redial_ms = client->now_ms + control->backoff_ms;
        if (client->now_ms < control->redial_ms) {
            due_ms = min_u64(due_ms, control->redial_ms);
            continue;
        }
        control->silent_ms = 0;
        remote->channel = client->config.host->dial(client->config.host, &remote->address, false);
        if (remote->channel)
            channel_start(remote->channel, SIDE_CLIENT, client->config.secret, &control_handler,
                          control);
        else
            client_fail(client, LW_ENOMEM, "out of memory");
    }
    return due_ms;
}

static uint32_t tick_interval_ms(const struct client *client)
{
    uint32_t interval_ms = heartbeat_ms(UINT32_MAX);
    for (uint32_t i = 0; i < client->shards.count; i++) {
        if (client->controls[i].remote.welcomed)
            interval_ms =
                (uint32_t)min_u64(interval_ms, heartbeat_ms(client->controls[i].remote.timeout_ms));
    }
    return interval_ms;
}

static void check_control(struct control *control, uint64_t awake_ms)
{
    struct remote *remote = &control->remote;
    uint64_t limit_ms = remote->welcomed ? remote->timeout_ms : GREETING_TIMEOUT_MS;
    bool excused = remote->channel->heard || remote->channel->dialling;
    control->silent_ms = excused ? 0 : control->silent_ms + awake_ms;
    remote->channel->heard = false;
    if (control->silent_ms >= limit_ms) {
        struct error reason;
        error_format(&reason, "no answer in %g s", (double)limit_ms / 1000);
        channel_close(remote->channel);
        lose_control(control, LOSS_BROKEN, reason.text);
    } else if (remote->welcomed) {
        Pb__Heartbeat heartbeat = PB__HEARTBEAT__INIT;
        heartbeat.done = control->client->done;
        channel_send(remote->channel, &heartbeat.base);
    }
}

static uint64_t tick(struct client *client)
{
    uint64_t interval_ms = tick_interval_ms(client);
    uint64_t elapsed_ms = client->now_ms - client->tick_ms;
    if (elapsed_ms < interval_ms)
        return client->tick_ms + interval_ms;
    client->tick_ms = client->now_ms;
    /* Time in which this process stood still is nobody else's silence. */
    uint64_t awake_ms = min_u64(elapsed_ms, 2 * interval_ms);
    for (uint32_t i = 0; i < client->shards.count; i++) {
        if (client->controls[i].remote.channel)
            check_control(&client->controls[i], awake_ms);
    }
    links_tick(client, awake_ms);
    waits_remind(client);
    return client->now_ms + interval_ms;
}

/* ---- What the training loop has left to do */

static void send_requests(struct client *client)
{
    struct membership *member = &client->member;
    struct channel *queue = client_shard(client, 0)->remote.channel;
    if (client->broken.untold)
        channel_send(queue, &client->broken.news.base);
    client->broken.untold = false;
    /* What it has set is newer than the job's initial checkpoint. */
    if (member->ask_due && member->has_set && client_shard(client, 0)->remote.checkpoint_dir[0] &&
        !spec_is_in_values(client->config.spec)) {
        Pb__Want want = PB__WANT__INIT;
        want.persist = true;
        channel_send(queue, &want.base);
        member->has_set = false;
    }
    if (member->ask_due) {
        Pb__Ask ask = PB__ASK__INIT;
        ask.flushed = member->flush_due;
        ask.own_ns = client->own_ns;
        channel_send(queue, &ask.base);
    } else if (member->flush_due) {
        channel_send(queue, &((Pb__Flushed)PB__FLUSHED__INIT).base);
    }
    member->ask_due = member->flush_due = false;
}

static void send_leave(struct client *client)
{
    Pb__Leave leave = PB__LEAVE__INIT;
    leave.finished = client->finishing || client->done;
    leave.stored = results_are_stored(client);
    leave.used = client->member.used;
    leave.horizon = client->member.named.step;
    leave.position = client->member.named.position;
    spans_ask(client); /* for the last time; the answer comes before Left */
    shard_set_send(&client->shards, NULL, &leave.base);
    for (uint32_t i = 0; i < client->shards.count; i++)
        client->controls[i].expected = true;
    client_enter(client, PHASE_LEAVING);
}

bool client_all_answered(const struct client *client)
{
    for (uint32_t i = 0; i < client->shards.count; i++) {
        if (client->controls[i].expected)
            return false;
    }
    return true;
}

static bool has_left(const struct client *client)
{
    return client_all_answered(client) && !results_are_awaited(client);
}

static uint64_t advance_leaving(struct client *client)
{
    bool leaving = client->caller == CALLER_LEAVING;
    if (leaving && client->hurried && !client->leave_by_ms)
        client->leave_by_ms = client->now_ms + HURRIED_LEAVE_MS;
    uint64_t close_ms = client->leave_by_ms ? client->leave_by_ms : UINT64_MAX;
    uint64_t flush_ms = close_ms - (HURRIED_LEAVE_MS - HURRIED_FLUSH_MS);
    bool released = client->done && !client->config.keeps_state;
    if (client->phase == PHASE_RUNNING && client->done)
        tell_end(client);
    if (client->phase == PHASE_RUNNING &&
        (released || (leaving && (client->member.missing == 0 || client->now_ms >= flush_ms))))
        send_leave(client);
    if (client->phase == PHASE_LEAVING ? has_left(client) || client->now_ms >= close_ms
                                       : leaving && client->phase < PHASE_RUNNING)
        client_close(client);
    return client->phase == PHASE_RUNNING ? flush_ms : close_ms;
}

uint64_t client_poll(struct client *client, uint64_t now_ms)
{
    client->config.host->needs_poll = false;
    client->now_ms = now_ms;
    if (client->phase == PHASE_CLOSED)
        return UINT64_MAX;
    uint64_t due_ms = tick(client);
    if (client->phase == PHASE_DORMANT && client->caller == CALLER_BETWEEN)
        client_enter(client, PHASE_CONNECTING);
    if (client->phase > PHASE_CONNECTING && client->phase < PHASE_RUNNING)
        joining_advance(client);
    if (client->phase == PHASE_PAUSED)
        due_ms = min_u64(due_ms, client->resume_ms);
    if (client->phase == PHASE_DORMANT && client->caller == CALLER_BETWEEN)
        due_ms = now_ms;
    due_ms = min_u64(due_ms, dial_controls(client));
    due_ms = min_u64(due_ms, spans_poll(client));
    links_wake(client);
    if (client->phase == PHASE_RUNNING)
        send_requests(client);
    return min_u64(due_ms, advance_leaving(client));
}

/* ---- Making and freeing */

static bool allocate(struct client *client)
{
    uint32_t count = client->layout->shard_count;
    client->controls = calloc(count, sizeof *client->controls);
    client->views = calloc(count, sizeof *client->views);
    client->chunks = calloc(client->layout->chunk_count + 1, sizeof *client->chunks);
    client->variables = calloc(client->layout->variable_count, sizeof *client->variables);
    return client->controls && client->views && client->chunks && client->variables &&
           shard_set_init(&client->shards, count);
}

static void release(struct client *client)
{
    for (uint32_t i = 0; i < client->shards.count; i++)
        view_free(&client->views[i]);
    free(client->controls);
    free(client->views);
    shard_set_free(&client->shards);
    free(client->chunks);
    free(client->variables);
    free(client);
}

struct client *client_create(const struct client_config *config, uint64_t now_ms)
{
    struct client *client = calloc(1, sizeof *client);
    if (!client)
        return NULL;
    client->config = *config;
    client->log = config->log;
    client->layout = config->layout;
    client->random = config->seed;
    client->stage = 1;
    client->now_ms = client->tick_ms = now_ms;
    if (!allocate(client)) {
        release(client);
        return NULL;
    }
    for (uint32_t i = 0; i < client->shards.count; i++) {
        client->controls[i].client = client;
        client->controls[i].remote.address = config->addresses[i];
        client->shards.listed[i] = &client->controls[i].remote;
    }
    for (size_t i = 0; i < config->spec->n_variables; i++)
        client->pushable += config->spec->variables[i]->kind != VARIABLE_FROZEN;
    return client;
}

void client_destroy(struct client *client)
{
    end_membership(client, false);
    release(client);
}

#include "libworker/core/events.h"

/* ---- Ending a membership */

void events_hang_up(struct events *events)
{
    controls_close(events->controls);
    links_close(events->links);
    joining_forget(events->joining);
    uploader_forget(events->uploader);
}

static bool has_open_grants(void *owner)
{
    const struct events *events = owner;
    return events->steps->chunks->missing > 0 || events->pieces->busy_slots ||
           errands_are_lent(events->steps->errands);
}

/* It goes on as PHASE_DORMANT, to join again under a new id, or not at all as PHASE_CLOSED. */
static void end_membership(struct events *events, enum phase next, bool missed_end)
{
    const struct steps *steps = events->steps;
    bool grants_open = has_open_grants(events);
    bool rests = events->requests->now.halts && steps->caller == CALLER_BETWEEN &&
                 steps->chunks->missing == 0;
    uint64_t rested = rests ? exchange_next_step(steps->exchange) + 1 : 0;
    events_hang_up(events);
    membership_end(events->member, grants_open, rested);
    membership_enter(events->member, events->member->failure ? PHASE_CLOSED : next);
    if (events->member->phase == PHASE_CLOSED)
        waits_end(events->waits, events->waits->variable);
    requests_forget(events->requests);
    holding_forget(events->holding);
    steps_forget(events->steps, missed_end);
    leaving_forget(events->leaving);
}

static void fail(void *owner, int code, const char *reason)
{
    struct events *events = owner;
    end_membership(events, PHASE_CLOSED, false);
    membership_fail(events->member, code, reason);
}

static void miss_end(struct events *events, struct point end, bool filed)
{
    leaving_miss_end(events->leaving, end, filed);
    end_membership(events, PHASE_CLOSED, true);
}

/* The others may yet make a step, so the point is that of no generation. */
static void miss_stop(struct events *events)
{
    struct point point = events->member->point;
    point.generation = UINT64_MAX;
    miss_end(events, point, false);
}

static void start_over(void *owner, const struct control *lost, const char *reason)
{
    struct events *events = owner;
    const struct membership *member = events->member;
    if (events->steps->done) {
        end_membership(events, PHASE_CLOSED, false);
    } else if (member->config->seat.world && member->joined) {
        struct error text;
        calls_describe_loss(events->calls, &lost->remote, reason, &text);
        fail(events, LW_ECALL, text.text);
    } else if (events->leaving->ended) {
        miss_end(events, events->requests->last, false);
    } else if (events->leaving->stopping) {
        miss_stop(events);
    } else {
        log_line(member->config->log,
                 member->phase >= PHASE_LOADING && !events->requests->now.halts ? LOG_WARNING
                                                                                : LOG_DEBUG,
                 "lost shard %u at %s: %s%s", lost->remote.index, lost->remote.address.text, reason,
                 events->steps->caller == CALLER_LEAVING ? "" : "; joining again");
        end_membership(events, PHASE_DORMANT, false);
    }
}

/* ---- Control frames */

static void hear_heartbeat(struct events *events, const struct control *from,
                           const Pb__Heartbeat *heartbeat)
{
    struct membership *member = events->member;
    if (from->remote.index == 0 && member->worker && !heartbeat->busy)
        requests_note_halt(events->requests, heartbeat->halting);
    if (heartbeat->stopping && member->config->seat.world && member->joined &&
        events->steps->caller != CALLER_LEAVING)
        start_over(events, from, "psctl has stopped the job");
    else if (heartbeat->stopping && member->joined && member->phase < PHASE_RUNNING)
        miss_stop(events);
    else if (heartbeat->stopping)
        leaving_hear_stop(events->leaving);
    if (member->config->observer && from->remote.index == 0 && !events->leaving->ended &&
        member->phase == PHASE_RUNNING) {
        membership_note_progress(member, heartbeat->step, heartbeat->position);
        member->config->host->progressed = true;
    }
}

/* Last says where the job will end, and End that it has. */
static int hear_end(struct events *events, const struct control *from, const struct frame *frame,
                    struct error *error)
{
    const Pb__Last *last = frame->header;
    const Pb__End *ended = frame->header;
    struct point end = point_from(frame->type == MESSAGE_LAST ? last->point : ended->point);
    if (end.job != events->member->point.job || end.generation != events->member->point.generation)
        return error_set(error, "it told of the end of another job");
    if (frame->type == MESSAGE_LAST) {
        causes_note_queue(events->requests->causes, last->delays);
        if (last->lost && spec_is_held(events->member->config->spec))
            holding_rewind(events->holding, 0);
        else
            requests_note_last(events->requests, end, last->store);
        return 0;
    }
    leaving_hear_end(events->leaving, end);
    if (!events->member->joined)
        start_over(events, from, "its job has just ended");
    return 0;
}

static void hear_news(void *owner, const struct frame *frame)
{
    struct events *events = owner;
    if (events->member->phase == PHASE_LEAVING)
        return;
    if (frame->type == MESSAGE_DISCORD)
        fail(events, LW_ECALL, ((const Pb__Discord *)frame->header)->reason);
    else if (!calls_hear_gone(events->calls, frame->header))
        fail(events, LW_ENOMEM, "out of memory");
}

static int receive(void *owner, struct control *from, const struct frame *frame,
                   struct error *error)
{
    struct events *events = owner;
    if (frame->type == MESSAGE_HEARTBEAT) {
        hear_heartbeat(events, from, frame->header);
        return 0;
    }
    if (!events->member->worker)
        return joining_receive(events->joining, from, frame, error);
    events->member->config->host->progressed = true;
    if (frame->type == MESSAGE_ATTACHED && from->remote.resuming) {
        mending_finish(events->mending, from);
        return 0;
    }
    switch (frame->type) {
    case MESSAGE_TOKEN:
        return requests_receive_token(events->requests, frame, error);
    case MESSAGE_LAST:
    case MESSAGE_END:
        return hear_end(events, from, frame, error);
    case MESSAGE_LEFT:
        leaving_hear_left(events->leaving, from, frame->header);
        return 0;
    case MESSAGE_UPLOADED:
        uploader_receive(events->uploader, &from->remote, frame->header);
        return 0;
    default:
        return joining_receive(events->joining, from, frame, error);
    }
}

static void send_piece(void *owner, const struct control *control)
{
    struct events *events = owner;
    uploader_send(events->uploader, &control->remote);
    joining_send(events->joining, control);
}

static void resume(void *owner, struct control *control)
{
    mending_resume(((struct events *)owner)->mending, control);
}

struct connection_hooks events_hooks(struct events *events)
{
    return (struct connection_hooks){events,     start_over, fail,   receive,
                                     send_piece, hear_news,  resume, has_open_grants};
}

/* ---- Time */

static uint64_t tick(struct events *events)
{
    uint32_t timeout_ms = events->controls->timeout_ms;
    uint64_t interval_ms = heartbeat_ms(timeout_ms ? timeout_ms : UINT32_MAX);
    uint64_t elapsed_ms = events->now_ms - events->tick_ms;
    if (elapsed_ms >= interval_ms) {
        /* Time in which this process stood still is nobody else's silence. */
        uint64_t awake_ms = min_u64(elapsed_ms, 2 * interval_ms);
        events->tick_ms = events->now_ms;
        Pb__Heartbeat heartbeat = PB__HEARTBEAT__INIT;
        struct call_text call;
        heartbeat.done = events->steps->done;
        calls_tick(events->calls, awake_ms);
        calls_describe(events->calls, &heartbeat, &call);
        controls_tick(events->controls, awake_ms, &heartbeat);
        links_tick(events->links, awake_ms);
        waits_remind(events->waits, events->now_ms);
    }
    return events->tick_ms + interval_ms;
}

static uint64_t join(struct events *events)
{
    struct joining *joining = events->joining;
    if (events->member->phase == PHASE_DORMANT && events->steps->caller == CALLER_BETWEEN)
        membership_enter(events->member, PHASE_CONNECTING);
    int result = joining_advance(joining, events->now_ms);
    if (result == LW_DONE)
        miss_end(events, joining->plan.point, joining->plan.stored);
    else if (result < 0)
        fail(events, result, joining->plan.reason.text);
    return events->member->phase == PHASE_PAUSED ? joining->resume_ms : UINT64_MAX;
}

uint64_t events_poll(struct events *events, uint64_t now_ms)
{
    const struct membership *member = events->member;
    member->config->host->needs_poll = false;
    events->now_ms = now_ms;
    if (member->phase == PHASE_CLOSED)
        return UINT64_MAX;
    uint64_t due_ms = tick(events);
    struct error doom;
    int code = member->phase == PHASE_RUNNING ? calls_find_doom(events->calls, &doom) : LW_OK;
    if (code < 0)
        fail(events, code, doom.text);
    else if (events->holding->now.rewind_due && member->phase == PHASE_RUNNING &&
             events->steps->caller != CALLER_LEAVING)
        end_membership(events, PHASE_DORMANT, false);
    if (member->phase < PHASE_RUNNING)
        due_ms = min_u64(due_ms, join(events));
    due_ms = min_u64(due_ms, controls_poll(events->controls, now_ms));
    spares_poll(&events->links->spares);
    links_wake(events->links);
    uploader_poll(events->uploader);
    if (member->phase == PHASE_RUNNING)
        requests_send(events->requests);
    uint64_t leave_ms = leaving_advance(events->leaving, now_ms);
    if (leave_ms == 0)
        end_membership(events, PHASE_CLOSED, false);
    return leave_ms == 0 ? UINT64_MAX : min_u64(due_ms, leave_ms);
}

#include "libworker/core/leaving.h"

#include <inttypes.h>

#define HURRIED_FLUSH_MS 2000 /* of a leave without finishing, */
#define HURRIED_LEAVE_MS 3000 /* and the whole of it */

static bool has_stored(const struct steps *steps)
{
    return steps->config->stores && steps->finishing && !(steps->done && steps->stale);
}

static void tell_end(struct leaving *leaving)
{
    const struct requests *requests = leaving->requests;
    if (!leaving->end_told)
        shard_set_send_end(&leaving->controls->shards, requests->last);
    leaving->end_told = true;
    leaving->saw_end |= leaving->member->joined && (leaving->member->phase >= PHASE_RUNNING ||
                                                    spec_is_held(leaving->config->spec));
    /* A worker that finished early has the final values only if the job ended with it. */
    if (has_stored(leaving->steps) && !leaving->stored &&
        (leaving->steps->done || requests->now.named.step == requests->last.step)) {
        leaving->stored = true;
        shard_set_send_stored(&leaving->controls->shards, requests->last);
    }
}

void leaving_repeat_end(struct leaving *leaving)
{
    if (leaving->end_told)
        shard_set_send_end(&leaving->controls->shards, leaving->requests->last);
    if (leaving->stored)
        shard_set_send_stored(&leaving->controls->shards, leaving->requests->last);
}

void leaving_hear_stop(struct leaving *leaving)
{
    if (leaving->stopping || leaving->member->phase != PHASE_RUNNING ||
        leaving->controls->resuming > 0)
        return;
    Pb__Stop stop = PB__STOP__INIT; /* psctl may not have reached shard 0 */
    stop.alone = leaving->stopping = true;
    channel_send(leaving->controls->shards.by_index[0]->channel, &stop.base);
}

void leaving_hear_end(struct leaving *leaving, struct point end)
{
    requests_note_last(leaving->requests, end, false);
    leaving->ended |= leaving->member->joined;
    tell_end(leaving);
}

void leaving_miss_end(struct leaving *leaving, struct point end, bool filed)
{
    /* One that is in a step may yet complete it. */
    bool holds_end =
        spec_is_held(leaving->config->spec) &&
        (leaving->steps->caller == CALLER_IN_STEP || holding_has_end(leaving->steps->holding, end));
    if (leaving->steps->caller != CALLER_LEAVING && !holds_end)
        log_warning(leaving->config->log,
                    "the job ended at step %" PRIu64 " while this worker was away, so its values "
                    "are not the final ones",
                    end.step);
    requests_note_last(leaving->requests, end, false);
    leaving->ended = true;
    leaving->saw_end &= !spec_is_held(leaving->config->spec);
    leaving->missed_file = !filed;
}

void leaving_hear_left(struct leaving *leaving, struct control *from, const Pb__Left *left)
{
    if (left->store && leaving->member->phase == PHASE_LEAVING &&
        leaving->parting == PARTING_UNASKED) {
        leaving->parting = PARTING_ASKED;
        return;
    }
    leaving->released |= from->remote.index == 0;
    control_expect(from, false);
}

void leaving_begin_upload(struct leaving *leaving, struct upload *upload)
{
    enum phase phase = leaving->member->phase;
    if (leaving->uploader->current ||
        (phase != PHASE_RUNNING && leaving->parting != PARTING_ASKED)) {
        upload_free(upload);
        return;
    }
    uploader_begin(leaving->uploader, upload, holding_point(leaving->steps->holding),
                   leaving->parting == PARTING_ASKED);
    if (leaving->parting == PARTING_ASKED)
        leaving->parting = PARTING_UPLOADS;
}

static void end_parting(struct leaving *leaving)
{
    struct channel *first = controls_shard(leaving->controls, 0)->remote.channel;
    if (leaving->parting != PARTING_UPLOADS || leaving->uploader->current)
        return;
    leaving->parting = PARTING_UPLOADED;
    if (leaving->uploader->failure.text[0])
        log_warning(leaving->config->log, "the shards lack this worker's last state: %s",
                    leaving->uploader->failure.text);
    if (first)
        channel_send(first, &((Pb__Uploaded)PB__UPLOADED__INIT).base);
}

static void send_leave(struct leaving *leaving)
{
    struct controls *controls = leaving->controls;
    const struct conversation *now = &leaving->requests->now;
    Pb__Leave leave = PB__LEAVE__INIT;
    leave.finished = leaving->steps->finishing || leaving->steps->done;
    leave.stored = has_stored(leaving->steps);
    leave.used = now->used;
    leave.horizon = now->named.step;
    leave.position = now->named.position;
    Pb__Point state = point_message(holding_point(leaving->steps->holding));
    if (spec_is_held(leaving->config->spec) && !leaving->steps->hurried &&
        leaving->steps->holding->origin.stamp == leaving->member->stamp)
        leave.state = &state;
    controls_ask_slices(controls); /* for the last time; the answer comes before Left */
    for (uint32_t i = 0; i < controls->shards.count; i++)
        control_request(&controls->listed[i], &leave.base);
    membership_enter(leaving->member, PHASE_LEAVING);
}

/* After the job's end, each shard is also to say how its last checkpoint went. */
static bool has_heard_all(const struct leaving *leaving)
{
    const struct controls *controls = leaving->controls;
    bool heard = true;
    for (uint32_t i = 0; heard && leaving->end_told && i < controls->shards.count; i++) {
        const struct remote *remote = &controls->listed[i].remote;
        heard = !remote->channel || remote->saved.serial == FINAL_SERIAL;
    }
    return heard;
}

uint64_t leaving_advance(struct leaving *leaving, uint64_t now_ms)
{
    const struct steps *steps = leaving->steps;
    const struct membership *member = leaving->member;
    bool asked = steps->caller == CALLER_LEAVING;
    if (asked && steps->hurried && !leaving->close_ms)
        leaving->close_ms = now_ms + HURRIED_LEAVE_MS;
    uint64_t close_ms = leaving->close_ms ? leaving->close_ms : UINT64_MAX;
    uint64_t flush_ms = close_ms - (HURRIED_LEAVE_MS - HURRIED_FLUSH_MS);
    if (member->phase == PHASE_RUNNING) {
        /* Where the workers hold the variables, shard 0 ends the job once it has their state. */
        bool held = spec_is_held(leaving->config->spec);
        if (steps->done && !held)
            tell_end(leaving);
        bool released = steps->done && !leaving->config->keeps_state && !held;
        bool flushed = steps->chunks->missing == 0 && !leaving->uploader->current &&
                       (!steps->finishing || !calls_awaited(steps->calls));
        if (!released && !(asked && (flushed || now_ms >= flush_ms)))
            return flush_ms;
        /* A copy takes over only for those who are still members. */
        if (leaving->controls->resuming > 0)
            return now_ms >= close_ms ? 0 : close_ms;
        if (controls_can_mend(leaving->controls) && !has_heard_all(leaving) && now_ms < flush_ms)
            return flush_ms;
        send_leave(leaving);
    }
    if (member->phase == PHASE_LEAVING)
        end_parting(leaving);
    bool over =
        member->phase == PHASE_LEAVING
            ? (leaving->controls->expected == 0 && has_heard_all(leaving)) || now_ms >= close_ms
            : asked && member->phase < PHASE_RUNNING;
    return over ? 0 : close_ms;
}

void leaving_forget(struct leaving *leaving)
{
    leaving->end_told = false;
    if (leaving->parting != PARTING_UPLOADED)
        leaving->parting = PARTING_UNASKED;
}

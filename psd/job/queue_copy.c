#include "psd/job/queue_copy.h"

#include <stdlib.h>

static void send_state(struct queue_copy *copy, uint64_t barrier_serial)
{
    struct queue *queue = copy->roster->queue;
    Pb__Queue state = PB__QUEUE__INIT;
    state.members = (Pb__QueueMember **)malloc(
        (queue->rostered + 1) * (sizeof(Pb__QueueMember *) + sizeof(Pb__QueueMember)));
    if (!state.members)
        return; /* until the next event */
    Pb__QueueMember *next = (Pb__QueueMember *)(state.members + queue->rostered);
    for (uint32_t i = 0; i < queue->member_count; i++) {
        struct member *member = queue->members[i];
        if (member->first_step == NO_STEP)
            continue;
        *next = (Pb__QueueMember)PB__QUEUE_MEMBER__INIT;
        next->id = member->id;
        next->samples = member->samples;
        next->first_step = member->first_step;
        next->clock = member->clock;
        next->first = member->tickets[0].valid ? &member->tickets[0].token : NULL;
        next->second = member->tickets[1].valid ? &member->tickets[1].token : NULL;
        state.members[state.n_members++] = next++;
    }
    state.next_step = queue->next_step;
    state.position = queue->position;
    state.roster_version = queue->roster_version;
    state.barrier = barrier_serial < MAX_COUNTER ? barrier_serial : 0;
    state.last_worker = copy->roster->last_id;
    state.holders = queue->holders;
    state.stopped = queue->stopped;
    state.over = queue->over;
    state.n_spare_slices = 2 * (size_t)queue->spare_slice_count;
    state.spare_slices = (uint64_t *)queue->spare_slices;
    state.n_spare_steps = queue->spare_step_count;
    state.spare_steps = queue->spare_steps;
    feeds_send_queue(copy->feeds, &state);
    copy->sent_changes = queue->changes + 1;
    free((void *)state.members);
}

void queue_copy_advance(struct queue_copy *copy, uint64_t barrier_serial)
{
    const struct queue *queue = copy->roster->queue;
    if (!queue || !feeds_guard(copy->feeds))
        return;
    if (copy->feeds->queues_kept == copy->feeds->queues_sent)
        copy->kept_changes = copy->sent_changes;
    if (copy->sent_changes <= queue->changes && feeds_can_send_queue(copy->feeds))
        send_state(copy, barrier_serial);
}

void queue_copy_clear(struct queue_copy *copy)
{
    copy->sent_changes = copy->kept_changes = 0;
}

int queue_copy_check(const Pb__Queue *state, struct error *error)
{
    bool sound =
        state && state->n_members <= MAX_WORKERS &&
        state->n_spare_slices <= 2 * (size_t)MAX_SPARES && state->n_spare_steps <= MAX_SPARES &&
        (state->next_step | state->position | state->roster_version | state->barrier) < MAX_COUNTER;
    for (size_t i = 0; sound && i < state->n_members; i++)
        sound = state->members[i]->samples > 0 && state->members[i]->samples <= MAX_SAMPLES &&
                state->members[i]->first_step < MAX_COUNTER;
    return sound ? 0 : error_set(error, "it sent a token queue that makes no sense");
}

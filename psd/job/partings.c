#include "psd/job/partings.h"

#include <stdlib.h>

struct parting {
    struct parting *next;
    struct session *session;
    struct point state; /* that it offers, or zeros */
    bool was_oldest, finished;
};

bool partings_add(struct partings *partings, struct session *session, const Pb__Leave *leave,
                  bool was_oldest)
{
    struct parting *parting = malloc(sizeof *parting);
    if (!parting)
        return false;
    struct point state = point_from(leave->state);
    /* One that never got the job's state cannot finish the job. */
    *parting = (struct parting){partings->waiting, session, state, was_oldest,
                                leave->finished && state.job};
    partings->waiting = parting;
    partings->finished = state.job ? leave->finished : partings->finished && leave->finished;
    return true;
}

void partings_note_uploaded(struct partings *partings, const struct session *session)
{
    if (!partings->uploader || partings->uploader->session != session)
        return;
    partings->newest = partings->uploader->state;
    partings->uploader = NULL;
}

void partings_forget_session(struct partings *partings, const struct session *session)
{
    struct parting **link = &partings->waiting;
    while (*link && (*link)->session != session)
        link = &(*link)->next;
    struct parting *parting = *link;
    if (!parting)
        return;
    if (partings->uploader == parting) {
        partings->uploader = NULL;
        for (struct parting *other = partings->waiting; other; other = other->next)
            other->was_oldest |= parting->was_oldest;
    }
    *link = parting->next;
    free(parting);
}

static bool is_deserted(const struct partings *partings)
{
    const struct roster *roster = partings->roster;
    return partings->finished && roster->trainers == 0 && roster->left_in_order;
}

/* Without a folder, nothing of a job that ends is kept anyway. But a worker that stays may be a
 * newcomer, and one that was lost may come back. */
static bool is_needed(const struct partings *partings, const struct parting *parting)
{
    const struct roster *roster = partings->roster;
    struct point start = roster->generation->start, state = parting->state;
    bool newer = state.job == start.job && state.step >= start.step &&
                 (!partings->newest.job || state.step > partings->newest.step);
    const struct queue *queue = roster->queue;
    bool final = queue->over && state.step == queue->next_step;
    bool goes_on = !final && !is_deserted(partings);
    return newer && (final || parting->was_oldest || queue->member_count == 0) &&
           (roster->env->config->disk || !parting->finished || goes_on);
}

bool partings_are_ready(struct partings *partings, struct point *end)
{
    const struct roster *roster = partings->roster;
    const struct job_env *env = roster->env;
    if (partings->uploader &&
        env->clock->now_ms - partings->asked_ms > env->config->step_timeout_ms)
        session_end(partings->uploader->session, false,
                    "it did not upload its state in time; see psd's --step-timeout");
    if (!partings->waiting || partings->uploader)
        return false;
    bool runs = roster->generation->phase == PB__PHASE__READY;
    for (struct parting *parting = partings->waiting; runs && parting; parting = parting->next) {
        if (is_needed(partings, parting) &&
            (!partings->uploader || parting->state.step > partings->uploader->state.step))
            partings->uploader = parting;
    }
    if (partings->uploader) {
        Pb__Left left = PB__LEFT__INIT;
        left.store = true;
        session_send(partings->uploader->session, &left.base);
        partings->asked_ms = env->clock->now_ms;
        return false;
    }
    const struct queue *queue = roster->queue;
    struct point point = roster_next_point(roster);
    bool safe = partings->newest.job || !env->config->disk;
    bool at_end = queue->over &&
                  (env->config->disk ? partings->newest.step == point.step : partings->finished);
    if (partings->newest.job && env->config->disk) {
        point.step = partings->newest.step;
        point.position = partings->newest.position;
    }
    if (runs && safe && (at_end || is_deserted(partings)))
        *end = point;
    return true;
}

void partings_release(struct partings *partings)
{
    while (partings->waiting) {
        session_send(partings->waiting->session, &((Pb__Left)PB__LEFT__INIT).base);
        partings_forget_session(partings, partings->waiting->session);
    }
}

void partings_clear(struct partings *partings)
{
    while (partings->waiting)
        partings_forget_session(partings, partings->waiting->session);
    *partings = (struct partings){.roster = partings->roster};
}

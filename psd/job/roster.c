#include "psd/job/roster.h"

#include <stdlib.h>
#include <string.h>

#define RETURN_MS 3000

bool roster_start_queue(struct roster *roster, const struct queue_hooks *hooks, void *context)
{
    const struct generation *generation = roster->generation;
    roster->queue = malloc(sizeof *roster->queue);
    if (roster->queue)
        queue_init(roster->queue, generation->live->job.spec, generation->start.step,
                   generation->start.position, hooks, context);
    return roster->queue != NULL;
}

void roster_drop_queue(struct roster *roster)
{
    free(roster->queue);
    roster->queue = NULL;
}

void roster_clear(struct roster *roster)
{
    free(roster->workers);
    message_free(roster->aside);
    *roster = (struct roster){roster->env, roster->generation, .all_joins = roster->all_joins,
                              .all_evictions = roster->all_evictions};
}

/* ---- Workers */

/* Where that id is, or belongs. */
static uint32_t place_of(const struct roster *roster, uint32_t id)
{
    uint32_t low = 0, high = roster->count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (roster->workers[middle]->id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct worker *roster_find(const struct roster *roster, uint32_t id)
{
    uint32_t at = place_of(roster, id);
    return at < roster->count && roster->workers[at]->id == id ? roster->workers[at] : NULL;
}

static bool make_room(struct roster *roster)
{
    if (roster->count < roster->room)
        return true;
    uint32_t room = 2 * roster->room + 8;
    struct worker **workers = reallocarray(roster->workers, room, sizeof(struct worker *));
    if (workers) {
        roster->workers = workers;
        roster->room = room;
    }
    return workers != NULL;
}

struct worker *roster_add(struct roster *roster, struct session *session, uint32_t id,
                          const Pb__Attach *attach, struct watch *watch)
{
    struct worker *worker = make_room(roster) ? malloc(sizeof *worker) : NULL;
    if (!worker)
        return NULL;
    *worker = (struct worker){session,
                              watch,
                              id,
                              {attach->world, attach->rank, attach->size},
                              .observer = attach->observer,
                              .stores = attach->stores && !attach->observer};
    uint32_t at = place_of(roster, id);
    memmove(&roster->workers[at + 1], &roster->workers[at],
            (roster->count++ - at) * sizeof(struct worker *));
    roster->workers[at] = worker;
    roster->last_id = (uint32_t)max_u64(roster->last_id, id);
    worker->received = attach->received;
    generation_note_attach(roster->generation);
    roster->trainers += !worker->observer;
    roster->all_joins += !worker->observer;
    budget_count_workers(roster->env->budget, !worker->observer);
    session_set_worker(session, worker, id);
    return worker;
}

bool roster_link(struct roster *roster, struct worker *worker, uint32_t lane,
                 struct channel *channel)
{
    if (!lanes_attach(roster->generation->lanes, lane, worker->id, worker->session->name,
                      worker->seat, channel))
        return false;
    budget_count_connections(roster->env->budget, !(worker->linked_lanes >> lane & 1));
    worker->linked_lanes |= (uint64_t)1 << lane;
    return true;
}

static bool has_no_step(const struct roster *roster)
{
    return roster->queue->next_step == roster->generation->start.step;
}

/* They all rested a moment ago, so only one that has just left can be missing, or one that waits
 * for a shard to be given up. */
static uint64_t patience_ms(const struct roster *roster)
{
    return roster->queue->spec->deterministic ? 3 * (uint64_t)roster->env->config->timeout_ms
                                              : RETURN_MS;
}

bool roster_awaits_return(const struct roster *roster)
{
    return roster->returning && has_no_step(roster) &&
           roster->env->clock->now_ms - roster->open_since_ms < 2 * patience_ms(roster);
}

void roster_enlist(struct roster *roster, struct worker *worker, const Pb__Enlist *enlist)
{
    uint64_t now_ms = roster->env->clock->now_ms;
    worker->enlisted = true;
    worker->member = (struct member){
        .id = worker->id,
        .place = enlist->place,
        .samples = enlist->samples,
        .quorum = enlist->quorum,
        .quorum_until_ms = enlist->patience_ms ? now_ms + enlist->patience_ms : 0,
    };
    uint32_t aggregate = roster->queue->spec->aggregate; /* a backup worker may be far behind */
    if (roster->returning && has_no_step(roster))
        queue_expect(roster->queue,
                     (struct expected){
                         aggregate && aggregate < roster->returning ? aggregate : roster->returning,
                         roster->kept_ids, now_ms + patience_ms(roster)});
    queue_add(roster->queue, &worker->member, now_ms);
}

void roster_expect(struct roster *roster, const Pb__Placement *placement)
{
    roster->last_id = roster->kept_ids = placement->last_worker;
    roster->returning = (uint32_t)placement->n_workers;
    roster->left_in_order = placement->n_workers == 0;
    roster->left_ms = roster->open_since_ms = roster->env->clock->now_ms;
}

uint32_t roster_choose_id(const struct roster *roster, const struct session *session, uint32_t wish)
{
    if (session->reset_stamp && session->reset_stamp == roster->generation->stamp)
        return 1;
    bool granted = false;
    for (size_t i = 0; roster->returning && i < roster->env->route->jobs[0]->n_workers; i++)
        granted |= roster->env->route->jobs[0]->workers[i] == wish;
    granted = granted && wish && roster->queue && has_no_step(roster);
    return granted ? wish : (uint32_t)max_u64(roster->last_id, 1) + 1;
}

void roster_restore_queue(struct roster *roster, const Pb__Queue *state, uint64_t unheard_rosters,
                          uint32_t last_id)
{
    roster->last_id =
        (uint32_t)max_u64(max_u64(roster->last_id, last_id), state ? state->last_worker : 0);
    queue_restore(roster->queue, state, unheard_rosters);
}

void roster_restore_member(struct roster *roster, struct worker *worker,
                           const Pb__QueueMember *state)
{
    worker->enlisted = true;
    queue_restore_member(roster->queue, &worker->member, state, worker->received);
}

void roster_blame(struct worker *worker, const char *expulsion)
{
    worker->expulsion = expulsion;
}

void roster_remove(struct roster *roster, struct worker *worker, uint64_t used)
{
    const struct job_env *env = roster->env;
    uint32_t at = place_of(roster, worker->id);
    memmove(&roster->workers[at], &roster->workers[at + 1],
            (--roster->count - at) * sizeof(struct worker *));
    for (uint32_t i = 0; worker->seat.world && i < roster->count; i++)
        roster->workers[i]->bereft |= roster->workers[i]->seat.world == worker->seat.world;
    if (!worker->observer) {
        roster->trainers--;
        roster->left_in_order = used != NO_STEP;
        roster->left_ms = env->clock->now_ms;
        budget_count_workers(env->budget, -1);
    }
    budget_count_connections(env->budget, -__builtin_popcountll(worker->linked_lanes));
    session_set_worker(worker->session, NULL, worker->id);
    if (worker->enlisted && roster->queue)
        queue_remove(roster->queue, &worker->member, used, env->clock->now_ms);
    free(worker);
}

void roster_count_eviction(struct roster *roster)
{
    roster->evictions++;
    roster->all_evictions++;
}

/* ---- News */

void roster_take(struct roster *roster, const Pb__Roster *news)
{
    if (news->version > roster->version) {
        roster->version = news->version;
        lanes_set_roster(roster->generation->lanes, news);
    }
}

bool roster_set_aside(struct roster *roster, const Pb__Roster *news)
{
    if (roster->aside && roster->aside->version >= news->version)
        return true;
    Pb__Roster *copy = message_clone(&news->base);
    if (copy) {
        message_free(roster->aside);
        roster->aside = copy;
    }
    return copy != NULL;
}

void roster_take_aside(struct roster *roster)
{
    if (roster->aside)
        roster_take(roster, roster->aside);
}

void roster_send(struct roster *roster, struct session *session)
{
    const struct queue *queue = roster->queue;
    if (session->roster_sent >= queue->roster_version)
        return;
    uint32_t ids[MAX_WORKERS];
    uint64_t first_steps[MAX_WORKERS];
    Pb__Roster news = PB__ROSTER__INIT;
    news.version = queue->roster_version;
    news.stamp = roster->generation->stamp;
    news.workers = ids;
    news.first_steps = first_steps;
    for (uint32_t i = 0; i < roster->count; i++) {
        const struct worker *worker = roster->workers[i];
        if (worker->enlisted && worker->member.first_step != NO_STEP) {
            ids[news.n_workers++] = worker->id;
            first_steps[news.n_first_steps++] = worker->member.first_step;
        }
    }
    roster_take(roster, &news);
    session_send_roster(session, &news);
}

/* ---- Progress */

struct point roster_next_point(const struct roster *roster)
{
    struct point point = roster->generation->start;
    point.step = roster->queue->next_step;
    point.position = roster->queue->position;
    return point;
}

struct point roster_furthest_point(const struct roster *roster)
{
    struct point point = roster->generation->reached;
    if (roster->generation->phase != PB__PHASE__READY)
        return point;
    lanes_progress(roster->generation->lanes, &point);
    if (roster->queue)
        point_raise(&point, roster->queue->next_step, roster->queue->position);
    return point;
}

#include "psd/shard/posts.h"

#include <string.h>

/* It points into both. */
static Pb__Charter route_of(const Pb__Charter *charter, Pb__Placement **placement)
{
    Pb__Charter route = *charter;
    route.n_jobs = 1;
    route.jobs = placement;
    route.n_absent = route.n_departed = 0;
    return route;
}

void posts_send_route(const struct posts *posts, struct channel *channel, Pb__Placement *placement)
{
    Pb__Charter charter = route_of(posts->set->charter, &placement);
    Pb__Route route = PB__ROUTE__INIT;
    route.charter = &charter;
    channel_send(channel, &route.base);
    Pb__Refusal refusal = PB__REFUSAL__INIT;
    refusal.reason = MOVED_REASON;
    channel_send(channel, &refusal.base);
}

/* ---- Replicas */

static struct replica *find_replica(const struct posts *posts, const char *name, uint64_t placement,
                                    uint32_t part)
{
    EACH_REPLICA(replica, posts) {
        if (replica->placement == placement && replica->part == part &&
            strcmp(replica->job, name) == 0)
            return replica;
    }
    return NULL;
}

static void drop_replica(struct replica *replica)
{
    LIST_REMOVE(replica, link);
    replica_destroy(replica);
}

static bool is_held_by(const Pb__Holders *holders, uint64_t member)
{
    return holders->owner == member || holders->copy == member;
}

static void review_replica(struct posts *posts, struct replica *replica)
{
    const Pb__Charter *charter = set_awake(posts->set);
    const Pb__Placement *placement = charter ? charter_job(charter, replica->job) : NULL;
    if (placement && replica->early && placement->id == replica->placement)
        replica_begin(replica, placement);
    bool stays =
        placement &&
        (replica->early ? placement->next_id == replica->placement
                        : placement->id == replica->placement && !replica->over &&
                              is_held_by(placement->parts[replica->part], posts->set->self));
    if (!stays)
        drop_replica(replica);
}

/* This is the fence: once a member has been replaced, nobody acknowledges its steps. */
static bool may_feed(const Pb__Placement *placement, const Pb__Feed *feed, uint64_t self)
{
    if (feed->placement == placement->id)
        return feed->part < placement->n_parts && placement->parts[feed->part]->copy == self &&
               placement->parts[feed->part]->owner == feed->from;
    return feed->placement == placement->next_id && feed->part < placement->n_next &&
           is_held_by(placement->next[feed->part], self);
}

void posts_accept_feed(struct posts *posts, struct channel *channel, const struct frame *frame)
{
    const Pb__Feed *feed = frame->header;
    const Pb__Charter *charter = set_awake(posts->set);
    const Pb__Placement *placement =
        charter && charter->set == feed->set ? charter_job(charter, feed->job) : NULL;
    struct point start = point_from(feed->start);
    struct error refusal = {"its set has placed the job otherwise"};
    struct replica *replica = find_replica(posts, feed->job, feed->placement, feed->part);
    bool allowed = placement && start.job && may_feed(placement, feed, posts->set->self);
    if (allowed && replica && replica->heritage.stamp != feed->stamp) {
        struct point known = replica->heritage.start;
        allowed =
            !replica->early && (known.job != start.job || known.generation <= start.generation);
        if (allowed)
            drop_replica(replica);
        replica = NULL;
    }
    if (allowed && !replica && !feed->synced &&
        (replica = replica_create(posts->table->env, frame, placement, &refusal)))
        LIST_INSERT_HEAD(&posts->replicas, replica, link);
    if (allowed && replica)
        replica_accept(replica, channel, feed);
    else
        channel_refuse(channel, false, "%s", refusal.text);
}

void posts_accept_reader(struct posts *posts, struct channel *channel, const Pb__Link *link)
{
    EACH_REPLICA(replica, posts) {
        if (!replica->early && replica->heritage.stamp == link->stamp &&
            replica->part == link->part) {
            replica_link(replica, channel, link);
            return;
        }
    }
    channel_refuse(channel, false, "this shard has no copy of that part");
}

/* ---- Jobs */

/* A job that ran before its set woke stays as it is, if it is placed as it ran. */
static bool fits(const struct posts *posts, const struct job_env *env,
                 const Pb__Placement *placement)
{
    if (env->post.set)
        return env->post.placement == placement->id && env->post.owner == posts->set->self &&
               placement->parts[env->index]->owner == posts->set->self;
    return !placement->stamp && env->count == placement->n_parts &&
           placement->parts[env->index]->owner == posts->set->self &&
           placement->parts[env->index]->lanes == env->lane_count;
}

static void review_job(struct posts *posts, struct entry *entry)
{
    const Pb__Charter *charter = set_awake(posts->set);
    const struct job_parts *parts = entry_parts(entry);
    const struct job_env *env = &parts->env;
    Pb__Placement *placement = charter ? charter_job(charter, env->name) : NULL;
    entry->placed = placement != NULL;
    entry->idle_ms *= entry->placed;
    if (placement)
        entry->wanted_ms = 0;
    if (env->count == 0)
        return;
    if (!placement) {
        if (charter && !env->post.set && !TAILQ_EMPTY(&parts->sessions.open))
            entry->wanted_ms = env->clock->now_ms + 1;
        else if (!charter || generation_is_blank(&parts->generation))
            job_leave_post(entry->job, NULL, charter ? MOVED_REASON : EXIT_REASON);
        return;
    }
    Pb__Charter route = route_of(charter, &placement);
    entry->handed_over = false;
    if (!fits(posts, env, placement)) {
        entry->handed_over = placement->stamp && placement->n_workers > 0 &&
                             parts->generation.live &&
                             !spec_is_held(parts->generation.live->job.spec);
        job_leave_post(entry->job, &route, MOVED_REASON);
        return;
    }
    Pb__Charter *copy =
        env->route && env->route->epoch == charter->epoch ? NULL : message_clone(&route.base);
    if (copy && env->route)
        job_follow(entry->job, copy);
    else if (copy)
        job_take_post(entry->job, copy, env->index, NULL);
}

/* A replica that lacks anything is no use. The part then begins empty, and the job recovers. */
static void take_part(struct posts *posts, struct job *home, Pb__Placement *placement,
                      uint32_t part)
{
    Pb__Charter route = route_of(posts->set->charter, &placement);
    Pb__Charter *copy = message_clone(&route.base);
    struct job *job = !copy                           ? NULL
                      : job_parts(home)->env.post.set ? table_add_ward(posts->table, home)
                                                      : home;
    if (!job) {
        message_free(copy);
        return;
    }
    struct replica *replica = find_replica(posts, placement->job, placement->id, part);
    if (!replica || !replica_close(replica)) {
        if (replica)
            drop_replica(replica);
        job_take_post(job, copy, part, NULL);
        return;
    }
    LIST_REMOVE(replica, link);
    struct heritage heritage = replica_bequeath(replica);
    posts->take_overs += heritage.takes_over;
    posts->moves += !heritage.takes_over;
    job_take_post(job, copy, part, &heritage);
}

static void take_parts(struct posts *posts, Pb__Placement *placement)
{
    struct entry *entry = table_get(posts->table, placement->job);
    if (!entry)
        return;
    struct job *home = entry->job;
    const struct job_env *env = &job_parts(home)->env;
    bool exposed = placement_count_exposed(posts->set->charter, placement) > 0;
    entry->placed = true;
    entry->exposed_ms = !exposed            ? 0
                        : entry->exposed_ms ? entry->exposed_ms
                                            : env->config->now_ns() / 1000000 + 1;
    if (env->count > 0 && env->post.placement != placement->id &&
        !job_leave_post(home, NULL, MOVED_REASON))
        return; /* the disk still has what it served before */
    for (uint32_t i = 0; i < placement->n_parts; i++) {
        if (placement->parts[i]->owner == posts->set->self &&
            !table_find_part(posts->table, placement->job, placement->id, i))
            take_part(posts, home, placement, i);
    }
}

void posts_advance(struct posts *posts)
{
    const Pb__Charter *charter = set_awake(posts->set);
    struct table *table = posts->table;
    if (!charter && !posts->set->joining_ms && !posts->set->drained && !posts->epoch)
        return;
    for (struct replica *replica = LIST_FIRST(&posts->replicas), *next; replica; replica = next) {
        next = LIST_NEXT(replica, link);
        review_replica(posts, replica);
    }
    for (uint32_t i = table->count; i-- > 0;) {
        review_job(posts, &table->jobs[i]);
        const struct job_env *env = &entry_parts(&table->jobs[i])->env;
        if (env->is_ward && !env->post.set)
            table_remove(table, &table->jobs[i]);
    }
    for (size_t i = 0; charter && i < charter->n_jobs; i++)
        take_parts(posts, charter->jobs[i]);
    EACH_ENTRY(entry, table) {
        if (entry_parts(entry)->env.is_ward || entry_parts(entry)->generation.awaits_workers)
            job_watch_home(entry->job);
    }
    bool alone = !charter && !posts->set->joining_ms && !posts->set->drained;
    EACH_ENTRY(entry, table)
        alone &= !entry_parts(entry)->env.post.set;
    EACH_ENTRY(entry, table) {
        if (alone)
            job_take_own_post(entry->job);
    }
    posts->epoch = charter ? charter->epoch : alone ? 0 : UINT64_MAX;
}

void posts_free(struct posts *posts)
{
    for (struct replica *replica = LIST_FIRST(&posts->replicas), *next; replica; replica = next) {
        next = LIST_NEXT(replica, link);
        drop_replica(replica);
    }
}

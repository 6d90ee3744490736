#include "psd/shard/steward.h"

#include "psd/shard/estate.h"

#include <stdlib.h>
#include <string.h>

#include "proto/table.h"
#include "psd/set/words.h"

#define FIRST_RETRY_MS 125
#define RETRY_DOUBLINGS 9

/* ---- Progress */

struct progress_room {
    Pb__Progress progress;
    Pb__Point halt;
};

static void add_part(struct progress_room *room, const struct job_parts *parts, bool first)
{
    const struct move *move = &parts->move;
    Pb__Progress *progress = &room->progress;
    bool runs = parts->generation.phase == PB__PHASE__READY && !parts->generation.awaits_workers &&
                parts->env.post.set && (!move->next_id || parts->feeds.groups[FEED_BUILD].key);
    bool agrees =
        first || (progress->stamp == parts->generation.stamp && progress->next_id == move->next_id);
    progress->stamp = runs && agrees ? parts->generation.stamp : 0;
    progress->blank = (first || progress->blank) && generation_is_blank(&parts->generation);
    progress->next_id = move->next_id;
    progress->stage = first || move->stage < progress->stage ? move->stage : progress->stage;
    if (move->halting && move->halt.job) {
        room->halt = point_message(move->halt);
        progress->halt = &room->halt;
    }
}

static void tell_progress(const struct table *table, struct set *set)
{
    struct progress_room *rooms = calloc(table->count, sizeof *rooms + sizeof(Pb__Progress *));
    if (!rooms)
        return;
    Pb__Progress **list = (Pb__Progress **)(rooms + table->count);
    size_t count = 0;
    EACH_ENTRY(entry, table) {
        if (job_use(entry->job) != JOB_ACTIVE)
            continue;
        size_t at = entry_parts(entry)->env.is_ward ? 0 : count;
        while (at < count && strcmp(list[at]->job, job_name(entry->job)) != 0)
            at++;
        if (at == count) {
            rooms[at].progress = (Pb__Progress)PB__PROGRESS__INIT;
            rooms[at].progress.job = (char *)job_name(entry->job);
            list[at] = &rooms[at].progress;
        }
        add_part(&rooms[at], entry_parts(entry), at == count);
        count += at == count;
    }
    /* A part that is empty does not run either. */
    EACH_ENTRY(entry, table) {
        for (size_t at = 0;
             entry_parts(entry)->env.post.set && job_use(entry->job) != JOB_ACTIVE && at < count;
             at++)
            list[at]->stamp *= strcmp(list[at]->job, job_name(entry->job)) != 0;
    }
    words_tell_progress(set, list, count, set->draining && !estate_is_settled(table));
    free(rooms);
}

static const Pb__Progress *find_progress(const Pb__Word *word, const char *name)
{
    for (size_t i = 0; word && i < word->n_jobs; i++) {
        if (strcmp(word->jobs[i]->job, name) == 0)
            return word->jobs[i];
    }
    return NULL;
}

/* Of all owners of a job, as far as they have spoken in this epoch. */
struct consensus {
    bool idle;   /* each has, and holds nothing */
    bool blank;  /* each has, and holds no values */
    bool runs;   /* each has, and runs the steward's generation with this next placement */
    bool broken; /* one has taken that up, and does not */
    Pb__Progress__Stage stage;
};

static struct consensus poll_owners(const struct set *set, const Pb__Placement *placement,
                                    uint64_t stamp)
{
    struct consensus all = {true, true, stamp != 0, false, PB__PROGRESS__STAGE__STILL};
    for (size_t i = 0; i < placement->n_parts; i++) {
        const Pb__Word *word =
            placement->parts[i]->owner ? words_progress_of(set, placement->parts[i]->owner) : NULL;
        const Pb__Progress *progress = find_progress(word, placement->job);
        bool current = progress && progress->next_id == placement->next_id;
        all.idle &= word && !progress;
        all.blank &= word && (!progress || progress->blank);
        all.runs &= current && progress->stamp == stamp;
        all.broken |= (word && !progress) || (current && (!stamp || progress->stamp != stamp));
        all.stage = current && progress->stage < all.stage ? progress->stage : all.stage;
    }
    return all;
}

static struct job *find_first_part(const struct table *table, const struct set *set,
                                   const Pb__Placement *placement)
{
    return placement->parts[0]->owner == set->self
               ? table_find_part(table, placement->job, placement->id, 0)
               : NULL;
}

static void halt_if_ready(struct job *job, const struct set *set, const Pb__Placement *placement)
{
    const struct job_parts *parts = job_parts(job);
    if (parts->move.next_id != placement->next_id)
        return;
    if (parts->env.index == 0) {
        struct consensus all = poll_owners(set, placement, parts->generation.stamp);
        if (all.runs && all.stage >= PB__PROGRESS__STAGE__READY)
            job_halt(job);
        return;
    }
    const Pb__Progress *first =
        find_progress(words_progress_of(set, placement->parts[0]->owner), placement->job);
    if (first && first->next_id == placement->next_id && first->stamp == parts->generation.stamp &&
        point_from(first->halt).job && !parts->move.halt.job)
        job_note_halt(job, point_from(first->halt));
}

void steward_advance(struct table *table, struct set *set)
{
    const Pb__Charter *charter = set_awake(set);
    if (!charter)
        return;
    tell_progress(table, set);
    EACH_ENTRY(entry, table) {
        const struct job_env *env = &entry_parts(entry)->env;
        const Pb__Placement *placement = charter_job(charter, env->name);
        if (placement && placement->next_id && env->post.placement == placement->id)
            halt_if_ready(entry->job, set, placement);
        if (placement && placement->failures != entry->failures) {
            entry->failures = placement->failures;
            entry->retry_ms = entry->failures ? env->clock->now_ms +
                                                    ((uint64_t)FIRST_RETRY_MS
                                                     << min_u64(entry->failures, RETRY_DOUBLINGS))
                                              : 0;
            if (entry->failures && !env->is_ward && env->post.set)
                log_warning(env->log, "the job lacks a copy, or cannot move, until another try: %s",
                            placement->failure);
        }
    }
}

static bool has_silent_member(const struct set *set)
{
    EACH_CONTACT(contact, &set->mesh) {
        if (contact->kind == CONTACT_MEMBER &&
            (contact->dead || contact->silent_ms > set->env->config->timeout_ms / 2))
            return true;
    }
    return false;
}

/* psctl may be watching a job that has no workers yet. */
void steward_tick(struct table *table, const struct set *set)
{
    const Pb__Charter *charter = set_awake(set);
    bool outage = has_silent_member(set);
    EACH_ENTRY(entry, table) {
        if (outage)
            job_note_outage(entry->job);
        const struct job_parts *parts = entry_parts(entry);
        const Pb__Placement *placement = charter ? charter_job(charter, parts->env.name) : NULL;
        bool idle = placement && job_use(entry->job) != JOB_ACTIVE &&
                    (TAILQ_EMPTY(&parts->sessions.open) || !placement_is_even(charter, placement));
        entry->idle_ms = idle ? entry->idle_ms + heartbeat_ms(parts->env.config->timeout_ms) : 0;
        if (entry->wanted_ms && parts->env.clock->now_ms > entry->wanted_ms + HANDSHAKE_TIMEOUT_MS)
            entry->wanted_ms = 0;
    }
}

/* ---- Motions */

static void report_feeds(const struct job_parts *parts, struct draft *draft,
                         Pb__Placement *placement)
{
    const struct feed_group *guard = &parts->feeds.groups[FEED_GUARD],
                            *build = &parts->feeds.groups[FEED_BUILD];
    const Pb__Holders *own = placement->parts[parts->env.index];
    if (own->owner != parts->env.post.owner)
        return;
    if (guard->failure.text[0] && own->copy == guard->key)
        draft_drop_copy(draft, placement, parts->env.index, guard->failure.text);
    else if (build->failure.text[0] && placement->next_id == build->key)
        draft_cancel_move(draft, placement, build->failure.text);
}

static void commit(const struct job_parts *first, struct draft *draft, Pb__Placement *placement)
{
    struct point halt = first->move.halt;
    halt.generation++;
    Pb__Point point = point_message(halt);
    Pb__Placement start = PB__PLACEMENT__INIT;
    start.stamp = key_hash((int64_t)(first->generation.stamp + placement->next_id)) | 1;
    start.start = &point;
    start.last_worker = first->roster.last_id;
    uint32_t ids[MAX_WORKERS];
    start.workers = ids;
    for (; start.n_workers < first->roster.queue->member_count; start.n_workers++)
        ids[start.n_workers] = first->roster.queue->members[start.n_workers]->id;
    draft_commit_move(draft, placement, &start);
}

static void steer(struct entry *home, struct job *first, const struct set *set, struct draft *draft,
                  Pb__Placement *placement)
{
    const struct job_parts *parts = job_parts(first);
    struct consensus all = poll_owners(set, placement, parts->generation.stamp);
    /* A client may be on its way to it, which matters less than a shard that waits to leave. */
    uint64_t patience_ms = placement_is_even(draft->charter, placement) ? HANDSHAKE_TIMEOUT_MS : 1;
    bool unused = all.idle && home->idle_ms >= patience_ms && job_use(first) != JOB_ACTIVE;
    if (unused || (all.blank && placement_is_outdated(set->charter, placement))) {
        home->closing_epoch = set->charter->epoch; /* no job may begin there meanwhile */
        draft_unplace(draft, placement);
    } else if (!placement->next_id) {
        if (all.runs && job_can_move(first) && parts->env.clock->now_ms >= home->retry_ms &&
            home->failures == placement->failures && charter_count_active(draft->charter) > 0 &&
            !placement_is_even(draft->charter, placement) &&
            !(placement->failures % 2 == 0 && placement->failures > 0 &&
              draft_add_copies(draft, placement)))
            draft_begin_move(draft, placement);
    } else if (all.runs && all.stage == PB__PROGRESS__STAGE__STILL && parts->move.halt.job) {
        commit(parts, draft, placement);
    } else if (all.broken || (!parts->move.halt.job && !job_can_move(first))) {
        draft_cancel_move(draft, placement, NULL);
    }
}

/* A job that began now might miss its newest checkpoint. */
static bool awaits_files(const struct set *set)
{
    for (size_t i = 0; i < set->charter->n_members; i++) {
        const Pb__Member *member = set->charter->members[i];
        const Pb__Word *word = words_progress_of(set, member->id);
        if (member->draining && (!word || word->bequeaths))
            return true;
    }
    return false;
}

void steward_amend(struct table *table, const struct set *set, struct draft *draft)
{
    bool wakes = draft->charter->asleep;
    EACH_ENTRY(entry, table) {
        const struct job_parts *parts = entry_parts(entry);
        Pb__Placement *placement = charter_job(draft->charter, parts->env.name);
        if (placement && placement->id == parts->env.post.placement)
            report_feeds(parts, draft, placement);
        else if (!placement && (wakes ? job_use(entry->job) == JOB_ACTIVE
                                      : entry->wanted_ms && !awaits_files(set)))
            draft_place(draft, parts->env.name);
    }
    EACH_ENTRY(entry, table) {
        Pb__Placement *placement = charter_job(draft->charter, job_name(entry->job));
        struct job *first = placement && !entry_parts(entry)->env.is_ward
                                ? find_first_part(table, set, placement)
                                : NULL;
        if (first)
            steer(entry, first, set, draft, placement);
    }
}

#include "psd/shard/arrivals.h"

#include "proto/job_name.h"
#include "psd/job/budget.h"
#include "psd/set/words.h"
#include "psd/shard/survey.h"

static struct arrivals *arrivals_of(struct guests *guests)
{
    return CONTAINER_OF(guests, struct arrivals, guests);
}

static const char *name_of(const Pb__Open *open)
{
    return *open->job ? open->job : DEFAULT_JOB;
}

/* A worker is let in only if its data connections will be. Returns NULL with a lasting refusal, or
 * without one if the shard is out of memory or exiting. */
static struct entry *find_home(struct arrivals *arrivals, const Pb__Open *open,
                               struct error *refusal)
{
    struct table *table = arrivals->table;
    const struct budget *budget = table->env->budget;
    struct entry *home = table_find(table, name_of(open));
    if (open->is_worker && budget->seats >= budget_max_seats(budget))
        budget_describe_seats(budget, refusal);
    else if (!home && job_name_check(name_of(open), refusal) == 0 && table->count >= MAX_JOBS &&
             !table_forget(table, 0))
        error_format(refusal,
                     "psd has reached its limit of %d jobs, which counts those with checkpoints; "
                     "use a name that 'psctl jobs' lists, or move old checkpoints away and restart "
                     "psd",
                     MAX_JOBS);
    if (refusal->text[0])
        return NULL;
    return home || *arrivals->exiting ? home : table_get(table, name_of(open));
}

/* ---- Waiting for the set */

static bool is_own(const struct set *set, const Pb__Placement *placement, struct post post)
{
    return post.set == set->charter->set && post.placement == placement->id &&
           post.owner == set->self && post.part < placement->n_parts &&
           placement->parts[post.part]->owner == set->self;
}

static bool open_must_wait(struct arrivals *arrivals, const Pb__Open *open)
{
    const struct set *set = arrivals->set;
    struct error refusal = {""};
    if (!set_awake(set))
        return set->charter && set->council.obliged; /* a job that began now would not be placed */
    struct entry *home = find_home(arrivals, open, &refusal);
    const Pb__Placement *placement = charter_job(set->charter, name_of(open));
    struct post post = post_from(open->post);
    if (!home || set->exiting || (!placement && set->trouble.text[0]))
        return false;
    if (!placement && !home->wanted_ms)
        set->env->config->host->wake(set->env->config->host);
    home->wanted_ms = placement ? 0 : set->env->clock->now_ms + 1;
    return !placement || home->closing_epoch == set->charter->epoch ||
           (is_own(set, placement, post) &&
            !table_find_part(arrivals->table, placement->job, post.placement, post.part));
}

static struct job *find_post(const struct arrivals *arrivals, const Pb__Open *open)
{
    const Pb__Placement *placement = charter_job(arrivals->set->charter, name_of(open));
    struct post post = post_from(open->post);
    return placement && is_own(arrivals->set, placement, post)
               ? table_find_part(arrivals->table, placement->job, post.placement, post.part)
               : NULL;
}

static bool send_elsewhere(struct arrivals *arrivals, struct channel *channel, const Pb__Open *open)
{
    const Pb__Charter *charter = set_awake(arrivals->set);
    Pb__Placement *placement = charter ? charter_job(charter, name_of(open)) : NULL;
    if (!placement || find_post(arrivals, open))
        return false;
    posts_send_route(arrivals->posts, channel, placement);
    return true;
}

static bool link_must_wait(const struct arrivals *arrivals, const Pb__Link *link)
{
    EACH_ENTRY(entry, arrivals->table) {
        const struct job_parts *parts = entry_parts(entry);
        if (link->early && link->stamp == parts->generation.stamp &&
            (!parts->env.route || link->part == parts->env.index))
            return !roster_find(&parts->roster, link->worker);
    }
    return false;
}

/* A member that was away during a --restart must not spread what the others have set aside. */
static bool is_foreign(const struct arrivals *arrivals, const Pb__Deposit *deposit)
{
    const struct entry *home = deposit->spare ? table_find(arrivals->table, deposit->job) : NULL;
    const struct catalog *catalog = home ? entry_parts(home)->files.catalog : NULL;
    return catalog && catalog->count > 0 &&
           catalog->parts[0].point.job != part_from(deposit->part).point.job;
}

static enum reception screen(struct guests *guests, struct channel *channel,
                             const struct frame *frame)
{
    struct arrivals *arrivals = arrivals_of(guests);
    const Pb__Charter *charter = set_awake(arrivals->set);
    bool in_set = guests->env->config->copies > 0,
         waits = posts_lag(arrivals->posts) && !*arrivals->exiting;
    switch (frame->type) {
    case MESSAGE_OPEN:
        if (waits || open_must_wait(arrivals, frame->header))
            return RECEPTION_WAITS;
        return send_elsewhere(arrivals, channel, frame->header) ? RECEPTION_ANSWERED
                                                                : RECEPTION_TAKEN;
    case MESSAGE_FEED:
        waits |= !charter || charter->epoch < ((const Pb__Feed *)frame->header)->epoch;
        return waits ? RECEPTION_WAITS : RECEPTION_TAKEN;
    case MESSAGE_SURVEY:
        if (in_set)
            survey_answer(arrivals->posts, arrivals->set, channel, frame->header);
        return in_set ? RECEPTION_ANSWERED : RECEPTION_UNKNOWN;
    case MESSAGE_BEAT:
    case MESSAGE_DEPOSIT:
        return in_set ? RECEPTION_TAKEN : RECEPTION_UNKNOWN;
    case MESSAGE_LINK:
        return link_must_wait(arrivals, frame->header) ? RECEPTION_WAITS : RECEPTION_TAKEN;
    default:
        return RECEPTION_UNKNOWN;
    }
}

/* ---- Taking a connection */

static void admit_to_set(struct arrivals *arrivals, struct channel *channel, const Pb__Open *open)
{
    const struct set *set = arrivals->set;
    struct job *job = find_post(arrivals, open);
    if (job)
        job_admit(job, channel, open);
    else if (set->exiting)
        channel_refuse(channel, false, EXIT_REASON);
    else
        channel_refuse(channel, false, "it waits for %s", set->trouble.text);
}

static void admit(struct arrivals *arrivals, struct channel *channel, const Pb__Open *open)
{
    struct error refusal = {""};
    const struct entry *home = find_home(arrivals, open, &refusal);
    if (refusal.text[0]) {
        guests_log(&arrivals->guests, channel->peer, refusal.text, true);
        channel_refuse(channel, true, "%s", refusal.text);
    } else if (!home) {
        channel_refuse(channel, false, *arrivals->exiting ? EXIT_REASON : "psd is out of memory");
    } else if (set_awake(arrivals->set)) {
        admit_to_set(arrivals, channel, open);
    } else if (open->post || arrivals->set->joining_ms || arrivals->posts->epoch) {
        channel_refuse(channel, false, STRANGER_REASON);
    } else {
        job_admit(home->job, channel, open);
    }
}

static void link_up(struct arrivals *arrivals, struct channel *channel, const Pb__Link *link)
{
    if (link->reads_copy) {
        posts_accept_reader(arrivals->posts, channel, link);
        return;
    }
    EACH_ENTRY(entry, arrivals->table) {
        if (job_link(entry->job, channel, link))
            return;
    }
    channel_refuse(channel, false, "this worker is no longer part of the job");
}

static int arrived(struct guests *guests, struct channel *channel, const struct frame *frame,
                   struct error *error)
{
    struct arrivals *arrivals = arrivals_of(guests);
    struct shard_disk *disk = guests->env->config->disk;
    if (frame->type == MESSAGE_BEAT)
        return words_accept(arrivals->set, channel, frame, error);
    if (frame->type == MESSAGE_OPEN)
        admit(arrivals, channel, frame->header);
    else if (frame->type == MESSAGE_LINK)
        link_up(arrivals, channel, frame->header);
    else if (frame->type == MESSAGE_FEED && *arrivals->exiting)
        channel_refuse(channel, false, "it is exiting");
    else if (frame->type == MESSAGE_FEED)
        posts_accept_feed(arrivals->posts, channel, frame);
    else if (disk && disk->named && is_foreign(arrivals, frame->header))
        channel_refuse(channel, false,
                       "its folder has another run of that job. Move the files of the one that is "
                       "over out of their --checkpoint-dir");
    else if (disk && disk->deposit)
        disk->deposit(disk, channel, frame);
    else
        channel_refuse(channel, true, "it has --checkpoint-dir none");
    return 0;
}

void arrivals_init(struct arrivals *arrivals, const struct job_env *env)
{
    arrivals->guests = (struct guests){env, screen, .arrived = arrived};
    guests_init(&arrivals->guests);
}

#include "psd/shard/shard.h"

#include <stdlib.h>
#include <string.h>

#include "proto/job_name.h"
#include "psd/job/budget.h"
#include "psd/set/words.h"
#include "psd/shard/arrivals.h"
#include "psd/shard/estate.h"
#include "psd/shard/steward.h"
#include "psd/shard/survey.h"

#define REMEMBERED_JOBS 256 /* that have ended, and left no file */

struct shard {
    struct shard_config config;
    struct shard_clock clock;
    struct budget budget;
    struct job_env env;
    struct set set;
    struct table table;
    struct posts posts;
    struct estate estate;
    struct arrivals arrivals;

    uint64_t vain_drain_ms; /* after a signal, in which no job was on its way out */
    uint64_t quiet_until_ms;
    bool signalled, exited;
    bool done; /* --exit-when-done, and a job is */
};

/* ---- The end of the process */

static bool is_busy(const struct shard *shard, const struct job *except)
{
    EACH_ENTRY(entry, &shard->table) {
        if (entry->job != except &&
            (shard->signalled ? !entry->closed : job_use(entry->job) == JOB_ACTIVE))
            return true;
    }
    return false;
}

static void exit_now(struct shard *shard)
{
    shard->exited = true;
    guests_drop_all(&shard->arrivals.guests, EXIT_REASON);
    EACH_ENTRY(entry, &shard->table) {
        job_close(entry->job, true);
        shard->table.status |= entry->status;
    }
    set_say_farewell(&shard->set);
    shard->config.host->exit(shard->config.host, shard->table.status);
}

static void on_closed(void *owner, struct job *job, int status, bool stopped)
{
    struct shard *shard = owner;
    shard->done |= shard->config.exit_when_done;
    bool wanted =
        shard->signalled || shard->done || (stopped && job_name_is_default(job_name(job)));
    bool exits = wanted && !is_busy(shard, job);
    EACH_ENTRY(entry, &shard->table) {
        if (entry->job != job)
            continue;
        if (shard->signalled ? status != 0 : exits || shard->done)
            entry->status = status;
        entry->closed |= shard->signalled;
    }
    if (exits)
        exit_now(shard);
    else
        job_close(job, shard->signalled);
    if (wanted && !exits && !shard->signalled && !job_parts(job)->env.post.set)
        log_info(shard->config.log, "staying for the other jobs");
}

static void close_all(struct shard *shard)
{
    shard->signalled = true;
    set_note_exit(&shard->set);
    EACH_ENTRY(entry, &shard->table)
        job_terminate(entry->job);
}

bool shard_would_drain(const struct shard *shard)
{
    const Pb__Charter *charter = set_awake(&shard->set);
    return charter && charter->copies > 1 && !shard->set.trouble.text[0] &&
           charter_count_active(charter) > !charter_member(charter, shard->set.self)->draining;
}

/* Even one that cannot drain says that it goes, so that no job is moved to it. */
void shard_terminate(struct shard *shard)
{
    const Pb__Charter *charter = set_awake(&shard->set);
    struct error ignored;
    bool drains = shard_would_drain(shard);
    if (charter && charter->copies > 1)
        set_drain(&shard->set, true, &ignored);
    if (!drains)
        close_all(shard);
}

/* A job that it has a part of, and whether any such is being moved. */
static const char *find_undrained(const struct shard *shard, bool *moving)
{
    const char *name = NULL;
    EACH_ENTRY(entry, &shard->table) {
        const struct job_parts *parts = entry_parts(entry);
        if (!parts->env.post.set || job_use(entry->job) != JOB_ACTIVE)
            continue;
        name = parts->env.name;
        *moving |= parts->move.next_id != 0;
    }
    return name;
}

static void watch_drain(struct shard *shard, uint64_t awake_ms)
{
    bool passes = estate_is_moving(&shard->table), moving = passes;
    const char *name = find_undrained(shard, &moving);
    shard->vain_drain_ms += moving ? 0 : awake_ms;
    if (!shard->quiet_until_ms)
        shard->quiet_until_ms = shard->clock.now_ms + REMINDER_MS;
    if (name && shard->clock.now_ms >= shard->quiet_until_ms) {
        shard->quiet_until_ms = shard->clock.now_ms + REMINDER_MS;
        log_info(shard->config.log, "waiting for the job '%s' to %s", name,
                 moving ? "move to the other shards" : "end, or to become able to move");
    }
    if (passes && shard->clock.now_ms >= shard->quiet_until_ms) {
        shard->quiet_until_ms = shard->clock.now_ms + REMINDER_MS;
        log_info(shard->config.log, "waiting for the other shards to take its checkpoint files");
    }
    if (shard->set.signalled && shard->vain_drain_ms >= TERMINATION_MS) {
        log_warning(shard->config.log, "this shard could not drain in %d s", TERMINATION_MS / 1000);
        close_all(shard);
    }
}

/* ---- What jobs and the set ask of it */

static uint8_t *report(struct shard *shard, bool with_workers, size_t *size)
{
    Pb__SetReport *set = set_awake(&shard->set) ? survey_describe(&shard->posts, "") : NULL;
    uint8_t *bytes = table_report(&shard->table, with_workers, set, size);
    message_free(set);
    return bytes;
}

uint8_t *shard_report(struct shard *shard, size_t *size)
{
    return report(shard, true, size);
}

static bool on_list(void *owner, struct channel *channel)
{
    size_t size = 0;
    uint8_t *bytes = report(owner, false, &size);
    if (!bytes)
        return false;
    channel_send_copy(channel, &((Pb__Report)PB__REPORT__INIT).base, bytes, size);
    free(bytes);
    return true;
}

static void on_dropped(void *owner, const char *peer, const char *reason)
{
    if (strcmp(reason, MOVED_REASON) != 0)
        guests_log(&((struct shard *)owner)->arrivals.guests, peer, reason, false);
}

static int on_found(void *owner, const struct frame *frame, const char *peer, struct error *error)
{
    struct shard *shard = owner;
    return shard->config.copies
               ? set_found(&shard->set, ((const Pb__Found *)frame->header)->charter, peer, error)
               : frame_unexpected(frame, error);
}

static void introduce(void *owner, Pb__Welcome *welcome, Pb__Member *room)
{
    const struct shard *shard = owner;
    *room = set_describe_self(&shard->set);
    welcome->member = shard->config.copies && !set_awake(&shard->set) ? room : NULL;
    welcome->copies = shard->config.copies;
    welcome->set = shard->set.charter ? shard->set.charter->set : 0;
}

static void reclaim(struct budget *budget, const uint64_t *held_bytes)
{
    EACH_ENTRY(entry, &CONTAINER_OF(budget, struct shard, budget)->table)
        job_yield_memory(entry->job, held_bytes);
}

static void amend(struct set *set, struct draft *draft)
{
    steward_amend(&CONTAINER_OF(set, struct shard, set)->table, set, draft);
}

static bool is_idle(const struct set *set)
{
    const struct shard *shard = CONTAINER_OF(set, const struct shard, set);
    EACH_ENTRY(entry, &shard->table) {
        if (job_use(entry->job) == JOB_ACTIVE)
            return false;
    }
    return !set->draining || estate_is_settled(&shard->table);
}

const char *shard_find_weakness(const struct shard *shard)
{
    return survey_find_weakness(&shard->set);
}

uint32_t shard_count_workers(const struct shard *shard)
{
    return shard->budget.workers;
}

struct job *shard_find(const struct shard *shard, const char *name)
{
    const struct entry *entry = table_find(&shard->table, name);
    return entry ? entry->job : NULL;
}

/* ---- Events */

void shard_accept(struct shard *shard, struct channel *channel)
{
    if (shard->exited)
        channel_refuse(channel, false, EXIT_REASON);
    else
        guests_accept(&shard->arrivals.guests, channel);
}

/* A shard that is closing its jobs takes no new parts. */
static void advance_set(struct shard *shard)
{
    struct set *set = &shard->set;
    if (shard->exited ||
        (!set->charter && !set->joining_ms && !set->drained && !shard->posts.epoch))
        return;
    do {
        if (!shard->signalled)
            posts_advance(&shard->posts);
        estate_advance(&shard->estate);
        steward_advance(&shard->table, set);
    } while (!shard->exited && set_advance(set));
    guests_resume(&shard->arrivals.guests);
    if (!shard->signalled && !shard->exited &&
        (set->drained || (set->signalled && !shard_would_drain(shard)))) {
        if (set->drained)
            log_info(shard->config.log, "this shard is drained");
        close_all(shard);
    }
}

uint32_t shard_tick_ms(const struct shard *shard)
{
    return heartbeat_ms(shard->config.timeout_ms);
}

void shard_tick(struct shard *shard, uint64_t now_ms)
{
    uint64_t elapsed_ms = now_ms - shard->clock.now_ms;
    shard->clock.now_ms = now_ms;
    /* Time in which this process stood still is nobody else's silence. */
    uint64_t awake_ms = min_u64(elapsed_ms, 2 * (uint64_t)shard_tick_ms(shard));
    guests_tick(&shard->arrivals.guests, awake_ms);
    if (!shard->exited)
        set_tick(&shard->set, awake_ms);
    EACH_ENTRY(entry, &shard->table) {
        if (shard->signalled && !entry->closed) /* a deposit may have brought it since */
            job_terminate(entry->job);
        job_tick(entry->job, elapsed_ms, awake_ms);
    }
    EACH_REPLICA(replica, &shard->posts)
        replica_tick(replica, awake_ms);
    steward_tick(&shard->table, &shard->set);
    advance_set(shard);
    if (shard->set.draining && !shard->signalled && !shard->exited)
        watch_drain(shard, awake_ms);
    table_forget(&shard->table, REMEMBERED_JOBS);
    if ((shard->done || shard->signalled) && !shard->exited && !is_busy(shard, NULL))
        exit_now(shard);
}

void shard_pulse(struct shard *shard)
{
    EACH_ENTRY(entry, &shard->table)
        job_pulse(entry->job);
    set_pulse(&shard->set);
}

void shard_poll(struct shard *shard)
{
    EACH_ENTRY(entry, &shard->table)
        job_poll(entry->job);
    guests_resume(&shard->arrivals.guests);
    advance_set(shard);
}

void shard_found(void *owner, const char *name, struct part part, const void *spec, size_t size)
{
    const struct entry *entry = table_get(&((struct shard *)owner)->table, name);
    if (entry)
        job_found(entry->job, part, spec, size);
}

void shard_forget(struct shard *shard, uint64_t id)
{
    EACH_ENTRY(entry, &shard->table)
        job_forget(entry->job, id);
}

void shard_saved(struct shard *shard, const char *name, const char *failure)
{
    job_saved(table_find_asker(&shard->table, name, false), failure);
}

void shard_passed_on(struct shard *shard, const char *name, const char *failure)
{
    estate_note_passed(&shard->estate, name, failure);
}

void shard_loaded(struct shard *shard, const char *name, struct tensors *tensors,
                  const char *failure, bool lasting)
{
    job_loaded(table_find_asker(&shard->table, name, true), tensors, failure, lasting);
}

void shard_read_rows(struct shard *shard, const char *name UNUSED, struct row_reading *reading,
                     const char *failure, bool lasting)
{
    EACH_ENTRY(entry, &shard->table) {
        if (reading->asker == &entry_parts(entry)->files) {
            job_read_rows(entry->job, reading, failure, lasting);
            return;
        }
    }
}

/* ---- Its life */

struct shard *shard_create(const struct shard_config *config, uint64_t now_ms)
{
    static const struct job_hooks job_hooks = {on_closed, on_list, on_dropped, on_found, introduce};
    static const struct set_hooks set_hooks = {amend, is_idle};
    struct shard *shard = malloc(sizeof *shard);
    if (!shard)
        return NULL;
    *shard = (struct shard){
        .config = *config,
        .clock = {now_ms, now_ms},
        .budget = {config->max_bytes, config->max_descriptors, config->max_connections,
                   config->lane_count, config->cold != NULL, .reclaim = reclaim},
        .env = {&shard->config, &shard->clock, &shard->budget, .log = config->log,
                .self = &shard->set.self, .admits = &shard->set.admits,
                .trouble = &shard->set.trouble, .index = config->index, .count = config->count,
                .lane_count = config->lane_count},
        .set = {&shard->env, .hooks = &set_hooks},
        .table = {&shard->env, &job_hooks, .owner = shard},
        .estate = {&shard->table, .set = &shard->set},
        .posts = {&shard->table, .set = &shard->set},

        .arrivals = {.table = &shard->table, &shard->set, &shard->posts, &shard->signalled},
    };
    arrivals_init(&shard->arrivals, &shard->env);
    set_init(&shard->set, &words_hooks);
    if (table_get(&shard->table, DEFAULT_JOB))
        return shard;
    shard_destroy(shard);
    return NULL;
}

void shard_destroy(struct shard *shard)
{
    guests_drop_all(&shard->arrivals.guests, EXIT_REASON);
    table_free(&shard->table);
    posts_free(&shard->posts);
    set_free(&shard->set);
    free(shard);
}

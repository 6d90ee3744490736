#include "psd/job/custody.h"

#include <inttypes.h>

void custody_clear(struct custody *custody)
{
    *custody = (struct custody){.barriers = custody->barriers};
}

static bool has_ended(const struct custody *custody)
{
    return custody->barriers->generation->phase == PB__PHASE__ENDED;
}

static bool own_file_failed(const struct custody *custody)
{
    return custody->barriers->newest.done && custody->barriers->newest.failure.text[0];
}

bool custody_holds(const struct custody *custody)
{
    const struct generation *generation = custody->barriers->generation;
    if (!has_ended(custody) ||
        (custody->stored && (!generation->shelves || custody->rows_stored)) ||
        (spec_is_held(generation->live->job.spec) &&
         !uploads_have(custody->barriers->fetches->uploads, generation->reached)))
        return false;
    bool filed = custody->barriers->env->config->disk && !custody->partial;
    return own_file_failed(custody) || custody->failed ||
           (custody->promised && !custody->stored && !filed);
}

void custody_describe(const struct custody *custody, struct error *text)
{
    const struct job_env *env = custody->barriers->env;
    const char *cause =
        own_file_failed(custody) ? custody->barriers->newest.failure.text
        : custody->failed
            ? "the last checkpoint failed on some shard, and is not known to be whole since"
            : "the worker that was to save them did not";
    struct shell_word flag = job_name_flag(env->name);
    error_format(text, "the final values to be stored (%.400s). 'psctl export FILE%s'", cause,
                 flag.text);
    if (env->config->disk)
        error_format(text, "%s or 'psctl checkpoint%s'", text->text, flag.text);
    error_format(text, "%s stores them, and a signal to psd discards them", text->text);
}

void custody_let_go(struct custody *custody)
{
    const struct generation *generation = custody->barriers->generation;
    const struct job_env *env = generation->env;
    struct shard_disk *disk = env->config->disk;
    if (!disk || !generation->start.job)
        return;
    bool keep = !disk->named && has_ended(custody) && custody->promised && !custody->stored;
    if (keep)
        log_warning(env->log,
                    "the worker that was to save the final values did not, so %s/job-%016" PRIx64
                    " is never pruned",
                    disk->folder, generation->start.job);
    disk->release(disk, env->name, generation->start.job, keep);
}

void custody_note_promise(struct custody *custody)
{
    custody->promised = true;
}

void custody_note_content(struct custody *custody, const struct roster *roster)
{
    if (roster->generation->phase != PB__PHASE__READY)
        return;
    custody->promised = false;
    for (uint32_t i = 0; i < roster->count && !custody->promised; i++)
        custody->promised = roster->workers[i]->stores;
}

void custody_note_settled(struct custody *custody, const Pb__Settled *settled)
{
    bool several = custody->barriers->env->count > 1; /* one alone knows better itself */
    custody->failed = several && settled->failed;
    custody->partial = several && !settled->whole;
}

void custody_note_stored(struct custody *custody, struct point point, bool by_worker)
{
    bool final = has_ended(custody) && point_equal(point, custody->barriers->generation->reached);
    custody->stored |= final;
    custody->rows_stored |= final && !by_worker;
}

void custody_retry(struct custody *custody)
{
    struct barriers *barriers = custody->barriers;
    if (has_ended(custody) && barriers->env->config->disk && own_file_failed(custody) &&
        !barriers->files->saves)
        barriers_begin(barriers, barriers->newest.barrier);
}

void custody_tick(struct custody *custody)
{
    const struct job_env *env = custody->barriers->env;
    if (custody_holds(custody) &&
        env->clock->now_ms - custody->barriers->newest.done_ms >= env->config->timeout_ms)
        custody_retry(custody);
}

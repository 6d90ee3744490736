/* An ended job's values stay until they are stored: in the last checkpoint, by a worker that said
 * it would, or by psctl. Only a signal or --restart discards them before that. A job with neither
 * checkpoints nor such a worker has asked for nothing to be stored. */
#include "psd/job/shard_state.h"

static bool own_file_failed(const struct shard *shard)
{
    return shard->job.barrier_done && shard->job.failure.text[0];
}

bool custody_holds(const struct shard *shard)
{
    const struct custody *custody = &shard->job.custody;
    if (shard->phase != PB__PHASE__ENDED || custody->stored)
        return false;
    bool filed = shard->config.disk && !custody->partial;
    return own_file_failed(shard) || custody->failed || (custody->promised && !filed);
}

void custody_let_go(struct shard *shard)
{
    struct shard_disk *disk = shard->config.disk;
    if (!disk || disk->named || !shard->job.custody.promised || shard->job.custody.stored)
        return;
    log_warning(shard->log,
                "the worker that was to save the final values did not, so %s/job-%016" PRIx64
                " is never pruned",
                disk->folder, shard->job.start.job);
    disk->keep(disk, shard_part(shard, shard->job.reached));
}

void custody_note_leave(struct session *leaver, bool stored)
{
    struct shard *shard = leaver->shard;
    if (!stored || shard->phase != PB__PHASE__READY)
        return;
    shard->job.custody.promised = false; /* it has saved what it wanted */
    for (const struct session *session = shard->sessions; session; session = session->next)
        shard->job.custody.promised |= session->state == SESSION_ATTACHED && session->stores;
}

void custody_note_settled(struct shard *shard, const Pb__Settled *settled)
{
    bool several = shard->config.count > 1; /* one alone knows better itself */
    shard->job.custody.failed = several && settled->failed;
    shard->job.custody.partial = several && !settled->whole;
}

void custody_note_stored(struct shard *shard, struct point point)
{
    if (shard->phase == PB__PHASE__ENDED && point_equal(point, shard->job.reached))
        shard->job.custody.stored = true;
}

void custody_retry(struct shard *shard)
{
    if (shard->phase == PB__PHASE__ENDED && shard->config.disk && own_file_failed(shard) &&
        !shard->saving)
        snapshots_begin(shard, shard->job.barrier);
}

void custody_tick(struct shard *shard)
{
    if (custody_holds(shard) &&
        shard->now_ms - shard->job.barrier_done_ms >= shard->config.timeout_ms)
        custody_retry(shard);
}

void custody_describe(const struct shard *shard, struct error *text)
{
    const char *cause =
        own_file_failed(shard) ? shard->job.failure.text
        : shard->job.custody.failed
            ? "the last checkpoint failed on some shard, and is not known to be whole since"
            : "the worker that was to save them did not";
    error_format(text,
                 "the final values to be stored (%.400s). 'psctl export FILE'%s stores them, and a "
                 "signal to psd discards them",
                 cause, shard->config.disk ? " or 'psctl checkpoint'" : "");
}

#include "psd/job/schedule.h"

/* A barrier that nobody settles gives way to the next after this many timeouts, and the time in
 * which another shard's slow disk writes its rows. */
#define BARRIER_PATIENCE 3
#define SLOW_BYTES_PER_MS 10000

#define EARLIEST_MS 5000
#define EARLY_SHARES 10
#define EARLY_BYTES_PER_MS 1000 /* under 1% of a slow disk, and of a link to a file server */

static uint64_t now_ms(const struct schedule *schedule)
{
    return schedule->roster->env->clock->now_ms;
}

void schedule_start(struct schedule *schedule, bool needs_checkpoint)
{
    *schedule = (struct schedule){
        schedule->barriers,
        schedule->roster,
        schedule->partings,
        .wanted = needs_checkpoint,
        .wanted_persist = needs_checkpoint,
        .checkpoint_step = schedule->roster->generation->start.step,
        .checkpoint_ms = now_ms(schedule),
        .owed = schedule->owed,
    };
}

void schedule_note_move(struct schedule *schedule)
{
    schedule->owed = true;
}

void schedule_send_news(struct schedule *schedule, struct session *session)
{
    const struct newest_barrier *newest = &schedule->barriers->newest;
    roster_send(schedule->roster, session);
    if (newest->open && newest->barrier.serial != FINAL_SERIAL)
        session_send_barrier(session, newest->barrier);
}

void schedule_subscribe(struct schedule *schedule, struct session *session)
{
    uint64_t stamp = generation_news(schedule->roster->generation);
    if (session->joined || !stamp)
        return;
    session_subscribe(session, stamp);
    if (schedule->roster->queue)
        schedule_send_news(schedule, session);
    barriers_send_saved(schedule->barriers, session);
}

/* A rollback is to cost a young job at most a tenth of its time, as far as its size allows. */
static uint64_t interval_ms(const struct schedule *schedule)
{
    const struct generation *generation = schedule->roster->generation;
    const struct shard_config *config = generation->env->config;
    bool held = spec_is_held(generation->live->job.spec);
    if (!config->checkpoints_early || (!held && spec_is_in_values(generation->live->job.spec)))
        return config->checkpoint_ms;
    uint64_t bytes = held ? generation->live->layout.parameters * sizeof(float) *
                                MAX_TENSOR_ARRAYS / generation->env->count
                          : tensors_bytes(generation->live) +
                                chains_next_bytes(schedule->barriers->files->chains);
    uint64_t early_ms = max_u64((now_ms(schedule) - generation->began_ms) / EARLY_SHARES,
                                bytes / EARLY_BYTES_PER_MS);
    return min_u64(config->checkpoint_ms, max_u64(early_ms, EARLIEST_MS));
}

static bool is_checkpoint_due(const struct schedule *schedule)
{
    const struct shard_config *config = schedule->roster->env->config;
    uint64_t step = schedule->roster->queue->next_step, last = schedule->checkpoint_step;
    if (!config->disk || step <= last)
        return false;
    return schedule->owed ||
           (config->checkpoint_steps &&
            step / config->checkpoint_steps > last / config->checkpoint_steps) ||
           (config->checkpoint_ms &&
            now_ms(schedule) - schedule->checkpoint_ms >= interval_ms(schedule));
}

static void set_barrier_if_due(struct schedule *schedule, struct point point, uint32_t uploader)
{
    struct barriers *barriers = schedule->barriers;
    uint64_t serial = barriers->newest.barrier.serial;
    /* A checkpoint that its worker did not bring is asked of the next. */
    bool due = is_checkpoint_due(schedule) ||
               (uploader && barriers->newest.unserved && barriers->newest.barrier.persist &&
                barriers->env->config->disk);
    if (barriers->newest.open || !(schedule->wanted || due) || serial == OWN_SERIAL ||
        schedule->roster->queue->rests || barriers->generation->phase != PB__PHASE__READY)
        return;
    struct barrier barrier = {serial + 1, point, due || schedule->wanted_persist, uploader};
    schedule->urgent_ms = 0;
    schedule->wanted = schedule->wanted_persist = false;
    if (barrier.persist) {
        schedule->owed = false;
        schedule->checkpoint_step = point.step;
        schedule->checkpoint_ms = now_ms(schedule);
    }
    /* The Barrier goes out first: Saved may follow at once. */
    EACH_SESSION(session, barriers->sessions) {
        if (session_carries(session, barriers->generation->stamp)) {
            roster_send(schedule->roster, session);
            session_send_barrier(session, barrier);
        }
    }
    barriers_begin(barriers, barrier);
}

void schedule_at_opening(struct schedule *schedule)
{
    schedule->opened = roster_next_point(schedule->roster);
    set_barrier_if_due(schedule, schedule->opened, schedule->roster->queue->members[0]->id);
}

/* Workers that hold the variables have left what they last uploaded, whatever steps began since. */
static struct point resting_point(const struct schedule *schedule)
{
    struct point point = roster_next_point(schedule->roster),
                 kept = uploads_part(schedule->barriers->fetches->uploads).point;
    return kept.job ? (struct point){point.job, point.generation, kept.step, kept.position} : point;
}

void schedule_advance(struct schedule *schedule)
{
    const struct queue *queue = schedule->roster->queue;
    struct barriers *barriers = schedule->barriers;
    if (!queue || schedule->partings->waiting)
        return;
    if (barriers->newest.done && barriers->generation->phase == PB__PHASE__READY &&
        now_ms(schedule) - barriers->newest.done_ms >=
            (uint64_t)BARRIER_PATIENCE * barriers->env->config->timeout_ms +
                chains_next_bytes(barriers->files->chains) / SLOW_BYTES_PER_MS)
        barriers_abandon(barriers);
    /* With no step under way, or in async mode, there is no opening to wait for. */
    if (schedule->wanted && (queue->rostered == 0 || queue->spec->async))
        set_barrier_if_due(schedule, resting_point(schedule), 0);
    /* That works as long as no chunk has closed it, as in a long round of local steps. */
    else if (schedule->urgent_ms && now_ms(schedule) >= schedule->urgent_ms &&
             !spec_is_held(queue->spec))
        set_barrier_if_due(schedule, schedule->opened, 0);
}

void schedule_want(struct schedule *schedule, bool persist, bool urgent)
{
    if (!schedule->roster->queue) {
        Pb__Want want = PB__WANT__INIT;
        want.persist = persist;
        want.urgent = urgent;
        sessions_broadcast(schedule->barriers->sessions,
                           generation_news(schedule->roster->generation), &want.base);
        return;
    }
    if (urgent && !schedule->urgent_ms)
        schedule->urgent_ms = now_ms(schedule) + TERMINATION_MS / 2;
    schedule->wanted = true;
    schedule->wanted_persist |= persist;
    schedule_advance(schedule);
}

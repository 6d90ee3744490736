#include "libworker/core/plan.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define RESTART_ADVICE "or start again with --restart, which moves checkpoints aside"

/* ---- Views */

void view_free(struct view *view)
{
    free(view->ended);
    free(view->parts);
    free(view->job);
    *view = (struct view){0};
}

int view_read(struct view *view, const struct remote *shard, const struct frame *frame,
              struct error *error)
{
    const Pb__State *state = frame->header;
    view_free(view);
    view->ended = calloc(state->n_ended + 1, sizeof *view->ended);
    view->parts = calloc(state->n_parts + 1, sizeof *view->parts);
    view->job = malloc(frame->payload_size + 1);
    if (!view->ended || !view->parts || !view->job)
        return error_set(error, "out of memory for its state");
    view->address = shard->address.text;
    view->named = shard->named;
    view->phase = state->phase;
    view->point = point_from(state->point);
    view->stamp = state->stamp;
    view->workers = state->workers;
    view->busy = state->busy;
    view->lost_workers = state->lost_workers;
    view->lost_lately = state->lost_lately;
    view->young = state->young;
    view->worthless = state->worthless;
    view->unstored = state->unstored;
    error_format(&view->read_failure, "%s", state->read_failure);
    for (size_t i = 0; i < state->n_ended; i++)
        view->ended[view->ended_count++] = point_from(state->ended[i]);
    for (size_t i = 0; i < state->n_parts; i++) {
        view->parts[view->part_count] = part_from(state->parts[i]);
        view->part_count += view->parts[view->part_count].point.job != 0;
    }
    view->job_size = frame->payload_size;
    if (view->job_size > 0)
        memcpy(view->job, frame->payload, view->job_size);
    return 0;
}

bool view_has(const struct view *view, struct part part)
{
    for (size_t i = 0; i < view->part_count; i++) {
        if (part_serves(view->parts[i], part))
            return true;
    }
    return false;
}

/* ---- What the shards hold, taken together */

struct survey {
    struct plan *plan;
    const struct planner *planner;
    struct view *views;
    uint32_t count;
    bool running;              /* all are ready, in one generation */
    const struct view *holder; /* the first that holds a job worth keeping */
};

static bool decide(struct survey *survey, int verdict, struct point point)
{
    survey->plan->verdict = verdict;
    survey->plan->point = point;
    return true;
}

#define WAIT(survey, ...)                                                                          \
    (error_format(&(survey)->plan->reason, __VA_ARGS__),                                           \
     decide(survey, PLAN_WAIT, (struct point){0}))
#define REFUSE(survey, ...)                                                                        \
    (error_format(&(survey)->plan->reason, __VA_ARGS__),                                           \
     decide(survey, PLAN_REFUSE, (struct point){0}))

static bool is_running(const struct view *views, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        if (views[i].phase != PB__PHASE__READY || views[i].stamp != views[0].stamp)
            return false;
    }
    return true;
}

/* A job that stopped before its first step, half started, is worth nothing. */
static bool holds_job(const struct survey *survey, const struct view *view)
{
    return view->phase != PB__PHASE__EMPTY && !view->worthless &&
           (survey->running || view->point.step > 0 || view->workers > 0 ||
            view->point.job == survey->planner->mine.job);
}

static const struct point *later_end(const struct point *found, const struct point *end,
                                     struct point point)
{
    bool fits = point.job && end->job == point.job && end->generation >= point.generation;
    return fits && (!found || point_before(*found, *end)) ? end : found;
}

/* The end of that generation of the job, or of a later one, that any shard remembers or has in a
 * file. */
static const struct point *find_end(const struct survey *survey, struct point point)
{
    const struct point *found = NULL;
    for (const struct view *view = survey->views; view < survey->views + survey->count; view++) {
        for (size_t i = 0; i < view->ended_count; i++)
            found = later_end(found, &view->ended[i], point);
        for (size_t i = 0; i < view->part_count; i++)
            found = view->parts[i].ended ? later_end(found, &view->parts[i].point, point) : found;
    }
    return found;
}

/* Every shard has its file by now, or one has let go without a file, which it does only when it
 * hears that the values are stored. */
static bool is_known_stored(const struct survey *survey, struct point end)
{
    bool filed = true;
    for (uint32_t i = 0; i < survey->count; i++) {
        const struct view *view = &survey->views[i];
        filed &= view_has(view, part_at(end, i, survey->count));
        if (view->phase == PB__PHASE__EMPTY && view->ended_count > 0 &&
            point_equal(view->ended[0], end) && !view_has(view, part_at(end, i, survey->count)))
            return true;
    }
    return filed;
}

/* Whether files hold all parts of that checkpoint. */
static bool is_filed(const struct survey *survey, struct part part)
{
    bool found = true;
    for (part.index = 0; found && part.index < part.count; part.index++) {
        found = false;
        for (const struct view *view = survey->views; view < survey->views + survey->count;
             view++) {
            for (size_t i = 0; i < view->part_count; i++)
                found |= !view->parts[i].unfiled && part_serves(view->parts[i], part);
        }
    }
    return found;
}

static bool await_ended_job(struct survey *survey)
{
    const struct view *keeper = NULL;
    for (const struct view *view = survey->views; view < survey->views + survey->count; view++) {
        if (view->phase == PB__PHASE__ENDED && !view->unstored)
            return WAIT(survey, "the last workers of the previous job to leave %s", view->address);
        keeper = view->phase == PB__PHASE__ENDED ? view : keeper;
    }
    if (!keeper || survey->planner->restart || survey->planner->observer)
        return false;
    survey->plan->stored = is_known_stored(survey, keeper->point);
    if (survey->plan->stored)
        return decide(survey, PLAN_END, keeper->point);
    struct shell_word job = job_name_flag(survey->planner->job_name);
    return REFUSE(survey,
                  "%s keeps the final values of the previous job, which are not stored yet. Save "
                  "them with psctl export%s or psctl checkpoint%s, or discard them with --restart",
                  keeper->address, job.text, job.text);
}

static bool settle_ends(struct survey *survey)
{
    for (uint32_t i = 0; i < survey->count; i++) {
        const struct view *view = &survey->views[i];
        const struct point *end = find_end(survey, view->point);
        if (end && (view->phase == PB__PHASE__READY || view->phase == PB__PHASE__LOADING))
            return decide(survey, PLAN_END, *end);
    }
    const struct point *end = find_end(survey, survey->planner->mine);
    for (size_t i = 0; end && i < survey->views->part_count; i++) {
        struct part part = survey->views->parts[i];
        survey->plan->stored |= point_equal(part.point, *end) && is_filed(survey, part);
    }
    return end ? decide(survey, PLAN_DONE, *end) : await_ended_job(survey);
}

/* The newest file of shard 0's state folder from which a job of this model could go on. */
static struct part find_passed_over(const struct survey *survey)
{
    const struct view *view = survey->views;
    uint64_t model = spec_fingerprint(survey->planner->spec);
    for (size_t i = 0; i < view->part_count && !view->named; i++) {
        if (view->parts[i].model == model && view->parts[i].point.step > 0)
            return view->parts[i];
    }
    return (struct part){0};
}

/* A new job would shut out the workers that are coming back to an unfinished one. */
static bool may_be_interrupted(const struct survey *survey)
{
    for (const struct view *view = survey->views; view < survey->views + survey->count; view++) {
        if (view->young && view->part_count > 0 && !view->parts[0].ended)
            return true;
    }
    return false;
}

static const struct part *newest_named_part(const struct survey *survey)
{
    const struct part *newest = NULL;
    for (const struct view *view = survey->views; view < survey->views + survey->count; view++) {
        for (const struct part *part = view->parts; part < view->parts + view->part_count; part++) {
            if (view->named && !part->initial && (!newest || part->point.step > newest->point.step))
                newest = part;
        }
    }
    return newest;
}

/* Once it has been written anew, a step's checkpoint has another upload. */
static bool part_is_of(struct part part, struct part checkpoint)
{
    return point_equal(part.point, checkpoint.point) &&
           (!checkpoint.upload || part.upload == checkpoint.upload);
}

/* Initial files, and all in a state folder, serve only a job that a shard or this worker still has.
 */
static void hide_other_jobs(struct survey *survey)
{
    uint64_t job = survey->holder ? survey->holder->point.job : survey->planner->mine.job;
    const struct part *newest = job ? NULL : newest_named_part(survey);
    if (newest && newest->point.step == 0) /* a last file, whose partners may be initial ones */
        job = newest->point.job;
    for (struct view *view = survey->views; view < survey->views + survey->count; view++) {
        size_t kept = 0;
        for (size_t i = 0; i < view->part_count; i++) {
            bool serves =
                view->parts[i].point.job == job || (view->named && !view->parts[i].initial);
            if (serves && survey->planner->spec->n_variables > 0 &&
                !part_is_of(view->parts[i], survey->planner->mixed))
                view->parts[kept++] = view->parts[i];
        }
        view->part_count = kept;
    }
}

static uint32_t first_missing_part(const struct survey *survey, struct part part)
{
    for (part.index = 0; part.index < part.count; part.index++) {
        uint32_t at = 0;
        while (at < survey->count &&
               !view_has(&survey->views[(part.index + at) % survey->count], part))
            at++;
        if (at == survey->count)
            break;
    }
    return part.index;
}

/* Of the job, or of any if that is 0. */
static const struct part *newest_part(const struct survey *survey, uint64_t job, bool whole,
                                      const struct view **holder)
{
    const struct part *newest = NULL;
    for (const struct view *view = survey->views; view < survey->views + survey->count; view++) {
        for (const struct part *part = view->parts; part < view->parts + view->part_count; part++) {
            if ((!job || part->point.job == job) &&
                (!newest || point_before(newest->point, part->point)) &&
                (!whole || first_missing_part(survey, *part) == part->count)) {
                newest = part;
                *holder = view;
            }
        }
    }
    return newest;
}

static uint64_t next_generation(const struct survey *survey, uint64_t job)
{
    uint64_t newest = survey->planner->mine.generation;
    for (const struct view *view = survey->views; view < survey->views + survey->count; view++) {
        newest = max_u64(newest, view->point.job == job ? view->point.generation : 0);
        for (size_t i = 0; i < view->part_count; i++)
            newest = max_u64(newest, view->parts[i].point.generation);
        for (size_t i = 0; i < view->ended_count; i++)
            newest = max_u64(newest, view->ended[i].job == job ? view->ended[i].generation : 0);
    }
    return newest + 1;
}

/* ---- Comparing jobs */

/* An observer reads values and nothing else, so it takes the rest from the job. */
static int compare_for_observer(Pb__Job *ours, const Pb__Job *theirs, struct error *difference)
{
    ours->async = theirs->async;
    if (spec_compare_shared_settings(ours, theirs, difference) < 0)
        return -1;
    return spec_compare_shapes(ours, theirs, difference);
}

static void inherit_terms(Pb__Job *ours, const Pb__Job *theirs, bool returning, bool live)
{
    if (returning || (!ours->steps && !ours->total_samples)) {
        ours->steps = theirs->steps;
        ours->total_samples = theirs->total_samples;
    }
    if (!ours->deterministic && (returning || (live && !ours->aggregate)))
        ours->aggregate = theirs->aggregate;
    if (returning || (live && !ours->max_staleness))
        ours->max_staleness = theirs->max_staleness;
}

/* Returns whether it has decided. Else `same_terms` says whether the job can go on as it is. */
static bool compare_with_known(struct survey *survey, bool *same_terms)
{
    const struct planner *planner = survey->planner;
    const struct view *holder = survey->holder;
    Pb__Job *ours = &survey->plan->spec;
    struct packed_spec held;
    struct error difference;
    if (spec_unpack(&held, holder->job, holder->job_size, &difference) < 0)
        return REFUSE(survey, "%s holds a job that makes no sense: %s", holder->address,
                      difference.text);
    bool live = survey->running && holder->workers > 0;
    bool differs = planner->observer ? compare_for_observer(ours, held.spec, &difference) < 0
                                     : spec_compare_model(ours, held.spec, &difference) < 0 ||
                                           spec_compare_method(ours, held.spec, &difference) < 0;
    *same_terms = planner->observer;
    if (!differs && !planner->observer) {
        inherit_terms(ours, held.spec, planner->joined, live);
        *same_terms = spec_compare_terms(ours, held.spec, &difference) == 0;
        differs = live && !*same_terms;
    }
    struct error *change = &survey->plan->change;
    bool changes =
        !differs && !planner->observer && spec_compare_settings(ours, held.spec, change) < 0;
    spec_free(&held);
    if (changes && !planner->joined &&
        (holder->lost_lately || (holder->lost_workers && planner->courteous)))
        return WAIT(survey, "the job's own workers, which may be coming back, since %s",
                    change->text);
    return differs &&
           REFUSE(survey,
                  "this worker differs from the job on the shards: %s. Match that job, %s"
                  "or name another with --job",
                  difference.text,
                  live ? "which has live workers, " : "discard it with --restart, ");
}

static bool compare_with_stored(struct survey *survey, const struct view *view)
{
    struct packed_spec stored;
    struct error difference;
    bool differs = spec_unpack(&stored, view->job, view->job_size, &difference) < 0 ||
                   spec_compare_model(&survey->plan->spec, stored.spec, &difference) < 0;
    spec_free(&stored);
    return differs && REFUSE(survey,
                             "the checkpoints of %s are of another model: %s. Name another job "
                             "with --job, " RESTART_ADVICE,
                             view->address, difference.text);
}

static bool refuse_foreigners(struct survey *survey, uint64_t job)
{
    for (uint32_t i = 0; i < survey->count; i++) {
        const struct view *view = &survey->views[i];
        bool foreign = holds_job(survey, view) && view->point.job != job;
        for (size_t p = 0; p < view->part_count && !survey->running; p++)
            foreign |= view->parts[p].point.job != job;
        if (foreign)
            return REFUSE(
                survey,
                "shard %u at %s is foreign: it holds the values or checkpoints of another "
                "job than %016" PRIx64 ". Check the list and its --checkpoint-dir, " RESTART_ADVICE,
                i, view->address, job);
    }
    return false;
}

/* ---- Plans */

static bool reset_all(struct survey *survey, Pb__Source source, struct point point)
{
    for (uint32_t i = 0; i < survey->count; i++)
        survey->views[i].source = source;
    point.generation = next_generation(survey, point.job);
    return decide(survey, PLAN_RESET, point);
}

/* Shards that wrote a checkpoint unasked may have heard of different samples in the same step. */
static uint64_t furthest_position(const struct survey *survey, struct point point)
{
    for (const struct view *view = survey->views; view < survey->views + survey->count; view++) {
        for (const struct part *part = view->parts; part < view->parts + view->part_count; part++) {
            if (part_serves(*part, part_at(point, part->index, part->count)))
                point.position = max_u64(point.position, part->point.position);
        }
    }
    return point.position;
}

static bool roll_back(struct survey *survey, struct part part)
{
    part.point.position = furthest_position(survey, part.point);
    bool local = part.count == survey->count;
    for (part.index = 0; local && part.index < part.count; part.index++)
        local = view_has(&survey->views[part.index], part);
    survey->plan->restored = part.point;
    survey->plan->foreign_parts = local ? 0 : part.count;
    return reset_all(survey, local ? PB__SOURCE__CHECKPOINT : PB__SOURCE__SEED, part.point);
}

/* Goes on from the furthest step that anyone reached. A shard keeps what it has; one that has
 * nothing, or only what a failed rollback left, gets this worker's values. No worker has rows. */
static bool go_on(struct survey *survey, uint64_t job)
{
    const struct planner *planner = survey->planner;
    bool can_seed = planner->mine.job == job;
    struct point point = can_seed ? planner->mine : (struct point){.job = job};
    for (uint32_t i = 0; i < survey->count; i++) {
        const struct view *view = &survey->views[i];
        if (view->point.job == job && view->phase == PB__PHASE__READY)
            point_raise(&point, view->point.step, view->point.position);
    }
    reset_all(survey, PB__SOURCE__KEEP, point);
    for (uint32_t i = 0; i < survey->count; i++) {
        struct view *view = &survey->views[i];
        bool rolled_back = can_seed && view->point.generation > planner->mine.generation &&
                           view->point.step + 1 < planner->mine.step;
        if (view->point.job == job && view->phase == PB__PHASE__READY &&
            (survey->running || !rolled_back))
            continue;
        if (planner->spec->n_tables > 0)
            return REFUSE(
                survey,
                "shard %u at %s has lost its rows of the job's tables, and no checkpoint "
                "is whole; each shard's log names the files that it skipped. Start it with the "
                "--checkpoint-dir that has them, " RESTART_ADVICE,
                i, view->address);
        if (!can_seed)
            return WAIT(
                survey,
                "a worker of the job to return: shard %u at %s has lost its values, and has "
                "no checkpoint. If none will, start again with --restart",
                i, view->address);
        view->source = PB__SOURCE__SEED;
        survey->plan->state_lost = true;
    }
    return true;
}

/* Other initial values make another job, or a worker that returns would mix its own with them. */
static bool start_afresh(struct survey *survey)
{
    if (survey->planner->joined)
        return REFUSE(survey,
                      "the shards lost their job while this worker was fetching its values; "
                      "start this worker again");
    return reset_all(survey, PB__SOURCE__SEED, (struct point){.job = survey->planner->fresh_job});
}

static void fetch_to_hold(struct survey *survey, struct part part)
{
    survey->plan->restored = part.point;
    survey->plan->foreign_parts = part.count;
    survey->plan->upload = part.upload;
    survey->plan->unfiled = !is_filed(survey, part);
}

/* Where the workers hold the variables, the job goes on from this one's, or from a newer
 * checkpoint. A worker that comes later with a newer state still takes the job there. */
static bool resume_held(struct survey *survey, uint64_t job, const struct part *part)
{
    const struct planner *planner = survey->planner;
    struct plan *plan = survey->plan;
    struct point point = planner->mine.job == job ? planner->mine : (struct point){.job = job};
    if (part && part->point.step > point.step) {
        point = part->point;
        fetch_to_hold(survey, *part);
    }
    const struct view *first = survey->views;
    uint64_t reached = first->point.job == job ? first->point.step : 0;
    /* The shards count the step that was under way, and the one whose tokens were out. After a
     * rewind they also count those that newcomers opened in vain. */
    plan->lost_steps = reached > point.step + 2 && !planner->ran_rewound ? reached - point.step : 0;
    plan->could_go_on =
        planner->wanted_step > point.step || (plan->lost_steps && first->lost_lately);
    return reset_all(survey, PB__SOURCE__SEED, point);
}

/* One who comes when the job is over gets no token, and so no state from another worker. */
static bool attach(struct survey *survey)
{
    const struct view *view = NULL;
    struct point point = survey->holder->point;
    const struct part *part = newest_part(survey, point.job, true, &view);
    if (spec_is_held(&survey->plan->spec) && part && part->point.step == point.step &&
        point.step > survey->planner->mine.step)
        fetch_to_hold(survey, *part);
    return decide(survey, PLAN_ATTACH, point);
}

/* A user who names a folder gets a rollback in any case, which keeps every step whole. */
static bool recover(struct survey *survey, uint64_t job)
{
    const struct view *view = NULL;
    const struct part *part = newest_part(survey, job, true, &view);
    struct point mine = survey->planner->mine;
    if (spec_is_held(&survey->plan->spec) && (part || mine.job == job || survey->holder))
        return resume_held(survey, job, part);
    bool needless = part && !view->named && spec_is_in_values(&survey->plan->spec);
    if (part && (!needless || mine.job != job || point_before(mine, part->point))) {
        survey->plan->could_go_on = needless;
        return roll_back(survey, *part);
    }
    if (survey->planner->mine.job == job || (survey->holder && survey->holder->point.step > 0))
        return go_on(survey, job);
    part = newest_part(survey, job, false, &view);
    if (!part || part->initial || !view->named)
        return start_afresh(survey);
    return REFUSE(
        survey,
        "no checkpoint is whole: that of step %" PRIu64 " lacks a sound file of shard %u/%u. "
        "Put that file into any shard's --checkpoint-dir and start psd again, " RESTART_ADVICE,
        part->point.step, first_missing_part(survey, *part), part->count);
}

static bool await_disks(struct survey *survey)
{
    for (uint32_t i = 0; i < survey->count; i++) {
        if (survey->views[i].busy)
            return WAIT(survey, "%s to finish with a checkpoint", survey->views[i].address);
    }
    return false;
}

static const struct view *find_live_workers(const struct survey *survey)
{
    for (uint32_t i = 0; i < survey->count; i++) {
        if (survey->views[i].workers > 0)
            return &survey->views[i];
    }
    return NULL;
}

/* Workers leave all shards when they lose one. If they stay, their job is sound and this worker's
 * list is wrong, so only a worker that has been part of the job may recover it over their heads. */
static bool spare_live_workers(struct survey *survey)
{
    const struct view *live = find_live_workers(survey), *odd = survey->views;
    if (!live || survey->running || survey->planner->mine.job == live->point.job)
        return false;
    while (odd->phase == PB__PHASE__READY && odd->stamp == live->stamp)
        odd++;
    survey->plan->suspects_list = true;
    if (survey->planner->out_of_patience)
        return REFUSE(survey,
                      "the shard at %s is foreign: the job on %s runs without it. Check the list",
                      odd->address, live->address);
    return WAIT(survey,
                "the workers of %s to notice that %s is not part of their job; if they run on, "
                "check the list",
                live->address, odd->address);
}

static bool plan_for_known_job(struct survey *survey)
{
    const struct planner *planner = survey->planner;
    uint64_t job = survey->holder->point.job;
    bool same_terms = false;
    if (planner->contributed && job != planner->mine.job)
        return REFUSE(survey,
                      "the shards now hold another job than the one this worker was part of");
    /* A shard that is reading its checkpoint has no job to compare yet. */
    if (refuse_foreigners(survey, job) || spare_live_workers(survey) ||
        (survey->holder->job_size > 0 && compare_with_known(survey, &same_terms)))
        return true;
    bool goes_on = survey->running &&
                   (!spec_is_held(planner->spec) || planner->has_moved_state ||
                    (survey->views->workers > 0 && survey->views->stamp != planner->rewound_stamp));
    if (goes_on && same_terms)
        return attach(survey);
    return await_disks(survey) || (goes_on ? go_on(survey, job) : recover(survey, job));
}

static bool plan_for_empty_shards(struct survey *survey)
{
    const struct planner *planner = survey->planner;
    const struct view *view = NULL;
    const struct part *part = newest_part(survey, 0, false, &view);
    uint64_t job = planner->mine.job ? planner->mine.job
                   : part            ? part->point.job
                                     : planner->fresh_job;
    return await_disks(survey) || refuse_foreigners(survey, job) ||
           (part && view->named && view->phase == PB__PHASE__EMPTY &&
            compare_with_stored(survey, view)) ||
           recover(survey, job);
}

void plan_make(struct plan *plan, const struct planner *planner, struct view *views, uint32_t count)
{
    struct survey survey = {plan, planner, views, count, is_running(views, count), NULL};
    *plan = (struct plan){.spec = *planner->spec};
    for (uint32_t i = count; i-- > 0;) {
        if (holds_job(&survey, &views[i]) && (!survey.holder || views[i].phase == PB__PHASE__READY))
            survey.holder = &views[i];
    }
    if (settle_ends(&survey))
        return;
    struct part passed_over = find_passed_over(&survey);
    bool interrupted = may_be_interrupted(&survey);
    hide_other_jobs(&survey);
    if (planner->observer && !survey.running) {
        (void)WAIT(&survey, "a job to run on the shards");
    } else if (planner->restart && !find_live_workers(&survey)) {
        plan->discard = true;
        if (!await_disks(&survey))
            start_afresh(&survey);
    } else if (survey.holder) {
        plan_for_known_job(&survey);
    } else {
        plan_for_empty_shards(&survey);
    }
    if (plan->point.job != planner->fresh_job || plan->discard)
        return;
    plan->passed_over = passed_over;
    if (interrupted && planner->spec->n_variables > 0)
        (void)WAIT(&survey, "the workers of an earlier job, which may be coming back");
}

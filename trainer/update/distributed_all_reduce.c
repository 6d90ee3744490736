/* distributed_all_reduce: as replicated, but the mean is that of all workers, and the shards only
 * add. The calls begin during backward. Nothing is updated before all of them have ended, since a
 * step that fails must leave the state whole. */
#include "proto/base/log.h"
#include "trainer/update/collective.h"
#include "trainer/update/courier.h"
#include "trainer/update/handover.h"
#include "trainer/update/member.h"
#include "trainer/update/resident.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* All workers must make the same calls, so these follow the model, and not the devices' buckets. */
#define CALL_BYTES ((size_t)256 << 10)

struct call {
    struct place range;
    int first; /* it can begin once the variables from this one on have landed */
    int64_t id;
};

struct all_reduce {
    struct courier *courier;
    float *landing; /* the arena of gradients, unless that is the first device's own buffer */
    bool pinned;
    bool in_step, step_opened;
    bool gives; /* this worker's gradient counts in this step */

    /* The last call is for the averaged variables, as doubles, which no --wire rounds. One more
     * number follows them: its mean is 1 if any worker gave a gradient, and else 0. */
    double *averages;
    int call_count, begun;
    struct call calls[];
};

static struct bucket all_variables(const struct update *update)
{
    return (struct bucket){0, update->placement.variables};
}

static void plan_calls(struct all_reduce *self, const struct placement *placement)
{
    size_t bytes = 0;
    for (int first = placement->variables - 1, end = first + 1; first >= 0; first--) {
        if (placement->places[first].treatment < TREAT_AVERAGED)
            bytes += placement->places[first].count * sizeof(float);
        if (bytes < CALL_BYTES && first > 0)
            continue;
        struct range_walk walk = {.bucket = {first, end}};
        struct place range;
        while (placement_next(placement, &walk, &range) && range.treatment < TREAT_AVERAGED)
            self->calls[self->call_count++] = (struct call){range, .first = first};
        end = first;
        bytes = 0;
    }
    size_t offset = placement_end(placement, TREAT_UNDECAYED);
    size_t count = placement_end(placement, TREAT_AVERAGED) - offset;
    self->calls[self->call_count++] = (struct call){.range = {offset, count, TREAT_AVERAGED}};
}

/* ---- On the way out */

/* A worker whose loss is not finite abstains, and still gets the mean of the others. */
static int open_step(struct update *update, struct error *error)
{
    struct all_reduce *self = update->all_reduce;
    bool broken = update->samples > 0 && !update_losses_are_finite(update);
    self->step_opened = true;
    self->gives = update->samples > 0 && !broken;
    int result = lw_set_samples(update->worker, self->gives ? update->samples : 0);
    if (result == LW_OK && broken)
        result = lw_drop_step(update->worker);
    return member_check(update, result, error);
}

static int64_t begin_call(struct update *update, struct place range)
{
    struct all_reduce *self = update->all_reduce;
    float *gradients = update->arena_gradients + range.offset;
    if (range.treatment != TREAT_AVERAGED)
        return lw_all_reduce(update->worker, LW_ALL, gradients, gradients, (int64_t)range.count,
                             LW_F32, LW_MEAN);
    for (size_t i = 0; i < range.count; i++)
        self->averages[i] = gradients[i];
    self->averages[range.count] = self->gives;
    return lw_all_reduce(update->worker, LW_ALL, self->averages, self->averages,
                         (int64_t)range.count + 1, LW_F64, LW_MEAN);
}

/* The courier's errand. */
static int begin_calls(void *context, struct bucket bucket, struct error *error)
{
    struct update *update = context;
    struct all_reduce *self = update->all_reduce;
    if (update_await_landing(update, bucket, error) < 0 ||
        (!self->step_opened && open_step(update, error) < 0))
        return -1;
    while (self->begun < self->call_count && self->calls[self->begun].first >= bucket.first) {
        struct call *call = &self->calls[self->begun++];
        call->id = begin_call(update, call->range);
        if (call->id < 0 && call->id != LW_ELOST)
            return member_check(update, (int)call->id, error);
    }
    return 0;
}

static void collected(struct update *update, struct bucket bucket)
{
    update_mark_landing(update, bucket);
    courier_post(update->all_reduce->courier, bucket);
}

/* ---- On the way back */

static bool is_finite(const float *numbers, size_t count)
{
    int infinite = 0;
    for (size_t i = 0; i < count; i++)
        infinite |= !isfinite(numbers[i]);
    return !infinite;
}

/* Queues a mean for the devices' gradients, and returns whether it is finite. */
static bool take_mean(struct update *update, struct place range)
{
    float *mean = update->arena_gradients + range.offset;
    for (size_t i = 0; range.treatment == TREAT_AVERAGED && i < range.count; i++)
        mean[i] = (float)update->all_reduce->averages[i];
    collective_spread_mean(update, range);
    return is_finite(mean, range.count);
}

static void apply(struct update *update)
{
    struct range_walk walk = {.bucket = all_variables(update)};
    struct place range;
    while (placement_next(&update->placement, &walk, &range)) {
        for (int i = 0; i < update->count; i++)
            resident_apply(update, i, range);
    }
    update->updates++;
}

/* Whoever is still in the step has the same means, and so decides the same. */
static int end_step(struct update *update, struct error *error)
{
    struct all_reduce *self = update->all_reduce;
    if (courier_drain(self->courier, error) < 0)
        return -1;
    if (!self->step_opened) { /* a token without samples */
        collected(update, all_variables(update));
        if (courier_drain(self->courier, error) < 0)
            return -1;
    }
    bool lost = false, finite = true;
    for (int i = 0; i < self->call_count; i++) {
        int result;
        do {
            result = lw_wait(update->worker, self->calls[i].id);
        } while (member_again(update, result));
        if (result != LW_ELOST && member_check(update, result, error) < 0)
            return -1;
        lost |= result == LW_ELOST;
        finite = finite && (lost || take_mean(update, self->calls[i].range));
    }
    self->in_step = self->step_opened = false;
    self->begun = 0;
    bool anyone_gave = self->averages[self->calls[self->call_count - 1].range.count] > 0;
    if (lost || lw_stale(update->worker) || !anyone_gave)
        return 0;
    if (finite) {
        apply(update);
        return 0;
    }
    struct log log = update_log(update);
    log_warning(&log,
                "the mean gradient of step %" PRId64 " is not finite, so no worker applies it",
                update->token.step);
    return member_check(update, lw_drop_step(update->worker), error);
}

static int next_step(struct update *update, lw_token *token, struct error *error)
{
    if (update->all_reduce->in_step && end_step(update, error) < 0)
        return -1;
    int result;
    do {
        do {
            result = lw_next_step(update->worker, token);
        } while (member_again(update, result));
        if (member_check(update, result, error) < 0 ||
            handover_begin_step(update, token, error) < 0)
            return -1;
    } while (result == LW_OK && lw_stale(update->worker));
    update->all_reduce->in_step = result == LW_OK;
    return result;
}

/* ---- The job */

static int make_arena(struct update *update, struct error *error)
{
    struct all_reduce *self = update->all_reduce;
    update->arena_gradients = update->replicas[0].gradients;
    if (update->replicas[0].device->host_memory)
        return 0;
    size_t page_bytes = (size_t)getpagesize();
    size_t count = placement_end(&update->placement, TREAT_AVERAGED);
    size_t bytes = round_up(count * sizeof(float), page_bytes);
    update->arena_gradients = self->landing = aligned_alloc(page_bytes, bytes);
    if (!self->landing)
        return error_set(error, "out of memory for the gradients on the host");
    memset(self->landing, 0, bytes);
    self->pinned = update_pin(update, self->landing, bytes);
    return 0;
}

static int prepare(struct update *update, struct error *error)
{
    int variables = update->placement.variables;
    struct all_reduce *self = update->all_reduce =
        calloc(1, sizeof *self + ((size_t)variables + 1) * sizeof *self->calls);
    if (!self)
        return error_set(error, "out of memory");
    plan_calls(self, &update->placement);
    self->averages = calloc(self->calls[self->call_count - 1].range.count + 1, sizeof(double));
    if (!self->averages)
        return error_set(error, "out of memory");
    self->courier = courier_create(begin_calls, update, variables,
                                   !update->replicas[0].device->host_memory, error);
    return !self->courier || make_arena(update, error) < 0 ? -1 : resident_prepare(update, error);
}

static int join(struct update *update, float *const *initial, const struct update *host,
                struct error *error)
{
    if (resident_fill(update, initial, error) < 0 || member_create(update, host, error) < 0 ||
        handover_declare(update, error) < 0)
        return -1;
    return member_join(update, error);
}

static int finish(struct update *update, struct error *error)
{
    int result;
    if (handover_part(update, lw_finish, &result, error) < 0)
        return -1;
    return member_judge_finish(update, result, error);
}

static int leave(struct update *update, struct error *error)
{
    int result;
    if (handover_part(update, lw_leave, &result, error) < 0)
        return -1;
    return member_check(update, result, error);
}

static void close_all_reduce(struct update *update)
{
    struct all_reduce *self = update->all_reduce;
    if (!self)
        return;
    courier_destroy(self->courier);
    lw_destroy(update->worker);
    if (self->pinned)
        update->backend->unpin(update->replicas[0].device, self->landing);
    free(update->lent);
    free(self->landing);
    free(self->averages);
    free(self);
}

static const struct home workers_home = {
    .prepare = prepare,
    .join = join,
    .next_step = next_step,
    .deliver = resident_deliver,
    .collected = collected,
    .fetch = resident_fetch,
    .finish = finish,
    .leave = leave,
    .close = close_all_reduce,
    .on_devices = true,
};

const struct update_method distributed_all_reduce_method = {
    .collect = collective_land_mean,
    .home = &workers_home,
    .state_everywhere = true,
};

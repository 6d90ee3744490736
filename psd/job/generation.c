#include "psd/job/generation.h"

#include <inttypes.h>
#include <string.h>

#include "proto/piece.h"

#define MAX_VAIN_RESETS 3

/* Values, optimizer state and accumulator, and a bf16 copy. A snapshot does without room of its own
 * if it must. */
int generation_measure(const struct shard_config *config, const Pb__Job *spec, double *bytes,
                       struct error *error)
{
    double like_values = 1.0 + !spec->async + (spec->wire ? 0.5 : 0);
    double arrays = like_values + spec_spare_arrays(spec); /* that every variable has */
    double even_bytes = 0;
    for (size_t i = 0; i < spec->n_variables; i++)
        even_bytes += (double)variable_kept_elements(spec->variables[i]) * sizeof(float);
    even_bytes /= config->count;
    *bytes = even_bytes * arrays;
    /* The layout of a job that is far too large would itself be large. */
    if ((even_bytes - MAX_CHUNK_BYTES) * arrays > (double)config->max_bytes)
        return 0;
    struct layout layout;
    if (layout_init(&layout, spec, config->count, error) < 0)
        return -1;
    *bytes = share_bytes(&layout.shares[config->index], like_values);
    layout_free(&layout);
    return 0;
}

void generation_begin(struct generation *generation, const Pb__Reset *reset,
                      struct packed_spec *spec, uint64_t memory_bytes)
{
    generation->phase = PB__PHASE__LOADING;
    generation->vain_resets++;
    generation->began_ms = generation->env->clock->now_ms;
    generation->stamp = reset->stamp;
    generation->start = generation->reached = point_from(reset->point);
    generation->restored = point_from(reset->restored);
    generation->pending = *spec;
    *spec = (struct packed_spec){0};
    budget_hold(generation->env->budget, &generation->memory_bytes, memory_bytes);
}

int generation_seed(struct generation *generation, struct session *seeder, struct error *error)
{
    struct packed_spec *spec = &generation->pending;
    generation->live = tensors_create(generation_part(generation, generation->start), spec->bytes,
                                      spec->size, generation->env->config->max_bytes, error);
    spec_free(spec);
    generation->seeder = generation->live ? seeder : NULL;
    generation->seeded_chunks = 0;
    return generation->live ? 0 : -1;
}

int generation_store_piece(struct generation *generation, const struct frame *frame,
                           struct error *error)
{
    if (piece_store(generation->live, generation->seeded_chunks, frame, error) < 0)
        return -1;
    generation->seeded_chunks++;
    return 0;
}

void generation_adopt(struct generation *generation, struct tensors *tensors)
{
    spec_free(&tensors->job);
    tensors->job = generation->pending;
    generation->pending = (struct packed_spec){0};
    generation->live = tensors;
}

void generation_lose_source(struct generation *generation)
{
    generation->seeder = NULL;
    spec_free(&generation->pending);
}

static void log_start(const struct generation *generation)
{
    const struct log *log = generation->env->log;
    const struct tensors *live = generation->live;
    struct point start = generation->start;
    if (generation->restored.job)
        log_info(log, "job %016" PRIx64 " resumes from the checkpoint of step %" PRIu64, start.job,
                 start.step);
    else if (start.step > 0)
        log_info(log, "job %016" PRIx64 " goes on at step %" PRIu64, start.job, start.step);
    else if (live->layout.variable_count == 0)
        log_info(log, "job %016" PRIx64 " starts, for collectives among fixed ranks", start.job);
    else
        log_info(log,
                 "job %016" PRIx64 " starts in %s mode: %u variable%s, %" PRIu64
                 " parameters, %.1f MiB of them here",
                 start.job, live->job.spec->async ? "async" : "sync", live->layout.variable_count,
                 plural(live->layout.variable_count), live->layout.parameters,
                 (double)live->elements * sizeof(float) / MIB);
}

bool generation_run(struct generation *generation)
{
    generation->seeder = NULL;
    generation->live->part = generation_part(generation, generation->start);
    if (!lanes_start(generation->lanes, generation->live))
        return false;
    generation->phase = PB__PHASE__READY;
    generation->began_ms = generation->env->clock->now_ms;
    generation->count++;
    log_start(generation);
    return true;
}

void generation_note_attach(struct generation *generation)
{
    generation->used = true;
    generation->vain_resets = 0;
}

/* Unused values can be had again, from a file or from the worker that keeps trying. Another shard
 * may have refused the job, and two jobs that each held one shard would wait for ever. */
bool generation_can_yield(const struct generation *generation, bool attended)
{
    if (generation->used || generation->phase == PB__PHASE__EMPTY ||
        generation->phase == PB__PHASE__ENDED)
        return false;
    bool only_copy = generation->phase == PB__PHASE__READY && generation->start.step > 0 &&
                     !generation->restored.job;
    return generation->vain_resets > MAX_VAIN_RESETS || !(attended || only_copy);
}

void generation_reach(struct generation *generation, uint64_t step, uint64_t position)
{
    if (generation->phase == PB__PHASE__READY)
        point_raise(&generation->reached, step, position);
}

void generation_end(struct generation *generation, struct point point, bool own)
{
    memmove(&generation->ended[1], &generation->ended[0], sizeof generation->ended - sizeof point);
    generation->ended[0] = point;
    log_info(generation->env->log, "job %016" PRIx64 " has ended after %" PRIu64 " step%s",
             point.job, point.step, plural(point.step));
    if (own) {
        generation->phase = PB__PHASE__ENDED;
        generation->reached = point;
    }
}

void generation_stop(struct generation *generation)
{
    generation->phase = PB__PHASE__EMPTY;
    lanes_stop(generation->lanes);
    generation_lose_source(generation);
    generation->stamp = 0;
    generation->start = generation->restored = generation->reached = (struct point){0};
}

void generation_free(struct generation *generation)
{
    lanes_destroy_tensors(generation->lanes, generation->live);
    generation->live = NULL;
    generation->used = false;
    budget_hold(generation->env->budget, &generation->memory_bytes, 0);
}

#include "psd/job/generation.h"

#include <inttypes.h>
#include <string.h>

#include "proto/piece.h"

#define MAX_VAIN_RESETS 3

/* Values, optimizer state and accumulator, and what workers are shown. A snapshot does without room
 * of its own if it must. */
int generation_measure(const struct shard_config *config, const Pb__Job *spec, struct part part,
                       double *bytes, struct error *error)
{
    static const double shown[WIRE_KINDS] = {[WIRE_BF16] = 0.5, [WIRE_INT8] = 1.254};
    double like_values = 1.0 + !spec->async + shown[value_wire(spec)];
    like_values += config->copies > 1; /* for the sums on their way to the copy */
    double arrays = like_values + spec_spare_arrays(spec); /* that every variable has */
    double even_bytes = 0;
    for (size_t i = 0; i < spec->n_variables; i++)
        even_bytes += (double)variable_kept_elements(spec->variables[i]) * sizeof(float);
    even_bytes /= part.count;
    *bytes = even_bytes * arrays;
    /* The layout of a job that is far too large would itself be large. */
    if ((even_bytes - MAX_CHUNK_BYTES) * arrays > (double)config->max_bytes)
        return 0;
    struct layout layout;
    if (layout_init(&layout, spec, part.count, error) < 0)
        return -1;
    *bytes = share_bytes(&layout.shares[part.index], like_values);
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
    generation->awaits_rows =
        spec->spec->n_tables > 0 && generation->restored.job && reset->source != PB__SOURCE__KEEP;
    generation->pending = *spec;
    *spec = (struct packed_spec){0};
    budget_hold(generation->env->budget, &generation->memory_bytes, memory_bytes);
}

int generation_shelve(struct generation *generation, struct error *error)
{
    const struct job_env *env = generation->env;
    const Pb__Job *spec = generation->pending.spec;
    for (uint32_t i = 0; generation->shelves && i < generation->shelves->count; i++)
        shelf_retune(generation->shelves->each[i], spec);
    if (generation->shelves || spec->n_tables == 0)
        return 0;
    struct shelf_config config = {spec, &env->budget->rows, .cold = env->config->cold};
    generation->shelves = shelves_create(&config, env->lane_count);
    return generation->shelves ? 0 : error_set(error, "psd is out of memory for the job's tables");
}

static void count_table(const struct shelves *shelves, uint32_t table, struct table_counts *counts)
{
    for (uint32_t i = 0; shelves && i < shelves->count; i++)
        shelf_count(shelves->each[i], table, counts);
}

struct table_counts generation_count_table(const struct generation *generation, uint32_t table)
{
    struct table_counts counts = {0};
    count_table(generation->shelves, table, &counts);
    return counts;
}

bool generation_has_refused(const struct generation *generation)
{
    bool has_refused = false;
    for (uint32_t i = 0; generation->shelves && i < generation->shelves->count; i++)
        has_refused |= shelf_has_refused(generation->shelves->each[i]);
    return has_refused;
}

struct table_counts generation_count_rows(const struct generation *generation)
{
    const Pb__Job *spec = generation->live ? generation->live->job.spec : generation->pending.spec;
    struct table_counts counts = {0};
    for (uint32_t table = 0; spec && table < spec->n_tables; table++)
        count_table(generation->shelves, table, &counts);
    counts.memory_bytes = 0;
    for (uint32_t i = 0; generation->shelves && i < generation->shelves->count; i++)
        counts.memory_bytes += shelf_memory_bytes(generation->shelves->each[i]);
    return counts;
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

int generation_store_records(struct generation *generation, const struct frame *frame,
                             bool *lacks_room, struct error *error)
{
    const Pb__Job *spec = generation->live->job.spec;
    const Pb__Records *records = frame->header;
    if (!generation->awaits_rows)
        return frame_unexpected(frame, error);
    if (records_check(spec, frame, error) < 0)
        return -1;
    struct row_block block = {records->table, records->count, records->floats, records->updates,
                              frame->payload};
    if (!row_block_fits(spec, &block))
        return error_set(error, "it sent rows that do not fit their table");
    *lacks_room = block.count + block.updates > 0 &&
                  rows_shelve(generation->shelves, spec, generation->env->count, &block, error) < 0;
    generation->awaits_rows = *lacks_room || !records->last;
    return 0;
}

void generation_adopt(struct generation *generation, struct tensors *tensors)
{
    generation->awaits_rows = false;
    spec_free(&tensors->job);
    tensors->job = generation->pending;
    generation->pending = (struct packed_spec){0};
    generation->live = tensors;
}

static void drop_rows(struct generation *generation)
{
    lanes_destroy_shelves(generation->lanes, generation->shelves);
    generation->shelves = NULL;
    generation->warned_of_refusals = false;
    generation->awaits_rows = false;
}

void generation_lose_source(struct generation *generation)
{
    if (generation->awaits_rows)
        drop_rows(generation);
    generation->seeder = NULL;
    spec_free(&generation->pending);
}

uint64_t generation_value_bytes(const struct tensors *tensors)
{
    uint32_t anchors = 0;
    for (uint32_t i = tensors->chunk_count;
         i-- > 0 && tensors->numbers[i] >= tensors->layout.first_anchor;)
        anchors++;
    return (tensors->elements - (uint64_t)anchors * LAYOUT_ALIGNMENT) * sizeof(float);
}

static struct error describe_model(const struct tensors *live)
{
    size_t tables = live->job.spec->n_tables;
    uint32_t variables = generation_variables(live);
    struct error text = {""};
    if (tables > 0)
        error_format(&text, "%zu table%s%s", tables, plural(tables), variables > 0 ? ", " : "");
    if (variables > 0)
        error_append(&text, "%u variable%s, %" PRIu64 " parameters, %.1f MiB of them here",
                     variables, plural(variables), live->layout.parameters,
                     (double)generation_value_bytes(live) / MIB);
    return text;
}

static void log_start(const struct generation *generation)
{
    const struct log *log = generation->env->log;
    const struct tensors *live = generation->live;
    const Pb__Job *spec = live->job.spec;
    struct point start = generation->start;
    if (generation->restored.job)
        log_info(log, "job %016" PRIx64 " resumes from the checkpoint of step %" PRIu64, start.job,
                 start.step);
    else if (start.step > 0)
        log_info(log, "job %016" PRIx64 " goes on at step %" PRIu64, start.job, start.step);
    else if (live->layout.variable_count == 0)
        log_info(log, "job %016" PRIx64 " starts, for collectives among fixed ranks", start.job);
    else
        log_info(log, "job %016" PRIx64 " starts in %s mode: %s", start.job,
                 spec->async ? "async" : "sync", describe_model(live).text);
}

void generation_inherit(struct generation *generation, const struct heritage *heritage,
                        struct point restored)
{
    const struct job_env *env = generation->env;
    double bytes = 0;
    struct error ignored; /* the replica has held as much */
    generation_measure(env->config, heritage->live->job.spec, heritage->live->part, &bytes,
                       &ignored);
    budget_hold(env->budget, &generation->memory_bytes, (uint64_t)bytes);
    generation->phase = PB__PHASE__LOADING;
    generation->live = heritage->live;
    generation->shelves = heritage->shelves;
    for (uint32_t i = 0; generation->shelves && i < generation->shelves->count; i++)
        shelf_serve(generation->shelves->each[i]);
    generation->used = true;
    generation->stamp = heritage->stamp;
    generation->start = generation->reached = heritage->start;
    generation->restored = restored;
    generation->awaits_workers = heritage->takes_over;
    generation->copied_queue = heritage->queue;
}

void generation_go_on(struct generation *generation)
{
    generation->awaits_workers = false;
}

bool generation_run(struct generation *generation, const struct heritage *heritage)
{
    generation->seeder = NULL;
    generation->live->part = generation_part(generation, generation->start);
    if (!lanes_start(generation->lanes, generation->live, generation->shelves, heritage))
        return false;
    generation->phase = PB__PHASE__READY;
    generation->began_ms = generation->env->clock->now_ms;
    generation->count++;
    if (generation->awaits_workers)
        log_warning(generation->env->log, "taking over part %u of %u of job %016" PRIx64,
                    generation->env->index, generation->env->count, generation->start.job);
    else
        log_start(generation);
    return true;
}

bool generation_is_blank(const struct generation *generation)
{
    const struct job_env *env = generation->env;
    return generation->phase == PB__PHASE__EMPTY ||
           (generation->phase == PB__PHASE__READY && generation->restored.job &&
            !generation->used &&
            env->clock->now_ms - generation->began_ms >= env->config->timeout_ms);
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
    generation->awaits_workers = false;
    message_free(generation->copied_queue);
    generation->copied_queue = NULL;
    generation->start = generation->restored = generation->reached = (struct point){0};
}

void generation_free(struct generation *generation)
{
    lanes_destroy_tensors(generation->lanes, generation->live);
    generation->live = NULL;
    drop_rows(generation);
    generation->used = false;
    budget_hold(generation->env->budget, &generation->memory_bytes, 0);
}

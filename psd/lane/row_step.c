#include "psd/lane/row_step.h"

#include <stdlib.h>
#include <string.h>

static void free_parcel(struct staged_rows *parcel)
{
    free(parcel->block);
    free(parcel);
}

static void empty(struct row_step *step)
{
    while (step->count > 0)
        free_parcel(step->counted[--step->count]);
}

void row_step_free(struct row_step *step)
{
    empty(step);
    free((void *)step->counted);
    free(step->terms);
}

void row_stage_clear(struct row_stage *stage)
{
    for (struct staged_rows *parcel = STAILQ_FIRST(&stage->parcels), *next; parcel; parcel = next) {
        next = STAILQ_NEXT(parcel, link);
        free_parcel(parcel);
    }
    STAILQ_INIT(&stage->parcels);
    stage->bytes = 0;
}

void row_stage_add(struct row_stage *stage, struct staged_rows *parcel, uint64_t step, size_t bytes)
{
    if (step != stage->step || STAILQ_EMPTY(&stage->parcels)) /* that one never got its anchor */
        row_stage_clear(stage);
    stage->step = step;
    stage->bytes += bytes;
    STAILQ_INSERT_TAIL(&stage->parcels, parcel, link);
}

static bool make_room(struct row_step *step, uint32_t count)
{
    if (count <= step->room)
        return true;
    struct staged_rows **counted = (struct staged_rows **)reallocarray(
        (void *)step->counted, count, 2 * sizeof(struct staged_rows *));
    step->counted = counted ? counted : step->counted;
    struct row_term *terms = reallocarray(step->terms, count, 2 * sizeof *terms);
    step->terms = terms ? terms : step->terms;
    step->room = counted && terms ? 2 * count : step->room;
    return counted && terms;
}

bool row_step_count(struct row_step *step, struct row_stage *stage, uint64_t number, float weight)
{
    if (stage->step != number)
        row_stage_clear(stage);
    uint32_t count = step->count;
    struct staged_rows *parcel;
    STAILQ_FOREACH(parcel, &stage->parcels, link)
    count++;
    if (!make_room(step, count))
        return false;
    STAILQ_FOREACH(parcel, &stage->parcels, link)
    {
        parcel->order = step->count;
        parcel->term.weight = weight;
        step->counted[step->count++] = parcel;
    }
    STAILQ_INIT(&stage->parcels);
    stage->bytes = 0;
    return true;
}

/* By table, and then as the workers' ranks go, whoever came first. */
static int in_order(const void *left, const void *right)
{
    const struct staged_rows *a = *(struct staged_rows *const *)left;
    const struct staged_rows *b = *(struct staged_rows *const *)right;
    if (a->table != b->table)
        return a->table < b->table ? -1 : 1;
    if (a->worker != b->worker)
        return a->worker < b->worker ? -1 : 1;
    return a->order < b->order ? -1 : 1;
}

static void tell_replicas(struct feeder *feeder, const struct row_update *update,
                          struct shelf_time time)
{
    Pb__CopyRows news = PB__COPY_ROWS__INIT;
    news.table = update->table;
    news.updates = time.updates;
    news.now = time.step;
    news.total_weight = update->total_weight;
    news.n_tuning = TUNING_NUMBERS;
    news.tuning = (double *)update->tuning->numbers;
    for (uint32_t i = 0; i < update->term_count; i++)
        feeder_note_rows(feeder, &news, &update->terms[i]);
}

void row_step_close(struct row_step *step, uint64_t number, float total_weight)
{
    if (step->count > 1)
        qsort((void *)step->counted, step->count, sizeof(struct staged_rows *), in_order);
    for (uint32_t first = 0, end = 0; first < step->count; first = end) {
        const struct staged_rows *oldest = step->counted[first];
        for (; end < step->count && step->counted[end]->table == oldest->table; end++)
            step->terms[end] = step->counted[end]->term;
        struct row_update update = {oldest->table,       number,      &oldest->tuning,
                                    step->terms + first, end - first, .total_weight = total_weight};
        tell_replicas(step->feeder, &update, shelf_update(step->shelf, &update));
    }
    empty(step);
}

void row_step_release(struct row_step *step, uint32_t worker)
{
    bool copied = true;
    for (uint32_t i = 0; i < step->count && copied; i++) {
        struct staged_rows *parcel = step->counted[i];
        if (parcel->worker != worker || parcel->block || parcel->term.count == 0)
            continue;
        struct row_term *term = &parcel->term;
        size_t hash_bytes = term->count * sizeof *term->hashes;
        size_t row_bytes =
            sizeof(float) * term->count * step->holdings->spec->tables[parcel->table]->width;
        uint8_t *block = parcel->block = malloc(hash_bytes + row_bytes + 1);
        copied = block != NULL;
        if (copied) {
            term->hashes = memcpy(block, term->hashes, hash_bytes);
            term->gradients = memcpy(block + hash_bytes, term->gradients, row_bytes);
        }
    }
    for (uint32_t i = 0; i < step->count && !copied; i++) /* none of them, rather than some */
        step->counted[i]->term.count *= step->counted[i]->worker != worker;
}

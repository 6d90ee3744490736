#include "psd/table/balance.h"

#include "proto/bounds.h"
#include "psd/table/spill.h"

enum {
    GROW_BELOW = 30, /* in 32nds of the limit */
    SHRINK_ABOVE = 31,
    MOVE_BUDGET = 4096, /* entries that one turn of shrinking looks at */
    MAX_TURNS = 128,
    TIDY_TURNS = 8,
    FEWEST_KEPT = 64, /* rows */
};

static uint64_t room_below(const struct row_memory *memory, unsigned mark)
{
    const uint64_t level = memory->limit_bytes / 32 * mark, used = memory->used_bytes;
    return level - min_u64(level, used);
}

static bool is_above(const struct row_memory *memory, unsigned mark)
{
    return room_below(memory, mark) == 0;
}

static uint64_t slab_bytes(const struct rack *rack)
{
    return rack->slabs.capacity * rack->slabs.floats * sizeof(float);
}

/* What spilling could free. */
static uint64_t loose_bytes(const struct rack *rack)
{
    return rack->lists_cold ? slab_bytes(rack) : rack->purse.bytes;
}

struct survey {
    struct rack *largest;
    uint64_t bytes, fixed_bytes; /* of all racks of the shelf */
    uint64_t share_bytes;        /* of the limit, if all shelves had the same */
};

static struct survey survey_shelf(struct rack *any)
{
    const struct row_memory *memory = any->purse.memory;
    struct rack *racks = any - any->table;
    struct survey survey = {racks, .share_bytes = memory->limit_bytes / memory->shelf_count};
    for (struct rack *rack = racks; rack < racks + any->table_count; rack++) {
        if (loose_bytes(rack) > loose_bytes(survey.largest))
            survey.largest = rack;
        survey.bytes += rack->purse.bytes;
        survey.fixed_bytes += rack->purse.bytes - loose_bytes(rack);
    }
    return survey;
}

static bool may_grow(struct rack *rack, uint32_t count)
{
    const struct row_memory *memory = rack->purse.memory;
    const uint64_t bytes = sizeof(float) * count * rack->slabs.floats;
    if (room_below(memory, GROW_BELOW) >= bytes || rack->slabs.capacity < FEWEST_KEPT)
        return true;
    if (room_below(memory, SHRINK_ABOVE) < bytes)
        return false;
    struct survey survey = survey_shelf(rack);
    return loose_bytes(rack) < loose_bytes(survey.largest) / 4 * 3 ||
           survey.bytes < survey.share_bytes / 4 * 3;
}

/* A slab that empties counts too, since another can take its place. */
static void free_rows(struct rack *rack, uint32_t count)
{
    const struct slabs *slabs = &rack->slabs;
    const uint64_t capacity = slabs->capacity;
    for (int turn = 0;
         turn < MAX_TURNS && slabs->spare + capacity - slabs->capacity < count && spill_some(rack);)
        turn++;
}

static enum verdict move_out(void *context, uint64_t place UNUSED, struct entry *entry)
{
    struct slabs *slabs = context;
    if (entry->row >= ROW_COLD || !slabs_is_retired(slabs, entry->row))
        return ENTRY_KEEP;
    uint32_t row;
    if (slabs->spare == 0 || !slabs_take(slabs, &row, CLAIM_ANYWAY))
        return ENTRY_STOP;
    memcpy(slabs_row(slabs, row), slabs_row(slabs, entry->row), slabs->floats * sizeof(float));
    slabs_give(slabs, entry->row);
    entry->row = row;
    return ENTRY_KEEP;
}

/* Rows leave the slabs that are to be freed for the room that spilling makes in the others. */
static void empty_slabs(struct rack *rack)
{
    if (rack->unmoved.done)
        rack->unmoved = ALL_PLACES;
    free_rows(rack, 1);
    index_walk(&rack->index, &rack->unmoved, MOVE_BUDGET, move_out, &rack->slabs);
}

static void shrink(struct rack *any)
{
    const struct row_memory *memory = any->purse.memory;
    const struct survey survey = survey_shelf(any);
    struct rack *rack = survey.largest;
    const uint64_t used = memory->used_bytes, rows_used = used - min_u64(used, memory->cut_bytes);
    if (survey.bytes < rows_used / memory->shelf_count / 2)
        return; /* it is for other shelves to give */
    const bool index_is_most = !rack->lists_cold && rack->counts.candidates > 0 &&
                               slab_bytes(rack) < rack->purse.bytes / 2;
    if (index_is_most) {
        spill_some(rack);
    } else if (rack->slabs.retired > 0 || rack->slabs.capacity > 2ULL * FEWEST_KEPT) {
        if (rack->slabs.retired == 0)
            slabs_retire(&rack->slabs, rack->slabs.capacity / (is_above(memory, 32) ? 8 : 32));
        empty_slabs(rack);
    }
}

void balance_make_room(struct rack *rack, uint32_t count)
{
    const struct row_memory *memory = rack->purse.memory;
    if (is_above(memory, SHRINK_ABOVE))
        shrink(rack);
    else if (rack->slabs.retired > 0)
        empty_slabs(rack);
    if (rack->slabs.spare < count && !may_grow(rack, count))
        free_rows(rack, count);

    rack->refuses = rack->attic->full && purse_would_pass(&rack->purse, 0, GROW_BELOW);
    if (rack->lists_cold && purse_would_pass(&rack->purse, 0, 32)) {
        struct survey survey = survey_shelf(rack);
        rack->refuses |= survey.fixed_bytes > max_u64(survey.share_bytes, MIB);
    }
}

void balance_tidy(struct rack *rack)
{
    if (rack->attic->full)
        spill_some(survey_shelf(rack).largest); /* to hear whether it has room again */
    for (int turn = 0; turn < TIDY_TURNS && is_above(rack->purse.memory, SHRINK_ABOVE); turn++)
        shrink(rack);
}

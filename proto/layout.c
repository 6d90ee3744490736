#include "proto/layout.h"

#include <stdlib.h>

#include "proto/bounds.h"

#ifndef MIN_CHUNK_BYTES /* the simulation has a finer grain */
#define MIN_CHUNK_BYTES (16 * KIB)
#define MIN_FRAME_BYTES (256 * KIB)
#define LARGEST_PAGE_BYTES (64 * KIB)
#endif

/* A small model still has some 64 chunks, so that it spreads evenly. */
static uint32_t choose_chunk_elements(uint64_t parameters)
{
    uint64_t bytes = MIN_CHUNK_BYTES;
    while (bytes < MAX_CHUNK_BYTES && bytes * 64 < parameters * sizeof(float))
        bytes *= 2;
    return (uint32_t)(bytes / sizeof(float));
}

static uint32_t least_loaded(const struct share *shares, uint32_t count)
{
    uint32_t least = 0;
    for (uint32_t i = 1; i < count; i++) {
        if (shares[i].elements < shares[least].elements)
            least = i;
    }
    return least;
}

static void cut_variable(struct layout *layout, uint32_t index, uint8_t kind)
{
    const struct extent *variable = &layout->variables[index];
    for (uint32_t i = 0; i < variable->chunk_count; i++) {
        uint64_t first = (uint64_t)i * layout->chunk_elements;
        uint32_t shard = least_loaded(layout->shares, layout->shard_count);
        struct share *share = &layout->shares[shard];
        struct chunk *chunk = &layout->chunks[variable->first_chunk + i];
        *chunk = (struct chunk){
            .offset = variable->offset + first,
            .shard_offset = share->elements,
            .count = (uint32_t)min_u64(layout->chunk_elements, variable->count - first),
            .variable = index,
            .shard_index = share->chunk_count++,
            .shard = (uint16_t)shard,
            .kind = kind,
        };
        share->elements += round_up(chunk->count, LAYOUT_ALIGNMENT);
    }
}

static void place_variables(struct layout *layout, const Pb__Job *spec)
{
    uint64_t offset = 0;
    for (uint32_t i = 0; i < layout->variable_count; i++) {
        uint64_t count = variable_elements(spec->variables[i]);
        uint32_t chunks = (uint32_t)divide_up(count, layout->chunk_elements);
        layout->variables[i] = (struct extent){offset, count, layout->chunk_count, chunks};
        layout->chunk_count += chunks;
        offset += round_up(count, LAYOUT_ALIGNMENT);
    }
    layout->arena_bytes = round_up(offset * sizeof(float) + REACH_BYTES, LARGEST_PAGE_BYTES);
}

int layout_init(struct layout *layout, const Pb__Job *spec, uint32_t shard_count,
                struct error *error)
{
    *layout =
        (struct layout){.variable_count = (uint32_t)spec->n_variables, .shard_count = shard_count};
    for (uint32_t i = 0; i < layout->variable_count; i++)
        layout->parameters += variable_elements(spec->variables[i]);
    layout->chunk_elements = choose_chunk_elements(layout->parameters);
    layout->frame_bytes =
        (uint32_t)max_u64(layout->chunk_elements * sizeof(float), MIN_FRAME_BYTES);
    layout->variables = calloc(layout->variable_count + 1, sizeof *layout->variables);
    layout->shares = calloc(shard_count, sizeof *layout->shares);
    if (layout->variables)
        place_variables(layout, spec);
    layout->chunks = calloc(layout->chunk_count + 1, sizeof *layout->chunks);
    if (!layout->variables || !layout->shares || !layout->chunks) {
        layout_free(layout);
        return error_set(error, "out of memory");
    }
    for (uint32_t i = 0; i < layout->variable_count; i++)
        cut_variable(layout, i, (uint8_t)spec->variables[i]->kind);
    return 0;
}

void layout_free(struct layout *layout)
{
    free(layout->chunks);
    free(layout->variables);
    free(layout->shares);
    *layout = (struct layout){0};
}

uint32_t layout_lane(const struct layout *layout, uint32_t shard, uint32_t lane,
                     uint32_t lane_count, uint32_t *numbers)
{
    struct share loads[MAX_LANES] = {0};
    uint32_t found = 0;
    for (uint32_t i = 0; i < layout->chunk_count; i++) {
        if (layout->chunks[i].shard != shard)
            continue;
        uint32_t least = least_loaded(loads, lane_count);
        loads[least].elements += layout->chunks[i].count;
        if (least == lane)
            numbers[found++] = i;
    }
    return found;
}

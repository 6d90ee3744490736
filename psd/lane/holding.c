#include "psd/lane/holding.h"

#include <stdlib.h>

#include "proto/pages.h"

static const struct wire *wire_of_value(const struct holdings *holdings, uint32_t index)
{
    return chunk_wire(holdings->at[index].chunk, &wires[value_wire(holdings->spec)]);
}

bool holdings_init(struct holdings *holdings, struct tensors *live, uint32_t lane,
                   uint32_t lane_count)
{
    *holdings = (struct holdings){
        .live = live, .spec = live->job.spec, .kernels = kernels_best(), .anchor = NO_ANCHOR};
    uint32_t *numbers = calloc(live->chunk_count + 1, sizeof *numbers);
    if (!numbers)
        return false;
    holdings->count = layout_lane(&live->layout, live->part.index, lane, lane_count, numbers);
    holdings->at = calloc(holdings->count + 1, sizeof *holdings->at);
    for (uint32_t i = 0; holdings->at && i < holdings->count; i++) {
        const struct chunk *chunk = &live->layout.chunks[numbers[i]];
        holdings->at[i] = (struct holding){
            .chunk = chunk,
            .wire = chunk_wire(chunk, &wires[holdings->spec->wire]),
            .value = live->arrays[0] + chunk->shard_offset,
            .updates = &live->updates[chunk->shard_index],
        };
        if (numbers[i] >= live->layout.first_anchor && holdings->anchor == NO_ANCHOR)
            holdings->anchor = i;
        holdings->encoded_bytes += shown_room_bytes(wire_of_value(holdings, i), chunk->count);
    }
    free(numbers);
    uint8_t *next = holdings->encoded = holdings->at ? pages_alloc(holdings->encoded_bytes) : NULL;
    for (uint32_t i = 0; next && i < holdings->count; i++) {
        struct holding *holding = &holdings->at[i];
        const struct wire *wire = wire_of_value(holdings, i);
        shown_init(&holding->shown, wire, holding->value, holding->chunk->count, next);
        next += shown_room_bytes(wire, holding->chunk->count);
    }
    return holdings->encoded != NULL;
}

void holdings_free(struct holdings *holdings)
{
    pages_free(holdings->encoded, holdings->encoded_bytes);
    free(holdings->at);
}

void holding_gather(const struct holdings *holdings, uint32_t index, struct gather *gather)
{
    const struct holding *holding = &holdings->at[index];
    for (unsigned i = 0; i < tensors_chunk_arrays(holdings->live, holding->chunk); i++)
        gather_add(gather, holding_array(holdings, index, i), holding_bytes(holding));
    if (holding->shown.change)
        gather_add(gather, holding->shown.whole, holding_bytes(holding));
}

void holding_note_copied(struct holding *holding)
{
    struct shown *shown = &holding->shown;
    shown_restart(shown, shown->change ? shown->whole : holding->value, holding->chunk->count);
}

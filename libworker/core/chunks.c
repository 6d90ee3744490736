#include "libworker/core/chunks.h"

#include <string.h>

static bool deal(struct chunks *chunks, const struct link *link)
{
    const struct layout *layout = chunks->config->layout;
    const struct remote *shard = &link->control->remote;
    struct link_chunks *own = &chunks->by_link[link->number];
    own->numbers = calloc(layout->shares[shard->index].chunk_count + 1, sizeof *own->numbers);
    if (!own->numbers)
        return false;
    own->count = layout_lane(layout, shard->index, link->lane, shard->lanes, own->numbers);
    for (uint32_t i = 0; i < own->count; i++)
        chunks->states[own->numbers[i]] = (struct chunk_state){.link = link->number, .index = i};
    bool made = true;
    for (int queue = 0; made && queue < CHUNK_QUEUES; queue++)
        made = bitset_init(&own->queues[queue], own->count);
    return made;
}

bool chunks_open(struct chunks *chunks)
{
    chunks->by_link = calloc(chunks->links->count, sizeof *chunks->by_link);
    bool made = chunks->by_link;
    for (uint32_t i = 0; made && i < chunks->links->count; i++)
        made = deal(chunks, &chunks->links->all[i]);
    return made;
}

void chunks_close(struct chunks *chunks)
{
    for (uint32_t i = 0; chunks->by_link && i < chunks->links->count; i++) {
        for (int queue = 0; queue < CHUNK_QUEUES; queue++)
            bitset_free(&chunks->by_link[i].queues[queue]);
        free(chunks->by_link[i].numbers);
    }
    free(chunks->by_link);
    chunks->by_link = NULL;
    chunks->missing = chunks->round = 0;
    memset(chunks->missing_by_variable, 0,
           chunks->config->layout->variable_count * sizeof *chunks->missing_by_variable);
}

/* ---- Asking */

static void enqueue(struct chunks *chunks, uint32_t number, enum chunk_queue queue)
{
    struct chunk_state *state = &chunks->states[number];
    bitset_add(&chunks->by_link[state->link].queues[queue], state->index);
    links_note_news(chunks->links, state->link);
    if (queue == CHUNK_GETS)
        return;
    state->round = chunks->round;
    chunks->missing_by_variable[chunks->config->layout->chunks[number].variable] += !state->missing;
    chunks->missing += !state->missing;
    state->missing = true;
}

void chunks_enqueue(struct chunks *chunks, uint32_t variable, enum chunk_queue queue)
{
    const struct extent *extent = &chunks->config->layout->variables[variable];
    for (uint32_t i = 0; i < extent->chunk_count; i++)
        enqueue(chunks, extent->first_chunk + i, queue);
}

static bool will_do(const struct chunks *chunks, const struct chunk_state *state, uint64_t step)
{
    return state->round == chunks->round && (chunks->config->spec->async || state->version >= step);
}

void chunks_pull_old(struct chunks *chunks, uint64_t step, bool anew, bool frozen_too)
{
    const struct layout *layout = chunks->config->layout;
    chunks->round += anew;
    for (uint32_t i = 0; i < layout->chunk_count; i++) {
        if (!chunks->states[i].missing && !will_do(chunks, &chunks->states[i], step) &&
            (frozen_too || layout->chunks[i].kind != VARIABLE_FROZEN))
            enqueue(chunks, i, CHUNK_PULLS);
    }
}

void chunks_pull_frozen(struct chunks *chunks)
{
    const struct layout *layout = chunks->config->layout;
    for (uint32_t i = 0; i < layout->chunk_count; i++) {
        if (!chunks->states[i].missing && layout->chunks[i].kind == VARIABLE_FROZEN)
            enqueue(chunks, i, CHUNK_PULLS);
    }
}

uint32_t chunks_peek(struct chunks *chunks, const struct link *link, enum chunk_queue queue)
{
    struct bitset *set = &chunks->by_link[link->number].queues[queue];
    return set->count > 0 ? bitset_lowest(set) : NO_CHUNK;
}

uint32_t chunks_take(struct chunks *chunks, const struct link *link, enum chunk_queue queue)
{
    struct link_chunks *own = &chunks->by_link[link->number];
    if (own->queues[queue].count == 0)
        return NO_CHUNK;
    uint32_t index = bitset_pop(&own->queues[queue]);
    struct chunk_state *state = &chunks->states[own->numbers[index]];
    *(queue == CHUNK_GETS ? &state->asked_state : &state->granted) = true;
    state->queue = queue < CHUNK_GETS ? (uint8_t)queue : state->queue;
    return index;
}

void chunks_keep(struct chunks *chunks, uint64_t step)
{
    for (uint32_t i = 0; i < chunks->config->layout->chunk_count; i++)
        chunks->states[i].version = step;
}

void chunks_read_copy(struct chunks *chunks, const struct link *link, uint32_t index,
                      uint64_t wanted)
{
    struct link_chunks *own = &chunks->by_link[link->number];
    chunks->states[own->numbers[index]].wanted = wanted;
    bitset_add(&own->queues[CHUNK_READINGS], index);
    links_note_news(chunks->links, link->number);
}

void chunks_rewind(struct chunks *chunks, const struct link *link, uint64_t serial)
{
    struct link_chunks *own = &chunks->by_link[link->number];
    own->rewound_serial = serial;
    for (uint32_t i = 0; i < own->count; i++) {
        struct chunk_state *state = &chunks->states[own->numbers[i]];
        bool counted = chunks->config->spec->async && state->queue < CHUNK_PULLS;
        bitset_remove(&own->queues[CHUNK_READINGS], i);
        if (state->granted)
            bitset_add(&own->queues[counted ? CHUNK_PULLS : state->queue], i);
        if (state->asked_state)
            bitset_add(&own->queues[CHUNK_GETS], i);
        state->granted = state->asked_state = false;
    }
}

/* ---- Answers */

void chunks_arrive(struct chunks *chunks, const struct link *link, uint32_t index, uint64_t version,
                   uint64_t step)
{
    uint32_t number = chunks->by_link[link->number].numbers[index];
    struct chunk_state *state = &chunks->states[number];
    state->granted = false;
    state->version = version;
    if (!will_do(chunks, state, step)) {
        enqueue(chunks, number, CHUNK_PULLS);
        return;
    }
    uint32_t variable = chunks->config->layout->chunks[number].variable;
    state->missing = false;
    chunks->missing--;
    if (--chunks->missing_by_variable[variable] == 0 &&
        (chunks->awaited < 0 || chunks->awaited == variable))
        chunks->config->host->progressed = true;
}

void chunks_note_got(struct chunks *chunks, const struct link *link, uint32_t index)
{
    chunks->states[chunks->by_link[link->number].numbers[index]].asked_state = false;
}

void chunks_await(struct chunks *chunks, int64_t variable)
{
    chunks->awaited = variable;
}

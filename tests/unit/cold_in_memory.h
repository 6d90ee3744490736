/* A cold store in memory, with a disk that can fill. For one thread. */
#pragma once

#include <stdlib.h>

#include "proto/base/util.h"
#include "proto/table.h"
#include "psd/table/cold.h"

struct cold_in_memory {
    struct cold_store store;
    uint64_t held, room; /* records of all files */
    uint32_t files;
};

struct memory_file {
    struct cold_in_memory *owner;
    struct cold_records tables[MAX_TABLES];
};

static inline struct cold_records *memory_table(struct cold_file *file,
                                                const struct cold_records *batch)
{
    struct cold_records *table = &((struct memory_file *)file)->tables[batch->table];
    table->record_bytes = batch->record_bytes;
    return table;
}

/* Whether it has the key. `at` gets the first record that is not lower. */
static inline bool memory_find(const struct cold_records *table, uint64_t key, uint32_t *at)
{
    uint32_t low = 0;
    for (uint32_t high = table->count; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        if (cold_key(cold_record(table, middle)) < key)
            low = middle + 1;
        else
            high = middle;
    }
    *at = low;
    return low < table->count && cold_key(cold_record(table, low)) == key;
}

static inline struct cold_file *memory_open(struct cold_store *store)
{
    struct memory_file *file = calloc(1, sizeof *file);
    if (file) {
        file->owner = CONTAINER_OF(store, struct cold_in_memory, store);
        file->owner->files++;
    }
    return (struct cold_file *)file;
}

static inline void memory_close(struct cold_file *opened)
{
    struct memory_file *file = (struct memory_file *)opened;
    for (size_t i = 0; i < MAX_TABLES; i++) {
        file->owner->held -= file->tables[i].count;
        free(file->tables[i].records);
    }
    file->owner->files--;
    free(file);
}

static inline void memory_get(struct cold_file *file, const struct cold_records *batch)
{
    const struct cold_records *table = memory_table(file, batch);
    for (uint32_t i = 0, at; i < batch->count; i++) {
        batch->done[i] = memory_find(table, cold_key(cold_record(batch, i)), &at);
        if (batch->done[i])
            memcpy(cold_record(batch, i), cold_record(table, at), batch->record_bytes);
    }
}

static inline uint32_t memory_scan(struct cold_file *file, const struct cold_records *batch,
                                   uint64_t first, uint64_t last)
{
    const struct cold_records *table = memory_table(file, batch);
    uint32_t at, given = 0;
    memory_find(table, first, &at);
    for (; given < batch->count && at < table->count && cold_key(cold_record(table, at)) <= last;
         at++)
        memcpy(cold_record(batch, given++), cold_record(table, at), batch->record_bytes);
    return given;
}

/* Shifts the records from `from` on. AddressSanitizer's memmove() goes byte by byte. */
static inline void memory_shift(const struct cold_records *table, uint32_t to, uint32_t from)
{
    const size_t bytes = (size_t)(table->count - from) * table->record_bytes;
    char piece[16 * KIB], *target = (char *)cold_record(table, to);
    const char *source = (const char *)cold_record(table, from);
    for (size_t done = 0; done < bytes; done += sizeof piece) {
        const size_t size = min_u64(sizeof piece, bytes - done),
                     at = to < from ? done : bytes - done - size;
        memcpy(target + at, memcpy(piece, source + at, size), size);
    }
}

static inline bool memory_put(struct cold_file *file, const struct cold_records *batch)
{
    struct cold_in_memory *owner = ((struct memory_file *)file)->owner;
    struct cold_records *table = memory_table(file, batch);
    const size_t bytes = batch->record_bytes;
    char *records = reallocarray(table->records, (size_t)table->count + batch->count, bytes);
    table->records = records ? records : table->records;
    const bool has_room = records && owner->held + batch->count <= owner->room;
    for (uint32_t i = 0, at; i < batch->count; i++) {
        const bool has = memory_find(table, cold_key(cold_record(batch, i)), &at);
        if (!has && has_room) {
            memory_shift(table, at + 1, at);
            table->count++;
            owner->held++;
        }
        batch->done[i] = has || has_room;
        if (batch->done[i])
            memcpy(cold_record(table, at), cold_record(batch, i), bytes);
    }
    return has_room;
}

static inline void memory_remove(struct cold_file *file, const struct cold_records *batch)
{
    struct cold_records *table = memory_table(file, batch);
    for (uint32_t i = 0, at; i < batch->count; i++) {
        batch->done[i] = true;
        if (!memory_find(table, cold_key(cold_record(batch, i)), &at))
            continue;
        memory_shift(table, at, at + 1);
        table->count--;
        ((struct memory_file *)file)->owner->held--;
    }
}

static inline void memory_give_up(struct cold_file *file UNUSED, const char *cause UNUSED)
{
    abort();
}

static inline struct cold_in_memory cold_in_memory(uint64_t room)
{
    return (struct cold_in_memory){
        {memory_open, memory_close, memory_get, memory_scan, memory_put, memory_remove,
         memory_give_up},
        .room = room,
    };
}

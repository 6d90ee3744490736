/* What a shard knows of one named job's files, and which of them it keeps. It does no I/O. */
#pragma once

#include "psd/store/requests.h"

/* All of them fit one State header. Beyond this the oldest are ignored. */
#define MAX_PARTS 1200

struct catalog {
    struct shard_disk *disk;
    const char *name;
    uint32_t further;   /* checkpoints to keep besides the newest two */
    struct part *parts; /* newest first, and the job that was added to last */
    uint32_t count, room;
    uint8_t *spec; /* packed, of the newest */
    size_t spec_size;
    struct point whole; /* the newest that is known to be whole on every shard */
    uint64_t tickets;
    bool sends_spare; /* a file is on its way to a shard where a new run would miss it */
};

/* A number that orders the job's requests to the disk. */
static inline uint64_t catalog_draw_ticket(struct catalog *catalog)
{
    return catalog->tickets++;
}

void catalog_add(struct catalog *catalog, struct part part, const void *spec, size_t spec_size);
bool catalog_has(const struct catalog *catalog, struct part part);

/* The newest file that serves for `wanted`, or NULL. */
const struct part *catalog_serving(const struct catalog *catalog, struct part wanted);

/* For a file that cannot be read. It stays on the disk. */
void catalog_forget(struct catalog *catalog, struct part part);

void catalog_forget_job(struct catalog *catalog, uint64_t job);

/* Deletes the initial files of other jobs, which can no longer recover here. */
void catalog_drop_initial(struct catalog *catalog, uint64_t job);

/* A generation of `job` starts, from the checkpoint `restored` if that is one. */
void catalog_note_start(struct catalog *catalog, uint64_t job, struct point restored);

/* Every shard holds `point`. Of older files, the whole checkpoint before it stays, unless that is
 * the initial one and this the `final`; and so do `further` ones before that. */
void catalog_confirm(struct catalog *catalog, struct point point, bool final);

/* The point of `own` is whole, and the last that was taken. Deletes the files of its generation
 * that name a later step: in async mode they counted tokens that were handed back since, and hold
 * less. */
void catalog_drop_overtaken(struct catalog *catalog, struct part own);

/* Deletes a file whose checkpoint failed on another shard. */
void catalog_abandon(struct catalog *catalog, struct part part);

void catalog_set_aside(struct catalog *catalog);
void catalog_free(struct catalog *catalog);

/* The plain model: for each chunk, the list of versions that it has had.
 *
 * Every gradient of every chunk spells its own serial number. The model stands between the lanes
 * and the optimizer's kernels, and so reads off which gradients each update is made of. It checks
 * them against what the workers pushed, computes the update from its own records, and compares the
 * bits with the shard's, with every worker's and with every checkpoint's. */
#pragma once

#include "tests/sim/sim.h"

#define SERIAL_DIGITS 3 /* each an element; every chunk but an anchor has as many */

/* One worker's step. */
struct turn {
    struct epoch *epoch;
    uint32_t worker;
    lw_token token;
    uint32_t weight;
    union tuning tunings[SIM_GROUPS + SIM_TABLES];
    uint32_t pushed, counted;                 /* chunks */
    uint32_t anchors_pushed, anchors_counted; /* of those, the ones that are a lane's first */
    struct row_gradients *rows;               /* NULL until it pushes some */
    uint64_t begun_us;
    uint64_t sure_serial; /* in a set, the sheet_serial since which its rows surely count, or 0 */
    bool used;
    bool broken; /* nothing that it pushes from now on may count */
};

/* Its gradient of one chunk. */
struct gradient {
    struct turn *turn;
    const struct version *basis;
    const struct version *result; /* NULL until it counts */
    struct gradient *next;        /* in the same sum */
    uint32_t serial, chunk;
    bool finite;
};

struct version {
    const struct version *parent;
    struct version *older; /* of this chunk, in any epoch */
    const struct epoch *epoch;
    uint64_t number;     /* sync: the first step that starts from it */
    uint64_t seen_until; /* sync: the last that is known to */
    uint64_t updates;
    uint32_t origin; /* the worker whose initial values it descends from */
    uint32_t gradient_count;
    const struct gradient *gradients;
    float arrays[MAX_TENSOR_ARRAYS][SIM_CHUNK_ELEMENTS];
    float shown[SIM_CHUNK_ELEMENTS]; /* the value as workers get it */
};

static inline bool chunk_is_anchor(uint32_t chunk)
{
    return chunk >= focus->layout->first_anchor;
}

static inline bool model_follows(uint32_t chunk)
{
    return chunk < focus->layout->first_anchor + SIM_ANCHORS;
}

/* Notices when the shard has begun a generation, and checks what that starts from. */
void model_watch(struct server *server);

/* The generation with that stamp. */
struct epoch *model_epoch(uint64_t stamp);

/* NULL if there is none. After faults, two may have the same number. */
struct epoch *model_epoch_of(struct point point);

/* 0, 1, or 2 for more. */
unsigned model_job_count(void);

/* A group's tuning in one of four phases. Every number moves, and momentum also comes to 0. */
union tuning model_tuning(uint32_t group, unsigned phase);

float model_initial(uint32_t origin, uint64_t offset);

/* In sync mode, the version that a step starts from. From now on no earlier step may change it. */
const struct version *model_version_at(struct epoch *epoch, uint32_t chunk, uint64_t step);

/* Checks what a worker sees of a chunk in a step, and returns that version. With `late`, any
 * version from the step's on will do. */
const struct version *model_read(const struct turn *turn, uint32_t chunk, const float *values,
                                 bool late);

/* The same after the job's last step. */
const struct version *model_read_final(struct epoch *epoch, uint32_t chunk, const float *values,
                                       uint64_t step);

void model_check_exported(struct epoch *epoch, uint32_t chunk, const float *values, uint64_t step);

/* Writes the gradient to `to`. NULL for a chunk that the model does not follow. */
struct gradient *model_push(struct turn *turn, uint32_t chunk, const struct version *basis,
                            float *to);

/* Its worker has stayed, and has now seen `seen`, which may be NULL. */
void model_check_counted(const struct gradient *gradient, const struct version *seen);

/* The worker has done its step, even if it pushed nothing. */
void model_use(struct turn *turn);

/* The job ended at this place in the data stream. */
void model_check_end(const struct epoch *epoch, uint64_t position);

/* The version that a checkpoint must hold of the tensors's chunk at `index`. */
const struct version *model_snapshot(struct epoch *epoch, const struct tensors *tensors,
                                     uint32_t index);
void model_check_stored(const struct tensors *tensors, uint32_t index,
                        const struct version *version);

/* ---- roundings.c */

/* Works out `shown`. `before` is NULL for a generation's first version. */
void rounding_show(struct version *version, const struct version *before, uint32_t chunk);

/* Changes a gradient that is to travel as int8, so that it arrives as it was only if the worker
 * adds what it rounded away from `last`. This one is then the last. */
void rounding_disguise(const struct client *client, const struct gradient *gradient,
                       const struct gradient **last);

/* ---- transfers.c */

/* What a worker does with a variable that it has just pulled. */
struct chore {
    uint32_t variable;
    bool put;
    const struct turn *turn;
    const struct version *const *bases; /* what it saw, by chunk */
};

/* Sets `put`, and returns whether there is to be a chore. */
bool chore_choose(struct chore *chore, const struct client *client);

/* Returns CLIENT_WAIT until it is over. */
int chore_run(const struct chore *chore, struct client *client, struct error *error);

/* ---- Between the files of the model */

struct epoch {
    struct epoch *next;
    struct sim_job *job;
    uint64_t stamp;
    struct point start;
    uint32_t origin;
    uint64_t used[SIM_SAMPLES / 64];
    struct history {
        struct version *newest;
        uint64_t *counted; /* the samples that are in it */
        const void *sum_at;
        struct gradient *sum; /* what lies there, last first */
    } chunks[SIM_CHUNKS];

    /* In a set. */
    struct lineage *lineage; /* once a worker has had a token */
    uint64_t born_us, counted_us;
    bool reset, goes_back, seeded; /* by a worker, and how */

    /* With tables. */
    uint32_t shard_count, lane_counts[SIM_SHARDS];
    const struct sheet *sheets[SIM_ANCHORS]; /* each lane's newest, by its first anchor */
    uint32_t imported[SIM_TABLES];           /* a bit for each key that a lane was given */
};

/* A copy of `parent`, or zeros, as the chunk's newest version. */
struct version *version_add(struct epoch *epoch, uint32_t chunk, const struct version *parent);

/* Adds a token's slice to a set, and returns whether all of it was new. */
bool samples_add(uint64_t *set, const lw_token *token);

void updates_start(void);
void updates_stop(void);

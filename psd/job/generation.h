/* A job's values, and the phase that they are in. Each start or recovery is a generation:
 *
 *     EMPTY -> LOADING -> READY -> ENDED -> EMPTY, and from any of them to LOADING at a Reset */
#pragma once

#include "psd/job/heritage.h"
#include "psd/job/lanes.h"

#define REMEMBERED_ENDS 16

struct session;

struct generation {
    const struct job_env *env;
    struct lanes *lanes;

    uint64_t count; /* that have run */
    struct point ended[REMEMBERED_ENDS];
    struct tensors *live;    /* outlasts a generation whose successor keeps it */
    struct shelves *shelves; /* as do these, if the job has tables */
    uint64_t memory_bytes;   /* without the rows */
    bool used;               /* a worker has attached since those were read or seeded */
    uint32_t vain_resets;    /* since one last did */
    bool warned_of_refusals; /* by those shelves */

    Pb__Phase phase;
    uint64_t stamp;
    uint64_t began_ms;
    struct point start;
    struct point restored;      /* the checkpoint that it starts from, if any */
    struct point reached;       /* by those who left, and at the end */
    struct packed_spec pending; /* from the Reset, until there are values */
    struct session *seeder;
    uint32_t seeded_chunks;
    bool awaits_rows; /* of the checkpoint, from a file or from the seeder */

    bool awaits_workers;     /* it has been taken over, and they have yet to come */
    Pb__Queue *copied_queue; /* meanwhile, if there is one */
};

/* To LOADING. Takes `spec`. */
void generation_begin(struct generation *generation, const Pb__Reset *reset,
                      struct packed_spec *spec, uint64_t memory_bytes);

/* Gives the pending job's tables empty shelves, or retunes those that are kept. */
int generation_shelve(struct generation *generation, struct error *error);

/* The three sources of values: Pieces and Records from `seeder`; and tensors of the same model,
 * which are those of the last generation or of a file. */
int generation_seed(struct generation *generation, struct session *seeder, struct error *error);
int generation_store_piece(struct generation *generation, const struct frame *frame,
                           struct error *error);
int generation_store_records(struct generation *generation, const struct frame *frame,
                             bool *lacks_room, struct error *error);
void generation_adopt(struct generation *generation, struct tensors *tensors);

/* It stays LOADING until the next Reset. */
void generation_lose_source(struct generation *generation);

/* To LOADING, with values. Takes them, and the queue. `restored` is as the generation has it. */
void generation_inherit(struct generation *generation, const struct heritage *heritage,
                        struct point restored);

/* To READY, unless memory runs out. Takes the mirrors of a heritage, which may be NULL. */
bool generation_run(struct generation *generation, const struct heritage *heritage);

/* The workers of a take-over have come. */
void generation_go_on(struct generation *generation);

void generation_note_attach(struct generation *generation);

/* It has no values, or for a timeout only those of a checkpoint, which no worker has come for. */
bool generation_is_blank(const struct generation *generation);

/* Whether its values may make way for another job's. `attended`: some worker is connected. */
bool generation_can_yield(const struct generation *generation, bool attended);

void generation_reach(struct generation *generation, uint64_t step, uint64_t position);

/* Remembers the end. To ENDED, if it is this generation's. */
void generation_end(struct generation *generation, struct point point, bool own);

/* To EMPTY. The first keeps the values. */
void generation_stop(struct generation *generation);
void generation_free(struct generation *generation);

/* Of one table, and of all. Both take the shelves' locks. */
struct table_counts generation_count_table(const struct generation *generation, uint32_t table);
struct table_counts generation_count_rows(const struct generation *generation);

bool generation_has_refused(const struct generation *generation); /* a new row */

/* What a shard needs for its share of such a job, roughly if that is more than it can have. */
int generation_measure(const struct shard_config *config, const Pb__Job *spec, struct part part,
                       double *bytes, struct error *error);

/* As the user declared them: both leave out the anchor. */
uint64_t generation_value_bytes(const struct tensors *tensors);

static inline uint32_t generation_variables(const struct tensors *tensors)
{
    return tensors->layout.variable_count - (tensors->job.spec->n_tables > 0);
}

static inline bool generation_is_seeded(const struct generation *generation)
{
    return generation->seeded_chunks == generation->live->chunk_count && !generation->awaits_rows;
}

static inline bool generation_runs(const struct generation *generation)
{
    return generation->phase == PB__PHASE__READY || generation->phase == PB__PHASE__ENDED;
}

/* The stamp that news must have. */
static inline uint64_t generation_news(const struct generation *generation)
{
    return generation_runs(generation) ? generation->stamp : 0;
}

static inline struct part generation_part(const struct generation *generation, struct point point)
{
    return part_at(point, generation->env->index, generation->env->count);
}

/* Tables in the simulation. A job uses a few keys of each, so the plain model of a lane's rows is a
 * small array: a sheet.
 *
 * The model of chunks says which turns count in each update of a lane's first anchor. The rows'
 * step is computed from what those turns pushed, and compared with the lane's shelf, with every
 * lookup, and with every checkpoint and export. */
#pragma once

#include "psd/store/rows.h"
#include "tests/sim/model.h"

#define SIM_KEYS 14
#define SIM_WIDTH 17
#define SIM_RECORD_BYTES (sizeof(struct row_record) + 3 * SIM_WIDTH * sizeof(float))

/* ---- tables.c */

/* Keys go by their index here. */
struct sim_table {
    const Pb__Table *spec;
    struct optimizer optimizer;
    int64_t keys[SIM_KEYS];
    uint64_t hashes[SIM_KEYS];
    uint32_t sections[SIM_KEYS];
    float initial[SIM_KEYS][SIM_WIDTH];
    uint32_t pulled; /* a bit for each key that a lookup was allowed to make a row for */
};

/* Gives the job tables, and their anchor. */
void tables_choose(void);

static inline bool shards_may_fill(void)
{
    return world.tight || (world.cramped && !world.spills);
}

/* In a set nothing tells the order of an async job's rows, so there it must not matter. */
static inline bool tables_only_add(void)
{
    return world.sets && focus->spec.async;
}

/* What any worker imports for a key. */
static inline float imported_value(uint32_t key, uint32_t i)
{
    return (float)(1 + key) + (float)i / 32;
}

/* ---- sheets.c */

/* It never changes. */
struct row {
    bool candidate;
    uint32_t step, uses;
    float floats[3 * SIM_WIDTH];
};

struct sheet {
    const struct sheet *older;     /* of this lane and generation */
    const struct version *version; /* of the lane's first anchor */
    uint64_t serial;               /* over all sheets */
    uint64_t updates[SIM_TABLES];
    const struct row *rows[SIM_TABLES][SIM_KEYS]; /* NULL where there is none */
};

/* What a turn has pushed. */
struct row_gradients {
    bool pushed[SIM_TABLES];
    uint32_t keys[SIM_TABLES]; /* a bit for each */
    float sums[SIM_TABLES][SIM_KEYS][SIM_WIDTH];
};

/* Of the newest sheet. */
extern uint64_t sheet_serial;

/* A lane goes by the section of its first anchor. */
uint32_t sheet_lane(const struct epoch *epoch, uint32_t section);

/* `row`, or NULL if that is too old for the step. */
const struct row *row_at(const struct row *row, uint32_t table, uint64_t step);

/* One step of those keys, a bit for each, by the gradients of the sheet's version. */
void sheet_step(struct sheet *sheet, uint32_t table, uint32_t keys, uint64_t step);

const struct row *row_imported(uint32_t table, uint32_t key);

/* The shard has begun a generation, and its anchors have their first versions. */
void sheets_begin(const struct server *server, struct epoch *epoch);

/* ---- inventories.c */

/* Adds a block's records to `found`. Those of one cut must all differ. */
void inventory_add(struct sheet *found, const struct row_block *block);

/* Leaves the shelf as it is. */
void inventory_take(struct sheet *found, struct shelf *shelf);

struct comparison {
    const struct epoch *epoch;
    uint32_t shard;
    uint64_t step;
    bool values_only;
    struct error difference;
};

/* Whether `found` has that lane's rows as `sheet` does. */
bool inventory_matches(const struct sheet *found, const struct sheet *sheet, uint32_t lane,
                       struct comparison *how);

/* Fails unless `found` has the rows of that shard, each lane's as of its anchor's version in
 * `versions`, which goes by chunk, or else as of any. Returns the model's own record of them. */
const struct sheet *inventory_check(const struct sheet *found, struct comparison how,
                                    const struct version *const *versions, const char *what);

/* ---- row_files.c */

/* What a part has of rows. */
struct row_files {
    struct row_chain chain;
    struct row_file *files[MAX_ROW_FILES];
    const struct sheet *sheet;
};

/* Reads some of the cuts, as a disk's thread would while steps go on. The second reads the rest,
 * and adds the file to the chain of `earlier`, which may be NULL. */
struct row_file *row_file_begin(struct row_save *save);
struct row_files *row_file_finish(struct row_file *file, struct row_save *save, uint64_t step,
                                  const struct row_files *earlier);

/* What the chain adds up to. */
void row_files_replay(const struct row_files *files, struct sheet *found);

/* As row_file_read() and checkpoint_read_rows() of psd/store. */
void row_files_read(const struct row_files *files, const struct tensors *tensors,
                    struct row_reading *reading);
int row_files_load(const struct row_files *files, const struct tensors *tensors,
                   const struct row_load *load, struct error *error);

/* ---- spills.c */

struct cold_store *spills_open(void);

/* ---- disk.c */

/* What the model expects of the part of that checkpoint that has the section. NULL for no rows. */
const struct sheet *disk_sheet(struct point point, uint32_t section);

/* ---- lookups.c */

struct lookup {
    struct epoch *epoch;
    uint32_t table;
    uint64_t floor; /* the sheet_serial when it was asked for */
    enum {
        ANY_STEP,
        AT_STEP,
        FROM_STEP,
    } when;
    uint64_t step;
    bool narrow;
    const char *reader;
};

/* Whether it would give `got` for that row, which may be NULL. */
bool lookup_reads_as(const struct lookup *lookup, uint32_t key, const struct row *row,
                     const float *got);

void lookup_check(const struct lookup *lookup, uint32_t key, const float *row);

/* ---- row_loop.c */

/* A training loop's calls for tables. */
struct row_loop *row_loop_create(struct client *client);

/* With each token, and at the job's end. */
void row_loop_turn(struct row_loop *loop, struct turn *turn);

/* Whether it has calls left for this turn, and whether it is within one. */
bool row_loop_is_due(const struct row_loop *loop);
bool row_loop_is_busy(const struct row_loop *loop);

/* Makes a part of one call, as libworker/tables.c does under one hold of the lock. */
int row_loop_call(struct row_loop *loop, struct error *error);

void row_loop_end(struct row_loop *loop);

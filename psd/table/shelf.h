/* One lane's rows of all the tables of a job. Rows go by the hashes of proto/table.h.
 *
 * Each call takes the shelf's lock, so any thread may make it; none holds that for more than a few
 * milliseconds besides its own rows. Hashes and gradients may lie in memory that a worker can still
 * write: whatever they hold or become, no call reads or writes out of bounds.
 *
 * `step` is the job's. It never falls in sync mode, and may in async mode, where the shelf takes
 * the highest so far. What a table holds after the same updates depends on nothing else: not on
 * lookups, cuts, memory, the cold store or the number of shelves. Lookups only add rows that still
 * have their initial values, and only to plain tables. */
#pragma once

#include "psd/table/types.h"

struct shelf;
struct cut;

/* NULL when out of memory. An empty shelf takes a few kilobytes for each table, and with a cold
 * store a buffer of 280 KB. */
struct shelf *shelf_create(const struct shelf_config *config);

/* `shelf` may be NULL. Its cuts may outlive it, and keep its rows until they are closed. */
void shelf_destroy(struct shelf *shelf);

/* It is no longer a replica's. */
void shelf_serve(struct shelf *shelf);

/* For another job of the same model: init_scale, seed, admit_after, max_age and max_rows anew. */
void shelf_retune(struct shelf *shelf, const Pb__Job *spec);

/* ---- Steps. None fails: a new row that finds no room is refused, and counted. A cold store that
 * cannot read what it has ends the process, so that the job recovers as from any loss of a shard.
 */

/* Returns how many rows it wrote. */
uint32_t shelf_read(struct shelf *shelf, const struct row_lookup *lookup);

struct shelf_time shelf_update(struct shelf *shelf, const struct row_update *update);

/* Makes an update as another shelf did. Its step and `updates` are from that one's result. */
void shelf_replay(struct shelf *shelf, const struct row_update *update, uint64_t updates);

/* Stores these values with new optimizer state, admitted, but leaves a row that has been updated.
 */
void shelf_set(struct shelf *shelf, uint32_t table, const uint64_t *hashes, const float *rows,
               uint32_t count);

/* About once a second: a bounded part of the work of freeing rows that have grown too old. */
void shelf_tidy(struct shelf *shelf);

/* Adds the table's to `counts`. */
void shelf_count(struct shelf *shelf, uint32_t table, struct table_counts *counts);

/* Of a replica's: whether all shelves take more than so many eighths of their room, with none in a
 * cold store behind it. */
bool shelf_is_crowded(struct shelf *shelf, unsigned eighths);

/* Over all tables. The first takes no lock. */
bool shelf_has_refused(const struct shelf *shelf);
uint64_t shelf_refusals(struct shelf *shelf);

/* That of all tables, and what they share. */
uint64_t shelf_memory_bytes(struct shelf *shelf);

/* ---- Cuts and records, for checkpoints and exports */

/* Of a stored row of that table, with its state. */
uint32_t table_record_floats(const Pb__Job *spec, uint32_t table);

/* The shelf as it is now, for one reader. Steps go on, and a row that is about to change is copied
 * first if the reader has yet to get it. If those copies outgrow memory, the cut fails. NULL when
 * out of memory. */
struct cut *shelf_cut(struct shelf *shelf, struct cut_options options);

/* Fills a block whose `records` has `room_bytes`, which is at least one record. Returns 1, or 0 at
 * the end, or -1. It comes to each row once, tables may take turns, and every table has a block,
 * if only an empty one. A block may be empty because the call has done enough for one turn. */
int cut_next(struct cut *cut, struct row_block *block, size_t room_bytes, struct error *error);
void cut_close(struct cut *cut); /* which may be NULL */

/* Stores records in place of any with the same hashes, and raises the table's count of steps. Fails
 * if they do not fit. Rows that are too old at the next step that it hears of count as gone. */
int shelf_load(struct shelf *shelf, const struct row_block *block, struct error *error);

/* A worker's side of the protocol, as a state machine without I/O. The same code runs in libworker
 * and in the simulation.
 *
 * The training loop's calls only change the state and never touch a channel, so they may come from
 * any thread that holds the client's lock. One that cannot finish returns CLIENT_WAIT, and is
 * repeated when `progressed` has been set. A thread of the channels calls client_poll() after
 * every event, and whenever `needs_poll` is set. */
#pragma once

#include "libworker/core/errands.h"

struct client;
struct order;
struct transfer;
struct upload;

struct client *client_create(const struct client_config *config, uint64_t now_ms);

/* On a thread of the channels. Closes them without a word. */
void client_destroy(struct client *client);

/* Returns the time at which it is due again at the latest. */
uint64_t client_poll(struct client *client, uint64_t now_ms);

/* These are the lw_ calls of the same name. A negative result comes with an error. */
int client_join(struct client *client, struct error *error);
int client_next_step(struct client *client, lw_token *token, struct error *error);
int client_pull(struct client *client, uint32_t variable, struct error *error);
int client_set_samples(struct client *client, uint64_t samples, struct error *error);
int client_drop_step(struct client *client, struct error *error);
bool client_is_ready(const struct client *client, uint32_t variable);
bool client_is_stale(const struct client *client);
void client_stats(const struct client *client, lw_stats *stats);
void client_take_waits(struct client *client, lw_waits *waits); /* which starts as zeros */

/* Once a step, the shards hear how long the caller worked on it. The first says whether it is time
 * for that: after its last push, or else when it is `ending`. `clock_ns` counts from the join, and
 * stands still while the caller waits. */
bool client_wants_own_time(const struct client *client, bool ending);
void client_note_own_time(struct client *client, uint64_t clock_ns);

/* A push has two halves, between which the caller fills the gradient's buffer and checks it. */
int client_begin_push(struct client *client, uint32_t variable, struct error *error);
void client_end_push(struct client *client, uint32_t variable, bool finite);

/* Waits until a transfer of the variable may begin. If one of the same direction was begun since
 * the last token, it has ended by then, and becomes the caller's as *ended. */
int client_await_transfer(struct client *client, uint32_t variable, bool put,
                          struct transfer **ended, struct error *error);

/* Only right after client_await_transfer() gave LW_OK and no transfer. Takes `transfer`. */
void client_begin_transfer(struct client *client, struct transfer *transfer);

/* A call for a table's rows: ask whether it is in order, which may turn a pull into a peek; find
 * its errand, or make one from a set for the present routes, fill it in if it gives rows, and begin
 * it; await it, unless it is a push; and end with errand_release(). Any of these may give
 * ROWS_VOID. A NULL set stands for a lack of memory. */
int client_allow_rows(struct client *client, enum errand_kind *kind, struct error *error);
const struct routes *client_routes(const struct client *client);
struct errand *client_find_errand(struct client *client, uint32_t table, const int64_t *keys,
                                  uint32_t count, bool sets);
int client_make_errand(struct client *client, enum errand_kind kind, struct row_set *set,
                       struct errand **errand, struct error *error);
int client_begin_errand(struct client *client, struct errand *errand, bool finite,
                        struct error *error);
int client_await_errand(struct client *client, const struct errand *errand, enum errand_kind kind,
                        struct error *error);

/* Collectives. A call that has begun says where this worker stands in its communicator. `joiner`
 * says that the thread which waits is the one that joined. */
int client_add_comm(struct client *client, const int *ranks, int count, int64_t tag,
                    struct error *error);
int64_t client_begin_call(struct client *client, const struct order *order, struct seat *seat,
                          struct error *error);
int client_await_call(struct client *client, int64_t id, bool joiner, struct error *error);
int client_test_call(struct client *client, int64_t id, struct error *error);

/* lw_store() has two halves, between which the caller copies its state. The second takes it. */
int client_await_upload(struct client *client, struct error *error);
void client_begin_upload(struct client *client, struct upload *upload);
int64_t client_load(struct client *client, int64_t variable, void *to, struct error *error);
int client_hold(struct client *client, struct error *error);

/* lw_finish(), lw_leave() or lw_abort(). */
int client_leave(struct client *client, enum farewell farewell, struct error *error);

/* lw_kept(). Leaves `text` as it is if they keep none. */
void client_kept(const struct client *client, struct error *text);

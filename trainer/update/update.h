/* Moves gradients and values for the devices of one worker, by one of the --variable-update
 * methods. It knows the model's variables and nothing else of the model or the data. However many
 * devices there are, a step gives one gradient: their mean, weighted by samples.
 *
 *     update_create -> update_join -> { update_next_step -> a step on every device } until LW_DONE
 *         -> update_fetch -> update_finish -> update_destroy
 *
 * In a step each device's own thread calls update_set_samples(), then update_need_values() for
 * every bucket, then update_gradients_ready() for every bucket. The other calls come from one
 * thread, between steps, starting with update_losses_known(). Failures return -1. */
#pragma once

#include "trainer/update/options.h"

/* By enum update_kind, then NULL. */
extern const char *const update_names[];

struct update;

/* Takes the devices' memory for the variables. The graph and the devices must outlive it. */
struct update *update_create(const struct update_options *options, struct error *error);
void update_destroy(struct update *update); /* accepts NULL */

/* What suits instance_options.bucket_bytes. */
size_t update_bucket_bytes(const struct update *update);

/* Starts or joins the job. `initial` has a host array for each variable. `host`, unless NULL, is a
 * joined update of this process, whose embedded shard this one shares. */
int update_join(struct update *update, float *const *initial, const struct update *host,
                struct error *error);

/* After update_join(): where a variable lies on a device. Without training there is no gradient. */
float *update_value(const struct update *update, int device, int variable);
float *update_gradient(const struct update *update, int device, int variable);

/* Sends what is left of this step, and gives LW_OK with the next token, or LW_DONE. A token
 * without samples needs its learning rate, and no step on the devices. */
int update_next_step(struct update *update, lw_token *token, struct error *error);

void update_set_learning_rate(struct update *update, double rate);

/* The weight of this device's gradient in this step. With 0 its gradient is not read. */
void update_set_samples(struct update *update, int device, int samples);

/* The two hooks of an instance whose work runs on `stream`. The first asks for all variables
 * before `end`; each device may also ask for all at once, before its pass or after LW_DONE. */
int update_need_values(struct update *update, int device, struct stream *stream, int end,
                       struct error *error);
void update_gradients_ready(struct update *update, int device, struct stream *stream, int first,
                            int end);

/* After those calls, once every device's forward pass is done. */
void update_losses_known(struct update *update);

/* Waits for the values that this step starts from, or the final ones, and copies each variable to
 * its host array in `values`, unless that is NULL. */
int update_fetch(struct update *update, float *const *values, struct error *error);

/* After LW_DONE: false if the worker was away at the end, and so lacks the final values. */
bool update_is_current(const struct update *update);

lw_stats update_stats(const struct update *update);

/* lw_take_waits(); zeros where there is no shard. */
lw_waits update_take_waits(struct update *update);

/* Leaves a job that is done. Without this call the shards keep the job for a later worker. Gives
 * UPDATE_UNSTORED, with a sentence in `error`, if the job's last checkpoint failed. */
int update_finish(struct update *update, struct error *error);

/* Leaves a job that is not done, after giving the shards whatever a later worker needs. */
int update_leave(struct update *update, struct error *error);

/* Leaves the final values to the shards, without finishing. Returns lw_kept()'s sentence, or NULL
 * if no shard keeps them. */
const char *update_abort(struct update *update);

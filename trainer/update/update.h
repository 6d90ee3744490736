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
#ifndef TRAINER_UPDATE_UPDATE_H
#define TRAINER_UPDATE_UPDATE_H

#include "trainer/backend/backend.h"
#include "trainer/graph/graph.h"

#include <libworker.h>

#define UPDATE_MAX_DEVICES BACKEND_MAX_TERMS

enum update_kind {
    UPDATE_PARAMETER_SERVER,
    UPDATE_DISTRIBUTED_REPLICATED,
    UPDATE_REPLICATED,
};

/* By enum update_kind, then NULL. */
extern const char *const update_names[];

/* For lw_declare_setting(). */
struct job_setting {
    const char *name;
    char value[256];
};

struct update_options {
    enum update_kind kind;
    bool resident;    /* values and optimizer stay on the devices, and there is no shard */
    bool sum_on_host; /* parameter_server: each device sends its own gradient to the host */
    bool training;    /* false: values only */
    bool decay_all;   /* false: biases and norms get no weight decay */
    const struct graph *graph;
    struct device *const *devices;
    int device_count;
    int first_device; /* its number in the trace, */
    lw_trace *trace;  /* which may be NULL */

    /* The job, also when it is resident. Its optimizer has no LW_DEFAULT left. */
    lw_options job;
    const struct job_setting *settings; /* read until update_join() has returned */
    int setting_count;

    /* Asked several times a second during a wait for the shards. True makes the call fail. */
    bool (*give_up)(void);

    /* Asked on any thread, once that device's forward pass is done. If it is false for a device
     * with samples, nothing of the step counts. */
    bool (*loss_is_finite)(void *context, int device);
    void *context;

    bool will_store; /* the caller saves the final values before update_finish() */
};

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

/* Sends what is left of this step, and gives LW_OK with the next token, or LW_DONE. */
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
#define UPDATE_UNSTORED 1
int update_finish(struct update *update, struct error *error);

/* Leaves without finishing. Returns lw_kept()'s sentence, or NULL if no shard keeps the values. */
const char *update_abort(struct update *update);

#endif

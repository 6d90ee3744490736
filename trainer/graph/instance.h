/* An instance runs a graph on one device, with its operations prepared and its memory planned.
 * One thread at a time uses it; several devices have an instance and a thread each.
 *
 *     instance_create -> instance_bind -> { instance_train | instance_evaluate
 *                                           -> instance_score } -> instance_destroy
 *
 * Training and evaluation queue their work on the instance's stream. On the CPU it is done when
 * they return; elsewhere instance_score() waits for it. */
#pragma once

#include "trainer/backend/probe.h"
#include "trainer/graph/graph.h"

#define INSTANCE_MAX_BATCH_SIZE (1 << 20)

struct instance;

struct instance_options {
    int batch_size; /* the most samples in a batch */
    bool training;  /* false: it only evaluates, in much less memory */
    uint64_t seed;  /* of dropout; the same on all devices and workers */

    /* Hooks get the variables in buckets of whole layers, each of at least this size but the last.
     * 0 gives a bucket for each layer. A back end that records replays the work between two hooks
     * as one launch, so a GPU wants megabytes here. */
    size_t bucket_bytes;

    struct probe *forward, *backward; /* time the layers; may be NULL, and stay the caller's */
};

/* In the device's memory, and unchanged until the work is done. */
struct device_batch {
    const uint8_t *pixels; /* samples x height x width x channels */
    const int32_t *labels;
    int samples;          /* 1 to batch_size. A new size is prepared when it first comes */
    int64_t first_sample; /* the place of its first image in the job's stream; seeds dropout */
};

/* Each is called on the caller's thread with the variables from `first` to before `end`, frozen
 * ones included, and may be NULL. A result other than 0 abandons the step and is returned. The
 * buckets are the same for both hooks, in every step, and on all instances with equal options. */
struct hooks {
    /* In rising order, before their first use is queued. On return their values must be in place,
     * or instance_stream() must have been told to wait for them. */
    int (*need_values)(void *context, int first, int end);

    /* In falling order. Once the work now on instance_stream() is done, their gradients are whole,
     * and this step reads neither those nor their values again. */
    int (*gradients_ready)(void *context, int first, int end);

    void *context;
};

/* Sums over the samples of a batch. */
struct score {
    double loss;
    int64_t samples, top1, top5;
};

/* Prepares for full batches, which may take long. The graph and the device must outlive it. If the
 * device's memory is too small, the error says how much is needed and which batch size fits. */
struct instance *instance_create(const struct graph *graph, struct device *device,
                                 const struct instance_options *options, struct error *error);
void instance_destroy(struct instance *instance); /* accepts NULL */

/* Says where each variable's value and gradient lie: in the device's memory, 64-byte aligned. Where
 * device.host_memory holds, lw_value() and lw_gradient() will do. The two arrays are copied. Values
 * are never written. `gradients` may be NULL for evaluation, and so may a frozen variable's entry.
 * It may be called again between steps. */
void instance_bind(struct instance *instance, float *const *values, float *const *gradients);

struct stream *instance_stream(const struct instance *instance);

/* The device memory that it holds, without the variables. */
size_t instance_bytes(const struct instance *instance);

/* Forward and backward. Gradients are those of the batch's mean loss. `hooks` may be NULL.
 * Returns 0, a hook's result, or -1 with an error. */
int instance_train(struct instance *instance, const struct device_batch *batch,
                   const struct hooks *hooks, struct error *error);

/* Forward only, with the stored statistics and no dropout or label smoothing. */
int instance_evaluate(struct instance *instance, const struct device_batch *batch,
                      const struct hooks *hooks, struct error *error);

/* Waits for the forward pass of the last batch, but not for its backward pass, and adds its results
 * to `score`. Reports any failure of the device. */
int instance_score(struct instance *instance, struct score *score, struct error *error);

/* Whether the last batch's loss is. It never waits, and any thread may ask that knows the forward
 * pass to be done, until the next batch begins. */
bool instance_loss_is_finite(const struct instance *instance);

/* After instance_evaluate(): waits, and copies samples x classes logits to the host. */
int instance_logits(struct instance *instance, float *logits, struct error *error);

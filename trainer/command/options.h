/* The command line of `worker`, as it was typed. Defaults that depend on the model, the data or the
 * devices are settled in task.c, recipe.c and devices.c. */
#pragma once

#include "proto/base/flags.h"
#include "proto/base/text.h"
#include "trainer/update/schedule.h"
#include "trainer/update/update.h"

/* A number or a choice for which 0 means something, and that was not given. */
#define UNSET (-1)

#define MAX_BETA 0.999999999
#define MODEL_FILE_NAME "model.safetensors" /* in a folder that stands for a model */

enum optimizer_choice {
    CHOICE_SGD,
    CHOICE_MOMENTUM,
    CHOICE_NESTEROV,
    CHOICE_RMSPROP,
    CHOICE_ADAM,
    CHOICE_ADAMW,
    CHOICE_ADAGRAD,
};

enum parameter_device {
    PARAMETERS_ON_CPU,
    PARAMETERS_ON_GPU,
};

/* How often something happens. A length of 0 is never. */
struct interval {
    double length;
    enum {
        UNIT_EPOCHS,
        UNIT_STEPS,
        UNIT_SECONDS
    } unit;
};

/* A psd that this command is to run. */
struct shard_plan {
    enum shard_role {
        SHARD_NONE,
        SHARD_INSTEAD,
        SHARD_BESIDE
    } role;
    const char *listen; /* NULL: it is the only shard, and for this worker alone */
    int index, count;
    const char *folder; /* of checkpoints; whichever shards serve, the model is saved there */
    struct interval interval;
    int64_t keep;
};

/* Each by its enum, then NULL. */
extern const char *const optimizer_names[], *const mode_names[], *const precision_names[],
                                                                     *const wire_names[];

/* Whatever was not given is 0, NULL or UNSET. */
struct options {
    const char *servers, *job, *secret_file;
    int mode, wire, transport; /* libworker's enums */
    int64_t workers, aggregate, max_staleness;
    bool restart;

    int64_t gpus, cpus, threads;
    int gpu_ids[UPDATE_MAX_DEVICES]; /* the first `gpus` count, however they were given */
    int precision;                   /* LW_FP32, LW_BF16 or UNSET */
    int update;                      /* enum update_kind, or UNSET */
    int parameter_device;            /* or UNSET */

    const char *model, *data;
    int64_t image_size, batch_size;
    int augment; /* enum augment_kind, or UNSET */
    bool distort_colour;
    double hold_out;
    int64_t seed;
    bool deterministic;

    int64_t steps, untimed_steps; /* the second may be UNSET */
    double epochs;
    int optimizer; /* enum optimizer_choice; this and the next line may be UNSET */
    double learning_rate, momentum, weight_decay, warmup_epochs, alpha, beta1, beta2, epsilon;
    double min_rate, clip_value, label_smoothing;
    int decay_on; /* enum decay_scope */
    const char *schedule;

    const char *init_from, *init_exclude, *train_only;
    const char *save, *json, *logdir, *trace;
    struct interval save_every, eval_every;
    int64_t eval_batches, display_every;
    double stop_at_top1;
    bool evaluate_only, forward_only, training_accuracy, list_models;

    enum log_level log_level;

    /* Only the command lines of other tools set these: see dialect.h. */
    struct shard_plan shard;
    const char *nothing_to_do; /* why not */
    struct error remarks[2];   /* for the log, unless empty */
    const char *cpu_flag;      /* how such a line asks for the CPU */
    bool one_gpu_by_default;
    bool tensorflow;            /* the optimizer's arithmetic */
    double initial_accumulator; /* and its state */
    int64_t extra_samples;      /* beyond `epochs`, for the untimed steps */
    bool swap_splits, skips_test;
    bool like_cifar;            /* synthetic data has its classes and size, whatever the model */
    const char *results_folder; /* to be made, for `json` */
};

/* What a suggested command needs to reach the job: " --job NAME", or nothing. */
struct shell_word options_job_flag(const struct options *options);

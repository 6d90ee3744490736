/* The command line of `worker`, as it was typed. Defaults that depend on the model, the data or the
 * devices are settled in task.c, recipe.c and devices.c. */
#pragma once

#include "proto/base/flags.h"
#include "proto/base/text.h"
#include "trainer/update/schedule.h"
#include "trainer/update/update.h"

/* A number or a choice for which 0 means something, and that was not given. */
#define UNSET (-1)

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

/* Each by its enum, then NULL. */
extern const char *const optimizer_names[], *const mode_names[], *const precision_names[];

/* Whatever was not given is 0, NULL or UNSET. */
struct options {
    const char *servers, *job, *secret_file;
    int mode, wire, transport; /* libworker's enums */
    int64_t workers, aggregate, max_staleness;
    bool restart;

    int64_t gpus, cpus, threads;
    int gpu_ids[UPDATE_MAX_DEVICES]; /* the first `gpus` count, however they were given */
    int precision;                   /* as `wire`, or UNSET */
    int update;                      /* enum update_kind, or UNSET */
    int parameter_device;            /* or UNSET */

    const char *model, *data;
    int64_t image_size, batch_size;
    int augment; /* enum augment_kind, or UNSET */
    int64_t seed;
    bool deterministic;

    int64_t steps, untimed_steps; /* the second may be UNSET */
    double epochs;
    int optimizer; /* enum optimizer_choice; this and the next four may be UNSET */
    double learning_rate, momentum, weight_decay, warmup_epochs, label_smoothing;
    int decay_weights_only;
    const char *schedule;

    const char *init_from, *init_exclude, *train_only;
    const char *save, *json, *logdir, *trace;
    double save_every_epochs, eval_every_epochs;
    bool evaluate_only, list_models;

    enum log_level log_level;
};

/* Exits after --help and --version, and with EXIT_USAGE if the flags are wrong or clash. */
void options_parse(struct options *options, int argc, char **argv);

/* What a suggested command needs to reach the job: " --job NAME", or nothing. */
struct shell_word options_job_flag(const struct options *options);

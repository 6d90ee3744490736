#include "trainer/command/options.h"

#include "trainer/data/dataset.h"
#include "trainer/models/model.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define MAX_MODELS 128
#define MAX_GPU_ID 1023
#define MAX_WORKERS 65536

const char *const optimizer_names[] = {"sgd",  "momentum", "nesterov", "rmsprop",
                                       "adam", "adamw",    "adagrad",  NULL};
const char *const mode_names[] = {"sync", "async", NULL};
const char *const precision_names[] = {"fp32", "bf16", NULL};

static const char *const transport_names[] = {"auto", "tcp", NULL};
static const char *const parameter_device_names[] = {"cpu", "gpu", NULL};
static const char *const decay_names[] = {"all", "weights", NULL};

static const char summary[] =
    "Trains or evaluates an image classifier, alone or through psd shards. With no flags it\n"
    "benchmarks resnet50 on synthetic data. Defaults that are not named follow the model, the\n"
    "data and the job's length, and the header of the output shows them.";

static const char examples[] =
    "worker --model resnet20 --batch-size 128\n"
    "worker --data /usr/share/datasets/fashion-mnist --save cnn.safetensors\n"
    "worker --ps host0:50000,host1:50000 --gpus 4 --data /data/imagenet\n"
    "worker --eval --init-from cnn.safetensors --data /usr/share/datasets/fashion-mnist\n"
    "worker --model resnet18 --data flowers --init-from resnet18.safetensors --init-exclude fc";

/* The table is long because the list of flags is. It holds no logic. */
static void read_flags(struct options *o, const char **gpu_ids, struct command *command, int argc,
                       char **argv)
{
    const struct flag flags[] = {
        {.heading = "The job"},
        {"ps", "LIST", "the shards, as host:port in any order (default: embed one)",
         .string = &o->servers},
        {"job", "NAME", "which of the shards' jobs to start or join (default 'default')",
         .string = &o->job},
        {"mode", NULL,
         "one update a step by the mean gradient, or one for each gradient (default sync)",
         .choice = &o->mode, .choices = mode_names},
        {"workers", "N", "hold the first step until N have joined (default: start at once)",
         .integer = &o->workers, .min = 1, .max = MAX_WORKERS},
        {"aggregate", "N", "sync: close a step on N gradients, so that the rest are backups",
         .integer = &o->aggregate, .min = 1, .max = MAX_WORKERS},
        {"max-staleness", "N", "async: hold a worker that is N steps ahead of the slowest",
         .integer = &o->max_staleness, .min = 1, .max = 1e9},
        {"steps", "N", "the length of the whole job, untimed steps included", .integer = &o->steps,
         .min = 1, .max = 1e12, .rivals = {"epochs"}},
        {"epochs", "N", "the same in passes over the data", .real = &o->epochs, .min = 1e-6,
         .max = 1e6, .rivals = {"steps"}},
        {"untimed-steps", "N",
         "the job's first N steps stay out of the figures (default 0; a synthetic run with no "
         "length has 10, and then 100 timed)",
         .integer = &o->untimed_steps, .max = 1e12},
        {"wire", NULL, "what crosses the network (default fp32)", .choice = &o->wire,
         .choices = precision_names},
        {"transport", NULL, "auto shares memory with a shard on this host (default auto)",
         .choice = &o->transport, .choices = transport_names},
        {"restart", NULL, "discard the unfinished job that the shards hold", .boolean = &o->restart,
         .variable = FLAGS_NO_VARIABLE},
        {"secret-file", "FILE", "the file that psd was given, if any, or 'none'",
         .string = &o->secret_file},

        {.heading = "Devices"},
        {"gpus", "N", "use the first N GPUs (default: all, or one CPU replica if there is none)",
         .integer = &o->gpus, .min = 1, .max = UPDATE_MAX_DEVICES, .rivals = {"gpu-ids", "cpus"}},
        {"gpu-ids", "LIST", "use these GPUs, such as 0,2; one may be named twice",
         .string = gpu_ids, .rivals = {"gpus", "cpus"}},
        {"cpus", "N", "use N replicas on the CPU", .integer = &o->cpus, .min = 1,
         .max = UPDATE_MAX_DEVICES, .rivals = {"gpus", "gpu-ids"}},
        {"threads", "N", "compute threads, shared among the CPU replicas (default: all cores)",
         .integer = &o->threads, .min = 1, .max = 1024, .variable = "PSD_WORKER_THREADS"},
        {"precision", NULL, "of the arithmetic (default: bf16 where it is faster)",
         .choice = &o->precision, .choices = precision_names},
        {"variable-update", NULL, "how devices share gradients (default: the fastest that fits)",
         .choice = &o->update, .choices = update_names},
        {"local-parameter-device", NULL,
         "parameter_server: where gradients are summed and, without --ps, values live",
         .choice = &o->parameter_device, .choices = parameter_device_names},

        {.heading = "Model and data"},
        {"model", "NAME", "default: one that suits the data", .string = &o->model},
        {"list-models", NULL, "list the models and their sizes", .boolean = &o->list_models,
         .variable = FLAGS_NO_VARIABLE},
        {"data", "PATH", "a folder or file of any known format (default: synthetic)",
         .string = &o->data},
        {"batch-size", "N", "for each device", .integer = &o->batch_size, .min = 1, .max = 65536},
        {"image-size", "N", "resize to N x N (default: the data's size, else the model's)",
         .integer = &o->image_size, .min = 1, .max = 4096},
        {"augment", NULL, "how training images are varied", .choice = &o->augment,
         .choices = augment_names},
        {"seed", "N", "of initial values, data order and dropout (default 0)", .integer = &o->seed},
        {"deterministic", NULL, "the same bits from run to run", .boolean = &o->deterministic},

        {.heading = "Recipe"},
        {"optimizer", NULL, "PyTorch's; the first three are SGD", .choice = &o->optimizer,
         .choices = optimizer_names},
        {"lr", "RATE", "the peak learning rate (default: scaled to the global batch)",
         .real = &o->learning_rate},
        {"momentum", "M", "of SGD or RMSProp", .real = &o->momentum, .max = 1},
        {"weight-decay", "RATE", "as in PyTorch", .real = &o->weight_decay},
        {"weight-decay-on", NULL, "weights spares biases and norms (default all)",
         .choice = &o->decay_weights_only, .choices = decay_names},
        {"lr-schedule", "NAME",
         "constant, cosine, linear, step[:EPOCH,...[:FACTOR]] or exponential[:FACTOR[:EPOCHS]]",
         .string = &o->schedule},
        {"lr-warmup-epochs", "N", "raise the rate from zero over N epochs",
         .real = &o->warmup_epochs},
        {"label-smoothing", "S", "as in PyTorch (default 0)", .real = &o->label_smoothing,
         .max = 1},

        {.heading = "Weights and evaluation"},
        {"init-from", "FILE", "start from a safetensors file", .string = &o->init_from},
        {"init-exclude", "PATTERNS", "leave these variables of it out, such as fc,layer4.*.bn2",
         .string = &o->init_exclude},
        {"train-only", "PATTERNS", "train these variables and freeze the others",
         .string = &o->train_only},
        {"save", "FILE", "write the final values as safetensors", .string = &o->save},
        {"save-every", "EPOCHS", "also write them at this interval", .real = &o->save_every_epochs},
        {"eval", NULL, "only evaluate: --init-from, or the job that runs on --ps",
         .boolean = &o->evaluate_only, .variable = FLAGS_NO_VARIABLE},
        {"eval-every", "EPOCHS", "evaluate during training (default 1; 0: only at the end)",
         .real = &o->eval_every_epochs},

        {.heading = "Output"},
        {"json", "FILE", "write the run's settings and results", .string = &o->json},
        {"trace", "FILE", "write a timeline for Perfetto; the workers of a job may share one FILE",
         .string = &o->trace},
        {"logdir", "DIR", "write TensorBoard events", .string = &o->logdir},
        {0},
    };
    command->flags = flags;
    flags_parse_or_exit(command, argc, argv);
    command->flags = NULL;
}

static void read_gpu_ids(struct options *options, const char *text, const struct command *command)
{
    int64_t count = 0;
    for (const char *at = text;; at++) {
        char *end;
        long id = strtol(at, &end, 10);
        if (end == at || id < 0 || id > MAX_GPU_ID || count == UPDATE_MAX_DEVICES ||
            (*end && *end != ','))
            flags_fail(command, "--gpu-ids takes up to %d numbers, such as 0,2, not '%s'",
                       UPDATE_MAX_DEVICES, text);
        options->gpu_ids[count++] = (int)id;
        at = end;
        if (!*at)
            break;
    }
    if (options->gpus && options->gpus != count)
        flags_fail(command, "--gpus and --gpu-ids disagree on how many GPUs; give one of them");
    options->gpus = count;
}

/* libworker knows what a name may be. It would object only once the data has been read. */
static void check_job(const char *name, const struct command *command)
{
    static const char field[] = "options.job: ";
    lw_options job = LW_OPTIONS_INIT;
    job.job = name;
    lw_worker *worker = lw_create(&job);
    struct error error = {""};
    if (worker && lw_set_trace(worker, NULL) < 0)
        error_format(&error, "%s", lw_error(worker));
    lw_destroy(worker);
    if (strncmp(error.text, field, strlen(field)) == 0)
        flags_fail(command, "--job: %s", error.text + strlen(field));
}

static void check_names(const struct options *options, const struct command *command)
{
    struct error error;
    const char *names[MAX_MODELS + 1] = {0};
    for (size_t i = 0; i < MAX_MODELS && models[i].name; i++)
        names[i] = models[i].name;
    if (options->model && flags_choose("model", options->model, names, &error) < 0)
        flags_fail(command, "%s", error.text);
    if (options->job)
        check_job(options->job, command);
    struct schedule schedule = {0};
    if (options->schedule && schedule_parse(&schedule, options->schedule, &error) < 0)
        flags_fail(command, "--lr-schedule: %s", error.text);
}

static void check_clashes(const struct options *o, const struct command *command)
{
    bool async = o->mode == LW_ASYNC;
    bool all_reduces = o->update == UPDATE_DISTRIBUTED_ALL_REDUCE;
    bool lacks_momentum = o->optimizer == CHOICE_ADAM || o->optimizer == CHOICE_ADAMW ||
                          o->optimizer == CHOICE_ADAGRAD;
    const struct {
        bool wrong;
        const char *text;
    } clashes[] = {
        {o->gpus && o->cpus, "a worker uses GPUs or CPU replicas; drop --cpus or the GPU flags"},
        {o->steps && o->epochs > 0, "--steps and --epochs both set the job's length; give one"},
        {o->steps && o->untimed_steps >= o->steps,
         "--steps counts the untimed steps too, so it must be greater than --untimed-steps"},
        {o->workers > 1 && !o->servers, "--workers needs --ps: others can only join on shards"},
        {o->aggregate && async, "--aggregate is for sync mode; async has --max-staleness"},
        {o->max_staleness && !async, "--max-staleness needs --mode async"},
        {o->deterministic && async, "--deterministic needs --mode sync: async depends on timing"},
        {o->update == UPDATE_REPLICATED && o->servers,
         "--variable-update replicated uses no shards; with --ps, use distributed_replicated"},
        {o->update == UPDATE_REPLICATED && async,
         "--variable-update replicated is always sync; for async, use parameter_server"},
        {all_reduces && async, "--variable-update distributed_all_reduce is always sync; for "
                               "async, use parameter_server"},
        {all_reduces && o->aggregate, "--variable-update distributed_all_reduce has no backup "
                                      "workers; drop --aggregate, or use parameter_server"},
        {all_reduces && o->evaluate_only && o->servers,
         "--eval cannot follow a job whose workers hold the values (distributed_all_reduce); get "
         "them with psctl export FILE, and run --eval --init-from FILE"},
        {o->parameter_device == PARAMETERS_ON_GPU && o->cpus,
         "--local-parameter-device gpu needs GPUs, not --cpus"},
        {o->optimizer == CHOICE_NESTEROV && o->momentum == 0,
         "--optimizer nesterov needs a --momentum above 0"},
        {lacks_momentum && o->momentum != UNSET,
         "--momentum is for SGD and RMSProp; Adam and Adagrad have none"},
        {o->init_exclude && !o->init_from, "--init-exclude needs --init-from"},
        {o->save_every_epochs > 0 && !o->save, "--save-every needs --save"},
        {o->evaluate_only && !o->data, "--eval needs --data"},
        {o->evaluate_only && !o->init_from == !o->servers,
         "--eval needs either --init-from, for a saved model, or --ps, for a running job"},
        {o->evaluate_only && o->restart, "--eval only watches a job; drop --restart"},
    };
    for (size_t i = 0; i < COUNT_OF(clashes); i++) {
        if (clashes[i].wrong)
            flags_fail(command, "%s", clashes[i].text);
    }
}

/* Variables that describe a cluster do not get in the way of a run that needs none. */
static void settle_environment(struct options *options, const struct command *command)
{
    if (options->evaluate_only && options->init_from && flags_inherited(command, "ps"))
        options->servers = NULL;
    if (!options->servers && flags_inherited(command, "workers"))
        options->workers = 0;
    /* libworker would read these again, wherever we embed a shard. */
    if (!options->servers) {
        unsetenv("PSD_PS");
        unsetenv("PSD_WORKERS");
    }
}

/* psrun gives all workers the same flags, so all but the first put their number into the names of
 * their own results. Every worker's --save has the same contents, and is replaced in one piece. */
static void separate_outputs(struct options *options)
{
    static char json[PATH_MAX + 32], logdir[PATH_MAX + 32];
    const char *text = getenv("PSD_RANK");
    long rank = text ? strtol(text, NULL, 10) : 0;
    if (rank > 0 && options->logdir) {
        snprintf(logdir, sizeof logdir, "%s/rank-%ld", options->logdir, rank);
        options->logdir = logdir;
    }
    if (rank > 0 && options->json && strncmp(options->json, "/dev/std", 8) != 0 &&
        strcmp(options->json, "/dev/null") != 0) {
        const char *dot = strrchr(options->json, '.');
        if (!dot || strchr(dot, '/'))
            dot = strchr(options->json, '\0');
        snprintf(json, sizeof json, "%.*s.%ld%s", (int)(dot - options->json), options->json, rank,
                 dot);
        options->json = json;
    }
}

void options_parse(struct options *options, int argc, char **argv)
{
    *options = (struct options){
        .precision = UNSET,
        .update = UNSET,
        .parameter_device = UNSET,
        .augment = UNSET,
        .untimed_steps = UNSET,
        .optimizer = UNSET,
        .learning_rate = UNSET,
        .momentum = UNSET,
        .weight_decay = UNSET,
        .warmup_epochs = UNSET,
        .eval_every_epochs = 1,
    };
    for (int i = 0; i < UPDATE_MAX_DEVICES; i++)
        options->gpu_ids[i] = i;
    struct command command = {
        .name = "worker",
        .usage = "[FLAGS]",
        .summary = summary,
        .examples = examples,
        .environment = true,
    };
    const char *gpu_ids = NULL;
    read_flags(options, &gpu_ids, &command, argc, argv);
    options->log_level = command.log_level;
    settle_environment(options, &command);
    separate_outputs(options);
    if (gpu_ids)
        read_gpu_ids(options, gpu_ids, &command);
    check_names(options, &command);
    check_clashes(options, &command);
}

struct shell_word options_job_flag(const struct options *options)
{
    struct shell_word flag = {""};
    if (options->job && strcmp(options->job, "default") != 0)
        snprintf(flag.text, sizeof flag.text, " --job=%.400s", shell_word(options->job).text);
    return flag;
}

#include "trainer/command/line.h"

#include "trainer/command/checks.h"
#include "trainer/command/dialect.h"
#include "trainer/data/dataset.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MAX_GPU_ID 1023
#define MAX_WORKERS 65536

extern const struct dialect benchmarks_dialect, slim_dialect;

static const char *const transport_names[] = {"auto", "tcp", "rdma", NULL};
static const char *const parameter_device_names[] = {"cpu", "gpu", NULL};

static const char summary[] =
    "Trains or evaluates an image classifier, alone or through psd shards. With no flags it\n"
    "benchmarks resnet50 on synthetic data. Defaults that are not named follow the model, the\n"
    "data and the job's length, and the header of the output shows them.\n\n"
    "It also takes the command lines of tf_cnn_benchmarks, and of Slim's train_image_classifier\n"
    "and eval_image_classifier, with their defaults. The flags below may be added to those.";

static const char examples[] =
    "worker --model resnet20 --batch-size 128\n"
    "worker --data /usr/share/datasets/fashion-mnist --save cnn.safetensors\n"
    "worker --ps host0:50000,host1:50000 --gpus 4 --data /data/imagenet\n"
    "worker --eval --init-from cnn.safetensors --data /usr/share/datasets/fashion-mnist\n"
    "worker --model resnet18 --data flowers --init-from resnet18.safetensors --init-exclude fc\n"
    "worker --model=resnet50 --num_gpus=4 --batch_size=64 --variable_update=replicated";

/* What the table reads into, and the words that need a second look. */
static struct options parsed;
static struct {
    const char *gpu_ids, *save_every, *eval_every;
} words;

static const struct flag flags[] = {
    {.heading = "The job"},
    {"ps", "LIST", "the shards, as host:port in any order (default: embed one)",
     .string = &parsed.servers},
    {"job", "NAME", "which of the shards' jobs to start or join (default 'default')",
     .string = &parsed.job},
    {"mode", NULL,
     "one update a step by the mean gradient, or one for each gradient (default sync)",
     .choice = &parsed.mode, .choices = mode_names},
    {"workers", "N", "hold the first step until N have joined (default: start at once)",
     .integer = &parsed.workers, .min = 1, .max = MAX_WORKERS},
    {"aggregate", "N", "sync: close a step on N gradients, so that the rest are backups",
     .integer = &parsed.aggregate, .min = 1, .max = MAX_WORKERS},
    {"max-staleness", "N", "async: hold a worker that is N steps ahead of the slowest",
     .integer = &parsed.max_staleness, .min = 1, .max = 1e9},
    {"steps", "N", "the length of the whole job, untimed steps included", .integer = &parsed.steps,
     .min = 1, .max = 1e12, .rivals = {"epochs"}},
    {"epochs", "N", "the same in passes over the data", .real = &parsed.epochs, .min = 1e-6,
     .max = 1e6, .rivals = {"steps"}},
    {"untimed-steps", "N",
     "the job's first N steps stay out of the figures (default 0; a synthetic run with no "
     "length has 10, and then 100 timed)",
     .integer = &parsed.untimed_steps, .max = 1e12},
    {"wire", NULL, "what crosses the network (default fp32)", .choice = &parsed.wire,
     .choices = wire_names},
    {"transport", NULL,
     "auto shares memory with a shard on this host; so does rdma, which reaches the others by "
     "InfiniBand or RoCE, unencrypted (default auto)",
     .choice = &parsed.transport, .choices = transport_names},
    {"restart", NULL, "discard the unfinished job that the shards hold", .boolean = &parsed.restart,
     .variable = FLAGS_NO_VARIABLE},
    {"secret-file", "FILE", "the file that psd was given, if any, or 'none'",
     .string = &parsed.secret_file},

    {.heading = "Devices"},
    {"gpus", "N", "use the first N GPUs (default: all, or one CPU replica if there is none)",
     .integer = &parsed.gpus, .min = 1, .max = UPDATE_MAX_DEVICES, .rivals = {"gpu-ids", "cpus"}},
    {"gpu-ids", "LIST", "use these GPUs, such as 0,2; one may be named twice",
     .string = &words.gpu_ids, .rivals = {"gpus", "cpus"}},
    {"cpus", "N", "use N replicas on the CPU", .integer = &parsed.cpus, .min = 1,
     .max = UPDATE_MAX_DEVICES, .rivals = {"gpus", "gpu-ids"}},
    {"threads", "N", "compute threads, shared among the CPU replicas (default: all cores)",
     .integer = &parsed.threads, .min = 1, .max = 1024, .variable = "PSD_WORKER_THREADS"},
    {"precision", NULL, "of the arithmetic (default: bf16 where it is faster)",
     .choice = &parsed.precision, .choices = precision_names},
    {"variable-update", NULL, "how devices share gradients (default: the fastest that fits)",
     .choice = &parsed.update, .choices = update_names},
    {"local-parameter-device", NULL,
     "parameter_server: where gradients are summed and, without --ps, values live",
     .choice = &parsed.parameter_device, .choices = parameter_device_names},

    {.heading = "Model and data"},
    {"model", "NAME", "default: one that suits the data", .string = &parsed.model},
    {"list-models", NULL, "list the models and their sizes", .boolean = &parsed.list_models,
     .variable = FLAGS_NO_VARIABLE},
    {"data", "PATH", "a folder or file of any known format (default: synthetic)",
     .string = &parsed.data},
    {"batch-size", "N", "for each device", .integer = &parsed.batch_size, .min = 1, .max = 65536},
    {"image-size", "N", "resize to N x N (default: the data's size, else the model's)",
     .integer = &parsed.image_size, .min = 1, .max = 4096},
    {"augment", NULL, "how training images are varied", .choice = &parsed.augment,
     .choices = augment_names},
    {"distort-colour", NULL, "also vary their brightness, saturation, hue and contrast",
     .boolean = &parsed.distort_colour},
    {"hold-out", "SHARE", "make a test set of this share of each class, for data that has none",
     .real = &parsed.hold_out, .max = 1},
    {"seed", "N", "of initial values, data order and dropout (default 0)", .integer = &parsed.seed},
    {"deterministic", NULL, "the same bits from run to run", .boolean = &parsed.deterministic},

    {.heading = "Recipe"},
    {"optimizer", NULL, "PyTorch's; the first three are SGD", .choice = &parsed.optimizer,
     .choices = optimizer_names},
    {"lr", "RATE", "the peak learning rate (default: scaled to the global batch)",
     .real = &parsed.learning_rate},
    {"momentum", "M", "of SGD or RMSProp", .real = &parsed.momentum, .max = 1},
    {"alpha", "A", "RMSProp's decay (default 0.99)", .real = &parsed.alpha, .max = 1},
    {"beta1", "B", "of Adam (default 0.9)", .real = &parsed.beta1, .max = MAX_BETA},
    {"beta2", "B", "of Adam (default 0.999)", .real = &parsed.beta2, .max = MAX_BETA},
    {"epsilon", "E", "of all but SGD (default 1e-8, and 1e-10 for Adagrad)",
     .real = &parsed.epsilon},
    {"clip-value", "C", "limit each element of the mean gradient, weight decay included, to C",
     .real = &parsed.clip_value},
    {"weight-decay", "RATE", "as in PyTorch", .real = &parsed.weight_decay},
    {"weight-decay-on", NULL, "weights spares biases too (default all)", .choice = &parsed.decay_on,
     .choices = decay_names},
    {"lr-schedule", "NAME",
     "constant, cosine, linear[:EPOCHS], step[:EPOCH,...[:FACTOR,...]] or "
     "exponential[:FACTOR[:EPOCHS]]",
     .string = &parsed.schedule},
    {"lr-min", "RATE", "the schedule ends at this rate, or stops there (default 0)",
     .real = &parsed.min_rate},
    {"lr-warmup-epochs", "N", "raise the rate from zero over N epochs",
     .real = &parsed.warmup_epochs},
    {"label-smoothing", "S", "as in PyTorch (default 0)", .real = &parsed.label_smoothing,
     .max = 1},

    {.heading = "Weights and evaluation"},
    {"init-from", "FILE", "start from a safetensors file, or a folder's " MODEL_FILE_NAME,
     .string = &parsed.init_from},
    {"init-exclude", "PATTERNS", "leave these variables of it out, such as fc,layer4.*.bn2",
     .string = &parsed.init_exclude},
    {"train-only", "PATTERNS", "train these variables and freeze the others",
     .string = &parsed.train_only},
    {"save", "FILE", "write the final values as safetensors", .string = &parsed.save},
    {"save-every", "EPOCHS", "also write them at this interval, which may be like 500steps or 60s",
     .string = &words.save_every},
    {"eval", NULL, "only evaluate: --init-from, or the job that runs on --ps",
     .boolean = &parsed.evaluate_only, .variable = FLAGS_NO_VARIABLE},
    {"eval-every", "EPOCHS",
     "evaluate during training, at such an interval (default 1; 0: only at the end)",
     .string = &words.eval_every},
    {"eval-batches", "N", "evaluate only the first N batches of each device",
     .integer = &parsed.eval_batches, .min = 1, .max = 1e9},
    {"stop-at-top1", "SHARE", "end the job at the first evaluation that reaches this, such as 0.75",
     .real = &parsed.stop_at_top1, .max = 1},
    {"forward-only", NULL, "benchmark inference: no gradients, and no update",
     .boolean = &parsed.forward_only, .variable = FLAGS_NO_VARIABLE},

    {.heading = "Output"},
    {"display-every", "N", "steps from one line to the next (default 10)",
     .integer = &parsed.display_every, .min = 1},
    {"training-accuracy", NULL, "add the step's top-1 and top-5 to its line",
     .boolean = &parsed.training_accuracy},
    {"json", "FILE", "write the run's settings and results", .string = &parsed.json},
    {"trace", "FILE", "write a timeline for Perfetto; the workers of a job may share one FILE",
     .string = &parsed.trace},
    {"logdir", "DIR", "write TensorBoard events", .string = &parsed.logdir},
    {0},
};

static void read_gpu_ids(struct options *options, const char *text, struct command *command)
{
    int64_t count = 0;
    for (const char *at = text;; at++) {
        char *end;
        long id = strtol(at, &end, 10);
        if (end == at || id < 0 || id > MAX_GPU_ID || count == UPDATE_MAX_DEVICES ||
            (*end && *end != ',')) {
            flags_complain(command, "--gpu-ids takes up to %d numbers, such as 0,2, not '%s'",
                           UPDATE_MAX_DEVICES, text);
            return;
        }
        options->gpu_ids[count++] = (int)id;
        at = end;
        if (!*at)
            break;
    }
    if (options->gpus && options->gpus != count)
        flags_complain(command, "--gpus and --gpu-ids disagree on how many GPUs; give one of them");
    options->gpus = count;
}

/* "2", "500steps" or "60s". */
static void read_interval(struct interval *interval, const char *flag, const char *text,
                          struct command *command)
{
    static const char *const units[] = {
        [UNIT_EPOCHS] = "", [UNIT_STEPS] = "steps", [UNIT_SECONDS] = "s"};
    char *end;
    double length = strtod(text, &end);
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        if (end != text && isfinite(length) && length >= 0 && strcmp(end, units[i]) == 0) {
            *interval = (struct interval){length, i};
            return;
        }
    }
    flags_complain(command, "%s takes epochs, or an interval such as 500steps or 60s, not '%.100s'",
                   flag, text);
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

/* Our own flags on another tool's line are read twice: for the dialect to see, and to overrule it.
 */
static void read_line(struct command *command, int argc, char **argv)
{
    static const struct dialect *const dialects[] = {&benchmarks_dialect, &slim_dialect, NULL};
    const struct dialect *dialect = dialect_of(dialects, flags, argc, argv);
    if (dialect)
        argc = dialect_read(dialect, &parsed, command, argc, argv);
    flags_read(command, argc, argv);
    if (dialect) {
        dialect->apply(&parsed, command);
        flags_parse(&(struct command){.flags = flags}, argc, argv);
    }
}

void options_parse(struct options *options, int argc, char **argv)
{
    memset(&words, 0, sizeof words);
    parsed = (struct options){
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
        .alpha = UNSET,
        .beta1 = UNSET,
        .beta2 = UNSET,
        .epsilon = UNSET,
        .eval_every = {1, UNIT_EPOCHS},
        .display_every = 10,
        .cpu_flag = "--cpus 1",
    };
    for (int i = 0; i < UPDATE_MAX_DEVICES; i++)
        parsed.gpu_ids[i] = i;
    struct command command = {
        .name = "worker",
        .usage = "[FLAGS]",
        .summary = summary,
        .examples = examples,
        .flags = flags,
        .environment = true,
    };
    read_line(&command, argc, argv);
    *options = parsed;
    options->log_level = command.log_level;
    settle_environment(options, &command);
    separate_outputs(options);
    if (words.gpu_ids)
        read_gpu_ids(options, words.gpu_ids, &command);
    if (words.save_every)
        read_interval(&options->save_every, "--save-every", words.save_every, &command);
    if (words.eval_every)
        read_interval(&options->eval_every, "--eval-every", words.eval_every, &command);
    options_check(options, &command);
    flags_settle(&command);
}

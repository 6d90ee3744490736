/* The worker of the benchmarks: the exchange workload on libworker's own buffers.
 *
 * Each line of its model is a name and a shape, and may add the nanoseconds that forward and
 * backward spend on that variable. It sleeps through those: emulated compute. It checks the final
 * values, and prints one JSON object. */
#include <errno.h>
#include <inttypes.h>
#include <libworker.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "proto/base/flags.h"
#include "proto/bounds.h"
#include "tests/bench/workload.h"

struct variable {
    size_t count;
    uint64_t forward_ns, backward_ns;
};

struct run {
    lw_worker *worker;
    struct variable *variables;
    int variable_count;
    bool computes;

    /* When the emulated device finishes what it was given. Only work and waits move this on, so a
     * sleep that overshoots delays its own push, and no later layer. */
    uint64_t device_ns;
};

static int checked(const struct run *run, int result)
{
    if (result < 0)
        die("%s", lw_error(run->worker));
    return result;
}

static void declare_line(struct run *run, char *line)
{
    const char *name = strsep(&line, " ");
    if (!line || run->variable_count == MAX_VARIABLES)
        die("the model's line '%s' has no shape, or is one too many", name);
    int64_t shape[MAX_RANK];
    int rank = 0;
    struct variable variable = {.count = 1};
    do {
        shape[rank] = strtoll(rank ? line + 1 : line, &line, 10);
        variable.count *= (size_t)shape[rank++];
    } while (*line == 'x' && rank < MAX_RANK);
    variable.forward_ns = strtoull(line, &line, 10);
    variable.backward_ns = strtoull(line, &line, 10);
    run->computes |= variable.forward_ns + variable.backward_ns > 0;
    checked(run, lw_declare(run->worker, name, LW_TRAINED, rank, shape, NULL));
    run->variables[run->variable_count++] = variable;
}

static void declare_model(struct run *run, const char *path)
{
    FILE *file = fopen(path, "r");
    if (!file)
        die("cannot read %s: %s", path, strerror(errno));
    run->variables = allocate(MAX_VARIABLES, sizeof *run->variables);
    for (char line[512]; fgets(line, sizeof line, file);)
        declare_line(run, line);
    fclose(file);
}

static void compute(struct run *run, uint64_t duration_ns)
{
    if (duration_ns == 0)
        return;
    run->device_ns += duration_ns;
    struct timespec until = {(time_t)(run->device_ns / 1000000000),
                             (long)(run->device_ns % 1000000000)};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) {
    }
}

static void forward(struct run *run)
{
    for (int i = 0; i < run->variable_count; i++) {
        bool stalls = run->computes && !checked(run, lw_ready(run->worker, i));
        checked(run, lw_pull(run->worker, i, NULL));
        if (stalls)
            run->device_ns = monotonic_ns();
        compute(run, run->variables[i].forward_ns);
    }
}

static void backward(struct run *run)
{
    for (int i = run->variable_count - 1; i >= 0; i--) {
        compute(run, run->variables[i].backward_ns);
        checked(run, lw_push(run->worker, i, lw_gradient(run->worker, i)));
    }
}

/* Notes when each of at most `steps` forward passes ended, and returns how many there were. */
static size_t train(struct run *run, uint64_t *ends_ns, size_t steps, const struct log *log)
{
    size_t step = 0;
    run->device_ns = monotonic_ns();
    for (lw_token token = LW_TOKEN_INIT;; step++) {
        uint64_t asked_ns = monotonic_ns();
        if (checked(run, lw_next_step(run->worker, &token)) == LW_DONE || step == steps)
            break;
        run->device_ns += monotonic_ns() - asked_ns;
        forward(run);
        ends_ns[step] = monotonic_ns();
        if (step == 2)
            log_info(log, "under way");
        backward(run);
    }
    for (int i = 0; i < run->variable_count; i++)
        checked(run, lw_pull(run->worker, i, NULL));
    return step;
}

/* Where workers race, the result is not known. Each value must still be whole steps from zero. */
static void check_loosely(const float *value, size_t count, size_t variable)
{
    for (size_t i = 0; i < count; i++) {
        float steps = -value[i] / WORKLOAD_RATE / (float)(1 + (variable + i) % WORKLOAD_PERIOD);
        if (steps < 1 || steps != floorf(steps))
            die("element %zu of variable %zu is %.9g: no sum of gradients", i, variable, value[i]);
    }
}

static uint64_t process_cpu_ns(void)
{
    struct timespec used = {0};
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (uint64_t)used.tv_sec * 1000000000 + (uint64_t)used.tv_nsec;
}

static void measure(struct run *run, const lw_options *options, int64_t rank, size_t steps,
                    const struct log *log)
{
    uint64_t start_ns = monotonic_ns(), start_cpu_ns = process_cpu_ns();
    checked(run, lw_join(run->worker));
    uint64_t join_ns = monotonic_ns() - start_ns;
    uint64_t cpu_ns = process_cpu_ns() - start_cpu_ns; /* of joining and stepping alone */

    /* With backup workers any of them may count, so all push what a lone worker would. */
    bool alike = options->aggregate > 0;
    for (int i = 0; i < run->variable_count; i++)
        workload_fill(lw_gradient(run->worker, i), run->variables[i].count, (size_t)i,
                      alike ? 0 : rank);
    uint64_t *ends_ns = allocate(steps, sizeof *ends_ns);
    start_cpu_ns = process_cpu_ns();
    size_t done = train(run, ends_ns, steps, log);
    cpu_ns += process_cpu_ns() - start_cpu_ns;

    lw_stats stats = LW_STATS_INIT;
    checked(run, lw_get_stats(run->worker, &stats));
    checked(run, lw_finish(run->worker));
    float int8_unit = WORKLOAD_RATE * WORKLOAD_PERIOD * (float)options->workers / 127;
    for (int i = 0; i < run->variable_count; i++) {
        const float *value = lw_value(run->worker, i);
        if (options->mode == LW_ASYNC)
            check_loosely(value, run->variables[i].count, (size_t)i);
        else
            workload_check(value, run->variables[i].count, (size_t)i, alike ? 1 : options->workers,
                           (int64_t)steps, options->wire == LW_INT8 ? int8_unit : 0);
    }
    printf("{\"join_ns\": %" PRIu64 ", \"bytes\": %" PRId64 ", \"shared_shards\": %d, ", join_ns,
           stats.bytes_sent + stats.bytes_received, stats.shared_shards);
    printf("\"cpu_ns\": %" PRIu64 ", ", cpu_ns);
    workload_print_ends(ends_ns, done);
    printf("}\n");
    free(ends_ns);
}

int main(int argc, char **argv)
{
    lw_options options = LW_OPTIONS_INIT;
    const char *model = NULL;
    int64_t rank = 0, workers = 1, steps = 10, aggregate = 0;
    const struct flag flags[] = {
        {"model", "FILE", "the list of variables", .string = &model},
        {"ps", "LIST", "the shards (default: embed one)", .string = &options.servers},
        {"rank", "N", "picks this worker's gradients", .integer = &rank, .max = MAX_WORKERS},
        {"workers", "N", "in the job (default 1)", .integer = &workers, .min = 1,
         .max = MAX_WORKERS},
        {"steps", "N", "for each worker (default 10)", .integer = &steps, .min = 1},
        {"aggregate", "N", "close a step on this many", .integer = &aggregate, .max = MAX_WORKERS},
        {"mode", .choice = &options.mode, .choices = (const char *[]){"sync", "async", NULL}},
        {"wire", .choice = &options.wire,
         .choices = (const char *[]){"fp32", "bf16", "int8", NULL}},
        {"transport", .choice = &options.transport,
         .choices = (const char *[]){"auto", "tcp", "rdma", NULL}},
        {0},
    };
    struct command command = {
        .name = "bench_worker", .usage = "--model FILE [FLAGS]", .flags = flags};
    flags_parse_or_exit(&command, argc, argv);
    if (!model)
        flags_fail(&command, "--model is needed");

    struct log log = {log_to_stderr, "bench_worker", command.log_level};
    options.log = log.sink;
    options.log_context = log.context;
    options.log_level = (int)log.level;
    options.workers = (int)workers;
    options.aggregate = (int)aggregate;
    options.steps = options.mode == LW_SYNC ? steps : 0;
    options.optimizer.learning_rate = WORKLOAD_RATE;
    struct run run = {.worker = lw_create(&options)};
    if (!run.worker)
        die("out of memory");
    prctl(PR_SET_TIMERSLACK, 1);
    declare_model(&run, model);
    measure(&run, &options, rank, (size_t)steps, &log);
    lw_destroy(run.worker);
    free(run.variables);
    return 0;
}

/* Calls libworker from many threads at once, for ThreadSanitizer.
 *
 * Two workers share the process. Each has two threads that pull and push, while the main thread
 * reads its figures and sets its rate. All three make calls that fail, and read the error. Some
 * gradients are not finite. They go on until the job ends, or until lw_abort(). */
#include <libworker.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "proto/base/flags.h"
#include "tests/bench/workload.h"

#define WORKERS 2
#define VARIABLES 4
#define USUAL 40000
#define LARGEST 400000
#define PUSHES_PER_NAN 23
#define MAX_ABORT_DELAY_US 60000

static int64_t counts[VARIABLES] = {5, USUAL, USUAL / 2, 7};

struct half {
    lw_worker *worker;
    int first_variable;
    int result;
    unsigned pushes;
    float buffer[LARGEST];
};

struct trainer {
    lw_worker *worker;
    bool joined;
    pthread_t thread;
    struct half halves[2];
    int result;
    atomic_bool ended;
};

static void start_thread(pthread_t *thread, void *(*run)(void *), void *argument)
{
    if (pthread_create(thread, NULL, run, argument) != 0)
        die("cannot start a thread");
}

/* The text must stay whole while other threads fail too. */
static void provoke_error(lw_worker *worker, int excess)
{
    if (lw_ready(worker, VARIABLES + excess) >= 0)
        die("a variable that does not exist is ready");
    const char *text = lw_error(worker);
    size_t length = strlen(text);
    sched_yield();
    if (length == 0 || strlen(text) != length)
        die("an error changed under its reader: %s", text);
}

/* The first half copies, and the second works in the library's own buffers. */
static int exchange(struct half *half, int variable)
{
    bool copies = half->first_variable == 0;
    float *value = copies ? half->buffer : lw_value(half->worker, variable);
    float *gradient = copies ? half->buffer : lw_gradient(half->worker, variable);
    int result = value && gradient ? lw_pull(half->worker, variable, value) : LW_EORDER;
    provoke_error(half->worker, 100 * variable);
    if (result < 0)
        return result;
    for (int64_t i = 0; i < counts[variable]; i++)
        gradient[i] = value[i] / 2 + 1;
    if (++half->pushes % PUSHES_PER_NAN == 0)
        gradient[0] = NAN;
    return lw_push(half->worker, variable, gradient);
}

static void *run_half(void *argument)
{
    struct half *half = argument;
    half->result = LW_OK;
    for (int i = half->first_variable; i < VARIABLES && half->result == LW_OK; i += 2)
        half->result = exchange(half, i);
    return NULL;
}

static int take_step(struct trainer *trainer)
{
    pthread_t other;
    start_thread(&other, run_half, &trainer->halves[1]);
    run_half(&trainer->halves[0]);
    pthread_join(other, NULL);
    return trainer->halves[0].result < 0 ? trainer->halves[0].result : trainer->halves[1].result;
}

static void *train(void *argument)
{
    struct trainer *trainer = argument;
    int result = trainer->joined ? LW_OK : lw_join(trainer->worker);
    while (result == LW_OK && (result = lw_next_step(trainer->worker, NULL)) == LW_OK)
        result = take_step(trainer);
    trainer->result = result == LW_DONE ? lw_finish(trainer->worker) : result;
    trainer->ended = true;
    return NULL;
}

static void start(struct trainer *trainer, const lw_options *options)
{
    lw_worker *worker = lw_create(options);
    *trainer = (struct trainer){
        .worker = worker, .joined = !options->servers, .halves = {{worker, 0}, {worker, 1}}};
    for (int i = 0; i < VARIABLES; i++) {
        if (lw_declare(worker, (char[]){(char)('a' + i), 0}, LW_TRAINED, 1, &counts[i], NULL) < 0)
            die("%s", lw_error(worker));
    }
    /* The address of an embedded shard is known only after this. */
    if (trainer->joined && lw_join(worker) < 0)
        die("%s", lw_error(worker));
    start_thread(&trainer->thread, train, trainer);
}

/* Returns whether any trainer still runs. */
static bool meddle(struct trainer *trainers)
{
    bool running = false;
    for (struct trainer *trainer = trainers; trainer < trainers + WORKERS; trainer++) {
        lw_stats stats = LW_STATS_INIT;
        lw_get_stats(trainer->worker, &stats);
        lw_set_learning_rate(trainer->worker, 0, WORKLOAD_RATE);
        lw_ready(trainer->worker, 1);
        lw_stale(trainer->worker);
        provoke_error(trainer->worker, 10);
        running |= !trainer->ended;
    }
    usleep(2000);
    return running;
}

/* With `abort_ns` 0 it runs to the job's end. */
static void run_round(lw_options options, uint64_t abort_ns)
{
    static struct trainer trainers[WORKERS];
    for (int i = 0; i < WORKERS; i++) {
        start(&trainers[i], &options);
        if (!options.servers)
            options.servers = lw_embedded_address(trainers[i].worker);
    }
    uint64_t start_ns = monotonic_ns();
    while (meddle(trainers) && (!abort_ns || monotonic_ns() - start_ns < abort_ns)) {
    }
    for (struct trainer *trainer = trainers; trainer < trainers + WORKERS; trainer++) {
        lw_abort(trainer->worker);
        pthread_join(trainer->thread, NULL);
        if (trainer->result != (abort_ns ? LW_EORDER : LW_OK))
            die("a worker ended with %d: %s", trainer->result, lw_error(trainer->worker));
        lw_destroy(trainer->worker);
    }
}

/* ---- Collectives */

#define ROUNDS 12

/* One of a rank's two threads, each with a communicator of its own. */
struct caller {
    lw_worker *worker;
    int rank, comm;
    pthread_t thread;
    float sums[LARGEST], gathered[WORKERS];
};

static void *make_calls(void *argument)
{
    struct caller *caller = argument;
    lw_worker *worker = caller->worker;
    for (int round = 0; round < ROUNDS; round++) {
        float own = (float)(round + caller->rank);
        for (int i = 0; i < counts[1]; i++)
            caller->sums[i] = own + (float)i;
        int64_t sum = lw_all_reduce(worker, caller->comm, caller->sums, caller->sums, counts[1],
                                    LW_F32, LW_SUM);
        int64_t gather = lw_all_gather(worker, caller->comm, &own, caller->gathered, 1, LW_F32);
        if (lw_wait(worker, gather) < 0 || lw_test(worker, sum) < 0 || lw_wait(worker, sum) < 0)
            die("%s", lw_error(worker));
        for (int i = 0; i < counts[1]; i++) {
            if (caller->sums[i] != (float)(2 * (round + i) + 1) ||
                caller->gathered[i % WORKERS] != (float)(round + i % WORKERS))
                die("rank %d has a wrong result in round %d", caller->rank, round);
        }
    }
    return NULL;
}

static void run_ranks(const lw_options *options)
{
    static struct caller callers[2 * WORKERS];
    lw_worker *ranks[WORKERS];
    for (int i = 0; i < WORKERS; i++) {
        ranks[i] = lw_create(options);
        if (lw_set_rank(ranks[i], 1, i, WORKERS) < 0 || lw_join(ranks[i]) < 0)
            die("%s", lw_error(ranks[i]));
    }
    for (int i = 0; i < 2 * WORKERS; i++) {
        lw_worker *worker = ranks[i / 2];
        int comm = i % 2 ? lw_add_comm(worker, (int[]){0, 1}, WORKERS, 0) : LW_ALL;
        callers[i] = (struct caller){worker, i / 2, .comm = comm};
        start_thread(&callers[i].thread, make_calls, &callers[i]);
    }
    for (int i = 0; i < 2 * WORKERS; i++)
        pthread_join(callers[i].thread, NULL);
    for (int i = 0; i < WORKERS; i++) {
        if (lw_finish(ranks[i]) < 0)
            die("%s", lw_error(ranks[i]));
        lw_destroy(ranks[i]);
    }
}

int main(int argc, char **argv)
{
    lw_options options = LW_OPTIONS_INIT;
    int64_t aborts = 0;
    bool ranks = false;
    const struct flag flags[] = {
        {"ps", "LIST", "the shards (default: embed one)", .string = &options.servers},
        {"steps", "N", "of the job (default: until psctl stop)", .integer = &options.steps},
        {"aborts", "N", "instead join N times, and abort at a random moment", .integer = &aborts},
        {"ranks", NULL, "instead be two fixed ranks, each with two threads in collectives",
         .boolean = &ranks},
        {"elements", "N", "of the largest variable, or of a sum", .integer = &counts[1], .min = 1,
         .max = LARGEST},
        {"mode", .choice = &options.mode, .choices = (const char *[]){"sync", "async", NULL}},
        {"transport", .choice = &options.transport,
         .choices = (const char *[]){"auto", "tcp", "rdma", NULL}},
        {0},
    };
    struct command command = {.name = "threads", .usage = "[FLAGS]", .flags = flags};
    flags_parse_or_exit(&command, argc, argv);
    options.log = log_to_stderr;
    options.log_context = "threads";
    options.workers = WORKERS;
    options.optimizer.learning_rate = WORKLOAD_RATE;
    options.optimizer.momentum = 0.5;

    uint64_t dice = 1;
    for (int64_t i = 0; i < aborts; i++)
        run_round(options, 1 + 1000 * (random_next(&dice) % MAX_ABORT_DELAY_US));
    if (ranks)
        run_ranks(&options);
    else if (aborts == 0)
        run_round(options, 0);
    return 0;
}

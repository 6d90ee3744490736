/* The least that an exchange can cost: two workers and two shards that move the same bytes as psd
 * and do the fused update, with no protocol, no variables, no checks and no care for faults.
 *
 * Over TCP each is a process with blocking loopback sockets. Chunks alternate between the shards,
 * and each is answered as soon as both gradients are there. In shared memory, two threads read the
 * gradients and write the workers' values in place. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proto/base/flags.h"
#include "proto/bounds.h"
#include "proto/pages.h"
#include "psd/optimizer/optimizer.h"
#include "tests/bench/workload.h"

enum {
    WORKERS = 2,
    SHARDS = 2,
};

static struct {
    size_t elements, chunk_elements, chunk_count;
    int64_t steps;
    uint64_t buffer_bytes;
    float *gradients[WORKERS], *values[WORKERS];
    int worker_ends[WORKERS][SHARDS], shard_ends[SHARDS][WORKERS];
    pthread_barrier_t step_end; /* of the two threads of this process */
    uint64_t *ends_ns;
} run;

static float *new_floats(size_t count)
{
    float *floats = pages_alloc(count * sizeof *floats);
    if (!floats)
        die("out of memory");
    return floats;
}

static size_t chunk_length(size_t chunk)
{
    return min_u64(run.chunk_elements, run.elements - chunk * run.chunk_elements);
}

#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static void
update(float *restrict value, const float *restrict a, const float *restrict b, size_t count)
{
    for (size_t i = 0; i < count; i++)
        value[i] -= WORKLOAD_RATE / WORKERS * (a[i] + b[i]);
}

static void send_floats(int fd, const float *floats, size_t count)
{
    if (send(fd, floats, count * sizeof *floats, 0) != (ssize_t)(count * sizeof *floats))
        die("send: %s", strerror(errno));
}

static void receive_floats(int fd, float *floats, size_t count)
{
    if (recv(fd, floats, count * sizeof *floats, MSG_WAITALL) != (ssize_t)(count * sizeof *floats))
        die("recv: the connection ended");
}

static void prepare_worker(int worker)
{
    run.gradients[worker] = new_floats(run.elements);
    run.values[worker] = new_floats(run.elements);
    workload_fill(run.gradients[worker], run.elements, 0, worker);
}

static void report(void)
{
    printf("{");
    workload_print_ends(run.ends_ns, (size_t)run.steps);
    printf("}\n");
}

static pthread_t start_thread(void *(*body)(void *), int *number)
{
    pthread_t thread;
    if (pthread_barrier_init(&run.step_end, NULL, 2) || pthread_create(&thread, NULL, body, number))
        die("cannot start a thread");
    return thread;
}

static void tcp_shard(int shard)
{
    float *values = new_floats(divide_up(run.chunk_count, SHARDS) * run.chunk_elements);
    float *inbox[WORKERS] = {new_floats(run.chunk_elements), new_floats(run.chunk_elements)};
    for (int64_t step = 0; step < run.steps; step++) {
        for (size_t chunk = (size_t)shard; chunk < run.chunk_count; chunk += SHARDS) {
            float *value = values + chunk / SHARDS * run.chunk_elements;
            size_t count = chunk_length(chunk);
            for (int worker = 0; worker < WORKERS; worker++)
                receive_floats(run.shard_ends[shard][worker], inbox[worker], count);
            update(value, inbox[0], inbox[1], count);
            for (int worker = 0; worker < WORKERS; worker++)
                send_floats(run.shard_ends[shard][worker], value, count);
        }
    }
}

static void *tcp_sender(void *argument)
{
    int worker = *(int *)argument;
    for (int64_t step = 0; step < run.steps; step++) {
        for (size_t chunk = 0; chunk < run.chunk_count; chunk++)
            send_floats(run.worker_ends[worker][chunk % SHARDS],
                        run.gradients[worker] + chunk * run.chunk_elements, chunk_length(chunk));
        pthread_barrier_wait(&run.step_end);
    }
    return NULL;
}

static void tcp_worker(int worker)
{
    prepare_worker(worker);
    pthread_t sender = start_thread(tcp_sender, &worker);
    for (int64_t step = 0; step < run.steps; step++) {
        for (size_t chunk = 0; chunk < run.chunk_count; chunk++)
            receive_floats(run.worker_ends[worker][chunk % SHARDS],
                           run.values[worker] + chunk * run.chunk_elements, chunk_length(chunk));
        run.ends_ns[step] = monotonic_ns();
        pthread_barrier_wait(&run.step_end);
    }
    pthread_join(sender, NULL);
    workload_check(run.values[worker], run.elements, 0, WORKERS, run.steps, 0);
    if (worker == 0)
        report();
}

static void over_tcp(void)
{
    for (int worker = 0; worker < WORKERS; worker++) {
        for (int shard = 0; shard < SHARDS; shard++)
            workload_connect(&run.worker_ends[worker][shard], &run.shard_ends[shard][worker],
                             (int)run.buffer_bytes);
    }
    for (int role = 0; role < WORKERS + SHARDS; role++) {
        pid_t child = fork();
        if (child < 0)
            die("fork: %s", strerror(errno));
        if (child > 0)
            continue;
        if (role < WORKERS)
            tcp_worker(role);
        else
            tcp_shard(role - WORKERS);
        exit(EXIT_SUCCESS);
    }
    for (int status; wait(&status) > 0;) {
        if (status != 0)
            die("a process failed");
    }
}

static void *shared_shard(void *argument)
{
    int shard = *(int *)argument;
    float *values = new_floats(divide_up(run.chunk_count, SHARDS) * run.chunk_elements);
    const struct kernels *kernels = kernels_best();
    bool fits_cache = run.elements * sizeof(float) < 4 * MIB;
    for (int64_t step = 0; step < run.steps; step++) {
        for (size_t chunk = (size_t)shard; chunk < run.chunk_count; chunk += SHARDS) {
            float *value = values + chunk / SHARDS * run.chunk_elements;
            size_t first = chunk * run.chunk_elements, count = chunk_length(chunk);
            update(value, run.gradients[0] + first, run.gradients[1] + first, count);
            for (int worker = 0; worker < WORKERS; worker++) {
                if (fits_cache)
                    memcpy(run.values[worker] + first, value, count * sizeof *value);
                else
                    kernels->publish(run.values[worker] + first, value, count);
            }
        }
        pthread_barrier_wait(&run.step_end);
        if (shard == 0)
            run.ends_ns[step] = monotonic_ns();
    }
    return NULL;
}

static void in_shared_memory(void)
{
    int shards[SHARDS] = {0, 1};
    for (int worker = 0; worker < WORKERS; worker++)
        prepare_worker(worker);
    pthread_t other = start_thread(shared_shard, &shards[1]);
    shared_shard(&shards[0]);
    pthread_join(other, NULL);
    for (int worker = 0; worker < WORKERS; worker++)
        workload_check(run.values[worker], run.elements, 0, WORKERS, run.steps, 0);
    report();
}

int main(int argc, char **argv)
{
    int64_t elements = 1 << 20;
    uint64_t chunk_bytes = MIB;
    bool shared = false;
    run.steps = 10;
    const struct flag flags[] = {
        {"elements", "N", "floats in the model", .integer = &elements, .min = 1},
        {"steps", "N", "how many to run (default 10)", .integer = &run.steps, .min = 1},
        {"chunk", "SIZE", "the largest piece (default 1M)", .size = &chunk_bytes, .min = 64},
        {"buffer", "SIZE", "of each socket (default: the kernel chooses)",
         .size = &run.buffer_bytes, .max = GIB},
        {"shared", NULL, "use shared memory instead of TCP", .boolean = &shared},
        {0},
    };
    struct command command = {.name = "floor", .usage = "[FLAGS]", .flags = flags};
    flags_parse_or_exit(&command, argc, argv);

    /* Equal chunks, and as many for each shard. */
    run.elements = (size_t)elements;
    size_t chunks = round_up(divide_up(run.elements * sizeof(float), chunk_bytes), SHARDS);
    run.chunk_elements = round_up(divide_up(run.elements, chunks), 16);
    run.chunk_count = divide_up(run.elements, run.chunk_elements);
    run.ends_ns = allocate((size_t)run.steps, sizeof *run.ends_ns);
    if (shared)
        in_shared_memory();
    else
        over_tcp();
    return 0;
}

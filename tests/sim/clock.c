/* Timers, chance, logs and the memory of one seed. */
#include <stdarg.h>
#include <stdio.h>

#include "tests/sim/sim.h"

#define BLOCK_BYTES (64 * KIB)

struct world world;
struct sim_job *focus;
unsigned sim_verbosity;
uint64_t sim_cases[CASE_COUNT], sim_allocations;

/* An entry whose serial is no longer its timer's is void. */
static struct entry {
    uint64_t due_us, serial;
    struct timer *timer;
} * heap;
static size_t heap_count, heap_room;
static uint64_t serials;

static struct block {
    struct block *next;
    size_t used;
    _Alignas(16) char bytes[];
} * blocks;

void *sim_resize(void *old, size_t size)
{
    void *memory = realloc(old, size);
    if (!memory)
        sim_fail("out of memory");
    sim_allocations++;
    return memory;
}

void *sim_alloc(size_t size)
{
    size = round_up(size, 16);
    if (!blocks || blocks->used + size > BLOCK_BYTES) {
        struct block *block = sim_resize(NULL, sizeof *block + max_u64(size, BLOCK_BYTES));
        *block = (struct block){.next = blocks};
        blocks = block;
    }
    blocks->used += size;
    return memset(blocks->bytes + blocks->used - size, 0, size);
}

uint64_t below(uint64_t limit)
{
    return (uint64_t)((unsigned __int128)random_next(&world.random) * limit >> 64);
}

void clock_start(uint64_t seed)
{
    uint64_t mixer = seed;
    world = (struct world){.seed = seed, .now_us = 1000 * MS, .random = random_next(&mixer)};
    world.sets = seed >= SIM_SETS_SEED;
    world.tables = world.sets ? one_in(5) : seed >= SIM_TABLES_SEED;
    world.calls = !world.tables && (world.sets ? one_in(8) : seed >= SIM_CALLS_SEED);
    heap_count = serials = 0;
    focus = world.jobs;
}

void focus_on(const char *name)
{
    for (focus = world.jobs; strcmp(focus->name, name) != 0; focus++)
        continue;
}

void clock_stop(void)
{
    while (blocks) {
        struct block *block = blocks;
        blocks = block->next;
        free(block);
    }
}

/* ---- Timers */

static bool is_earlier(struct entry a, struct entry b)
{
    return a.due_us != b.due_us ? a.due_us < b.due_us : a.serial < b.serial;
}

void timer_arm(struct timer *timer, uint64_t delay_us)
{
    struct entry entry = {world.now_us + delay_us, ++serials, timer};
    if (timer->serial && timer->due_us <= entry.due_us)
        return;
    timer->due_us = entry.due_us;
    timer->serial = entry.serial;
    if (heap_count == heap_room) {
        heap_room = 2 * heap_room + 256;
        heap = sim_resize(heap, heap_room * sizeof entry);
    }
    size_t at = heap_count++;
    for (; at > 0 && is_earlier(entry, heap[(at - 1) / 2]); at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = entry;
}

static struct entry pop(void)
{
    struct entry first = heap[0], last = heap[--heap_count];
    size_t at = 0;
    for (size_t child = 1; child < heap_count; at = child, child = 2 * at + 1) {
        child += child + 1 < heap_count && is_earlier(heap[child + 1], heap[child]);
        if (!is_earlier(heap[child], last))
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return first;
}

void clock_advance(void)
{
    struct entry entry = pop();
    struct timer *timer = entry.timer;
    if (entry.serial != timer->serial || (timer->owner && timer->owner->dead))
        return;
    world.now_us = entry.due_us;
    timer->serial = 0;
    if (timer->owner && timer->owner->job)
        focus = timer->owner->job;
    if (timer->owner && timer->owner->thaw_us > world.now_us)
        timer_arm(timer, timer->owner->thaw_us - world.now_us + below(MS));
    else
        timer->fire(timer);
}

/* ---- Words */

static void say(const char *format, va_list arguments)
{
    fprintf(stderr, "%10.3f ms  ", (double)world.now_us / MS);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
}

void sim_trace(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
}

void sim_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    abort();
}

/* The one that a shard's line is about. NULL for a stranger's. */
static struct sim_job *job_in(const char *line)
{
    char name[MAX_JOB_NAME_BYTES + 1] = DEFAULT_JOB;
    sscanf(line, "[%80[^]]", name);
    for (struct sim_job *job = world.jobs; job < world.jobs + world.job_count; job++) {
        if (strcmp(job->name, name) == 0)
            return job;
    }
    return NULL;
}

static void hear_log(void *context, int level, const char *line)
{
    static const char *const phrases[] = {
#define X(name, text, phrase) phrase,
        EVERY_CASE_LIST(X)
#undef X
    };
    static const char *const accusations[] = {": it sent ",      ": it pushed ",
                                              ": it went back ", ": it told of ",
                                              ": it left at ",   ": it put ",
                                              ": it asked for ", ": it uploaded ",
                                              ": it is not on ", ": it gave the worker "};
    struct process *process = context;
    if (process->dead)
        return;
    trace("%s: %s", process->name, line);
    if (level <= LOG_INFO)
        process->logged_us = world.now_us;
    for (size_t i = 0; i < CASE_COUNT; i++)
        sim_cases[i] += phrases[i] && strstr(line, phrases[i]);
    if (strstr(line, "older ones stay")) {
        const struct sim_job *job = job_in(line);
        require(!job || job->harmed || job->taken_over ||
                    (strstr(line, "none has uploaded") && (job->left_early || job->asked_early)),
                "a checkpoint fails without a fault");
    }
    /* As if the shard had exited, which it would but for its other jobs. */
    if (strstr(line, "no worker has come back") && job_in(line))
        job_in(line)->harmed |= job_in(line)->left_early;
    /* A wire can be so slow that a traced worker's step outlasts --step-timeout. */
    const char *who = strstr(line, "(trainer");
    if (who && strstr(line, "is evicted: it kept the others waiting") && job_in(line))
        job_in(line)->harmed |= is_traced(strtoul(who + strlen("(trainer"), NULL, 10));
    /* The roster that had a lost worker may never reach a shard, while its push and the next do. */
    if (strstr(line, ": it is not on ") && job_in(line) && job_in(line)->harmed)
        return;
    for (size_t i = 0; i < COUNT_OF(accusations); i++)
        require(world.garbled || !strstr(line, accusations[i]) || strstr(line, "stranger"),
                "%s takes an honest peer's frame for nonsense: %s", process->name, line);
}

void process_init(struct process *process, const char *kind, unsigned number)
{
    bool shared = strcmp(kind, "shard") == 0;
    const char *suffix =
        (const char *[SIM_JOBS]){"", "b", "c", "d"}[shared ? 0 : focus - world.jobs];
    snprintf(process->name, sizeof process->name, "%s%u%s", kind, number, suffix);
    process->job = shared ? NULL : focus;
    process->log = (struct log){hear_log, process, LOG_DEBUG};
}

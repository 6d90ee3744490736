/* sim FIRST_SEED [COUNT [VERBOSITY]]: runs seeds, and stops at the first that fails. One seed alone
 * is traced. From ENOUGH_SEEDS on, the run also fails if it missed one of the cases. */
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/sim/sim.h"

#define ENOUGH_SEEDS 500

static char epitaph[80];

static void name_seed(int number)
{
    (void)!write(STDERR_FILENO, epitaph, strlen(epitaph));
    _exit(number == SIGABRT ? EXIT_FAILURE : 128 + number);
}

/* A sanitizer's report, too, is to end in name_seed(). */
// NOLINTBEGIN(bugprone-reserved-identifier)
#define SANITIZER_OPTIONS(name)                                                                    \
    __attribute__((visibility("default"))) const char *name(void);                                 \
    const char *name(void)                                                                         \
    {                                                                                              \
        return "abort_on_error=1";                                                                 \
    }
SANITIZER_OPTIONS(__asan_default_options)
SANITIZER_OPTIONS(__ubsan_default_options)
// NOLINTEND(bugprone-reserved-identifier)

static bool report_cases(uint64_t seed)
{
    static const char *const texts[] = {
#define X(name, text, phrase) text,
        EVERY_CASE_LIST(X)
#undef X
    };
    bool all = true;
    static const size_t starts[] = {0, CASE_CALL, CASE_ROW_UPDATE, CASE_COPIED, CASE_COUNT};
    size_t family = (seed >= SIM_CALLS_SEED) + (seed >= SIM_TABLES_SEED) + (seed >= SIM_SETS_SEED);
    for (size_t i = starts[family]; i < starts[family + 1]; i++) {
        printf("%12" PRIu64 " %s\n", sim_cases[i], texts[i]);
        all &= sim_cases[i] > 0;
    }
    return all;
}

int main(int argc, char **argv)
{
    uint64_t numbers[] = {0, 1, argc == 2};
    bool usable = argc >= 2 && argc <= 4;
    for (int i = 1; usable && i < argc; i++) {
        char *end = NULL;
        numbers[i - 1] = strtoull(argv[i], &end, 10);
        usable = end != argv[i] && !*end;
    }
    if (!usable) {
        fprintf(stderr, "usage: sim FIRST_SEED [COUNT [VERBOSITY]]\n");
        return 2;
    }
    uint64_t first = numbers[0], count = numbers[1], shared = 0, most_workers = 0, most_shards = 0;
    sim_verbosity = (unsigned)numbers[2];
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
    mallopt(M_MMAP_THRESHOLD, 1 << 24);
    signal(SIGABRT, name_seed);
#ifndef __SANITIZE_ADDRESS__
    signal(SIGSEGV, name_seed);
#endif
    for (uint64_t seed = first; seed < first + count; seed++) {
        snprintf(epitaph, sizeof epitaph,
                 "seed %" PRIu64 " failed; replay it with: sim %" PRIu64 "\n", seed, seed);
        scenario_begin(seed, false);
        most_workers = max_u64(most_workers, world.workers);
        shared += world.job_count > 1;
        most_shards = max_u64(most_shards, world.shard_count);
        while (scenario_advance())
            continue;
        scenario_end();
    }
    printf("%" PRIu64 " seed%s passed, %" PRIu64 " of them with several jobs, with up to %" PRIu64
           " workers and %" PRIu64 " shards\n",
           count, plural(count), shared, most_workers, most_shards);
    if (count >= ENOUGH_SEEDS && !report_cases(first)) {
        fprintf(stderr, "the seeds missed a case\n");
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}

#include "trainer/backend/cpu/threads.h"

#include "proto/base/util.h"

#include <omp.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

void threads_use(int threads)
{
    omp_set_num_threads(threads);
}

void threads_run(int threads, size_t count,
                 void (*task)(const void *context, size_t index, int thread), const void *context)
{
    if (threads == 1 || count == 1) {
        for (size_t i = 0; i < count; i++)
            task(context, i, 0);
        return;
    }
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (size_t i = 0; i < count; i++)
        task(context, i, omp_get_thread_num());
}

/* An idle thread of GNU OpenMP spins for milliseconds, on cores that a shard or the input could
 * use. Only the environment can shorten that, and the library reads it while it is being loaded:
 * before main(), and before the C library lets setenv() work. So one entry of the environment is
 * lent to the setting just for that time. A user's own setting is left alone. */
static char short_spin[] = "GOMP_SPINCOUNT=2000";
static char **lent_entry;
static char *lent_text;

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static void lend_entry(UNUSED int argc, UNUSED char **argv, char **environment)
{
    char **spare = NULL;
    for (char **entry = environment; *entry; entry++) {
        if (starts_with(*entry, "GOMP_SPINCOUNT=") || starts_with(*entry, "OMP_WAIT_POLICY="))
            return;
        if (starts_with(*entry, "PATH=") || starts_with(*entry, "PWD="))
            spare = entry;
    }
    if (spare) {
        lent_entry = spare;
        lent_text = *spare;
        *spare = short_spin;
    }
}

__attribute__((used, section(".preinit_array"))) static void (*const before_libraries)(
    int, char **, char **) = lend_entry;

__attribute__((constructor)) static void return_entry(void)
{
    if (!lent_entry)
        return;
    *lent_entry = lent_text;
    (void)setenv("KMP_BLOCKTIME", "0", 0); /* LLVM's OpenMP, which reads it at first use */
}

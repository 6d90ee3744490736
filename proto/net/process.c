#include "proto/net/process.h"

#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "proto/base/forks.h"

int net_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                     struct error *error)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int status = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (status != 0)
        return error_set(error, "cannot start a thread: %s", strerror(status));
    forks_hold(); /* it opens a file in /proc */
    pthread_setname_np(*thread, name);
    forks_allow();
    return 0;
}

void net_process_name(char *name, size_t size)
{
    char host[65] = "";
    gethostname(host, sizeof host - 1);
    const char *rank = getenv("PSD_RANK");
    bool ranked = rank && *rank && !rank[strspn(rank, "0123456789")];
    snprintf(name, size, "%s pid %d%s%s", host, (int)getpid(), ranked ? " rank " : "",
             ranked ? rank : "");
}

uint64_t net_entropy(void)
{
    uint64_t bits = 0;
    if (getrandom(&bits, sizeof bits, 0) != sizeof bits)
        bits = monotonic_ns() ^ (uint64_t)getpid() << 40;
    return bits;
}

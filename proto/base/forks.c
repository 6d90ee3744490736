#include "proto/base/forks.h"

#include <errno.h>
#include <pthread.h>
#include <unistd.h>

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local unsigned depth;
static struct fork_guard *guards;
static pid_t pid;

static void hold(void)
{
    if (depth++ == 0)
        pthread_mutex_lock(&lock);
}

void forks_allow(void)
{
    if (--depth == 0)
        pthread_mutex_unlock(&lock);
}

static void enter_child(void)
{
    int saved = errno;
    pid = getpid();
    for (; guards; guards = guards->next) {
        guards->link = NULL;
        guards->in_child(guards);
    }
    forks_allow();
    errno = saved;
}

static void install(void)
{
    pid = getpid();
    pthread_atfork(hold, forks_allow, enter_child);
}

pid_t forks_pid(void)
{
    pthread_once(&once, install);
    return pid;
}

void forks_hold(void)
{
    pthread_once(&once, install);
    hold();
}

void fork_guard_add(struct fork_guard *guard, void (*in_child)(struct fork_guard *guard))
{
    forks_hold();
    *guard = (struct fork_guard){in_child, guards, &guards};
    if (guards)
        guards->link = &guard->next;
    guards = guard;
    forks_allow();
}

void fork_guard_remove(struct fork_guard *guard)
{
    forks_hold();
    if (guard->link) {
        *guard->link = guard->next;
        if (guard->next)
            guard->next->link = guard->link;
    }
    guard->link = NULL;
    forks_allow();
}

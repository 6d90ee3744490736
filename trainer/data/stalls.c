#include "trainer/data/stalls.h"

#include <errno.h>
#include <string.h>

#define REMINDER_SECONDS 4

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct stall *stalls; /* newest first */
static const struct stall_watcher *speaker;

void stall_begin(struct stall *stall, const char *path)
{
    pthread_mutex_lock(&lock);
    *stall = (struct stall){.path = path, .next = stalls, .link = &stalls};
    if (stalls)
        stalls->link = &stall->next;
    stalls = stall;
    pthread_mutex_unlock(&lock);
}

void stall_end(struct stall *stall)
{
    int cause = errno;
    pthread_mutex_lock(&lock);
    *stall->link = stall->next;
    if (stall->next)
        stall->next->link = stall->link;
    pthread_mutex_unlock(&lock);
    errno = cause;
}

/* Seconds are counted and not read from a clock, so that a process that was stopped does not blame
 * its storage. Returns false if there is nothing to say. */
static bool count_second(struct error *line)
{
    const struct stall *oldest = NULL;
    unsigned others = 0;
    for (struct stall *stall = stalls; stall; stall = stall->next) {
        others += ++stall->seconds > 1;
        oldest = stall;
    }
    if (!oldest || oldest->seconds % REMINDER_SECONDS != 0)
        return false;
    error_format(line, "waiting for %s (%u s)", oldest->path, oldest->seconds);
    if (--others > 0)
        error_format(line, "%s, and %u other read%s", line->text, others, plural(others));
    return true;
}

static void *watch(void *argument)
{
    struct stall_watcher *watcher = argument;
    for (;;) {
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_sec++;
        if (sem_clockwait(&watcher->stop, CLOCK_MONOTONIC, &until) == 0)
            return NULL;
        struct error line;
        pthread_mutex_lock(&lock);
        speaker = speaker ? speaker : watcher;
        bool due = speaker == watcher && count_second(&line);
        pthread_mutex_unlock(&lock);
        if (due)
            log_warning(watcher->log, "%s: its storage is slow or does not answer", line.text);
    }
}

int stall_watcher_start(struct stall_watcher *watcher, const struct log *log, struct error *error)
{
    watcher->log = log;
    sem_init(&watcher->stop, 0, 0);
    int code = pthread_create(&watcher->thread, NULL, watch, watcher);
    if (code != 0)
        return error_set(error, "cannot start a thread for input: %s", strerror(code));
    pthread_setname_np(watcher->thread, "storage");
    watcher->runs = true;
    return 0;
}

void stall_watcher_stop(struct stall_watcher *watcher)
{
    if (!watcher->runs)
        return;
    sem_post(&watcher->stop);
    pthread_join(watcher->thread, NULL);
    sem_destroy(&watcher->stop);
    watcher->runs = false;
    pthread_mutex_lock(&lock);
    speaker = speaker == watcher ? NULL : speaker;
    pthread_mutex_unlock(&lock);
}

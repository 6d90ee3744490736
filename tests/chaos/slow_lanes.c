/* Preloaded into psd, this makes every fifth call into a lane seem long, so that the control thread
 * sends heartbeats while the lane works. It waits with sem_timedwait(), which ThreadSanitizer
 * knows.
 */
#include <errno.h>
#include <semaphore.h>
#include <stdio.h>
#include <time.h>

#define NS_PER_S 1000000000L

__attribute__((visibility("default"))) int sem_clockwait(sem_t *sem, clockid_t clock,
                                                         const struct timespec *abstime)
{
    static _Thread_local unsigned calls;
    if (++calls == 5)
        fputs("slow_lanes: a call has timed out\n", stderr);
    if (calls % 5 == 4) {
        errno = ETIMEDOUT;
        return -1;
    }
    struct timespec now, wall;
    clock_gettime(clock, &now);
    clock_gettime(CLOCK_REALTIME, &wall);
    long long due_ns = (wall.tv_sec + abstime->tv_sec - now.tv_sec) * NS_PER_S + wall.tv_nsec +
                       abstime->tv_nsec - now.tv_nsec;
    return sem_timedwait(sem, &(struct timespec){due_ns / NS_PER_S, due_ns % NS_PER_S});
}

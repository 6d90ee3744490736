#include "trainer/team/crew.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

struct member {
    struct crew *crew;
    pthread_t thread;
};

struct crew {
    pthread_mutex_t lock;
    pthread_cond_t started, ended;
    uint64_t round;
    crew_work work; /* NULL sends the members home */
    void *context;
    struct error *error;
    bool failed;
    int busy, size;
    struct member members[];
};

/* Takes the lock, and keeps it. */
static void do_share(struct crew *crew, int member)
{
    struct error error;
    int result = crew->work(crew->context, member, &error);
    pthread_mutex_lock(&crew->lock);
    if (result < 0 && !crew->failed) {
        crew->failed = true;
        *crew->error = error;
    }
    if (--crew->busy == 0)
        pthread_cond_signal(&crew->ended);
}

static void *serve(void *argument)
{
    struct member *member = argument;
    struct crew *crew = member->crew;
    pthread_mutex_lock(&crew->lock);
    for (uint64_t round = 0;; round++) {
        while (crew->round == round)
            pthread_cond_wait(&crew->started, &crew->lock);
        pthread_mutex_unlock(&crew->lock);
        if (!crew->work)
            return NULL;
        do_share(crew, (int)(member - crew->members));
    }
}

static void start_round(struct crew *crew, crew_work work, void *context, struct error *error)
{
    pthread_mutex_lock(&crew->lock);
    crew->work = work;
    crew->context = context;
    crew->error = error;
    crew->failed = false;
    crew->busy = crew->size;
    crew->round++;
    pthread_mutex_unlock(&crew->lock);
    pthread_cond_broadcast(&crew->started);
}

struct crew *crew_create(int size, struct error *error)
{
    struct crew *crew = calloc(1, sizeof *crew + (size_t)size * sizeof(struct member));
    if (!crew) {
        error_format(error, "out of memory");
        return NULL;
    }
    pthread_mutex_init(&crew->lock, NULL);
    pthread_cond_init(&crew->started, NULL);
    pthread_cond_init(&crew->ended, NULL);
    for (crew->size = 1; crew->size < size; crew->size++) {
        struct member *member = &crew->members[crew->size];
        member->crew = crew;
        int code = pthread_create(&member->thread, NULL, serve, member);
        if (code != 0) {
            error_format(error, "cannot start a thread: %s", strerror(code));
            crew_destroy(crew);
            return NULL;
        }
    }
    return crew;
}

void crew_destroy(struct crew *crew)
{
    if (!crew)
        return;
    start_round(crew, NULL, NULL, NULL);
    for (int i = 1; i < crew->size; i++)
        pthread_join(crew->members[i].thread, NULL);
    pthread_cond_destroy(&crew->started);
    pthread_cond_destroy(&crew->ended);
    pthread_mutex_destroy(&crew->lock);
    free(crew);
}

int crew_run(struct crew *crew, crew_work work, void *context, struct error *error)
{
    start_round(crew, work, context, error);
    do_share(crew, 0);
    while (crew->busy > 0)
        pthread_cond_wait(&crew->ended, &crew->lock);
    bool failed = crew->failed;
    pthread_mutex_unlock(&crew->lock);
    return failed ? -1 : 0;
}

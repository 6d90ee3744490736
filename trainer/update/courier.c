#include "trainer/update/courier.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct courier {
    courier_errand errand;
    void *context;
    bool threaded, closing, failed;
    struct error error;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int posted, done;
    struct bucket buckets[];
};

static void run_errand(struct courier *courier, struct bucket bucket)
{
    if (!courier->failed)
        courier->failed = courier->errand(courier->context, bucket, &courier->error) < 0;
}

static void *serve(void *argument)
{
    struct courier *courier = argument;
    pthread_mutex_lock(&courier->lock);
    while (courier->done < courier->posted || !courier->closing) {
        if (courier->done == courier->posted) {
            pthread_cond_wait(&courier->changed, &courier->lock);
            continue;
        }
        struct bucket bucket = courier->buckets[courier->done];
        pthread_mutex_unlock(&courier->lock);
        run_errand(courier, bucket);
        pthread_mutex_lock(&courier->lock);
        if (++courier->done == courier->posted)
            pthread_cond_broadcast(&courier->changed);
    }
    pthread_mutex_unlock(&courier->lock);
    return NULL;
}

struct courier *courier_create(courier_errand errand, void *context, int capacity, bool threaded,
                               struct error *error)
{
    struct courier *courier = calloc(1, sizeof *courier + (size_t)capacity * sizeof(struct bucket));
    if (!courier) {
        error_format(error, "out of memory");
        return NULL;
    }
    courier->errand = errand;
    courier->context = context;
    pthread_mutex_init(&courier->lock, NULL);
    pthread_cond_init(&courier->changed, NULL);
    int code = threaded ? pthread_create(&courier->thread, NULL, serve, courier) : 0;
    if (code != 0) {
        error_format(error, "cannot start a thread: %s", strerror(code));
        courier_destroy(courier);
        return NULL;
    }
    courier->threaded = threaded;
    return courier;
}

void courier_destroy(struct courier *courier)
{
    if (!courier)
        return;
    if (courier->threaded) {
        pthread_mutex_lock(&courier->lock);
        courier->closing = true;
        pthread_cond_broadcast(&courier->changed);
        pthread_mutex_unlock(&courier->lock);
        pthread_join(courier->thread, NULL);
    }
    pthread_cond_destroy(&courier->changed);
    pthread_mutex_destroy(&courier->lock);
    free(courier);
}

void courier_post(struct courier *courier, struct bucket bucket)
{
    if (!courier->threaded) {
        run_errand(courier, bucket);
        return;
    }
    pthread_mutex_lock(&courier->lock);
    courier->buckets[courier->posted++] = bucket;
    pthread_cond_broadcast(&courier->changed);
    pthread_mutex_unlock(&courier->lock);
}

int courier_drain(struct courier *courier, struct error *error)
{
    pthread_mutex_lock(&courier->lock);
    while (courier->done < courier->posted)
        pthread_cond_wait(&courier->changed, &courier->lock);
    courier->posted = courier->done = 0;
    pthread_mutex_unlock(&courier->lock);
    if (courier->failed)
        *error = courier->error;
    return courier->failed ? -1 : 0;
}

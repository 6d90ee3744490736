/* A forked child holds nothing of the library, and waits for nothing in it, whenever it is forked.
 * Children here make only system calls and the calls under test, as a sanitizer requires. */
#include <fcntl.h>
#include <libworker.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proto/base/util.h"
#include "tests/unit/testing.h"

#define DESCRIPTORS 256
#define DEADLINE_S 120
#define RACING_WORKERS 60

static int count_descriptors(void)
{
    int count = 0;
    for (int fd = 0; fd < DESCRIPTORS; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

/* The child's exit status. */
static int in_child(int (*run)(lw_worker *), lw_worker *worker)
{
    int status = 0;
    pid_t child = fork();
    if (child == 0) {
        alarm(DEADLINE_S);
        _exit(run(worker));
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFEXITED(status));
    return WEXITSTATUS(status);
}

static lw_worker *declare(lw_options options)
{
    options.optimizer.learning_rate = 1;
    lw_worker *worker = lw_create(&options);
    lw_declare(worker, "x", LW_TRAINED, 1, (int64_t[]){100}, NULL);
    return worker;
}

/* ---- Descriptors */

static atomic_int lives;

static void *come_and_go(void *argument UNUSED)
{
    for (; lives < RACING_WORKERS; lives++) {
        lw_worker *owner = declare((lw_options)LW_OPTIONS_INIT);
        lw_options options = LW_OPTIONS_INIT;
        lw_join(owner);
        options.servers = lw_embedded_address(owner);
        lw_worker *guest = declare(options);
        lw_join(guest);
        lw_destroy(guest);
        lw_destroy(owner);
    }
    return NULL;
}

static int report_descriptors(lw_worker *worker UNUSED)
{
    return count_descriptors();
}

static void a_child_has_no_descriptor_of_workers_that_come_and_go(void **state UNUSED)
{
    lw_worker *first = declare((lw_options)LW_OPTIONS_INIT);
    assert_int_equal(lw_join(first), LW_OK);
    lw_destroy(first); /* libuv has now made its one pipe for the process */
    int own = count_descriptors(), forks = 0;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, come_and_go, NULL), 0);
    for (; lives < RACING_WORKERS; forks++)
        assert_int_equal(in_child(report_descriptors, NULL), own);
    pthread_join(thread, NULL);
    assert_true(forks > 0);
}

/* ---- Calls */

static sem_t logging, released;
static lw_trace *trace;

/* A push logs with the worker's lock held. */
static void stall(void *context UNUSED, int level UNUSED, const char *line)
{
    if (strstr(line, "not finite, and was dropped")) {
        sem_post(&logging);
        sem_wait(&released);
    }
}

static void *push_infinity(void *worker)
{
    lw_push(worker, 0, (float[100]){__builtin_inff()});
    return NULL;
}

static int call_everything(lw_worker *worker)
{
    float numbers[100] = {0};
    const int results[] = {
        lw_declare(worker, "y", LW_TRAINED, 0, NULL, NULL),
        lw_join(worker),
        lw_next_step(worker, NULL),
        lw_pull(worker, 0, numbers),
        lw_ready(worker, 0),
        lw_push(worker, 0, numbers),
        lw_set_learning_rate(worker, 0, 1),
        lw_stale(worker),
        lw_get_state(worker, 0, NULL, NULL, NULL),
        lw_set_state(worker, 0, numbers, NULL, NULL, 0),
        lw_get_stats(worker, &(lw_stats)LW_STATS_INIT),
        lw_finish(worker),
    };
    int wrong = lw_value(worker, 0) || !strstr(lw_error(worker), "belongs to the parent process");
    for (size_t i = 0; i < COUNT_OF(results); i++)
        wrong += results[i] != LW_EORDER;
    wrong += lw_trace_add(trace, "track", "name", 0, 1) != LW_OK;
    lw_abort(worker);
    lw_destroy(worker);
    return wrong;
}

static void calls_fail_at_once_though_the_lock_was_held(void **state UNUSED)
{
    lw_options options = LW_OPTIONS_INIT;
    options.log = stall;
    lw_worker *worker = declare(options);
    char path[] = "/tmp/psd-trace-XXXXXX";
    close(mkstemp(path));
    trace = lw_trace_open(path);
    assert_non_null(trace);
    sem_init(&logging, 0, 0);
    sem_init(&released, 0, 0);
    assert_int_equal(lw_join(worker), LW_OK);
    assert_int_equal(lw_next_step(worker, NULL), LW_OK);
    pthread_t pusher;
    assert_int_equal(pthread_create(&pusher, NULL, push_infinity, worker), 0);
    sem_wait(&logging);
    assert_int_equal(in_child(call_everything, worker), 0);
    sem_post(&released);
    pthread_join(pusher, NULL);
    assert_int_equal(lw_next_step(worker, NULL), LW_OK);
    assert_int_equal(lw_finish(worker), LW_OK);
    lw_destroy(worker);
    lw_trace_close(trace);
    unlink(path);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_child_has_no_descriptor_of_workers_that_come_and_go),
        cmocka_unit_test(calls_fail_at_once_though_the_lock_was_held),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* checkpoint, export and stop. */
#include "psd/psctl/commands.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "psd/checkpoint/checkpoint.h"

#define EXPORT_TRIES 5
#define RECHECK_TICKS 20

/* The generation that all shards run, at the furthest step. */
static int find_job(struct console *console, struct point *point, struct error *error)
{
    console_ask(console, &((Pb__Status)PB__STATUS__INIT).base);
    if (console_check(console, error) < 0)
        return -1;
    *point = point_from(console_shard(console, 0)->report->point);
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct terminal *terminal = console_shard(console, i);
        struct point own = point_from(terminal->report->point);
        if (terminal->report->phase == PB__PHASE__EMPTY)
            return error_set(
                error, "%s runs no job; a job that has ended is only in its checkpoint folders",
                terminal->remote.address.text);
        if (terminal->report->phase == PB__PHASE__LOADING || own.job != point->job ||
            own.generation != point->generation)
            return error_set(error,
                             "the job is being started or recovered; try again when it runs");
    }
    return 0;
}

/* An order dies with its generation, so a wait for one looks now and then whether that still runs.
 */
static int wait_within(struct console *console, struct point job, const char *what,
                       struct error *error)
{
    uint64_t before = console->ticks / RECHECK_TICKS;
    struct point now = job;
    console_wait(console, what);
    if (console_check(console, error) < 0 ||
        (console->ticks / RECHECK_TICKS != before && find_job(console, &now, error) < 0))
        return -1;
    if (now.job != job.job || now.generation != job.generation)
        return error_set(error, "the job was recovered meanwhile; try again");
    return 0;
}

static void want_order(struct console *console, bool persist)
{
    Pb__Want want = PB__WANT__INIT;
    want.persist = persist;
    console_tell(console, &want.base);
}

static bool has_checkpoint_since(const struct console *console, struct point point)
{
    const struct order *order = &console_shard(console, 0)->remote.saved;
    return order->persist && console->shards.settled_serial == order->serial &&
           (order->point.step >= point.step || order->serial == FINAL_SERIAL);
}

int command_checkpoint(struct console *console, struct error *error)
{
    struct point job;
    if (find_job(console, &job, error) < 0)
        return -1;
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct remote *remote = console->shards.by_index[i];
        if (!remote->keeps_checkpoints)
            return error_set(
                error,
                "%s has no --checkpoint-dir; 'psctl export FILE' saves the values without one",
                remote->address.text);
    }
    want_order(console, true);
    while (!has_checkpoint_since(console, job)) {
        if (wait_within(console, job, "the checkpoint", error) < 0 &&
            !has_checkpoint_since(console, job))
            return -1;
    }
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct remote *remote = console->shards.by_index[i];
        if (remote->failure.text[0])
            return error_set(error, "the checkpoint failed on %s, and older ones stay: %s",
                             remote->address.text, remote->failure.text);
    }
    printf("checkpoint of step %" PRIu64 " is whole on %u shard%s\n",
           console->shards.by_index[0]->saved.point.step, console->shards.count,
           plural(console->shards.count));
    return 0;
}

/* ---- Export */

static int make_images(struct console *console, struct error *error)
{
    console_ask(console, &((Pb__Query)PB__QUERY__INIT).base);
    if (console_check(console, error) < 0)
        return -1;
    const struct job *job = &console_shard(console, 0)->job;
    for (uint32_t i = 0; i < console->shards.count; i++) {
        struct terminal *terminal = console_shard(console, i);
        struct part part = {.index = i, .count = console->shards.count};
        image_destroy(terminal->image);
        terminal->image = image_create(part, job->bytes, job->size, UINT64_MAX, error);
        terminal->fetched_chunks = 0;
        if (!terminal->image)
            return -1;
    }
    return 0;
}

/* Each shard sends its next snapshot. Returns 1 if those were not of one step. */
static int fetch_images(struct console *console, struct error *error)
{
    struct point job;
    if (find_job(console, &job, error) < 0 || make_images(console, error) < 0)
        return -1;
    console_tell(console, &((Pb__Fetch)PB__FETCH__INIT).base);
    if (find_job(console, &job, error) < 0) /* so that every Fetch is there before the order */
        return -1;
    want_order(console, false);
    int result = 0;
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct terminal *terminal = console_shard(console, i);
        while (!terminal->image->part.point.job) {
            if (terminal->fetch_failure.text[0])
                return error_set(error, "%s cannot export: %s", terminal->remote.address.text,
                                 terminal->fetch_failure.text);
            if (wait_within(console, job, "the next step's values", error) < 0 &&
                !terminal->image->part.point.job)
                return -1;
        }
        result |=
            !point_equal(terminal->image->part.point, console_shard(console, 0)->image->part.point);
    }
    return result;
}

void print_exported(struct point point, const char *path)
{
    printf("wrote the values of step %" PRIu64 " to %s\n", point.step, path);
}

int command_export(struct console *console, const char *path, struct error *error)
{
    int result = 1;
    for (int tries = 0; result == 1 && tries < EXPORT_TRIES; tries++)
        result = fetch_images(console, error);
    if (result != 0)
        return result < 0
                   ? -1
                   : error_set(error, "checkpoints keep coming between; export one with --from");
    struct image *images[MAX_SHARDS];
    for (uint32_t i = 0; i < console->shards.count; i++)
        images[i] = console_shard(console, i)->image;
    if (checkpoint_export(path, images, console->shards.count, error) < 0)
        return -1;
    print_exported(console_shard(console, 0)->image->part.point, path);
    return 0;
}

/* ---- Stop */

int command_stop(struct console *console, struct error *error)
{
    int result = console_check(console, error);
    if (result < 0)
        error_format(error, "%s; any other shard was stopped", error->text);
    console_tell(console, &((Pb__Stop)PB__STOP__INIT).base);
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct terminal *terminal = &console->terminals[i];
        while (terminal->remote.channel)
            console_wait(console, "the job to end");
        if (result == 0 && !terminal->exited)
            result = error_set(error, "lost %s before it stopped: %s",
                               terminal->remote.address.text, terminal->loss.text);
    }
    if (result == 0)
        printf("stopped %u shard%s\n", console->shards.count, plural(console->shards.count));
    return result;
}

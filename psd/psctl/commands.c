#include "psd/psctl/commands.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "psd/psctl/jobs.h"
#include "psd/psctl/resting.h"
#include "psd/store/export.h"

#define EXPORT_TRIES 5
#define RECHECK_TICKS 20
#define WINDOW_BLOCKS 4 /* of rows, on their way from each shard */

/* Gets each shard's State, and tells of an end that only some have heard of. */
static int look(struct console *console, struct error *error)
{
    console_ask(console, &((Pb__Query)PB__QUERY__INIT).base);
    if (console_check(console, error) < 0)
        return -1;
    for (uint32_t i = 0; i < console->shards.count && !resting_is_so(console); i++) {
        const Pb__State *state = console_shard(console, i)->state;
        if (state->phase != PB__PHASE__ENDED)
            continue;
        Pb__End end = PB__END__INIT;
        end.point = state->point;
        console_tell(console, &end.base);
        console_ask(console, &((Pb__Query)PB__QUERY__INIT).base);
        return console_check(console, error);
    }
    return 0;
}

/* The generation that all shards run, at the furthest step. */
static int find_job(struct console *console, struct point *point, struct error *error)
{
    console_ask(console, &((Pb__Status)PB__STATUS__INIT).base);
    if (console_check(console, error) < 0)
        return -1;
    *point = point_from(console_shard(console, 0)->report->point);
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const Pb__ShardReport *report = console_shard(console, i)->report;
        struct point own = point_from(report->point);
        console->early = report->phase == PB__PHASE__EMPTY || report->phase == PB__PHASE__LOADING ||
                         own.job != point->job || own.generation != point->generation;
        if (console->early)
            return error_set(error, "the job is being started, recovered or ended; try again");
    }
    return 0;
}

/* A barrier dies with its generation, so a wait for one checks now and then that it still runs. */
static int wait_within(struct console *console, struct point job, const char *what,
                       struct error *error)
{
    uint64_t before = console->ticks / RECHECK_TICKS;
    struct point now = job;
    console_wait(console, what);
    if (console_check(console, error) < 0 ||
        (console->ticks / RECHECK_TICKS != before && find_job(console, &now, error) < 0))
        return -1;
    console->early = now.job != job.job || now.generation != job.generation;
    return console->early ? error_set(error, "the job was recovered meanwhile; try again") : 0;
}

static void want_barrier(struct console *console, bool persist)
{
    Pb__Want want = PB__WANT__INIT;
    want.persist = persist;
    console_tell(console, &want.base);
}

static bool has_checkpoint_since(const struct console *console, struct point point)
{
    const struct barrier *barrier = &console_shard(console, 0)->remote.saved;
    return barrier->persist && console->shards.settled_serial == barrier->serial &&
           (barrier->point.step >= point.step || barrier->serial == FINAL_SERIAL);
}

static int report_checkpoint(const struct console *console, struct point point)
{
    uint32_t count = console_count_shards(console, NULL);
    printf("checkpoint of step %" PRIu64 " is whole on %u shard%s\n", point.step, count,
           plural(count));
    return 0;
}

static int checkpoint_failed(const struct remote *remote, const char *failure, struct error *error)
{
    return error_set(error, "the checkpoint failed on %s, and older ones stay: %s",
                     remote->address.text, failure);
}

static bool is_anyone_busy(const struct console *console)
{
    for (uint32_t i = 0; i < console->shards.count; i++) {
        if (console_shard(console, i)->state->busy)
            return true;
    }
    return false;
}

/* Shards whose last file failed write it again. Those that have one may have let go of the job. */
static int checkpoint_resting(struct console *console, struct error *error)
{
    struct barrier end = {.serial = FINAL_SERIAL, .persist = true};
    if (resting_find(console, true, &end.point, error) < 0)
        return -1;
    want_barrier(console, true);
    do {
        for (uint64_t until = console->ticks + 2; console->ticks < until;)
            console_wait(console, "the checkpoint");
        /* With --exit-when-done, they exit as soon as it is whole. */
        if (look(console, error) < 0)
            return has_checkpoint_since(console, end.point) && !console->shards.settled_failed
                       ? report_checkpoint(console, end.point)
                       : -1;
    } while (is_anyone_busy(console));
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct terminal *terminal = console_shard(console, i);
        if (terminal->state->phase == PB__PHASE__ENDED && terminal->remote.failure.text[0])
            return checkpoint_failed(&terminal->remote, terminal->remote.failure.text, error);
    }
    if (resting_find(console, false, &end.point, error) < 0)
        return -1;
    struct barrier_room room;
    Pb__Settled settled = PB__SETTLED__INIT;
    settled.barrier = barrier_message(end, &room);
    settled.whole = true;
    console_tell(console, &settled.base);
    console_ask(console, &((Pb__Status)PB__STATUS__INIT).base);
    return report_checkpoint(console, end.point);
}

int command_checkpoint(struct console *console, struct error *error)
{
    struct point job;
    if (look(console, error) < 0)
        return -1;
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct remote *remote = console->shards.by_index[i];
        if (!remote->checkpoint_dir[0])
            return error_set(error,
                             "%s has --checkpoint-dir none; to save the values without one, run: "
                             "psctl export FILE%s",
                             remote->address.text, job_name_flag(console->job).text);
    }
    if (resting_is_so(console))
        return checkpoint_resting(console, error);
    if (find_job(console, &job, error) < 0)
        return -1;
    want_barrier(console, true);
    while (!has_checkpoint_since(console, job)) {
        if (wait_within(console, job, "the checkpoint", error) < 0 &&
            !has_checkpoint_since(console, job))
            return -1;
    }
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct remote *remote = console->shards.by_index[i];
        if (remote->failure.text[0])
            return checkpoint_failed(remote, remote->failure.text, error);
    }
    return report_checkpoint(console, console->shards.by_index[0]->saved.point);
}

/* ---- Export */

static int make_parts(struct console *console, const char *path, struct error *error)
{
    const struct packed_spec *job = &console_shard(console, 0)->job;
    for (uint32_t i = 0; i < console->shards.count; i++) {
        struct terminal *terminal = console_shard(console, i);
        struct part part = {.index = i, .count = console->shards.count};
        tensors_destroy(terminal->tensors);
        terminal->tensors = tensors_create(part, job->bytes, job->size, UINT64_MAX, error);
        terminal->fetched_chunks = 0;
        terminal->sends_rows = false;
        if (!terminal->tensors)
            return -1;
    }
    sorter_destroy(console->rows);
    console->rows = NULL;
    if (job->spec->n_tables == 0)
        return 0;
    console->rows = sorter_create(job->spec, path, SORTER_RUN_BYTES, error);
    return console->rows ? 0 : -1;
}

/* `part` is NULL for the next snapshot. */
static void send_fetch(struct console *console, uint32_t shard, Pb__Part *part)
{
    struct channel *channel = console->shards.by_index[shard]->channel;
    Pb__Fetch fetch = PB__FETCH__INIT;
    fetch.part = part;
    fetch.with_rows = console->rows != NULL;
    channel_send(channel, &fetch.base);
    for (int i = 0; fetch.with_rows && i < WINDOW_BLOCKS; i++)
        channel_send(channel, &((Pb__More)PB__MORE__INIT).base);
}

static int fetch_running(struct console *console, const char *path, struct point *job,
                         struct error *error)
{
    if (find_job(console, job, error) < 0 || make_parts(console, path, error) < 0)
        return -1;
    for (uint32_t i = 0; i < console->shards.count; i++)
        send_fetch(console, i, NULL);
    if (find_job(console, job, error) < 0) /* so that every Fetch is there before the barrier */
        return -1;
    want_barrier(console, false);
    return 0;
}

static int fetch_resting(struct console *console, const char *path, struct point *point,
                         struct error *error)
{
    if (resting_find(console, true, point, error) < 0 || make_parts(console, path, error) < 0)
        return -1;
    for (uint32_t i = 0; i < console->shards.count; i++) {
        Pb__Point room;
        Pb__Part part = part_message(part_at(*point, i, console->shards.count), &room);
        send_fetch(console, i, &part);
    }
    return 0;
}

/* Rows that have begun to come outlast their job, and the shards that have sent all of theirs. */
static int await_more(struct console *console, const struct terminal *terminal, struct point job,
                      bool resting, struct error *error)
{
    if (!resting && !terminal->sends_rows)
        return wait_within(console, job, "the next step's values", error);
    console_wait(console, terminal->sends_rows ? "the rows" : "the values");
    return terminal->remote.channel ? 0 : console_check(console, error);
}

static int await_tensors(struct console *console, const struct terminal *terminal, struct point job,
                         bool resting, struct error *error)
{
    while (!terminal->tensors->part.point.job) {
        if (terminal->fetch_failure.text[0])
            return error_set(error, "%s cannot export: %s", terminal->remote.address.text,
                             terminal->fetch_failure.text);
        if (console->row_failure.text[0])
            break;
        if (await_more(console, terminal, job, resting, error) < 0 &&
            !terminal->tensors->part.point.job)
            return -1;
    }
    if (console->row_failure.text[0])
        return error_set(error, "%s", console->row_failure.text);
    if (resting)
        terminal->tensors->part.point = job; /* a last file stands for later steps */
    return 0;
}

/* Each shard of a running job sends its next snapshot. Returns 1 if those were not of one step. */
static int fetch_parts(struct console *console, const char *path, struct error *error)
{
    struct point job;
    if (look(console, error) < 0)
        return -1;
    bool resting = resting_is_so(console);
    if ((resting ? fetch_resting : fetch_running)(console, path, &job, error) < 0)
        return -1;
    int result = 0;
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct terminal *terminal = console_shard(console, i);
        if (await_tensors(console, terminal, job, resting, error) < 0)
            return -1;
        result |= !point_equal(terminal->tensors->part.point,
                               console_shard(console, 0)->tensors->part.point);
    }
    return result;
}

void print_exported(struct point point, const char *path)
{
    printf("wrote the values of step %" PRIu64 " to %s\n", point.step, path);
}

struct export
{
    const char *path;
    struct tensors *parts[MAX_SHARDS];
    uint32_t count;
    struct sorter *rows;
    int result;
    struct error *error;
};

static void write_export(void *argument)
{
    struct export *export = argument;
    export->result =
        checkpoint_export(export->path, export->parts, export->count, export->rows, export->error);
}

int command_export(struct console *console, const char *path, struct error *error)
{
    int result = 1;
    for (int tries = 0; result == 1 && tries < EXPORT_TRIES; tries++)
        result = fetch_parts(console, path, error);
    if (result != 0)
        return result < 0
                   ? -1
                   : error_set(error, "checkpoints keep coming between; export one with --from");
    struct export export = {path, .rows = console->rows, .error = error};
    for (; export.count < console->shards.count; export.count++)
        export.parts[export.count] = console_shard(console, export.count)->tensors;
    console_await_work(console, write_export, &export, "the file to be written");
    if (export.result < 0)
        return -1;
    struct point point = console_shard(console, 0)->tensors->part.point;
    shard_set_send_stored(&console->shards, point); /* if it is the end */
    console_ask(console, &((Pb__Status)PB__STATUS__INIT).base);
    print_exported(point, path);
    return 0;
}

/* ---- Evict */

int command_evict(struct console *console, struct eviction *eviction, struct error *error)
{
    uint32_t worker = eviction->worker;
    bool found = false;
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const Pb__ShardReport *report = console->terminals[i].report;
        for (size_t w = 0; report && w < report->n_workers; w++) {
            if (report->workers[w]->id == worker)
                error_format(&eviction->name, "%s", report->workers[w]->name);
            found |= report->workers[w]->id == worker;
        }
        /* After a move, workers come back under their ids. */
        console->early |= report && report->quorum_missing && point_from(report->point).step > 0;
    }
    if (!found && console_check(console, error) < 0)
        return -1;
    if (!found && !eviction->sent)
        return error_set(error, "the job has no worker %u; psctl status%s lists their ids", worker,
                         job_name_flag(console->job).text);
    Pb__Evict evict = PB__EVICT__INIT;
    evict.worker = worker;
    console_tell(console, &evict.base);
    eviction->sent = true;
    console_ask(console, &((Pb__Status)PB__STATUS__INIT).base);
    if (console->roll.charter && console_check(console, error) < 0)
        return -1;
    text_clean(eviction->name.text);
    printf("evicted worker %u (%s)\n", worker, eviction->name.text);
    return 0;
}

/* ---- Stop */

static bool has_stopped(const struct terminal *terminal)
{
    return terminal->exited || terminal->closed;
}

static bool is_lost(const struct terminal *terminal)
{
    return !terminal->remote.channel && !has_stopped(terminal);
}

static bool has_exited(const struct terminal *terminal)
{
    return terminal->exited;
}

static void print_stopped(const struct console *console, bool was_held)
{
    /* A member closes its first part, and exits with its last. */
    uint32_t count = console_count_shards(console, NULL);
    uint32_t staying = count - console_count_shards(console, has_exited);
    if (staying == 0) {
        printf("stopped %u shard%s\n", count, plural(count));
        return;
    }
    printf(was_held ? "stopped the job %s; " : "the job %s was not running; ",
           shell_word(console->job).text);
    if (staying < count)
        printf("%u shard%s exited, and ", count - staying, plural(count - staying));
    printf("%u shard%s%s\n", staying, staying == 1 ? " stays" : "s stay",
           job_name_is_default(console->job) ? " for other jobs" : "");
}

int command_stop(struct console *console, struct error *error)
{
    bool was_held = jobs_is_held(console, console->job);
    bool is_default = job_name_is_default(console->job);
    struct error running = jobs_describe(console, true);
    if (is_default && !was_held && running.text[0])
        return error_set(error,
                         "nothing was stopped: the shards run no job default, but %s. Stop each "
                         "with --job, and then this makes the shards exit",
                         running.text);
    if (!is_default && jobs_check_known(console, error) < 0)
        return -1;
    int result = console_check(console, error);
    if (result < 0)
        error_format(error, "%s; any other shard was told to stop", error->text);
    struct point job;
    struct error ignored;
    Pb__Stop stop = PB__STOP__INIT;
    stop.alone = result < 0 || find_job(console, &job, &ignored) < 0 || job.step == 0;
    console->early = false;
    if (console_lacks_placement(console))
        return console_check(console, error);
    console_tell(console, &stop.base);
    for (uint32_t i = 0; i < console->shards.count; i++) {
        struct terminal *terminal = &console->terminals[i];
        terminal->unstored = false;
        while (terminal->remote.channel && !terminal->unstored) {
            /* The others would wait for a part whose new owner has not been told. */
            if (result == 0 && console->roll.charter &&
                console_count_shards(console, is_lost) > 0 &&
                console_count_shards(console, has_stopped) == 0)
                return console_check(console, error);
            console_wait(console, "the job to end");
        }
        if (result == 0 && terminal->remote.channel)
            result = error_set(error, "the job has stopped, but %s", console->held_up.text);
        if (result == 0 && !has_stopped(terminal))
            result = error_set(error, "lost %s before it stopped: %s",
                               terminal->remote.address.text, terminal->loss.text);
    }
    console->irreversible = console_count_shards(console, has_stopped) > 0;
    if (result == 0)
        print_stopped(console, was_held);
    return result;
}

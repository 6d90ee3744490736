/* The public functions, but for those of collectives.c, held.c, state.c and tables.c. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libworker/handle.h"
#include "libworker/trace/trace.h"
#include "psd/optimizer/optimizer.h"

/* A gradient is copied and checked in blocks that stay in the cache. */
#define BLOCK_ELEMENTS 16384

/* Writes no more of a struct than the caller's release has. */
static int fill_sized(lw_worker *worker, void *to, const void *from, size_t size)
{
    size_t room = 0;
    if (to)
        memcpy(&room, to, sizeof room);
    if (room <= sizeof room || room > 4096)
        return error_set(&worker->error, "the result has no valid size; start from LW_TOKEN_INIT, "
                                         "LW_STATS_INIT or LW_WAITS_INIT");
    if (from)
        memcpy((char *)to + sizeof room, (const char *)from + sizeof room,
               min_u64(room, size) - sizeof room);
    return LW_OK;
}

/* ---- Before joining */

const char *lw_version(void)
{
    return PSD_VERSION;
}

lw_worker *lw_create(const lw_options *options)
{
    lw_worker *worker = calloc(1, sizeof *worker);
    if (!worker)
        return NULL;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&worker->progress, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&worker->lock, NULL);
    pthread_mutex_init(&worker->rows_lock, NULL);
    worker->pid = forks_pid();
    worker->stage = DECLARING;
    worker->failure = declaration_init(&worker->declaration, options, &worker->error);
    const lw_options *kept = &worker->declaration.options;
    worker->log = (struct log){kept->log, kept->log_context, (enum log_level)kept->log_level};
    net_process_name(worker->name, sizeof worker->name);
    return worker;
}

int lw_declare(lw_worker *worker, const char *name, int kind, int rank, const int64_t *shape,
               const float *initial)
{
    int result = enter(worker, __func__, DECLARING);
    if (result == LW_OK)
        result = declaration_add_variable(&worker->declaration, name, kind, rank, shape, initial,
                                          &worker->error);
    return leave(worker, result);
}

int lw_add_optimizer(lw_worker *worker, const lw_optimizer *optimizer)
{
    int result = enter(worker, __func__, DECLARING);
    if (result == LW_OK)
        result = groups_add(&worker->declaration.groups, optimizer, &worker->error);
    return leave(worker, result);
}

int lw_add_group(lw_worker *worker, double learning_rate, double weight_decay)
{
    int result = enter(worker, __func__, DECLARING);
    if (result < 0)
        return leave(worker, result);
    lw_optimizer optimizer = worker->declaration.options.optimizer;
    optimizer.learning_rate = learning_rate;
    optimizer.weight_decay = weight_decay;
    return leave(worker, groups_add(&worker->declaration.groups, &optimizer, &worker->error));
}

int lw_set_group(lw_worker *worker, int variable, int group)
{
    int result = enter(worker, __func__, DECLARING);
    if (result == LW_OK)
        result = declaration_set_group(&worker->declaration, variable, group, &worker->error);
    return leave(worker, result);
}

int lw_declare_setting(lw_worker *worker, const char *name, const char *value)
{
    int result = enter(worker, __func__, DECLARING);
    if (result == LW_OK)
        result = declaration_add_setting(&worker->declaration, name, value, &worker->error);
    return leave(worker, result);
}

int lw_set_optimizer(lw_worker *worker, int group, const lw_optimizer *optimizer)
{
    int result = enter(worker, __func__, DECLARING | JOINING | JOINED);
    if (result == LW_OK)
        result = groups_tune(&worker->declaration.groups, group, optimizer, &worker->error);
    return leave(worker, result);
}

int lw_set_learning_rate(lw_worker *worker, int group, double rate)
{
    int result = enter(worker, __func__, DECLARING | JOINING | JOINED);
    if (result == LW_OK)
        result = groups_set_rate(&worker->declaration.groups, group, rate, &worker->error);
    return leave(worker, result);
}

int lw_set_trace(lw_worker *worker, lw_trace *trace)
{
    int result = enter(worker, __func__, DECLARING);
    if (result == LW_OK && trace && trace->pid != worker->pid)
        result =
            error_set(&worker->error, "this trace belongs to the parent process; open one here");
    if (result == LW_OK)
        worker->tracer.trace = trace;
    return leave(worker, result);
}

/* ---- Joining */

static void disown_arenas(struct fork_guard *guard)
{
    arenas_disown(&CONTAINER_OF(guard, lw_worker, arenas_guard)->arenas);
}

static bool is_pushed(const Pb__Job *spec, size_t variable)
{
    return variable < spec->n_variables && (spec->variables[variable]->kind == VARIABLE_TRAINED ||
                                            spec->variables[variable]->kind == VARIABLE_AVERAGED);
}

/* Of other variables, memory may never be touched. */
static void make_pushed_huge(const lw_worker *worker)
{
    const Pb__Job *spec = &worker->declaration.spec;
    const struct arenas *arenas = &worker->arenas;
    const struct extent *extents = worker->layout.variables;
    for (size_t first = 0, i = 0; i < spec->n_variables; i++) {
        if (!is_pushed(spec, i)) {
            first = i + 1;
        } else if (!is_pushed(spec, i + 1)) {
            size_t count = extents[i].offset + extents[i].count - extents[first].offset;
            arenas_make_huge(arenas, arenas->values + extents[first].offset, count);
            if (!worker->declaration.options.observer)
                arenas_make_huge(arenas, arenas->gradients + extents[first].offset, count);
        }
    }
}

static int create_arenas(lw_worker *worker)
{
    forks_hold();
    int result = arenas_create(&worker->arenas, worker->layout.arena_bytes, true, &worker->error);
    fork_guard_add(&worker->arenas_guard, disown_arenas);
    forks_allow();
    if (result == 0)
        make_pushed_huge(worker);
    return result;
}

static int embed(lw_worker *worker, const struct embedding *how)
{
    worker->embedded =
        embedded_start(how, &worker->log, worker->declaration.secret, &worker->error);
    if (!worker->embedded)
        return -1;
    return address_parse(&worker->embedded_address, embedded_address(worker->embedded),
                         &worker->error);
}

int lw_host_shard(lw_worker *worker, int index, int count, const char *listen,
                  const char *secret_file, int stores)
{
    struct address address;
    int result = enter(worker, __func__, DECLARING);
    if (result == LW_OK && (worker->embedded || index < 0 || index >= count || count > MAX_SHARDS))
        result = error_set(&worker->error,
                           "a worker hosts one shard, numbered from 0, of at most %d", MAX_SHARDS);
    if (result == LW_OK && listen)
        result = address_parse(&address, listen, &worker->error);
    struct embedding how = {(uint32_t)index, (uint32_t)count, listen ? &address : NULL, secret_file,
                            stores != 0};
    if (result == LW_OK && embed(worker, &how) < 0)
        result = LW_ESYSTEM;
    return leave(worker, result);
}

int lw_hosted_workers(lw_worker *worker)
{
    int result = enter(worker, __func__, DECLARING | JOINING | JOINED);
    if (result == LW_OK && worker->embedded)
        result = (int)embedded_workers(worker->embedded);
    return leave(worker, result);
}

static const struct address *shard_addresses(const lw_worker *worker)
{
    const struct address *named = worker->declaration.addresses;
    return named ? named : &worker->embedded_address;
}

static int start(lw_worker *worker)
{
    struct declaration *declaration = &worker->declaration;
    const lw_options *options = &declaration->options;
    struct error *error = &worker->error;
    if (layout_init(&worker->layout, &declaration->spec,
                    (uint32_t)max_u64(declaration->address_count, 1), error) < 0 ||
        create_arenas(worker) < 0)
        return LW_ENOMEM;
    worker->recent_sets =
        (struct row_set **)calloc(declaration->spec.n_tables + 1, sizeof(struct row_set *));
    if (!worker->recent_sets) {
        error_format(error, "out of memory");
        return LW_ENOMEM;
    }
    if (!declaration->addresses && !worker->embedded &&
        embed(worker, &(struct embedding){.count = 1, .stores = declaration->spec.n_tables > 0}) <
            0)
        return LW_ESYSTEM;
    worker->joiner = pthread_self();
    struct client_config config = {
        .spec = &declaration->spec,
        .layout = &worker->layout,
        .addresses = shard_addresses(worker),
        .values = worker->arenas.values,
        .gradients = worker->arenas.gradients,
        .initial = declaration->initial,
        .tunings = declaration->groups.tunings,
        .name = worker->name,
        .job = declaration->job,
        .seat = declaration->seat,
        .samples = (uint64_t)options->samples,
        .quorum = (uint32_t)options->workers,
        .place = declaration->place,
        .restart = options->restart != 0,
        .observer = options->observer != 0,
        .tcp_only = options->transport == LW_TCP || worker->arenas.fd < 0,
        .rdma = options->transport == LW_RDMA,
        .keeps_state = worker->keeps_state,
        .stores = worker->stores,
        .tracer =
            exchange_tracer_start(&worker->tracer, &declaration->spec, worker->layout.shard_count),
        .secret = declaration->secret,
        .log = &worker->log,
    };
    worker->driver = (struct driver){.lock = &worker->lock,
                                     .progress = &worker->progress,
                                     .arenas = &worker->arenas,
                                     .most_threads = declaration->io_threads};
    return driver_start(&worker->driver, config, error) < 0 ? LW_ESYSTEM : LW_OK;
}

int lw_join(lw_worker *worker)
{
    int result = enter(worker, "a second lw_join", DECLARING | JOINING | JOINED);
    if (result == LW_OK && worker->stage == JOINED) {
        error_format(&worker->error, "this worker has joined already");
        result = LW_EORDER;
    }
    if (result == LW_OK && worker->stage == DECLARING) {
        result = declaration_close(&worker->declaration, &worker->error);
        if (result == LW_OK)
            result = worker->failure = start(worker);
    }
    if (result < 0)
        return leave(worker, result);
    worker->stage = JOINING;
    uint64_t since_ns = 0;
    do
        result = client_join(worker->driver.client, &worker->error);
    while (wait_again(worker, &result, &since_ns));
    worker->joined_ns = monotonic_ns();
    if (result == LW_OK)
        worker->stage = JOINED;
    else if (result != LW_EAGAIN && result != LW_EORDER)
        worker->failure = result;
    return leave(worker, result);
}

/* ---- Steps */

static void note_own_time(lw_worker *worker, bool ending)
{
    if (!client_wants_own_time(worker->driver.client, ending))
        return;
    uint64_t age_ns = monotonic_ns() - worker->joined_ns; /* several threads may wait for longer */
    client_note_own_time(worker->driver.client,
                         age_ns - min_u64(age_ns, (uint64_t)worker->stats.wait_ns));
}

int lw_next_step(lw_worker *worker, lw_token *token)
{
    int result = enter(worker, __func__, JOINED);
    if (result == LW_OK && token)
        result = fill_sized(worker, token, NULL, 0);
    if (result < 0)
        return leave(worker, result);
    note_own_time(worker, true);
    lw_token whole = LW_TOKEN_INIT;
    uint64_t since_ns = 0;
    do
        result = client_next_step(worker->driver.client, &whole, &worker->error);
    while (wait_again(worker, &result, &since_ns));
    if (result >= 0 && token)
        fill_sized(worker, token, &whole, sizeof whole);
    return leave(worker, result);
}

int lw_pull(lw_worker *worker, int variable, float *value)
{
    int result = enter_with(worker, __func__, variable);
    if (result < 0)
        return leave(worker, result);
    uint64_t since_ns = 0;
    do
        result = client_pull(worker->driver.client, (uint32_t)variable, &worker->error);
    while (wait_again(worker, &result, &since_ns));
    leave(worker, result);
    const struct extent *extent = &worker->layout.variables[variable];
    const float *own = worker->arenas.values + extent->offset;
    if (result == LW_OK && value && value != own)
        memmove(value, own, extent->count * sizeof *value);
    return result;
}

int lw_ready(lw_worker *worker, int variable)
{
    int result = enter_with(worker, __func__, variable);
    if (result == LW_OK)
        result = client_is_ready(worker->driver.client, (uint32_t)variable);
    return leave(worker, result);
}

/* Brings the gradient into the arena, and returns whether it is finite. */
static bool take_gradient(const lw_worker *worker, int variable, const float *gradient)
{
    const struct kernels *kernels = kernels_best();
    const struct extent *extent = &worker->layout.variables[variable];
    float *own = worker->arenas.gradients + extent->offset;
    size_t bytes = extent->count * sizeof *own;
    if (gradient != own && (uintptr_t)gradient - (uintptr_t)own + bytes < 2 * bytes)
        gradient = memmove(own, gradient, bytes); /* they overlap */
    bool finite = true;
    for (uint64_t at = 0; at < extent->count; at += BLOCK_ELEMENTS) {
        size_t count = min_u64(extent->count - at, BLOCK_ELEMENTS);
        finite &= kernels->is_finite(gradient + at, count);
        if (gradient != own)
            memcpy(own + at, gradient + at, count * sizeof *own);
    }
    return finite;
}

int lw_push(lw_worker *worker, int variable, const float *gradient)
{
    int result = enter_with(worker, __func__, variable);
    if (result == LW_OK && !gradient)
        result = error_set(&worker->error, "the gradient is NULL; to abstain, leave the push out");
    if (result < 0)
        return leave(worker, result);
    uint64_t since_ns = 0;
    do
        result = client_begin_push(worker->driver.client, (uint32_t)variable, &worker->error);
    while (wait_again(worker, &result, &since_ns));
    if (result != LW_OK)
        return leave(worker, result);
    pthread_mutex_unlock(&worker->lock);
    bool finite = take_gradient(worker, variable, gradient);
    result = enter(worker, __func__, JOINED);
    if (result == LW_OK) {
        client_end_push(worker->driver.client, (uint32_t)variable, finite);
        note_own_time(worker, false);
    }
    return leave(worker, result);
}

int lw_drop_step(lw_worker *worker)
{
    int result = enter(worker, __func__, JOINED);
    if (result == LW_OK)
        result = client_drop_step(worker->driver.client, &worker->error);
    return leave(worker, result);
}

int lw_set_samples(lw_worker *worker, int64_t samples)
{
    int result = enter(worker, __func__, JOINED);
    if (result == LW_OK &&
        (samples < !spec_is_held(&worker->declaration.spec) || (uint64_t)samples > MAX_SAMPLES))
        result =
            error_set(&worker->error, "a step weighs 1 to 2^31 samples; for none, push nothing");
    if (result == LW_OK)
        result = client_set_samples(worker->driver.client, (uint64_t)samples, &worker->error);
    return leave(worker, result);
}

int lw_stale(lw_worker *worker)
{
    int result = enter(worker, __func__, JOINED);
    return leave(worker, result < 0 ? result : client_is_stale(worker->driver.client));
}

/* ---- Buffers and figures */

static float *buffer(lw_worker *worker, const char *call, int variable, bool gradient)
{
    float *found = NULL;
    if (enter_with(worker, call, variable) == LW_OK)
        found = (gradient ? worker->arenas.gradients : worker->arenas.values) +
                worker->layout.variables[variable].offset;
    leave(worker, LW_OK);
    return found;
}

float *lw_value(lw_worker *worker, int variable)
{
    return buffer(worker, __func__, variable, false);
}

float *lw_gradient(lw_worker *worker, int variable)
{
    return buffer(worker, __func__, variable, true);
}

size_t lw_arena_bytes(lw_worker *worker)
{
    size_t size = enter(worker, __func__, JOINED) == LW_OK ? worker->arenas.size_bytes : 0;
    leave(worker, LW_OK);
    return size;
}

const char *lw_embedded_address(lw_worker *worker)
{
    bool has_one = enter(worker, __func__, DECLARING | JOINED) == LW_OK && worker->embedded;
    leave(worker, LW_OK);
    return has_one ? worker->embedded_address.text : NULL;
}

const char *lw_error(lw_worker *worker)
{
    if (worker && is_inherited(worker))
        return "this worker belongs to the parent process; make a new one here";
    if (!worker)
        return "there is no worker: lw_create ran out of memory";
    pthread_mutex_lock(&worker->lock);
    struct error_copy **link = &worker->error_copies;
    while (*link && !pthread_equal((*link)->thread, pthread_self()))
        link = &(*link)->next;
    struct error_copy *copy = *link ? *link : (*link = calloc(1, sizeof **link));
    if (copy) {
        copy->thread = pthread_self();
        copy->error = worker->error;
    }
    pthread_mutex_unlock(&worker->lock);
    return copy ? copy->error.text : "out of memory";
}

static void gather_stats(lw_worker *worker)
{
    int64_t wait_ns = worker->stats.wait_ns;
    if (worker->driver.client)
        client_stats(worker->driver.client, &worker->stats);
    worker->stats.wait_ns = wait_ns;
    driver_count_bytes(&worker->driver, &worker->stats);
}

int lw_get_stats(lw_worker *worker, lw_stats *stats)
{
    int result = enter(worker, __func__, DECLARING | JOINING | JOINED | ABORTED);
    if (result == LW_OK) {
        gather_stats(worker);
        result = fill_sized(worker, stats, &worker->stats, sizeof worker->stats);
    }
    return leave(worker, result);
}

int lw_take_waits(lw_worker *worker, lw_waits *waits)
{
    int result = enter(worker, __func__, JOINED);
    if (result == LW_OK)
        result = fill_sized(worker, waits, NULL, 0);
    if (result == LW_OK) {
        lw_waits whole = LW_WAITS_INIT;
        client_take_waits(worker->driver.client, &whole);
        driver_take_waits(&worker->driver, &whole);
        fill_sized(worker, waits, &whole, sizeof whole);
    }
    return leave(worker, result);
}

/* ---- The end */

static void note_kept(lw_worker *worker)
{
    if (!worker->kept.text[0] && worker->driver.client)
        client_kept(worker->driver.client, &worker->kept);
}

static int take_leave(lw_worker *worker, const char *call, enum farewell farewell)
{
    int result = enter(worker, call, JOINED);
    if (result < 0)
        return leave(worker, result);
    uint64_t since_ns = 0;
    do
        result = client_leave(worker->driver.client, farewell, &worker->error);
    while (wait_again(worker, &result, &since_ns));
    if (result != LW_EAGAIN && result != LW_STORE)
        note_kept(worker);
    return leave(worker, result);
}

int lw_finish(lw_worker *worker)
{
    return take_leave(worker, __func__, FAREWELL_FINISH);
}

int lw_leave(lw_worker *worker)
{
    return take_leave(worker, __func__, FAREWELL_LEAVE);
}

void lw_abort(lw_worker *worker)
{
    if (!worker || is_inherited(worker))
        return;
    pthread_mutex_lock(&worker->lock);
    bool first = worker->stage != ABORTED;
    worker->stage = ABORTED;
    pthread_cond_broadcast(&worker->progress);
    if (first && worker->driver.client) {
        struct error ignored;
        while (client_leave(worker->driver.client, FAREWELL_HURRY, &ignored) == CLIENT_WAIT)
            wait_until(worker, 0);
        note_kept(worker);
        if (worker->kept.text[0] && shard_addresses(worker)->local)
            log_warning(&worker->log, "%s", worker->kept.text);
        gather_stats(worker);
        driver_stop(&worker->driver);
    }
    pthread_mutex_unlock(&worker->lock);
    if (first)
        embedded_stop(worker->embedded);
}

const char *lw_kept(lw_worker *worker)
{
    if (!worker || is_inherited(worker))
        return NULL;
    pthread_mutex_lock(&worker->lock);
    bool known = worker->kept.text[0];
    pthread_mutex_unlock(&worker->lock);
    return known ? worker->kept.text : NULL;
}

void lw_destroy(lw_worker *worker)
{
    if (!worker || is_inherited(worker))
        return;
    lw_abort(worker);
    forks_hold();
    fork_guard_remove(&worker->arenas_guard);
    arenas_free(&worker->arenas);
    forks_allow();
    for (struct error_copy *copy = worker->error_copies, *next = NULL; copy; copy = next) {
        next = copy->next;
        free(copy);
    }
    for (size_t i = 0; worker->recent_sets && i < worker->declaration.spec.n_tables; i++)
        row_set_release(worker->recent_sets[i]);
    free((void *)worker->recent_sets);
    pthread_mutex_destroy(&worker->rows_lock);
    layout_free(&worker->layout);
    declaration_free(&worker->declaration);
    pthread_cond_destroy(&worker->progress);
    pthread_mutex_destroy(&worker->lock);
    free(worker);
}

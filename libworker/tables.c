/* The public functions for tables. Whatever takes time in proportion to the keys happens without
 * the lock, which the I/O thread needs meanwhile. A second lock lets in one such call at a time. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "libworker/core/errands.h"
#include "libworker/handle.h"
#include "psd/optimizer/optimizer.h"

#define ROWS_UNDER_WAY (ROWS_VOID + 1) /* a later call is to take them */

struct row_call {
    lw_worker *worker;
    const char *name;
    enum errand_kind kind;
    uint32_t table;
    lw_bags bags;
    bool entered;
    uint64_t since_ns;
    struct errand *errand;
};

int lw_declare_table(lw_worker *worker, const char *name, const lw_table_options *options)
{
    int result = enter(worker, __func__, DECLARING);
    if (result == LW_OK)
        result = declaration_add_table(&worker->declaration, name, options, &worker->error);
    if (result >= 0)
        worker->keeps_state = true;
    return leave(worker, result);
}

static int check_table(lw_worker *worker, int table)
{
    if (table < 0 || (size_t)table >= worker->declaration.spec.n_tables)
        return error_set(&worker->error,
                         "there is no table %d; use a number that lw_declare_table returned",
                         table);
    return LW_OK;
}

int lw_table_group(lw_worker *worker, int table)
{
    int result = enter(worker, __func__, DECLARING | JOINING | JOINED);
    if (result == LW_OK && (result = check_table(worker, table)) == LW_OK)
        result = (int)worker->declaration.spec.tables[table]->group;
    return leave(worker, result);
}

/* ---- The parts of a call */

static lw_bags each_alone(int64_t count, const int64_t *keys)
{
    return (lw_bags){count, keys, count, NULL, NULL};
}

static int check_bags(const lw_bags *bags, const void *vectors, struct error *error)
{
    if (bags->count < 0 || bags->count > MAX_CALL_KEYS)
        return error_set(error, "a call takes 0 to 2^28 keys, not %" PRId64, bags->count);
    if ((bags->count > 0 && !bags->keys) || bags->bag_count < 0 ||
        (bags->bag_count > 0 && !vectors))
        return error_set(error, "the keys or the rows are NULL, or the count of bags is negative");
    if (!bags->offsets)
        return bags->bag_count == bags->count
                   ? 0
                   : error_set(
                         error,
                         "without offsets, each key is a bag, so the two counts must be equal");
    bool rises = bags->bag_count > 0 ? bags->offsets[0] == 0 : bags->count == 0;
    for (int64_t i = 0; i < bags->bag_count; i++)
        rises &= bags->offsets[i] <= (i + 1 < bags->bag_count ? bags->offsets[i + 1] : bags->count);
    return rises ? 0
                 : error_set(
                       error,
                       "the offsets must start at 0, never fall, and not exceed the count of keys");
}

/* Takes both locks, as enter() does one. end_call() follows in any case. */
static int begin_call(struct row_call *call, int table, const void *vectors)
{
    lw_worker *worker = call->worker;
    call->entered = worker && !is_inherited(worker);
    if (call->entered)
        pthread_mutex_lock(&worker->rows_lock);
    struct error fault;
    bool wrong = check_bags(&call->bags, vectors, &fault) < 0;
    int result = enter(worker, call->name, JOINED);
    if (result < 0 || check_table(worker, table) < 0)
        return result < 0 ? result : LW_EINVAL;
    if (wrong)
        return error_set(&worker->error, "%s: %s", call->name, fault.text);
    call->table = (uint32_t)table;
    do
        result = client_allow_rows(worker->driver.client, &call->kind, &worker->error);
    while (wait_again(worker, &result, &call->since_ns));
    return result;
}

static int end_call(struct row_call *call, int result)
{
    if (call->errand)
        errand_release(call->errand, result != LW_EAGAIN && result != ROWS_UNDER_WAY);
    leave(call->worker, result);
    if (call->entered)
        pthread_mutex_unlock(&call->worker->rows_lock);
    return result == ROWS_VOID || result == ROWS_UNDER_WAY ? LW_OK : result;
}

/* Between these two the call holds only the second lock, and the worker may abort. */
static void step_out(const struct row_call *call)
{
    leave(call->worker, LW_OK);
}

static int step_in(const struct row_call *call)
{
    return enter(call->worker, call->name, JOINED);
}

/* A push mostly has the keys of its table's last pull. */
static void remember_set(const struct row_call *call)
{
    struct row_set **recent = &call->worker->recent_sets[call->table];
    row_set_release(*recent);
    *recent = row_set_hold(call->errand->set);
}

static int make_errand(struct row_call *call)
{
    lw_worker *worker = call->worker;
    struct routes routes = *client_routes(worker->driver.client);
    struct row_set *set = worker->recent_sets[call->table];
    uint32_t count = (uint32_t)call->bags.count;
    if (set && set->membership == routes.membership && row_set_is_of(set, call->bags.keys, count)) {
        row_set_hold(set);
    } else {
        step_out(call);
        set =
            row_set_create(&worker->declaration.spec, call->table, &routes, call->bags.keys, count);
        int result = step_in(call);
        if (result < 0) {
            row_set_release(set);
            return result;
        }
    }
    int result =
        client_make_errand(worker->driver.client, call->kind, set, &call->errand, &worker->error);
    row_set_release(set);
    return result;
}

static int find_or_begin_lookup(struct row_call *call)
{
    struct client *client = call->worker->driver.client;
    if (call->kind != ERRAND_AHEAD)
        call->errand = client_find_errand(client, call->table, call->bags.keys,
                                          (uint32_t)call->bags.count, false);
    if (call->errand)
        return LW_OK;
    int result = make_errand(call);
    return result == LW_OK ? client_begin_errand(client, call->errand, true, &call->worker->error)
                           : result;
}

static int await_errand(struct row_call *call)
{
    lw_worker *worker = call->worker;
    int result;
    do
        result =
            client_await_errand(worker->driver.client, call->errand, call->kind, &worker->error);
    while (wait_again(worker, &result, &call->since_ns));
    struct errand *errand = call->errand;
    bool is_unproven = errand->awaited_keys && (result == LW_OK || result == LW_EFULL);
    errand->awaited_keys = result == LW_EAGAIN ? call->bags.keys : NULL;
    if (is_unproven && !row_set_is_of(errand->set, call->bags.keys, (uint32_t)call->bags.count)) {
        error_format(&worker->error, "the keys have changed since the last try; repeat the call");
        return LW_EAGAIN;
    }
    return result;
}

static size_t width_of(const struct row_call *call)
{
    return call->worker->declaration.spec.tables[call->table]->width;
}

/* ---- Lookups */

static int pull(struct row_call call, int table, float *out)
{
    int result = begin_call(&call, table, out);
    if (result == LW_OK)
        result = find_or_begin_lookup(&call);
    if (result == LW_OK)
        result = await_errand(&call);
    if (result == ROWS_VOID && call.bags.bag_count > 0)
        memset(out, 0, (size_t)call.bags.bag_count * width_of(&call) * sizeof *out);
    if (call.errand && (result == LW_OK || result == LW_EFULL)) {
        step_out(&call);
        remember_set(&call);
        row_set_spread(call.errand->set, &call.bags, call.errand->rows, out);
        pthread_mutex_lock(&call.worker->lock);
    }
    return end_call(&call, result);
}

int lw_pull_rows(lw_worker *worker, int table, int64_t count, const int64_t *keys, float *rows)
{
    return pull((struct row_call){worker, __func__, ERRAND_PULL, .bags = each_alone(count, keys)},
                table, rows);
}

int lw_peek_rows(lw_worker *worker, int table, int64_t count, const int64_t *keys, float *rows)
{
    return pull((struct row_call){worker, __func__, ERRAND_PEEK, .bags = each_alone(count, keys)},
                table, rows);
}

static lw_bags bags_or_fault(const lw_bags *bags)
{
    return bags ? *bags : each_alone(1, NULL);
}

int lw_pull_bags(lw_worker *worker, int table, const lw_bags *bags, float *sums)
{
    return pull((struct row_call){worker, __func__, ERRAND_PULL, .bags = bags_or_fault(bags)},
                table, sums);
}

int lw_prefetch_rows(lw_worker *worker, int table, int64_t count, const int64_t *keys, int ahead)
{
    struct row_call call = {worker, __func__, ahead ? ERRAND_AHEAD : ERRAND_PULL,
                            .bags = each_alone(count, keys)};
    int result = begin_call(&call, table, keys);
    if (result == LW_OK && (ahead < 0 || ahead > 1))
        result = error_set(&worker->error, "rows can be fetched 0 or 1 steps ahead, not %d", ahead);
    if (result == LW_OK)
        result = find_or_begin_lookup(&call);
    return end_call(&call, result == LW_OK ? ROWS_UNDER_WAY : result);
}

/* ---- Pushes */

static int fill_and_begin(struct row_call *call, const float *in)
{
    int result = make_errand(call);
    if (result != LW_OK)
        return result;
    const struct row_set *set = call->errand->set;
    float *rows = call->errand->rows;
    step_out(call);
    if (call->kind == ERRAND_SET)
        row_set_assign(set, in, rows);
    else
        row_set_collect(set, &call->bags, in, rows);
    bool finite = kernels_best()->is_finite(rows, (size_t)set->count * set->width);
    result = step_in(call);
    return result < 0 ? result
                      : client_begin_errand(call->worker->driver.client, call->errand, finite,
                                            &call->worker->error);
}

static int push(struct row_call call, int table, const float *gradients)
{
    int result = begin_call(&call, table, gradients);
    return end_call(&call, result == LW_OK ? fill_and_begin(&call, gradients) : result);
}

int lw_push_rows(lw_worker *worker, int table, int64_t count, const int64_t *keys,
                 const float *gradients)
{
    return push((struct row_call){worker, __func__, ERRAND_PUSH, .bags = each_alone(count, keys)},
                table, gradients);
}

int lw_push_bags(lw_worker *worker, int table, const lw_bags *bags, const float *gradients)
{
    return push((struct row_call){worker, __func__, ERRAND_PUSH, .bags = bags_or_fault(bags)},
                table, gradients);
}

int lw_set_rows(lw_worker *worker, int table, int64_t count, const int64_t *keys, const float *rows)
{
    struct row_call call = {worker, __func__, ERRAND_SET, .bags = each_alone(count, keys)};
    int result = begin_call(&call, table, rows);
    if (result == LW_OK)
        call.errand =
            client_find_errand(worker->driver.client, call.table, keys, (uint32_t)count, true);
    if (result == LW_OK && !call.errand)
        result = fill_and_begin(&call, rows);
    return end_call(&call, result == LW_OK ? await_errand(&call) : result);
}

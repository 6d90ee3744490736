/* The public functions for optimizer state. Large copies and checks happen without the lock, which
 * the I/O thread needs for its heartbeats. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "libworker/core/transfers.h"
#include "libworker/handle.h"

#define MAX_ARRAYS 3

/* One call. */
struct request {
    const char *call;
    struct transfer *shape;
    const float *from[MAX_ARRAYS]; /* the arrays of a put, */
    unsigned squares;              /* and which of them cannot be negative, or MAX_ARRAYS */
    uint64_t since_ns;
};

static const Pb__Variable *variable_of(const lw_worker *worker, const struct request *request)
{
    return worker->declaration.spec.variables[request->shape->variable];
}

static size_t array_bytes(const struct transfer *transfer)
{
    return transfer->elements * sizeof(float);
}

/* Makes the transfer, with a checked copy of what is to be put. */
static int prepare(const lw_worker *worker, const struct request *request, struct transfer **made,
                   struct error *error)
{
    const char *name = variable_of(worker, request)->name;
    struct transfer *transfer = *made = transfer_create(request->shape);
    if (!transfer) {
        error_format(error, "out of memory for the optimizer state of '%s'", name);
        return LW_ENOMEM;
    }
    for (unsigned i = 0; i < MAX_ARRAYS && request->from[i]; i++) {
        const float *array =
            memcpy(transfer_array(transfer, i), request->from[i], array_bytes(transfer));
        for (uint64_t k = 0; k < transfer->elements; k++) {
            if (!isfinite(array[k]))
                return error_set(error, "the %s given for '%s' is not finite",
                                 i < transfer->has_value ? "value" : "optimizer state", name);
            if (array[k] < 0 && i == request->squares)
                return error_set(error, "the sum or average of squares given for '%s' is negative",
                                 name);
        }
    }
    return LW_OK;
}

/* Whether the transfer, which an earlier call may have begun and given up, is the one asked for. */
static bool fulfils(struct transfer *transfer, const struct request *request)
{
    const struct transfer *shape = request->shape;
    bool same = !shape->put ||
                (transfer->has_value == shape->has_value &&
                 transfer->has_state == shape->has_state && transfer->updates == shape->updates);
    for (unsigned i = 0; same && i < MAX_ARRAYS && request->from[i]; i++)
        same = memcmp(transfer_array(transfer, i), request->from[i], array_bytes(transfer)) == 0;
    return same;
}

/* Begins *fresh, if there is one, as soon as that is possible. Returns LW_OK when the variable has
 * no transfer under way. */
static int await_end(lw_worker *worker, struct request *request, struct transfer **fresh,
                     struct transfer **ended)
{
    int result = enter(worker, request->call, JOINED);
    while (result == LW_OK) {
        do
            result = client_await_transfer(worker->driver.client, request->shape->variable,
                                           request->shape->put, ended, &worker->error);
        while (wait_again(worker, &result, &request->since_ns));
        if (result != LW_OK || *ended || !*fresh)
            break;
        client_begin_transfer(worker->driver.client, *fresh);
        *fresh = NULL;
    }
    return leave(worker, result);
}

/* Without the lock. After LW_OK, *ended is the caller's. */
static int carry_out(lw_worker *worker, struct request *request, struct transfer **ended)
{
    struct transfer *fresh = NULL;
    int result = LW_OK;
    while (result == LW_OK && (result = await_end(worker, request, &fresh, ended)) == LW_OK &&
           !(*ended && fulfils(*ended, request))) {
        free(*ended);
        *ended = NULL;
        struct error error;
        if (!fresh && (result = prepare(worker, request, &fresh, &error)) < 0) {
            pthread_mutex_lock(&worker->lock);
            worker->error = error;
            pthread_mutex_unlock(&worker->lock);
        }
    }
    free(fresh);
    return result;
}

/* Adds the optimizer's arrays to the request's shape. */
static int add_state(lw_worker *worker, const struct request *request)
{
    const Pb__Variable *variable = variable_of(worker, request);
    if (variable->kind != VARIABLE_TRAINED)
        return error_set(&worker->error, "'%s' is not trained, so it has no optimizer state",
                         variable->name);
    request->shape->has_state = true;
    request->shape->array_count +=
        spec_updater(&worker->declaration.spec, request->shape->variable).arrays;
    return LW_OK;
}

static struct transfer shape_of(const lw_worker *worker, int variable)
{
    return (struct transfer){.variable = (uint32_t)variable,
                             .elements = worker->layout.variables[variable].count};
}

int lw_keep_state(lw_worker *worker)
{
    int result = enter(worker, __func__, DECLARING);
    if (result == LW_OK)
        worker->keeps_state = true;
    return leave(worker, result);
}

int lw_will_store(lw_worker *worker)
{
    int result = enter(worker, __func__, DECLARING);
    if (result == LW_OK)
        worker->keeps_state = worker->stores = true;
    return leave(worker, result);
}

int lw_get_state(lw_worker *worker, int variable, float *first, float *second, int64_t *updates)
{
    int result = enter_with(worker, __func__, variable);
    if (result < 0)
        return leave(worker, result);
    struct transfer shape = shape_of(worker, variable), *got = NULL;
    struct request request = {.call = __func__, .shape = &shape};
    result = leave(worker, add_state(worker, &request));
    if (result != LW_OK || (result = carry_out(worker, &request, &got)) != LW_OK)
        return result;
    if (first && got->array_count > 0)
        memcpy(first, transfer_array(got, 0), array_bytes(got));
    if (second && got->array_count > 1)
        memcpy(second, transfer_array(got, 1), array_bytes(got));
    if (updates)
        *updates = (int64_t)got->updates;
    free(got);
    return LW_OK;
}

static int add_given_state(lw_worker *worker, struct request *request, const float *first,
                           const float *second, int64_t updates)
{
    struct updater updater = spec_updater(&worker->declaration.spec, request->shape->variable);
    unsigned at = request->shape->array_count;
    if (add_state(worker, request) < 0)
        return LW_EINVAL;
    if (updater.arrays > 1 && !second)
        return error_set(&worker->error, "this optimizer's state has a second array; give both");
    if ((uint64_t)updates >= MAX_COUNTER / 2)
        return error_set(&worker->error, "the count of updates must be from 0 to 2^61 - 1");
    request->shape->updates = (uint64_t)updates;
    request->from[at] = updater.arrays > 0 ? first : NULL;
    request->from[at + 1] = updater.arrays > 1 ? second : NULL;
    if (updater.kind != OPTIMIZER_SGD)
        request->squares = at + (updater.kind == OPTIMIZER_ADAM || updater.kind == OPTIMIZER_ADAMW);
    return LW_OK;
}

int lw_set_state(lw_worker *worker, int variable, const float *value, const float *first,
                 const float *second, int64_t updates)
{
    int result = enter_with(worker, __func__, variable);
    if (result < 0)
        return leave(worker, result);
    struct transfer shape = shape_of(worker, variable), *put = NULL;
    struct request request = {
        .call = __func__, .shape = &shape, .from = {value}, .squares = MAX_ARRAYS};
    shape.put = true;
    shape.array_count = shape.has_value = value != NULL;
    if (first)
        result = add_given_state(worker, &request, first, second, updates);
    else if (!value)
        result = error_set(&worker->error, "there is nothing to set; give a value, state or both");
    if (leave(worker, result) == LW_OK)
        result = carry_out(worker, &request, &put);
    free(put);
    return result;
}

/* The public functions for a state that the workers hold. */
#include "libworker/core/uploader.h"
#include "libworker/handle.h"

int lw_store(lw_worker *worker, const float *const *values, const void *rest, size_t rest_bytes)
{
    int result = enter(worker, __func__, JOINED);
    if (result == LW_OK && (!values || (rest_bytes > 0 && !rest)))
        result = error_set(&worker->error,
                           "lw_store needs a pointer for each variable, and the rest's bytes");
    uint64_t since_ns = 0;
    if (result == LW_OK) {
        do
            result = client_await_upload(worker->driver.client, &worker->error);
        while (wait_again(worker, &result, &since_ns));
    }
    lw_stats stats = {0};
    if (result == LW_OK)
        client_stats(worker->driver.client, &stats);
    if (leave(worker, result) != LW_OK)
        return result;

    /* The I/O thread needs the lock for its heartbeats, and may change the job's terms. */
    struct error error;
    Pb__Job spec = PB__JOB__INIT;
    spec.n_variables = worker->declaration.spec.n_variables;
    spec.variables = worker->declaration.spec.variables;
    spec.n_optimizers = worker->declaration.spec.n_optimizers;
    spec.optimizers = worker->declaration.spec.optimizers;
    spec.upload = net_entropy();
    struct upload *upload =
        upload_create(&spec, (uint32_t)stats.shards, values, rest, rest_bytes, &error);
    result = enter(worker, __func__, JOINED);
    if (result == LW_OK && !upload) {
        worker->error = error;
        result = LW_ENOMEM;
    }
    if (result == LW_OK)
        client_begin_upload(worker->driver.client, upload);
    else
        upload_free(upload);
    return leave(worker, result);
}

int64_t lw_load(lw_worker *worker, int variable, void *to)
{
    int64_t result = enter(worker, __func__, JOINED);
    if (result == LW_OK && variable != LW_REST)
        result = declaration_check_variable(&worker->declaration, variable, &worker->error);
    if (result == LW_OK)
        result = client_load(worker->driver.client, variable, to, &worker->error);
    leave(worker, LW_OK);
    return result;
}

int lw_hold(lw_worker *worker)
{
    int result = enter(worker, __func__, JOINED);
    if (result == LW_OK)
        result = client_hold(worker->driver.client, &worker->error);
    return leave(worker, result);
}

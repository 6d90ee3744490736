/* The public functions for collectives. */
#include <string.h>

#include "libworker/core/comms.h"
#include "libworker/handle.h"

_Static_assert((int)LW_I64 == ELEMENT_I64 && (int)LW_U8 == ELEMENT_U8 &&
                   (int)LW_XOR == REDUCE_XOR && (int)LW_MEAN == REDUCE_MEAN,
               "the public numbers are those of the protocol");

int lw_set_rank(lw_worker *worker, uint64_t world, int rank, int size)
{
    int result = enter(worker, __func__, DECLARING);
    if (result == LW_OK)
        result = declaration_set_seat(&worker->declaration, world, rank, size, &worker->error);
    return leave(worker, result);
}

int lw_add_comm(lw_worker *worker, const int *ranks, int count, int64_t tag)
{
    int result = enter(worker, __func__, JOINED);
    if (result == LW_OK)
        result = client_add_comm(worker->driver.client, ranks, count, tag, &worker->error);
    return leave(worker, result);
}

/* What a rank gives to itself needs no shard. */
static void copy_own_part(const struct order *order, struct seat seat)
{
    size_t width = element_bytes(order->type), from = 0, to = 0;
    size_t count = seat.size == 1 ? (size_t)order->count : 0;
    if (order->kind == CALL_ALL_TO_ALL) {
        for (uint32_t i = 0; i < seat.rank; i++) {
            from += (size_t)order->in_counts[i];
            to += (size_t)order->out_counts[i];
        }
        count = (size_t)order->in_counts[seat.rank];
    }
    if (count > 0 && order->in && order->out && order->in != order->out)
        memmove((char *)order->out + to * width, (const char *)order->in + from * width,
                count * width);
}

static int64_t begin(lw_worker *worker, const char *call, const struct order *order)
{
    struct seat seat = {0};
    int64_t result = enter(worker, call, JOINED);
    if (result == LW_OK)
        result = client_begin_call(worker->driver.client, order, &seat, &worker->error);
    leave(worker, LW_OK);
    if (result > 0)
        copy_own_part(order, seat);
    return result;
}

int64_t lw_all_reduce(lw_worker *worker, int comm, const void *in, void *out, int64_t count,
                      int type, int reduction)
{
    return begin(worker, __func__,
                 &(struct order){CALL_ALL_REDUCE, comm, type, reduction, .in = in, .out = out,
                                 .count = count});
}

int64_t lw_reduce(lw_worker *worker, int comm, const void *in, void *out, int64_t count, int type,
                  int reduction, int root)
{
    return begin(worker, __func__,
                 &(struct order){CALL_REDUCE, comm, type, reduction, root, .in = in, .out = out,
                                 .count = count});
}

int64_t lw_reduce_scatter(lw_worker *worker, int comm, const void *in, void *out, int64_t count,
                          int type, int reduction)
{
    return begin(worker, __func__,
                 &(struct order){CALL_REDUCE_SCATTER, comm, type, reduction, .in = in, .out = out,
                                 .count = count});
}

int64_t lw_all_gather(lw_worker *worker, int comm, const void *in, void *out, int64_t count,
                      int type)
{
    return begin(
        worker, __func__,
        &(struct order){CALL_ALL_GATHER, comm, type, .in = in, .out = out, .count = count});
}

int64_t lw_broadcast(lw_worker *worker, int comm, void *data, int64_t count, int type, int root)
{
    return begin(worker, __func__,
                 &(struct order){CALL_BROADCAST, comm, type, .root = root, .in = data, .out = data,
                                 .count = count});
}

int64_t lw_all_to_all(lw_worker *worker, int comm, const void *in, const int64_t *in_counts,
                      void *out, const int64_t *out_counts, int type)
{
    return begin(worker, __func__,
                 &(struct order){CALL_ALL_TO_ALL, comm, type, .in = in, .out = out,
                                 .in_counts = in_counts, .out_counts = out_counts});
}

int64_t lw_send(lw_worker *worker, int comm, const void *in, int64_t count, int type, int to,
                int tag)
{
    return begin(
        worker, __func__,
        &(struct order){CALL_SEND, comm, type, .root = to, .tag = tag, .in = in, .count = count});
}

int64_t lw_receive(lw_worker *worker, int comm, void *out, int64_t count, int type, int from,
                   int tag)
{
    return begin(worker, __func__,
                 &(struct order){CALL_RECEIVE, comm, type, .root = from, .tag = tag, .out = out,
                                 .count = count});
}

int64_t lw_barrier(lw_worker *worker, int comm)
{
    return begin(worker, __func__, &(struct order){CALL_BARRIER, .comm = comm});
}

int lw_wait(lw_worker *worker, int64_t call)
{
    int result = enter(worker, __func__, JOINED);
    if (result < 0 || call < 0)
        return leave(worker, result < 0 ? result : (int)call);
    bool joiner = pthread_equal(pthread_self(), worker->joiner);
    uint64_t since_ns = 0;
    do
        result = client_await_call(worker->driver.client, call, joiner, &worker->error);
    while (wait_again(worker, &result, &since_ns));
    return leave(worker, result);
}

int lw_test(lw_worker *worker, int64_t call)
{
    int result = enter(worker, __func__, JOINED);
    if (result == LW_OK)
        result = client_test_call(worker->driver.client, call, &worker->error);
    return leave(worker, result);
}

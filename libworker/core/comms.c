#include "libworker/core/comms.h"

#include <inttypes.h>
#include <stdlib.h>

static uint64_t mix(uint64_t hash, uint64_t number)
{
    hash ^= number;
    return random_next(&hash);
}

uint64_t comm_stream(const struct comm *comm, uint32_t from, uint32_t to, uint64_t tag)
{
    return mix(mix(comm->id, (uint64_t)from << 32 | to), tag);
}

static struct comm *add_comm(struct comms *comms, uint32_t listed)
{
    struct comm **all = reallocarray(comms->all, comms->count + 1, sizeof(struct comm *));
    comms->all = all ? all : comms->all;
    struct comm *comm = all ? calloc(1, sizeof *comm + listed * sizeof(uint32_t)) : NULL;
    if (comm)
        all[comms->count++] = comm;
    return comm;
}

bool comms_init(struct comms *comms)
{
    struct comm *all = add_comm(comms, 0);
    if (all)
        *all = (struct comm){.rank = comms->config->seat.rank, .size = comms->config->seat.size};
    return all != NULL;
}

void comms_free(struct comms *comms)
{
    while (comms->count > 0)
        free(comms->all[--comms->count]);
    free(comms->all);
}

int comms_add(struct comms *comms, const int *ranks, int count, int64_t tag, struct error *error)
{
    struct seat seat = comms->config->seat;
    bool listed[MAX_WORKERS] = {0};
    uint64_t id = mix(0, (uint64_t)tag);
    if (!seat.world)
        return error_set(error, "only fixed ranks have subgroups; call lw_set_rank before lw_join");
    for (int i = 0; ranks && i < count; i++) {
        if ((unsigned)ranks[i] >= seat.size || listed[ranks[i]])
            return error_set(error,
                             "a subgroup lists ranks from 0 to %u, each once, and this one has %d",
                             seat.size - 1, ranks[i]);
        listed[ranks[i]] = true;
        id = mix(id, (uint64_t)ranks[i]);
    }
    if (!ranks || !listed[seat.rank])
        return error_set(error, "rank %u is not in this subgroup; only its members add it",
                         seat.rank);
    struct comm *comm = add_comm(comms, (uint32_t)count);
    if (!comm) {
        error_format(error, "out of memory");
        return LW_ENOMEM;
    }
    *comm = (struct comm){id | 1, .size = (uint32_t)count};
    for (uint32_t i = 0; i < comm->size; i++) {
        comm->ranks[i] = (uint32_t)ranks[i];
        comm->rank = comm->ranks[i] == seat.rank ? i : comm->rank;
    }
    return (int)comms->count - 1;
}

/* Newcomers know no earlier calls, so all count from their step. */
void comms_begin_step(struct comms *comms, const Pb__Token *token)
{
    struct comm *roster = comms->all[0];
    *roster = (struct comm){0, token->newcomers ? 0 : roster->calls, token->rank, token->world};
}

/* ---- Orders */

static int check_buffers(const struct order *order, const struct comm *comm, struct error *error)
{
    bool is_root = order->root == (int)comm->rank, needs_in = true, needs_out = true;
    uint64_t in_count = (uint64_t)order->count, out_count = in_count;
    if (order->kind == CALL_ALL_TO_ALL) {
        if (!order->in_counts || !order->out_counts)
            return error_set(error, "an all_to_all needs a count for each rank, both ways");
        for (uint32_t i = 0; i < comm->size; i++) {
            if ((uint64_t)order->in_counts[i] > MAX_ELEMENTS ||
                (uint64_t)order->out_counts[i] > MAX_ELEMENTS)
                return error_set(error, "a count must be from 0 to 2^38");
            in_count += (uint64_t)order->in_counts[i];
            out_count += (uint64_t)order->out_counts[i];
        }
        if (order->in_counts[comm->rank] != order->out_counts[comm->rank])
            return error_set(error,
                             "this rank sends itself %" PRId64 " elements, and expects %" PRId64,
                             order->in_counts[comm->rank], order->out_counts[comm->rank]);
    }
    needs_in = order->kind == CALL_BROADCAST ? is_root : order->kind != CALL_RECEIVE;
    needs_out = order->kind == CALL_REDUCE
                    ? is_root
                    : order->kind != CALL_SEND && order->kind != CALL_BROADCAST;
    if ((needs_in && in_count > 0 && !order->in) || (needs_out && out_count > 0 && !order->out))
        return error_set(error, "a buffer of this call is NULL");
    return 0;
}

int comms_check(const struct comms *comms, const struct order *order, struct seat *seat,
                struct error *error)
{
    Pb__Call what = {.kind = order->kind,
                     .type = (uint32_t)order->type,
                     .reduction = (uint32_t)order->reduction,
                     .count = (uint64_t)order->count};
    if (!comms->config->layout->staging_slots)
        return error_set(error, "this job's variables are on the shards, so it has no collectives; "
                                "use lw_set_rank, or variables that are LW_HELD");
    if ((unsigned)order->comm >= comms->count)
        return error_set(error,
                         "there is no communicator %d; use LW_ALL, or what lw_add_comm returned",
                         order->comm);
    const struct comm *comm = comms->all[order->comm];
    if (!comms->config->seat.world && order->kind != CALL_ALL_REDUCE &&
        order->kind != CALL_BROADCAST && order->kind != CALL_BARRIER)
        return error_set(
            error,
            "a roster has only all-reduce, broadcast and barrier; the rest needs fixed ranks");
    if ((unsigned)order->root >= comm->size)
        return error_set(error, "there is no rank %d among %u", order->root, comm->size);
    if (call_is_pairwise(&what) && order->root == (int)comm->rank)
        return error_set(error, "rank %d cannot send to itself", order->root);
    *seat = (struct seat){comms->config->seat.world, comm->rank, comm->size};
    return call_check(&what, error) < 0 ? LW_EINVAL : check_buffers(order, comm, error);
}

Pb__Call comms_number_call(struct comms *comms, const struct order *order, uint64_t step)
{
    struct comm *comm = comms->all[order->comm];
    Pb__Call what = PB__CALL__INIT;
    what.kind = order->kind;
    what.type = (uint32_t)order->type;
    what.reduction = (uint32_t)order->reduction;
    what.count = (uint64_t)order->count;
    what.comm = (uint32_t)order->comm;
    what.root = comm_world_rank(comm, order->root);
    what.number = call_is_pairwise(&what) ? 0 : comm->calls++;
    what.step = step;
    return what;
}

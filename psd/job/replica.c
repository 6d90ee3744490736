#include "psd/job/replica.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "psd/job/budget.h"
#include "psd/job/queue_copy.h"
#include "psd/lane/mirror.h"

#define CROWDED_REASON                                                                             \
    "a copy does not fit beside its tables' rows; raise its --max-memory, or give it a "           \
    "--table-dir"

/* The feed that stays on the shard's thread. */
struct inlet {
    struct replica *replica;
    LIST_ENTRY(inlet) link;
    struct channel *channel;
};

/* ---- On the lanes' threads. Each of these functions touches only its `struct call`. */

struct call {
    void (*run)(struct call *call);
    struct replica *replica;
    uint32_t lane;
    struct mirror **mirror;

    struct channel *channel;
    const void *given;
    uint64_t number;
    bool flag;
};

static uint32_t thread_of(const struct call *call)
{
    return call->lane % call->replica->env->config->lane_count;
}

static void run_call(void *call)
{
    ((struct call *)call)->run(call);
}

static bool on_lane(struct replica *replica, uint32_t lane, struct call call)
{
    struct shard_host *host = replica->env->config->host;
    call.replica = replica;
    call.lane = lane;
    call.mirror = &replica->heritage.mirrors[lane];
    host->on_lane(host, thread_of(&call), run_call, &call);
    return call.flag;
}

/* Returns whether each has set the flag. */
static bool on_each(struct replica *replica, struct call call)
{
    bool all = true;
    for (uint32_t lane = 0; lane < replica->lane_count; lane++)
        all &= on_lane(replica, lane, call);
    return all;
}

static void create_mirror(struct call *call)
{
    const struct heritage *heritage = &call->replica->heritage;
    *call->mirror = mirror_create(heritage->live,
                                  heritage->shelves ? heritage->shelves->each[call->lane] : NULL,
                                  call->lane, call->replica->lane_count);
    call->flag = *call->mirror != NULL;
}

static void destroy_mirror(struct call *call)
{
    mirror_destroy(*call->mirror);
    *call->mirror = NULL;
}

static void destroy_values(struct call *call)
{
    tensors_destroy(call->replica->heritage.live);
    shelves_destroy(call->replica->heritage.shelves);
}

static struct channel *move(const struct call *call)
{
    struct shard_host *host = call->replica->env->config->host;
    return host->move(host, thread_of(call), call->channel);
}

static void add_feed(struct call *call)
{
    struct channel *channel = move(call);
    call->flag = channel && mirror_accept(*call->mirror, channel, call->given);
}

static void add_reader(struct call *call)
{
    struct channel *channel = move(call);
    call->flag = channel && mirror_link(*call->mirror, channel);
}

static void begin(struct call *call)
{
    mirror_begin(*call->mirror);
}

static void close_mirror(struct call *call)
{
    call->flag = mirror_close(*call->mirror);
}

static void tick(struct call *call)
{
    mirror_tick(*call->mirror, call->number,
                data_timeout_ms(call->replica->env->config->timeout_ms));
}

/* ---- The token queue */

static struct channel *see_off(struct inlet *inlet)
{
    struct channel *channel = inlet->channel;
    LIST_REMOVE(inlet, link);
    free(inlet);
    return channel;
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct inlet *inlet = owner;
    struct heritage *heritage = &inlet->replica->heritage;
    if (frame->type == MESSAGE_HEARTBEAT)
        return 0;
    if (frame->type != MESSAGE_COPY_QUEUE)
        return frame_unexpected(frame, error);
    Pb__Queue *queue = pb__queue__unpack(NULL, frame->payload_size, frame->payload);
    if (queue_copy_check(queue, error) < 0) {
        message_free(queue);
        return -1;
    }
    message_free(heritage->queue);
    heritage->queue = queue;
    channel_send(inlet->channel, &((Pb__Kept)PB__KEPT__INIT).base);
    return 0;
}

static void lose(void *owner, enum loss loss, const char *reason)
{
    struct replica *replica = ((struct inlet *)owner)->replica;
    see_off(owner);
    replica->over |= loss == LOSS_REFUSED && strcmp(reason, CLOSED_REASON) == 0;
    if (replica->over)
        replica->env->config->host->wake(replica->env->config->host);
}

static void close_inlets(struct replica *replica)
{
    for (struct inlet *inlet = LIST_FIRST(&replica->inlets), *next; inlet; inlet = next) {
        next = LIST_NEXT(inlet, link);
        channel_close(see_off(inlet));
    }
    budget_count_connections(replica->env->budget, -(int)replica->feed_count);
    replica->feed_count = 0;
}

/* ---- Connections */

static void end_handover(struct channel *channel, bool taken)
{
    if (taken)
        channel_close(channel);
    else
        channel_refuse(channel, false, "psd is out of memory or descriptors");
}

void replica_accept(struct replica *replica, struct channel *channel, const Pb__Feed *feed)
{
    static const struct channel_handler handler = {.receive = receive, .lost = lose};
    if (feed->lane >= replica->lane_count || feed->sections.len != TABLE_SECTIONS / 8) {
        channel_refuse(channel, false, "that feed makes no sense");
        return;
    }
    replica->feed_count++;
    budget_count_connections(replica->env->budget, 1);
    struct inlet *inlet = feed->of_queue ? malloc(sizeof *inlet) : NULL;
    if (!inlet) {
        end_handover(channel, !feed->of_queue && on_lane(replica, feed->lane,
                                                         (struct call){add_feed, .channel = channel,
                                                                       .given = feed}));
        return;
    }
    *inlet = (struct inlet){replica, .channel = channel};
    LIST_INSERT_HEAD(&replica->inlets, inlet, link);
    channel_adopt(channel, &handler, inlet);
    channel_send(channel, &((Pb__Fed)PB__FED__INIT).base);
}

void replica_link(struct replica *replica, struct channel *channel, const Pb__Link *link)
{
    end_handover(channel,
                 link->lane < replica->lane_count &&
                     on_lane(replica, link->lane, (struct call){add_reader, .channel = channel}));
}

void replica_tick(struct replica *replica, uint64_t awake_ms)
{
    uint64_t limit_ms = data_timeout_ms(replica->env->config->timeout_ms);
    for (struct inlet *inlet = LIST_FIRST(&replica->inlets), *next; inlet; inlet = next) {
        next = LIST_NEXT(inlet, link);
        if (budget_is_overdrawn(replica->env->budget))
            channel_refuse(see_off(inlet), false, CROWDED_REASON);
        else if (channel_count_silence(inlet->channel, awake_ms, false) >= limit_ms)
            channel_close(see_off(inlet));
        else
            channel_send(inlet->channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
    }
    on_each(replica, (struct call){tick, .number = awake_ms});
}

/* ---- Its life */

static void hold(struct replica *replica, uint64_t bytes)
{
    bool yields = replica->heritage.shelves || !replica->env->budget->rows_yield;
    (yields ? budget_hold_yielding : budget_hold)(replica->env->budget, &replica->memory_bytes,
                                                  bytes);
}

static int fill(struct replica *replica, const struct frame *frame, uint32_t count,
                struct error *error)
{
    const struct job_env *env = replica->env;
    struct heritage *heritage = &replica->heritage;
    heritage->live = tensors_create(part_at(heritage->start, replica->part, count), frame->payload,
                                    frame->payload_size, env->config->max_bytes, error);
    if (!heritage->live)
        return -1;
    const Pb__Job *spec = heritage->live->job.spec;
    double bytes = 0;
    if (generation_measure(env->config, spec, heritage->live->part, &bytes, error) < 0)
        return -1;
    if (budget_admit(env->budget, &replica->memory_bytes, 0, bytes, error) != ADMITTED)
        return error_set(
            error,
            "it has no room for another %.1f MiB within its --max-memory of %.1f MiB; raise that",
            bytes / MIB, (double)env->config->max_bytes / MIB);
    struct shelf_config config = {spec, &env->budget->rows, env->config->cold, .of_replica = true};
    if ((spec->n_tables > 0 &&
         !(heritage->shelves = shelves_create(&config, replica->lane_count))) ||
        !on_each(replica, (struct call){.run = create_mirror}))
        return error_set(error, "psd is out of memory");
    hold(replica, (uint64_t)bytes);
    return budget_is_overdrawn(env->budget) ? error_set(error, CROWDED_REASON) : 0;
}

struct replica *replica_create(const struct job_env *env, const struct frame *frame,
                               const Pb__Placement *placement, struct error *error)
{
    const Pb__Feed *feed = frame->header;
    struct replica *replica = malloc(sizeof *replica);
    if (!replica) {
        error_format(error, "psd is out of memory");
        return NULL;
    }
    bool early = feed->placement == placement->next_id;
    *replica = (struct replica){
        .env = env,
        .placement = feed->placement,
        .part = feed->part,
        .lane_count = (early ? placement->next : placement->parts)[feed->part]->lanes,
        .early = early,
        .heritage = {.stamp = feed->stamp, .start = point_from(feed->start)},
    };
    /* Whoever is to own a part begins its generation. Any other takes it over. */
    replica->heritage.takes_over = !early || placement->next[feed->part]->owner != *env->self;
    snprintf(replica->job, sizeof replica->job, "%s", placement->job);
    if (fill(replica, frame, (uint32_t)(early ? placement->n_next : placement->n_parts), error) ==
        0)
        return replica;
    replica_destroy(replica);
    return NULL;
}

void replica_begin(struct replica *replica, const Pb__Placement *placement)
{
    struct heritage *heritage = &replica->heritage;
    close_inlets(replica);
    replica->early = false;
    heritage->stamp = placement->stamp;
    heritage->start = heritage->live->part.point = point_from(placement->start);
    on_each(replica, (struct call){.run = begin});
}

bool replica_close(struct replica *replica)
{
    close_inlets(replica);
    return on_each(replica, (struct call){.run = close_mirror});
}

struct heritage replica_bequeath(struct replica *replica)
{
    struct heritage heritage = replica->heritage;
    hold(replica, 0);
    free(replica);
    return heritage;
}

void replica_destroy(struct replica *replica)
{
    close_inlets(replica);
    on_each(replica, (struct call){.run = destroy_mirror});
    on_lane(replica, 0, (struct call){.run = destroy_values});
    message_free(replica_bequeath(replica).queue);
}

uint64_t replica_memory_bytes(const struct replica *replica)
{
    const struct shelves *shelves = replica->heritage.shelves;
    uint64_t bytes = replica->memory_bytes;
    for (uint32_t i = 0; shelves && i < shelves->count; i++)
        bytes += shelf_memory_bytes(shelves->each[i]);
    return bytes;
}

/* Each static function runs on a lane's thread, and touches only its `struct call`. */
#include "psd/job/lanes.h"

#include "psd/lane/feed.h"
#include "psd/lane/mirror.h"

#include <stdatomic.h>

struct call {
    void (*run)(struct call *call);
    const struct shard_config *config;
    uint32_t index, thread;
    struct lane *lane;

    uint32_t worker;
    uint64_t number;
    bool flag;
    const char *text;
    const void *given;
    void *object;
    struct feed *feed;
    struct point point;
    enum snapshot_state state;
};

static void run_call(void *call)
{
    ((struct call *)call)->run(call);
}

static void on_one(struct lanes *lanes, uint32_t index, struct call *call)
{
    call->config = lanes->env->config;
    call->index = index;
    call->thread = index % call->config->lane_count; /* a part keeps the lanes of its first owner */
    call->lane = lanes->each[index];
    call->config->host->on_lane(call->config->host, call->thread, run_call, call);
}

static void on_each(struct lanes *lanes, struct call *call)
{
    for (uint32_t i = 0; i < lanes->count; i++)
        on_one(lanes, i, call);
}

void lanes_wake(struct lanes *lanes)
{
    struct shard_host *host = lanes->env->config->host;
    lanes->woken = true;
    host->wake(host);
}

bool lanes_take_wake(struct lanes *lanes)
{
    return atomic_exchange(&lanes->woken, false);
}

static void wake(void *lanes)
{
    lanes_wake(lanes);
}

static void start(struct call *call)
{
    const struct lane_config *config = call->given;
    if (call->flag)
        mirror_destroy(config->mirror);
    call->lane = call->flag ? NULL : lane_create(config);
}

bool lanes_start(struct lanes *lanes, struct tensors *live, const struct shelves *shelves,
                 const struct heritage *heritage)
{
    const struct job_env *env = lanes->env;
    bool failed = false;
    for (uint32_t i = 0; i < env->lane_count; i++) {
        struct lane_config config = {
            .live = live,
            .shelf = shelves ? shelves->each[i] : NULL,
            .index = i,
            .lane_count = env->lane_count,
            .mirror = heritage ? heritage->mirrors[i] : NULL,
            .takes_over = heritage && heritage->takes_over,
            .parks = env->route && env->route->copies > 1 && !spec_has_calls(live->job.spec),
            .log = env->log,
            .now_ns = env->config->now_ns,
            .thread_cpu_ns = env->config->thread_cpu_ns,
            .wake = wake,
            .context = lanes,
        };
        struct call call = {start, .given = &config, .flag = failed};
        on_one(lanes, i, &call);
        failed = !call.lane;
        lanes->each[i] = call.lane;
        lanes->count += !failed;
    }
    if (failed)
        lanes_stop(lanes);
    return !failed;
}

static void stop(struct call *call)
{
    lane_destroy(call->lane);
}

void lanes_stop(struct lanes *lanes)
{
    on_each(lanes, &(struct call){.run = stop});
    lanes->count = 0;
}

static void attach(struct call *call)
{
    struct shard_host *host = call->config->host;
    struct channel *channel = host->move(host, call->thread, call->object);
    call->flag = channel && lane_attach(call->lane, call->worker, call->text,
                                        *(const struct seat *)call->given, channel);
}

bool lanes_attach(struct lanes *lanes, uint32_t lane, uint32_t worker, const char *name,
                  struct seat seat, struct channel *channel)
{
    struct call call = {attach, .worker = worker, .text = name, .given = &seat, .object = channel};
    on_one(lanes, lane, &call);
    return call.flag;
}

static void park(struct call *call)
{
    call->flag &= lane_attach(call->lane, call->worker, call->text, (struct seat){0}, NULL);
}

bool lanes_park(struct lanes *lanes, uint32_t worker, const char *name)
{
    struct call call = {park, .worker = worker, .text = name, .flag = true};
    on_each(lanes, &call);
    return call.flag;
}

static void go_on(struct call *call)
{
    lane_go_on(call->lane);
}

void lanes_go_on(struct lanes *lanes)
{
    on_each(lanes, &(struct call){.run = go_on});
}

static void halt_at(struct call *call)
{
    lane_halt(call->lane, call->given);
}

void lanes_halt(struct lanes *lanes, const struct point *halt)
{
    on_each(lanes, &(struct call){halt_at, .given = halt});
}

static void add_feed(struct call *call)
{
    call->flag = lane_add_feed(call->lane, call->given, &call->feed, call->object);
}

bool lanes_add_feed(struct lanes *lanes, uint32_t lane, const struct feed_plan *plan,
                    struct feed **feed, uint8_t *sections)
{
    struct call call = {add_feed, .given = plan};
    call.object = sections;
    on_one(lanes, lane, &call);
    *feed = call.feed;
    return call.flag;
}

static void connect_feed(struct call *call)
{
    struct shard_host *host = call->config->host;
    struct channel *channel = host->move(host, call->thread, call->object);
    call->flag = channel != NULL;
    if (channel)
        feed_connect(call->feed, channel);
}

bool lanes_connect_feed(struct lanes *lanes, uint32_t lane, struct feed *feed,
                        struct channel *channel)
{
    struct call call = {connect_feed, .feed = feed, .object = channel};
    on_one(lanes, lane, &call);
    return call.flag;
}

static void end_feeds(struct call *call)
{
    lane_end_feeds(call->lane, (enum feed_role)call->number);
}

void lanes_end_feeds(struct lanes *lanes, enum feed_role role)
{
    on_each(lanes, &(struct call){end_feeds, .number = role});
}

static void find_feed_loss(struct call *call)
{
    lane_find_feed_loss(call->lane, (enum feed_role)call->number, call->object);
}

void lanes_find_feed_loss(struct lanes *lanes, enum feed_role role, struct error *reason)
{
    on_each(lanes, &(struct call){find_feed_loss, .number = role, .object = reason});
}

static void is_level(struct call *call)
{
    call->flag &= lane_is_level(call->lane, call->given);
}

bool lanes_are_level(struct lanes *lanes, const uint64_t *step)
{
    struct call call = {is_level, .given = step, .flag = true};
    on_each(lanes, &call);
    return call.flag;
}

static void tell_discord(struct call *call)
{
    lane_tell_discord(call->lane, *(const uint64_t *)call->given, call->text);
}

void lanes_tell_discord(struct lanes *lanes, uint64_t world, const char *reason)
{
    on_one(lanes, 0, &(struct call){tell_discord, .text = reason, .given = &world});
}

static void detach(struct call *call)
{
    lane_detach(call->lane, call->object, call->text, call->given);
}

void lanes_detach(struct lanes *lanes, Pb__WorkerReport *record, const char *farewell,
                  const char *how)
{
    on_each(lanes, &(struct call){detach, .object = record, .text = farewell, .given = how});
}

static void find_loss(struct call *call)
{
    call->worker = lane_find_loss(call->lane, call->object);
}

uint32_t lanes_find_loss(struct lanes *lanes, struct error *reason)
{
    struct call call = {find_loss, .object = reason};
    for (uint32_t i = 0; i < lanes->count && !call.worker; i++)
        on_one(lanes, i, &call);
    return call.worker;
}

static void tick(struct call *call)
{
    lane_tick(call->lane, call->number, data_timeout_ms(call->config->timeout_ms));
}

void lanes_tick(struct lanes *lanes, uint64_t awake_ms)
{
    on_each(lanes, &(struct call){tick, .number = awake_ms});
}

static void set_roster(struct call *call)
{
    lane_set_roster(call->lane, call->given);
}

void lanes_set_roster(struct lanes *lanes, const Pb__Roster *roster)
{
    on_each(lanes, &(struct call){set_roster, .given = roster});
}

static void barrier(struct call *call)
{
    const struct cutter *cutter = call->given;
    lane_barrier(call->lane, call->number, call->point, call->object);
    if (cutter->context)
        lane_cut_rows(call->lane, cutter->cut, cutter->context);
}

void lanes_barrier(struct lanes *lanes, uint64_t serial, struct point point, struct tensors *copy,
                   struct cutter cutter)
{
    on_each(lanes, &(struct call){barrier, .number = serial, .point = point, .object = copy,
                                  .given = &cutter});
}

static void copy_some(struct call *call)
{
    lane_copy_some(call->lane);
    enum snapshot_state state = lane_snapshot_state(call->lane);
    if (call->state != SNAPSHOT_PENDING && state != SNAPSHOT_WHOLE)
        call->state = state;
}

enum snapshot_state lanes_copy_some(struct lanes *lanes)
{
    struct call call = {copy_some, .state = SNAPSHOT_WHOLE};
    on_each(lanes, &call);
    return call.state;
}

static void seal(struct call *call)
{
    lane_seal(call->lane, call->flag);
}

void lanes_seal(struct lanes *lanes, bool sealed)
{
    on_each(lanes, &(struct call){seal, .flag = sealed});
}

static void progress(struct call *call)
{
    lane_progress(call->lane, call->object);
}

void lanes_progress(struct lanes *lanes, struct point *point)
{
    on_each(lanes, &(struct call){progress, .object = point});
}

static void report(struct call *call)
{
    lane_report(call->lane, call->given, (uint32_t)call->number);
}

void lanes_report(struct lanes *lanes, Pb__WorkerReport *const *records, uint32_t count)
{
    on_each(lanes, &(struct call){report, .given = records, .number = count});
}

static void trace(struct call *call)
{
    lane_trace(call->lane, call->object);
}

void lanes_trace(struct lanes *lanes, struct trace_ring *ring)
{
    on_each(lanes, &(struct call){trace, .object = ring});
}

static void destroy_tensors(struct call *call)
{
    tensors_destroy(call->object);
}

void lanes_destroy_tensors(struct lanes *lanes, struct tensors *tensors)
{
    if (tensors)
        on_one(lanes, 0, &(struct call){destroy_tensors, .object = tensors});
}

static void destroy_shelves(struct call *call)
{
    shelves_destroy(call->object);
}

void lanes_destroy_shelves(struct lanes *lanes, struct shelves *shelves)
{
    if (shelves)
        on_one(lanes, 0, &(struct call){destroy_shelves, .object = shelves});
}

static void close_cuts(struct call *call)
{
    cuts_close(call->object);
}

void lanes_close_cuts(struct lanes *lanes, struct cuts *cuts)
{
    if (cuts->done < cuts->count)
        on_one(lanes, 0, &(struct call){close_cuts, .object = cuts});
}

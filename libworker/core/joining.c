#include "libworker/core/joining.h"

#include <inttypes.h>

#define PAUSE_MS 100
#define REREAD_PAUSE_MS 1000

/* A worker whose values are old gives those with newer ones this long to seed a shard. */
#define COURTESY_MS 2000

static struct control *shard_of(const struct joining *joining, uint32_t index)
{
    return controls_shard(joining->controls, index);
}

static uint32_t shard_count(const struct joining *joining)
{
    return joining->controls->shards.count;
}

static int enter(struct joining *joining, enum phase phase)
{
    membership_enter(joining->member, phase);
    return LW_OK;
}

static int out_of_memory(struct joining *joining)
{
    error_format(&joining->plan.reason, "out of memory");
    return LW_ENOMEM;
}

/* The caller frees it. NULL when out of memory. */
static uint8_t *pack_job(const struct joining *joining, size_t *size)
{
    uint8_t *job = malloc(pb__job__get_packed_size(joining->config->spec));
    *size = job ? pb__job__pack(joining->config->spec, job) : 0;
    return job;
}

/* ---- Looking */

static void ask_states(struct joining *joining)
{
    for (uint32_t i = 0; i < shard_count(joining); i++)
        control_request(&joining->controls->listed[i], &((Pb__Query)PB__QUERY__INIT).base);
}

static int query(struct joining *joining)
{
    ask_states(joining);
    return enter(joining, PHASE_QUERYING);
}

static int claim(struct joining *joining, bool hurries)
{
    if (joining->config->observer)
        return query(joining);
    Pb__Claim message = PB__CLAIM__INIT;
    message.unless_running = joining->lead.has_looked = hurries;
    joining->lead.due = true;
    joining->lead.state_due = hurries;
    control_request(shard_of(joining, 0), &message.base);
    if (hurries)
        ask_states(joining);
    return enter(joining, PHASE_CLAIMING);
}

/* Shard 0 gives its two answers in either order. Neither stands in for the other. */
static int receive_for_claim(struct joining *joining, struct control *from,
                             const struct frame *frame, struct error *error)
{
    bool is_lead = frame->type == MESSAGE_LEAD;
    bool *due = is_lead ? &joining->lead.due : &joining->lead.state_due;
    if (!*due || (!is_lead && frame->type != MESSAGE_STATE))
        return frame_unexpected(frame, error);
    *due = false;
    control_expect(from, joining->lead.due || joining->lead.state_due);
    if (!is_lead)
        return view_read(&joining->views[0], &from->remote, frame, error);
    const Pb__Lead *lead = frame->header;
    joining->lead.withheld = lead->withheld;
    joining->lead.has_looked &= lead->prompt;
    joining->lead.most_workers = lead->most_workers;
    return 0;
}

static bool has_far_shard(const struct joining *joining)
{
    for (uint32_t i = 0; i < shard_count(joining); i++) {
        if (shard_of(joining, i)->remote.channel->round_trip_us >= LONG_TRIP_US)
            return true;
    }
    return false;
}

static int begin(struct joining *joining)
{
    int ready = controls_found_set(joining->controls, &joining->plan.reason);
    if (ready <= 0)
        return ready < 0 ? LW_EREFUSED : LW_OK;
    const struct remote *first = &shard_of(joining, 0)->remote;
    for (uint32_t i = 1; i < shard_count(joining) && !joining->member->joined; i++) {
        const struct remote *other = &shard_of(joining, i)->remote;
        if (!first->checkpoint_dir[0] != !other->checkpoint_dir[0])
            log_warning(joining->config->log,
                        "no checkpoint can be whole, since %s has --checkpoint-dir none",
                        (first->checkpoint_dir[0] ? other : first)->address.text);
    }
    joining->connected_ms = joining->suspicion_ms = joining->now_ms;
    joining->hurries = has_far_shard(joining);
    joining->enlisted_due = false;
    return claim(joining, joining->hurries);
}

static int pause_for(struct joining *joining, uint64_t pause_ms)
{
    channel_send(shard_of(joining, 0)->remote.channel, &((Pb__Release)PB__RELEASE__INIT).base);
    joining->resume_ms = joining->now_ms + pause_ms;
    return enter(joining, PHASE_PAUSED);
}

void joining_forget(struct joining *joining)
{
    seeds_forget(joining->seeds);
    row_relay_forget(&joining->relay);
}

/* The file may be sound, so the job does not pass it over. */
static int await_reading(struct joining *joining, const struct control *shard, const char *failure)
{
    error_format(&joining->plan.reason, "%s to read a checkpoint: %s", shard->remote.address.text,
                 failure);
    joining_forget(joining);
    return pause_for(joining, REREAD_PAUSE_MS);
}

/* ---- Attaching */

/* Whether the generation began with a move, of which this worker was part. */
static bool follows_move(const struct joining *joining)
{
    const Pb__Placement *placement = routing_placement(joining->controls->routing);
    const struct membership *member = joining->member;
    return placement && placement->stamp == joining->stamp && member->former.worker &&
           member->has_values && placement->start->job == member->point.job &&
           placement->start->generation <= member->former.generation + 1;
}

static void load(struct joining *joining)
{
    uint64_t rested = joining->member->former.rested;
    const Pb__Point *start =
        follows_move(joining) ? routing_placement(joining->controls->routing)->start : NULL;
    if (start && rested == start->step + 1 &&
        joining->member->former.generation < start->generation)
        exchange_keep(joining->exchange, rested - 1);
    else
        exchange_load(joining->exchange);
}

/* Whether the caller holds the variables as they were when the job moved into that generation. */
static bool has_moved_state(const struct joining *joining, uint64_t stamp)
{
    const Pb__Placement *placement = routing_placement(joining->controls->routing);
    const struct former *former = &joining->member->former;
    return placement && stamp && placement->stamp == stamp &&
           placement->start->job == joining->member->point.job &&
           placement->start->generation == former->generation + 1 &&
           holding_has_made(joining->holding, former->stamp, placement->start->step);
}

static void attach(struct joining *joining, uint32_t index)
{
    Pb__Attach message = PB__ATTACH__INIT;
    message.stamp = joining->stamp;
    message.worker = index > 0               ? joining->member->worker
                     : follows_move(joining) ? joining->member->former.worker
                                             : 0;
    message.observer = joining->config->observer;
    message.stores = joining->config->stores;
    message.world = joining->config->seat.world;
    message.rank = joining->config->seat.rank;
    message.size = joining->config->seat.size;
    control_request(shard_of(joining, index), &message.base);
}

static void take_id(struct joining *joining, uint32_t worker)
{
    membership_begin(joining->member, joining->stamp, worker, joining->plan.point);
    for (uint32_t i = 1; i < shard_count(joining); i++)
        attach(joining, i);
}

/* While its Attach is still on the way. */
static bool load_early(struct joining *joining)
{
    if (!links_open(joining->links))
        return false;
    load(joining);
    enter(joining, PHASE_LOADING);
    return true;
}

static int begin_attaching(struct joining *joining)
{
    const struct plan *plan = &joining->plan;
    struct origin origin = {joining->stamp, plan->point.generation};
    if (spec_is_held(joining->config->spec))
        holding_keep_fetched(joining->holding, plan->restored, origin);
    if (plan->verdict == PLAN_RESET && !plan->restored.job)
        holding_confirm(joining->holding, origin);
    if (has_moved_state(joining, joining->stamp))
        holding_follow_move(joining->holding, origin);
    seeds_forget(joining->seeds);
    attach(joining, 0);
    if (!joining->hurries || plan->verdict != PLAN_RESET)
        return enter(joining, PHASE_ATTACHING);
    take_id(joining, 1);
    return load_early(joining) ? LW_OK : out_of_memory(joining);
}

static int receive_attached(struct joining *joining, const struct control *from,
                            const Pb__Attached *attached, struct error *error)
{
    if (attached->worker == 0)
        return error_set(error, "it gave this worker no id");
    if (from->remote.index > 0)
        return 0;
    if (joining->member->worker && joining->member->worker != attached->worker)
        return error_set(error, "it gave the worker that began the generation another id than 1");
    if (joining->member->worker)
        return 0;
    take_id(joining, attached->worker);
    return !joining->hurries || load_early(joining) ? 0 : error_set(error, "out of memory");
}

static int enlist(struct joining *joining)
{
    uint32_t world = joining->requests->token.world;
    Pb__Enlist message = PB__ENLIST__INIT;
    message.samples = joining->config->samples;
    message.place = joining->config->place;
    if (world == 0) {
        bool has_begun = follows_move(joining) && joining->plan.point.step > 0;
        message.quorum = joining->config->seat.world || has_begun ? 0 : joining->config->quorum;
    } else if (joining->config->spec->deterministic) {
        /* The same bits need the same roster, so a recovery waits a while for the others. */
        message.quorum = world;
        message.patience_ms = shard_of(joining, 0)->remote.timeout_ms;
    }
    /* Unless it may be refused, nothing needs the answer. */
    control_request(shard_of(joining, 0), &message.base);
    control_expect(shard_of(joining, 0),
                   !joining->hurries || message.quorum > joining->lead.most_workers);
    joining->enlisted_due = true;
    return enter(joining, PHASE_ENLISTING);
}

static int start_running(struct joining *joining)
{
    controls_forget_troubles(joining->controls);
    membership_run(joining->member, joining->links->shared_shards);
    links_open_readers(joining->links);
    return LW_OK;
}

/* ---- Resetting */

static void log_reset(const struct joining *joining)
{
    const struct plan *plan = &joining->plan;
    const struct log *log = joining->config->log;
    bool joined = joining->member->joined;
    if (plan->restored.job)
        log_line(log, joined ? LOG_WARNING : LOG_INFO, "%s the checkpoint of step %" PRIu64,
                 joined ? "the job rolls back to" : "resuming the job from", plan->point.step);
    else if (plan->lost_steps)
        log_warning(log,
                    "no checkpoint and no worker has the job's newest state, so it goes back from "
                    "step %" PRIu64 " to step %" PRIu64,
                    plan->point.step + plan->lost_steps, plan->point.step);
    else if (plan->state_lost)
        log_warning(
            log, "a shard has lost its values, so this worker seeds it at step %" PRIu64 "%s",
            plan->point.step,
            spec_slots(joining->config->spec) ? "; with no checkpoint, its optimizer state restarts"
                                              : "");
    else if (plan->point.step == 0 && !joining->config->addresses->local &&
             !joining->config->seat.world && !(joined && spec_is_held(joining->config->spec)))
        log_info(log, "starting a new job on %u shard%s", shard_count(joining),
                 plural(shard_count(joining)));
    if (plan->change.text[0])
        log_warning(log, "the job goes on with this worker's settings: %s", plan->change.text);
    if (!plan->passed_over.point.job)
        return;
    struct shell_word folder =
        remote_job_folder(&shard_of(joining, 0)->remote, plan->passed_over.point.job);
    log_line(log, plan->passed_over.ended ? LOG_INFO : LOG_WARNING,
             "an earlier job of this model %s step %" PRIu64 ", and is not resumed. To resume it "
             "instead, start psd or psrun with --checkpoint-dir %s",
             plan->passed_over.ended ? "ended at" : "has a checkpoint of",
             plan->passed_over.point.step, folder.text);
}

static int reset(struct joining *joining)
{
    const struct plan *plan = &joining->plan;
    size_t size = 0;
    uint8_t *job = pack_job(joining, &size);
    if (!job)
        return out_of_memory(joining);
    Pb__Point point = point_message(plan->point), restored = point_message(plan->restored);
    Pb__Reset message = PB__RESET__INIT;
    message.point = &point;
    message.restored = plan->unfiled ? NULL : &restored;
    message.stamp = joining->stamp = random_next(&joining->random) | 1;
    message.discard = plan->discard;
    for (uint32_t i = 0; i < shard_count(joining); i++) {
        message.source = joining->views[i].source;
        message.state_lost = plan->state_lost && message.source == PB__SOURCE__SEED;
        control_expect(shard_of(joining, i), true);
        channel_send_copy(shard_of(joining, i)->remote.channel, &message.base, job, size);
    }
    free(job);
    log_reset(joining);
    return enter(joining, PHASE_RESETTING);
}

/* There is one, unless the shards have been looked at again since the plan was made. */
static struct control *find_holder(struct joining *joining, struct part part)
{
    for (uint32_t i = 0; i < shard_count(joining); i++) {
        if (view_has(&joining->views[i], part))
            return shard_of(joining, i);
    }
    return NULL;
}

/* Fetches the next part of the plan's checkpoint, and carries the plan out once it has all. */
static int carry_out(struct joining *joining)
{
    struct plan *plan = &joining->plan;
    struct part part = part_at(plan->restored, joining->seeds->fetched.count, plan->foreign_parts);
    part.upload = plan->upload;
    if (part.index == part.count)
        return plan->verdict == PLAN_RESET ? reset(joining) : begin_attaching(joining);
    size_t size = 0;
    uint8_t *job = pack_job(joining, &size);
    int result = job ? seeds_add_part(joining->seeds, part, job, size, &plan->reason)
                     : out_of_memory(joining);
    free(job);
    if (result < 0) {
        error_prepend(&plan->reason, "cannot deal the checkpoint over these shards");
        return LW_ENOMEM;
    }
    Pb__Point point;
    Pb__Part wanted = part_message(part, &point);
    Pb__Fetch fetch = PB__FETCH__INIT;
    fetch.part = &wanted;
    fetch.with_state = true;
    joining->holder = find_holder(joining, part);
    control_request(joining->holder, &fetch.base);
    return enter(joining, PHASE_FETCHING);
}

static int skip_checkpoint(struct joining *joining, const char *failure)
{
    log_warning(joining->config->log, "%s cannot read a checkpoint: %s",
                joining->holder->remote.address.text, failure);
    return await_reading(joining, joining->holder, failure);
}

static int end_fetch(struct joining *joining)
{
    const char *failure = joining->seeds->failure.text;
    if (!*failure && seeds_fit_together(joining->seeds))
        return carry_out(joining);
    if (*failure)
        return skip_checkpoint(joining, failure);
    joining->mixed = (struct part){joining->plan.restored, .upload = joining->plan.upload};
    log_warning(joining->config->log,
                "the checkpoint of step %" PRIu64
                " is partly of another writing; looking for a whole one",
                joining->mixed.point.step);
    seeds_forget(joining->seeds);
    return query(joining);
}

static int send_seeds(struct joining *joining)
{
    for (uint32_t i = 0; i < shard_count(joining); i++) {
        control_expect(shard_of(joining, i), joining->views[i].phase != PB__PHASE__READY);
        channel_wake(shard_of(joining, i)->remote.channel);
    }
    return enter(joining, PHASE_SEEDING);
}

/* Passes on the rows of the next part of the plan's checkpoint, and after the last its values. */
static int relay_rows(struct joining *joining)
{
    struct row_relay *relay = &joining->relay;
    struct part part = part_at(joining->plan.restored, relay->parts, joining->plan.foreign_parts);
    if (relay->failure.text[0])
        return skip_checkpoint(joining, relay->failure.text);
    if (part.index == part.count) {
        row_relay_finish(relay, joining->controls);
        return send_seeds(joining);
    }
    joining->holder = find_holder(joining, part);
    if (!joining->holder)
        return await_reading(joining, shard_of(joining, 0), "a file has gone");
    row_relay_fetch(relay, joining->holder, part);
    return enter(joining, PHASE_FETCHING);
}

/* Nobody is seeded before all have room, so that a job that is too large leaves nothing behind. */
static int begin_seeding(struct joining *joining)
{
    bool from_own_files = joining->plan.restored.job && !joining->plan.foreign_parts;
    for (uint32_t i = 0; i < shard_count(joining) && from_own_files; i++) {
        const struct view *view = &joining->views[i];
        if (view->phase != PB__PHASE__READY && view->read_failure.text[0])
            return await_reading(joining, shard_of(joining, i), view->read_failure.text);
        if (view->phase != PB__PHASE__READY)
            return query(joining); /* its file is damaged, and no longer listed */
    }
    joining->restarted = true;
    if (!joining->plan.foreign_parts || joining->config->spec->n_tables == 0)
        return send_seeds(joining);
    row_relay_begin(&joining->relay);
    return relay_rows(joining);
}

void joining_send(struct joining *joining, const struct control *to)
{
    row_relay_pump(&joining->relay);
    if (joining->member->phase == PHASE_SEEDING && to->expected)
        seeds_send(joining->seeds, &to->remote, joining->plan.state_lost);
}

/* ---- Deciding */

static bool should_yield(struct joining *joining)
{
    struct plan *plan = &joining->plan;
    uint64_t world = joining->requests->token.world;
    uint64_t steps_under_way = joining->config->spec->async ? 2 * world : 2;
    bool behind = plan->point.step > joining->member->point.step + steps_under_way;
    if (!(plan->could_go_on || (plan->state_lost && behind)) ||
        joining->now_ms >= joining->connected_ms + COURTESY_MS)
        return false;
    error_format(&plan->reason, "a worker with newer values to seed a shard");
    return true;
}

static void add_holding(const struct joining *joining, struct planner *planner)
{
    const struct holding *holding = joining->holding;
    planner->mine = planner->mine.job ? holding_newest_point(holding) : planner->mine;
    planner->contributed = holding->step > 0;
    planner->rewound_stamp = holding->rewound_stamp;
    planner->wanted_step =
        holding->rewound_stamp == joining->views[0].stamp ? holding->wanted_step : 0;
    planner->ran_rewound =
        planner->wanted_step > 0 && holding->origin.stamp == holding->rewound_stamp;
    planner->mixed = joining->mixed;
    planner->has_moved_state = has_moved_state(joining, joining->views[0].stamp);
}

static bool awaits_placement(const struct joining *joining)
{
    const Pb__Charter *route = joining->controls->routing->route;
    bool waits = route && placement_is_outdated(route, route->jobs[0]);
    for (uint32_t i = 0; waits && i < shard_count(joining); i++)
        waits = joining->views[i].phase == PB__PHASE__EMPTY;
    return waits;
}

static int make_plan(struct joining *joining)
{
    const struct client_config *config = joining->config;
    const struct membership *member = joining->member;
    struct plan *plan = &joining->plan;
    if (awaits_placement(joining)) {
        plan->verdict = PLAN_WAIT;
        error_format(&plan->reason, "the set to place the job on all its members");
        return pause_for(joining, PAUSE_MS);
    }
    if (!plan->suspects_list)
        joining->suspicion_ms = joining->now_ms;
    struct planner planner = {
        .out_of_patience = joining->now_ms - joining->suspicion_ms >
                           3 * (uint64_t)shard_of(joining, 0)->remote.timeout_ms,
        .spec = config->spec,
        .job_name = config->job,
        .mine = member->has_values ? member->point : (struct point){0},
        .joined = member->joined,
        .contributed = joining->requests->contributed,
        .restart = config->restart && !joining->restarted && !member->joined,
        .observer = config->observer,
        .courteous = joining->now_ms < joining->connected_ms + COURTESY_MS,
        .fresh_job = random_next(&joining->random) | 1,
    };
    if (spec_is_held(config->spec))
        add_holding(joining, &planner);
    plan_make(plan, &planner, joining->views, shard_count(joining));
    if (joining->lead.withheld &&
        (plan->verdict != PLAN_ATTACH || plan->restored.job || joining->views[0].workers == 0))
        return claim(joining, false);
    if (plan->verdict == PLAN_REFUSE || plan->verdict == PLAN_DONE)
        return plan->verdict == PLAN_DONE ? LW_DONE : LW_EREFUSED;
    if (plan->verdict == PLAN_END) {
        shard_set_send_end(&joining->controls->shards, plan->point);
        if (plan->stored)
            shard_set_send_stored(&joining->controls->shards, plan->point);
        error_format(&plan->reason, "a shard to take note of the end of the previous job");
    }
    if (plan->verdict == PLAN_END || plan->verdict == PLAN_WAIT || should_yield(joining))
        return pause_for(joining, PAUSE_MS);
    *config->spec = plan->spec;
    if (plan->verdict == PLAN_ATTACH && planner.restart)
        log_info(config->log,
                 "the job has live workers, so this one joins it instead of restarting");
    joining->stamp = joining->views[0].stamp;
    return carry_out(joining);
}

int joining_receive(struct joining *joining, struct control *from, const struct frame *frame,
                    struct error *error)
{
    enum phase phase = joining->member->phase;
    enum message_type type = frame->type;
    if (type == MESSAGE_ENLISTED && joining->enlisted_due && from->remote.index == 0) {
        joining->enlisted_due = false;
        control_expect(from, from->expected && phase != PHASE_ENLISTING);
        return 0;
    }
    if (!from->expected)
        return frame_unexpected(frame, error);
    if (phase == PHASE_CLAIMING && from->remote.index == 0)
        return receive_for_claim(joining, from, frame, error);
    control_expect(from,
                   type == MESSAGE_CONTENTS || type == MESSAGE_PIECE || type == MESSAGE_RECORDS);
    if (joining->relay.holder)
        return row_relay_receive(&joining->relay, frame, error);
    if (type == MESSAGE_RECORDS)
        return frame_unexpected(frame, error);
    if (phase == PHASE_FETCHING && (from->expected || type == MESSAGE_FETCHED))
        return seeds_receive(joining->seeds, frame, error);
    if (type == MESSAGE_STATE && (phase == PHASE_CLAIMING || phase == PHASE_QUERYING ||
                                  phase == PHASE_RESETTING || phase == PHASE_SEEDING))
        return view_read(&joining->views[from->remote.index], &from->remote, frame, error);
    if (type == MESSAGE_ATTACHED && (phase == PHASE_ATTACHING || phase == PHASE_LOADING))
        return receive_attached(joining, from, frame->header, error);
    return frame_unexpected(frame, error);
}

/* Once no answer is expected. */
static int advance_once(struct joining *joining)
{
    switch (joining->member->phase) {
    case PHASE_CONNECTING:
        return shard_set_is_whole(&joining->controls->shards) ? begin(joining) : LW_OK;
    case PHASE_CLAIMING:
        return joining->lead.has_looked ? make_plan(joining) : query(joining);
    case PHASE_QUERYING:
        return make_plan(joining);
    case PHASE_PAUSED:
        return joining->now_ms >= joining->resume_ms ? claim(joining, false) : LW_OK;
    case PHASE_FETCHING:
        return joining->relay.begun ? relay_rows(joining) : end_fetch(joining);
    case PHASE_RESETTING:
        return begin_seeding(joining);
    case PHASE_SEEDING:
        return begin_attaching(joining);
    case PHASE_ATTACHING:
        return links_open(joining->links) ? enter(joining, PHASE_LINKING) : out_of_memory(joining);
    case PHASE_LINKING:
        if (joining->links->linked < joining->links->count)
            return LW_OK;
        load(joining);
        return enter(joining, PHASE_LOADING);
    case PHASE_LOADING:
        if (joining->exchange->chunks->missing > 0 ||
            joining->links->linked < joining->links->count)
            return LW_OK;
        return joining->config->observer ? start_running(joining) : enlist(joining);
    case PHASE_ENLISTING:
        return start_running(joining);
    default:
        return LW_OK;
    }
}

int joining_advance(struct joining *joining, uint64_t now_ms)
{
    int result = LW_OK;
    joining->now_ms = now_ms;
    for (enum phase before = PHASE_DORMANT;
         result == LW_OK && joining->member->phase != before && joining->controls->expected == 0;) {
        before = joining->member->phase;
        result = advance_once(joining);
    }
    return result;
}

/* From connections to the roster. One worker at a time holds shard 0's lead; it asks every shard
 * for its state, starts or recovers the job if need be, and attaches. */
#include "libworker/core/client_state.h"
#include "proto/piece.h"

#define PAUSE_MS 100
#define REREAD_PAUSE_MS 1000

/* A worker whose values are old gives those with newer ones this long to seed a shard. */
#define COURTESY_MS 2000

static float zeros[MAX_CHUNK_BYTES / sizeof(float)];

static void request(struct control *control, const ProtobufCMessage *message)
{
    control->expected = true;
    channel_send(control->remote.channel, message);
}

/* The caller frees it. NULL when out of memory. */
static uint8_t *pack_job(const struct client *client, size_t *size)
{
    uint8_t *job = malloc(pb__job__get_packed_size(client->config.spec));
    *size = job ? pb__job__pack(client->config.spec, job) : 0;
    return job;
}

/* ---- Looking */

static void query(struct client *client)
{
    client_enter(client, PHASE_QUERYING);
    for (uint32_t i = 0; i < client->shards.count; i++)
        request(&client->controls[i], &((Pb__Query)PB__QUERY__INIT).base);
}

static void claim(struct client *client)
{
    if (client->config.observer) {
        query(client);
        return;
    }
    client_enter(client, PHASE_CLAIMING);
    request(client_shard(client, 0), &((Pb__Claim)PB__CLAIM__INIT).base);
}

void joining_begin(struct client *client)
{
    for (uint32_t i = 1; i < client->shards.count && !client->joined; i++) {
        const struct remote *first = client->shards.by_index[0],
                            *other = client->shards.by_index[i];
        if (!first->checkpoint_dir[0] != !other->checkpoint_dir[0])
            log_warning(client->log,
                        "no checkpoint can be whole, since %s has --checkpoint-dir none",
                        (first->checkpoint_dir[0] ? other : first)->address.text);
    }
    client->connected_ms = client->suspicion_ms = client->now_ms;
    claim(client);
}

static void pause_joining(struct client *client)
{
    channel_send(client_shard(client, 0)->remote.channel, &((Pb__Release)PB__RELEASE__INIT).base);
    client_enter(client, PHASE_PAUSED);
    client->resume_ms = client->now_ms + PAUSE_MS;
}

/* The file may be sound, so the job does not pass it over. */
static void await_reading(struct client *client, const struct control *control, const char *failure)
{
    joining_free_parts(client);
    error_format(&client->plan.reason, "%s to read a checkpoint: %s", control->remote.address.text,
                 failure);
    pause_joining(client);
    client->resume_ms = client->now_ms + REREAD_PAUSE_MS;
}

/* ---- Attaching */

static void attach(struct control *control)
{
    const struct client *client = control->client;
    Pb__Attach message = PB__ATTACH__INIT;
    message.stamp = client->member.stamp;
    message.worker = client->member.worker;
    message.observer = client->config.observer;
    message.stores = client->config.stores;
    request(control, &message.base);
}

static void begin_attaching(struct client *client)
{
    joining_free_parts(client);
    client_enter(client, PHASE_ATTACHING);
    attach(client_shard(client, 0));
}

static int receive_attached(struct control *control, const Pb__Attached *attached,
                            struct error *error)
{
    struct client *client = control->client;
    if (attached->worker == 0)
        return error_set(error, "it gave this worker no id");
    if (control->remote.index > 0)
        return 0;
    client->member.worker = attached->worker;
    if (client->point.job != client->plan.point.job) {
        client->point = client->plan.point;
        client->has_values = false;
    }
    client->point.generation = client->plan.point.generation;
    for (uint32_t i = 1; i < client->shards.count; i++)
        attach(client_shard(client, i));
    return 0;
}

static void enlist(struct client *client)
{
    Pb__Enlist message = PB__ENLIST__INIT;
    message.samples = client->config.samples;
    if (client->token.world == 0) {
        message.quorum = client->config.quorum;
    } else if (client->config.spec->deterministic) {
        /* The same bits need the same roster, so a recovery waits a while for the others. */
        message.quorum = client->token.world;
        message.patience_ms = client_shard(client, 0)->remote.timeout_ms;
    }
    client_enter(client, PHASE_ENLISTING);
    request(client_shard(client, 0), &message.base);
}

static void start_running(struct client *client)
{
    if (client->joined)
        log_info(client->log, "back in the job at step %" PRIu64 ", as worker %u",
                 client->plan.point.step, client->member.worker);
    client->joined = client->has_values = true;
    client->point = client->plan.point;
    client->stats.joins++;
    client->stats.job_steps = (int64_t)client->point.step;
    client->stats.job_samples = (int64_t)client->point.position;
    client->stats.shared_shards = 0;
    for (const struct link *link = client->member.links;
         link < client->member.links + client->member.link_count; link++)
        client->stats.shared_shards += link->mapped && link->lane == 0;
    for (uint32_t i = 0; i < client->shards.count; i++) {
        client->controls[i].backoff_ms = 0;
        client->controls[i].trouble.text[0] = '\0';
    }
    client_enter(client, PHASE_RUNNING);
}

/* ---- Resetting */

static void log_reset(const struct client *client)
{
    const struct plan *plan = &client->plan;
    if (plan->restored.job)
        log_line(client->log, client->joined ? LOG_WARNING : LOG_INFO,
                 "%s the checkpoint of step %" PRIu64,
                 client->joined ? "the job rolls back to" : "resuming the job from",
                 plan->point.step);
    else if (plan->state_lost)
        log_warning(client->log,
                    "a shard has lost its values, so this worker seeds it at step %" PRIu64 "%s",
                    plan->point.step,
                    spec_slots(client->config.spec)
                        ? "; with no checkpoint, its optimizer state restarts"
                        : "");
    else if (plan->point.step == 0 && !client->controls[0].remote.address.local)
        log_info(client->log, "starting a new job on %u shard%s", client->shards.count,
                 plural(client->shards.count));
    if (plan->change.text[0])
        log_warning(client->log, "the job goes on with this worker's settings: %s",
                    plan->change.text);
    if (!plan->passed_over.point.job)
        return;
    struct shell_word folder =
        remote_job_folder(&client_shard(client, 0)->remote, plan->passed_over.point.job);
    log_line(client->log, plan->passed_over.ended ? LOG_INFO : LOG_WARNING,
             "an earlier job of this model %s step %" PRIu64 ", and is not resumed. To resume it "
             "instead, start psd or psrun with --checkpoint-dir %s",
             plan->passed_over.ended ? "ended at" : "has a checkpoint of",
             plan->passed_over.point.step, folder.text);
}

static void reset(struct client *client)
{
    const struct plan *plan = &client->plan;
    size_t size = 0;
    uint8_t *job = pack_job(client, &size);
    if (!job) {
        client_fail(client, LW_ENOMEM, "out of memory");
        return;
    }
    Pb__Point point = point_message(plan->point), restored = point_message(plan->restored);
    Pb__Reset message = PB__RESET__INIT;
    message.point = &point;
    message.restored = &restored;
    message.stamp = client->member.stamp = random_next(&client->random) | 1;
    message.discard = plan->discard;
    for (uint32_t i = 0; i < client->shards.count; i++) {
        struct control *control = client_shard(client, i);
        message.source = client->views[i].source;
        message.state_lost = plan->state_lost && message.source == PB__SOURCE__SEED;
        control->expected = true;
        channel_send_copy(control->remote.channel, &message.base, job, size);
    }
    free(job);
    log_reset(client);
    client_enter(client, PHASE_RESETTING);
}

/* Nobody is seeded before all have room, so that a job that is too large leaves nothing behind. */
static void begin_seeding(struct client *client)
{
    for (uint32_t i = 0; i < client->shards.count; i++) {
        if (client->views[i].phase != PB__PHASE__READY && client->plan.restored.job &&
            !client->plan.foreign_parts) {
            if (client->views[i].read_failure.text[0])
                await_reading(client, client_shard(client, i), client->views[i].read_failure.text);
            else
                query(client); /* its file is damaged, and no longer listed */
            return;
        }
    }
    client->restarted = true;
    client_enter(client, PHASE_SEEDING);
    for (uint32_t i = 0; i < client->shards.count; i++) {
        struct control *control = client_shard(client, i);
        control->expected = client->views[i].phase != PB__PHASE__READY;
        control->next_seed = 0;
        channel_wake(control->remote.channel);
    }
}

static const float *own_values(const struct client *client, const struct chunk *chunk)
{
    if (client->plan.state_lost)
        return client->config.values + chunk->offset;
    const float *initial = client->config.initial[chunk->variable];
    return initial ? initial + (chunk->offset - client->layout->variables[chunk->variable].offset)
                   : zeros;
}

void joining_send_seed(void *owner)
{
    struct control *control = owner;
    const struct client *client = control->client;
    const struct layout *layout = client->layout;
    if (client->phase != PHASE_SEEDING || !control->expected)
        return;
    while (control->next_seed < layout->chunk_count &&
           layout->chunks[control->next_seed].shard != control->remote.index)
        control->next_seed++;
    if (control->next_seed == layout->chunk_count)
        return;
    Pb__Piece piece = PB__PIECE__INIT;
    piece.chunk = control->next_seed++;
    if (client->member.parts) {
        const struct chunk *stored = &client->member.parts[0]->layout.chunks[piece.chunk];
        const struct tensors *part = client->member.parts[stored->shard];
        piece_send(part, stored->shard_index, part->array_count, control->remote.channel,
                   &control->gather);
        return;
    }
    const struct chunk *chunk = &layout->chunks[piece.chunk];
    control->gather.count = control->gather.size = 0;
    gather_add(&control->gather, own_values(client, chunk), chunk->count * sizeof(float));
    channel_send_gather(control->remote.channel, &piece.base, &control->gather);
}

/* ---- Reading a checkpoint that other shards wrote */

void joining_free_parts(struct client *client)
{
    struct membership *member = &client->member;
    for (uint32_t i = 0; member->parts && member->parts[i]; i++)
        tensors_destroy(member->parts[i]);
    free(member->parts);
    member->parts = NULL;
    member->fetched_parts = 0;
}

static void fetch_next_part(struct client *client)
{
    struct membership *member = &client->member;
    struct part part = {.point = client->plan.restored,
                        .index = member->fetched_parts,
                        .count = client->plan.foreign_parts};
    uint32_t holder = 0;
    while (!view_has(&client->views[holder], part))
        holder++;
    struct error error = {"out of memory"};
    size_t size = 0;
    uint8_t *job = pack_job(client, &size);
    if (!member->parts)
        member->parts = calloc(part.count + 1, sizeof(struct tensors *));
    if (job && member->parts)
        member->parts[part.index] = tensors_create(part, job, size, UINT64_MAX, &error);
    free(job);
    if (!member->parts || !member->parts[part.index]) {
        client_fail(client, LW_ENOMEM, "cannot deal the checkpoint over these shards: %s",
                    error.text);
        return;
    }
    Pb__Point point;
    Pb__Part wanted = part_message(part, &point);
    Pb__Fetch fetch = PB__FETCH__INIT;
    fetch.part = &wanted;
    fetch.with_state = true;
    member->fetched_chunks = 0;
    client_enter(client, PHASE_FETCHING);
    request(client_shard(client, holder), &fetch.base);
}

static int receive_fetched(struct control *control, const struct frame *frame, struct error *error)
{
    struct client *client = control->client;
    struct membership *member = &client->member;
    struct tensors *part = member->parts[member->fetched_parts];
    if (frame->type == MESSAGE_PIECE)
        return piece_store(part, member->fetched_chunks++, frame, error);
    const Pb__Fetched *fetched = frame->header;
    control->expected = false;
    if (*fetched->failure) {
        log_warning(client->log, "%s cannot read a checkpoint: %s", control->remote.address.text,
                    fetched->failure);
        await_reading(client, control, fetched->failure);
    } else if (member->fetched_chunks != part->chunk_count) {
        return error_set(error, "it sent only part of a checkpoint");
    } else if (++member->fetched_parts < client->plan.foreign_parts) {
        fetch_next_part(client);
    } else {
        reset(client);
    }
    return 0;
}

/* ---- Deciding */

static bool should_yield(struct client *client)
{
    uint64_t steps_under_way = client->config.spec->async ? 2 * (uint64_t)client->token.world : 2;
    bool behind = client->plan.point.step > client->point.step + steps_under_way;
    if (!(client->plan.could_go_on || (client->plan.state_lost && behind)) ||
        client->now_ms >= client->connected_ms + COURTESY_MS)
        return false;
    error_format(&client->plan.reason, "a worker with newer values to seed a shard");
    return true;
}

static void make_plan(struct client *client)
{
    struct plan *plan = &client->plan;
    if (!plan->suspects_list)
        client->suspicion_ms = client->now_ms;
    struct planner planner = {
        .out_of_patience = client->now_ms - client->suspicion_ms >
                           3 * (uint64_t)client_shard(client, 0)->remote.timeout_ms,
        .spec = client->config.spec,
        .mine = client->has_values ? client->point : (struct point){0},
        .joined = client->joined,
        .contributed = client->contributed,
        .restart = client->config.restart && !client->restarted && !client->joined,
        .observer = client->config.observer,
        .courteous = client->now_ms < client->connected_ms + COURTESY_MS,
        .fresh_job = random_next(&client->random) | 1,
    };
    plan_make(plan, &planner, client->views, client->shards.count);
    if (plan->verdict == PLAN_END) {
        client_send_end(client, plan->point);
        if (plan->stored)
            shard_set_send_stored(&client->shards, plan->point);
        error_format(&plan->reason, "a shard to take note of the end of the previous job");
    }
    if (plan->verdict == PLAN_REFUSE) {
        client_fail(client, LW_EREFUSED, "%s", plan->reason.text);
    } else if (plan->verdict == PLAN_DONE) {
        client_miss_end(client, plan->point);
    } else if (plan->verdict == PLAN_END || plan->verdict == PLAN_WAIT || should_yield(client)) {
        pause_joining(client);
    } else if (plan->verdict == PLAN_ATTACH) {
        if (planner.restart)
            log_info(client->log,
                     "the job has live workers, so this one joins it instead of restarting");
        *client->config.spec = plan->spec;
        client->member.stamp = client->views[0].stamp;
        begin_attaching(client);
    } else {
        *client->config.spec = plan->spec;
        (plan->foreign_parts ? fetch_next_part : reset)(client);
    }
}

int joining_receive(struct control *control, const struct frame *frame, struct error *error)
{
    struct client *client = control->client;
    enum phase phase = client->phase;
    enum message_type type = frame->type;
    if (!control->expected)
        return frame_unexpected(frame, error);
    if (phase == PHASE_FETCHING && (type == MESSAGE_PIECE || type == MESSAGE_FETCHED))
        return receive_fetched(control, frame, error);
    control->expected = false;
    if (type == MESSAGE_STATE &&
        (phase == PHASE_QUERYING || phase == PHASE_RESETTING || phase == PHASE_SEEDING)) {
        struct view *view = &client->views[control->remote.index];
        int result = view_read(view, frame, error);
        view->address = control->remote.address.text;
        view->named = control->remote.named;
        return result;
    }
    if (type == MESSAGE_ATTACHED && phase == PHASE_ATTACHING)
        return receive_attached(control, frame->header, error);
    bool fits = (type == MESSAGE_LEAD && phase == PHASE_CLAIMING) ||
                (type == MESSAGE_ENLISTED && phase == PHASE_ENLISTING);
    return fits ? 0 : frame_unexpected(frame, error);
}

static void advance_linking(struct client *client)
{
    for (uint32_t i = 0; i < client->member.link_count; i++) {
        const struct link *link = &client->member.links[i];
        if (link->linked)
            continue;
        if (client->now_ms - client->phase_ms >= HANDSHAKE_TIMEOUT_MS)
            client_start_over(client, link->control, "a data connection got no answer");
        return;
    }
    client_enter(client, PHASE_LOADING);
    client->member.round++;
    client->member.exact = client->config.observer;
    links_pull_old(client, true);
}

static void advance_once(struct client *client)
{
    switch (client->phase) {
    case PHASE_CLAIMING:
        query(client);
        break;
    case PHASE_QUERYING:
        make_plan(client);
        break;
    case PHASE_PAUSED:
        if (client->now_ms >= client->resume_ms)
            claim(client);
        break;
    case PHASE_RESETTING:
        begin_seeding(client);
        break;
    case PHASE_SEEDING:
        begin_attaching(client);
        break;
    case PHASE_ATTACHING:
        client_enter(client, PHASE_LINKING);
        links_open(client);
        break;
    case PHASE_LINKING:
        advance_linking(client);
        break;
    case PHASE_LOADING:
        if (client->member.missing == 0)
            (client->config.observer ? start_running : enlist)(client);
        break;
    case PHASE_ENLISTING:
        start_running(client);
        break;
    default:
        break;
    }
}

void joining_advance(struct client *client)
{
    for (enum phase before = PHASE_DORMANT;
         client->phase != before && client_all_answered(client);) {
        before = client->phase;
        advance_once(client);
    }
}

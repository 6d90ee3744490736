#include "psd/job/queue.h"

#include <string.h>

#include "proto/base/util.h"
#include "proto/spec.h"

void queue_init(struct queue *queue, const Pb__Job *spec, uint64_t step, uint64_t position,
                const struct queue_hooks *hooks, void *context)
{
    memset(queue, 0, sizeof *queue);
    queue->spec = spec;
    queue->hooks = hooks;
    queue->context = context;
    queue->next_step = step;
    queue->position = position;
}

static bool is_rostered(const struct member *member)
{
    return member->first_step != NO_STEP;
}

/* ---- Steps and slices */

static uint64_t steps_left(const struct queue *queue)
{
    uint64_t limit = queue->spec->steps ? queue->spec->steps : MAX_COUNTER - 1;
    return limit - min_u64(limit, queue->next_step) + queue->spare_step_count;
}

static uint64_t samples_after(const struct queue *queue, uint64_t position)
{
    uint64_t limit = queue->spec->total_samples ? queue->spec->total_samples : MAX_COUNTER - 1;
    return limit - min_u64(limit, position);
}

static bool is_spent(const struct queue *queue)
{
    return queue->stopped || queue->over || steps_left(queue) == 0 ||
           (samples_after(queue, queue->position) == 0 && queue->spare_slice_count == 0);
}

/* A job that has given out all its steps ends where it is. */
static bool halts(const struct queue *queue)
{
    bool tidy = queue->spare_slice_count + queue->spare_step_count == 0 && !is_spent(queue);
    return queue->halted && (queue->rests || queue->rostered == 0 || tidy);
}

static bool is_exhausted(const struct queue *queue)
{
    return is_spent(queue) || halts(queue);
}

static void take_slice(struct queue *queue, uint64_t wanted, Pb__Token *token)
{
    if (queue->spare_slice_count == 0) {
        token->first_sample = queue->position;
        token->samples = min_u64(wanted, samples_after(queue, queue->position));
        queue->position += token->samples;
        return;
    }
    struct slice *spare = &queue->spare_slices[queue->spare_slice_count - 1];
    token->first_sample = spare->first;
    token->samples = min_u64(wanted, spare->count);
    spare->first += token->samples;
    spare->count -= token->samples;
    queue->spare_slice_count -= spare->count == 0;
}

/* Takes back the spares that lie at the very end, as if they had never been given out. */
static void rewind_spares(struct queue *queue)
{
    for (uint32_t i = 0; i < queue->spare_slice_count; i++) {
        struct slice *spare = &queue->spare_slices[i];
        if (spare->first + spare->count == queue->position) {
            queue->position = spare->first;
            *spare = queue->spare_slices[--queue->spare_slice_count];
            i = UINT32_MAX; /* start over */
        }
    }
    for (uint32_t i = 0; i < queue->spare_step_count; i++) {
        if (queue->spare_steps[i] + 1 == queue->next_step) {
            queue->next_step--;
            queue->spare_steps[i] = queue->spare_steps[--queue->spare_step_count];
            i = UINT32_MAX;
        }
    }
}

static void issue(struct queue *queue, struct member *member, struct ticket *ticket)
{
    ticket->issued = true;
    member->asking = false;
    member->issued_samples += ticket->token.samples;
    queue->hooks->token(queue->context, member, &ticket->token);
}

static void tell_last(struct queue *queue, struct member *member)
{
    queue->changes += !queue->over;
    queue->over = true;
    member->asking = false;
    queue->hooks->last(queue->context, member);
}

uint32_t queue_missing(const struct queue *queue, uint64_t now_ms)
{
    uint32_t quorum = 0, absent = now_ms < queue->expected.until_ms ? queue->expected.count : 0;
    if (queue->rostered > 0 || is_exhausted(queue))
        return 0;
    for (uint32_t i = 0; i < queue->member_count; i++) {
        const struct member *member = queue->members[i];
        if (member->quorum > quorum &&
            (!member->quorum_until_ms || now_ms < member->quorum_until_ms))
            quorum = member->quorum;
        absent -= absent > 0 && member->id <= queue->expected.last_id;
    }
    return (uint32_t)max_u64(absent, quorum - min_u64(quorum, queue->member_count));
}

static void put_all_on_roster(struct queue *queue, uint64_t clock)
{
    queue->roster_version += queue->rostered < queue->member_count;
    queue->rostered = queue->member_count;
    for (uint32_t i = 0; i < queue->member_count; i++) {
        struct member *member = queue->members[i];
        if (!is_rostered(member)) {
            member->first_step = member->next_step = queue->next_step;
            member->clock = clock;
        }
    }
}

/* ---- Sync mode */

static void open_step(struct queue *queue)
{
    Pb__Token common = PB__TOKEN__INIT;
    common.newcomers = queue->member_count - queue->rostered;
    put_all_on_roster(queue, 0);
    queue->hooks->opening(queue->context);
    queue->changes++;
    common.step = queue->next_step++;
    common.world = queue->holders = queue->member_count;
    common.position = queue->position;
    common.step_samples = common.stride = queue->batch_sum;
    for (uint32_t rank = 0; rank < common.world; rank++) {
        struct member *member = queue->members[rank];
        struct ticket *ticket = &member->tickets[common.step % 2];
        *ticket = (struct ticket){.token = common, .valid = true};
        ticket->token.rank = rank;
        take_slice(queue, member->samples, &ticket->token);
    }
    uint64_t next = queue->position;
    for (uint32_t rank = 0; rank < common.world; rank++) {
        struct member *member = queue->members[rank];
        Pb__Token *token = &member->tickets[common.step % 2].token;
        token->end_position = queue->position;
        token->next_first_sample = next;
        if (steps_left(queue) > 0)
            token->next_samples = min_u64(member->samples, samples_after(queue, next));
        next += member->samples;
    }
}

/* Whether somebody may yet hand back a slice, which one more step would then train on. */
static bool has_open_tickets(const struct queue *queue)
{
    for (uint32_t i = 0; i < queue->member_count && !queue->over && !queue->spec->aggregate; i++) {
        const struct member *member = queue->members[i];
        if (is_rostered(member) && (!member->asking || member->next_step < queue->next_step))
            return true;
    }
    return false;
}

/* A step's calls may all meet on a shard that a member has left already. So the others can get
 * further ahead of it than its two tickets reach, unless the queue holds them. */
static bool is_too_early(const struct queue *queue)
{
    for (uint32_t i = 0; i < queue->member_count && spec_is_held(queue->spec); i++) {
        if (is_rostered(queue->members[i]) && queue->members[i]->next_step < queue->next_step)
            return true;
    }
    return false;
}

/* Returns whether others may now be answered. */
static bool serve_sync(struct queue *queue, struct member *member, uint64_t now_ms)
{
    bool opens = !is_rostered(member) || member->next_step == queue->next_step;
    if (opens) {
        /* A newcomer has not seen the values of the newest step, so it cannot open another. */
        bool may_open = is_rostered(member) || queue->rostered == 0 || queue->over;
        if (!may_open || halts(queue) || queue_missing(queue, now_ms) > 0)
            return false;
        if (is_exhausted(queue) && has_open_tickets(queue))
            return false;
        if (is_exhausted(queue)) {
            tell_last(queue, member);
            return true;
        }
        if ((queue->held_back = is_too_early(queue)))
            return false;
        open_step(queue);
    }
    /* A backup worker skips the steps that went on without it. */
    uint64_t kept = queue->spec->aggregate ? 1 : 2;
    uint64_t step = max_u64(member->next_step + kept, queue->next_step) - kept;
    member->next_step = step + 1;
    issue(queue, member, &member->tickets[step % 2]);
    return opens || (queue->held_back && !is_too_early(queue));
}

/* ---- Async mode */

static bool can_serve(const struct queue *queue, const struct member *member)
{
    return !queue->over && (member->tickets[1].valid || !is_exhausted(queue));
}

/* Of those who still have work. */
static uint64_t slowest_clock(const struct queue *queue)
{
    uint64_t slowest = UINT64_MAX;
    for (uint32_t i = 0; i < queue->member_count; i++) {
        const struct member *member = queue->members[i];
        if (is_rostered(member) && (!member->asking || can_serve(queue, member)))
            slowest = min_u64(slowest, member->clock);
    }
    return slowest == UINT64_MAX ? 0 : slowest;
}

static void reserve(struct queue *queue, struct member *member)
{
    queue->hooks->opening(queue->context);
    struct ticket *ticket = &member->tickets[1];
    *ticket = (struct ticket){.token = PB__TOKEN__INIT, .valid = true};
    ticket->token.step = queue->spare_step_count ? queue->spare_steps[--queue->spare_step_count]
                                                 : queue->next_step++;
    take_slice(queue, member->samples, &ticket->token);
}

static bool all_flushed(const struct queue *queue)
{
    for (uint32_t i = 0; i < queue->member_count; i++) {
        if (!queue->members[i]->asking || !queue->members[i]->flushed ||
            queue->members[i]->tickets[1].valid)
            return false;
    }
    return true;
}

static void issue_async(struct queue *queue, struct member *member)
{
    if (!member->tickets[1].valid)
        reserve(queue, member);
    queue->changes++;
    member->tickets[0] = member->tickets[1];
    member->tickets[1].valid = false;
    Pb__Token *token = &member->tickets[0].token;
    token->rank = member->rank;
    token->world = queue->member_count;
    token->position = token->first_sample;
    token->end_position = token->first_sample + token->samples;
    token->step_samples = queue->batch_sum;
    token->held = member->held;

    /* The forecast is a reservation. Near the end there is none, so that all finish together. */
    if (!is_exhausted(queue) && steps_left(queue) > 2 * (uint64_t)token->world &&
        samples_after(queue, queue->position) > 2 * token->step_samples) {
        reserve(queue, member);
        token->next_first_sample = member->tickets[1].token.first_sample;
        token->next_samples = member->tickets[1].token.samples;
    }
    issue(queue, member, &member->tickets[0]);
}

static bool serve_async(struct queue *queue, struct member *member, uint64_t now_ms)
{
    bool joins = !is_rostered(member);
    uint32_t bound = queue->spec->max_staleness;
    if (joins && halts(queue))
        return false;
    if (joins && queue_missing(queue, now_ms) == 0)
        put_all_on_roster(queue, slowest_clock(queue));
    if (!can_serve(queue, member) && !halts(queue) && (queue->over || all_flushed(queue))) {
        tell_last(queue, member);
        return true;
    }
    if (is_rostered(member) && can_serve(queue, member) &&
        !(bound && member->clock >= slowest_clock(queue) + bound))
        issue_async(queue, member);
    member->held = member->asking;
    return joins || bound;
}

/* ---- Events */

static bool serve(struct queue *queue, struct member *member, uint64_t now_ms)
{
    return queue->spec->async ? serve_async(queue, member, now_ms)
                              : serve_sync(queue, member, now_ms);
}

void queue_advance(struct queue *queue, uint64_t now_ms)
{
    if (queue_missing(queue, now_ms) > 0)
        return;
    /* An answer late in the first round may allow one to an earlier member. */
    for (int round = 0; round < 2; round++) {
        for (uint32_t i = 0; i < queue->member_count; i++) {
            if (queue->members[i]->asking)
                serve(queue, queue->members[i], now_ms);
        }
    }
}

void queue_stop(struct queue *queue, uint64_t now_ms)
{
    queue->stopped = true;
    queue_advance(queue, now_ms);
}

void queue_end(struct queue *queue)
{
    queue->over = true;
}

void queue_expect(struct queue *queue, struct expected expected)
{
    queue->expected = expected;
}

void queue_halt(struct queue *queue, bool halted, uint64_t now_ms)
{
    queue->halted = halted;
    queue->rests = false;
    queue_advance(queue, now_ms);
}

/* With backup workers, one that rests has seen the last step close, and the others are late. */
bool queue_comes_to_rest(struct queue *queue)
{
    uint32_t resting = 0;
    for (uint32_t i = 0; i < queue->member_count; i++) {
        const struct member *member = queue->members[i];
        resting += is_rostered(member) && member->asking && member->flushed &&
                   (queue->spec->async ? !member->tickets[1].valid
                                       : member->next_step == queue->next_step);
    }
    uint32_t enough = queue->spec->aggregate && !queue->spec->async
                          ? (uint32_t)min_u64(queue->spec->aggregate, queue->rostered)
                          : queue->rostered;
    queue->rests |= halts(queue) && resting >= enough;
    return queue->rests;
}

static void place(struct queue *queue, struct member *member, uint32_t rank)
{
    queue->members[rank] = member;
    member->rank = rank;
}

/* Workers that hold the variables take weights and buffers from rank 0, so those who begin together
 * keep their launcher's order, as under DistributedDataParallel. */
static bool goes_before(const struct queue *queue, const struct member *member,
                        const struct member *other)
{
    if (spec_is_held(queue->spec) && (queue->rostered > 0 || member->place != other->place))
        return queue->rostered == 0 && member->place < other->place;
    return member->id < other->id;
}

void queue_add(struct queue *queue, struct member *member, uint64_t now_ms)
{
    uint32_t at = queue->member_count++;
    for (; at > 0 && goes_before(queue, member, queue->members[at - 1]); at--)
        place(queue, queue->members[at - 1], at);
    place(queue, member, at);
    queue->batch_sum += member->samples;
    member->first_step = NO_STEP;
    member->held = true; /* the values that it joined with grow old until it starts */
    queue_advance(queue, now_ms);
}

void queue_ask(struct queue *queue, struct member *member, bool flushed, uint64_t now_ms)
{
    if (queue->spec->async && member->tickets[0].valid) {
        member->tickets[0].valid = false;
        member->clock++;
    }
    member->asking = true;
    member->flushed = flushed;
    if (serve(queue, member, now_ms))
        queue_advance(queue, now_ms);
}

static bool is_unused(const struct queue *queue, const struct ticket *ticket, uint64_t used)
{
    if (!ticket->valid || queue->over)
        return false;
    if (!ticket->issued || used == NO_STEP)
        return !ticket->issued;
    return queue->spec->async ? ticket->token.step + 1 != used : ticket->token.step >= used;
}

static void hand_back(struct queue *queue, const Pb__Token *token)
{
    if (token->samples > 0 && queue->spare_slice_count < MAX_SPARES)
        queue->spare_slices[queue->spare_slice_count++] =
            (struct slice){token->first_sample, token->samples};
    if (queue->spec->async) {
        if (queue->spare_step_count < MAX_SPARES)
            queue->spare_steps[queue->spare_step_count++] = token->step;
    } else if (token->step + 1 == queue->next_step && queue->holders > 0 && --queue->holders == 0) {
        queue->next_step--;
    }
}

void queue_remove(struct queue *queue, struct member *member, uint64_t used, uint64_t now_ms)
{
    queue->member_count--;
    for (uint32_t at = member->rank; at < queue->member_count; at++)
        place(queue, queue->members[at + 1], at);
    queue->batch_sum -= member->samples;
    if (is_rostered(member)) {
        queue->rostered--;
        queue->changes++;
        queue->roster_version++;
    }
    for (size_t i = 0; i < COUNT_OF(member->tickets); i++) {
        if (is_unused(queue, &member->tickets[i], used))
            hand_back(queue, &member->tickets[i].token);
    }
    if (queue->spec->async || queue->rostered == 0)
        rewind_spares(queue);
    queue_advance(queue, now_ms);
}

void queue_restore(struct queue *queue, const Pb__Queue *state, uint64_t unheard_rosters)
{
    queue->roster_version = unheard_rosters;
    if (!state)
        return;
    queue->roster_version += state->roster_version;
    queue->next_step = state->next_step;
    queue->position = state->position;
    queue->holders = state->holders;
    queue->stopped |= state->stopped;
    queue->over = state->over;
    for (size_t i = 0; i + 1 < state->n_spare_slices; i += 2)
        queue->spare_slices[queue->spare_slice_count++] =
            (struct slice){state->spare_slices[i], state->spare_slices[i + 1]};
    for (size_t i = 0; i < state->n_spare_steps; i++)
        queue->spare_steps[queue->spare_step_count++] = state->spare_steps[i];
}

void queue_restore_member(struct queue *queue, struct member *member, const Pb__QueueMember *state,
                          uint64_t received)
{
    *member = (struct member){.id = state->id,
                              .samples = state->samples,
                              .first_step = state->first_step,
                              .clock = state->clock,
                              .held = true,
                              .next_step =
                                  min_u64(max_u64(state->first_step, received), queue->next_step)};
    for (size_t i = 0; i < COUNT_OF(member->tickets); i++) {
        const Pb__Token *token = i == 0 ? state->first : state->second;
        struct ticket *ticket = &member->tickets[i];
        if (!token)
            continue;
        *ticket = (struct ticket){*token, true,
                                  queue->spec->async ? token->step + 1 == received
                                                     : token->step < received};
        ticket->token.base = ((Pb__Token)PB__TOKEN__INIT).base;
        ticket->token.delays = NULL;
    }
    if (queue->spec->async && member->tickets[0].valid && !member->tickets[0].issued) {
        hand_back(queue, &member->tickets[0].token); /* it was on its way */
        member->tickets[0].valid = false;
    }
    place(queue, member, queue->member_count++);
    queue->rostered++;
    queue->batch_sum += member->samples;
}

uint64_t queue_furthest(const struct queue *queue)
{
    uint64_t furthest = queue->spec->async ? 0 : queue->next_step;
    for (uint32_t i = 0; i < queue->member_count; i++)
        furthest = max_u64(furthest, queue->members[i]->clock);
    return furthest;
}

void queue_visit_awaited(const struct queue *queue, void (*visit)(struct member *, void *context),
                         void *context)
{
    bool anyone_asks = false;
    for (uint32_t i = 0; queue->spec->async && i < queue->member_count; i++)
        anyone_asks |= queue->members[i]->asking;
    uint64_t slowest = anyone_asks ? slowest_clock(queue) : 0;
    for (uint32_t i = 0; anyone_asks && i < queue->member_count; i++) {
        struct member *member = queue->members[i];
        if (is_rostered(member) &&
            (is_exhausted(queue) ? !member->asking || !member->flushed
                                 : !member->asking && member->clock == slowest))
            visit(member, context);
    }
}

void queue_visit_laggards(const struct queue *queue, void (*visit)(struct member *, void *context),
                          void *context)
{
    bool async = queue->spec->async, anyone_held = false;
    uint64_t furthest = 0, slowest = async ? slowest_clock(queue) : 0;
    for (uint32_t i = 0; i < queue->member_count; i++) {
        const struct member *member = queue->members[i];
        if (is_rostered(member)) {
            anyone_held |= member->asking && can_serve(queue, member);
            furthest = max_u64(furthest, member->next_step + member->asking);
        }
    }
    for (uint32_t i = 0; i < queue->member_count && !queue->over; i++) {
        struct member *member = queue->members[i];
        bool lags = async ? anyone_held && member->clock == slowest : member->next_step < furthest;
        if (is_rostered(member) && !member->asking && lags)
            visit(member, context);
    }
}

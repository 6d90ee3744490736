#include "psd/lane/meetings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "psd/lane/combine.h"

#define BUCKETS 1024

struct party {
    struct attendee *attendee;
    uint32_t order, ticket;
    struct block *block; /* what it gives, */
    uint8_t *slot;       /* unless that lies in its arena, where the outcome then goes too */
    float weight;
    bool gives, takes;
    uint64_t site, kept;
};

struct meeting {
    struct meeting *next; /* the oldest first */
    uint64_t world, stream, number;
    uint32_t piece, size;
    uint32_t wire, elements;
    Pb__Call call; /* as the first party made it */
    char caller[WORKER_NAME_BYTES + 24];
    uint32_t awaited, count;
    struct party parties[]; /* by `order` */
};

static const struct layout *layout_of(const struct meetings *meetings)
{
    return &meetings->slots->holdings->live->layout;
}

static bool is_rostered(const struct peer *peer, const Pb__Call *call)
{
    return peer->first_step < call->step;
}

static void name_caller(const struct attendee *attendee, char *text, size_t size)
{
    bool ranked = attendee->seat.world;
    snprintf(text, size, "%s %u (%s)", ranked ? "rank" : "worker",
             ranked ? attendee->seat.rank : attendee->peer->id,
             attendee->peer->meter.account.latest.name);
}

static void dissolve(struct meetings *meetings, struct meeting **link)
{
    struct meeting *meeting = *link;
    *link = meeting->next;
    for (struct party *party = meeting->parties; party < meeting->parties + meeting->count;
         party++) {
        block_release(&meetings->blocks, party->block);
        party->attendee->open_pieces--;
    }
    free(meeting);
}

/* ---- Closing */

/* The first party keeps it, and so it goes with that one. */
static float *residual_of(const struct meeting *meeting)
{
    const struct party *first = meeting->parties;
    return meeting->count > 1 && first->site
               ? leftovers_of(&first->attendee->leftovers, first->site, meeting->piece,
                              meeting->elements, first->kept)
               : NULL;
}

/* Returns the outcome's block if any taker needs one. That is a giver's own, if there is one. */
static bool work_out(struct meetings *meetings, struct meeting *meeting, struct block **result,
                     size_t *giver_count)
{
    size_t outputs = 0;
    bool travels = false;
    for (struct party *party = meeting->parties; party < meeting->parties + meeting->count;
         party++) {
        if (party->gives)
            meetings->operands[(*giver_count)++] =
                (struct operand){party->block ? party->block->bytes : party->slot, party->weight};
        if (party->takes && party->slot)
            meetings->outputs[outputs++] = party->slot;
        travels |= party->takes && !party->slot;
        *result = *result ? *result : party->block;
    }
    if (!travels)
        *result = NULL;
    else if (*result)
        (*result)->holders++;
    else if (!(*result = block_take(&meetings->blocks, meeting->size)))
        return false;
    if (*result)
        meetings->outputs[outputs++] = (*result)->bytes;
    if (meeting->wire == WIRE_INT8)
        combine_int8(meeting->call.reduction, meetings->operands, *giver_count, meetings->outputs,
                     outputs, meeting->elements, residual_of(meeting));
    else
        combine(meeting->wire == WIRE_BF16 ? ELEMENT_BF16 : meeting->call.type,
                meeting->call.reduction, meetings->operands, *giver_count, meetings->outputs,
                outputs, meeting->size);
    return true;
}

static void close_meeting(struct meetings *meetings, struct meeting **link)
{
    struct meeting *meeting = *link;
    struct block *result = NULL;
    size_t givers = 0;
    bool done = meeting->size == 0 || work_out(meetings, meeting, &result, &givers);
    Pb__Outcome outcome = PB__OUTCOME__INIT;
    outcome.missing = meeting->size > 0 && givers == 0 && !call_reduces(&meeting->call);
    for (struct party *party = meeting->parties; party < meeting->parties + meeting->count;
         party++) {
        struct attendee *attendee = party->attendee;
        bool takes = party->takes && !outcome.missing;
        outcome.ticket = party->ticket;
        attendee->peer->meter.account.counts.value_bytes += takes ? meeting->size : 0;
        if (!done || !answers_add(&attendee->answers, &outcome,
                                  takes && !party->slot ? result : NULL, meeting->size))
            channel_break(attendee->answers.channel, "out of memory");
    }
    block_release(&meetings->blocks, result);
    dissolve(meetings, link);
}

void meetings_tell_discord(struct meetings *meetings, uint64_t world, const char *reason)
{
    log_warning(meetings->slots->log, "%s", reason);
    Pb__Discord discord = PB__DISCORD__INIT;
    discord.reason = (char *)reason;
    struct attendee *attendee;
    LIST_FOREACH(attendee, &meetings->attendees, link)
    {
        if (attendee->seat.world == world)
            channel_send(attendee->answers.channel, &discord.base);
    }
}

static void tell_discord(struct attendee *attendee, const struct meeting *meeting,
                         const Pb__Call *call)
{
    char caller[sizeof meeting->caller];
    name_caller(attendee, caller, sizeof caller);
    struct error reason;
    error_format(&reason, "%s called %s, but %s called %s", meeting->caller,
                 call_describe(&meeting->call).text, caller, call_describe(call).text);
    meetings_tell_discord(attendee->meetings, meeting->world, reason.text);
}

/* ---- Contributions */

static int check(const struct attendee *attendee, const struct frame *frame, struct error *error)
{
    const Pb__Contribution *given = frame->header;
    const struct layout *layout = layout_of(attendee->meetings);
    if (call_check(given->call, error) < 0)
        return -1;
    size_t width = element_bytes(given->wire == WIRE_BF16 ? ELEMENT_BF16 : given->call->type);
    bool ranked = attendee->seat.world;
    if (given->size > layout->frame_bytes || given->size % width != 0 || !layout->staging_slots ||
        given->wire >= WIRE_KINDS || (given->wire && given->call->type != ELEMENT_F32) ||
        (given->wire == WIRE_INT8 && given->size != wires[WIRE_INT8].size_bytes(given->count)) ||
        given->weight > MAX_SAMPLES ||
        given->slot > (attendee->peer->port.transport->mapped ? layout->staging_slots : 0) ||
        frame->payload_size != (given->gives && !given->slot ? given->size : 0) ||
        given->parties > attendee->seat.size || (given->parties > 0) != ranked ||
        (given->call->step > 0) == ranked || (given->call->step | given->position) >= MAX_COUNTER)
        return error_set(error, "it sent a Contribution that contradicts itself");
    if (attendee->open_pieces >= MAX_OPEN_PIECES)
        return error_set(error, "it has over %d pieces of calls under way; wait for some",
                         MAX_OPEN_PIECES);
    return 0;
}

void *attendee_route(struct attendee *attendee, const struct frame *frame, struct error *error)
{
    if (check(attendee, frame, error) < 0)
        return NULL;
    attendee->arriving = block_take(&attendee->meetings->blocks, frame->payload_size);
    if (!attendee->arriving)
        error_format(error, "out of memory for its frame");
    return attendee->arriving ? attendee->arriving->bytes : NULL;
}

static bool attends(const struct meeting *meeting, const struct attendee *attendee)
{
    for (uint32_t i = 0; i < meeting->count; i++) {
        if (meeting->parties[i].attendee == attendee)
            return true;
    }
    return false;
}

/* Sends and receives have no numbers, so each joins the oldest meeting that lacks it. Returns the
 * end of the bucket if there is none. */
static struct meeting **find(const struct attendee *attendee, const Pb__Contribution *given)
{
    uint64_t number = given->call->number, hash = given->stream + number * 4099 + given->piece;
    struct meeting **link = &attendee->meetings->buckets[random_next(&hash) % BUCKETS];
    for (const struct meeting *at; (at = *link); link = &(*link)->next) {
        if (at->stream == given->stream && at->number == number && at->piece == given->piece &&
            at->world == attendee->seat.world && !attends(at, attendee))
            break;
    }
    return link;
}

static bool make_room(struct meetings *meetings, uint32_t parties)
{
    if (parties <= meetings->room)
        return true;
    free(meetings->operands);
    free(meetings->outputs);
    meetings->operands = calloc(parties, sizeof *meetings->operands);
    meetings->outputs = calloc(parties + 1, sizeof *meetings->outputs);
    meetings->room = meetings->operands && meetings->outputs ? parties : 0;
    return meetings->room > 0;
}

static struct meeting *convene(struct attendee *attendee, const Pb__Contribution *given)
{
    uint32_t parties = given->parties;
    struct attendee *other;
    LIST_FOREACH(other, &attendee->meetings->attendees, link)
    {
        if (given->parties > 0)
            break;
        parties += is_rostered(other->peer, given->call);
    }
    struct meeting *meeting = make_room(attendee->meetings, parties)
                                  ? malloc(sizeof *meeting + parties * sizeof(struct party))
                                  : NULL;
    if (!meeting)
        return NULL;
    *meeting = (struct meeting){
        NULL,        attendee->seat.world, given->stream, given->call->number, given->piece,
        given->size, given->wire,          given->count,  *given->call,        .awaited = parties};
    name_caller(attendee, meeting->caller, sizeof meeting->caller);
    return meeting;
}

static void add_party(struct meeting *meeting, struct attendee *attendee,
                      const Pb__Contribution *given)
{
    const struct layout *layout = layout_of(attendee->meetings);
    struct party party = {attendee,    given->rank,          given->ticket, attendee->arriving,
                          NULL,        (float)given->weight, given->gives,  given->takes,
                          given->site, given->kept};
    if (given->slot)
        party.slot = layout_slot(layout, attendee->answers.channel->shared + layout->arena_bytes,
                                 given->slot - 1);
    uint32_t at = meeting->count++;
    for (; at > 0 && meeting->parties[at - 1].order > party.order; at--)
        meeting->parties[at] = meeting->parties[at - 1];
    meeting->parties[at] = party;
    meeting->awaited--;
    attendee->arriving = NULL;
    attendee->open_pieces++;
    attendee->peer->meter.account.counts.gradient_bytes += given->gives ? given->size : 0;
}

int attendee_receive(struct attendee *attendee, const struct frame *frame, struct error *error)
{
    struct meetings *meetings = attendee->meetings;
    const Pb__Contribution *given = frame->header;
    if (frame->payload_size == 0 && check(attendee, frame, error) < 0)
        return -1;
    if (given->roster > meetings->slots->peers->roster_version)
        return FRAME_LATER; /* the news is on its way, over the control connection */
    if (!given->parties && !is_rostered(attendee->peer, given->call))
        return error_set(error, "it is not on the roster of its call's step");
    if (!meetings->buckets && !(meetings->buckets = calloc(BUCKETS, sizeof(struct meeting *))))
        return error_set(error, "out of memory");
    slots_advance(meetings->slots, given->call->step, given->position, false);
    struct meeting **link = find(attendee, given);
    if (!*link && !(*link = convene(attendee, given)))
        return error_set(error, "out of memory");
    struct meeting *meeting = *link;
    if (!calls_agree(&meeting->call, given->call) || meeting->size != given->size ||
        meeting->wire != given->wire || meeting->elements != given->count) {
        tell_discord(attendee, meeting, given->call);
        block_release(&meetings->blocks, attendee->arriving);
        attendee->arriving = NULL;
        return 0;
    }
    add_party(meeting, attendee, given);
    if (meeting->awaited == 0)
        close_meeting(meetings, link);
    return 0;
}

/* ---- Coming and going */

void attendee_enter(struct attendee *attendee, struct meetings *meetings, struct peer *peer,
                    struct seat seat)
{
    *attendee = (struct attendee){.meetings = meetings, .peer = peer, .seat = seat};
    answers_init(&attendee->answers, &meetings->blocks, peer->port.channel);
    LIST_INSERT_HEAD(&meetings->attendees, attendee, link);
}

/* What it gave goes with it. A meeting of fixed ranks then stays open until the others go too. */
static void withdraw(struct meetings *meetings, struct meeting *meeting, struct attendee *attendee)
{
    uint32_t at = 0;
    while (at < meeting->count && meeting->parties[at].attendee != attendee)
        at++;
    if (at == meeting->count) {
        meeting->awaited -= !meeting->world && is_rostered(attendee->peer, &meeting->call);
        return;
    }
    block_release(&meetings->blocks, meeting->parties[at].block);
    memmove(&meeting->parties[at], &meeting->parties[at + 1],
            (--meeting->count - at) * sizeof(struct party));
    meeting->awaited += meeting->world != 0;
}

void attendee_leave(struct attendee *attendee, const char *reason)
{
    struct meetings *meetings = attendee->meetings;
    LIST_REMOVE(attendee, link);
    for (size_t i = 0; meetings->buckets && i < BUCKETS; i++) {
        for (struct meeting **link = &meetings->buckets[i]; *link;) {
            withdraw(meetings, *link, attendee);
            if ((*link)->count == 0 || (*link)->awaited == 0)
                close_meeting(meetings, link);
            else
                link = &(*link)->next;
        }
    }
    struct attendee *other;
    LIST_FOREACH(other, &meetings->attendees, link)
    {
        if (reason && attendee->seat.world && other->seat.world == attendee->seat.world &&
            !answers_add_gone(&other->answers, attendee->seat.rank,
                              attendee->peer->meter.account.latest.name, reason))
            channel_break(other->answers.channel, "out of memory");
    }
    block_release(&meetings->blocks, attendee->arriving);
    answers_free(&attendee->answers);
    leftovers_free(&attendee->leftovers);
}

void meetings_free(struct meetings *meetings)
{
    blocks_free(&meetings->blocks);
    free(meetings->buckets);
    free(meetings->operands);
    free(meetings->outputs);
}

#include "psd/lane/mirror.h"

#include <stdlib.h>
#include <string.h>

#include "psd/lane/ledger.h"
#include "psd/lane/mirror_rows.h"
#include "psd/lane/readers.h"
#include "psd/lane/rule.h"

/* Of rows' steps that wait for the shelf to arrive. Beyond this, training waits too. */
#define MAX_WAITING_BYTES (256 * MIB)
#define APPLIED_AT_ONCE 4 /* while it catches up, so that the new steps are answered meanwhile */

struct inlet {
    struct mirror *mirror;
    LIST_ENTRY(inlet) link;
    struct channel *channel; /* NULL once it is lost */
    struct row_source rows;
    uint32_t unanswered;
    bool told_level;
    void *block;     /* for a frame's sums */
    uint8_t *staged; /* whole chunks, until all of them have come */
    struct gather gather;
};

struct mirror {
    struct holdings holdings;
    uint64_t *versions;
    bool *has;
    uint32_t missing;
    struct point reach;
    uint64_t barrier;
    struct mirror_rows rows;
    struct readers readers;
    LIST_HEAD(, inlet) inlets;
    bool level, failed;
};

#define EACH_INLET(at, mirror)                                                                     \
    for (struct inlet * (at) = LIST_FIRST(&(mirror)->inlets); (at); (at) = LIST_NEXT(at, link))

/* ---- Chunks */

/* Finds where the payload goes: a whole chunk to its place, and sums to the inlet's block. */
static int check_copy(struct inlet *inlet, const struct frame *frame, struct error *error)
{
    const struct mirror *mirror = inlet->mirror;
    const struct holdings *holdings = &mirror->holdings;
    const Pb__Copy *copy = frame->header;
    const Pb__Work *work = copy->work;
    if (!work || work->n_pushes > MAX_FRAME_CHUNKS || copy->n_versions != work->n_pushes ||
        (copy->whole ? copy->n_updates : copy->n_weights) != work->n_pushes ||
        (work->horizon | work->position | copy->row_step) >= MAX_COUNTER)
        return error_set(error, "it sent a Copy that contradicts itself");
    size_t size = 0;
    inlet->gather.count = inlet->gather.size = 0;
    for (size_t i = 0; i < work->n_pushes; i++) {
        uint32_t index = work->pushes[i];
        if (index >= holdings->count || inlet->gather.count + MAX_COPIED_ARRAYS > MAX_FRAME_CHUNKS)
            return error_set(error, "it sent a chunk that does not exist");
        const struct chunk *chunk = holdings->at[index].chunk;
        if (copy->whole)
            holding_gather(holdings, index, &inlet->gather);
        else if (!mirror->has[index] || !rule_of(chunk) || i >= work->n_tuned ||
                 work->tuned[i] >= work->n_tunings / TUNING_NUMBERS ||
                 (copy->weights[i] > 0 &&
                  optimizer_arrays(chunk->updater.kind, work_tuning(work, i)) >
                      chunk->updater.arrays))
            return error_set(error, "it sent a step that this chunk cannot make");
        else if (copy->weights[i] > 0)
            size += holding_bytes(&holdings->at[index]);
    }
    if (size > holdings->live->layout.frame_bytes + LAYOUT_ALIGNMENT * sizeof(float) ||
        size + inlet->gather.size != frame->payload_size)
        return error_set(error, "it sent %zu bytes for chunks of %zu", frame->payload_size,
                         size + inlet->gather.size);
    return 0;
}

static void take_copy(struct inlet *inlet, const Pb__Copy *copy)
{
    struct mirror *mirror = inlet->mirror;
    const Pb__Work *work = copy->work;
    const float *sum = inlet->block;
    point_raise(&mirror->reach, work->horizon, work->position);
    mirror->barrier = max_u64(mirror->barrier, work->barrier);
    for (size_t i = 0; i < work->n_pushes; i++) {
        uint32_t index = work->pushes[i];
        struct holding *holding = &mirror->holdings.at[index];
        if (copy->whole) {
            *holding->updates = copy->updates[i];
            holding_note_copied(holding);
            mirror->missing -= !mirror->has[index];
            mirror->has[index] = true;
        } else if (copy->weights[i] > 0) {
            struct closing closing = {.last = {sum, .weight = 1},
                                      .count = 2,
                                      .total_weight = copy->weights[i],
                                      .tuning = work_tuning(work, i)};
            rule_of(holding->chunk)->close(&mirror->holdings, index, &closing);
            sum += holding->chunk->count;
        }
        mirror->versions[index] = copy->versions[i];
        readers_offer(&mirror->readers, index);
    }
    inlet->unanswered += (uint32_t)work->n_pushes + (copy->row_step > 0);
}

/* ---- Feeds */

/* Once it is level, it applies everything before it answers. */
static int advance(struct inlet *inlet, struct error *error)
{
    struct mirror *mirror = inlet->mirror;
    int result = 1;
    for (uint32_t i = 0; result > 0 && (mirror->level || i < APPLIED_AT_ONCE); i++)
        result = mirror_rows_apply(&mirror->rows, error);
    if (result > 0)
        channel_wake(inlet->channel);
    if (result == 0 && !mirror->level && mirror->missing == 0 &&
        mirror_rows_have_shelves(&mirror->rows)) {
        mirror->level = true;
        EACH_INLET(each, mirror) {
            if (each->channel)
                channel_wake(each->channel);
        }
    }
    return result < 0 ? -1 : 0;
}

static void fail(struct inlet *inlet, const struct error *error)
{
    inlet->mirror->failed = true;
    channel_refuse(inlet->channel, false, "%s", error->text);
    inlet->channel = NULL;
}

static void *route(void *owner, const struct frame *frame, struct error *error)
{
    struct inlet *inlet = owner;
    if (frame->type != MESSAGE_COPY)
        return inlet->block;
    if (check_copy(inlet, frame, error) < 0)
        return NULL;
    const Pb__Copy *copy = frame->header;
    if (!copy->whole)
        return inlet->block;
    /* A copy that could take over must not be left with half of a value that a worker has set. */
    if (inlet->mirror->level && (inlet->staged = malloc(frame->payload_size)))
        return inlet->staged;
    for (size_t i = 0; i < copy->work->n_pushes; i++) { /* until all of it has come */
        inlet->mirror->missing += inlet->mirror->has[copy->work->pushes[i]];
        inlet->mirror->has[copy->work->pushes[i]] = false;
    }
    return channel_scatter(inlet->channel, &inlet->gather);
}

static void unstage(struct inlet *inlet)
{
    const struct iovec *part = inlet->gather.parts;
    for (size_t at = 0; at < inlet->gather.size; at += part++->iov_len)
        memcpy(part->iov_base, inlet->staged + at, part->iov_len);
    free(inlet->staged);
    inlet->staged = NULL;
}

static int take(struct inlet *inlet, const struct frame *frame, struct error *error)
{
    struct mirror_rows *rows = &inlet->mirror->rows;
    if (frame->type == MESSAGE_HEARTBEAT)
        return 0;
    if (frame->type == MESSAGE_COPY_ROWS) {
        inlet->unanswered +=
            ((const Pb__CopyRows *)frame->header)->kind == PB__COPY_ROWS__KIND__VALUES;
        return mirror_rows_receive(rows, &inlet->rows, frame, error);
    }
    if (frame->type != MESSAGE_COPY)
        return frame_unexpected(frame, error);
    const Pb__Copy *copy = frame->header;
    if (frame->payload_size == 0 && check_copy(inlet, frame, error) < 0)
        return -1;
    if (inlet->staged)
        unstage(inlet);
    take_copy(inlet, copy);
    return copy->row_step ? mirror_rows_end_step(rows, &inlet->rows, copy->row_step - 1, error) : 0;
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct inlet *inlet = owner;
    if (take(inlet, frame, error) < 0 || advance(inlet, error) < 0)
        fail(inlet, error);
    else
        channel_wake(inlet->channel);
    return 0;
}

static void answer(void *owner)
{
    struct inlet *inlet = owner;
    const struct mirror *mirror = inlet->mirror;
    struct error error;
    if (!mirror->level && advance(inlet, &error) < 0) {
        fail(inlet, &error);
        return;
    }
    Pb__Kept kept = PB__KEPT__INIT;
    kept.count = inlet->unanswered;
    kept.level = mirror->level;
    bool crowded = !mirror->level && mirror->rows.waiting_bytes > MAX_WAITING_BYTES;
    if (crowded || mirror->failed || (kept.count == 0 && kept.level == inlet->told_level))
        return;
    inlet->unanswered = 0;
    inlet->told_level = kept.level;
    channel_send(inlet->channel, &kept.base);
}

static void lose(void *owner, enum loss loss UNUSED, const char *reason UNUSED)
{
    ((struct inlet *)owner)->channel = NULL;
}

bool mirror_accept(struct mirror *mirror, struct channel *channel, const Pb__Feed *feed)
{
    static const struct channel_handler handler = {
        .route = route, .receive = receive, .drained = answer, .lost = lose};
    struct inlet *inlet = mirror->failed ? NULL : calloc(1, sizeof *inlet);
    if (!inlet || !(inlet->block = malloc(MAX_CHUNK_BYTES + LAYOUT_ALIGNMENT * sizeof(float)))) {
        free(inlet);
        channel_close(channel);
        return false;
    }
    inlet->mirror = mirror;
    inlet->channel = channel;
    LIST_INSERT_HEAD(&mirror->inlets, inlet, link);
    mirror_rows_add(&mirror->rows, &inlet->rows, feed);
    channel_adopt(channel, &handler, inlet);
    channel_send(channel, &((Pb__Fed)PB__FED__INIT).base);
    return true;
}

bool mirror_link(struct mirror *mirror, struct channel *channel)
{
    return readers_add(&mirror->readers, channel);
}

/* A lost feed is its owner's to report, who notices when this side falls silent. */
void mirror_tick(struct mirror *mirror, uint64_t awake_ms, uint64_t limit_ms)
{
    const struct row_source *first = LIST_FIRST(&mirror->rows.sources);
    if (mirror->level && first && !LIST_NEXT(first, link))
        shelf_tidy(mirror->rows.shelf);
    struct error error;
    bool crowded = mirror_rows_check_room(&mirror->rows, &error) < 0; /* perhaps by another job */
    EACH_INLET(inlet, mirror) {
        if (inlet->channel && crowded)
            fail(inlet, &error);
        else if (inlet->channel &&
                 channel_count_silence(inlet->channel, awake_ms, false) >= limit_ms)
            channel_lose(inlet->channel, LOSS_BROKEN, "it is silent");
        else if (inlet->channel && channel_is_drained(inlet->channel))
            channel_send(inlet->channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
    }
    readers_tick(&mirror->readers, awake_ms, limit_ms);
}

/* ---- Its life */

bool mirror_close(struct mirror *mirror)
{
    readers_close(&mirror->readers);
    mirror_rows_clear(&mirror->rows);
    for (struct inlet *inlet = LIST_FIRST(&mirror->inlets), *next; inlet; inlet = next) {
        next = LIST_NEXT(inlet, link);
        if (inlet->channel)
            channel_close(inlet->channel);
        free(inlet->block);
        free(inlet->staged);
        free(inlet);
    }
    LIST_INIT(&mirror->inlets);
    return mirror->level && !mirror->failed && mirror->missing == 0;
}

void mirror_begin(struct mirror *mirror)
{
    const struct holdings *holdings = &mirror->holdings;
    mirror->failed = !mirror_close(mirror);
    mirror->barrier = 0;
    mirror->reach = holdings->live->part.point;
    for (uint32_t i = 0; i < holdings->count; i++) {
        struct holding *holding = &holdings->at[i];
        mirror->versions[i] = rule_of(holding->chunk) ? mirror->reach.step : NEVER;
        shown_restart(&holding->shown, holding->value, holding->chunk->count);
    }
}

struct mirror *mirror_create(struct tensors *live, struct shelf *shelf, uint32_t lane,
                             uint32_t lane_count)
{
    struct mirror *mirror = calloc(1, sizeof *mirror);
    if (!mirror)
        return NULL;
    const struct holdings *holdings = &mirror->holdings;
    mirror->rows = (struct mirror_rows){holdings, .shelf = shelf};
    if (!holdings_init(&mirror->holdings, live, lane, lane_count) ||
        !(mirror->versions = calloc(holdings->count + 1, sizeof *mirror->versions)) ||
        !(mirror->has = calloc(holdings->count + 1, sizeof *mirror->has))) {
        mirror_destroy(mirror);
        return NULL;
    }
    mirror->readers = (struct readers){holdings, mirror->versions, .reach = &mirror->reach};
    mirror->reach = live->part.point;
    mirror->missing = holdings->count;
    mirror->level = holdings->count == 0;
    return mirror;
}

uint64_t mirror_barrier(const struct mirror *mirror)
{
    return mirror->barrier;
}

uint64_t *mirror_bequeath(struct mirror *mirror, struct holdings *holdings, struct point *reach)
{
    uint64_t *versions = mirror->versions;
    mirror_close(mirror);
    *holdings = mirror->holdings;
    *reach = mirror->reach;
    free(mirror->has);
    free(mirror);
    return versions;
}

void mirror_destroy(struct mirror *mirror)
{
    struct holdings holdings;
    if (!mirror)
        return;
    free(mirror_bequeath(mirror, &holdings, &(struct point){0}));
    holdings_free(&holdings);
}

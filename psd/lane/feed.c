#include "psd/lane/feed.h"

#include <stdlib.h>
#include <string.h>

#include "proto/bitset.h"
#include "proto/pages.h"

#define NOT_FED UINT32_MAX

/* A new replica shares the link with training, whose steps it also takes for the chunks that it
 * has. So a step lets it have a share of those that it lacks, and a smaller one of all. */
#define FIRST_ALLOWANCE_BYTES MIB
#define SHARES_OF_THE_REST 6
#define SHARES_OF_ALL 128

/* On a busy link, a lane may well close no chunk for a tick. */
#define IDLE_TICKS 3

/* A chunk's last step. */
struct kept_step {
    float *sum;
    float weight; /* 0 if it was empty */
    union tuning tuning;
};

struct fed_chunk {
    uint32_t target; /* its index on the replica's lane, or NOT_FED */
    uint32_t owed;   /* this feed's share of its pending count */
    bool synced;     /* the replica has it, or will before its next step */
};

struct feed {
    struct feeder *feeder;
    LIST_ENTRY(feed) link;
    enum feed_role role;
    struct channel *channel;
    struct error loss;
    bool level;
    bool guards_rows; /* the anchor is pending until it is level */

    struct fed_chunk *chunks;
    struct bitset steps, wholes;     /* to send, of pending chunks */
    struct bitset later;             /* to send whole, when there is nothing else */
    struct byte_queue flights;       /* the chunks that the next acknowledgements are for */
    uint64_t all_bytes, later_bytes; /* of one array of those chunks, at first and now */
    double allowance_bytes;          /* of them, that may go now */
    uint32_t ticks;                  /* since a chunk last stepped */
    struct feed_rows rows;
    struct gather gather;
};

#define EACH_FEED(feed, feeder)                                                                    \
    for (struct feed * (feed) = LIST_FIRST(&(feeder)->feeds); (feed);                              \
         (feed) = LIST_NEXT(feed, link))

/* ---- Pending chunks */

static void owe(struct feed *feed, uint32_t index)
{
    feed->chunks[index].owed++;
    feed->feeder->pending[index]++;
    feed->feeder->all_pending++;
    if (feed->channel)
        channel_wake(feed->channel);
}

static void repay(struct feed *feed, uint32_t index, uint32_t count)
{
    struct feeder *feeder = feed->feeder;
    feed->chunks[index].owed -= count;
    feeder->pending[index] -= count;
    feeder->all_pending -= count;
    if (count > 0 && feeder->pending[index] == 0)
        feeder->release(feeder->owner, index);
}

static bool is_fed(const struct feed *feed)
{
    return feed->role == FEED_GUARD || !feed->loss.text[0];
}

static void repay_all(struct feed *feed)
{
    for (uint32_t i = 0; i < feed->feeder->holdings->count; i++)
        repay(feed, i, feed->chunks[i].owed);
}

static void lose(void *owner, enum loss loss UNUSED, const char *reason)
{
    struct feed *feed = owner;
    error_format(&feed->loss, "%s: %s", feed->channel->peer, reason);
    feed->channel = NULL;
    feed_rows_free(&feed->rows);
    if (feed->role == FEED_BUILD)
        repay_all(feed);
    feed->feeder->wake(feed->feeder->context);
}

/* The loss is reported later, and until then the chunk holds everything up. */
static void run_out_of_memory(struct feed *feed, uint32_t index)
{
    owe(feed, index);
    if (feed->channel)
        channel_break(feed->channel, "out of memory");
    else
        error_format(&feed->loss, "psd is out of memory");
    feed->feeder->wake(feed->feeder->context);
}

/* ---- Out */

struct copy_frame {
    Pb__Copy copy;
    Pb__Work work;
    uint32_t pushes[MAX_FRAME_CHUNKS], tuned[MAX_FRAME_CHUNKS];
    uint64_t versions[MAX_FRAME_CHUNKS], updates[MAX_FRAME_CHUNKS];
    float weights[MAX_FRAME_CHUNKS];
    union tuning tunings[MAX_FRAME_CHUNKS];
};

static void begin_frame(struct copy_frame *frame, const struct feeder *feeder)
{
    frame->copy = (Pb__Copy)PB__COPY__INIT;
    frame->copy.work = &frame->work;
    frame->copy.versions = frame->versions;
    frame->copy.weights = frame->weights;
    frame->copy.updates = frame->updates;
    frame->work = (Pb__Work)PB__WORK__INIT;
    frame->work.pushes = frame->pushes;
    frame->work.tuned = frame->tuned;
    frame->work.tunings = (double *)frame->tunings;
    frame->work.horizon = feeder->reach->step;
    frame->work.position = feeder->reach->position;
    frame->work.barrier = *feeder->barrier < MAX_COUNTER ? *feeder->barrier : 0;
}

static void note_flight(struct feed *feed, uint32_t index)
{
    if (!byte_queue_append(&feed->flights, &index, sizeof index))
        run_out_of_memory(feed, index);
}

static void add_chunk(struct feed *feed, struct copy_frame *frame, uint32_t index)
{
    const struct feeder *feeder = feed->feeder;
    const struct holding *holding = &feeder->holdings->at[index];
    const struct kept_step *step = &feeder->steps[index];
    frame->pushes[frame->work.n_pushes++] = feed->chunks[index].target;
    frame->versions[frame->copy.n_versions++] = feeder->version_of(feeder->owner, index);
    note_flight(feed, index);
    if (frame->copy.whole) {
        frame->updates[frame->copy.n_updates++] = *holding->updates;
        holding_gather(feeder->holdings, index, &feed->gather);
        return;
    }
    frame->weights[frame->copy.n_weights++] = step->weight;
    work_add_tuning(&frame->work, &step->tuning);
    if (step->weight > 0)
        gather_add(&feed->gather, step->sum, holding_bytes(holding));
}

/* The lowest first, as for workers. The memory is lent, since a pending chunk stays as it is. */
static void send_chunks(struct feed *feed, struct copy_frame *frame, struct bitset *set)
{
    const struct holdings *holdings = feed->feeder->holdings;
    while (set->count > 0 && feed->gather.count + MAX_COPIED_ARRAYS <= MAX_FRAME_CHUNKS &&
           frame->work.n_pushes < MAX_FRAME_CHUNKS) {
        uint32_t index = bitset_lowest(set);
        size_t size =
            holding_bytes(&holdings->at[index]) * (frame->copy.whole ? MAX_COPIED_ARRAYS : 1);
        if (frame->work.n_pushes > 0 &&
            feed->gather.size + size > holdings->live->layout.frame_bytes)
            break;
        bitset_pop(set);
        if (set == &feed->later) {
            owe(feed, index);
            feed->later_bytes -= holding_bytes(&holdings->at[index]);
            feed->allowance_bytes -= (double)holding_bytes(&holdings->at[index]);
        }
        feed->chunks[index].synced = true;
        add_chunk(feed, frame, index);
    }
    channel_send_gather(feed->channel, &frame->copy.base, &feed->gather);
}

/* A step of the rows ends in the same frame as the anchor's, so a replica has both or neither. */
static void send_news(struct feed *feed, struct copy_frame *frame, const struct row_news *news)
{
    uint32_t anchor = feed->feeder->holdings->anchor;
    if (news->row_step || news->header.kind == PB__COPY_ROWS__KIND__VALUES)
        note_flight(feed, anchor);
    if (news->row_step) {
        frame->copy.row_step = news->row_step;
        if (bitset_remove(&feed->steps, anchor))
            add_chunk(feed, frame, anchor);
        send_chunks(feed, frame, &feed->steps);
        return;
    }
    if (news->size > 0)
        gather_add(&feed->gather, news->payload, news->size);
    channel_send_gather(feed->channel, &news->header.base, &feed->gather);
}

static void send_next(void *owner)
{
    struct feed *feed = owner;
    struct copy_frame frame;
    struct error error;
    const struct row_news *news = feed_rows_next(&feed->rows);
    begin_frame(&frame, feed->feeder);
    feed->gather.count = feed->gather.size = 0;
    frame.copy.whole = !news && feed->steps.count == 0;
    if (news)
        send_news(feed, &frame, news);
    else if (feed->steps.count + feed->wholes.count > 0 ||
             (feed->later.count > 0 && feed->allowance_bytes > 0))
        send_chunks(feed, &frame,
                    feed->steps.count    ? &feed->steps
                    : feed->wholes.count ? &feed->wholes
                                         : &feed->later);
    else if (feed->rows.cut &&
             feed_rows_send_cut(&feed->rows, feed->channel, &feed->gather, &error) < 0)
        channel_break(feed->channel, "there was no memory for the rows that changed while they "
                                     "were copied; raise --max-memory");
}

/* ---- In */

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct feed *feed = owner;
    const Pb__Kept *kept = frame->header;
    if (frame->type == MESSAGE_HEARTBEAT)
        return 0;
    if (frame->type != MESSAGE_KEPT ||
        kept->count > byte_queue_size(&feed->flights) / sizeof(uint32_t))
        return frame_unexpected(frame, error);
    for (uint32_t i = 0, index = 0; i < kept->count; i++) {
        memcpy(&index, feed->flights.bytes + feed->flights.start, sizeof index);
        byte_queue_skip(&feed->flights, sizeof index);
        repay(feed, index, 1);
    }
    if (kept->level && !feed->level) {
        feed->level = true;
        if (feed->guards_rows)
            repay(feed, feed->feeder->holdings->anchor, 1);
        feed->feeder->wake(feed->feeder->context);
    }
    return 0;
}

static bool begin_rows(struct feed *feed, bool synced)
{
    const struct feeder *feeder = feed->feeder;
    bool stepped = feed->rows.some && !feeder->holdings->spec->async;
    return feed_rows_begin(&feed->rows, synced ? NULL : feeder->shelf,
                           stepped ? feeder->version_of(feeder->owner, feeder->holdings->anchor)
                                   : 0);
}

void feed_connect(struct feed *feed, struct channel *channel)
{
    static const struct channel_handler handler = {
        .receive = receive, .drained = send_next, .lost = lose};
    feed->channel = channel;
    channel_adopt(channel, &handler, feed);
    if (feed->loss.text[0] || (feed->role == FEED_BUILD && !begin_rows(feed, false)))
        channel_break(channel, "out of memory");
}

/* ---- Feeds */

static void free_feed(struct feed *feed)
{
    if (feed->channel)
        channel_close(feed->channel);
    feed_rows_free(&feed->rows);
    bitset_free(&feed->steps);
    bitset_free(&feed->wholes);
    bitset_free(&feed->later);
    free(feed->flights.bytes);
    free(feed->chunks);
    free(feed);
}

static size_t room_for_sum(const struct holding *holding)
{
    return rule_of(holding->chunk) ? round_up(holding->chunk->count, LAYOUT_ALIGNMENT) : 0;
}

static bool make_steps(struct feeder *feeder)
{
    const struct holdings *holdings = feeder->holdings;
    if (feeder->steps)
        return true;
    size_t elements = 0;
    for (uint32_t i = 0; i < holdings->count; i++)
        elements += room_for_sum(&holdings->at[i]);
    feeder->sums_bytes = elements * sizeof(float);
    float *next = feeder->sums = feeder->sums ? feeder->sums : pages_alloc(feeder->sums_bytes);
    feeder->steps = next ? calloc(holdings->count + 1, sizeof *feeder->steps) : NULL;
    for (uint32_t i = 0; feeder->steps && i < holdings->count;
         next += room_for_sum(&holdings->at[i++]))
        feeder->steps[i].sum = next;
    return feeder->steps != NULL;
}

/* Both lanes have their chunks in the order of the layout. Returns how many they share. */
static uint32_t match_chunks(struct feed *feed, const uint32_t *numbers, uint32_t count)
{
    const struct holdings *holdings = feed->feeder->holdings;
    const struct layout *layout = &holdings->live->layout;
    uint32_t shared = 0;
    feed->rows.all = true;
    for (uint32_t i = 0, at = 0; i < holdings->count; i++) {
        uint32_t number = (uint32_t)(holdings->at[i].chunk - layout->chunks);
        while (at < count && numbers[at] < number)
            at++;
        bool shares = at < count && numbers[at] == number;
        feed->chunks[i].target = shares ? at : NOT_FED;
        shared += shares;
        if (number < layout->first_anchor)
            continue;
        uint32_t section = number - layout->first_anchor;
        feed->rows.sections[section / 8] |= (uint8_t)(shares << section % 8);
        feed->rows.some |= shares;
        feed->rows.all &= shares;
    }
    return shared;
}

static void start_feed(struct feed *feed, bool synced)
{
    const struct holdings *holdings = feed->feeder->holdings;
    LIST_INSERT_HEAD(&feed->feeder->feeds, feed, link);
    for (uint32_t i = 0; i < holdings->count; i++) {
        feed->chunks[i].synced = synced;
        if (feed->chunks[i].target == NOT_FED || synced)
            continue;
        bitset_add(feed->role == FEED_GUARD ? &feed->wholes : &feed->later, i);
        if (feed->role == FEED_GUARD)
            owe(feed, i);
        else
            feed->all_bytes += holding_bytes(&holdings->at[i]);
    }
    feed->later_bytes = feed->all_bytes;
    feed->allowance_bytes = FIRST_ALLOWANCE_BYTES;
    feed->guards_rows = feed->role == FEED_GUARD && feed->rows.some && !synced;
    if (feed->guards_rows)
        owe(feed, holdings->anchor);
}

bool feeder_add(struct feeder *feeder, const struct feed_plan *plan, struct feed **result,
                uint8_t *sections)
{
    uint32_t count = feeder->holdings->count;
    uint32_t *numbers = calloc(plan->layout->shares[plan->part].chunk_count + 1, sizeof *numbers);
    struct feed *feed = numbers && make_steps(feeder) ? malloc(sizeof *feed) : NULL;
    if (feed)
        *feed = (struct feed){feeder, .role = plan->role, .rows.spec = feeder->holdings->spec};
    bool made = feed && (feed->chunks = calloc(count + 1, sizeof *feed->chunks)) &&
                bitset_init(&feed->steps, count) && bitset_init(&feed->wholes, count) &&
                bitset_init(&feed->later, count);
    bool shares = made && match_chunks(feed, numbers,
                                       layout_lane(plan->layout, plan->part, plan->lane,
                                                   plan->lane_count, numbers)) > 0;
    free(numbers);
    made = made && (!shares || plan->role == FEED_BUILD || begin_rows(feed, plan->synced));
    *result = made && shares ? feed : NULL;
    if (*result) {
        memcpy(sections, feed->rows.sections, sizeof feed->rows.sections);
        start_feed(feed, plan->synced);
    } else if (feed) {
        free_feed(feed);
    }
    return made;
}

/* All are out of the list before any chunk is released, and so steps on. */
void feeder_end(struct feeder *feeder, enum feed_role role)
{
    LIST_HEAD(, feed) ended = LIST_HEAD_INITIALIZER(ended);
    for (struct feed *feed = LIST_FIRST(&feeder->feeds), *next; feed; feed = next) {
        next = LIST_NEXT(feed, link);
        if (feed->role != role)
            continue;
        if (feed->channel)
            channel_close(feed->channel);
        feed->channel = NULL;
        LIST_REMOVE(feed, link);
        LIST_INSERT_HEAD(&ended, feed, link);
    }
    for (struct feed *feed = LIST_FIRST(&ended), *next; feed; feed = next) {
        next = LIST_NEXT(feed, link);
        repay_all(feed);
        free_feed(feed);
    }
}

static void allow(struct feed *feed, double bytes)
{
    feed->allowance_bytes += bytes;
    if (feed->channel && feed->later.count > 0)
        channel_wake(feed->channel);
}

/* For one chunk's step. */
static void pace(struct feed *feed)
{
    double step_bytes =
        (double)feed->later_bytes / SHARES_OF_THE_REST + (double)feed->all_bytes / SHARES_OF_ALL;
    double most_bytes = FIRST_ALLOWANCE_BYTES + step_bytes;
    feed->ticks = 0;
    feed->allowance_bytes = feed->allowance_bytes < most_bytes ? feed->allowance_bytes : most_bytes;
    allow(feed, step_bytes / feed->feeder->stepping_count);
}

void feeder_tick(struct feeder *feeder, uint64_t awake_ms, uint64_t limit_ms)
{
    EACH_FEED(feed, feeder) {
        if (++feed->ticks >= IDLE_TICKS)
            allow(feed, (double)feed->later_bytes);
        if (feed->channel && channel_count_silence(feed->channel, awake_ms, false) >= limit_ms)
            channel_lose(feed->channel, LOSS_BROKEN, "it does not answer");
        else if (feed->channel && channel_is_drained(feed->channel))
            channel_send(feed->channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
    }
}

void feeder_find_loss(const struct feeder *feeder, enum feed_role role, struct error *reason)
{
    EACH_FEED(feed, feeder) {
        if (feed->role == role && feed->loss.text[0])
            *reason = feed->loss;
    }
}

bool feeder_is_level(const struct feeder *feeder)
{
    EACH_FEED(feed, feeder) {
        if (feed->role == FEED_BUILD && (!feed->level || feed->loss.text[0]))
            return false;
    }
    return true;
}

bool feeder_init(struct feeder *feeder)
{
    for (uint32_t i = 0; i < feeder->holdings->count; i++)
        feeder->stepping_count += rule_of(feeder->holdings->at[i].chunk) != NULL;
    feeder->pending = calloc(feeder->holdings->count + 1, sizeof *feeder->pending);
    return feeder->pending != NULL;
}

void feeder_free(struct feeder *feeder)
{
    for (struct feed *feed = LIST_FIRST(&feeder->feeds), *next; feed; feed = next) {
        next = LIST_NEXT(feed, link);
        free_feed(feed);
    }
    pages_free(feeder->sums, feeder->sums_bytes);
    free(feeder->steps);
    free(feeder->pending);
}

/* ---- Changes */

struct closing feeder_keep_sum(struct feeder *feeder, uint32_t index, const struct closing *closing)
{
    struct kept_step *step = &feeder->steps[index];
    struct term last = closing->last;
    last.weight = closing->count == 1 ? 1 : last.weight;
    step->weight = closing->count == 1 ? 1 : closing->total_weight;
    step->tuning = *closing->tuning;
    feeder->holdings->kernels->add(step->sum, closing->earlier, last,
                                   feeder->holdings->at[index].chunk->count);
    return (struct closing){.last = {step->sum, .weight = 1},
                            .count = closing->count,
                            .total_weight = closing->total_weight,
                            .tuning = &step->tuning};
}

void feeder_note_step(struct feeder *feeder, uint32_t index, bool empty)
{
    if (empty && feeder->steps)
        feeder->steps[index].weight = 0;
    EACH_FEED(feed, feeder) {
        if (!is_fed(feed))
            continue;
        if (feed->later.count > 0)
            pace(feed);
        if (feed->chunks[index].target != NOT_FED && feed->chunks[index].synced) {
            bitset_add(&feed->steps, index);
            owe(feed, index);
        }
        if (index != feeder->holdings->anchor || !feed->rows.begun)
            continue;
        uint64_t version = feeder->version_of(feeder->owner, index);
        if (feed_rows_end_step(&feed->rows, version - (version > 0)))
            owe(feed, index);
        else
            run_out_of_memory(feed, index);
    }
}

void feeder_note_overwrite(struct feeder *feeder, uint32_t index)
{
    EACH_FEED(feed, feeder) {
        if (is_fed(feed) && feed->chunks[index].target != NOT_FED && feed->chunks[index].synced) {
            bitset_add(&feed->wholes, index);
            owe(feed, index);
        }
    }
}

void feeder_note_rows(struct feeder *feeder, const Pb__CopyRows *news, const struct row_term *term)
{
    EACH_FEED(feed, feeder) {
        if (!feed->rows.begun)
            continue;
        if (!feed_rows_add(&feed->rows, news, term))
            run_out_of_memory(feed, feeder->holdings->anchor);
        else if (news->kind == PB__COPY_ROWS__KIND__VALUES)
            owe(feed, feeder->holdings->anchor);
        else if (feed->channel)
            channel_wake(feed->channel);
    }
}

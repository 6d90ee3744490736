#include "libworker/core/errands.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define STRETCH_ALIGNMENT 64
#define FRAME_SLACK_BYTES 16 /* for padding */

/* ---- Memory */

/* The lowest that fits, which is the likeliest to be in the cache. */
static bool take_stretch(struct errands *errands, bool of_gradients, struct stretch *stretch,
                         size_t bytes)
{
    const struct client_config *config = errands->config;
    struct room *room = &errands->rooms[of_gradients];
    struct stretch *before = NULL;
    uint64_t at = 0;
    stretch->bytes = round_up(bytes + 1, STRETCH_ALIGNMENT);
    for (struct stretch *next = LIST_FIRST(room); next && next->at - 1 - at < stretch->bytes;
         next = LIST_NEXT(next, link)) {
        before = next;
        at = next->at - 1 + next->bytes;
    }
    if (stretch->bytes > config->layout->row_room_bytes - at)
        return (stretch->memory = malloc(stretch->bytes)) != NULL;
    stretch->at = at + 1;
    stretch->memory = (uint8_t *)(of_gradients ? config->gradients : config->values) +
                      config->layout->row_room_at + at;
    if (before)
        LIST_INSERT_AFTER(before, stretch, link);
    else
        LIST_INSERT_HEAD(room, stretch, link);
    return true;
}

static void detach(struct errand *errand)
{
    if (errand->out.at)
        LIST_REMOVE(&errand->out, link);
    if (errand->in.at)
        LIST_REMOVE(&errand->in, link);
    TAILQ_REMOVE(&errand->errands->all, errand, link);
    errand->errands = NULL;
}

/* The shards read a push until its step has closed, which the anchor's next value tells. */
static bool is_lent(const struct errand *errand)
{
    const struct exchange *exchange = errand->errands->exchange;
    if (errand->open_parcels > 0)
        return true;
    return errand->kind == ERRAND_PUSH &&
           (errand->serial == exchange->serial ||
            exchange->chunks->missing_by_variable[exchange->config->spec->n_variables - 1] > 0);
}

bool errands_are_lent(const struct errands *errands)
{
    const struct errand *errand;
    TAILQ_FOREACH(errand, &errands->all, link)
    {
        if (is_lent(errand))
            return true;
    }
    return false;
}

static void settle(struct errand *errand)
{
    if (errand->held || (errand->errands && (!errand->spent || is_lent(errand))))
        return;
    if (errand->errands)
        detach(errand);
    free(errand->out.at ? NULL : errand->out.memory);
    free(errand->in.at ? NULL : errand->in.memory);
    row_set_release(errand->set);
    free(errand);
}

static void settle_all(struct errands *errands)
{
    for (struct errand *errand = TAILQ_FIRST(&errands->all), *next; errand; errand = next) {
        next = TAILQ_NEXT(errand, link);
        settle(errand);
    }
}

void errand_release(struct errand *errand, bool spent)
{
    errand->held = false;
    errand->spent |= spent;
    settle(errand);
}

void parcel_end(struct row_parcel *parcel)
{
    struct errand *errand = parcel->errand;
    free(parcel);
    if (--errand->open_parcels > 0)
        return;
    if (errand->errands && errand->kind != ERRAND_PUSH)
        errand->errands->config->host->progressed |= errand->held;
    settle(errand);
}

void parcel_answered(struct row_parcel *parcel, const Pb__Rows *rows, const struct remote *shard)
{
    struct errand *errand = parcel->errand;
    errand->newest_step = max_u64(errand->newest_step, rows->step);
    if (rows->refused > 0)
        error_format(&errand->errands->refusal,
                     "shard %u at %s is full, and has refused %" PRIu64
                     " new row%s; it keeps all others. " FULL_ADVICE,
                     shard->index, shard->address.text, rows->refused, plural(rows->refused));
    parcel_end(parcel);
}

bool errands_take_refusal(struct errands *errands, struct error *error)
{
    if (!errands->refusal.text[0])
        return false;
    *error = errands->refusal;
    errands->refusal.text[0] = '\0';
    return true;
}

const struct errand *errands_awaited(const struct errands *errands, uint32_t *link)
{
    for (*link = 0; errands->queues && *link < errands->links->count; ++*link) {
        const struct row_parcel *parcel;
        STAILQ_FOREACH(parcel, &errands->queues[*link].unanswered, link)
        {
            if (parcel->errand->held)
                return parcel->errand;
        }
    }
    return NULL;
}

/* ---- Beginning */

static bool is_of(const struct errand *errand, const int64_t *keys, uint32_t count)
{
    bool repeats = keys && keys == errand->awaited_keys && count == errand->set->key_count;
    return (repeats && errand->open_parcels > 0) || row_set_is_of(errand->set, keys, count);
}

struct errand *errands_find(struct errands *errands, uint32_t table, const int64_t *keys,
                            uint32_t count, bool sets)
{
    struct errand *errand;
    TAILQ_FOREACH(errand, &errands->all, link)
    {
        if (!errand->spent && errand->set->table == table &&
            errand->serial == errands->exchange->serial && (errand->kind == ERRAND_SET) == sets &&
            is_of(errand, keys, count)) {
            errand->held = true;
            return errand;
        }
    }
    return NULL;
}

struct errand *errands_make(struct errands *errands, enum errand_kind kind, struct row_set *set)
{
    const struct client_config *config = errands->config;
    if (kind == ERRAND_PUSH && errands->pushed_serial != errands->exchange->serial)
        settle_all(errands);
    struct errand *errand = malloc(sizeof *errand);
    if (!errand)
        return NULL;
    *errand = (struct errand){
        .errands = errands,
        .held = true,
        .kind = kind,
        .set = row_set_hold(set),
        .serial = errands->exchange->serial + (kind == ERRAND_AHEAD),
        .step = errands->requests->token.step + (kind == ERRAND_AHEAD),
        .tuning = config->tunings[config->spec->tables[set->table]->group],
    };
    TAILQ_INSERT_TAIL(&errands->all, errand, link);
    bool gives = kind >= ERRAND_PUSH;
    size_t hash_bytes = round_up(set->count * sizeof *set->hashes, STRETCH_ALIGNMENT);
    size_t row_bytes = sizeof(float) * set->count * set->width;
    if (!take_stretch(errands, true, &errand->out, hash_bytes + gives * row_bytes) ||
        (!gives && !take_stretch(errands, false, &errand->in, row_bytes))) {
        errand_release(errand, true);
        return NULL;
    }
    memcpy(errand->out.memory, set->hashes, set->count * sizeof *set->hashes);
    errand->rows =
        gives ? (float *)((uint8_t *)errand->out.memory + hash_bytes) : errand->in.memory;
    return errand;
}

static bool is_narrow(const struct errand *errand)
{
    const struct errands *errands = errand->errands;
    return !wires[errands->config->spec->wire].exact && !errands->exchange->exact &&
           errand->kind != ERRAND_SET;
}

static bool is_mapped(const struct errand *errand, uint32_t lane)
{
    const struct errands *errands = errand->errands;
    return errands->links->all[errands->lane_links[lane]].transport->shares && !is_narrow(errand) &&
           errand->out.at && (errand->in.at || errand->kind >= ERRAND_PUSH);
}

/* Queues the errand's rows of one lane, as parcels like `pattern`. Each lane hears of a push, since
 * Adam counts its steps. */
static bool post(struct errand *errand, uint32_t lane, struct row_parcel pattern)
{
    struct errands *errands = errand->errands;
    const struct row_set *set = errand->set;
    uint32_t link = errands->lane_links[lane], end = set->starts[lane + 1];
    uint32_t most = (uint32_t)max_u64((errands->config->layout->frame_bytes - FRAME_SLACK_BYTES) /
                                          (sizeof(uint64_t) + set->width * sizeof(float)),
                                      1);
    pattern.errand = errand;
    pattern.narrow = is_narrow(errand);
    pattern.mapped = is_mapped(errand, lane) && !pattern.since;
    pattern.first = set->starts[lane];
    for (bool due = errand->kind == ERRAND_PUSH; due || pattern.first < end; due = false) {
        struct row_parcel *parcel = malloc(sizeof *parcel);
        if (!parcel)
            return false;
        pattern.count = (uint32_t)min_u64(most, end - pattern.first);
        *parcel = pattern;
        pattern.first += pattern.count;
        errand->open_parcels++;
        STAILQ_INSERT_TAIL(&errands->queues[link].unsent, parcel, link);
        links_note_news(errands->links, link);
    }
    return true;
}

/* In sync mode, rows of the next step come in two moves: as they are now, and when this step has
 * closed, those that it changed. Through an arena the first would gain nothing. */
static bool comes_twice(const struct errand *errand)
{
    return errand->kind == ERRAND_AHEAD && !errand->errands->config->spec->async;
}

bool errand_begin(struct errand *errand)
{
    struct errands *errands = errand->errands;
    /* An observer has no token, and after the end the last one may be from before a rollback. */
    struct row_parcel pattern = {
        .step = errands->exchange->exact ? 0 : errands->requests->token.step,
        .creates = errand->kind != ERRAND_PEEK && !comes_twice(errand),
    };
    if (errand->kind == ERRAND_PUSH)
        errands->pushed_serial = errand->serial;
    bool posted = true;
    errand->begun = true;
    for (uint32_t lane = 0; posted && lane < errands->routes.lane_count; lane++) {
        bool skips = comes_twice(errand) && is_mapped(errand, lane);
        errand->skipped[lane / 8] |= (uint8_t)(skips << lane % 8);
        posted = skips || post(errand, lane, pattern);
    }
    return posted;
}

static bool post_pushes_again(struct errands *errands, uint32_t lane)
{
    struct errand *errand;
    TAILQ_FOREACH(errand, &errands->all, link)
    {
        if (errand->kind == ERRAND_PUSH && errand->begun &&
            !post(errand, lane, (struct row_parcel){.step = errand->step}))
            return false;
    }
    return true;
}

bool errands_rewind(struct errands *errands, uint32_t link)
{
    struct row_queue *queue = &errands->queues[link];
    struct row_parcels old = STAILQ_HEAD_INITIALIZER(old);
    STAILQ_CONCAT(&old, &queue->unanswered);
    STAILQ_CONCAT(&old, &queue->unsent);
    for (struct row_parcel *parcel = STAILQ_FIRST(&old), *next; parcel; parcel = next) {
        next = STAILQ_NEXT(parcel, link);
        if (parcel->errand->kind == ERRAND_PUSH) {
            parcel->errand->open_parcels--;
            free(parcel);
        } else {
            STAILQ_INSERT_TAIL(&queue->unsent, parcel, link);
        }
    }
    uint32_t lane = 0;
    while (lane < errands->routes.lane_count && errands->lane_links[lane] != link)
        lane++;
    return lane == errands->routes.lane_count || post_pushes_again(errands, lane);
}

/* ---- From step to step */

void errands_end_step(struct errands *errands)
{
    const Pb__Token *token = &errands->requests->token;
    struct errand *errand;
    TAILQ_FOREACH(errand, &errands->all, link)
    {
        if (!comes_twice(errand) || errand->serial != errands->exchange->serial + 1)
            continue;
        errand->spent |= token->next_samples == 0;
        for (uint32_t lane = 0; !errand->spent && lane < errands->routes.lane_count; lane++)
            errand->spent = !post(
                errand, lane,
                (struct row_parcel){
                    .step = errand->step,
                    .creates = true,
                    .since = errand->skipped[lane / 8] >> lane % 8 & 1 ? 0 : token->step + 1});
    }
}

void errands_turn(struct errands *errands)
{
    struct errand *errand;
    TAILQ_FOREACH(errand, &errands->all, link)
    {
        errand->spent |= errand->kind != ERRAND_AHEAD ||
                         errand->serial != errands->exchange->serial ||
                         errands->requests->now.has_last ||
                         (comes_twice(errand) && errand->step != errands->requests->token.step);
    }
    settle_all(errands);
}

/* ---- Memberships */

bool errands_open(struct errands *errands)
{
    const struct layout *layout = errands->config->layout;
    struct routes *routes = &errands->routes;
    TAILQ_INIT(&errands->all);
    errands->queues = calloc(errands->links->count, sizeof *errands->queues);
    for (uint32_t i = 0; errands->queues && i < errands->links->count; i++) {
        STAILQ_INIT(&errands->queues[i].unsent);
        STAILQ_INIT(&errands->queues[i].unanswered);
    }
    for (uint32_t section = 0; layout->first_anchor + section < layout->chunk_count; section++) {
        uint32_t link = errands->exchange->chunks->states[layout->first_anchor + section].link,
                 lane = 0;
        while (lane < routes->lane_count && errands->lane_links[lane] != link)
            lane++;
        errands->lane_links[lane] = link;
        routes->lane_count += lane == routes->lane_count;
        routes->lanes[section] = (uint8_t)lane;
    }
    return errands->queues != NULL;
}

static void drop_parcels(struct row_parcels *parcels)
{
    for (struct row_parcel *parcel = STAILQ_FIRST(parcels), *next; parcel; parcel = next) {
        next = STAILQ_NEXT(parcel, link);
        free(parcel);
    }
}

void errands_close(struct errands *errands)
{
    for (uint32_t i = 0; errands->queues && i < errands->links->count; i++) {
        drop_parcels(&errands->queues[i].unsent);
        drop_parcels(&errands->queues[i].unanswered);
        free(errands->queues[i].leaving);
    }
    for (struct errand *errand = TAILQ_FIRST(&errands->all), *next; errand; errand = next) {
        next = TAILQ_NEXT(errand, link);
        errands->config->host->progressed = true;
        detach(errand);
        settle(errand);
    }
    free(errands->queues);
    errands->queues = NULL;
    errands->routes = (struct routes){.membership = errands->routes.membership + 1};
    errands->refusal.text[0] = '\0';
}

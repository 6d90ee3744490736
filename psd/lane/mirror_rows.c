#include "psd/lane/mirror_rows.h"

#include <stdlib.h>
#include <string.h>

#include "proto/records.h"

struct row_item {
    STAILQ_ENTRY(row_item) link;
    uint64_t row_step; /* as in Copy. Unless 0, this only names the step of the next items, */
    uint32_t terms;    /* of so many */
    Pb__CopyRows header;
    union tuning tuning;
    size_t size;
    uint64_t payload[];
};

void mirror_rows_add(struct mirror_rows *rows, struct row_source *source, const Pb__Feed *feed)
{
    uint8_t any = 0;
    for (size_t i = 0; i < sizeof rows->sections; i++) {
        any |= feed->sections.data[i];
        rows->sections[i] |= feed->sections.data[i];
    }
    *source =
        (struct row_source){.has_shelf = feed->synced, .reached = point_from(feed->start).step};
    memcpy(source->sections, feed->sections.data, sizeof source->sections);
    STAILQ_INIT(&source->waiting);
    STAILQ_INIT(&source->open);
    if (any)
        LIST_INSERT_HEAD(&rows->sources, source, link);
}

static void drop_first(struct mirror_rows *rows, struct row_items *items)
{
    struct row_item *item = STAILQ_FIRST(items);
    STAILQ_REMOVE_HEAD(items, link);
    rows->waiting_bytes -= sizeof *item + item->size;
    free(item);
}

void mirror_rows_clear(struct mirror_rows *rows)
{
    for (struct row_source *at = LIST_FIRST(&rows->sources); at; at = LIST_NEXT(at, link)) {
        STAILQ_CONCAT(&at->waiting, &at->open);
        while (!STAILQ_EMPTY(&at->waiting))
            drop_first(rows, &at->waiting);
    }
    *rows = (struct mirror_rows){rows->holdings, .shelf = rows->shelf};
}

static int lack_room(struct error *error)
{
    return error_set(error, "the copy of the tables' rows does not fit; raise --max-memory, or "
                            "give psd a --table-dir with room");
}

/* ---- In */

static struct row_item *make_item(struct mirror_rows *rows, size_t size, struct error *error)
{
    struct row_item *item = malloc(sizeof *item + size);
    if (!item) {
        error_format(error, "out of memory");
        return NULL;
    }
    *item = (struct row_item){.size = size};
    rows->waiting_bytes += sizeof *item + size;
    return item;
}

static int check(const struct mirror_rows *rows, const struct row_source *source,
                 const struct frame *frame, struct error *error)
{
    const Pb__CopyRows *news = frame->header;
    const Pb__Job *spec = rows->holdings->spec;
    if (!source->link.le_prev || news->table >= spec->n_tables ||
        news->kind > PB__COPY_ROWS__KIND__NO_MORE)
        return frame_unexpected(frame, error);
    bool records = news->kind == PB__COPY_ROWS__KIND__RECORDS;
    size_t width = news->kind == PB__COPY_ROWS__KIND__LOOKUP ? 0 : spec->tables[news->table]->width;
    size_t size = records ? record_bytes(news->floats) : sizeof(uint64_t) + width * sizeof(float);
    if (size * news->count != frame->payload_size || (records && source->has_shelf) ||
        news->now > MAX_TABLE_STEPS)
        return error_set(error, "it sent rows that do not fit their table");
    if (news->kind != PB__COPY_ROWS__KIND__GRADIENTS)
        return 0;
    return news->n_tuning == TUNING_NUMBERS && news->updates > 0
               ? tuning_check((const union tuning *)news->tuning, error)
               : frame_unexpected(frame, error);
}

/* One that is still arriving gives way earlier, so that it pushes out none that is whole. */
int mirror_rows_check_room(const struct mirror_rows *rows, struct error *error)
{
    if (!rows->shelf || (!shelf_has_refused(rows->shelf) &&
                         !shelf_is_crowded(rows->shelf, mirror_rows_have_shelves(rows) ? 8 : 7)))
        return 0;
    return lack_room(error);
}

int mirror_rows_receive(struct mirror_rows *rows, struct row_source *source,
                        const struct frame *frame, struct error *error)
{
    const Pb__CopyRows *news = frame->header;
    if (check(rows, source, frame, error) < 0)
        return -1;
    if (news->kind == PB__COPY_ROWS__KIND__RECORDS)
        return shelf_load(rows->shelf,
                          &(struct row_block){news->table, news->count, news->floats, news->updates,
                                              frame->payload},
                          error) < 0
                   ? -1
                   : mirror_rows_check_room(rows, error);
    if (news->kind == PB__COPY_ROWS__KIND__NO_MORE) {
        source->has_shelf = true;
        source->reached = max_u64(source->reached, news->now);
        return 0;
    }
    struct row_item *item = make_item(rows, frame->payload_size, error);
    if (!item)
        return -1;
    item->header = *news;
    if (item->size > 0)
        memcpy(item->payload, frame->payload, item->size);
    bool gradients = news->kind == PB__COPY_ROWS__KIND__GRADIENTS;
    if (gradients)
        memcpy(item->tuning.numbers, news->tuning, sizeof item->tuning);
    struct row_items *items = gradients ? &source->open : &source->waiting;
    STAILQ_INSERT_TAIL(items, item, link);
    return 0;
}

int mirror_rows_end_step(struct mirror_rows *rows, struct row_source *source, uint64_t step,
                         struct error *error)
{
    struct row_item *head = source->link.le_prev ? make_item(rows, 0, error) : NULL;
    if (!head)
        return error_set(error, "it ended a step of rows for which there is no room");
    head->row_step = source->reached = step + 1;
    for (const struct row_item *at = STAILQ_FIRST(&source->open); at; at = STAILQ_NEXT(at, link))
        head->terms++;
    STAILQ_INSERT_TAIL(&source->waiting, head, link);
    STAILQ_CONCAT(&source->waiting, &source->open);
    return 0;
}

/* ---- Onto the shelf */

bool mirror_rows_have_shelves(const struct mirror_rows *rows)
{
    const struct holdings *holdings = rows->holdings;
    uint32_t sections = 0;
    for (size_t i = 0; i < sizeof rows->sections; i++)
        sections += (uint32_t)__builtin_popcount(rows->sections[i]);
    bool all = sections == (holdings->anchor == NO_ANCHOR ? 0 : holdings->count - holdings->anchor);
    for (const struct row_source *at = LIST_FIRST(&rows->sources); at; at = LIST_NEXT(at, link))
        all &= at->has_shelf;
    return all;
}

/* Whose first item is to go next, or NULL. */
static struct row_source *find_due(const struct mirror_rows *rows)
{
    struct row_source *due = NULL;
    uint64_t reached = UINT64_MAX;
    for (struct row_source *at = LIST_FIRST(&rows->sources); at; at = LIST_NEXT(at, link)) {
        const struct row_item *first = STAILQ_FIRST(&at->waiting);
        reached = min_u64(reached, at->reached);
        if (first && (!due || first->row_step < STAILQ_FIRST(&due->waiting)->row_step))
            due = at;
    }
    bool early =
        due && !rows->holdings->spec->async && STAILQ_FIRST(&due->waiting)->row_step > reached + 1;
    return early ? NULL : due;
}

static struct row_term term_of(const struct row_item *item)
{
    return (struct row_term){item->payload, (const float *)(item->payload + item->header.count),
                             item->header.count, item->header.weight};
}

/* The terms of each table lie together, and its first has the step's settings. */
static bool apply_step(struct mirror_rows *rows, const struct row_source *source)
{
    const struct row_item *head = STAILQ_FIRST(&source->waiting);
    struct row_term *terms = calloc(head->terms + 1, sizeof *terms);
    const struct row_item *item = STAILQ_NEXT(head, link);
    for (uint32_t left = head->terms, count = 0; terms && left > 0; count = 0) {
        const struct row_item *first = item;
        for (; left > 0 && item->header.table == first->header.table;
             left--, item = STAILQ_NEXT(item, link))
            terms[count++] = term_of(item);
        shelf_replay(rows->shelf,
                     &(struct row_update){first->header.table, first->header.now, &first->tuning,
                                          terms, count, first->header.total_weight,
                                          source->sections},
                     first->header.updates);
    }
    bool applied = terms != NULL;
    free(terms);
    return applied;
}

static bool apply_lookup(struct mirror_rows *rows, const struct row_item *item)
{
    const Pb__CopyRows *news = &item->header;
    float *unused =
        calloc(news->count + 1, rows->holdings->spec->tables[news->table]->width * sizeof *unused);
    bool applied = unused != NULL;
    if (applied)
        shelf_read(rows->shelf, &(struct row_lookup){news->table, news->now, item->payload,
                                                     news->count, true, .rows = unused});
    free(unused);
    return applied;
}

int mirror_rows_apply(struct mirror_rows *rows, struct error *error)
{
    struct row_source *source = mirror_rows_have_shelves(rows) ? find_due(rows) : NULL;
    if (!source)
        return 0;
    const struct row_item *item = STAILQ_FIRST(&source->waiting);
    bool applied = true;
    if (item->row_step)
        applied = apply_step(rows, source);
    else if (item->header.kind == PB__COPY_ROWS__KIND__LOOKUP)
        applied = apply_lookup(rows, item);
    else
        shelf_set(rows->shelf, item->header.table, item->payload, term_of(item).gradients,
                  item->header.count);
    for (uint32_t left = 1 + item->terms; left > 0; left--)
        drop_first(rows, &source->waiting);
    if (!applied)
        return lack_room(error);
    return mirror_rows_check_room(rows, error) < 0 ? -1 : 1;
}

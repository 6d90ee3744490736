/* The rows of a mirror. What happens to them waits until every feed has brought its shelf, and is
 * then applied in the order of the steps, since old rows go as the steps pass. */
#pragma once

#include <sys/queue.h>

#include "proto/channel.h"
#include "proto/table.h"
#include "psd/lane/holding.h"
#include "psd/table/shelf.h"

STAILQ_HEAD(row_items, row_item);

/* The rows of one feed. */
struct row_source {
    LIST_ENTRY(row_source) link;
    uint8_t sections[TABLE_SECTIONS / 8];
    bool has_shelf;
    uint64_t reached;         /* all earlier steps have come */
    struct row_items waiting; /* whole steps, each after an item that names it; values; lookups */
    struct row_items open;    /* the gradients of the step that is arriving */
};

/* Starts as zeros, but for the first group. */
struct mirror_rows {
    const struct holdings *holdings;
    struct shelf *shelf;

    LIST_HEAD(, row_source) sources;
    uint8_t sections[TABLE_SECTIONS / 8]; /* that those bring */
    uint64_t waiting_bytes;
};

/* The source stays in place until mirror_rows_clear(), which drops what waits. */
void mirror_rows_add(struct mirror_rows *rows, struct row_source *source, const Pb__Feed *feed);
void mirror_rows_clear(struct mirror_rows *rows);

int mirror_rows_receive(struct mirror_rows *rows, struct row_source *source,
                        const struct frame *frame, struct error *error);
int mirror_rows_end_step(struct mirror_rows *rows, struct row_source *source, uint64_t step,
                         struct error *error);

bool mirror_rows_have_shelves(const struct mirror_rows *rows);

/* Fails once the replica has to give way. */
int mirror_rows_check_room(const struct mirror_rows *rows, struct error *error);

/* Applies one step, or one other thing. Returns 1, or 0 if nothing is due, or -1. */
int mirror_rows_apply(struct mirror_rows *rows, struct error *error);

/* A worker's lookups and pushes of rows, from the call that begins one until the shards are done
 * with it. Their hashes and rows lie in the arenas as far as there is room, so that a shard on this
 * host works on them in place. None of this touches a channel. */
#pragma once

#include <sys/queue.h>

#include "libworker/core/exchange.h"
#include "libworker/core/row_set.h"

enum errand_kind {
    ERRAND_PULL,
    ERRAND_PEEK,  /* makes no rows */
    ERRAND_AHEAD, /* a pull of the next step */
    ERRAND_PUSH,
    ERRAND_SET,
};

/* A stretch of an arena's room for rows, or else memory of its own. */
struct stretch {
    LIST_ENTRY(stretch) link;
    uint64_t at; /* as in Lookup */
    size_t bytes;
    void *memory;
};

LIST_HEAD(room, stretch); /* by address */

struct errand {
    TAILQ_ENTRY(errand) link;
    struct errands *errands; /* NULL once its membership has ended, which makes it void */
    bool held;               /* by the caller, who may use `rows` without the lock */
    bool begun;
    bool spent; /* no call is to find it any more */

    /* Of a call that is to be repeated. While parcels are open, that address stands for the keys,
     * so that a long call compares them once, and not at each repetition. */
    const int64_t *awaited_keys;

    enum errand_kind kind;
    struct row_set *set;
    uint64_t serial, step; /* of the caller's step that it is for */
    union tuning tuning;
    float *rows;

    struct stretch out, in; /* the hashes and a push's rows; a lookup's rows */
    uint32_t open_parcels;
    uint8_t skipped[TABLE_SECTIONS / 8]; /* the lanes that have not been asked ahead */
    uint64_t newest_step;                /* that any of its rows is of */
};

/* The rows of an errand that make one frame. */
struct row_parcel {
    STAILQ_ENTRY(row_parcel) link;
    struct errand *errand;
    uint32_t first, count;
    uint64_t step, since; /* as in Lookup */
    bool creates, narrow, mapped;
};

STAILQ_HEAD(row_parcels, row_parcel);

/* Of one link. */
struct row_queue {
    struct row_parcels unsent, unanswered;
    /* A push that the channel is reading. One that goes again may be of a step that has closed, so
     * that nothing else keeps its memory. */
    struct row_parcel *leaving;
};

struct errands {
    const struct client_config *config;
    const struct requests *requests;
    const struct exchange *exchange;
    struct links *links;

    uint64_t pushed_serial; /* of the caller's last step that has a push */

    /* These end with the membership. */
    struct routes routes;
    uint32_t lane_links[TABLE_SECTIONS];
    struct row_queue *queues; /* by link */
    TAILQ_HEAD(, errand) all;
    struct room rooms[2]; /* of the values' arena, and the gradients' */
    struct error refusal; /* of new rows by a shard, until a call has reported it */
};

/* With the links, once the chunks are dealt. The first is false when out of memory. */
bool errands_open(struct errands *errands);
void errands_close(struct errands *errands);

/* Each gives an errand that the caller holds, or NULL. The first finds one of this step that has
 * not been spent, and the second is NULL when out of memory. The set is of this membership. */
struct errand *errands_find(struct errands *errands, uint32_t table, const int64_t *keys,
                            uint32_t count, bool sets);
struct errand *errands_make(struct errands *errands, enum errand_kind kind, struct row_set *set);

/* Sends it, once a push's rows are filled in. Returns false when out of memory. */
bool errand_begin(struct errand *errand);

/* The caller's hold ends. With `spent`, so does its interest. This needs no client. */
void errand_release(struct errand *errand, bool spent);

/* The caller's step is about to end; and it has a new token, or the end. */
void errands_end_step(struct errands *errands);
void errands_turn(struct errands *errands);

/* The link has a new connection, so what is not answered goes again, as do the pushes that may not
 * have counted. False when out of memory. */
bool errands_rewind(struct errands *errands, uint32_t link);

/* Each frees the parcel: one that has been sent and gets no answer, and one that has got this. */
void parcel_end(struct row_parcel *parcel);
void parcel_answered(struct row_parcel *parcel, const Pb__Rows *rows, const struct remote *shard);

/* Whether a shard has refused new rows since the last call, and if so the sentence for that. */
bool errands_take_refusal(struct errands *errands, struct error *error);

/* A lookup that the caller waits for, or NULL. `link` gets the number of one that owes it rows. */
const struct errand *errands_awaited(const struct errands *errands, uint32_t *link);

/* Whether a shard may yet read or write the memory of any. */
bool errands_are_lent(const struct errands *errands);

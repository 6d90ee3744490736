/* The inside of a client, shared by:
 *   client.c     control connections, time, and starting over after a loss
 *   joining.c    from the lead to the roster, carrying out a plan on the way
 *   steps.c      the training loop's calls
 *   links.c      data connections
 *   transfers.c  optimizer state
 *   results.c    what becomes of the final values
 *   waits.c      saying what it waits for
 *   causes.c     adding up why it waited
 *   spans.c      telling a tracer */
#ifndef LW_CORE_CLIENT_STATE_H
#define LW_CORE_CLIENT_STATE_H

#include <inttypes.h>

#include "libworker/core/client.h"
#include "libworker/core/plan.h"
#include "libworker/core/tracer.h"
#include "libworker/core/transfers.h"
#include "proto/bitset.h"
#include "proto/shard_set.h"
#include "proto/tensors.h"

enum phase {
    PHASE_DORMANT,    /* no connections: not yet joining, or lost while the caller is in a step */
    PHASE_CONNECTING, /* until every shard has said who it is */
    PHASE_CLAIMING,
    PHASE_QUERYING,
    PHASE_PAUSED,   /* before claiming again */
    PHASE_FETCHING, /* a checkpoint that other shards wrote */
    PHASE_RESETTING,
    PHASE_SEEDING,
    PHASE_ATTACHING,
    PHASE_LINKING,
    PHASE_LOADING,
    PHASE_ENLISTING,
    PHASE_RUNNING,
    PHASE_LEAVING,
    PHASE_CLOSED,
};

struct control {
    struct remote remote;
    struct client *client;
    bool expected; /* an answer, in this phase */
    bool busy;     /* its lanes are in a long pass, and cannot speak */
    uint64_t silent_ms;
    uint64_t redial_ms; /* 0 until the next poll sets it */
    uint32_t backoff_ms;
    uint32_t other_secrets; /* refusals in a row */
    struct error trouble;   /* why it is not connected */
    struct error awaited;   /* what the shard says that it waits for */

    uint32_t trips;     /* Slices that it has answered with */
    uint32_t next_seed; /* a chunk's number */
    struct gather gather;
};

/* What the Work frames of one step say. */
struct stage {
    uint64_t step, horizon, position, samples;
};

/* Of Delays. */
struct delay_sums {
    uint64_t held_ns, crossing_ns, alone_ns, holding_ns, busy_ns;
    bool told;
};

#define CULPRITS 8

/* Since the last lw_take_waits(), without what the links still hold. */
struct causes {
    struct delay_sums sums;
    uint32_t busiest_shard;
    struct culprit {
        uint32_t worker;
        uint64_t ns; /* over all links, so only their ratios count */
        char name[80];
    } culprits[CULPRITS];
};

struct link {
    struct client *client;
    struct control *control;
    struct channel *channel;
    uint32_t lane;
    bool local, linked, mapped, has_news;
    uint64_t silent_ms;

    uint32_t *chunks; /* by the lane's own numbering, which the sets use too */
    uint32_t chunk_count;
    struct bitset pushes[2]; /* by the stage's parity: the older step's go first */
    struct bitset pulls;
    struct bitset transfers; /* chunks whose Get or Put is still to go */
    struct transfer *lender; /* of the frame that is leaving */

    struct gather gather, scatter;
    uint8_t *narrowed, *received; /* a frame of bf16 each */

    struct delay_sums delays;
    struct span push_span, pull_span;
};

struct chunk_state {
    uint64_t version;
    uint32_t round; /* in which it was asked for */
    uint32_t link, index;
    bool missing; /* asked for, and not back in a version that will do */
    bool granted; /* the shard may write it */
    bool asked_state;
};

struct variable_state {
    uint32_t missing;      /* chunks */
    uint64_t pushed_stage; /* in which the caller last pushed it, */
    uint64_t sent_stage;   /* and in which that went out */
    uint64_t pushed_step;
    double rate;
    struct transfer *transfer; /* under way, or ended and not yet collected */
};

/* All that ends with the connections, and starts as zeros. */
struct membership {
    uint64_t stamp;
    uint32_t worker;
    struct link *links;
    uint32_t link_count;

    struct tensors **parts; /* of a checkpoint that is dealt anew */
    uint32_t fetched_parts, fetched_chunks;

    uint64_t loaded_step; /* the job had come this far before the values were fetched */
    bool frozen_settled;  /* no lw_set_state() can have changed them unseen */

    struct stage stages[2];
    uint64_t missing; /* chunks */
    uint32_t round;   /* values asked for in an earlier round will not do */
    bool exact;
    uint64_t used;      /* for Leave, */
    struct point named; /* as is the furthest of its stages */

    bool has_set; /* values or state, since it last asked for a token */
    bool asked, ask_due, flush_told, flush_due;
    bool has_token, has_last;
    bool closing;    /* fetching the final values */
    Pb__Token token; /* the next */
    bool end_told;

    bool refreshing;         /* an observer's values, */
    uint64_t observed_steps; /* after so many steps */
};

struct client {
    struct client_config config;
    const struct log *log;
    const struct layout *layout;
    uint64_t random;
    uint64_t now_ms, tick_ms, phase_ms, connected_ms, resume_ms, suspicion_ms;

    enum phase phase;
    int failure; /* a final LW_E* code, with `error` */
    struct error error;
    struct shard_set shards;
    struct control *controls;
    struct view *views;
    struct plan plan;
    struct membership member;

    struct point point; /* its job, and the furthest that it has been */
    bool has_values;    /* of that job */
    bool joined, contributed, restarted;
    bool ended;    /* a shard said so */
    bool stopping; /* or that it is to stop */
    bool saw_end;  /* as a member */
    bool stored;   /* the final values, as the shards were told */
    struct point last;

    enum {
        CALLER_OUTSIDE, /* before the first step, and after the last */
        CALLER_BETWEEN, /* in lw_join() or lw_next_step(): every buffer is the library's */
        CALLER_IN_STEP,
        CALLER_LEAVING,
    } caller;
    bool done, stale, finishing, hurried;
    uint64_t leave_by_ms;
    Pb__Token token;
    uint64_t stage; /* counts ends of steps, from 1 */
    uint64_t turn;  /* counts the results of lw_next_step() */
    uint32_t pushable, pushed, ending_cursor;
    struct chunk_state *chunks;
    struct variable_state *variables;

    struct breakage {
        bool now;    /* this step sends nothing more */
        bool untold; /* shard 0 has yet to hear of the newest: */
        Pb__Broken news;
        uint32_t streak; /* of broken steps, with no sound push between */
        bool fatal;
    } broken;

    struct wait {
        bool active;
        bool several;     /* threads have waited for different things at once */
        int64_t variable; /* or -1 */
        uint64_t since_ms, reminded_ms;
        struct span span;
    } wait;

    lw_stats stats;
    uint64_t late_step; /* 1 + the last that was counted */
    uint64_t seen_roster;
    struct causes causes;
    uint64_t own_ns, own_clock_ns, own_stage; /* see client_note_own_time() */

    struct span join_span, step_span;
    uint64_t ask_slices_ms;
};

static inline struct control *client_shard(const struct client *client, uint32_t index)
{
    return CONTAINER_OF(client->shards.by_index[index], struct control, remote);
}

static inline struct stage *client_stage(struct client *client)
{
    return &client->member.stages[client->stage % 2];
}

static inline const struct chunk *link_chunk(const struct link *link, uint32_t index)
{
    return &link->client->layout->chunks[link->chunks[index]];
}

/* How many steps allow lw_set_state(). In async mode each worker's first token has a number of its
 * own, and reserves another. */
static inline uint64_t client_opening_steps(const struct client *client)
{
    return client->config.spec->async ? 2 * max_u64(client->token.world, 1) : 1;
}

/* client.c */
void client_enter(struct client *client, enum phase phase);
void client_fail(struct client *client, int code, const char *format, ...) PRINTF_LIKE(3, 4);
void client_close(struct client *client);
bool client_all_answered(const struct client *client);

/* Tells every shard that a job ended there. */
void client_send_end(struct client *client, struct point end);

/* Leaves every shard, to join again under a new id. */
void client_start_over(struct client *client, const struct control *lost, const char *reason);

/* The job ended without this worker. */
void client_miss_end(struct client *client, struct point end);

/* joining.c */
void joining_begin(struct client *client);
int joining_receive(struct control *control, const struct frame *frame, struct error *error);
void joining_send_seed(void *owner);
void joining_advance(struct client *client);
void joining_free_parts(struct client *client);

/* links.c */
void links_open(struct client *client);
void links_close(struct client *client);
void links_wake(struct client *client);
void links_tick(struct client *client, uint64_t awake_ms);
void links_push(struct client *client, uint32_t variable);

/* The chunk's value is the library's until it has come anew. */
void links_miss(struct client *client, uint32_t number);

/* Asks for each chunk that is not on its way, and whose value at hand will not do. */
void links_pull_old(struct client *client, bool frozen_too);

void links_pull_frozen(struct client *client);

/* After the stage has turned: asks for the next value of what the last one did not push. */
void links_pull_unpushed(struct client *client);

/* steps.c */
void steps_note_late(struct client *client, uint64_t step);
bool steps_is_pushed(const struct client *client, uint32_t variable);

/* Every call ends here, so that a long wait can be explained. `variable` may be -1. */
int steps_conclude(struct client *client, int result, int64_t variable, struct error *error);

/* The job has come this far, and the values at hand may have all of that in them. */
void steps_note_reach(struct client *client, uint64_t step, uint64_t position);

/* transfers.c */
void transfers_cancel(struct client *client);
void transfers_drained(struct link *link);
void transfers_send(struct link *link);
void *transfers_route(struct link *link, const struct frame *frame, struct error *error);
int transfers_receive(struct link *link, const struct frame *frame, struct error *error);

/* results.c */
bool results_are_stored(const struct client *client);
void results_tell_stored(struct client *client); /* once that is so */

/* Whether a shard has yet to say how its last checkpoint went. */
bool results_are_awaited(const struct client *client);

/* The result of lw_finish(). */
int results_judge(struct client *client, struct error *error);

/* causes.c */
void causes_note(struct client *client, struct delay_sums *sums, const Pb__Delays *delays);
void causes_gather(struct client *client); /* from the links */

/* spans.c. Without a tracer they do nothing, and so does the end of a span that has not begun. */
void spans_begin(struct client *client, struct span *span, enum span_kind kind, uint32_t variable);
void spans_begin_frame(struct link *link, struct span *span, enum span_kind kind, uint64_t step,
                       const uint32_t *indexes, size_t count);
void spans_end(struct client *client, struct span *span);
void spans_note_phase(struct client *client);
void spans_welcome(struct control *control);
void spans_ask(struct client *client);
uint64_t spans_poll(struct client *client); /* returns when it is due again */
int spans_receive(struct control *control, const struct frame *frame, struct error *error);

/* waits.c */
void waits_remind(struct client *client);

#endif

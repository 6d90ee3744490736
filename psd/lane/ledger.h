/* Who delivered which step when, and who waited for whom. A lane keeps a ledger of the gradients
 * that reach it, and the token queue one of the asks, for the jobs whose waits lanes cannot see.
 * All that is said of a wait is read from these: a worker is told Delays, an operator gets a
 * WorkerReport, and a timeline a span.
 *
 * A worker that has delivered a step waits until the others have delivered it too, or with a slack
 * an earlier one. That step is then open, and each who owes it is waited for. Being last is not
 * being slow: on a full link somebody is. So a wait is the last worker's doing only as far as its
 * own loop took longer.
 *
 * A delivery reads the clock once, and only a step's first and last walk the accounts. */
#pragma once

#include "psd/lane/trace_ring.h"

#define NEVER UINT64_MAX
#define WORKER_NAME_BYTES 80

/* How a worker's deliveries come. */
enum way {
    WAY_UNKNOWN,
    WAY_MEMORY,
    WAY_NETWORK,
};

struct delivery {
    uint32_t worker;
    char name[WORKER_NAME_BYTES];
    enum way way;
    uint64_t at_ns;
    uint64_t own_ns; /* what the step took the worker, without its waits */
};

/* One worker's part of a ledger. */
struct account {
    struct account *next, **link;
    struct delivery latest;
    uint64_t next_step;  /* it owes none before this one; NEVER until it is on a roster */
    bool waits;          /* for the open step */
    uint64_t began_ns;   /* when it could go on with its next step, or 0 if that is unknown */
    uint64_t charged_ns; /* `waited_ns` covers the time until then */

    Pb__WorkerReport counts; /* the keeper adds bytes, staleness and late steps */

    bool has_news; /* a step has ended for it since it was told */
    Pb__Delays untold;
    char culprit[WORKER_NAME_BYTES];
};

/* The keeper fills the first group, and the rest starts as zeros. */
struct ledger {
    uint64_t (*now_ns)(void);
    uint32_t quota; /* deliveries that suffice for a step, or 0 for all */
    uint64_t slack; /* steps by which a worker may lead; NEVER for any number */
    bool blind;     /* deliveries are seen in turn and not as they come, so nobody is blamed */
    struct trace_ring *ring; /* NULL while nobody reads it */
    uint16_t lane;

    struct account *accounts;
    uint32_t enrolled;
    uint64_t next_step;   /* 1 + the newest step that anyone has needed, */
    bool open;            /* which still lacks deliveries */
    uint32_t owing, made; /* of that step */
    uint64_t opened_ns, caught_up_ns;
    struct delivery last; /* the newest that came in time, or a worker's going */
};

/* The account stays in place until ledger_remove(). */
void ledger_add(struct ledger *ledger, struct account *account, uint32_t worker, const char *name,
                enum way way);

/* The worker owes every step from this one on. Only an account's first call counts. */
void ledger_enroll(struct ledger *ledger, struct account *account, uint64_t first_step);

/* The worker is done with `step` and all before it, having pushed something or else abstained. */
void ledger_deliver(struct ledger *ledger, struct account *account, uint64_t step, bool pushed,
                    uint64_t own_ns);

/* The account can still be reported afterwards. */
void ledger_remove(struct ledger *ledger, struct account *account);

/* For a wait that is for no step: the worker has been held until the ledger's last delivery, and
 * goes on now. */
void ledger_release(const struct ledger *ledger, struct account *account);

/* Counts the waits that are under way until now. Due every second or so. */
void ledger_catch_up(struct ledger *ledger);

/* Enters the account in its worker's record, as every ledger of the shard does. The job is held up
 * only by steps below `horizon`, which have begun. */
void ledger_report(const struct ledger *ledger, struct account *account, uint64_t horizon,
                   Pb__WorkerReport *record);

/* What the worker has not been told yet. Valid until the ledger's next call. */
Pb__Delays ledger_tell(struct account *account);

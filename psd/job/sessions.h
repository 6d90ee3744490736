/* A job's control connections, and the line in which they wait for the lead. */
#pragma once

#include <sys/queue.h>

#include "proto/call.h"
#include "proto/point.h"
#include "psd/job/env.h"
#include "psd/lane/ledger.h"

struct worker;

struct session {
    struct sessions *sessions;
    TAILQ_ENTRY(session) link, in_line;
    struct channel *channel; /* NULL once it has ended */
    char name[WORKER_NAME_BYTES];
    bool has_seat, claims;
    bool unless_running;   /* see Claim */
    uint64_t turns_before; /* of the line, when it came; one fewer if somebody had the lead */
    bool follows;          /* see Status */
    bool done;             /* see Heartbeat */
    struct calling {
        char text[sizeof(struct call_text)];
        bool open, blocked;
        uint64_t stalled_ms;
        uint32_t departures;
    } calling;             /* the same */
    uint64_t seen_changes; /* at its last State */
    uint64_t reset_stamp;  /* of the generation that it has begun, until it attaches */

    bool joined;           /* it is a worker, or was and waits for the last checkpoint at most */
    struct worker *worker; /* while it is */
    uint32_t worker_id;    /* which it keeps */

    uint64_t news_stamp; /* it carries the news of that generation, and has been sent these */
    uint64_t roster_sent, barrier_sent;
};

TAILQ_HEAD(session_list, session);

struct sessions {
    const struct job_env *env;
    struct session_list open; /* newest first */
    struct session_list ended;
    struct session_list line; /* its first has the lead */
    uint64_t turns;           /* how often anybody has entered it */
    uint32_t seats;
    uint64_t changes; /* rises with every Reset and Attach, so that a stale Reset is seen */
};

/* The loop may end its own session, and no other. */
#define EACH_SESSION(session, sessions)                                                            \
    for (struct session * (session) = TAILQ_FIRST(&(sessions)->open), *next_##session;             \
         (next_##session = (session) ? TAILQ_NEXT(session, link) : NULL), (session);               \
         (session) = next_##session)

void sessions_init(struct sessions *sessions, const struct job_env *env);

/* NULL when out of memory. */
struct session *sessions_add(struct sessions *sessions, struct channel *channel,
                             const Pb__Open *open);

/* With a reason, tells the peer that and closes; without, the channel is lost already. The session
 * stays valid, and swallows what is sent to it, until the event is over. */
void session_end(struct session *session, bool permanent, const char *reason);

/* One that has ended, for the caller to forget and free(), or NULL. */
struct session *sessions_take_ended(struct sessions *sessions);

void session_send(struct session *session, const ProtobufCMessage *message);
void session_hear_heartbeat(struct session *session, const Pb__Heartbeat *heartbeat);
void session_hear_status(struct session *session, const Pb__Status *status);

/* `worker` is NULL when it leaves. */
void session_set_worker(struct session *session, struct worker *worker, uint32_t id);

/* Whether that worker, or with 0 any, is still connected. One that has left may yet upload. */
bool sessions_have_worker(const struct sessions *sessions, uint32_t id);

/* ---- The lead */

void session_claim(struct session *session, const Pb__Claim *claim, bool job_runs);
void session_release_lead(struct session *session);

/* The job runs now, so those who wait only in order to join need no lead. */
void sessions_shorten_line(struct sessions *sessions);

void session_note_looked(struct session *session);
void sessions_note_change(struct sessions *sessions);

static inline bool session_leads(const struct session *session)
{
    return TAILQ_FIRST(&session->sessions->line) == session;
}

/* ---- News. `stamp` is that of the generation that runs, or 0. */

void session_subscribe(struct session *session, uint64_t stamp);
void sessions_broadcast(struct sessions *sessions, uint64_t stamp, const ProtobufCMessage *message);
void session_send_roster(struct session *session, const Pb__Roster *roster);
void session_send_barrier(struct session *session, struct barrier barrier); /* unless it has */

static inline bool session_carries(const struct session *session, uint64_t stamp)
{
    return stamp && session->news_stamp == stamp;
}

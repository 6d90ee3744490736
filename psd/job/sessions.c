#include "psd/job/sessions.h"

#include <stdio.h>
#include <stdlib.h>

void sessions_init(struct sessions *sessions, const struct job_env *env)
{
    *sessions = (struct sessions){.env = env};
    TAILQ_INIT(&sessions->open);
    TAILQ_INIT(&sessions->ended);
    TAILQ_INIT(&sessions->line);
}

static void count(const struct session *session, int change)
{
    struct sessions *sessions = session->sessions;
    budget_count_connections(sessions->env->budget, change);
    budget_count_seats(sessions->env->budget, change * session->has_seat);
    sessions->seats += (uint32_t)(change * session->has_seat);
}

struct session *sessions_add(struct sessions *sessions, struct channel *channel,
                             const Pb__Open *open)
{
    struct session *session = malloc(sizeof *session);
    if (!session)
        return NULL;
    *session =
        (struct session){.sessions = sessions, .channel = channel, .has_seat = open->is_worker};
    session->turns_before = sessions->turns - !TAILQ_EMPTY(&sessions->line);
    snprintf(session->name, sizeof session->name, "%s", open->name);
    TAILQ_INSERT_HEAD(&sessions->open, session, link);
    count(session, 1);
    return session;
}

void session_end(struct session *session, bool permanent, const char *reason)
{
    if (!session->channel)
        return;
    if (reason)
        channel_refuse(session->channel, permanent, "%s", reason);
    session->channel = NULL;
    TAILQ_REMOVE(&session->sessions->open, session, link);
    TAILQ_INSERT_TAIL(&session->sessions->ended, session, link);
    count(session, -1);
    session_release_lead(session);
}

struct session *sessions_take_ended(struct sessions *sessions)
{
    struct session *session = TAILQ_FIRST(&sessions->ended);
    if (session)
        TAILQ_REMOVE(&sessions->ended, session, link);
    return session;
}

void session_send(struct session *session, const ProtobufCMessage *message)
{
    if (session->channel)
        channel_send(session->channel, message);
}

void session_hear_heartbeat(struct session *session, const Pb__Heartbeat *heartbeat)
{
    session->done |= heartbeat->done;
    if (heartbeat->asked_ns)
        return;
    session->calling = (struct calling){"", heartbeat->in_call, heartbeat->blocked,
                                        heartbeat->stalled_ms, heartbeat->departures};
    snprintf(session->calling.text, sizeof session->calling.text, "%s", heartbeat->call);
}

void session_hear_status(struct session *session, const Pb__Status *status)
{
    session->follows = status->follows;
}

void session_set_worker(struct session *session, struct worker *worker, uint32_t id)
{
    session->joined = true;
    session->worker = worker;
    session->worker_id = id;
}

bool sessions_have_worker(const struct sessions *sessions, uint32_t id)
{
    EACH_SESSION(session, sessions) {
        if (session->joined && (!id || session->worker_id == id))
            return true;
    }
    return false;
}

/* ---- The lead */

static void answer_claim(struct session *session, bool withheld, bool prompt)
{
    Pb__Lead lead = PB__LEAD__INIT;
    lead.withheld = withheld;
    lead.prompt = prompt;
    lead.most_workers = budget_max_seats(session->sessions->env->budget);
    session_send(session, &lead.base);
}

void session_claim(struct session *session, const Pb__Claim *claim, bool job_runs)
{
    struct sessions *sessions = session->sessions;
    if (session->claims)
        return;
    if (claim->unless_running && job_runs) {
        answer_claim(session, true, true);
        return;
    }
    bool prompt = session->turns_before == sessions->turns++;
    session->claims = true;
    session->unless_running = claim->unless_running;
    TAILQ_INSERT_TAIL(&sessions->line, session, in_line);
    if (session_leads(session))
        answer_claim(session, false, prompt);
}

void session_release_lead(struct session *session)
{
    struct session_list *line = &session->sessions->line;
    if (!session->claims)
        return;
    bool led = session_leads(session);
    session->claims = false;
    TAILQ_REMOVE(line, session, in_line);
    if (led && !TAILQ_EMPTY(line))
        answer_claim(TAILQ_FIRST(line), false, false);
}

void sessions_shorten_line(struct sessions *sessions)
{
    for (struct session *each = TAILQ_FIRST(&sessions->line), *next = NULL; each; each = next) {
        next = TAILQ_NEXT(each, in_line);
        if (each->unless_running && !session_leads(each)) {
            session_release_lead(each);
            answer_claim(each, true, false);
        }
    }
}

void session_note_looked(struct session *session)
{
    session->seen_changes = session->sessions->changes;
}

void sessions_note_change(struct sessions *sessions)
{
    sessions->changes++;
}

/* ---- News */

void session_subscribe(struct session *session, uint64_t stamp)
{
    if (session->news_stamp != stamp)
        session->roster_sent = session->barrier_sent = 0;
    session->news_stamp = stamp;
}

void sessions_broadcast(struct sessions *sessions, uint64_t stamp, const ProtobufCMessage *message)
{
    EACH_SESSION(session, sessions) {
        if (session_carries(session, stamp))
            session_send(session, message);
    }
}

void session_send_roster(struct session *session, const Pb__Roster *roster)
{
    session->roster_sent = roster->version;
    session_send(session, &roster->base);
}

void session_send_barrier(struct session *session, struct barrier barrier)
{
    struct barrier_room room;
    if (session->barrier_sent < barrier.serial)
        session_send(session, &barrier_message(barrier, &room)->base);
    session->barrier_sent = max_u64(session->barrier_sent, barrier.serial);
}

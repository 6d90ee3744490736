/* psctl's connections to the shards of one job, driven by blocking waits. They go to the listed
 * addresses or, once a set has made itself known, to the owners of the job's parts. */
#pragma once

#include "proto/base/log.h"
#include "proto/net/net.h"
#include "proto/shard_set.h"
#include "proto/tensors.h"
#include "psd/psctl/roll.h"
#include "psd/store/sorter.h"

struct terminal {
    struct remote remote;
    struct console *console;
    struct error loss; /* why it has no channel */
    bool exited;       /* in good order, */
    bool closed;       /* or it stays, and has only closed the job */
    bool rejected;     /* so that dialling again is useless */
    bool other_secret;
    bool refused;      /* before any Welcome */
    uint32_t open_ms;  /* without an answer to its Open */
    uint32_t stale_ms; /* since its part has had another owner */
    bool expected;     /* an answer */
    bool lists;        /* the next Report answers Jobs */

    Pb__ShardReport *report; /* the newest, on this connection */
    struct scratch scratch;
    Pb__JobReports *list; /* the same */
    struct scratch list_scratch;
    Pb__State *state; /* the same */
    struct scratch state_scratch;
    struct packed_spec job; /* from that, if it had one */
    bool unstored;          /* as its newest heartbeat says */

    struct tensors *tensors; /* being fetched */
    uint32_t fetched_chunks;
    bool sends_rows;
    struct error fetch_failure;
};

struct console {
    const struct log *log;
    const char *job; /* the name of the one that all connections are about */
    struct secret *secret;
    struct net net;
    uv_timer_t tick;
    uint64_t ticks;
    const struct address *listed;
    uint32_t listed_count;
    struct roll roll;           /* which has a charter if the shards are a set that is awake */
    struct terminal *terminals; /* as listed, or by part */
    struct shard_set shards;
    struct error wrong_set; /* empty unless the shards do not belong together */
    struct error awaited;   /* what a shard says that it waits for, */
    struct error held_up;   /* and one that is `unstored` */
    struct sorter *rows;    /* being fetched */
    struct error row_failure;

    /* A command sets these as it fails. */
    bool early;        /* the job was between two generations */
    bool irreversible; /* so that it must not be tried again */

    bool spent; /* what a failed try has asked for may still come, so the terminals must go */
    uint64_t retry_until_ms; /* unless the job moves; 0 before the first failure */
};

/* `addresses` outlive it. Call console_close() whatever the result. */
int console_init(struct console *console, const struct address *addresses, uint32_t count,
                 struct error *error);
void console_close(struct console *console);

/* Whether the job is no longer where the terminals are. */
bool console_is_behind(const struct console *console);

/* Whether the shards are a set that has yet to say where the job is. */
static inline bool console_lacks_placement(const struct console *console)
{
    return console->roll.charter && !console->terminals->remote.post.set;
}

/* Starts a connection to each shard that has none, and returns at once. It may replace the
 * terminals, as may the next three. */
int console_dial(struct console *console, struct error *error);

/* Dials, and returns once each shard has answered or failed. Fails if those that answered are no
 * set. */
int console_connect(struct console *console, struct error *error);

/* The same, but a set is given the time to replace a member that does not answer: `briefly`, or for
 * as long as that takes. */
int console_settle(struct console *console, bool briefly, struct error *error);

/* After a command has failed: whether that came of a change in the set, and another try may work.
 */
bool console_should_retry(struct console *console);

/* Asks the listed shards about their set, and waits until its members have answered or failed. */
void console_call_roll(struct console *console);

/* Fails, saying why, if the set cannot go on. */
int console_check_set(const struct console *console, struct error *error);

/* Of different ones, since a member may own several parts. */
uint32_t console_count_shards(const struct console *console,
                              bool (*counts)(const struct terminal *));

/* Fails for what waiting will not cure: shards that are no set, or one that rejects this client. */
int console_check_lasting(const struct console *console, struct error *error);

/* Fails, naming it, if a shard cannot be reached. */
int console_check(const struct console *console, struct error *error);

/* To every shard that can be reached. */
void console_tell(struct console *console, const ProtobufCMessage *message);

/* The same, and waits for the answers or losses. */
void console_ask(struct console *console, const ProtobufCMessage *message);

/* Asks one shard for its `report`, and perhaps its `list`, and returns at once. */
void terminal_survey(struct terminal *terminal, bool with_list);

/* Asks every shard for both, and waits for the answers or losses. */
void console_survey(struct console *console);

/* Waits for one event. Every few seconds the log says `what` it waits for, and why. */
void console_wait(struct console *console, const char *what);

/* Has another thread do `work`, while the connections stay alive. */
void console_await_work(struct console *console, void (*work)(void *), void *argument,
                        const char *what);

static inline struct terminal *console_shard(const struct console *console, uint32_t index)
{
    return CONTAINER_OF(console->shards.by_index[index], struct terminal, remote);
}

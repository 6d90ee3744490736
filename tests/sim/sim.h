/* A seeded simulation of jobs on one cluster: the real shard and client cores, in shells that are
 * made of nothing but a heap of timers. docs/testing.md says what it does and checks.
 *
 *   clock.c     timers, chance, logs and the memory of one seed
 *   wire.c      byte streams between channels
 *   servers.c   the shell of a shard
 *   disk.c      checkpoint folders
 *   trainers.c  the shell of a client, and a training loop
 *   transfers.c its reads and writes of optimizer state
 *   holders.c   the loop of a worker that holds the variables (loops.h)
 *   states.c    what such workers and their checkpoints must hold
 *   ranks.c     the program of a fixed rank
 *   tracer.c    the timeline of some trainers
 *   consoles.c  psctl
 *   strangers.c connections that are no part of the job
 *   model.c     what every chunk must hold (model.h)
 *   updates.c   gradients, and the check of each update
 *   tables.c    the tables of a job (tables.h), with sheets.c, inventories.c, lookups.c,
 *               row_files.c, row_loop.c and spills.c
 *   faults.c    what goes wrong
 *   scenario.c  the cluster and the jobs of a seed
 *   operator.c  who sees a job to its end
 *   sets/       the shells, the model and the faults of a set (sets.h) */
#pragma once

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "libworker/arena.h"
#include "libworker/core/client.h"
#include "libworker/core/tracer.h"
#include "psd/shard/shard.h"

#define MS ((uint64_t)1000) /* the clock counts microseconds */
#define SIM_JOBS 4
#define SIM_SHARDS 8
#define SIM_TRAINERS 320 /* of a job, at a time */
#define SIM_VARIABLES 6
#define SIM_GROUPS 3
#define SIM_TABLES 2 /* each with a group after those */
#define SIM_VARIABLE_CHUNKS 4
#define SIM_ANCHORS (3 * SIM_SHARDS) /* the first, among which is each lane's first */
#define SIM_CHUNKS                                                                                 \
    (SIM_VARIABLES * SIM_VARIABLE_CHUNKS + SIM_ANCHORS) /* that the model follows                  \
                                                         */
#define SIM_CHUNK_ELEMENTS 32 /* meson.build gives the layout this grain */
#define SIM_SAMPLES 16384
#define SIM_RANKS 6
#define SIM_HOSTS                                                                                  \
    (SIM_SHARDS + 2) /* of a set: its shards', one for workers, and its operator's                 \
                      */

/* Seeds from here on have jobs with collectives: of fixed ranks, or with held variables. */
#define SIM_CALLS_SEED 1000000

/* And from here on, jobs with tables instead. */
#define SIM_TABLES_SEED 2000000

/* And from here on, shards that are a set. */
#define SIM_SETS_SEED 3000000

/* ---- clock.c */

struct process {
    char name[24];
    struct sim_job *job; /* NULL for a shard */
    bool dead;
    uint64_t thaw_us, logged_us;
    struct log log;
    uint32_t host; /* in a set */
    struct end *ends, *first_due, *last_due;
    struct socket *calls;                     /* that have reached it */
    void (*settled)(struct process *process); /* after its channels have been served; may be NULL */
};

/* It fires when its owner is not frozen, and never once that is dead. The owner's job then has the
 * focus. */
struct timer {
    void (*fire)(struct timer *timer);
    struct process *owner;   /* may be NULL */
    uint64_t due_us, serial; /* 0 unless armed */
};

void clock_start(uint64_t seed);
void clock_stop(void);

/* Fires the next timer. */
void clock_advance(void);

/* A timer that is armed already keeps the earlier time. */
void timer_arm(struct timer *timer, uint64_t delay_us);

/* It belongs to the job in focus. */
void process_init(struct process *process, const char *kind, unsigned number);

/* Zeroed, and freed when the seed ends. */
void *sim_alloc(size_t size);

/* realloc() that cannot fail. It counts its calls, so that the cores' can be told from them. */
void *sim_resize(void *old, size_t size);
extern uint64_t sim_allocations;

uint64_t below(uint64_t limit);
#define one_in(n) ((n) > 0 && below(n) == 0)
#define between(low, high) ((low) + below((high) - (low) + 1))
#define one_of(...)                                                                                \
    ((const unsigned[]){__VA_ARGS__}[below(COUNT_OF(((const unsigned[]){__VA_ARGS__})))])

void sim_trace(const char *format, ...) PRINTF_LIKE(1, 2);
_Noreturn void sim_fail(const char *format, ...) PRINTF_LIKE(1, 2);
#define trace(...) (sim_verbosity > 0 ? sim_trace(__VA_ARGS__) : (void)0)
#define require(condition, ...) ((condition) || world.unchecked ? (void)0 : sim_fail(__VA_ARGS__))

/* 1: faults, tokens and logs. 2: frames and updates too. */
extern unsigned sim_verbosity;

/* What the seeds have reached, so that a simulation that misses a case cannot pass. A case with a
 * phrase is counted from the logs. */
#define CASE_LIST(X)                                                                               \
    X(UPDATE, "updates of a chunk", NULL)                                                          \
    X(FEEDBACK, "int8 gradients that need the last one's error", NULL)                             \
    X(FAULT, "faults", NULL)                                                                       \
    X(HALF_PUSH, "steps that counted on only some chunks", NULL)                                   \
    X(RELAY, "evictions relayed between shards", "another shard lost it")                          \
    X(TIMEOUT, "workers evicted for silence", "is evicted: it was silent")                         \
    X(SILENT_LINK, "data connections lost in silence", "data connection was silent")               \
    X(HUNG, "hung workers evicted", "is evicted: it kept the others waiting")                      \
    X(HUNG_AT_STOP, "workers evicted for a stop", "is evicted: the job is to stop")                \
    X(INITIAL, "rollbacks to a job's start", "rolls back to the checkpoint of step 0")             \
    X(PASSED_OVER, "default checkpoints not resumed unasked", "and is not resumed")                \
    X(UNREAD, "reads of a checkpoint that failed", "the disk does not answer")                     \
    X(UNSTORED, "ended jobs kept in memory", "the final values to be stored")                      \
    X(ROLLBACK, "rollbacks", "rolls back to")                                                      \
    X(RESUME, "jobs resumed by a fresh worker", "resuming the job")                                \
    X(REDEAL, "checkpoints dealt over other shards", NULL)                                         \
    X(SEEDING, "shards seeded by a worker", "seeds this shard's values")                           \
    X(RATES, "mismatched learning rates", "has learning rate")                                     \
    X(SPILL, "slow readers whose values were copied", NULL)                                        \
    X(RENEWAL, "arenas renewed while a shard had them", NULL)                                      \
    X(LATE, "gradients dropped for backup workers", NULL)                                          \
    X(INFINITE, "gradients that were not finite", "and is dropped")                                \
    X(FULL_DISK, "checkpoints that met a full disk", "older ones stay: the disk is full")          \
    X(DAMAGE, "damaged checkpoints skipped", "skipping this checkpoint")                           \
    X(RESTART, "jobs discarded by --restart", "the old job is discarded")                          \
    X(EXPORT, "chunks exported from a running job", NULL)                                          \
    X(GET, "reads of optimizer state", NULL)                                                       \
    X(PUT, "variables set in step 0", NULL)                                                        \
    X(STOP, "requests to stop", "asks to stop")                                                    \
    X(MISSED_END, "workers told of an end that they missed", "while this worker was away")         \
    X(LATE_LINK, "Links that came in a later generation", NULL)                                    \
    X(LATE_RESET, "Resets that came after another leader's", NULL)                                 \
    X(SPARED, "jobs that ran unharmed beside a harmed one", NULL)                                  \
    X(CROWDED_OUT, "jobs refused for the memory of others", "other jobs hold")                     \
    X(STAYED, "shards that stayed for other jobs", "staying for the other jobs")                   \
    X(REMINDER, "long waits explained", " s): ")

/* Those of the seeds with collectives. */
#define CALL_CASE_LIST(X)                                                                          \
    X(CALL, "calls of fixed ranks", NULL)                                                          \
    X(REPEATED, "int8 sums that need the errors of earlier ones", NULL)                            \
    X(SUBGROUP, "calls of subgroups", NULL)                                                        \
    X(DISCORD, "ranks told of a mismatch", NULL)                                                   \
    X(DEADLOCK, "ranks told of a deadlock", NULL)                                                  \
    X(RANK_LOST, "ranks told of a lost rank or shard", NULL)                                       \
    X(HELD_STEP, "steps with held variables", NULL)                                                \
    X(HALF_MEAN, "means with a worker in only some pieces", NULL)                                  \
    X(NO_SAMPLES, "tokens without samples", NULL)                                                  \
    X(DONATED, "states taken from a donor", NULL)                                                  \
    X(DONOR_LOST, "states lost on their way from a donor", NULL)                                   \
    X(LOADED, "states loaded from a checkpoint", NULL)                                             \
    X(HELD_REDEAL, "such checkpoints of other shards", NULL)                                       \
    X(REWIND, "jobs reset to their workers' state", NULL)                                          \
    X(FORK, "steps made again", NULL)                                                              \
    X(PARTING, "states stored by a leaving worker", NULL)                                          \
    X(FILED, "states in a whole checkpoint", NULL)                                                 \
    X(HELD_EXPORT, "states exported", NULL)                                                        \
    X(EVICT, "workers evicted by psctl", "asks for that")

/* Those of the seeds with tables. */
#define ROW_CASE_LIST(X)                                                                           \
    X(ROW_UPDATE, "updates of a row", NULL)                                                        \
    X(ROW_LOOKUP, "rows looked up", NULL)                                                          \
    X(ROW_BAGS, "lookups of bags", NULL)                                                           \
    X(ROW_MAPPED, "lookups through shared memory", NULL)                                           \
    X(ROW_PREFETCHED, "lookups begun a step ahead", NULL)                                          \
    X(ROW_OBSERVED, "lookups of observers", NULL)                                                  \
    X(ROW_FINAL, "lookups after the job's end", NULL)                                              \
    X(ROW_VAIN, "lookups that lost their shards", NULL)                                            \
    X(ROW_LATE, "rows dropped for backup workers", NULL)                                           \
    X(ROW_HALF_PUSH, "steps that counted on only some lanes", NULL)                                \
    X(ROW_IMPORTED, "rows imported", NULL)                                                         \
    X(ROW_ADMITTED, "candidates admitted", NULL)                                                   \
    X(ROW_AGED, "rows made anew for their age", NULL)                                              \
    X(ROW_EVICTED, "rows evicted at max_rows", NULL)                                               \
    X(ROW_REFUSED, "rows refused by a full shard", NULL)                                           \
    X(ROW_FULL, "calls told of a full shard", NULL)                                                \
    X(ROW_COLD, "steps of a lane with rows in a cold store", NULL)                                 \
    X(ROW_FILE, "parts of checkpoints with rows", NULL)                                            \
    X(ROW_INCREMENT, "row files that added to others", NULL)                                       \
    X(ROW_RESTORED, "rows loaded from a checkpoint", NULL)                                         \
    X(ROW_REDEALT, "such rows of other shards", NULL)                                              \
    X(ROW_EXPORT, "parts of exports with rows", NULL)

/* Those of the seeds with sets. */
#define SET_CASE_LIST(X)                                                                           \
    X(COPIED, "updates repeated by a copy", NULL)                                                  \
    X(TAKE_OVER, "parts taken over", NULL)                                                         \
    X(QUEUE_TAKE_OVER, "token queues taken over", NULL)                                            \
    X(FENCED, "parts taken from a live owner", NULL)                                               \
    X(CLOSED_AGAIN, "unseen steps closed again in another way", NULL)                              \
    X(HELD_TAKE_OVER, "parts of held variables started again", NULL)                               \
    X(ROW_AFTER_TAKE_OVER, "rows looked up after a take-over", NULL)                               \
    X(QUIET_BITS, "quiet ends of deterministic jobs after a take-over", NULL)                      \
    X(TIMED_KILL, "killed shards whose cost was timed", NULL)                                      \
    X(TIMED_SILENCE, "silent shards whose cost was timed", NULL)                                   \
    X(COPY_DROPPED, "copies dropped for their feeds", NULL)                                        \
    X(COPY_ADDED, "copies added without a move", NULL)                                             \
    X(MOVE, "moves", NULL)                                                                         \
    X(ROW_MOVE, "moves with tables", NULL)                                                         \
    X(MOVE_CANCELLED, "moves called off", NULL)                                                    \
    X(JOIN, "shards started with --join", NULL)                                                    \
    X(DRAINED, "shards drained", NULL)                                                             \
    X(WOKEN, "sleeping sets woken", NULL)                                                          \
    X(INVITED, "shards invited back", "a set has missed a shard")                                  \
    X(WIPED, "members that learned that they were given up", "has gone on without this shard")     \
    X(ONE_WAY, "partitions in one direction", NULL)                                                \
    X(NO_MAJORITY, "warnings of a side without a majority", "has no majority")                     \
    X(SIDE_STOPPED, "partitions ended by stopping one side", NULL)                                 \
    X(FORSAKEN, "shards that the operator called lost", NULL)                                      \
    X(VACANCY, "parts that lost both copies", NULL)                                                \
    X(SET_ROLLBACK, "jobs that went back for that", NULL)                                          \
    X(SAFE_CHECKPOINT, "checkpoints whole without any one disk", NULL)                             \
    X(IN_VOTE, "faults during a vote", NULL)                                                       \
    X(IN_TAKE_OVER, "faults right after a change of the charter", NULL)                            \
    X(IN_BUILD, "faults during a build", NULL)                                                     \
    X(IN_HALT, "faults during a halt", NULL)                                                       \
    X(IN_COMMIT, "faults during a commit", NULL)

#define EVERY_CASE_LIST(X) CASE_LIST(X) CALL_CASE_LIST(X) ROW_CASE_LIST(X) SET_CASE_LIST(X)

enum sim_case {
#define X(name, text, phrase) CASE_##name,
    EVERY_CASE_LIST(X)
#undef X
    CASE_COUNT
};

extern uint64_t sim_cases[CASE_COUNT];

/* ---- wire.c */

struct server;
struct trainer;
struct mapping;

/* A channel, in its process. */
struct end {
    struct channel channel;
    struct process *process;
    struct socket *socket; /* NULL once another end has it */
    struct end *next, *next_due;
    bool due, postponed;
};

/* `server` may be NULL, for a refusal. `cut_until_us` and `mapping` may be NULL. */
struct channel *wire_dial(struct process *from, struct server *server, const uint64_t *cut_until_us,
                          struct mapping *mapping);

/* To whoever is at an address when the call arrives, if it does. */
struct call_route {
    struct server *const *server;
    const bool *silent; /* the host does not say that nobody is there */
    const uint64_t *out_cut_until_us, *in_cut_until_us;
};

struct channel *wire_call(struct process *from, struct call_route route, struct mapping *mapping);
struct channel *wire_move(struct channel *channel);

/* Serves the process's due channels, as its event loop would after any event. */
void wire_settle(struct process *process);

/* For fuzzers: delivers a whole frame, unless the channel is within another; and changes a byte of
 * what it is to read next. */
void wire_inject(struct end *end, const uint8_t *bytes, size_t size);
void wire_damage(struct end *end, size_t at, uint8_t byte);

/* The process at the other end. */
const struct process *wire_peer(const struct channel *channel);

/* The next frame of some type to reach a shard stays on its way, with all that follows it on that
 * connection. */
struct straggler {
    enum message_type awaited; /* 0 unless one is */
    struct socket *socket;     /* NULL unless one is held */
    struct process *sender;
    struct server *receiver;
};

void wire_release(struct straggler *straggler);

/* Breaks one of the process's connections. */
void wire_reset_one(struct process *process);

/* The same without a word to either end, in one direction or both. */
void wire_forget_one(struct process *process);

/* Ends its connections, and sends nothing more. `silently` is a power cut: no peer is told. */
void wire_sever(struct process *process, bool silently);
void wire_free(struct process *process);

/* The pages that shards see of a worker's arenas. */
struct mapping *mapping_create(const struct arenas *arenas);

/* Returns whether anybody still has it. */
bool mapping_release(struct mapping *mapping);

/* ---- servers.c and disk.c */

/* What a shard has of one job. */
struct tenancy {
    struct task *first, *last; /* for the disk */
    struct timer timer;
    struct sim_job *job;
    struct epoch *epoch; /* the model's view of its generation, while it has values */
    bool seeded;         /* that did not keep the values of the one before */
    bool used;           /* by a worker, since they were seeded or read */
    uint32_t worker;     /* one that it had after its last event, or 0 */
};

struct server {
    struct process process;
    struct shard_host host;
    struct shard *shard;
    uint32_t index;
    struct shard_disk disk;
    struct timer tick, poll, exit;
    char local_address[16];
    struct tenancy tenancies[SIM_JOBS];
    const struct council *council; /* once it has been in a set */
};

#define tenancy_of(server) (&(server)->tenancies[focus - world.jobs])

void server_start(uint32_t index);

/* Its two halves, between which a set changes what it needs to. */
struct server *server_create(uint32_t index, struct shard_config *config);
void server_run(struct server *server, const struct shard_config *config);

/* NULL if `server` is. Zeros if it does not know the job. */
const struct job_parts *server_job(const struct server *server);

/* The next that shard 0 gives out, or 0. */
uint64_t focus_step(void);

/* It starts again after `down_us`. */
void server_kill(struct server *server, bool silently, uint64_t down_us);
void server_terminate(struct server *server);

void disk_open(struct server *server);
void disk_finish(struct server *server);
void disk_crash(struct server *server);
void disk_close(struct server *server); /* once its shard is gone */
void disk_damage_one(void);
void disk_lose_folder(const struct server *server);
void disk_free(void);
struct tensors *disk_copy_tensors(const struct tensors *from);

/* Of the job, or of any if that is 0: the newest whose files are all sound, and were written before
 * `before_us`. Zeros if there is none. */
struct point disk_newest(uint64_t job, uint64_t before_us);

/* What the model expects a chunk of that checkpoint to hold. */
const struct version *disk_version(struct point point, uint32_t chunk);

/* ---- trainers.c */

struct habits {
    uint32_t quorum;
    uint32_t quota; /* it finishes after this many steps, unless 0 */
    bool restart, observer;
    struct script *script; /* of a fixed rank */
    uint32_t rank;
};

struct trainer *trainer_start(struct habits habits);
void trainer_kill(struct trainer *trainer, bool silently);

/* lw_abort(), or for held variables mostly lw_leave() */
void trainer_dismiss(struct trainer *trainer);

/* Its loop stands still, while its connections live. */
void trainer_hang(struct trainer *trainer, uint64_t duration_us);

void trainer_cut(struct trainer *trainer, uint32_t shard, uint64_t duration_us);
struct process *trainer_process(struct trainer *trainer);
struct client *trainer_client(struct trainer *trainer);

/* Fails if it has long waited in silence. */
void trainer_check_wait(struct trainer *trainer);

/* ---- tracer.c */

extern struct tracer sim_tracer;

static inline bool is_traced(uint64_t trainer_number)
{
    return trainer_number % 4 == 1;
}

/* ---- consoles.c */

enum console_command {
    CONSOLE_CHECKPOINT,
    CONSOLE_EXPORT,
    CONSOLE_STOP,
    CONSOLE_EVICT,
};

/* One runs at a time for each job. */
void console_start(enum console_command command);
void console_kill(void);

/* Exports the final values of a job that has ended, and tells the shards so. */
void console_store(struct point end);

/* ---- strangers.c */

struct stranger {
    struct process process;
    struct channel *channels[4];
    struct error loss; /* why the last was closed */
};

struct stranger *stranger_start(void);
void stranger_stop(struct stranger *stranger);

/* Dials the shard unless that slot has a channel. Frames may follow at once. */
struct channel *stranger_channel(struct stranger *stranger, uint32_t slot, uint32_t shard);

/* ---- faults.c */

/* Of the straggler. */
struct delay {
    enum message_type type;
    struct timer arrival; /* armed while the frame is held */
    uint64_t generations; /* that its receiver had begun, */
    uint32_t worker;      /* and the newest id that it knew */
    bool overtaken;
};

void faults_choose(void);

/* Any number names a kind. Returns false if it found no victim. */
bool faults_strike(uint64_t kind);

/* Every process, each of which comes back. */
void faults_kill_all(void);

/* After every event. */
void faults_consider(void);

/* ---- scenario.c */

/* One named job, with all that is known of it. A fault harms only the jobs that it touches, so the
 * others are held to every guarantee of a quiet run. */
struct sim_job {
    const char *name;
    Pb__Job spec;
    struct layout layouts[SIM_SHARDS + 1];
    const struct layout *layout; /* over the present number of shards */
    uint32_t crew;

    struct trainer *trainers[SIM_TRAINERS];
    uint32_t trainer_count, started;
    struct console *console;
    struct file *files;
    struct epoch *epochs;
    struct version *versions[SIM_CHUNKS];
    struct sim_table *tables;
    uint64_t row_room_bytes; /* in its workers' arenas */
    struct script *scripts;
    struct state *states, *tip; /* the newest of all, and the newest that a step has made */
    struct round *rounds_played;
    bool asked_early;   /* psctl has wanted a state that no worker may have been asked for yet */
    bool dropped_state; /* a worker has gone without offering the one that it held */

    bool lost_folder, disk_harmed;
    bool harmed;        /* by more than joins and polite leaves */
    bool ended;         /* it has, for all that its user knows */
    bool left_early;    /* a worker has */
    bool orphaned;      /* a newcomer's donor has gone, and with that the newcomer's slice */
    uint64_t owed_step; /* after a SIGTERM and no other fault, a checkpoint has at least this */
    bool needs_restart, restarted;

    /* In a set, where `harmed` says that its workers were not spared. */
    struct lineage *lineage; /* the newest */
    uint64_t lost_us;        /* when a part last lost all its copies */
    uint64_t progress_us;    /* when a worker last got a token */
    struct point safe;       /* the last checkpoint to be on two disks, */
    uint64_t safe_us;        /* since then */
    bool steady;             /* its crew begins together, and stays as it is */
    uint32_t turns_to_copy;  /* after which a copy that was added in place has everything */
    uint64_t planned_job;    /* of the last Reset */
    bool contested;          /* some were for different jobs, even if a shard refused them */
    bool counted, taken_over;
    bool unhalted; /* a move was cancelled, for which some had rested and others not yet */
    struct stall {
        uint64_t since_us, limit_us;
        uint32_t turns; /* that have yet to come within that */
        bool silent;
    } stall;

    struct process operator;
    struct timer rounds;
    uint32_t hires, encores, idle_rounds;
    bool over;
};

struct world {
    uint64_t seed, now_us, random;
    bool calls;          /* the seed has jobs with collectives */
    bool tables;         /* or with tables */
    bool sets;           /* or its shards are a set */
    bool between_shards; /* only such connections are to break */
    bool garbled;        /* a test has put nonsense into a worker's connection */
    bool unchecked;      /* a fuzzer speaks for a member of the job, so no guarantee holds */

    struct sim_job jobs[SIM_JOBS];
    uint32_t job_count, workers;

    uint32_t shard_count;
    uint32_t timeout_ms, checkpoint_steps, checkpoint_ms;
    bool checkpoints, named_folder, shared_folder, exit_when_done;
    bool tight;   /* a shard has just the memory for the largest job */
    bool cramped; /* it has room for rows only while few workers are attached */
    bool spills;  /* it has a cold store */
    uint32_t latency_us, compute_us, disk_us, buffer_bytes;
    uint32_t split_odds, mapped_odds, abstain_odds, infinite_odds, own_rate_odds; /* 0: never */
    uint32_t chore_odds;

    struct server *servers[SIM_SHARDS]; /* NULL while down */
    struct timer revivals[SIM_SHARDS];
    uint64_t full_until_us[SIM_SHARDS], unreadable_until_us[SIM_SHARDS];

    uint32_t fault_kinds, faults_left, fault_gap, events_to_fault;
    uint32_t relapse_odds; /* of a fault at each event of a recovery */
    uint64_t calm_us;      /* when the last fault is over */
    struct straggler straggler;
    struct delay delay;
    bool over;
};

extern struct world world;

/* The job that the present event is about. Every function here acts on that one. */
extern struct sim_job *focus;

/* Gives each job the focus in turn, and then gives it back. */
#define EACH_JOB()                                                                                 \
    for (struct sim_job *outer = focus, *each = world.jobs;                                        \
         (focus = each < world.jobs + world.job_count ? each : outer),                             \
                        each < world.jobs + world.job_count;                                       \
         each++)

void focus_on(const char *name);

static inline bool focus_has_ranks(void)
{
    return focus->spec.n_variables == 0;
}

/* Without the anchor. */
static inline uint32_t focus_variables(void)
{
    return (uint32_t)focus->spec.n_variables - (focus->spec.n_tables > 0);
}

/* A crowd's rosters and slices take seconds to cross the slowest wires. */
static inline uint64_t sim_step_timeout_ms(void)
{
    return (world.workers > 32 || world.sets ? 30000 : 2000) + 2 * (uint64_t)world.timeout_ms;
}

/* `small` keeps to one job of a few workers and steps, and has no faults. Its first worker stays to
 * the end, and the job may be changed before the first event. */
void scenario_begin(uint64_t seed, bool small);

/* One event. Returns false when the seed is over. */
bool scenario_advance(void);
void scenario_end(void);

void scenario_set_shards(uint32_t count);
const struct layout *scenario_layout(uint32_t shard_count);

/* ---- operator.c */

void operator_start(void);

/* Starts a worker after a while. */
void operator_hire(struct habits habits, uint64_t delay_us);
struct habits operator_habits(void);

/* A call has failed. That is right only if nothing else could be done. */
void operator_judge_refusal(const struct client *client, int code, const char *reason);

/* The seeds in which the shards are a set, with copies, take-overs and moves.
 *
 * A step that nobody has seen may be closed twice, and a part may be on any shard, so the model of
 * these seeds does not ask where anything is. It knows what the workers pushed and saw, and what
 * the optimizer was given.
 *
 *   lineages.c  a job's generations, its tokens, and when it may go back
 *   tree.c      every version that a chunk has had anywhere, and who sees which
 *   guesses.c   what the rows of tables may be
 *   members.c   the shell of a member
 *   folders.c   its disk
 *   charters.c  what the members agree on, and what that is to survive
 *   mishaps.c   what goes wrong
 *   admin.c   the operator, who sees the seed to its end */
#pragma once

#include "proto/charter.h"
#include "tests/sim/tables.h"

#define FOREVER UINT64_MAX
#define MOST_STEPS 256 /* of a job */

/* One address, at which one psd after another may run. */
struct berth {
    uint32_t host;
    bool used, founder; /* it is started with --shard, or else with --join */
    bool silent;        /* its host is off */
    bool signalled;
    bool wiped;   /* it has lost its disk */
    bool returns; /* psd is started again when it exits */
    bool leaving; /* it has been asked to */
    struct stored *files;
};

struct cluster {
    uint32_t copies, host_count;
    struct berth sites[SIM_SHARDS];
    uint64_t cuts_until_us[SIM_HOSTS][SIM_HOSTS]; /* from one host to another */
    uint32_t cut_off;                             /* hosts, by a partition that does not heal */
    uint64_t cut_off_until_us;                    /* when the operator stops one side */

    struct charter_record *charters;
    const Pb__Charter *charter; /* the newest that a member has had; NULL until then */
    bool forsaken;              /* the operator has called some member lost */
    bool went_back; /* to an old charter on that word, and so to the values of that time */
    bool refounded; /* all members of some set have died */

    bool patient;         /* a fault waits for the repair of the last, unless it is a relapse */
    uint64_t troubled_us; /* since when it has been short of copies or of faults, or 0 */
    uint32_t pioneer;     /* 1 + the host that alone has the newest charter, in this event */
    enum sim_case weak_moment; /* for a relapse */
    uint64_t changed_us, struck_us, tended_us, paused_us;
    uint32_t lost_disks;

    struct process admin;
    struct timer rounds;
};

extern struct cluster cluster;

#define EACH_SERVER(name)                                                                          \
    for (struct server **at_##name = world.servers, *(name);                                       \
         at_##name < world.servers + SIM_SHARDS; at_##name++)                                      \
        if (((name) = *at_##name))

/* ---- lineages.c */

/* Generations between which the job loses nothing. */
struct lineage {
    struct lineage *older;
    struct point start;
    uint64_t born_us, counted_steps;
    bool seeded; /* with a worker's values, and no optimizer state */
    uint64_t used[SIM_SAMPLES / 64];
    struct trail *trails[SIM_CHUNKS];
    struct guesses *guesses;
};

/* A worker is about to begin that generation, or the set has moved the job to it. */
void lineage_note_reset(const struct client *client);
void lineage_note_move(uint64_t stamp, struct point start);

/* `before` is that worker's last, or NULL. */
void lineage_note_turn(const struct client *client, const struct turn *turn,
                       const struct turn *before);

/* A worker has seen a value that has this gradient in it. */
void lineage_note_counted(const struct gradient *gradient);
void lineage_use(struct turn *turn);
void lineage_check_end(const struct epoch *epoch, uint64_t position);

/* Some part has lost all its copies, so the job may go back. */
void lineage_note_loss(void);

/* ---- tree.c. These stand in for their namesakes in model.h. */

struct gradient *tree_push(struct turn *turn, uint32_t chunk, const struct version *basis,
                           float *to);

/* `version` is as the client has it. NULL where nothing can be said. */
const struct version *tree_read(const struct turn *turn, uint32_t chunk, const float *values,
                                uint64_t version, bool final);
void tree_check_counted(const struct gradient *gradient, const struct version *seen);

/* What has been seen as the job's final values is of that step only. */
void tree_note_resumption(const struct lineage *lineage, uint64_t step);

void tree_check_stored(const struct tensors *tensors);

struct update;
struct kernels;
bool tree_apply(const struct kernels *real, const struct update *update);

/* ---- guesses.c */

/* The turn has pushed its anchor. */
void guesses_add_turn(struct turn *turn);
void guesses_note_import(const struct epoch *epoch, uint32_t table, uint32_t keys, bool done);
void guesses_check(const struct lookup *lookup, uint32_t key, const float *row);

/* ---- members.c */

/* Dials an address from that process, across the cuts. With a mapping, only on its own host. */
struct channel *members_dial(struct process *from, const struct address *address,
                             struct mapping *mapping);

/* SIM_SHARDS if no psd can have that address. */
uint32_t site_of(const char *address);

bool hosts_can_talk(uint32_t one, uint32_t other);

void member_start(uint32_t index);
void member_start_later(uint32_t index, uint64_t delay_us);
void member_kill(struct server *server, bool silently);

/* It says why its set cannot go on. */
bool member_has_trouble(const struct server *server);
bool member_is_leaving(const struct server *server);

/* Some token queue rests for a move. */
bool members_are_halting(void);

/* What a user would give a new worker or shard. */
struct address *members_list(uint32_t *count);

/* ---- folders.c */

void folder_open(struct server *server);
void folder_finish(struct server *server);
void folder_crash(struct server *server);
void folder_close(struct server *server);
void folder_lose(uint32_t index);
void folders_free(void);

/* Of a job that has ended in peace. */
void folders_check_end(void);

/* ---- charters.c */

void charters_note_death(void);
/* All who had a later one are dead, so that one is the newest. */
void charters_go_back(const Pb__Charter *charter);
void charters_free(void);

/* The disks that are intact, and that no member has. */
uint32_t charters_count_absent(void);

/* The live process that is this member, or NULL. */
struct server *charters_server(uint64_t member);

/* NULL unless the set is awake, and has placed the job. */
const Pb__Placement *charters_placement(void);

/* Every member lives and stays, and each job is where it belongs, with all its copies. */
bool charters_are_settled(void);

/* The set cannot go on unless the operator acts. */
bool charters_need_operator(void);

/* What the set is in the middle of, as a case, or CASE_COUNT. */
enum sim_case charters_moment(void);

/* ---- mishaps.c */

void mishaps_choose(void);
void mishaps_consider(void);

/* For a fuzzer. Any number is some kind. */
void mishaps_strike(uint32_t kind);

/* Kills all on those hosts for good. */
void mishaps_switch_off(uint32_t hosts);

/* ---- admin.c */

/* Chooses the set, and starts it. */
void admin_start(void);
void admin_stop(void);

/* For a new worker. */
uint32_t admin_choose_host(void);

/* Sends that shard a Survey. */
void admin_ask(const struct server *server, bool drain, const char *lost);

void admin_judge_refusal(const struct client *client, int code, const char *reason);

/* For how long a worker that has just got a token stands still. */
uint64_t admin_pause_us(const lw_token *token);

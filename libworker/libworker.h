/* libworker: the client of psd, for any training loop.
 *
 *     lw_create -> lw_declare ... -> lw_join
 *         -> { lw_next_step -> lw_pull ... -> lw_push ... } until LW_DONE
 *         -> lw_pull ... -> lw_finish -> lw_destroy
 *
 * A call that fails returns a negative LW_E* code, and lw_error() then gives a sentence. The
 * library never exits, prints or touches signal handling. Its I/O runs on threads of its own, and
 * rides out lost shards and evictions by joining again. A process may hold several workers. Any
 * thread may call any function on a worker, except that lw_destroy() must be alone and last.
 *
 * A forked child inherits no worker: it holds none of the library's connections, each call fails at
 * once with LW_EORDER, and lw_abort() and lw_destroy() do nothing. It may create workers of its
 * own. The library's buffers stay readable there, though they may still change, and the child's
 * writes to them stay its own.
 *
 * Values and gradients are dense arrays of float in the declared shape. */
#ifndef LIBWORKER_H
#define LIBWORKER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LW_API __attribute__((visibility("default")))

typedef struct lw_worker lw_worker;
typedef struct lw_trace lw_trace;

enum lw_result {
    LW_OK = 0,
    LW_DONE = 1,       /* lw_next_step: the job has ended */
    LW_STORE = 2,      /* lw_finish, lw_leave: call lw_store, and then the same again */
    LW_EINVAL = -1,    /* a wrong argument or option; the worker is unharmed */
    LW_EORDER = -2,    /* a call out of order; the worker is unharmed */
    LW_EAGAIN = -3,    /* options.wait_ms ran out; repeat the call to go on waiting */
    LW_ENOMEM = -4,    /* out of memory */
    LW_EREFUSED = -5,  /* wrong shards, another job or a wrong secret; final */
    LW_ESYSTEM = -6,   /* the operating system refused something; final */
    LW_ELOST = -7,     /* a shard or a root is lost during this call; the worker is unharmed */
    LW_EBROKEN = -8,   /* its steps stay not finite, and it has left the job */
    LW_EUNSTORED = -9, /* lw_finish: the last checkpoint is not in psd's --checkpoint-dir */
    LW_ECALL = -10,    /* workers disagree about a collective, or a fixed rank is lost; final */
    LW_EFULL =
        -11 /* a shard has no room for new rows; it keeps the others, and so may the job go on */
};

enum lw_mode {
    LW_SYNC, /* one update a step, by the mean gradient */
    LW_ASYNC /* one update for each gradient, on arrival */
};

enum lw_variable_kind {
    LW_TRAINED,  /* the optimizer applies the mean gradient */
    LW_AVERAGED, /* the value becomes the mean of what was pushed */
    LW_FROZEN,   /* sent once, and never pushed */
    LW_HELD      /* the workers keep and update it: see lw_store(). Then all of a job's are */
};

enum lw_optimizer_kind {
    LW_SGD,
    LW_RMSPROP,
    LW_ADAM,
    LW_ADAMW,
    LW_ADAGRAD,
    LW_ROWWISE_ADAGRAD = 6, /* these two are for tables only */
    LW_FTRL
};

enum lw_transport {
    LW_AUTO, /* shared memory for a shard on this host, else TCP */
    LW_TCP,
    LW_RDMA /* as LW_AUTO, but tensors for other hosts go by InfiniBand or RoCE, unencrypted */
};

enum lw_wire {
    LW_FP32,
    LW_BF16, /* trained variables and large sums travel as bf16; shards keep and add fp32 */

    /* The same at a byte a number, and what one step rounds away goes with the next. For a sum,
     * that is the next from the same buffer. Rows, and values in async mode, travel as bf16. */
    LW_INT8
};

enum lw_type {
    LW_F32,
    LW_F64,
    LW_F16,
    LW_BFLOAT16,
    LW_U8,
    LW_I8,
    LW_I16,
    LW_I32,
    LW_I64
};

/* Integers wrap around. Infinities and NaNs pass through. */
enum lw_reduction {
    LW_SUM,
    LW_MEAN, /* on a roster, weighted by samples */
    LW_PRODUCT,
    LW_MIN,
    LW_MAX,
    LW_AND, /* these three go by bits, and take integers */
    LW_OR,
    LW_XOR
};

enum lw_log_level {
    LW_LOG_ERROR,
    LW_LOG_WARNING,
    LW_LOG_INFO,
    LW_LOG_DEBUG
};

/* Stands for PyTorch's default, where that depends on the optimizer. */
#define LW_DEFAULT (-1.0)

/* The arguments of the torch.optim class of the same name, with its defaults and arithmetic. Those
 * that the class lacks are ignored. Start from LW_OPTIMIZER_INIT, as lw_options does. */
typedef struct lw_optimizer {
    int kind;             /* enum lw_optimizer_kind */
    int nesterov;         /* SGD */
    double learning_rate; /* LW_DEFAULT: 0.01 for RMSProp and Adagrad, else 0.001 */
    double weight_decay;  /* LW_DEFAULT: 0.01 for AdamW, else 0 */
    double momentum;      /* SGD, RMSProp */
    double alpha;         /* RMSProp */
    double beta1;         /* Adam, AdamW */
    double beta2;         /* Adam, AdamW */
    double epsilon;       /* all but SGD. LW_DEFAULT: 1e-10 for Adagrad, 1 for FTRL, else 1e-8 */
    __extension__ union {
        double reserved[6]; /* zero, past those named here */
        __extension__ struct {
            double lr_decay;                  /* Adagrad */
            double initial_accumulator_value; /* Adagrad, and TensorFlow's RMSProp, which has 1 */

            /* Above 0: limits each element of the mean gradient plus weight decay to +/- this. */
            double clip_value;

            /* Not 0: TensorFlow 1's arithmetic. RMSProp has epsilon inside the root and the rate
             * inside its momentum, and Adam adds epsilon before it corrects the bias. */
            double tensorflow;

            double l1; /* FTRL, whose l2 is weight_decay, and whose beta is epsilon */
        };
    };
} lw_optimizer;

/* Gets one line without its newline, on any thread. It must not call the library. */
typedef void (*lw_log_fn)(void *context, int level, const char *line);

/* Start from LW_OPTIONS_INIT. lw_create() copies everything, the strings too.
 *
 * Where `servers`, `workers`, `secret_file` or `job` is left NULL or 0, lw_create() takes the
 * environment variable PSD_PS, PSD_WORKERS, PSD_SECRET_FILE or PSD_JOB, unless that is empty. psrun
 * sets them, so a program that names none runs alone and under the launcher alike. PSD_WORKERS does
 * not count for an embedded shard. */
typedef struct lw_options {
    size_t size;         /* of this struct, as the caller was compiled */
    const char *servers; /* "host:port,host:port", in any order. NULL: PSD_PS, or embed one */

    /* The job. Its first worker sets these, and a worker that differs is refused. */
    int mode;               /* enum lw_mode */
    int wire;               /* enum lw_wire */
    lw_optimizer optimizer; /* of group 0 */
    int64_t steps;          /* the job ends after this many steps. 0: no such limit */
    int64_t total_samples;  /* or after this many samples; its last step may be short */
    int aggregate;          /* sync: a step closes on this many gradients. 0: the whole roster */
    int max_staleness;      /* async: hold a worker this far ahead of the slowest. 0: never */
    int deterministic;      /* sync: add gradients in rank order, for the same bits every run */
    const char *data;       /* describes the data stream, which all must share. May be NULL */

    /* This worker. */
    int workers;             /* hold the first step until this many have joined */
    int transport;           /* enum lw_transport */
    int64_t samples;         /* its batch, and so its weight in the mean */
    int restart;             /* discard the job that the shards hold, if it has no live worker */
    int observer;            /* follow a job without taking part: see lw_next_step() */
    const char *secret_file; /* as psd's --secret-file. NULL: the user's own. "none": no secret */
    int wait_ms;             /* a call returns LW_EAGAIN after waiting this long. 0: never */
    int log_level;           /* enum lw_log_level */
    lw_log_fn log;           /* NULL discards the log, and with it the news of every wait */
    void *log_context;

    const char *job; /* which of the shards' jobs: up to 80 bytes of text. NULL: "default" */
} lw_options;

/* clang-format off */
#define LW_OPTIMIZER_INIT                                                                          \
    {LW_SGD, 0, LW_DEFAULT, LW_DEFAULT, 0.0, 0.99, 0.9, 0.999, LW_DEFAULT, {{0, 0, 0, 0, 0, 0}}}
#define LW_OPTIONS_INIT                                                                            \
    {sizeof(lw_options), NULL, LW_SYNC, LW_FP32, LW_OPTIMIZER_INIT,                                \
     0, 0, 0, 0, 0, NULL, 0, LW_AUTO, 1, 0, 0, NULL, 0, LW_LOG_INFO, NULL, NULL, NULL}
#define LW_TOKEN_INIT {sizeof(lw_token), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}
#define LW_STATS_INIT {sizeof(lw_stats), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}
#define LW_WAITS_INIT {sizeof(lw_waits), 0, 0, 0, 0, 0, 0, {0}, 0, 0, 0, 0, 0, 0}
/* clang-format on */

/* The right to one contribution. The job's data is one endless stream of samples numbered from 0:
 * with N samples in an epoch, number p is place p % N of epoch p / N. */
typedef struct lw_token {
    size_t size;
    int64_t step;         /* from 0. Async: the batch's number. A rollback makes it go back */
    int rank;             /* this worker's place on the step's roster */
    int world;            /* the size of that roster */
    int64_t first_sample; /* the slice to train on */
    int64_t samples;      /* 1 to options.samples; fewer near total_samples, or after a leave */
    int64_t position;     /* the samples that the job gave out before this step */
    int64_t step_samples; /* the sum of the roster's batches: the global batch */

    /* A forecast of this worker's next slice, for staging input. Only the next token is sure. */
    int64_t next_first_sample;
    int64_t next_samples; /* 0: no forecast */
    int64_t stride;       /* later slices follow at this distance. 0: unknown */

    /* Counts this worker's joins. When it changes, the buffers of lw_value() and lw_gradient() may
     * have new pages at the same addresses, so whoever pinned them must pin them again. */
    int64_t joins;

    /* With LW_HELD variables, what this step begins with: see lw_store(). */
    int restored;    /* a checkpoint has newer state than this worker, so lw_load() it */
    int donor;       /* the rank that is to broadcast its state, or -1 */
    int needs_state; /* this worker is to take that over */
    int store;       /* it is to lw_store() */
} lw_token;

typedef struct lw_stats {
    size_t size;
    int64_t job_steps;      /* given out so far, as last heard; exact after LW_DONE */
    int64_t job_samples;    /* the same, in samples */
    int64_t roster_changes; /* how often this worker has seen workers come or go */
    int64_t bytes_sent;     /* over sockets */
    int64_t bytes_received;
    int64_t wait_ns;        /* spent inside calls, waiting for tokens and values */
    int64_t late_steps;     /* steps in which a gradient of this worker came too late to count */
    int64_t rejected_steps; /* steps that were dropped as not finite */
    int64_t joins;
    int shards;
    int shared_shards; /* those reached through shared memory */
    int64_t unstored;  /* after lw_finish(): 1 if the last checkpoint failed, and was needed */
} lw_stats;

/* Why a worker waited, as its shards tell it after each step. The rest of lw_stats.wait_ns went to
 * the link and to the shards' own work. */
typedef struct lw_waits {
    size_t size;
    int64_t for_others_ns; /* its gradients were in, and other workers still computed theirs */
    int64_t for_worker_ns; /* the part of that and of for_last_ns which is due to `worker` */
    int64_t by_others_ns;  /* other workers waited in those two ways for this one */
    int64_t shard_cpu_ns;  /* the CPU time of the busiest thread of any shard, */
    int shard;             /* which is this one's */
    int worker;            /* the id of the one that it waited for most, or 0 */
    char worker_name[80];  /* "host pid 123", as that worker says */

    /* Its gradients were in, and those of others were computed but still on their way. */
    int64_t for_links_ns; /* over the network */
    int64_t for_last_ns;  /* from one last worker, whose way is like this one's */

    /* What may limit its own way to the shards. */
    int64_t round_trip_ns; /* to the furthest shard, with no queue on the way; 0 within the host */
    int64_t io_cpu_ns;     /* the CPU time of its busiest I/O thread */
    int io_threads;        /* that it may use */
    int connections;       /* that carry payloads, each on one thread */
} lw_waits;

/* The library's version, as "major.minor.patch". */
LW_API const char *lw_version(void);

/* Returns NULL only when out of memory. A wrong option is reported by the next call. */
LW_API lw_worker *lw_create(const lw_options *options);

/* Before lw_join(): adds a variable to group 0 and returns its number: 0, 1, 2, ... Declare in the
 * order of first use, since lower numbers travel first. `initial` (NULL for zeros) is read until
 * lw_join() has succeeded; the job starts from the initial values of one of its workers.
 * A name that starts with "." marks a wrapper's bookkeeping, which `psctl export` leaves out. */
LW_API int lw_declare(lw_worker *worker, const char *name, int kind, int rank, const int64_t *shape,
                      const float *initial);

/* Before lw_join(): adds a group of variables with an optimizer of its own, and returns the group's
 * number: 1, 2, ... The job's workers must declare the same for each variable, but for the rate. */
LW_API int lw_add_optimizer(lw_worker *worker, const lw_optimizer *optimizer);

/* lw_add_optimizer() of options.optimizer, with this rate and weight decay. */
LW_API int lw_add_group(lw_worker *worker, double learning_rate, double weight_decay);

/* Before lw_join(): moves a variable to a group. */
LW_API int lw_set_group(lw_worker *worker, int variable, int group);

/* Before lw_join(): names something else that decides what is trained, such as the rate's schedule
 * or a term of the loss. A worker whose settings are not those of the job's live workers is
 * refused, with the first difference named. An observer need match only those that both have. At
 * most 256, with names and values of up to 255 bytes.
 */
LW_API int lw_declare_setting(lw_worker *worker, const char *name, const char *value);

/* Waits for the shards, starts or joins their job, and fetches its values. The worker is then on
 * the next roster and others wait for it, so do slow preparations first. */
LW_API int lw_join(lw_worker *worker);

/* Ends the current step, abstaining for each variable that was not pushed, and waits for the next
 * token. Returns LW_OK, or LW_DONE at the job's end.
 *
 * For an observer it waits until the job has moved on, and fetches the newest values. Those are
 * from token->step or later, and of one step only after LW_DONE. */
LW_API int lw_next_step(lw_worker *worker, lw_token *token);

/* Waits for this step's value, and copies it to `value` unless that is NULL or lw_value(). After
 * LW_DONE it gives the final value. A pull after a push in the same step is LW_EORDER. */
LW_API int lw_pull(lw_worker *worker, int variable, float *value);

/* 1 if lw_pull() would not wait, else 0. */
LW_API int lw_ready(lw_worker *worker, int variable);

/* Hands in this step's gradient (of an averaged variable: the new value), copying it unless it is
 * lw_gradient(). Returns at once if the variable was pulled in this step, and else waits as a pull
 * does. If any of it is not finite, none of it is sent, and the step is dropped from there on. */
LW_API int lw_push(lw_worker *worker, int variable, const float *gradient);

/* Declares this step broken, as when its loss is not finite: its further pushes send nothing. After
 * 50 such steps in a row, or 10 at its end, lw_next_step() or lw_finish() fails with LW_EBROKEN. */
LW_API int lw_drop_step(lw_worker *worker);

/* The library's own buffers, 64-byte aligned, at fixed addresses from lw_join() to lw_destroy();
 * NULL before. Both belong to the library from the variable's push, or from lw_next_step() if there
 * was none, until its next pull returns. The library never changes a gradient, and the caller must
 * never change a value. Each kind lies in one page-aligned arena, in the order of declaration. */
LW_API float *lw_value(lw_worker *worker, int variable);
LW_API float *lw_gradient(lw_worker *worker, int variable);

/* The size of either arena, in whole pages. Each starts at the buffer of variable 0. */
LW_API size_t lw_arena_bytes(lw_worker *worker);

/* Changes a group's settings from the next push on. A step uses those of its longest-serving
 * contributor. They travel with the gradients and no checkpoint holds them, so set them by the
 * token's step.
 *
 * The declaration has fixed the optimizer's state, so it is LW_EINVAL to change `kind` or
 * `initial_accumulator_value`, or a momentum that was declared as 0. To start one at 0, declare
 * another and set it to 0 here. While it is 0 its buffer stays as it is, as in PyTorch. */
LW_API int lw_set_optimizer(lw_worker *worker, int group, const lw_optimizer *optimizer);

/* The same for the rate alone. */
LW_API int lw_set_learning_rate(lw_worker *worker, int group, double rate);

/* Before this step's first push: its gradients weigh `samples` instead of token.samples. */
LW_API int lw_set_samples(lw_worker *worker, int64_t samples);

/* 1 if this step's pushes no longer count, because the job went on without this worker or a shard
 * was lost. Pulls then give the values at hand, and the caller may skip to lw_next_step(). After
 * LW_DONE: 1 if the worker was away at the end, so that its values are not the final ones. */
LW_API int lw_stale(lw_worker *worker);

/* A trained variable's optimizer state is a count of updates (PyTorch's `step`) and up to two
 * arrays of its shape, which always travel as fp32. They start as zeros, or Adagrad's as
 * initial_accumulator_value. In PyTorch's names:
 *
 *                    first                        second
 *     SGD            momentum_buffer, if any      -
 *     RMSProp        square_avg                   momentum_buffer, if any
 *     Adam, AdamW    exp_avg                      exp_avg_sq
 *     Adagrad        sum                          -
 *
 * lw_get_state() reads it from the shards. Any of the three pointers may be NULL, and an array that
 * the optimizer lacks is not written. It waits as a pull does, and is LW_EORDER where a pull is. In
 * sync mode without `aggregate`, a token's holder gets the state that the token's step starts from.
 * Otherwise each chunk is whole, as of some moment of the call, and `updates` is the highest of
 * their counts. After LW_ELOST, try again in the next step. */
LW_API int lw_get_state(lw_worker *worker, int variable, float *first, float *second,
                        int64_t *updates);

/* Before lw_join(): lets lw_get_state() work between LW_DONE and lw_finish(). The worker then
 * leaves at lw_finish() instead of at LW_DONE, and until then the shards neither exit nor take a
 * new job. */
LW_API int lw_keep_state(lw_worker *worker);

/* Before lw_join(): the caller is going to store the final values, between LW_DONE and lw_finish(),
 * which tells the shards that it has. If it aborts or dies instead, they keep the values, in their
 * last checkpoint or else in memory. This implies lw_keep_state(). */
LW_API int lw_will_store(lw_worker *worker);

/* For resuming from a checkpoint of the caller's own: overwrites, on the shards, the value of any
 * kind of variable unless `value` is NULL, and the optimizer state unless `first` is NULL. (Where
 * the optimizer has no array, any `first` will do to set `updates`.) Numbers must be finite.
 *
 * It takes a token of step 0 (async: step < 2 * world, as the first of each founding worker is),
 * and comes before the variable's push; for a frozen variable, before any push. Every worker whose
 * first token is such is to set the same, also after a rollback to it. A chunk that has been
 * updated meanwhile ignores it. It returns once the shards have it, and lw_value() then holds what
 * they hold. After LW_ELOST they may have only part of it, and step 0 is over. */
LW_API int lw_set_state(lw_worker *worker, int variable, const float *value, const float *first,
                        const float *second, int64_t updates);

/* A table has a row of floats for any 64-bit key. Its rows live on the shards, and a step changes
 * only those that it has gradients for. Start from LW_TABLE_OPTIONS_INIT. */
typedef struct lw_table_options {
    size_t size;
    int width;

    /* A row is made only in the step that brings its key this many-th gradient. Until then it reads
     * as zeros. 0 or 1: at once. */
    int admit_after;

    /* LW_SGD without momentum, LW_ADAGRAD, LW_ROWWISE_ADAGRAD (one sum a row, of the mean square),
     * LW_ADAM (PyTorch's SparseAdam) or LW_FTRL. Weight decay reaches only the rows of a step.
     * FTRL does not add it to the gradient: it minimizes l1 * |x| + weight_decay * x^2, so the
     * same number weighs twice as much as with the others. Its beta is epsilon. */
    lw_optimizer optimizer;

    double init_scale; /* a new row is uniform within +/- this, by the seed, the name and the key */
    uint64_t seed;
    int64_t max_age;  /* a row goes when so many steps have brought it no gradient. 0: never */
    int64_t max_rows; /* beyond this, the rows go that have had the fewest. 0: no limit */
} lw_table_options;

#define LW_TABLE_OPTIONS_INIT                                                                      \
    {                                                                                              \
        sizeof(lw_table_options), 0, 0, LW_OPTIMIZER_INIT, 0.01, 0, 0, 0                           \
    }

/* Before lw_join(): adds a table and returns its number: 0, 1, 2, ... A job may have only tables.
 * Each takes the next group for its optimizer, whose number the second gives. The worker then stays
 * with the shards as after lw_keep_state(), so that rows can be read after LW_DONE. */
LW_API int lw_declare_table(lw_worker *worker, const char *name, const lw_table_options *options);
LW_API int lw_table_group(lw_worker *worker, int table);

/* Waits for `count` rows as this step starts with them, and makes those that are new. Keys may
 * repeat, and a call takes up to 2^28. If a shard is lost meanwhile, the rows are zeros and
 * lw_stale() is 1. After LW_EFULL the rows are right, but some that are new were not stored.
 *
 * The second makes no rows. It serves for evaluation, and gives LW_ELOST if a shard is lost; so
 * does the first for an observer, and outside of a step. */
LW_API int lw_pull_rows(lw_worker *worker, int table, int64_t count, const int64_t *keys,
                        float *rows);
LW_API int lw_peek_rows(lw_worker *worker, int table, int64_t count, const int64_t *keys,
                        float *rows);

/* Hands in a gradient for each key. Those of one key add up, also over several calls. They travel
 * at once, and count when lw_next_step() or lw_finish() ends the step: a row then moves by the mean
 * over the workers who pushed any gradient, with zeros for those who lack its key. Otherwise as
 * lw_push(). */
LW_API int lw_push_rows(lw_worker *worker, int table, int64_t count, const int64_t *keys,
                        const float *gradients);

/* Bag i has the keys from offsets[i] to before offsets[i + 1], and the last one those to `count`.
 * `weights` has one for each key, or is NULL for ones. */
typedef struct lw_bags {
    int64_t count;
    const int64_t *keys;
    int64_t bag_count;
    const int64_t *offsets;
    const float *weights;
} lw_bags;

/* The same as lw_pull_rows() and lw_push_rows(), for each bag's weighted sum of rows. */
LW_API int lw_pull_bags(lw_worker *worker, int table, const lw_bags *bags, float *sums);
LW_API int lw_push_bags(lw_worker *worker, int table, const lw_bags *bags, const float *gradients);

/* Starts a lookup without waiting, for a pull of the very same keys: in this step, or with `ahead`
 * 1 in the next. Several tables then share one round trip, or none. In sync mode the rows that this
 * step changes come again, so no result changes; in async mode they are a step older. A lookup that
 * is not pulled in its step is dropped. */
LW_API int lw_prefetch_rows(lw_worker *worker, int table, int64_t count, const int64_t *keys,
                            int ahead);

/* Imports rows, such as those of an export, and returns once the shards have them. Of a key that
 * repeats, the last counts. It takes a token as lw_set_state() does, and leaves a row that has been
 * updated as it is. LW_ELOST: a shard is lost, or step 0 has closed without this backup worker. */
LW_API int lw_set_rows(lw_worker *worker, int table, int64_t count, const int64_t *keys,
                       const float *rows);

/* Collectives go through the shards, among one of two kinds of workers:
 *
 * - Fixed ranks, which declare no variables and take no steps. If they disagree about a call, or
 * one that a call needs is lost, each fails with LW_ECALL, and the error names the ranks and calls.
 * - The roster of a step, where the variables are LW_HELD. It has all-reduce, broadcast and
 * barrier, and its ranks are the token's. A worker that goes abstains, and all who stay get the
 * same bits.
 *
 * lw_set_rank() comes before lw_join(), and makes this worker a fixed rank. All ranks give the same
 * `world`, which tells them from other groups of ranks in that job, such as an earlier run's. */
LW_API int lw_set_rank(lw_worker *worker, uint64_t world, int rank, int size);

#define LW_ALL 0 /* the communicator of all ranks */

/* Among fixed ranks, after lw_join(): returns a communicator of these, numbered as listed. Only its
 * members call this, and none waits. `tag` tells apart communicators of the same ranks. */
LW_API int lw_add_comm(lw_worker *worker, const int *ranks, int count, int64_t tag);

/* Each of these begins a call, and returns its id for lw_wait(), or an LW_E* code. The buffers are
 * the library's until the call has ended, or until lw_abort(). Any number may be under way, and the
 * members of a communicator make theirs in the same order. Sends and receives meet by ranks and
 * tag, in order, and a send ends only once it is received. Floats are added in the order of the
 * ranks.
 *
 * `count` is in elements of `type`. For a reduce-scatter it is that of `out`, and for an all-gather
 * that of `in`; the other buffer has one such part for each rank, and may hold the smaller at this
 * rank's place. Otherwise `in` may be `out`, but for an all-to-all. `out` of a reduce counts only
 * at the root. A rank that does not want a broadcast may give NULL. */
LW_API int64_t lw_all_reduce(lw_worker *worker, int comm, const void *in, void *out, int64_t count,
                             int type, int reduction);
LW_API int64_t lw_reduce(lw_worker *worker, int comm, const void *in, void *out, int64_t count,
                         int type, int reduction, int root);
LW_API int64_t lw_reduce_scatter(lw_worker *worker, int comm, const void *in, void *out,
                                 int64_t count, int type, int reduction);
LW_API int64_t lw_all_gather(lw_worker *worker, int comm, const void *in, void *out, int64_t count,
                             int type);
LW_API int64_t lw_broadcast(lw_worker *worker, int comm, void *data, int64_t count, int type,
                            int root);
LW_API int64_t lw_all_to_all(lw_worker *worker, int comm, const void *in, const int64_t *in_counts,
                             void *out, const int64_t *out_counts, int type);
LW_API int64_t lw_send(lw_worker *worker, int comm, const void *in, int64_t count, int type, int to,
                       int tag);
LW_API int64_t lw_receive(lw_worker *worker, int comm, void *out, int64_t count, int type, int from,
                          int tag);
LW_API int64_t lw_barrier(lw_worker *worker, int comm);

/* Waits for a call's end. Given a failure in place of an id, it returns that. On a roster, LW_ELOST
 * says that the call's output is void; if lw_stale() is then 1, so is the whole step. */
LW_API int lw_wait(lw_worker *worker, int64_t call);

/* 1 if lw_wait() would not wait, else 0. */
LW_API int lw_test(lw_worker *worker, int64_t call);

/* With LW_HELD variables, each worker has the job's whole state and updates it alike, from what its
 * collectives give. The shards keep only what is stored. After each lw_next_step(), LW_DONE too:
 *
 *     token.restored       lw_load() the state, and lw_hold()
 *     token.donor >= 0     all broadcast that rank's state
 *     token.needs_state    take that over, and lw_hold()
 *     token.store          lw_store(), at any time before the state changes
 *
 * Change the state only when the step's calls have all ended well and lw_stale() is 0, and then go
 * on to lw_next_step(). lw_finish() also ends a step that has made a mean, and lw_leave() never
 * does. A newcomer whose donor goes is stale, and the others go on. A token may have no samples:
 * that worker computes nothing, but makes the step's calls and its update. So does one that sets
 * its samples to 0.
 *
 * lw_store() copies the state, and uploads it behind the caller's back, for a checkpoint, an export
 * or a later worker. `values` has a pointer for each variable, or NULL to leave one out. `rest` is
 * whatever else the state has, such as an optimizer's. */
LW_API int lw_store(lw_worker *worker, const float *const *values, const void *rest,
                    size_t rest_bytes);

#define LW_REST (-1)

/* Copies a stored variable, or LW_REST, unless `to` is NULL. Returns its size in bytes, which is 0
 * if it was left out. The rest has been padded with zeros to a multiple of 4. */
LW_API int64_t lw_load(lw_worker *worker, int variable, void *to);

/* Says that the caller's state is now the one that the token's step starts from. Until then it is
 * to stay whole as it was, since it may yet be the job's newest. */
LW_API int lw_hold(lw_worker *worker);

/* Waits until this worker's pushes have counted, and leaves. If it was the last worker the job
 * ends, and the call waits for the last checkpoint. Pulls still give the values at hand.
 *
 * If that checkpoint fails, and nobody has stored the values, the shards keep them. Where psd was
 * given a --checkpoint-dir the result is then LW_EUNSTORED. Its default folder was not asked for,
 * so there the call only warns and sets lw_stats.unstored. */
LW_API int lw_finish(lw_worker *worker);

/* Leaves without finishing, so that the job stays for a later worker. With LW_HELD variables, this
 * and lw_finish() return LW_STORE if the shards need this worker's state first. One that is cut off
 * can only warn. */
LW_API int lw_leave(lw_worker *worker);

/* After lw_finish() or lw_abort(): a sentence with the command that gets the job's values from the
 * shards, or NULL if they keep none. Valid until lw_destroy(). */
LW_API const char *lw_kept(lw_worker *worker);

/* Leaves within a few seconds, without finishing: the shards keep the job for a later worker. Calls
 * that wait on other threads, and later ones, fail with LW_EORDER, and nothing more is logged. The
 * buffers stay until lw_destroy(). It may be repeated. */
LW_API void lw_abort(lw_worker *worker);

/* lw_abort(), and frees the worker, which may be NULL. */
LW_API void lw_destroy(lw_worker *worker);

/* The sentence for the last call that failed, on any thread. Each thread gets a copy of its own,
 * which lasts until it asks again after another failure. */
LW_API const char *lw_error(lw_worker *worker);

LW_API int lw_get_stats(lw_worker *worker, lw_stats *stats);

/* After lw_join(), the address of the embedded shard, or NULL if there is none. Other workers of
 * this user and host may take it as options.servers; the shard ends with its owner. With tables it
 * keeps checkpoints in the user's state folder, and lw_kept() and a warning at the end say where.
 */
LW_API const char *lw_embedded_address(lw_worker *worker);

/* In place of lw_join(): embeds shard `index` of `count`, for other workers. Without `listen` only
 * this user on this host can reach it. With it, as in ":0", it serves holders of `secret_file`,
 * which is as in lw_options. lw_embedded_address() then says where, and lw_hosted_workers() how
 * many it has. With `stores` it keeps checkpoints, as tables need. */
LW_API int lw_host_shard(lw_worker *worker, int index, int count, const char *listen,
                         const char *secret_file, int stores);
LW_API int lw_hosted_workers(lw_worker *worker);

/* After lw_join(): gives the figures since the last such call, and starts them again from zero. */
LW_API int lw_take_waits(lw_worker *worker, lw_waits *waits);

/* A timeline in Chrome's JSON format, which Perfetto opens. It keeps the newest 524,288 slices, in
 * 25 MiB, until lw_trace_close() writes them. Returns NULL and sets errno if `path` cannot be
 * written. In a forked child, adding to it and closing it do nothing. */
LW_API lw_trace *lw_trace_open(const char *path);

/* Before lw_join(): the trace gets this worker's steps, waits, pushes and pulls, and what its
 * shards do. It must stay open until lw_abort() or lw_destroy(). Workers of one job may share it.
 */
LW_API int lw_set_trace(lw_worker *worker, lw_trace *trace);

/* Adds a slice of the caller's own, with times from CLOCK_MONOTONIC, on any thread. Slices may nest
 * or overlap. Tracks appear in the order of their first use, and a NULL name only uses the track. A
 * NULL trace does nothing. LW_EINVAL for a NULL track, or an end before the beginning. */
LW_API int lw_trace_add(lw_trace *trace, const char *track, const char *name, int64_t begin_ns,
                        int64_t end_ns);

/* Writes the file, and frees the trace, which may be NULL. If another worker of the job has written
 * that file, this adds to it. A failure is LW_ESYSTEM, sets errno and leaves the old file whole. If
 * that stays locked for 10 s, the trace goes to PATH.PID, and errno is EWOULDBLOCK. */
LW_API int lw_trace_close(lw_trace *trace);

#ifdef __cplusplus
}
#endif

#endif

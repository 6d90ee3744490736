/* The keys of one job. None is ever sent: each task derives them from a secret that it holds
 * already, and from a token that tells this job from every other.
 *
 * A private token is enough by itself. Slurm's can be guessed, so there the tasks need the same
 * user's secret. */
#pragma once

#include "proto/secret.h"
#include "psd/psrun/settings.h"

#define TOKEN_BYTES 32
#define TRUST_TEXT_BYTES (2 * SECRET_BYTES + 1)

struct trust {
    uint8_t token[TOKEN_BYTES];
    bool token_is_private;

    struct secret held;   /* the user's, or that of --secret-file */
    bool holds, waived;   /* `waived` by --secret-file none */
    struct secret door;   /* for connections between tasks */
    struct secret of_job; /* for the shards, if the hosts hold different ones */

    /* After trust_settle(): what the shards and their clients use. */
    struct secret *secret; /* NULL for none */
    char file[PATH_MAX];   /* as for --secret-file */
};

/* A random token, for task 0 to hand over in private. */
int trust_make_token(struct trust *trust, struct error *error);

/* A token that every task can work out from `name`, and so could a stranger. */
void trust_name_token(struct trust *trust, const char *name);

/* Reads the secret, once the kind of token is known. */
int trust_open(struct trust *trust, const struct settings *settings, enum secret_use use,
               struct error *error);

/* For a connection to the chief on `port`, from the secret as its file is now. Whoever listens on
 * another port cannot pass a proof on. The next call overwrites the result. */
struct secret *trust_door_key(struct trust *trust, unsigned port);

/* Equal for tasks that hold the same secret, and of no use to find it. Empty if it lacks one. */
void trust_mark(const struct trust *trust, char mark[TRUST_TEXT_BYTES]);

/* `agreed` if all tasks have the same mark. Otherwise the job gets a secret of its own. */
int trust_settle(struct trust *trust, bool agreed, struct error *error);

/* Whether the shards use the user's secret, which a program finds unasked. */
static inline bool trust_is_default(const struct trust *trust)
{
    return trust->secret && trust->secret->by_default;
}

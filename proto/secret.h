/* The secret that both ends of a connection must hold, and its file. */
#pragma once

#include <limits.h>
#include <stdbool.h>

#include "proto/address.h"
#include "proto/crypto.h"

#define SECRET_BYTES KEY_BYTES
#define NO_SECRET "none" /* in place of a file */

/* One thread uses it at a time. */
struct secret {
    uint8_t key[SECRET_BYTES];
    uint8_t digest[SECRET_BYTES]; /* of the text that the key came from */
    bool by_default;              /* the user's own, which may yet be copied here or to the peer */
    bool missing; /* that file cannot be read, and the key is one that nobody holds */
    bool doubted; /* a peer holds another, so the file is worth reading again */
    char path[PATH_MAX];
};

enum secret_use {
    SECRET_FOR_CLIENT, /* never invents the user's secret, since no shard would hold it */
    SECRET_FOR_SERVER, /* makes it if there is none */
};

/* What a client passes as `file`, given its user's choice and its first shard. Each may be NULL. An
 * embedded shard lets in only this user's processes, who could read the user's secret. */
static inline const char *secret_file_for(const char *chosen, const struct address *first)
{
    return !chosen && (!first || first->local) ? NO_SECRET : chosen;
}

/* `file` is a path, NO_SECRET, or NULL for the user's own. Sets *chosen to `secret`, or to NULL for
 * NO_SECRET. White space around a secret, and a byte-order mark, do not count. */
int secret_open(struct secret *secret, const char *file, enum secret_use use,
                struct secret **chosen, struct error *error);

/* Reads the file again, and keeps the old key if that fails. */
void secret_refresh(struct secret *secret);

/* What to do about `shard`, which holds another secret than this user's own. Copies start from
 * `first`, the list's first shard, so that the advice on all hosts leads to one secret. For
 * that shard itself, both are one pointer. */
void secret_advise(const struct secret *secret, const struct address *shard,
                   const struct address *first, bool first_agrees, struct error *advice);

/* What a worker is told before it joins: its options, groups and variables, checked and turned into
 * the description of a job. Functions return LW_E* codes. */
#pragma once

#include "libworker/groups.h"
#include "proto/address.h"
#include "proto/bounds.h"
#include "proto/call.h"
#include "proto/job_name.h"
#include "proto/secret.h"
#include "proto/spec.h"

struct declaration {
    lw_options options;        /* without its strings, but for `job` */
    struct address *addresses; /* NULL: embed a shard */
    uint32_t address_count;
    struct secret *secret; /* NULL, or the next */
    struct secret held_secret;

    uint32_t io_threads; /* at most; 0 leaves it to the machine */
    struct seat seat;
    uint32_t place; /* 1 + the rank that a launcher gave this process, or 0 */
    Pb__Job spec;
    struct groups groups;
    char data[MAX_NAME_BYTES + 2];
    char job[MAX_JOB_NAME_BYTES + 1];
    Pb__Setting *settings[MAX_SETTINGS];
    const float **initial; /* by variable */
    size_t variable_room;
    bool anchored; /* the last variable is not the caller's */
};

/* The declaration starts as zeros, stays in place, and needs freeing whatever the result. */
int declaration_init(struct declaration *declaration, const lw_options *given, struct error *error);
void declaration_free(struct declaration *declaration);

int declaration_add_variable(struct declaration *declaration, const char *name, int kind, int rank,
                             const int64_t *shape, const float *initial, struct error *error);
int declaration_add_table(struct declaration *declaration, const char *name,
                          const lw_table_options *options, struct error *error);
int declaration_set_group(struct declaration *declaration, int variable, int group,
                          struct error *error);
int declaration_add_setting(struct declaration *declaration, const char *name, const char *value,
                            struct error *error);

int declaration_set_seat(struct declaration *declaration, uint64_t world, int rank, int size,
                         struct error *error);
int declaration_check_variable(const struct declaration *declaration, int variable,
                               struct error *error);

/* Before joining: checks the whole, and adds the anchor if there are tables. */
int declaration_close(struct declaration *declaration, struct error *error);

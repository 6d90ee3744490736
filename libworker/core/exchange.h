/* The traffic of dense variables: gradients out in Work frames, and Values in. The frames of two
 * steps may be on their way at once. Only `exchange_traffic` touches a channel. */
#pragma once

#include "libworker/core/chunks.h"
#include "libworker/core/requests.h"

/* What the Work frames of one step say. */
struct work_header {
    uint64_t step, horizon, position, samples;
};

/* A variable's last gradient that went out. */
struct sent_push {
    uint64_t serial, step;
    union tuning tuning;
};

struct exchange {
    const struct client_config *config;
    struct membership *member;
    struct causes *causes;
    struct requests *requests;
    struct chunks *chunks;

    uint64_t serial;               /* of the caller's step, from 1, whatever number the job gives */
    struct work_header headers[2]; /* by the serial's parity */
    bool exact;                    /* values are to come as floats */
    float *residuals; /* what int8 has yet to send of the gradients, laid out like them, or NULL */
    struct sent_push *pushes;       /* by variable */
    uint64_t late_steps, late_step; /* 1 + the last that was counted */
};

extern const struct link_traffic exchange_traffic;

/* Fetches values however new those at hand are: all of them for a new member, else all that can
 * change. */
void exchange_load(struct exchange *exchange);
void exchange_refresh(struct exchange *exchange);

/* In place of that, for a new member that has all values of this step from its last membership. */
void exchange_keep(struct exchange *exchange, uint64_t step);

/* Between two steps. */
uint64_t exchange_next_step(struct exchange *exchange);

/* Fetches the final values, which are exact and have every worker's last gradient in them. */
void exchange_fetch_last(struct exchange *exchange);

/* For the token that the caller has just been handed. */
void exchange_begin_step(struct exchange *exchange);
void exchange_set_samples(struct exchange *exchange, uint64_t samples);
void exchange_push(struct exchange *exchange, uint32_t variable);

/* A member abstains from what it has not pushed, by asking for its next value. */
void exchange_end_step(struct exchange *exchange, bool pushed_all);

void exchange_note_late(struct exchange *exchange, uint64_t step);

/* What a collective call is, as its parties, the lanes and the messages about it all see it. The
 * numbers of types and reductions are those of libworker.h. */
#pragma once

#include <stdbool.h>

#include "proto/base/error.h"
#include "proto/psd.pb-c.h"

enum call_kind {
    CALL_ALL_REDUCE,
    CALL_REDUCE,
    CALL_REDUCE_SCATTER,
    CALL_BROADCAST,
    CALL_ALL_GATHER,
    CALL_ALL_TO_ALL,
    CALL_SEND,
    CALL_RECEIVE,
    CALL_BARRIER,
    CALL_KINDS,
};

enum element_type {
    ELEMENT_F32,
    ELEMENT_F64,
    ELEMENT_F16,
    ELEMENT_BF16,
    ELEMENT_U8,
    ELEMENT_I8,
    ELEMENT_I16,
    ELEMENT_I32,
    ELEMENT_I64,
    ELEMENT_TYPES,
};

enum reduction {
    REDUCE_SUM,
    REDUCE_MEAN,
    REDUCE_PRODUCT,
    REDUCE_MIN,
    REDUCE_MAX,
    REDUCE_AND,
    REDUCE_OR,
    REDUCE_XOR,
    REDUCTIONS,
};

/* A worker's place among fixed ranks. `world` is 0 for one that has none. */
struct seat {
    uint64_t world;
    uint32_t rank, size;
};

static inline bool call_reduces(const Pb__Call *call)
{
    return call->kind <= CALL_REDUCE_SCATTER;
}

static inline bool call_is_pairwise(const Pb__Call *call)
{
    return call->kind == CALL_SEND || call->kind == CALL_RECEIVE;
}

/* The other functions take only a call that has passed. */
int call_check(const Pb__Call *call, struct error *error);

size_t element_bytes(enum element_type type);

/* Whether two parties mean the same call. */
bool calls_agree(const Pb__Call *a, const Pb__Call *b);

/* "all_reduce #12 (sum of 1000 float32)" */
struct call_text {
    char text[160];
};
struct call_text call_describe(const Pb__Call *call);

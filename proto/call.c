#include "proto/call.h"

#include <inttypes.h>
#include <stdio.h>

#include "proto/base/util.h"
#include "proto/bounds.h"

static const char *const kind_names[CALL_KINDS] = {"all_reduce", "reduce",     "reduce_scatter",
                                                   "broadcast",  "all_gather", "all_to_all",
                                                   "send",       "receive",    "barrier"};

static const char *const reduction_names[REDUCTIONS] = {"sum",     "mean", "product", "minimum",
                                                        "maximum", "and",  "or",      "xor"};

static const struct {
    const char *name;
    size_t bytes;
} types[ELEMENT_TYPES] = {{"float32", 4},  {"float64", 8}, {"float16", 2},
                          {"bfloat16", 2}, {"uint8", 1},   {"int8", 1},
                          {"int16", 2},    {"int32", 4},   {"int64", 8}};

size_t element_bytes(enum element_type type)
{
    return types[type].bytes;
}

int call_check(const Pb__Call *call, struct error *error)
{
    if (!call || call->kind >= CALL_KINDS || call->type >= ELEMENT_TYPES ||
        call->reduction >= REDUCTIONS)
        return error_set(error, "the call has a kind, a type or a reduction that does not exist");
    if (call->reduction >= REDUCE_AND && call->type < ELEMENT_U8)
        return error_set(error, "a bitwise %s needs integers, and not %s",
                         reduction_names[call->reduction], types[call->type].name);
    if (call->count > MAX_ELEMENTS)
        return error_set(error, "a call takes at most 2^38 elements");
    return 0;
}

bool calls_agree(const Pb__Call *a, const Pb__Call *b)
{
    if (a->type != b->type || a->count != b->count)
        return false;
    if (call_is_pairwise(a) && call_is_pairwise(b))
        return true;
    return a->kind == b->kind && a->reduction == b->reduction && a->root == b->root &&
           a->step == b->step;
}

struct call_text call_describe(const Pb__Call *call)
{
    static const char *const roots[CALL_KINDS] = {[CALL_REDUCE] = "to",
                                                  [CALL_BROADCAST] = "from",
                                                  [CALL_SEND] = "to",
                                                  [CALL_RECEIVE] = "from"};
    struct error text;
    error_format(&text, "%s", kind_names[call->kind]);
    if (!call_is_pairwise(call))
        error_append(&text, " #%" PRIu64, call->number + 1);
    if (call->step)
        error_append(&text, " in step %" PRIu64, call->step - 1);
    if (call->kind != CALL_BARRIER && (call->kind != CALL_ALL_TO_ALL || call->count > 0))
        error_append(&text, " (%s%s%" PRIu64 " %s)",
                     call_reduces(call) ? reduction_names[call->reduction] : "",
                     call_reduces(call) ? " of " : "", call->count, types[call->type].name);
    if (roots[call->kind])
        error_append(&text, " %s rank %u", roots[call->kind], call->root);
    if (call->comm)
        error_append(&text, " of subgroup %u", call->comm);
    struct call_text result;
    snprintf(result.text, sizeof result.text, "%.159s", text.text);
    return result;
}

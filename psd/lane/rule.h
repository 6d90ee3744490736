/* What a lane does with a chunk whose step has closed. A new kind of variable is a row of the table
 * in rule.c. */
#pragma once

#include "psd/lane/holding.h"

/* The gradients of a closed step. Their last addition is left to the rule, to be made in the same
 * pass. */
struct closing {
    struct term earlier, last; /* the data of the first is NULL if there is only one term */
    uint32_t count;
    float total_weight;
    const union tuning *tuning;
};

struct rule {
    bool takes_tuning;

    /* Changes the value, and what is shown of it. Returns false if part of it would have
     * overflowed, and so is as before. */
    bool (*close)(const struct holdings *holdings, uint32_t index, const struct closing *closing);
};

/* NULL for a chunk that takes no gradients. */
const struct rule *rule_of(const struct chunk *chunk);

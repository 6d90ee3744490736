#include "psd/lane/rule.h"

/* An averaged chunk's optimizer is OPTIMIZER_ASSIGN. */
static bool step_optimizer(const struct holdings *holdings, uint32_t index,
                           const struct closing *closing)
{
    struct holding *holding = &holdings->at[index];
    struct update update = {
        .kind = holding->chunk->updater.kind,
        .tuning = closing->tuning,
        .number = ++*holding->updates,
        .earlier = closing->earlier,
        .last = closing->last,
        .total_weight = closing->total_weight,
        .value = holding->value,
        .narrowed = holding->shown.wire == &wires[WIRE_BF16] ? holding->shown.whole : NULL,
        .count = holding->chunk->count,
    };
    if (closing->count == 1) /* the mean of one gradient is that gradient, to the bit */
        update.last.weight = update.total_weight = 1;
    for (unsigned i = 0; i < holding->chunk->updater.arrays; i++)
        update.state[i] = holding_array(holdings, index, 1 + i);
    bool finite = holdings->kernels->apply(&update);
    shown_step(&holding->shown, holding->value, holding->chunk->count);
    return finite;
}

const struct rule *rule_of(const struct chunk *chunk)
{
    static const struct rule rules[] = {
        [VARIABLE_TRAINED] = {.takes_tuning = true, .close = step_optimizer},
        [VARIABLE_AVERAGED] = {.close = step_optimizer},
    };
    return chunk->kind >= VARIABLE_FROZEN ? NULL : &rules[chunk->kind];
}

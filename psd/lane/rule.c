#include "psd/lane/rule.h"

_Static_assert((int)JOB_SGD == OPTIMIZER_SGD && (int)JOB_RMSPROP == OPTIMIZER_RMSPROP &&
                   (int)JOB_ADAM == OPTIMIZER_ADAM && (int)JOB_ADAMW == OPTIMIZER_ADAMW,
               "a job names its optimizer by the kernels' numbers");

/* An update of the chunk by the mean of the gradients, which still lacks its optimizer. */
static struct update update_by_mean(const struct holding *holding, const struct closing *closing)
{
    struct update update = {
        .number = ++*holding->updates,
        .earlier = closing->earlier,
        .last = closing->last,
        .total_weight = closing->total_weight,
        .value = holding->value,
        .narrowed = holding->wire == &wires[WIRE_BF16] ? holding->encoded : NULL,
        .count = holding->chunk->count,
    };
    if (closing->count == 1) /* the mean of one gradient is that gradient, to the bit */
        update.last.weight = update.total_weight = 1;
    return update;
}

static bool step_optimizer(const struct holdings *holdings, uint32_t index,
                           const struct closing *closing)
{
    const struct holding *holding = &holdings->at[index];
    const Pb__Optimizer *spec = holdings->spec->optimizer;
    struct optimizer optimizer = {
        .kind = (enum optimizer_kind)spec->kind,
        .nesterov = spec->nesterov,
        .momentum = spec->momentum,
        .alpha = spec->alpha,
        .beta1 = spec->beta1,
        .beta2 = spec->beta2,
        .epsilon = spec->epsilon,
    };
    uint32_t group = holdings->spec->variables[holding->chunk->variable]->group;
    struct update update = update_by_mean(holding, closing);
    update.optimizer = &optimizer;
    update.learning_rate = closing->settings.rate;
    update.weight_decay = spec->weight_decays[group];
    for (unsigned i = 1; i < holdings->live->array_count; i++)
        update.state[i - 1] = holding_array(holdings, index, i);
    return holdings->kernels->apply(&update);
}

static bool take_mean(const struct holdings *holdings, uint32_t index,
                      const struct closing *closing)
{
    static const struct optimizer assign = {.kind = OPTIMIZER_ASSIGN};
    struct update update = update_by_mean(&holdings->at[index], closing);
    update.optimizer = &assign;
    return holdings->kernels->apply(&update);
}

const struct rule *rule_of(const struct chunk *chunk)
{
    static const struct rule rules[] = {
        [VARIABLE_TRAINED] = {.takes_settings = true, .close = step_optimizer},
        [VARIABLE_AVERAGED] = {.close = take_mean},
    };
    return chunk->kind == VARIABLE_FROZEN ? NULL : &rules[chunk->kind];
}

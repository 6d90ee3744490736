/* The int8 wire of dense variables, in the model's own arithmetic. */
#include <math.h>

#include "libworker/core/client_state.h"
#include "proto/base/bf16.h"
#include "tests/sim/model.h"

void rounding_show(struct version *version, const struct version *before, uint32_t chunk)
{
    uint32_t count = focus->layout->chunks[chunk].count;
    const float *value = version->arrays[0];
    memcpy(version->shown, value, sizeof version->shown);
    if (!focus->spec.wire || focus->layout->chunks[chunk].kind != VARIABLE_TRAINED)
        return;
    if (focus->spec.wire == WIRE_BF16 || focus->spec.async) {
        for (uint32_t i = 0; i < count; i++)
            version->shown[i] = bf16_to_float(bf16_from_float(value[i]));
        return;
    }
    float largest = 0;
    for (uint32_t i = 0; before && i < count; i++)
        largest = fmaxf(largest, fabsf(value[i] - before->shown[i]));
    uint16_t bits = bf16_from_float(fmaxf(largest / 127, 0x1p-126F));
    float scale = bf16_to_float(bits + (bf16_to_float(bits) < largest / 127));
    for (uint32_t i = 0; before && i < count; i++)
        version->shown[i] =
            before->shown[i] + rintf((value[i] - before->shown[i]) * (1 / scale)) * scale;
}

/* Under a half, and none of the element that sets the scale. */
static float fraction(const struct gradient *gradient, uint32_t i)
{
    return !gradient || i == SERIAL_DIGITS ? 0 : (float)((gradient->serial + i) % 7) / 8 - 0.375F;
}

void rounding_disguise(const struct client *client, const struct gradient *gradient,
                       const struct gradient **last)
{
    const struct chunk *chunk = &focus->layout->chunks[gradient->chunk];
    if (focus->spec.wire != WIRE_INT8 || chunk->kind != VARIABLE_TRAINED || !gradient->finite ||
        client->member.phase != PHASE_RUNNING ||
        client->links.all[client->chunks.states[gradient->chunk].link].transport->shares)
        return;
    bool follows = *last && (*last)->turn->epoch == gradient->turn->epoch &&
                   (*last)->turn->worker == gradient->turn->worker;
    float *numbers = client->config.gradients + chunk->offset;
    for (uint32_t i = 0; i < chunk->count; i++)
        numbers[i] += fraction(gradient, i) - fraction(follows ? *last : NULL, i);
    sim_cases[CASE_FEEDBACK] += follows;
    *last = gradient;
}

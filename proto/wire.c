#include "proto/wire.h"

#include <string.h>

#include "proto/base/bf16.h"
#include "proto/base/util.h"
#include "proto/int8.h"

static size_t fp32_size_bytes(size_t count)
{
    return count * sizeof(float);
}

static void fp32_encode(void *to, const float *from, size_t count)
{
    memcpy(to, from, fp32_size_bytes(count));
}

static void fp32_decode(float *to, const void *from, size_t count)
{
    memcpy(to, from, fp32_size_bytes(count));
}

static size_t bf16_size_bytes(size_t count)
{
    return round_up(count, 2) * sizeof(uint16_t);
}

static void bf16_encode(void *to, const float *from, size_t count)
{
    uint16_t *halves = to;
    bf16_narrow(halves, from, count);
    if (count % 2)
        halves[count] = 0;
}

static void bf16_decode(float *to, const void *from, size_t count)
{
    bf16_widen(to, from, count);
}

static void int8_encode_once(void *to, const float *from, size_t count)
{
    int8_encode(to, from, NULL, count);
}

const struct wire wires[WIRE_KINDS] = {
    [WIRE_FP32] = {"fp32", true, fp32_size_bytes, fp32_encode, fp32_decode},
    [WIRE_BF16] = {"bf16", false, bf16_size_bytes, bf16_encode, bf16_decode},
    [WIRE_INT8] = {"int8", false, int8_size_bytes, int8_encode_once, int8_decode},
};

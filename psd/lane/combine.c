#include "psd/lane/combine.h"

#include <string.h>

#include "proto/base/bf16.h"
#include "proto/base/half.h"
#include "proto/base/util.h"
#include "proto/int8.h"

#define INLINE static inline __attribute__((always_inline))

/* Elements that are taken through all operands at once, within the first-level cache. */
#define BLOCK 1024

#define AS_IS(x) (x)

struct task {
    enum reduction reduction;
    const struct operand *operands;
    size_t operand_count;
    bool weighted; /* the weights differ */
    double divisor;
};

/* `sums[i] = EXPRESSION` for each further operand, whose element is x. */
#define FOLD(stored, sum_type, load, expression)                                                   \
    for (size_t o = 1; o < task->operand_count; o++) {                                             \
        const stored *from = (const stored *)task->operands[o].data + first;                       \
        sum_type weight UNUSED = (sum_type)task->operands[o].weight;                               \
        for (size_t i = 0; i < count; i++) {                                                       \
            sum_type x = (sum_type)load(from[i]);                                                  \
            sums[i] = (sum_type)(expression);                                                      \
        }                                                                                          \
    }                                                                                              \
    break

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define DEFINE_FLOATS(name, stored, sum_type, load, store)                                         \
    INLINE void name(const struct task *task, size_t first, size_t count, stored *restrict to)     \
    {                                                                                              \
        sum_type sums[BLOCK], scale = task->weighted ? task->operands->weight : 1;                 \
        for (size_t i = 0; i < count; i++)                                                         \
            sums[i] = scale * load(((const stored *)task->operands->data)[first + i]);             \
        switch (task->weighted ? REDUCTIONS : task->reduction) {                                   \
        case REDUCTIONS:                                                                           \
            FOLD(stored, sum_type, load, sums[i] + weight * x);                                    \
        case REDUCE_PRODUCT:                                                                       \
            FOLD(stored, sum_type, load, sums[i] * x);                                             \
        case REDUCE_MIN:                                                                           \
            FOLD(stored, sum_type, load, x < sums[i] || x != x ? x : sums[i]);                     \
        case REDUCE_MAX:                                                                           \
            FOLD(stored, sum_type, load, x > sums[i] || x != x ? x : sums[i]);                     \
        default:                                                                                   \
            FOLD(stored, sum_type, load, sums[i] + x);                                             \
        }                                                                                          \
        sum_type divisor = (sum_type)task->divisor;                                                \
        for (size_t i = 0; divisor != 1 && i < count; i++)                                         \
            sums[i] /= divisor;                                                                    \
        for (size_t i = 0; i < count; i++)                                                         \
            to[i] = store(sums[i]);                                                                \
    }

/* Sums and products wrap around. */
#define DEFINE_INTEGERS(name, type)                                                                \
    static void name(const struct task *task, size_t first, size_t count, type *restrict sums)     \
    {                                                                                              \
        memcpy(sums, (const type *)task->operands->data + first, count * sizeof *sums);            \
        switch (task->reduction) {                                                                 \
        case REDUCE_PRODUCT:                                                                       \
            FOLD(type, type, AS_IS, (uint64_t)sums[i] * (uint64_t)x);                              \
        case REDUCE_MIN:                                                                           \
            FOLD(type, type, AS_IS, x < sums[i] ? x : sums[i]);                                    \
        case REDUCE_MAX:                                                                           \
            FOLD(type, type, AS_IS, x > sums[i] ? x : sums[i]);                                    \
        case REDUCE_AND:                                                                           \
            FOLD(type, type, AS_IS, x &sums[i]);                                                   \
        case REDUCE_OR:                                                                            \
            FOLD(type, type, AS_IS, x | sums[i]);                                                  \
        case REDUCE_XOR:                                                                           \
            FOLD(type, type, AS_IS, x ^ sums[i]);                                                  \
        default:                                                                                   \
            FOLD(type, type, AS_IS, (uint64_t)sums[i] + (uint64_t)x);                              \
        }                                                                                          \
        for (size_t i = 0; task->reduction == REDUCE_MEAN && i < count; i++)                       \
            sums[i] = (type)(sums[i] / (int64_t)task->operand_count);                              \
    }

DEFINE_FLOATS(combine_f32, float, float, AS_IS, AS_IS)
DEFINE_FLOATS(combine_f64, double, double, AS_IS, AS_IS)
DEFINE_FLOATS(combine_f16, uint16_t, float, half_to_float, half_from_float)
DEFINE_FLOATS(combine_bf16, uint16_t, float, bf16_to_float, bf16_from_float)
DEFINE_INTEGERS(combine_u8, uint8_t)
DEFINE_INTEGERS(combine_i8, int8_t) // NOLINT(bugprone-signed-char-misuse,cert-str34-c)
DEFINE_INTEGERS(combine_i16, int16_t)
DEFINE_INTEGERS(combine_i32, int32_t)
DEFINE_INTEGERS(combine_i64, int64_t)
// NOLINTEND(bugprone-macro-parentheses)

INLINE void combine_block(enum element_type type, const struct task *task, size_t first,
                          size_t count, void *to)
{
    switch (type) {
    case ELEMENT_F32:
        return combine_f32(task, first, count, to);
    case ELEMENT_F64:
        return combine_f64(task, first, count, to);
    case ELEMENT_F16:
        return combine_f16(task, first, count, to);
    case ELEMENT_BF16:
        return combine_bf16(task, first, count, to);
    case ELEMENT_U8:
        return combine_u8(task, first, count, to);
    case ELEMENT_I8:
        return combine_i8(task, first, count, to);
    case ELEMENT_I16:
        return combine_i16(task, first, count, to);
    case ELEMENT_I32:
        return combine_i32(task, first, count, to);
    default:
        return combine_i64(task, first, count, to);
    }
}

/* The usual sum or mean of float32, from memory to memory in one pass. Returns how many it did. */
INLINE size_t add_floats(const struct task *task, size_t count, void *const *outputs,
                         size_t output_count)
{
    typedef float row __attribute__((vector_size(32), aligned(4)));
    size_t rows = count / 16 * 2;
    float divisor = (float)task->divisor;
    for (size_t i = 0; i < rows; i += 2) {
        row low = ((const row *)task->operands->data)[i],
            high = ((const row *)task->operands->data)[i + 1];
        for (size_t o = 1; o < task->operand_count; o++) {
            low += ((const row *)task->operands[o].data)[i];
            high += ((const row *)task->operands[o].data)[i + 1];
        }
        if (divisor != 1) {
            low /= divisor;
            high /= divisor;
        }
        for (size_t o = 0; o < output_count; o++) {
            ((row *)outputs[o])[i] = low;
            ((row *)outputs[o])[i + 1] = high;
        }
    }
    return rows * 8;
}

INLINE void combine_all(enum element_type type, const struct task *task, size_t count,
                        void *const *outputs, size_t output_count)
{
    /* More arrays than this, all at the same offset in their pages, would evict each other. */
    bool usual = type == ELEMENT_F32 && task->reduction <= REDUCE_MEAN && !task->weighted &&
                 task->operand_count <= 8;
    size_t width = element_bytes(type);
    _Alignas(64) uint8_t block[BLOCK * sizeof(uint64_t)];
    for (size_t first = usual ? add_floats(task, count, outputs, output_count) : 0; first < count;
         first += BLOCK) {
        size_t length = min_u64(BLOCK, count - first);
        combine_block(type, task, first, length, block);
        for (size_t i = 0; i < output_count; i++)
            memcpy((uint8_t *)outputs[i] + first * width, block, length * width);
    }
}

static void combine_portably(enum element_type type, const struct task *task, size_t count,
                             void *const *outputs, size_t output_count)
{
    combine_all(type, task, count, outputs, output_count);
}

#ifdef __x86_64__
/* Without FMA, so that both give the same bits. */
__attribute__((target("avx2"))) static void combine_with_avx2(enum element_type type,
                                                              const struct task *task, size_t count,
                                                              void *const *outputs,
                                                              size_t output_count)
{
    combine_all(type, task, count, outputs, output_count);
}
#define COMBINE_BEST (__builtin_cpu_supports("avx2") ? combine_with_avx2 : combine_portably)
#else
#define COMBINE_BEST combine_portably
#endif

static struct task make_task(enum element_type type, enum reduction reduction,
                             const struct operand *operands, size_t count)
{
    struct task task = {reduction, operands, count, .divisor = 1};
    if (reduction != REDUCE_MEAN || type >= ELEMENT_U8)
        return task;
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        task.weighted |= operands[i].weight != operands->weight;
        total += operands[i].weight;
    }
    task.divisor = task.weighted ? total : (double)count;
    return task;
}

void combine(enum element_type type, enum reduction reduction, const struct operand *operands,
             size_t operand_count, void *const *outputs, size_t output_count, size_t size_bytes)
{
    if (operand_count <= 1) {
        for (size_t i = 0; i < output_count && size_bytes > 0; i++) {
            if (operand_count == 0)
                memset(outputs[i], 0, size_bytes);
            else if (outputs[i] != operands->data)
                memmove(outputs[i], operands->data, size_bytes);
        }
        return;
    }
    struct task task = make_task(type, reduction, operands, operand_count);
    COMBINE_BEST(type, &task, size_bytes / element_bytes(type), outputs, output_count);
}

void combine_int8(enum reduction reduction, const struct operand *operands, size_t operand_count,
                  void *const *outputs, size_t output_count, size_t count, float *residual)
{
    if (operand_count <= 1)
        return combine(ELEMENT_U8, reduction, operands, operand_count, outputs, output_count,
                       int8_size_bytes(count));
    struct task task = make_task(ELEMENT_F32, reduction, operands, operand_count);
    for (size_t first = 0; first < count && output_count > 0; first += BLOCK) {
        size_t length = min_u64(BLOCK, count - first), at = int8_size_bytes(first);
        float sums[BLOCK] = {0};
        for (const struct operand *each = operands; each < operands + operand_count; each++)
            int8_add(sums, (const uint8_t *)each->data + at,
                     (float)((task.weighted ? each->weight : 1) / task.divisor), length);
        int8_encode((uint8_t *)*outputs + at, sums, residual ? residual + first : NULL, length);
        for (size_t i = 1; i < output_count; i++)
            memcpy((uint8_t *)outputs[i] + at, (uint8_t *)*outputs + at, int8_size_bytes(length));
    }
}

/* The arithmetic of collectives, against a loop that takes one element at a time. */
#include "proto/base/bf16.h"
#include "proto/base/half.h"
#include "proto/base/util.h"
#include "psd/lane/combine.h"
#include "tests/unit/testing.h"

enum {
    OPERANDS = 5,
    COUNT = 2 * 1024 + 37, /* two blocks, and a tail that no vector fits */
    UNTOUCHED = 0xA5,
};

union array {
    float f32[COUNT + 1];
    double f64[COUNT + 1];
    uint16_t halves[COUNT + 1];
    uint8_t u8[COUNT + 1];
    int8_t i8[COUNT + 1];
    int16_t i16[COUNT + 1];
    int32_t i32[COUNT + 1];
    int64_t i64[COUNT + 1];
};

static union array given[OPERANDS], expected, result;
static struct operand operands[OPERANDS];

static double float_at(enum element_type type, const union array *array, size_t i)
{
    return type == ELEMENT_F32   ? array->f32[i]
           : type == ELEMENT_F64 ? array->f64[i]
           : type == ELEMENT_F16 ? half_to_float(array->halves[i])
                                 : bf16_to_float(array->halves[i]);
}

static void set_float(enum element_type type, union array *array, size_t i, double value)
{
    if (type == ELEMENT_F32)
        array->f32[i] = (float)value;
    else if (type == ELEMENT_F64)
        array->f64[i] = value;
    else
        array->halves[i] =
            type == ELEMENT_F16 ? half_from_float((float)value) : bf16_from_float((float)value);
}

static int64_t integer_at(enum element_type type, const union array *array, size_t i)
{
    return type == ELEMENT_U8    ? array->u8[i]
           : type == ELEMENT_I8  ? array->i8[i]
           : type == ELEMENT_I16 ? array->i16[i]
           : type == ELEMENT_I32 ? array->i32[i]
                                 : array->i64[i];
}

/* Its low bytes, which come first. */
static void set_integer(enum element_type type, union array *array, size_t i, uint64_t value)
{
    memcpy((uint8_t *)array + i * element_bytes(type), &value, element_bytes(type));
}

/* Floats of many sizes, so that the order of a sum shows, and now and then a special one. */
static void fill(enum element_type type, bool weighted)
{
    static const double specials[] = {NAN, INFINITY, -INFINITY, 0.0, -0.0, 65504};
    uint64_t dice = type;
    for (size_t o = 0; o < OPERANDS; o++) {
        operands[o] = (struct operand){&given[o], weighted ? (float)(1 + 3 * o % 7) : 3};
        for (size_t i = 0; i < COUNT; i++) {
            uint64_t bits = random_next(&dice);
            if (type >= ELEMENT_U8)
                set_integer(type, &given[o], i, bits);
            else if (bits % 16 == 0)
                set_float(type, &given[o], i, specials[bits / 16 % COUNT_OF(specials)]);
            else
                set_float(type, &given[o], i, ldexp((double)(int64_t)bits, (int)(bits % 16) - 71));
        }
    }
}

/* Double has enough bits for one operation on floats to round as float's own would. */
static double rounded(enum element_type type, double value)
{
    return type == ELEMENT_F64 ? value : (float)value;
}

static void expect_float(enum element_type type, enum reduction reduction, size_t n, size_t i)
{
    bool weighs = reduction == REDUCE_MEAN && n > 1 && operands[0].weight != operands[1].weight;
    double value = 0, total = 0;
    for (size_t o = 0; o < n; o++) {
        double weight = weighs ? operands[o].weight : 1;
        double x = rounded(type, weight * float_at(type, &given[o], i));
        total += weight;
        if (o == 0 || isnan(x))
            value = x;
        else if (reduction == REDUCE_MIN || reduction == REDUCE_MAX)
            value = (reduction == REDUCE_MIN ? x < value : x > value) ? x : value;
        else
            value = rounded(type, reduction == REDUCE_PRODUCT ? value * x : value + x);
    }
    set_float(type, &expected, i, reduction == REDUCE_MEAN ? value / total : value);
}

static void expect_integer(enum element_type type, enum reduction reduction, size_t n, size_t i)
{
    uint64_t value = (uint64_t)integer_at(type, given, i);
    for (size_t o = 1; o < n; o++) {
        uint64_t x = (uint64_t)integer_at(type, &given[o], i);
        bool less = (int64_t)x < (int64_t)value;
        value =
            (uint64_t[REDUCTIONS]){value + x,        value + x, value * x, less ? x : value,
                                   less ? value : x, value & x, value | x, value ^ x}[reduction];
    }
    set_integer(type, &expected, i, value);
    if (reduction == REDUCE_MEAN)
        set_integer(type, &expected, i, (uint64_t)(integer_at(type, &expected, i) / (int64_t)n));
}

static void expect(enum element_type type, enum reduction reduction, size_t n)
{
    for (size_t i = 0; i < COUNT; i++)
        (type < ELEMENT_U8 ? expect_float : expect_integer)(type, reduction, n, i);
}

static void check(enum element_type type, const union array *got)
{
    size_t width = element_bytes(type);
    for (size_t i = 0; i < COUNT; i++) {
        if (type < ELEMENT_U8 && isnan(float_at(type, &expected, i)))
            assert_true(isnan(float_at(type, got, i)));
        else
            assert_memory_equal((const uint8_t *)got + i * width, (uint8_t *)&expected + i * width,
                                width);
    }
}

static void check_reduction(enum element_type type, enum reduction reduction)
{
    size_t size = COUNT * element_bytes(type);
    for (size_t n = 1; n <= OPERANDS; n++) {
        expect(type, reduction, n);
        memset(&result, UNTOUCHED, sizeof result);
        combine(type, reduction, operands, n, (void *[]){&result}, 1, size);
        check(type, &result);
        assert_int_equal(((uint8_t *)&result)[size], UNTOUCHED);
    }
}

static void every_type_and_reduction_is_the_plain_loop(void **state UNUSED)
{
    for (enum element_type type = 0; type < ELEMENT_TYPES; type++) {
        fill(type, false);
        for (enum reduction reduction = 0;
             reduction < (type < ELEMENT_U8 ? REDUCE_AND : REDUCTIONS); reduction++)
            check_reduction(type, reduction);
    }
}

static void only_a_mean_of_floats_is_weighted(void **state UNUSED)
{
    for (enum element_type type = 0; type < ELEMENT_TYPES; type++) {
        fill(type, true);
        check_reduction(type, REDUCE_MEAN);
        check_reduction(type, REDUCE_SUM);
    }
}

static void outputs_may_be_the_operands(void **state UNUSED)
{
    void *outputs[] = {&given[1], &result, &given[0], &given[OPERANDS - 1]};
    for (enum element_type type = 0; type < ELEMENT_TYPES; type++) {
        for (size_t n = 1; n <= OPERANDS; n += OPERANDS - 1) {
            fill(type, true);
            expect(type, REDUCE_MEAN, n);
            combine(type, REDUCE_MEAN, operands, n, outputs, COUNT_OF(outputs),
                    COUNT * element_bytes(type));
            for (size_t i = 0; i < COUNT_OF(outputs); i++)
                check(type, outputs[i]);
        }
    }
}

static void no_operands_give_zeros(void **state UNUSED)
{
    memset(&expected, 0, sizeof expected);
    memset(&result, UNTOUCHED, sizeof result);
    combine(ELEMENT_F32, REDUCE_MEAN, NULL, 0, (void *[]){&result}, 1, COUNT * sizeof(float));
    check(ELEMENT_F32, &result);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_and_reduction_is_the_plain_loop),
        cmocka_unit_test(only_a_mean_of_floats_is_weighted),
        cmocka_unit_test(outputs_may_be_the_operands),
        cmocka_unit_test(no_operands_give_zeros),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

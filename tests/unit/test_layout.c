/* The layout: even shares of VGG-16, over the whole and over every stretch, and 64-bit offsets. */
#include "proto/bounds.h"
#include "proto/layout.h"
#include "tests/unit/jobs.h"
#include "tests/unit/testing.h"

static const uint32_t shard_counts[] = {2, 3, 7};

static struct layout lay_out(const struct test_job *job, uint32_t shards)
{
    struct layout layout;
    struct error error;
    assert_int_equal(spec_check(&job->spec, &error), 0);
    assert_int_equal(layout_init(&layout, &job->spec, shards, &error), 0);
    return layout;
}

static struct layout lay_out_vgg16(uint32_t shards)
{
    static struct test_job job;
    test_job_init(&job);
    const char *path = getenv("VGG16_SHAPES");
    assert_non_null(path);
    FILE *file = fopen(path, "re");
    assert_non_null(file);
    for (char line[200]; fgets(line, sizeof line, file);) {
        uint64_t count = 1;
        for (char *at = strchr(line, ' '); at && (*at == ' ' || *at == 'x');)
            count *= strtoull(at + 1, &at, 10);
        test_job_add(&job, 1, count);
    }
    fclose(file);
    struct layout layout = lay_out(&job, shards);
    assert_int_equal(layout.parameters, 138357544);
    return layout;
}

static void every_shard_holds_an_even_share_of_vgg16(void **state UNUSED)
{
    for (size_t i = 0; i < COUNT_OF(shard_counts); i++) {
        struct layout layout = lay_out_vgg16(shard_counts[i]);
        double even = (double)layout.parameters / shard_counts[i];
        for (uint32_t shard = 0; shard < shard_counts[i]; shard++)
            assert_near((double)layout.shares[shard].elements, even, 0.02 * even);
        layout_free(&layout);
    }
}

static void every_stretch_loads_the_shards_evenly(void **state UNUSED)
{
    for (size_t i = 0; i < COUNT_OF(shard_counts); i++) {
        struct layout layout = lay_out_vgg16(shard_counts[i]);
        for (uint32_t first = 0; first < layout.chunk_count; first++) {
            uint64_t loads[7] = {0}, widest = 0;
            for (uint32_t next = first; next < layout.chunk_count; next++) {
                loads[layout.chunks[next].shard] += round_up(layout.chunks[next].count, 16);
                uint64_t least = UINT64_MAX, most = 0;
                for (uint32_t shard = 0; shard < shard_counts[i]; shard++) {
                    least = min_u64(least, loads[shard]);
                    most = max_u64(most, loads[shard]);
                }
                widest = max_u64(widest, most - least);
            }
            assert_in_range(widest, 0, 2 * (uint64_t)layout.chunk_elements);
        }
        layout_free(&layout);
    }
}

static void check_tiling(const struct layout *layout)
{
    uint64_t shard_ends[7] = {0}, end = 0;
    for (uint32_t v = 0; v < layout->variable_count; v++) {
        const struct extent *variable = &layout->variables[v];
        end = round_up(end, 16);
        assert_int_equal(variable->offset, end);
        for (uint32_t i = 0; i < variable->chunk_count; i++) {
            const struct chunk *chunk = &layout->chunks[variable->first_chunk + i];
            assert_int_equal(chunk->variable, v);
            assert_int_equal(chunk->offset, end);
            assert_int_equal(chunk->shard_offset, shard_ends[chunk->shard]);
            assert_in_range(chunk->count, 1, MAX_CHUNK_BYTES / sizeof(float));
            end += chunk->count;
            shard_ends[chunk->shard] += round_up(chunk->count, 16);
        }
        assert_int_equal(end, variable->offset + variable->count);
    }
    for (uint32_t shard = 0; shard < layout->shard_count; shard++)
        assert_int_equal(layout->shares[shard].elements, shard_ends[shard]);
    assert_true(layout->arena_bytes >= end * sizeof(float));
}

static void the_cut_is_the_same_on_any_number_of_shards(void **state UNUSED)
{
    struct layout one = lay_out_vgg16(1), seven = lay_out_vgg16(7);
    check_tiling(&one);
    check_tiling(&seven);
    assert_int_equal(one.chunk_count, seven.chunk_count);
    for (uint32_t i = 0; i < one.chunk_count; i++)
        assert_int_equal(one.chunks[i].offset, seven.chunks[i].offset);
    layout_free(&one);
    layout_free(&seven);
}

static void offsets_pass_32_bits(void **state UNUSED)
{
    struct test_job job;
    test_job_init(&job);
    test_job_add(&job, 100003, 100003);
    test_job_add(&job, 0, 5);
    test_job_add(&job, 1, 3);
    struct layout layout = lay_out(&job, 2);
    check_tiling(&layout);
    const struct chunk *last = &layout.chunks[layout.chunk_count - 1];
    assert_int_equal(last->offset, 10000600016);
    assert_true(last->shard_offset > UINT32_MAX);
    assert_int_equal(layout.variables[1].chunk_count, 0);
    layout_free(&layout);
}

static void lanes_share_a_shards_chunks_evenly(void **state UNUSED)
{
    struct layout layout = lay_out_vgg16(2);
    uint32_t numbers[1024], total = 0;
    bool taken[2048] = {0};
    assert_true(layout.chunk_count <= COUNT_OF(taken));
    for (uint32_t lane = 0; lane < 3; lane++) {
        uint32_t count = layout_lane(&layout, 1, lane, 3, numbers);
        double load = 0;
        for (uint32_t i = 0; i < count; i++) {
            assert_int_equal(layout.chunks[numbers[i]].shard, 1);
            assert_true(!taken[numbers[i]] && (i == 0 || numbers[i] > numbers[i - 1]));
            taken[numbers[i]] = true;
            load += layout.chunks[numbers[i]].count;
        }
        assert_near(load, (double)layout.shares[1].elements / 3, layout.chunk_elements);
        total += count;
    }
    assert_int_equal(total, layout.shares[1].chunk_count);
    layout_free(&layout);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_shard_holds_an_even_share_of_vgg16),
        cmocka_unit_test(every_stretch_loads_the_shards_evenly),
        cmocka_unit_test(the_cut_is_the_same_on_any_number_of_shards),
        cmocka_unit_test(offsets_pass_32_bits),
        cmocka_unit_test(lanes_share_a_shards_chunks_evenly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

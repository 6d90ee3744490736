/* The row store alone, on one thread, timed by that thread's CPU time. docs/tables-storage.md says
 * what each case measures. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "proto/base/flags.h"
#include "psd/cold_store.h"
#include "tests/unit/tables.h"

#define BATCH 4096
#define FILL_BATCH 40000 /* as many rows as a step of 26 tables brings */

struct settings {
    int64_t tables, rows, width, steps;
    double zipf;
    const char *optimizer, *table_dir;
    uint64_t max_bytes;
    bool checkpoint;
};

struct bench {
    struct settings settings;
    struct tables tables;
    struct row_memory memory;
    struct shelf_config config;
    struct shelf *shelf;
    union tuning tuning;
    uint64_t step, random;
    uint64_t hashes[MOST_TABLES][BATCH];
    uint32_t counts[MOST_TABLES];
    float *floats;
};

static double thread_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static double status_bytes(const char *name)
{
    FILE *status = fopen("/proc/self/status", "r");
    double kib = 0;
    for (char line[256]; status && fgets(line, sizeof line, status);) {
        if (strncmp(line, name, strlen(name)) == 0)
            kib = strtod(line + strlen(name), NULL);
    }
    if (status)
        fclose(status);
    return 1024 * kib;
}

static void fail(const struct error *error)
{
    fprintf(stderr, "bench_shelf: %s\n", error->text);
    exit(EXIT_FAILURE);
}

static void update(struct bench *b, uint32_t table, const uint64_t *hashes, uint32_t count)
{
    struct row_term term = {hashes, b->floats, count, 1};
    shelf_update(b->shelf, &(struct row_update){table, b->step, &b->tuning, &term, 1, 1, NULL});
}

static void fill(struct bench *b)
{
    const struct settings *s = &b->settings;
    static uint64_t hashes[FILL_BATCH];
    const int64_t batch = FILL_BATCH / s->tables;
    const double before = status_bytes("VmRSS:"), began = thread_ms();
    double longest = 0;
    for (int64_t first = 0; first < s->rows; first += batch, b->step++) {
        uint32_t count = (uint32_t)min_u64((uint64_t)batch, (uint64_t)(s->rows - first));
        for (uint32_t i = 0; i < count; i++)
            hashes[i] = key_hash(s->rows - 1 - first - i);
        double start = thread_ms();
        for (uint32_t table = 0; table < s->tables; table++)
            update(b, table, hashes, count);
        longest = fmax(longest, thread_ms() - start);
    }
    const double rows = (double)(s->tables * s->rows), peak = status_bytes("VmHWM:") - before;
    printf("fill: %.0f ns a row, longest step %.1f ms; peak RSS %.0f MB, %.3f of the raw bytes; "
           "counted %.0f MB\n",
           (thread_ms() - began) * 1e6 / rows, longest, peak / 1e6,
           peak / rows / 4 / table_record_floats(&b->tables.spec, 0),
           (double)b->memory.used_bytes / 1e6);
}

/* The distinct keys of a batch, by the inverse of Zipf's continuous distribution. */
static void draw_batch(struct bench *b, uint32_t table)
{
    static uint64_t seen[4 * BATCH];
    memset(seen, 0, sizeof seen);
    const double power = 1 - b->settings.zipf, top = pow((double)b->settings.rows + 1, power) - 1;
    b->counts[table] = 0;
    for (int i = 0; i < BATCH; i++) {
        double uniform = (double)(random_next(&b->random) >> 11) * 0x1p-53;
        int64_t rank = (int64_t)pow(1 + uniform * top, 1 / power);
        size_t slot = key_hash(rank) % COUNT_OF(seen);
        while (seen[slot] && seen[slot] != (uint64_t)rank)
            slot = (slot + 1) % COUNT_OF(seen);
        if (!seen[slot])
            b->hashes[table][b->counts[table]++] = key_hash(rank - 1);
        seen[slot] = (uint64_t)rank;
    }
}

static void train(struct bench *b, const char *name)
{
    const uint32_t tables = (uint32_t)b->settings.tables;
    double read_ms = 0, update_ms = 0, longest = 0, rows = 0;
    for (int64_t step = 0; step < b->settings.steps; step++, b->step++) {
        for (uint32_t table = 0; table < tables; table++) {
            draw_batch(b, table);
            rows += b->counts[table];
        }
        double start = thread_ms();
        for (uint32_t table = 0; table < tables; table++)
            shelf_read(b->shelf, &(struct row_lookup){
                                     table, b->step, b->hashes[table], b->counts[table], true,
                                     .rows = b->floats + FILL_BATCH * b->settings.width});
        double middle = thread_ms();
        for (uint32_t table = 0; table < tables; table++)
            update(b, table, b->hashes[table], b->counts[table]);
        double end = thread_ms();
        read_ms += middle - start;
        update_ms += end - middle;
        longest = fmax(longest, end - start);
    }
    printf("%s: %.0f distinct rows a batch; lookup %.1f ns and update %.1f ns a row, longest step "
           "%.1f ms; peak RSS %.0f MB\n",
           name, rows / tables / (double)b->settings.steps, read_ms * 1e6 / rows,
           update_ms * 1e6 / rows, longest, status_bytes("VmHWM:") / 1e6);
}

/* Cuts the shelf into a second one, and prints a sum that runs with equal rows share. */
static void checkpoint(struct bench *b)
{
    static char records[1 << 20];
    struct row_memory memory = {.limit_bytes = b->settings.max_bytes};
    struct shelf *copy =
        shelf_create(&(struct shelf_config){b->config.spec, &memory, .cold = b->config.cold});
    struct cut *cut = shelf_cut(b->shelf, (struct cut_options){.step = b->step});
    struct row_block block = {.records = records};
    struct error error = {"out of memory"};
    double cut_ms = 0, load_ms = 0, rows = 0;
    uint64_t sum = 0;
    for (int more = 1; more;) {
        double start = thread_ms();
        block.count = 0;
        more = copy && cut ? cut_next(cut, &block, sizeof records, &error) : -1;
        double middle = thread_ms();
        if (more < 0 || (more && shelf_load(copy, &block, &error) < 0))
            fail(&error);
        rows += block.count;
        cut_ms += middle - start;
        load_ms += thread_ms() - middle;
        for (size_t i = 0; i < block.count * (sizeof(struct row_record) / 4 + block.floats); i++) {
            int32_t word;
            memcpy(&word, records + 4 * i, sizeof word);
            sum += key_hash(word);
        }
    }
    printf("checkpoint: cut %.0f ns and load %.0f ns a row, into %.0f MB; sum %016llx\n",
           cut_ms * 1e6 / rows, load_ms * 1e6 / rows, (double)memory.used_bytes / 1e6,
           (unsigned long long)sum);
    cut_close(cut);
    shelf_destroy(copy);
}

static enum optimizer_kind parse(struct settings *s, int argc, char **argv)
{
    static const char *const names[] = {
        [OPTIMIZER_SGD] = "sgd",   [OPTIMIZER_ADAGRAD] = "adagrad",
        [OPTIMIZER_ADAM] = "adam", [OPTIMIZER_ROWWISE_ADAGRAD] = "rowwise",
        [OPTIMIZER_FTRL] = "ftrl",
    };
    *s = (struct settings){26, 1000000, 16, 200, 1.05, "sgd", NULL, UINT64_MAX, false};
    const struct flag flags[] = {
        {"tables", "N", "(default 26)", .integer = &s->tables, .min = 1, .max = MOST_TABLES},
        {"rows", "N", "of each table (default 1000000)", .integer = &s->rows, .min = 1},
        {"width", "N", "(default 16)", .integer = &s->width, .min = 1, .max = 1024},
        {"optimizer", "NAME", "sgd, adagrad, rowwise, adam or ftrl", .string = &s->optimizer},
        {"steps", "N", "to warm up, and again to time (default 200)", .integer = &s->steps,
         .min = 1},
        {"zipf", "S", "the keys' exponent, not 1 (default 1.05)", .real = &s->zipf, .max = 10},
        {"max-memory", "SIZE", "for rows (default: no limit)", .size = &s->max_bytes},
        {"table-dir", "DIR", "for cold rows", .string = &s->table_dir},
        {"checkpoint", NULL, "at the end, cut and load all rows", .boolean = &s->checkpoint},
        {0},
    };
    struct command command = {.name = "bench_shelf",
                              .usage = "[FLAGS]",
                              .summary = "Fills tables, and trains them on Zipf keys.",
                              .flags = flags};
    flags_parse_or_exit(&command, argc, argv);
    if (s->zipf == 1)
        flags_fail(&command, "--zipf cannot be exactly 1; try 1.0001");
    for (size_t kind = 0; kind < COUNT_OF(names); kind++) {
        if (names[kind] && strcmp(names[kind], s->optimizer) == 0)
            return (enum optimizer_kind)kind;
    }
    flags_fail(&command, "--optimizer takes sgd, adagrad, rowwise, adam or ftrl");
}

int main(int argc, char **argv)
{
    static struct bench b;
    const enum optimizer_kind kind = parse(&b.settings, argc, argv);
    for (int64_t i = 0; i < b.settings.tables; i++)
        tables_add(&b.tables, kind, (uint32_t)b.settings.width);
    const struct log log = {log_to_stderr, "bench_shelf", LOG_INFO};
    struct error error = {"out of memory"};
    b.config = (struct shelf_config){&b.tables.spec, .memory = &b.memory};
    if (b.settings.table_dir &&
        !(b.config.cold = cold_store_open(b.settings.table_dir, &log, &error)))
        fail(&error);
    b.memory.limit_bytes = b.settings.max_bytes;
    b.tuning = usual_tuning(kind);
    const size_t floats = (FILL_BATCH + BATCH) * (size_t)b.settings.width;
    if (!(b.shelf = shelf_create(&b.config)) || !(b.floats = malloc(floats * sizeof(float))))
        fail(&error);
    for (size_t i = 0; i < floats; i++)
        b.floats[i] = 0.01F;

    fill(&b);
    train(&b, "warm-up");
    train(&b, "training");
    if (b.settings.checkpoint)
        checkpoint(&b);
    const uint64_t refused = shelf_refusals(b.shelf);
    if (refused > 0)
        printf("%llu rows were refused\n", (unsigned long long)refused);
    shelf_destroy(b.shelf);
    cold_store_close(b.config.cold);
    free(b.floats);
    return refused > 0;
}

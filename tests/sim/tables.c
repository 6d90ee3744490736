/* The tables of a seed's job, and their keys. */
#include "tests/sim/tables.h"

static Pb__Optimizer *choose_optimizer(const Pb__Optimizer *dense)
{
    Pb__Optimizer *optimizer = sim_alloc(sizeof *optimizer);
    *optimizer = *dense;
    optimizer->kind = one_of(OPTIMIZER_SGD, OPTIMIZER_ADAGRAD, OPTIMIZER_ROWWISE_ADAGRAD,
                             OPTIMIZER_ADAM, OPTIMIZER_FTRL);
    optimizer->kind = tables_only_add() ? OPTIMIZER_SGD : optimizer->kind;
    bool sums = optimizer->kind != OPTIMIZER_SGD && optimizer->kind != OPTIMIZER_ADAM;
    optimizer->momentum = 0;
    optimizer->rate_decay *= !tables_only_add();
    optimizer->initial_sum = sums && one_in(2) ? 0.25 : 0;
    optimizer->l1 = optimizer->kind == OPTIMIZER_FTRL ? 0.5 : 0;
    return optimizer;
}

/* In async mode the step of a row's last gradient depends on timing, and so does what is evicted.
 */
static Pb__Table *choose_table(uint32_t index)
{
    Pb__Table *table = sim_alloc(sizeof *table);
    pb__table__init(table);
    table->name = index ? "item" : "user";
    table->width = one_of(1, 2, 3, 5, 16, SIM_WIDTH);
    table->group = SIM_GROUPS + index;
    table->init_scale = one_in(4) ? 0 : 2;
    table->seed = below(UINT64_MAX);
    table->admit_after = one_of(0, 0, 0, 2, 3);
    if (tables_only_add())
        table->admit_after = table->init_scale = 0;
    table->max_age = focus->spec.async ? 0 : one_of(0, 0, 0, 1, 2, 4);
    table->max_rows = focus->spec.async ? 0 : one_of(0, 0, 0, 0, 3, 6);
    return table;
}

/* Extreme keys, keys with extreme hashes, neighbours by either, and any. */
static int64_t choose_key(const struct sim_table *table, uint32_t index)
{
    const int64_t edges[] = {0, -1, INT64_MIN, INT64_MAX, key_of_hash(1), key_of_hash(UINT64_MAX)};
    if (one_in(3))
        return edges[below(COUNT_OF(edges))];
    if (index > 0 && one_in(3))
        return one_in(2) ? table->keys[index - 1] ^ 1 : key_of_hash(table->hashes[index - 1] ^ 1);
    return (int64_t)below(UINT64_MAX);
}

static void choose_keys(struct sim_table *table)
{
    for (uint32_t count = 0; count < SIM_KEYS;) {
        table->keys[count] = choose_key(table, count);
        table->hashes[count] = key_hash(table->keys[count]);
        table->sections[count] = hash_section(table->hashes[count], table_bucket_bits(table->spec));
        uint32_t first = 0;
        while (table->keys[first] != table->keys[count])
            first++;
        count += first == count;
    }
}

/* A shelf that belongs to no shard says what new rows are. */
static void draw_initial(uint32_t index)
{
    struct sim_table *table = &focus->tables[index];
    Pb__Table admitting = *table->spec;
    admitting.admit_after = 0;
    Pb__Job spec = focus->spec;
    spec.n_tables = 1;
    spec.tables = &(Pb__Table *){&admitting};
    struct row_memory memory = {0};
    struct shelf *shelf = shelf_create(&(struct shelf_config){.spec = &spec, .memory = &memory});
    if (!shelf)
        sim_fail("out of memory");
    for (uint32_t key = 0; key < SIM_KEYS; key++)
        shelf_read(shelf, &(struct row_lookup){.hashes = &table->hashes[key],
                                               .count = 1,
                                               .rows = table->initial[key]});
    shelf_destroy(shelf);
}

static void add_groups(Pb__Job *spec)
{
    size_t count = SIM_GROUPS + spec->n_tables;
    double *decays = sim_alloc(count * sizeof *decays);
    Pb__Optimizer **optimizers = (Pb__Optimizer **)sim_alloc(count * sizeof(Pb__Optimizer *));
    for (size_t i = 0; i < count; i++) {
        decays[i] = one_in(2) && (i < SIM_GROUPS || !tables_only_add()) ? 0.125 : 0;
        optimizers[i] = i < SIM_GROUPS ? spec->optimizers[i % spec->n_optimizers]
                                       : choose_optimizer(optimizers[0]);
        optimizers[i]->n_weight_decays = count;
        optimizers[i]->weight_decays = decays;
    }
    spec->n_optimizers = count;
    spec->optimizers = optimizers;
}

/* It takes the place of the last variable. */
static void add_anchor(Pb__Job *spec)
{
    spec->n_variables = one_in(3) ? 1 : spec->n_variables;
    Pb__Variable *anchor = spec->variables[spec->n_variables - 1];
    anchor->name = ANCHOR_NAME;
    anchor->kind = VARIABLE_AVERAGED;
    anchor->group = 0;
    *anchor->shape = TABLE_SECTIONS;
}

void tables_choose(void)
{
    Pb__Job *spec = &focus->spec;
    spec->n_tables = between(1, SIM_TABLES);
    spec->tables = (Pb__Table **)sim_alloc(SIM_TABLES * sizeof(Pb__Table *));
    focus->tables = sim_alloc(SIM_TABLES * sizeof *focus->tables);
    focus->row_room_bytes = one_of(0, 512, 4096, 4096);
    add_groups(spec);
    add_anchor(spec);
    for (uint32_t i = 0; i < spec->n_tables; i++) {
        const Pb__Table *table = focus->tables[i].spec = spec->tables[i] = choose_table(i);
        focus->tables[i].optimizer = spec_optimizer(spec, table->group);
        choose_keys(&focus->tables[i]);
        draw_initial(i);
        trace("table %u of job %s: width %u, %s, admit_after %u, max_age %" PRIu64
              ", max_rows %" PRIu64,
              i, focus->name, table->width, optimizer_name(focus->tables[i].optimizer.kind),
              table->admit_after, table->max_age, table->max_rows);
    }
}

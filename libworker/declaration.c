#include "libworker/declaration.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/base/cores.h"

_Static_assert((int)LW_TRAINED == VARIABLE_TRAINED && (int)LW_AVERAGED == VARIABLE_AVERAGED &&
                   (int)LW_FROZEN == VARIABLE_FROZEN && (int)LW_HELD == VARIABLE_HELD,
               "the public numbers are those of the protocol");
_Static_assert(LW_EINVAL == -1, "error_set() yields LW_EINVAL");

#define FIRST_OPTIONS_BYTES (offsetof(lw_options, log_context) + sizeof(void *))
#define MAX_OPTIONS_BYTES 4096

static int out_of_memory(struct error *error)
{
    error_format(error, "out of memory");
    return LW_ENOMEM;
}

static int check_newer_options(const void *options, size_t known_size, size_t size,
                               struct error *error)
{
    for (size_t i = known_size; i < size; i++) {
        if (((const char *)options)[i])
            return error_set(error, "an option is newer than this libworker %s; upgrade it",
                             PSD_VERSION);
    }
    return 0;
}

/* A caller that was compiled against another release has a shorter or longer struct. */
static int copy_options(lw_options *to, const lw_options *from, struct error *error)
{
    *to = (lw_options)LW_OPTIONS_INIT;
    if (!from)
        return 0;
    if (from->size < FIRST_OPTIONS_BYTES || from->size > MAX_OPTIONS_BYTES)
        return error_set(error, "the options have no valid size; start from LW_OPTIONS_INIT");
    memcpy(to, from, min_u64(from->size, sizeof *to));
    return check_newer_options(from, sizeof *to, from->size, error);
}

static const char *variable(const char *name)
{
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}

/* Returns 0 if it is unset, or -1. */
static int read_count(const char *name, int most, struct error *error)
{
    const char *text = variable(name);
    char *end = NULL;
    long count = text ? strtol(text, &end, 10) : 0;
    if (text && (*end || count < 1 || count > most))
        return error_set(error, "the variable %s takes a whole number from 1 to %d, not '%.100s'",
                         name, most, text);
    return (int)count;
}

/* Fills in what the options leave unset. */
static int read_environment(lw_options *options, struct error *error)
{
    if (!options->servers)
        options->servers = variable("PSD_PS");
    if (!options->secret_file)
        options->secret_file = variable("PSD_SECRET_FILE");
    const char *job = variable("PSD_JOB");
    if (!options->job && job && job_name_check(job, error) < 0)
        return error_wrap(error, "the variable PSD_JOB");
    if (!options->job)
        options->job = job ? job : DEFAULT_JOB;
    if (options->workers || !options->servers)
        return 0;
    options->workers = read_count("PSD_WORKERS", MAX_WORKERS, error);
    return options->workers < 0 ? -1 : 0;
}

static int check_options(const lw_options *options, struct error *error)
{
    const struct {
        const char *name;
        int64_t value, min, max;
    } ranges[] = {
        {"mode", options->mode, LW_SYNC, LW_ASYNC},
        {"wire", options->wire, LW_FP32, LW_INT8},
        {"transport", options->transport, LW_AUTO, LW_RDMA},
        {"optimizer.kind", options->optimizer.kind, LW_SGD, LW_ADAGRAD},
        {"steps", options->steps, 0, MAX_COUNTER - 1},
        {"total_samples", options->total_samples, 0, MAX_COUNTER - 1},
        {"samples", options->samples, 1, MAX_SAMPLES},
        {"workers", options->workers, 0, MAX_WORKERS},
        {"aggregate", options->aggregate, 0, MAX_WORKERS},
        {"max_staleness", options->max_staleness, 0, INT32_MAX},
        {"wait_ms", options->wait_ms, 0, INT32_MAX},
        {"log_level", options->log_level, LW_LOG_ERROR, LW_LOG_DEBUG},
    };
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        if (ranges[i].value < ranges[i].min || ranges[i].value > ranges[i].max)
            return error_set(error,
                             "options.%s is %" PRId64 ", and must be from %" PRId64 " to %" PRId64,
                             ranges[i].name, ranges[i].value, ranges[i].min, ranges[i].max);
    }
    if (job_name_check(options->job, error) < 0)
        return error_wrap(error, "options.job");
    if (options->observer && !options->servers)
        return error_set(error, "an observer needs options.servers, to have a job to follow");
    return 0;
}

static void describe_job(struct declaration *declaration)
{
    const lw_options *options = &declaration->options;
    Pb__Job *spec = &declaration->spec;
    snprintf(declaration->data, sizeof declaration->data, "%s", options->data ? options->data : "");
    pb__job__init(spec);
    declaration->groups.spec = spec;
    spec->data = declaration->data;
    spec->settings = declaration->settings;
    spec->async = options->mode == LW_ASYNC;
    spec->wire = (uint32_t)options->wire;
    spec->deterministic = options->deterministic != 0;
    spec->steps = (uint64_t)options->steps;
    spec->total_samples = (uint64_t)options->total_samples;
    spec->aggregate = (uint32_t)options->aggregate;
    spec->max_staleness = (uint32_t)options->max_staleness;
}

int declaration_init(struct declaration *declaration, const lw_options *given, struct error *error)
{
    lw_options *options = &declaration->options;
    if (copy_options(options, given, error) < 0)
        return LW_EINVAL;
    bool own_servers = options->servers, own_secret = options->secret_file;
    if (read_environment(options, error) < 0 || check_options(options, error) < 0)
        return LW_EINVAL;
    int io_threads = read_count("PSD_IO_THREADS", MAX_IO_THREADS, error);
    if (io_threads < 0)
        return LW_EINVAL;
    declaration->io_threads = (uint32_t)io_threads;
    snprintf(declaration->job, sizeof declaration->job, "%s", options->job);
    options->job = declaration->job;
    const char *rank = variable("PSD_RANK") ? variable("PSD_RANK") : variable("RANK");
    declaration->place = rank ? (uint32_t)strtoul(rank, NULL, 10) + 1 : 0;
    describe_job(declaration);
    int group = groups_add(&declaration->groups, &options->optimizer, error);
    if (group < 0)
        return group;
    if (spec_check_options(&declaration->spec, error) < 0)
        return LW_EINVAL;
    if (options->servers) {
        declaration->addresses =
            address_parse_list(options->servers, &declaration->address_count, error);
        if (!declaration->addresses)
            return own_servers ? LW_EINVAL : error_wrap(error, "the variable PSD_PS");
    }
    options->secret_file = secret_file_for(options->secret_file, declaration->addresses);
    if (secret_open(&declaration->held_secret, options->secret_file, SECRET_FOR_CLIENT,
                    &declaration->secret, error) < 0)
        return own_secret || !options->secret_file
                   ? LW_EINVAL
                   : error_wrap(error, "the variable PSD_SECRET_FILE");
    options->servers = options->data = options->secret_file = NULL;
    return LW_OK;
}

void declaration_free(struct declaration *declaration)
{
    for (size_t i = 0; i < declaration->spec.n_variables; i++)
        free(declaration->spec.variables[i]);
    free(declaration->spec.variables);
    for (size_t i = 0; i < declaration->spec.n_settings; i++)
        free(declaration->settings[i]);
    for (size_t i = 0; i < declaration->spec.n_tables; i++)
        free(declaration->spec.tables[i]);
    free((void *)declaration->spec.tables);
    groups_free(&declaration->groups);
    free(declaration->initial);
    free(declaration->addresses);
    explicit_bzero(&declaration->held_secret, sizeof declaration->held_secret);
}

/* ---- Variables */

static bool make_room(struct declaration *declaration)
{
    if (declaration->spec.n_variables < declaration->variable_room)
        return true;
    size_t room = 2 * declaration->variable_room + 64;
    Pb__Variable **variables = realloc(declaration->spec.variables, room * sizeof(Pb__Variable *));
    if (variables)
        declaration->spec.variables = variables;
    const float **initial =
        variables ? realloc(declaration->initial, room * sizeof *initial) : NULL;
    if (!initial)
        return false;
    declaration->initial = initial;
    declaration->variable_room = room;
    return true;
}

int declaration_add_variable(struct declaration *declaration, const char *name, int kind, int rank,
                             const int64_t *shape, const float *initial, struct error *error)
{
    if (!name || rank < 0 || (rank > 0 && !shape))
        return error_set(error, "lw_declare needs a name, and a shape of `rank` sizes");
    for (int i = 0; i < rank && i < MAX_RANK; i++) {
        if (shape[i] < 0)
            return error_set(error, "variable '%s' has a negative size", name);
    }
    Pb__Variable given = PB__VARIABLE__INIT;
    given.name = (char *)name;
    given.kind = (uint32_t)kind;
    given.n_shape = (size_t)rank;
    given.shape = (uint64_t *)shape;
    if (spec_check_variable(&given, error) < 0)
        return LW_EINVAL;
    if (declaration->spec.n_variables == MAX_VARIABLES)
        return error_set(error, "a job has at most %d variables", MAX_VARIABLES);
    size_t shape_bytes = given.n_shape * sizeof *shape, name_bytes = strlen(name) + 1;
    Pb__Variable *variable =
        make_room(declaration) ? malloc(sizeof given + shape_bytes + name_bytes) : NULL;
    if (!variable)
        return out_of_memory(error);
    *variable = given;
    variable->shape = (uint64_t *)(variable + 1);
    if (rank > 0)
        memcpy(variable->shape, shape, shape_bytes);
    variable->name = memcpy(variable->shape + rank, name, name_bytes);
    declaration->initial[declaration->spec.n_variables] = initial;
    declaration->spec.variables[declaration->spec.n_variables] = variable;
    return (int)declaration->spec.n_variables++;
}

int declaration_check_variable(const struct declaration *declaration, int variable,
                               struct error *error)
{
    if (variable < 0 || (size_t)variable >= declaration->spec.n_variables - declaration->anchored)
        return error_set(error, "there is no variable %d; use a number that lw_declare returned",
                         variable);
    return LW_OK;
}

int declaration_set_group(struct declaration *declaration, int variable, int group,
                          struct error *error)
{
    if (declaration_check_variable(declaration, variable, error) < 0 ||
        groups_check(&declaration->groups, group, error) < 0)
        return LW_EINVAL;
    declaration->spec.variables[variable]->group = (uint32_t)group;
    return LW_OK;
}

/* ---- Tables */

static int copy_table_options(lw_table_options *to, const lw_table_options *from,
                              struct error *error)
{
    if (!from || from->size < sizeof *to || from->size > MAX_OPTIONS_BYTES)
        return error_set(
            error, "the table's options have no valid size; start from LW_TABLE_OPTIONS_INIT");
    *to = *from;
    return check_newer_options(from, sizeof *to, from->size, error);
}

int declaration_add_table(struct declaration *declaration, const char *name,
                          const lw_table_options *options, struct error *error)
{
    Pb__Job *spec = &declaration->spec;
    lw_table_options wanted;
    if (copy_table_options(&wanted, options, error) < 0)
        return LW_EINVAL;
    Pb__Table given = PB__TABLE__INIT;
    given.name = (char *)(name ? name : "");
    given.width = (uint32_t)wanted.width;
    given.init_scale = wanted.init_scale;
    given.seed = wanted.seed;
    given.admit_after = wanted.admit_after == 1 ? 0 : (uint32_t)wanted.admit_after;
    given.max_age = (uint64_t)wanted.max_age;
    given.max_rows = (uint64_t)wanted.max_rows;
    struct optimizer optimizer = groups_resolve(&wanted.optimizer);
    if (spec_check_optimizer(&optimizer, error) < 0 ||
        spec_check_table(&given, &optimizer, error) < 0)
        return LW_EINVAL;
    for (size_t i = 0; i < spec->n_tables; i++) {
        if (strcmp(spec->tables[i]->name, given.name) == 0)
            return error_set(error, "two tables are named '%s'; rename one", given.name);
    }
    if (spec->n_tables == MAX_TABLES)
        return error_set(error, "a job has at most %d tables", MAX_TABLES);
    Pb__Table **tables =
        (Pb__Table **)reallocarray((void *)spec->tables, spec->n_tables + 1, sizeof(Pb__Table *));
    spec->tables = tables ? tables : spec->tables;
    Pb__Table *table = tables ? malloc(sizeof given + strlen(given.name) + 1) : NULL;
    int group =
        table ? groups_add(&declaration->groups, &wanted.optimizer, error) : out_of_memory(error);
    if (group < 0) {
        free(table);
        return group;
    }
    *table = given;
    table->name = memcpy(table + 1, given.name, strlen(given.name) + 1);
    table->group = (uint32_t)group;
    tables[spec->n_tables] = table;
    return (int)spec->n_tables++;
}

/* ---- Settings */

int declaration_add_setting(struct declaration *declaration, const char *name, const char *value,
                            struct error *error)
{
    if (!name || !value)
        return error_set(error, "lw_declare_setting needs a name and a value");
    if (spec_check_setting(name, value, error) < 0)
        return LW_EINVAL;
    Pb__Setting **settings = declaration->settings;
    size_t count = declaration->spec.n_settings;
    for (size_t i = 0; i < count; i++) {
        if (strcmp(settings[i]->name, name) == 0)
            return error_set(error, "the setting '%s' is declared twice", name);
    }
    if (count == MAX_SETTINGS)
        return error_set(error, "a job has at most %d settings", MAX_SETTINGS);
    Pb__Setting *setting = malloc(sizeof *setting + strlen(name) + strlen(value) + 2);
    if (!setting)
        return out_of_memory(error);
    pb__setting__init(setting);
    setting->name = (char *)(setting + 1);
    setting->value = stpcpy(setting->name, name) + 1;
    stpcpy(setting->value, value);
    settings[declaration->spec.n_settings++] = setting;
    return LW_OK;
}

int declaration_set_seat(struct declaration *declaration, uint64_t world, int rank, int size,
                         struct error *error)
{
    if (size < 1 || size > MAX_WORKERS || rank < 0 || rank >= size)
        return error_set(error,
                         "there is no rank %d among %d; a world has 1 to %d, numbered from 0", rank,
                         size, MAX_WORKERS);
    uint64_t mixed = world ^ (uint64_t)size << 48;
    declaration->seat = (struct seat){random_next(&mixed) | 1, (uint32_t)rank, (uint32_t)size};
    return LW_OK;
}

static int check_whole(const struct declaration *declaration, struct error *error)
{
    size_t count = declaration->spec.n_variables;
    if (declaration->seat.world && count > 0)
        return error_set(error, "fixed ranks have no variables; make another worker for those");
    if (!declaration->seat.world && count == 0)
        return error_set(error, "a job must declare 1 to %d variables, and this one has 0",
                         MAX_VARIABLES);
    if (declaration->options.observer && spec_has_calls(&declaration->spec))
        return error_set(error, "an observer needs variables that the shards keep");
    if (spec_check(&declaration->spec, error) < 0)
        return LW_EINVAL;
    if (pb__job__get_packed_size(&declaration->spec) + 64 > MAX_JOB_BYTES)
        return error_set(error,
                         "the variables' names and shapes take over 64 MiB; shorten the names");
    return LW_OK;
}

int declaration_close(struct declaration *declaration, struct error *error)
{
    Pb__Job *spec = &declaration->spec;
    if (spec->n_tables == 0)
        return check_whole(declaration, error);
    int result = declaration_add_variable(declaration, ANCHOR_NAME, LW_AVERAGED, 1,
                                          &(int64_t){TABLE_SECTIONS}, NULL, error);
    if (result < 0)
        return result;
    result = check_whole(declaration, error);
    declaration->anchored = result == LW_OK;
    if (!declaration->anchored) /* the caller may mend the fault, and declare more */
        free(spec->variables[--spec->n_variables]);
    return result;
}

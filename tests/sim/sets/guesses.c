/* What the rows of tables may be. A worker that goes may count on some lanes only, so each section
 * has a list of guesses for each step, and lookups strike out the wrong ones. */
#include "proto/base/bf16.h"
#include "tests/sim/sets/sets.h"

#define MOST_GUESSES 48
#define MOST_DOUBTS 12

struct guess {
    struct guess *next;
    struct sheet sheet;
    uint32_t absent; /* a bit for each turn of the step before that is not in it */
};

struct guesses {
    struct gradient *anchors[MOST_STEPS]; /* that were pushed; in async mode all as step 0 */
    uint32_t begun[SIM_TABLES], done[SIM_TABLES]; /* imports of keys */

    /* By a section's first key. */
    struct forecast {
        bool made, hopeless;
        struct guess *first;
    } * forecasts[SIM_TABLES][SIM_KEYS];
};

struct section {
    uint32_t table, keys;
};

static struct guesses *guesses_of(struct lineage *lineage)
{
    if (!lineage->guesses)
        lineage->guesses = sim_alloc(sizeof *lineage->guesses);
    return lineage->guesses;
}

void guesses_add_turn(struct turn *turn)
{
    uint64_t step = focus->spec.async ? 0 : (uint64_t)turn->token.step;
    if (step >= MOST_STEPS)
        sim_fail("the job takes far more steps than it has");
    struct gradient **link = &guesses_of(turn->epoch->lineage)->anchors[step];
    while (*link)
        link = &(*link)->next;
    *link = sim_alloc(sizeof **link);
    (*link)->turn = turn;
}

void guesses_note_import(const struct epoch *epoch, uint32_t table, uint32_t keys, bool done)
{
    if (!epoch->lineage)
        return;
    struct guesses *guesses = guesses_of(epoch->lineage);
    (done ? guesses->done : guesses->begun)[table] |= keys;
}

/* ---- Sync mode */

static bool are_alike(const struct sheet *one, const struct sheet *other, struct section section)
{
    bool same = one->updates[section.table] == other->updates[section.table];
    for (uint32_t key = 0; same && key < SIM_KEYS; key++) {
        const struct row *a = one->rows[section.table][key], *b = other->rows[section.table][key];
        same =
            a == b ||
            (a && b && a->candidate == b->candidate && a->step == b->step && a->uses == b->uses &&
             !memcmp((const void *)a->floats, (const void *)b->floats, sizeof a->floats));
    }
    return same;
}

static void add_guess(struct forecast *forecast, const struct sheet *sheet, uint32_t absent,
                      struct section section)
{
    uint32_t count = 0;
    for (struct guess *guess = forecast->first; guess; guess = guess->next, count++) {
        if (are_alike(&guess->sheet, sheet, section)) {
            guess->absent &= absent;
            return;
        }
    }
    forecast->hopeless |= count == MOST_GUESSES;
    if (forecast->hopeless)
        return;
    struct guess *guess = sim_alloc(sizeof *guess);
    *guess = (struct guess){forecast->first, *sheet, absent};
    forecast->first = guess;
}

/* A bit for each turn of that step which may not have counted. */
static uint32_t doubts_of(const struct gradient *anchors)
{
    uint32_t doubts = 0, bit = 1;
    for (const struct gradient *anchor = anchors; anchor; anchor = anchor->next, bit <<= 1)
        doubts |= focus->spec.aggregate || (focus->harmed && !anchor->turn->sure_serial) ? bit : 0;
    return doubts;
}

static void add_step(struct forecast *forecast, const struct sheet *before,
                     const struct gradient *anchors, uint64_t step, struct section section)
{
    uint32_t doubts = doubts_of(anchors), absent = 0;
    do {
        struct gradient counted[32], *first = NULL;
        uint32_t count = 0, bit = 1;
        for (const struct gradient *anchor = anchors; anchor; anchor = anchor->next, bit <<= 1) {
            if (absent & bit)
                continue;
            counted[count] = (struct gradient){anchor->turn, .next = first};
            first = &counted[count++];
        }
        if (!focus->spec.aggregate || count <= focus->spec.aggregate) {
            struct sheet sheet = *before;
            sheet.version = &(struct version){.gradients = first, .gradient_count = count};
            sheet_step(&sheet, section.table, section.keys, step);
            sheet.version = NULL;
            add_guess(forecast, &sheet, absent, section);
        }
        absent = (absent - doubts) & doubts;
    } while (absent && !forecast->hopeless);
}

/* The sheets that step 0 may have started from. */
static void add_imports(struct forecast *forecast, const struct guesses *guesses,
                        struct section section)
{
    uint32_t done = guesses->done[section.table] & section.keys;
    uint32_t doubts = guesses->begun[section.table] & section.keys & ~done, some = 0;
    do {
        struct sheet sheet = {0};
        for (uint32_t key = 0; key < SIM_KEYS; key++)
            sheet.rows[section.table][key] =
                (done | some) >> key & 1 ? row_imported(section.table, key) : NULL;
        add_guess(forecast, &sheet, 0, section);
        some = (some - doubts) & doubts;
    } while (some && !forecast->hopeless);
}

/* After a move a lane goes on with the highest count of steps of those whose rows it has got. */
static void add_merged_counts(struct forecast *forecast, const struct lineage *lineage,
                              struct section section, uint64_t step)
{
    bool moved = false;
    for (const struct epoch *epoch = focus->epochs; epoch; epoch = epoch->next)
        moved |= epoch->start.job == lineage->start.job && epoch->start.step == step;
    for (const struct guess *guess = moved ? forecast->first : NULL; guess; guess = guess->next) {
        struct sheet sheet = guess->sheet;
        while (sheet.updates[section.table]++ < step && !forecast->hopeless)
            add_guess(forecast, &sheet, guess->absent, section);
    }
}

static struct forecast *forecast_at(struct lineage *lineage, struct section section, uint64_t step);

// NOLINTNEXTLINE(misc-no-recursion): as deep as the job has steps
static void add_start(struct forecast *forecast, struct lineage *lineage, struct section section)
{
    if (lineage->start.step == 0)
        add_imports(forecast, guesses_of(lineage), section);
    for (struct lineage *older = lineage->older; older; older = older->older) {
        if (older->start.job != lineage->start.job || older->start.step > lineage->start.step)
            continue;
        const struct forecast *source = forecast_at(older, section, lineage->start.step);
        forecast->hopeless |= source->hopeless;
        for (const struct guess *guess = source->first; guess; guess = guess->next)
            add_guess(forecast, &guess->sheet, 0, section);
    }
}

/* Only once the steps before have closed. */
// NOLINTNEXTLINE(misc-no-recursion)
static struct forecast *forecast_at(struct lineage *lineage, struct section section, uint64_t step)
{
    struct guesses *guesses = guesses_of(lineage);
    struct forecast **all = &guesses->forecasts[section.table][__builtin_ctz(section.keys)];
    if (!*all)
        *all = sim_alloc((focus->spec.steps + focus->spec.total_samples + 1) * sizeof **all);
    struct forecast *forecast = &(*all)[step];
    if (!forecast->made && step <= lineage->start.step) {
        add_start(forecast, lineage, section);
        forecast->hopeless |= !forecast->first; /* its first steps had no turn */
    } else if (!forecast->made) {
        const struct forecast *before = forecast_at(lineage, section, step - 1);
        forecast->hopeless = before->hopeless;
        for (const struct guess *guess = before->first; guess && !forecast->hopeless;
             guess = guess->next)
            add_step(forecast, &guess->sheet, guesses->anchors[step - 1], step - 1, section);
    }
    if (!forecast->made && (focus->harmed || focus->spec.aggregate))
        add_merged_counts(forecast, lineage, section, step);
    forecast->made = true;
    uint32_t doubts = step > 0 ? doubts_of(guesses->anchors[step - 1]) : 0;
    for (struct guess **link = &forecast->first; *link;) {
        if ((*link)->absent & ~doubts)
            *link = (*link)->next;
        else
            link = &(*link)->next;
    }
    return forecast;
}

/* Whether it gives that row. True if there are too many guesses to tell. */
static bool check_step(const struct lookup *lookup, uint32_t key, const float *row)
{
    const struct sim_table *table = &focus->tables[lookup->table];
    struct section section = {lookup->table, 0};
    for (uint32_t other = 0; other < SIM_KEYS; other++)
        section.keys |= (uint32_t)(table->sections[other] == table->sections[key]) << other;
    struct forecast *forecast = forecast_at(lookup->epoch->lineage, section, lookup->step);
    if (forecast->hopeless)
        return true;
    for (struct guess **link = &forecast->first; *link;) {
        const struct row *guessed = (*link)->sheet.rows[lookup->table][key];
        if (lookup_reads_as(lookup, key, row_at(guessed, lookup->table, lookup->step), row))
            link = &(*link)->next;
        else
            *link = (*link)->next;
    }
    sim_cases[CASE_ROW_AFTER_TAKE_OVER] += focus->taken_over;
    return forecast->first != NULL;
}

/* ---- Async mode, where the tables of these seeds only add up their gradients */

static bool check_sum(const struct lookup *lookup, uint32_t key, const float *row)
{
    const struct lineage *lineage = lookup->epoch->lineage;
    const struct turn *doubts[MOST_DOUBTS];
    uint32_t count = 0, table = lookup->table, width = focus->spec.tables[table]->width;
    struct row sure = {0};
    if (lineage->start.step > 0 || lineage->older) /* its start is of no one step */
        return true;
    for (const struct gradient *anchor = guesses_of(lookup->epoch->lineage)->anchors[0]; anchor;
         anchor = anchor->next) {
        const struct turn *turn = anchor->turn;
        if (!turn->rows || !(turn->rows->keys[table] >> key & 1))
            continue;
        bool counts = turn->sure_serial && turn->sure_serial <= lookup->floor;
        if (!counts && count == MOST_DOUBTS)
            return true;
        if (!counts)
            doubts[count++] = turn;
        for (uint32_t i = 0; counts && i < width; i++)
            sure.floats[i] -=
                (float)turn->tunings[SIM_GROUPS + table].rate * turn->rows->sums[table][key][i];
    }
    sim_cases[CASE_ROW_AFTER_TAKE_OVER] += focus->taken_over;
    for (uint32_t choice = 0; choice < 1U << count; choice++) {
        struct row guessed = sure;
        for (uint32_t k = 0; k < count; k++) {
            for (uint32_t i = 0; choice >> k & 1 && i < width; i++)
                guessed.floats[i] -= (float)doubts[k]->tunings[SIM_GROUPS + table].rate *
                                     doubts[k]->rows->sums[table][key][i];
        }
        if (lookup_reads_as(lookup, key, &guessed, row))
            return true;
    }
    return false;
}

void guesses_check(const struct lookup *lookup, uint32_t key, const float *row)
{
    /* In step 0 imports race with lookups. */
    if (!lookup->epoch->lineage || cluster.went_back ||
        (!focus->spec.async && (lookup->when != AT_STEP || lookup->step == 0)))
        return;
    if (!world.unchecked && !(focus->spec.async ? check_sum : check_step)(lookup, key, row))
        sim_fail("%s sees a wrong, old or torn row for key %u of table %u in step %" PRIu64,
                 lookup->reader, key, lookup->table, lookup->step);
}

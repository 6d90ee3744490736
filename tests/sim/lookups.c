/* Which sheets a lookup may have seen, and what each gives for a key. */
#include "proto/base/bf16.h"
#include "tests/sim/tables.h"

bool lookup_reads_as(const struct lookup *lookup, uint32_t key, const struct row *row,
                     const float *got)
{
    const struct sim_table *table = &focus->tables[lookup->table];
    for (uint32_t i = 0; i < table->spec->width; i++) {
        float value = row && !row->candidate         ? row->floats[i]
                      : table->spec->admit_after > 1 ? 0
                                                     : table->initial[key][i];
        if (got[i] != (lookup->narrow ? bf16_to_float(bf16_from_float(value)) : value))
            return false;
    }
    return true;
}

/* Unless the lookup's step is known, a row may have grown too old by then. */
static bool is_given_by(const struct lookup *lookup, uint32_t key, const struct sheet *sheet,
                        const float *got)
{
    uint64_t step = max_u64(lookup->when == ANY_STEP ? 0 : lookup->step, sheet->version->number);
    const struct row *row = row_at(sheet->rows[lookup->table][key], lookup->table, step);
    return lookup_reads_as(lookup, key, row, got) ||
           (lookup->when != AT_STEP && focus->spec.tables[lookup->table]->max_age &&
            lookup_reads_as(lookup, key, NULL, got));
}

/* A lookup sees at least what the lane had when it was asked for. */
void lookup_check(const struct lookup *lookup, uint32_t key, const float *row)
{
    uint32_t lane = sheet_lane(lookup->epoch, focus->tables[lookup->table].sections[key]);
    const struct version *of_step =
        lookup->when == ANY_STEP
            ? NULL
            : model_version_at(lookup->epoch, focus->layout->first_anchor + lane, lookup->step);
    for (const struct sheet *sheet = lookup->epoch->sheets[lane]; sheet; sheet = sheet->older) {
        bool due = !of_step || sheet->version == of_step;
        if (of_step && sheet->version->number < of_step->number)
            break;
        if ((due || lookup->when == FROM_STEP) && is_given_by(lookup, key, sheet, row)) {
            sim_cases[CASE_ROW_LOOKUP]++;
            return;
        }
        if (due && sheet->serial <= lookup->floor)
            break;
    }
    sim_fail("%s sees a wrong, old or torn row for key %u of table %u in step %" PRIu64,
             lookup->reader, key, lookup->table, lookup->step);
}

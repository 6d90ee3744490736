#include "psd/store/catalog.h"

#include <stdlib.h>
#include <string.h>

static uint32_t find(const struct catalog *catalog, struct part part)
{
    uint32_t at = 0;
    while (at < catalog->count && !part_equal(catalog->parts[at], part))
        at++;
    return at;
}

bool catalog_has(const struct catalog *catalog, struct part part)
{
    return find(catalog, part) < catalog->count;
}

const struct part *catalog_serving(const struct catalog *catalog, struct part wanted)
{
    for (uint32_t i = 0; i < catalog->count; i++) {
        if (part_serves(catalog->parts[i], wanted))
            return &catalog->parts[i];
    }
    return NULL;
}

void catalog_forget(struct catalog *catalog, struct part part)
{
    uint32_t at = find(catalog, part);
    if (at < catalog->count)
        memmove(&catalog->parts[at], &catalog->parts[at + 1],
                (--catalog->count - at) * sizeof part);
}

void catalog_forget_job(struct catalog *catalog, uint64_t job)
{
    for (uint32_t i = catalog->count; i-- > 0;) {
        if (catalog->parts[i].point.job == job)
            catalog_forget(catalog, catalog->parts[i]);
    }
}

static void make_room(struct catalog *catalog)
{
    uint32_t room = (uint32_t)min_u64(2 * catalog->room + 8, MAX_PARTS);
    struct part *parts =
        catalog->count == catalog->room ? reallocarray(catalog->parts, room, sizeof *parts) : NULL;
    if (parts) {
        catalog->parts = parts;
        catalog->room = room;
    }
}

void catalog_add(struct catalog *catalog, struct part part, const void *spec, size_t spec_size)
{
    catalog_forget(catalog, part);
    uint32_t at = 0;
    while (at < catalog->count && catalog->parts[at].point.job == part.point.job &&
           point_before(part.point, catalog->parts[at].point))
        at++;
    make_room(catalog);
    if (at == catalog->room)
        return;
    catalog->count += catalog->count < catalog->room;
    memmove(&catalog->parts[at + 1], &catalog->parts[at], (catalog->count - at - 1) * sizeof part);
    catalog->parts[at] = part;
    uint8_t *copy = at == 0 ? malloc(spec_size + 1) : NULL;
    if (copy) {
        free(catalog->spec);
        catalog->spec = memcpy(copy, spec, spec_size);
        catalog->spec_size = spec_size;
    }
}

static void delete_part(struct catalog *catalog, struct part part)
{
    catalog_forget(catalog, part);
    catalog->disk->remove(catalog->disk, catalog->name, part);
}

void catalog_drop_initial(struct catalog *catalog, uint64_t job)
{
    for (uint32_t i = catalog->count; i-- > 0;) {
        if (catalog->parts[i].initial && catalog->parts[i].point.job != job)
            delete_part(catalog, catalog->parts[i]);
    }
}

void catalog_note_start(struct catalog *catalog, uint64_t job, struct point restored)
{
    if (restored.job || catalog->whole.job != job)
        catalog->whole = restored;
}

void catalog_confirm(struct catalog *catalog, struct point point, bool final)
{
    struct point spare = catalog->whole, kept = spare;
    bool repeated = spare.job == point.job && !point_before(spare, point);
    bool has_spare = spare.job == point.job && !repeated;
    if (!repeated)
        catalog->whole = point;
    uint32_t further = catalog->further;
    for (uint32_t i = 0; i < catalog->count;) {
        struct part part = catalog->parts[i], of_spare = part;
        of_spare.point = spare;
        bool older = part.point.job == point.job && point_before(part.point, point);
        bool surplus = older && has_spare && !part_serves(part, of_spare);
        if (surplus && further > 0 && !part.initial && point_before(part.point, kept)) {
            kept = part.point;
            further--;
        }
        surplus &= !point_equal(part.point, kept) || point_equal(kept, spare);
        if (surplus || (older && part.initial && final))
            delete_part(catalog, part);
        else
            i++;
    }
}

static bool is_overtaken(struct point point, struct point by)
{
    return point.job == by.job && point.generation == by.generation && point.step > by.step;
}

/* Another shard may be a barrier ahead, so its deposit goes only with this part's own file. */
void catalog_drop_overtaken(struct catalog *catalog, struct part own)
{
    if (is_overtaken(catalog->whole, own.point))
        catalog->whole = (struct point){0};
    for (uint32_t i = catalog->count; i-- > 0;) {
        struct part part = catalog->parts[i];
        if (part.index != own.index && is_overtaken(part.point, own.point) &&
            catalog_serving(catalog, part_at(part.point, own.index, own.count)))
            delete_part(catalog, part);
    }
    for (uint32_t i = catalog->count; i-- > 0;) {
        if (catalog->parts[i].index == own.index &&
            is_overtaken(catalog->parts[i].point, own.point))
            delete_part(catalog, catalog->parts[i]);
    }
}

void catalog_abandon(struct catalog *catalog, struct part part)
{
    if (catalog_has(catalog, part) && point_before(catalog->whole, part.point))
        delete_part(catalog, part);
}

void catalog_set_aside(struct catalog *catalog)
{
    while (catalog->count > 0)
        catalog->disk->set_aside(catalog->disk, catalog->name, catalog->parts[--catalog->count]);
    catalog->whole = (struct point){0};
}

void catalog_free(struct catalog *catalog)
{
    free(catalog->parts);
    free(catalog->spec);
}

#include "psd/set/amend.h"

#include <stdlib.h>
#include <string.h>

#include "proto/base/util.h"

#define EACH_PLACEMENT(job, charter)                                                               \
    for (Pb__Placement **at_##job = (charter)->jobs, *(job);                                       \
         (charter)->n_jobs > 0 && at_##job < (charter)->jobs + (charter)->n_jobs &&                \
         ((job) = *at_##job);                                                                      \
         at_##job++)

/* ---- Lists of messages and strings, which the draft owns */

/* Takes the item, which may be NULL. Returns the list. */
static void *insert(struct draft *draft, void *list, size_t *count, size_t at, void *item,
                    void (*release)(void *))
{
    void **longer = item ? (void **)reallocarray(list, *count + 1, sizeof item) : NULL;
    draft->changed = true;
    draft->spoilt |= !longer;
    if (!longer) {
        release(item);
        return list;
    }
    memmove((void *)(longer + at + 1), (void *)(longer + at), ((*count)++ - at) * sizeof item);
    longer[at] = item;
    return (void *)longer;
}

static void erase(struct draft *draft, void *list, size_t *count, size_t at,
                  void (*release)(void *))
{
    void **items = (void **)list;
    release(items[at]);
    memmove((void *)(items + at), (void *)(items + at + 1), (--*count - at) * sizeof *items);
    draft->changed = true;
}

static void set_text(struct draft *draft, char **field, const char *text)
{
    draft->spoilt |= !message_set_text(field, text);
}

static size_t index_of(const Pb__Charter *charter, const Pb__Placement *placement)
{
    size_t at = 0;
    while (charter->jobs[at] != placement)
        at++;
    return at;
}

/* ---- The even placement */

struct arrangement {
    Pb__Holders parts[MAX_MEMBERS], *list[MAX_MEMBERS];
    size_t count;
};

uint32_t charter_count_active(const Pb__Charter *charter)
{
    uint32_t count = 0;
    for (size_t i = 0; i < charter->n_members; i++)
        count += !charter->members[i]->draining;
    return count;
}

unsigned member_distance(const Pb__Member *a, const Pb__Member *b)
{
    return a->machine != b->machine ? 2 : a->network != b->network;
}

/* A part for each member. Its copy is as far from it as can be, on whoever has the fewest, and else
 * on the next member. */
static void arrange(const Pb__Charter *charter, struct arrangement *even)
{
    const Pb__Member *owners[MAX_MEMBERS];
    uint32_t loads[MAX_MEMBERS] = {0};
    bool all = charter->asleep || charter_count_active(charter) == 0;
    even->count = 0;
    for (size_t i = 0; i < charter->n_members; i++) {
        if (all || !charter->members[i]->draining)
            owners[even->count++] = charter->members[i];
    }
    for (size_t i = 0; i < even->count; i++) {
        Pb__Holders *part = even->list[i] = &even->parts[i];
        *part = (Pb__Holders)PB__HOLDERS__INIT;
        part->owner = owners[i]->id;
        part->lanes = owners[i]->lanes;
        if (charter->copies < 2 || even->count < 2)
            continue;
        size_t best = (i + 1) % even->count;
        for (size_t step = 2; step < even->count; step++) {
            size_t at = (i + step) % even->count;
            unsigned far = member_distance(owners[i], owners[at]),
                     known = member_distance(owners[i], owners[best]);
            best = far > known || (far == known && loads[at] < loads[best]) ? at : best;
        }
        part->copy = owners[best]->id;
        loads[best]++;
    }
}

bool placement_is_even(const Pb__Charter *charter, const Pb__Placement *placement)
{
    struct arrangement even;
    arrange(charter, &even);
    bool same = even.count == placement->n_parts;
    for (size_t i = 0; same && i < even.count; i++)
        same = even.parts[i].owner == placement->parts[i]->owner &&
               even.parts[i].copy == placement->parts[i]->copy;
    return same;
}

const Pb__Holders *placement_find_vacancy(const Pb__Placement *placement)
{
    for (size_t i = 0; i < placement->n_parts; i++) {
        if (!placement->parts[i]->owner)
            return placement->parts[i];
    }
    return NULL;
}

bool charter_excuses(const Pb__Charter *charter, uint64_t id)
{
    for (size_t i = 0; i < charter->n_departed; i++) {
        if (charter->departed[i] == id)
            return true;
    }
    return false;
}

bool charter_employs(const Pb__Charter *charter, uint64_t id)
{
    EACH_PLACEMENT(job, charter) {
        for (size_t i = 0; i < job->n_parts; i++) {
            if (job->parts[i]->owner == id || job->parts[i]->copy == id)
                return true;
        }
    }
    return false;
}

bool charter_awaits(const Pb__Charter *charter, const char *address)
{
    bool found = false;
    for (size_t i = 0; i < charter->n_members; i++)
        found |= strcmp(charter->members[i]->address, address) == 0;
    EACH_PLACEMENT(job, charter) {
        for (size_t i = 0; i < job->n_parts; i++)
            found |= !job->parts[i]->owner && strcmp(job->parts[i]->lost_at, address) == 0;
    }
    return found;
}

/* ---- Jobs */

void draft_place(struct draft *draft, const char *name)
{
    Pb__Charter *charter = draft->charter;
    if (charter->n_jobs == MAX_JOBS)
        return;
    struct arrangement even;
    arrange(charter, &even);
    Pb__Placement placement = PB__PLACEMENT__INIT;
    placement.job = (char *)name;
    placement.id = charter->epoch;
    placement.n_parts = even.count;
    placement.parts = even.list;
    size_t at = 0;
    while (at < charter->n_jobs && strcmp(charter->jobs[at]->job, name) < 0)
        at++;
    charter->jobs = (Pb__Placement **)insert(draft, (void *)charter->jobs, &charter->n_jobs, at,
                                             message_clone(&placement.base), message_free);
}

void draft_unplace(struct draft *draft, Pb__Placement *placement)
{
    Pb__Charter *charter = draft->charter;
    erase(draft, (void *)charter->jobs, &charter->n_jobs, index_of(charter, placement),
          message_free);
}

void draft_cancel_move(struct draft *draft, Pb__Placement *placement, const char *why)
{
    while (placement->n_next > 0)
        erase(draft, (void *)placement->next, &placement->n_next, placement->n_next - 1,
              message_free);
    placement->next_id = 0;
    if (!why)
        return;
    placement->failures++;
    set_text(draft, &placement->failure, why);
}

void draft_drop_copy(struct draft *draft, Pb__Placement *placement, uint32_t part, const char *why)
{
    placement->parts[part]->copy = 0;
    draft->changed = true;
    draft_cancel_move(draft, placement, why);
}

static uint32_t count_holdings(const Pb__Placement *placement, uint64_t id)
{
    uint32_t count = 0;
    for (size_t i = 0; i < placement->n_parts; i++)
        count += placement->parts[i]->owner == id || placement->parts[i]->copy == id;
    return count;
}

bool draft_add_copies(struct draft *draft, Pb__Placement *placement)
{
    const Pb__Charter *charter = draft->charter;
    bool added = false;
    for (size_t i = 0; i < placement->n_parts && charter->copies > 1; i++) {
        Pb__Holders *part = placement->parts[i];
        const Pb__Member *owner = part->copy ? NULL : charter_member(charter, part->owner);
        uint64_t best = 0, best_id = 0;
        for (size_t at = 0; owner && at < charter->n_members; at++) {
            const Pb__Member *member = charter->members[at];
            uint64_t merit = (member_distance(owner, member) + 1) * 2 * MAX_MEMBERS -
                             count_holdings(placement, member->id);
            if (member != owner && !member->draining && merit > best) {
                best = merit;
                best_id = member->id;
            }
        }
        part->copy = best_id ? best_id : part->copy;
        added |= best_id != 0;
    }
    draft->changed |= added;
    return added;
}

void draft_begin_move(struct draft *draft, Pb__Placement *placement)
{
    struct arrangement even;
    arrange(draft->charter, &even);
    placement->next_id = draft->charter->epoch;
    for (size_t i = 0; i < even.count; i++)
        placement->next = (Pb__Holders **)insert(draft, (void *)placement->next, &placement->n_next,
                                                 placement->n_next,
                                                 message_clone(&even.parts[i].base), message_free);
}

void draft_commit_move(struct draft *draft, Pb__Placement *placement, const Pb__Placement *start)
{
    Pb__Placement moved = *start;
    moved.job = placement->job;
    moved.id = placement->next_id;
    moved.n_parts = placement->n_next;
    moved.parts = placement->next;
    Pb__Placement *made = message_clone(&moved.base);
    draft->changed = true;
    draft->spoilt |= !made;
    if (!made)
        return;
    draft->charter->jobs[index_of(draft->charter, placement)] = made;
    message_free(placement);
}

/* ---- Members */

static void fill_vacancies(struct draft *draft, const char *address, const Pb__Member *member)
{
    EACH_PLACEMENT(job, draft->charter) {
        for (size_t i = 0; i < job->n_parts; i++) {
            if (job->parts[i]->owner || strcmp(job->parts[i]->lost_at, address) != 0)
                continue;
            job->parts[i]->owner = member->id;
            set_text(draft, &job->parts[i]->lost_at, "");
            draft->changed = true;
        }
    }
}

static void forget_absent(struct draft *draft, const char *address)
{
    Pb__Charter *charter = draft->charter;
    for (size_t i = charter->n_absent; i-- > 0;) {
        if (strcmp(charter->absent[i], address) == 0)
            erase(draft, (void *)charter->absent, &charter->n_absent, i, free);
    }
}

static void note_new_members(struct draft *draft)
{
    const Pb__Charter *charter = draft->charter;
    draft->changed = true;
    for (size_t i = 0; i < charter->n_members; i++) {
        fill_vacancies(draft, charter->members[i]->address, charter->members[i]);
        forget_absent(draft, charter->members[i]->address);
    }
    EACH_PLACEMENT(job, charter) {
        draft_cancel_move(draft, job, NULL);
        job->failures = 0;
        set_text(draft, &job->failure, "");
    }
}

void draft_admit(struct draft *draft, const Pb__Member *member)
{
    Pb__Charter *charter = draft->charter;
    charter->members =
        (Pb__Member **)insert(draft, (void *)charter->members, &charter->n_members,
                              charter->n_members, message_clone(&member->base), message_free);
    note_new_members(draft);
}

void draft_drain(struct draft *draft, uint64_t id, bool draining)
{
    charter_member(draft->charter, id)->draining = draining;
    note_new_members(draft);
}

void draft_dismiss(struct draft *draft, uint64_t id, bool expected)
{
    Pb__Charter *charter = draft->charter;
    size_t at = 0;
    while (charter->members[at]->id != id)
        at++;
    const char *address = charter->members[at]->address;
    EACH_PLACEMENT(job, charter) {
        for (size_t i = 0; i < job->n_parts; i++) {
            Pb__Holders *part = job->parts[i];
            if (part->owner != id && part->copy != id)
                continue;
            part->owner = part->owner == id ? part->copy : part->owner;
            part->copy = 0;
            if (!part->owner)
                set_text(draft, &part->lost_at, address);
        }
    }
    forget_absent(draft, address);
    if (expected && charter->n_absent == MAX_MEMBERS)
        erase(draft, (void *)charter->absent, &charter->n_absent, 0, free);
    if (expected)
        charter->absent = (char **)insert(draft, (void *)charter->absent, &charter->n_absent,
                                          charter->n_absent, strdup(address), free);
    erase(draft, (void *)charter->members, &charter->n_members, at, message_free);
    note_new_members(draft);
}

void draft_excuse(struct draft *draft, uint64_t id)
{
    Pb__Charter *charter = draft->charter;
    uint64_t *longer = reallocarray(charter->departed, charter->n_departed + 1, sizeof id);
    draft->spoilt |= !longer;
    if (!longer)
        return;
    longer[charter->n_departed++] = id;
    charter->departed = longer;
}

void draft_forsake(struct draft *draft, const char *address)
{
    const Pb__Charter *charter = draft->charter;
    size_t at = 0;
    while (at + 1 < charter->n_members && charter->members[at]->draining)
        at++;
    fill_vacancies(draft, address, charter->members[at]);
}

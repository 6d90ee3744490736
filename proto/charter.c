#include "proto/charter.h"

#include <stdlib.h>
#include <string.h>

#include "proto/address.h"
#include "proto/job_name.h"
#include "proto/point.h"
#include "proto/table.h"

void charter_found(Pb__Charter *charter, uint32_t copies)
{
    charter->epoch = 1;
    charter->copies = copies;
    charter->asleep = copies < 2;
    for (size_t i = 0; i < charter->n_members; i++)
        charter->set = key_hash((int64_t)(charter->set + charter->members[i]->id));
    charter->set |= 1;
}

Pb__Member *charter_member(const Pb__Charter *charter, uint64_t id)
{
    for (size_t i = 0; i < charter->n_members; i++) {
        if (charter->members[i]->id == id)
            return charter->members[i];
    }
    return NULL;
}

static int compare_name(const void *name, const void *placement)
{
    return strcmp(name, (*(Pb__Placement *const *)placement)->job);
}

Pb__Placement *charter_job(const Pb__Charter *charter, const char *name)
{
    Pb__Placement **found =
        charter->n_jobs ? (Pb__Placement **)bsearch(name, (void *)charter->jobs, charter->n_jobs,
                                                    sizeof(Pb__Placement *), compare_name)
                        : NULL;
    return found ? *found : NULL;
}

uint32_t placement_count_exposed(const Pb__Charter *charter, const Pb__Placement *placement)
{
    uint32_t count = 0;
    for (size_t i = 0; i < placement->n_parts; i++) {
        const Pb__Holders *holders = placement->parts[i];
        count += !holders->owner || (charter->copies > 1 && !holders->copy);
    }
    return count;
}

void holders_describe_vacancy(const Pb__Holders *holders, struct error *text)
{
    error_format(text,
                 "the only copy of a part of the job was on %s, which is lost. Start psd there "
                 "again or, if it is gone for good, run 'psctl drain --lost %s' to go on from a "
                 "checkpoint",
                 holders->lost_at, holders->lost_at);
}

/* ---- Reading */

static bool is_address(const char *text)
{
    struct address address;
    struct error ignored;
    return address_parse(&address, text, &ignored) == 0 && !address.local;
}

bool member_is_sound(const Pb__Member *member)
{
    return member->id && is_address(member->address) && member->lanes > 0 &&
           member->lanes <= MAX_LANES;
}

static bool are_sound(const Pb__Charter *charter, Pb__Holders *const *parts, size_t count)
{
    bool sound = count <= MAX_MEMBERS;
    for (size_t i = 0; sound && i < count; i++) {
        const Pb__Holders *part = parts[i];
        sound = part->lanes > 0 && part->lanes <= MAX_LANES &&
                (part->owner ? charter_member(charter, part->owner) != NULL
                             : is_address(part->lost_at) && !part->copy) &&
                (!part->copy || (part->copy != part->owner && charter_member(charter, part->copy)));
    }
    return sound;
}

static bool is_sound(const Pb__Charter *charter)
{
    struct error ignored;
    bool sound = charter && charter->set && charter->epoch > 0 && charter->epoch < MAX_COUNTER &&
                 charter->copies > 0 && charter->n_members > 0 &&
                 charter->n_members <= MAX_MEMBERS && charter->n_absent <= MAX_MEMBERS &&
                 charter->n_departed <= MAX_MEMBERS && charter->n_jobs <= MAX_JOBS;
    for (size_t i = 0; sound && i < charter->n_members; i++)
        sound = member_is_sound(charter->members[i]) &&
                charter_member(charter, charter->members[i]->id) == charter->members[i];
    for (size_t i = 0; sound && i < charter->n_absent; i++)
        sound = is_address(charter->absent[i]);
    for (size_t i = 0; sound && i < charter->n_jobs; i++) {
        const Pb__Placement *job = charter->jobs[i];
        sound = job_name_check(job->job, &ignored) == 0 && job->id && job->n_parts > 0 &&
                (i == 0 || strcmp(charter->jobs[i - 1]->job, job->job) < 0) &&
                !job->next_id == !job->n_next && (!job->stamp || point_from(job->start).job) &&
                are_sound(charter, job->parts, job->n_parts) &&
                are_sound(charter, job->next, job->n_next);
    }
    return sound;
}

bool message_set_text(char **field, const char *text)
{
    char *copy = strdup(text);
    if (copy && *field != protobuf_c_empty_string)
        free(*field);
    *field = copy ? copy : *field;
    return copy != NULL;
}

static bool localize(char **address, const char *peer)
{
    char room[ADDRESS_BYTES];
    return !**address || address_seen_from(*address, peer, room) != room ||
           message_set_text(address, room);
}

Pb__Charter *charter_read(const Pb__Charter *charter, const char *peer, struct error *error)
{
    if (!is_sound(charter)) {
        error_format(error, "it sent a charter that makes no sense");
        return NULL;
    }
    Pb__Charter *copy = message_clone(&charter->base);
    bool made = copy != NULL;
    for (size_t i = 0; made && i < copy->n_members; i++)
        made = localize(&copy->members[i]->address, peer);
    for (size_t i = 0; made && i < copy->n_absent; i++)
        made = localize(&copy->absent[i], peer);
    for (size_t i = 0; made && i < copy->n_jobs; i++) {
        for (size_t part = 0; made && part < copy->jobs[i]->n_parts; part++)
            made = localize(&copy->jobs[i]->parts[part]->lost_at, peer);
    }
    if (made)
        return copy;
    message_free(copy);
    error_format(error, "out of memory");
    return NULL;
}

Pb__Charter *route_read(const struct frame *frame, const char *peer, struct error *error)
{
    const Pb__Charter *charter = ((const Pb__Route *)frame->header)->charter;
    return charter_read(charter && charter->n_jobs == 1 && !charter->asleep ? charter : NULL, peer,
                        error);
}

bool placement_is_outdated(const Pb__Charter *charter, const Pb__Placement *placement)
{
    for (size_t i = 0; i < charter->n_members; i++) {
        bool idle = !charter->members[i]->draining;
        for (size_t part = 0; idle && part < placement->n_parts; part++)
            idle = placement->parts[part]->owner != charter->members[i]->id;
        if (idle)
            return true;
    }
    return false;
}

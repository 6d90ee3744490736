#include "psd/set/wishes.h"

#include <inttypes.h>

#define NAMED_MEMBERS 3

static bool is_admissible(const struct contact *contact)
{
    return contact->kind == CONTACT_CANDIDATE && contact->answered && !contact_is_lost(contact);
}

bool wishes_have_candidate(const struct mesh *mesh)
{
    EACH_CONTACT(contact, mesh) {
        if (is_admissible(contact))
            return true;
    }
    return false;
}

static bool is_lost(const struct mesh *mesh, uint64_t id, bool silently)
{
    const struct contact *contact = mesh_find(mesh, id);
    return contact && contact_is_lost(contact) && !(silently && contact->dead);
}

/* A job of which some part is only on lost members, one of them silent. */
static const Pb__Placement *find_dependent(const struct mesh *mesh, const Pb__Charter *charter)
{
    for (size_t i = 0; i < charter->n_jobs; i++) {
        for (size_t at = 0; at < charter->jobs[i]->n_parts; at++) {
            const Pb__Holders *part = charter->jobs[i]->parts[at];
            uint64_t other = part->copy ? part->copy : part->owner;
            if (part->owner && is_lost(mesh, part->owner, false) && is_lost(mesh, other, false) &&
                (is_lost(mesh, part->owner, true) || is_lost(mesh, other, true)))
                return charter->jobs[i];
        }
    }
    return NULL;
}

void wishes_apply(const struct mesh *mesh, struct draft *draft)
{
    const Pb__Charter *charter = draft->charter;
    bool needed = find_dependent(mesh, charter) != NULL;
    EACH_CONTACT(contact, mesh) {
        if (contact->kind != CONTACT_MEMBER ||
            !(contact->dead || (contact_is_lost(contact) && !needed)))
            continue;
        draft_dismiss(draft, contact->id, true);
        if (contact->exited)
            draft_excuse(draft, contact->id);
    }
    EACH_CONTACT(contact, mesh) {
        if (is_admissible(contact) && charter->n_members < MAX_MEMBERS)
            draft_admit(draft, contact->candidate);
    }
}

/* Returns one of them, or NULL. */
static const char *name_the_lost(const struct mesh *mesh, struct error *text, uint32_t *count)
{
    const char *address = NULL;
    EACH_CONTACT(contact, mesh) {
        if (contact->kind != CONTACT_MEMBER || !contact_is_lost(contact) || contact->proven)
            continue;
        address = address ? address : contact->address.text;
        if (++*count > NAMED_MEMBERS)
            continue;
        error_append(text, "%s%s", *count > 1 ? ", " : "", contact->address.text);
        if (contact->dead)
            error_append(text, " (%s)", "it died out of contact");
        else
            error_append(text, " (silent for %" PRIu64 " s)", contact->silent_ms / 1000);
    }
    if (*count > NAMED_MEMBERS)
        error_append(text, " and %u more", *count - NAMED_MEMBERS);
    return address;
}

void wishes_describe_trouble(const struct mesh *mesh, const Pb__Charter *charter, bool has_quorum,
                             struct error *text)
{
    const Pb__Placement *dependent = find_dependent(mesh, charter);
    uint32_t count = 0;
    text->text[0] = '\0';
    const char *address = !has_quorum || dependent ? name_the_lost(mesh, text, &count) : NULL;
    if (!address)
        return;
    if (has_quorum)
        error_append(text, ", without which the job '%s' lacks a part", dependent->job);
    else
        error_append(text,
                     ", without which this side of a set of %zu has no majority, and the other may "
                     "be going on",
                     charter->n_members);
    error_append(text,
                 ". Mend the network or, once psd is surely not running there, run 'psctl drain "
                 "--lost %s'%s",
                 address, count > 1 ? " for each" : "");
}

#include "psd/shard/survey.h"

#include <stdlib.h>

static void list_contacts(const struct set *set, Pb__SetReport *report,
                          Pb__SetReport__Contact *room)
{
    EACH_CONTACT(contact, &set->mesh) {
        if (contact->kind != CONTACT_MEMBER || report->n_contacts == MAX_MEMBERS)
            continue;
        *room = (Pb__SetReport__Contact)PB__SET_REPORT__CONTACT__INIT;
        room->member = contact->id;
        room->silent_ms = contact->silent_ms;
        room->lost = contact_is_lost(contact);
        report->contacts[report->n_contacts++] = room++;
    }
}

static void list_exposures(const struct table *table, Pb__SetReport *report,
                           Pb__SetReport__Exposure *room)
{
    uint64_t now_ms = table->env->config->now_ns() / 1000000 + 1;
    EACH_ENTRY(entry, table) {
        if (!entry->placed || !entry->exposed_ms || job_use(entry->job) != JOB_ACTIVE)
            continue;
        *room = (Pb__SetReport__Exposure)PB__SET_REPORT__EXPOSURE__INIT;
        room->job = (char *)job_name(entry->job);
        room->since_ms = now_ms - entry->exposed_ms;
        report->exposures[report->n_exposures++] = room++;
    }
}

Pb__SetReport *survey_describe(const struct posts *posts, const char *refusal)
{
    const struct set *set = posts->set;
    Pb__SetReport__Contact contacts[MAX_MEMBERS], *contact_list[MAX_MEMBERS];
    Pb__SetReport report = PB__SET_REPORT__INIT;
    Pb__SetReport__Exposure *exposures =
        calloc(posts->table->count, sizeof *exposures + sizeof(void *));
    if (!exposures)
        return NULL;
    report.contacts = contact_list;
    report.exposures = (Pb__SetReport__Exposure **)(exposures + posts->table->count);
    list_contacts(set, &report, contacts);
    list_exposures(posts->table, &report, exposures);
    report.charter = set->charter;
    report.self = set->self;
    report.trouble = (char *)set->trouble.text;
    report.refusal = (char *)refusal;
    report.take_overs = posts->take_overs;
    report.moves = posts->moves;
    EACH_REPLICA(replica, posts)
        report.copy_bytes += replica_memory_bytes(replica);
    Pb__SetReport *made = message_clone(&report.base);
    free(exposures);
    return made;
}

static bool send_report(const struct table *table, struct channel *channel, Pb__SetReport *report,
                        bool with_jobs)
{
    const Pb__Report header = PB__REPORT__INIT;
    if (!with_jobs) {
        channel_send_packed(channel, &header.base, &report->base);
        return true;
    }
    size_t size = 0;
    uint8_t *bytes = table_report(table, false, report, &size);
    if (!bytes)
        return false;
    channel_send_copy(channel, &header.base, bytes, size);
    free(bytes);
    return true;
}

const char *survey_find_weakness(const struct set *set)
{
    const Pb__Charter *charter = set_awake(set);
    if (set->joining_ms)
        return "the shard is in no set yet";
    if (set->draining || set->exiting)
        return "the shard is leaving";
    if (!charter)
        return NULL;
    EACH_CONTACT(contact, &set->mesh) {
        if (contact->kind == CONTACT_MEMBER && contact_is_lost(contact))
            return "its set waits for a member that is lost";
    }
    for (size_t i = 0; i < charter->n_jobs; i++) {
        if (placement_count_exposed(charter, charter->jobs[i]) > 0)
            return "a part of a job lacks a copy";
    }
    return NULL;
}

void survey_answer(const struct posts *posts, struct set *set, struct channel *channel,
                   const Pb__Survey *survey)
{
    struct error refusal = {""};
    if (survey->drain && !set->drained)
        set_drain(set, false, &refusal);
    else if (*survey->lost)
        set_forsake(set, survey->lost, &refusal);
    Pb__SetReport *report = survey_describe(posts, refusal.text);
    if (!report || !send_report(posts->table, channel, report, survey->with_jobs))
        channel_break(channel, "out of memory");
    message_free(report);
}

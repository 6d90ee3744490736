#include "psd/psrun/census.h"

#include <stdio.h>

#include "psd/psrun/awake.h"

#define DOUBTFUL_ROUND_MS 200
#define SOUND_ROUND_MS 1000

void census_doubt(struct census *census)
{
    probe_close(&census->probe); /* its answer could be older than the loss */
    census->sound = false;
    census->doubted_ms = census->reminded_ms = awake_ms();
    error_format(&census->trouble, "no shard answers");
}

/* Members know each other by other names than psrun does, but by the same ports. */
static bool is_lost(const struct deal *deal, const char *text)
{
    struct address address;
    bool lost = false, parsed = address_parse(&address, text, &(struct error){0}) == 0;
    for (int i = 0; parsed && i < deal->shard_count; i++)
        lost |= deal->shards[i].lost && deal->shards[i].port == address.port;
    return lost;
}

static bool is_sound(struct census *census, const Pb__SetReport *set)
{
    bool sound = true;
    error_format(&census->trouble, "%s", *set->trouble ? set->trouble : "they have yet to agree");
    for (size_t i = 0; i < set->n_contacts; i++)
        sound &= !set->contacts[i]->lost;
    for (size_t i = 0; i < set->charter->n_jobs; i++) {
        const Pb__Placement *job = set->charter->jobs[i];
        for (size_t part = 0; part < job->n_parts; part++) {
            const Pb__Holders *holders = job->parts[part];
            sound &= holders->owner != 0;
            if (!holders->owner && is_lost(census->deal, holders->lost_at))
                snprintf(census->vacancy, sizeof census->vacancy, "%s", holders->lost_at);
        }
    }
    return sound;
}

static void on_survey(struct probe *probe, const Pb__SetReport *set)
{
    struct census *census = CONTAINER_OF(probe, struct census, probe);
    bool is_member = set->charter && !set->charter->asleep;
    *census->vacancy = '\0';
    census->strangers = is_member ? 0 : census->strangers + 1;
    if (!is_member)
        return;
    census->sound = is_sound(census, set);
    if (census->sound)
        census->doubted_ms = 0;
    else if (!census->doubted_ms)
        census->doubted_ms = census->reminded_ms = awake_ms();
}

/* A set has given up a shard before any part of it is vacant, so psrun's word can split nothing. */
static void ask_next(struct census *census)
{
    census->asked = deal_next_shard(census->deal, census->asked);
    census->asked_ms = awake_ms();
    deal_address(census->deal, census->asked, census->shard.address);
    census->probe.surveyed = on_survey;
    census->probe.lost = census->vacancy;
    probe_ask(&census->probe, &census->shard);
}

int census_tick(struct census *census, struct error *error)
{
    if (!census->sound && !census->doubted_ms) /* no shard is lost */
        return 0;
    const struct settings *settings = census->shard.settings;
    uint64_t now_ms = awake_ms(), limit_ms = 3 * settings_silence_ms(settings);
    if (census->strangers >= deal_count_live_shards(census->deal))
        return error_set(error, "no shard is left with a copy of the job");
    if (!census->sound && now_ms - census->doubted_ms >= limit_ms)
        return error_set(error, "the other shards have not taken over in %g s (%s)",
                         (double)limit_ms / 1000, census->trouble.text);
    if (!census->sound && now_ms - census->reminded_ms >= REMINDER_MS) {
        census->reminded_ms = now_ms;
        log_warning(&settings->log, "waiting %.0f s more for the other shards to take over: %s",
                    (double)(census->doubted_ms + limit_ms - now_ms) / 1000, census->trouble.text);
    }
    if (!probe_is_open(&census->probe) &&
        now_ms - census->asked_ms >= (census->sound ? SOUND_ROUND_MS : DOUBTFUL_ROUND_MS))
        ask_next(census);
    return 0;
}

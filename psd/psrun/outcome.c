#include "psd/psrun/outcome.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "proto/point.h"
#include "psd/psrun/awake.h"
#include "psd/psrun/shards.h"

#define ROUND_MS 200

/* A shard's last answer. It stands while the shard is only silent, lest that discard the values. */
struct witness {
    struct probe probe;
    char unstored[MAX_JOB_NAME_BYTES + 1]; /* the first such job, or empty, */
    uint64_t unstored_id;                  /* and its id */
    bool writing;
    struct error failure;
};

static void on_answer(struct probe *probe, Pb__ShardReport *const *reports, size_t count)
{
    struct witness *witness = CONTAINER_OF(probe, struct witness, probe);
    *witness = (struct witness){.probe = *probe};
    for (size_t i = count; i-- > 0;) {
        const Pb__ShardReport *job = reports[i];
        if (job->unstored) {
            snprintf(witness->unstored, sizeof witness->unstored, "%s", job->name);
            witness->unstored_id = point_from(job->point).job;
        }
        witness->writing |= job->phase == PB__PHASE__ENDED && !job->unstored;
        if (*job->checkpoint_failure)
            error_format(&witness->failure, "%s", job->checkpoint_failure);
    }
}

int outcome_init(struct outcome *outcome, struct error *error)
{
    outcome->witnesses = calloc(MAX_SHARDS, sizeof *outcome->witnesses);
    return outcome->witnesses ? 0 : error_set(error, "out of memory");
}

static void begin_round(struct outcome *outcome)
{
    outcome->in_round = true;
    outcome->round_ms = awake_ms();
    for (int i = 0; i < outcome->deal->shard_count; i++) {
        struct probe_target shard = {outcome->net, outcome->settings, outcome->place->trust.secret,
                                     ""};
        if (outcome->deal->shards[i].lost)
            continue;
        deal_address(outcome->deal, i, shard.address);
        outcome->witnesses[i].probe.answered = on_answer;
        probe_ask(&outcome->witnesses[i].probe, &shard);
    }
}

static void end_round(struct outcome *outcome)
{
    outcome->in_round = outcome->writing = false;
    outcome->unstored = NULL;
    *outcome->failure.text = '\0';
    for (int i = 0; i < outcome->deal->shard_count; i++) {
        const struct witness *witness = &outcome->witnesses[i];
        if (witness->probe.refused || outcome->deal->shards[i].lost)
            continue;
        if (*witness->unstored && !outcome->unstored)
            outcome->unstored = witness;
        outcome->writing |= witness->writing;
        if (*witness->failure.text && !*outcome->failure.text)
            error_format(&outcome->failure, "the last checkpoint of shard %d failed: %s", i,
                         witness->failure.text);
    }
    if (outcome->unstored && !*outcome->failure.text)
        error_format(&outcome->failure, "no worker has stored the final values");
}

/* True when a round has just ended. */
static bool advance_round(struct outcome *outcome)
{
    if (!outcome->in_round) {
        if (!outcome->round_ms || awake_ms() - outcome->round_ms >= ROUND_MS)
            begin_round(outcome);
        return false;
    }
    bool open = false;
    for (int i = 0; i < outcome->deal->shard_count; i++)
        open |= !outcome->deal->shards[i].lost && probe_is_open(&outcome->witnesses[i].probe);
    if (!open)
        end_round(outcome);
    return !open;
}

/* The jobs of one program must not be exported to one file. */
static void remind(struct outcome *outcome)
{
    if (outcome->reminded_ms && awake_ms() - outcome->reminded_ms < REMINDER_MS)
        return;
    outcome->reminded_ms = awake_ms();
    json_t *servers = deal_servers(outcome->deal, outcome->deal->chief);
    const char *list = servers ? json_string_value(servers) : "LIST";
    const char *job = outcome->unstored->unstored;
    char id[20] = "";
    if (strcmp(job, outcome->settings->job) != 0)
        snprintf(id, sizeof id, "-%016" PRIx64, outcome->unstored->unstored_id);
    log_warning(&outcome->settings->log,
                "the job's final values are not stored, so its shards stay. A signal to psrun "
                "discards them. To save them, run on %s: psctl export model%s.safetensors%s",
                outcome->place->host, id, shards_psctl_flags(&outcome->place->trust, list, job));
    json_decref(servers);
}

bool outcome_tick(struct outcome *outcome, bool needed, bool hurried)
{
    if (!outcome->began_ms)
        outcome->began_ms = awake_ms();
    if (!advance_round(outcome))
        return false;
    if (hurried)
        return true;
    if (outcome->unstored && needed) {
        outcome->began_ms = awake_ms();
        remind(outcome);
        return false;
    }
    return !outcome->writing ||
           awake_ms() - outcome->began_ms >= outcome->settings->step_timeout_ms;
}

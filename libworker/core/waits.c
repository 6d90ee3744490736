#include "libworker/core/waits.h"

#include <inttypes.h>

#define NAMED_SHARDS 4

void waits_begin(struct waits *waits, int64_t variable, uint64_t now_ms)
{
    const struct steps *steps = waits->transfers->steps;
    const struct requests *requests = steps->requests;
    waits->several |= waits->active && waits->variable != variable;
    if (!waits->active) {
        waits->since_ms = waits->reminded_ms = now_ms;
        bool for_token = variable < 0 && requests->now.asked && !requests->now.has_last &&
                         steps->caller == CALLER_BETWEEN;
        span_begin(waits->config->tracer, &waits->span, for_token ? SPAN_TOKEN_WAIT : SPAN_WAIT,
                   requests->token.step, (uint32_t)variable);
    }
    waits->active = true;
    waits->variable = variable;
    chunks_await(waits->chunks, waits->several ? -1 : variable);
}

void waits_end(struct waits *waits, int64_t variable)
{
    waits->active &= waits->variable != variable;
    if (!waits->active)
        span_end(waits->config->tracer, &waits->span, NULL);
}

static void remind_of_connections(const struct controls *controls, uint64_t seconds)
{
    uint32_t named = 0;
    for (uint32_t i = 0; i < controls->shards.count && named < NAMED_SHARDS; i++) {
        const struct control *control = &controls->listed[i];
        if (control->remote.welcomed)
            continue;
        const struct channel *channel = control->remote.channel;
        const char *so_far = channel && channel->dialling ? channel->dialling : "no answer yet";
        log_info(controls->config->log, "waiting for %s%s (%" PRIu64 " s): %s",
                 control->remote.resuming ? "a copy to take over from " : "",
                 control->remote.address.text, seconds,
                 control->trouble.text[0] ? control->trouble.text : so_far);
        named++;
    }
    for (uint32_t i = 0; i < controls->shards.count && controls->routing->route; i++) {
        const struct control *control = &controls->listed[i];
        if (control->remote.welcomed && control->awaited.text[0]) {
            log_info(controls->config->log, "%s waits for %s", control->remote.address.text,
                     control->awaited.text);
            break;
        }
    }
}

static const struct control *first_expected(const struct links *links)
{
    for (uint32_t i = 0; i < links->controls->shards.count; i++) {
        if (links->controls->listed[i].expected)
            return &links->controls->listed[i];
    }
    for (uint32_t i = 0; i < links->count; i++) {
        if (!links->all[i].linked)
            return links->all[i].control;
    }
    return controls_shard(links->controls, 0);
}

/* The first chunk whose value or state is on its way: of the variable that the caller waits for, or
 * else of any. */
static uint32_t first_awaited(const struct waits *waits)
{
    const struct layout *layout = waits->config->layout;
    if (waits->variable >= layout->variable_count) /* a table */
        return NO_CHUNK;
    bool any = waits->variable < 0,
         transfers = !any && waits->transfers->by_variable[waits->variable];
    for (uint32_t i = any ? 0 : layout->variables[waits->variable].first_chunk;
         waits->chunks->by_link && i < layout->chunk_count; i++) {
        const struct chunk_state *state = &waits->chunks->states[i];
        if (state->missing || (transfers && state->asked_state))
            return i;
    }
    return NO_CHUNK;
}

static const char *describe_phase(const struct membership *member)
{
    switch (member->phase) {
    case PHASE_CLAIMING:
        return "its turn to join";
    case PHASE_FETCHING:
    case PHASE_RESETTING:
    case PHASE_SEEDING:
        return "the job to be loaded";
    case PHASE_RUNNING:
        return member->config->observer ? "the job to move on" : "a token";
    case PHASE_LEAVING:
        return "the job's end to be recorded";
    default:
        return "an answer";
    }
}

static void remind_of_shard(const struct waits *waits, uint64_t seconds)
{
    const struct joining *joining = waits->joining;
    const struct control *control = first_expected(joining->links);
    uint32_t number = first_awaited(waits);
    struct error what, why = {""};
    error_format(&what, "%s", describe_phase(joining->member));
    const Pb__Call *call = calls_awaited(waits->transfers->steps->calls);
    if (call)
        error_format(&what, "%s", call_describe(call).text);
    if (number != NO_CHUNK) {
        const struct chunk *chunk = &waits->config->layout->chunks[number];
        control = controls_shard(joining->controls, chunk->shard);
        error_format(&what, "%s'%s'",
                     waits->chunks->states[number].missing ? "" : "the optimizer state of ",
                     spec_name(waits->config->spec, chunk->variable));
    }
    uint32_t link;
    const struct errand *errand = errands_awaited(waits->transfers->steps->errands, &link);
    if (errand) {
        control = joining->links->all[link].control;
        error_format(&what, "rows of '%s'", waits->config->spec->tables[errand->set->table]->name);
    }
    const struct remote *remote = &control->remote;
    uint64_t silent_ms = remote->channel ? remote->channel->silent_ms : 0;
    if (silent_ms >= 2 * (uint64_t)heartbeat_ms(remote->timeout_ms))
        error_format(&why, " has been silent for %" PRIu64 " s", silent_ms / 1000);
    else if (control->awaited.text[0])
        error_format(&why, " waits for %s", control->awaited.text);
    log_info(waits->config->log, "waiting for %s (%" PRIu64 " s): shard %u at %s%s", what.text,
             seconds, remote->index, remote->address.text, why.text[0] ? why.text : " is alive");
}

void waits_remind(struct waits *waits, uint64_t now_ms)
{
    const struct joining *joining = waits->joining;
    enum phase phase = joining->member->phase;
    if (!waits->active || phase == PHASE_DORMANT || phase == PHASE_CLOSED)
        return;
    /* A wait for other workers to start is explained at once. */
    bool early = waits->reminded_ms == waits->since_ms && joining->requests->token.world == 0 &&
                 !waits->config->seat.world && phase == PHASE_RUNNING &&
                 controls_shard(joining->controls, 0)->awaited.text[0];
    if (!early && now_ms - waits->reminded_ms < REMINDER_MS)
        return;
    waits->reminded_ms = now_ms;
    uint64_t seconds = (now_ms - waits->since_ms) / 1000;
    if ((phase == PHASE_CONNECTING || joining->controls->resuming > 0) &&
        !shard_set_is_whole(&joining->controls->shards))
        remind_of_connections(joining->controls, seconds);
    else if (phase <= PHASE_PAUSED && now_ms < joining->resume_ms + REMINDER_MS &&
             joining->plan.reason.text[0])
        log_info(waits->config->log, "waiting (%" PRIu64 " s) for %s", seconds,
                 joining->plan.reason.text);
    else
        remind_of_shard(waits, seconds);
}

/* Nobody waits in silence: while the training loop waits, the log says for what, every few seconds.
 */
#include "libworker/core/client_state.h"

#define NAMED_SHARDS 4

static void remind_of_connections(const struct client *client, uint64_t seconds)
{
    uint32_t named = 0;
    for (uint32_t i = 0; i < client->shards.count && named < NAMED_SHARDS; i++) {
        const struct control *control = &client->controls[i];
        if (control->remote.welcomed)
            continue;
        const struct channel *channel = control->remote.channel;
        const char *so_far = channel && channel->dialling ? channel->dialling : "no answer yet";
        log_info(client->log, "waiting for %s (%" PRIu64 " s): %s", control->remote.address.text,
                 seconds, control->trouble.text[0] ? control->trouble.text : so_far);
        named++;
    }
}

static const struct control *first_expected(const struct client *client)
{
    for (uint32_t i = 0; i < client->shards.count; i++) {
        if (client->controls[i].expected)
            return &client->controls[i];
    }
    for (uint32_t i = 0; i < client->member.link_count; i++) {
        if (!client->member.links[i].linked)
            return client->member.links[i].control;
    }
    return client_shard(client, 0);
}

/* Of the variable that the caller waits for, or else of any. */
static const struct chunk *first_missing(const struct client *client)
{
    const struct layout *layout = client->layout;
    uint32_t first =
        client->wait.variable < 0 ? 0 : layout->variables[client->wait.variable].first_chunk;
    for (uint32_t i = first; client->member.missing > 0 && i < layout->chunk_count; i++) {
        if (client->chunks[i].missing)
            return &layout->chunks[i];
    }
    return NULL;
}

/* Of the variable that the caller waits for. */
static const struct chunk *first_asked_state(const struct client *client)
{
    if (client->wait.variable < 0 || !client->variables[client->wait.variable].transfer)
        return NULL;
    const struct extent *extent = &client->layout->variables[client->wait.variable];
    for (uint32_t i = 0; i < extent->chunk_count; i++) {
        if (client->chunks[extent->first_chunk + i].asked_state)
            return &client->layout->chunks[extent->first_chunk + i];
    }
    return NULL;
}

static const char *describe_phase(const struct client *client)
{
    switch (client->phase) {
    case PHASE_CLAIMING:
        return "its turn to join";
    case PHASE_FETCHING:
    case PHASE_RESETTING:
    case PHASE_SEEDING:
        return "the job to be loaded";
    case PHASE_RUNNING:
        return client->config.observer ? "the job to move on" : "a token";
    case PHASE_LEAVING:
        return "the job's end to be recorded";
    default:
        return "an answer";
    }
}

static void remind_of_shard(const struct client *client, uint64_t seconds)
{
    const struct chunk *asked = first_asked_state(client);
    const struct chunk *chunk = asked ? asked : first_missing(client);
    const struct control *control =
        chunk ? client_shard(client, chunk->shard) : first_expected(client);
    struct error what, why = {""};
    if (chunk)
        error_format(&what, "%s'%s'", asked ? "the optimizer state of " : "",
                     client->config.spec->variables[chunk->variable]->name);
    else
        error_format(&what, "%s", describe_phase(client));
    if (control->silent_ms >= 2 * (uint64_t)heartbeat_ms(control->remote.timeout_ms))
        error_format(&why, " has been silent for %" PRIu64 " s", control->silent_ms / 1000);
    else if (control->awaited.text[0])
        error_format(&why, " waits for %s", control->awaited.text);
    log_info(client->log, "waiting for %s (%" PRIu64 " s): shard %u at %s%s", what.text, seconds,
             control->remote.index, control->remote.address.text,
             why.text[0] ? why.text : " is alive");
}

void waits_remind(struct client *client)
{
    struct wait *wait = &client->wait;
    if (!wait->active || client->phase == PHASE_DORMANT || client->phase == PHASE_CLOSED)
        return;
    /* A wait for other workers to start is explained at once. */
    bool early = wait->reminded_ms == wait->since_ms && client->token.world == 0 &&
                 client->phase == PHASE_RUNNING && client_shard(client, 0)->awaited.text[0];
    if (!early && client->now_ms - wait->reminded_ms < REMINDER_MS)
        return;
    wait->reminded_ms = client->now_ms;
    uint64_t seconds = (client->now_ms - wait->since_ms) / 1000;
    bool planning = client->phase >= PHASE_CLAIMING && client->phase <= PHASE_PAUSED;
    if (client->phase == PHASE_CONNECTING)
        remind_of_connections(client, seconds);
    else if (planning && client->now_ms < client->resume_ms + REMINDER_MS &&
             client->plan.reason.text[0])
        log_info(client->log, "waiting (%" PRIu64 " s) for %s", seconds, client->plan.reason.text);
    else
        remind_of_shard(client, seconds);
}

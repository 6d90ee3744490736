#include "libworker/core/spares.h"

#include <stdlib.h>
#include <string.h>

#include "libworker/core/transports.h"

struct spare {
    struct channel *channel; /* NULL once it is taken or lost */
    char peer[sizeof((struct channel){0}).peer];
};

static int receive(void *owner UNUSED, const struct frame *frame, struct error *error)
{
    return frame_unexpected(frame, error);
}

static void lose(void *owner, enum loss loss UNUSED, const char *reason UNUSED)
{
    ((struct spare *)owner)->channel = NULL;
}

/* 0 while it has not told. */
static uint32_t lanes_of(const struct remote *shard)
{
    if (!shard->channel)
        return 0;
    return shard->welcomed ? shard->lanes : channel_lanes(shard->channel);
}

static uint32_t wanted_of(const struct remote *shard)
{
    return shard->channel->round_trip_us >= LONG_TRIP_US ? lanes_of(shard) : 0;
}

static void dial(struct spares *spares, const struct remote *shard)
{
    static const struct channel_handler handler = {.receive = receive, .lost = lose};
    const struct client_config *config = spares->controls->config;
    struct spare *spare = &spares->all[spares->count++];
    struct address address;
    link_transports[LINK_TCP].locate(shard, &address);
    memcpy(spare->peer, shard->channel->peer, sizeof spare->peer);
    spare->channel = config->host->dial(config->host, &address, DIAL_PAYLOADS);
    if (spare->channel)
        channel_start(spare->channel, SIDE_CLIENT, config->secret, &handler, spare);
}

void spares_poll(struct spares *spares)
{
    const struct shard_set *shards = &spares->controls->shards;
    enum phase phase = spares->controls->member->phase;
    if (spares->all && phase > PHASE_LOADING)
        spares_close(spares);
    if (spares->all || phase > PHASE_ATTACHING || phase == PHASE_PAUSED)
        return;
    uint32_t count = 0;
    for (uint32_t i = 0; i < shards->count; i++) {
        if (lanes_of(shards->listed[i]) == 0)
            return;
        count += wanted_of(shards->listed[i]);
    }
    spares->all = calloc(count + 1, sizeof *spares->all);
    for (uint32_t i = 0; spares->all && i < shards->count; i++) {
        for (uint32_t lane = 0; lane < wanted_of(shards->listed[i]); lane++)
            dial(spares, shards->listed[i]);
    }
}

void spares_tick(struct spares *spares, uint64_t awake_ms)
{
    spares->age_ms += spares->all ? awake_ms : 0;
    if (spares->age_ms >= HANDSHAKE_TIMEOUT_MS / 2)
        spares_close(spares);
}

struct channel *spares_take(struct spares *spares, const struct remote *shard,
                            const struct channel_handler *handler, void *owner)
{
    for (uint32_t i = 0; i < spares->count; i++) {
        struct channel *channel = spares->all[i].channel;
        if (channel && strcmp(spares->all[i].peer, shard->channel->peer) == 0) {
            spares->all[i].channel = NULL;
            channel_hand_on(channel, handler, owner);
            return channel;
        }
    }
    return NULL;
}

void spares_close(struct spares *spares)
{
    for (uint32_t i = 0; spares->all && i < spares->count; i++) {
        if (spares->all[i].channel)
            channel_close(spares->all[i].channel);
    }
    free(spares->all);
    *spares = (struct spares){.controls = spares->controls};
}

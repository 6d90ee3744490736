#include "psd/shard/guests.h"

#include <stdlib.h>

#define MAX_LINES 10 /* in a tick; a flood of strangers must not fill the disk */

struct guest {
    struct guests *guests;
    TAILQ_ENTRY(guest) link;
    struct channel *channel;
    uint64_t age_ms;
    bool answered;
};

void guests_init(struct guests *guests)
{
    TAILQ_INIT(&guests->waiting);
}

void guests_log(struct guests *guests, const char *peer, const char *reason, bool repeats)
{
    uint64_t now_ms = guests->env->clock->now_ms;
    if (repeats && now_ms < guests->quiet_until_ms)
        return;
    if (repeats)
        guests->quiet_until_ms = now_ms + REMINDER_MS;
    log_line(guests->env->log, guests->logged++ < MAX_LINES ? LOG_WARNING : LOG_DEBUG,
             "closed the connection from %s: %s", peer, reason);
}

/* Returns its channel. */
static struct channel *see_off(struct guests *guests, struct guest *guest)
{
    struct channel *channel = guest->channel;
    TAILQ_REMOVE(&guests->waiting, guest, link);
    budget_count_connections(guests->env->budget, -1);
    free(guest);
    return channel;
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct guest *guest = owner;
    struct guests *guests = guest->guests;
    /* A Status may have gone right behind an Open that was sent elsewhere. */
    if (guest->answered && (frame->type == MESSAGE_HEARTBEAT || frame->type == MESSAGE_STATUS)) {
        guest->age_ms = 0;
        return 0;
    }
    switch (guests->screen(guests, guest->channel, frame)) {
    case RECEPTION_TAKEN:
        return guests->arrived(guests, see_off(guests, guest), frame, error);
    case RECEPTION_WAITS:
        return FRAME_LATER;
    case RECEPTION_ANSWERED:
        guest->answered = true;
        guest->age_ms = 0;
        return 0;
    default:
        return frame_unexpected(frame, error);
    }
}

void guests_resume(struct guests *guests)
{
    for (struct guest *guest = TAILQ_FIRST(&guests->waiting); guest;
         guest = TAILQ_NEXT(guest, link))
        channel_resume(guest->channel);
}

static void on_lost(void *owner, enum loss loss, const char *reason)
{
    struct guest *guest = owner;
    if (loss != LOSS_BROKEN)
        guests_log(guest->guests, guest->channel->peer, reason, loss == LOSS_SECRET);
    see_off(guest->guests, guest);
}

/* Strangers must not keep workers out, so the one that has waited longest gives way. */
static bool make_room(struct guests *guests)
{
    if (TAILQ_EMPTY(&guests->waiting))
        return false;
    struct channel *channel = see_off(guests, TAILQ_FIRST(&guests->waiting));
    guests_log(guests, channel->peer, "there are more connections than ulimit -n allows", false);
    channel_refuse(channel, false, "psd has more connections than its ulimit -n allows");
    return true;
}

void guests_accept(struct guests *guests, struct channel *channel)
{
    static const struct channel_handler handler = {.receive = receive, .lost = on_lost};
    struct budget *budget = guests->env->budget;
    bool full = budget->connections >= budget->max_connections && !make_room(guests);
    struct guest *guest = full ? NULL : malloc(sizeof *guest);
    if (!guest) {
        channel_refuse(channel, false, "psd has no room for more than its %u connections%s",
                       budget->connections, full ? "; raise its ulimit -n" : "");
        return;
    }
    *guest = (struct guest){guests, .channel = channel};
    TAILQ_INSERT_TAIL(&guests->waiting, guest, link);
    budget_count_connections(budget, 1);
    channel_start(channel, SIDE_SERVER, guests->env->config->secret, &handler, guest);
    channel_tell_lanes(channel, guests->env->config->lane_count);
}

void guests_tick(struct guests *guests, uint64_t awake_ms)
{
    guests->logged = 0;
    for (struct guest *guest = TAILQ_FIRST(&guests->waiting), *next = NULL; guest; guest = next) {
        next = TAILQ_NEXT(guest, link);
        guest->age_ms += awake_ms;
        uint64_t limit_ms =
            max_u64(HANDSHAKE_TIMEOUT_MS, guest->answered ? guests->env->config->timeout_ms : 0);
        if (guest->age_ms < limit_ms)
            continue;
        struct error reason;
        error_format(&reason,
                     guest->channel->paused ? "there was no place for it in %d s"
                     : guest->answered      ? "it was silent for %d s"
                                            : "it did not finish its handshake in %d s",
                     (int)(limit_ms / 1000));
        guests_log(guests, guest->channel->peer, reason.text, false);
        channel_refuse(see_off(guests, guest), false, "psd dropped this client: %s", reason.text);
    }
}

void guests_drop_all(struct guests *guests, const char *reason)
{
    for (struct guest *guest = TAILQ_FIRST(&guests->waiting), *next = NULL; guest; guest = next) {
        next = TAILQ_NEXT(guest, link);
        channel_refuse(see_off(guests, guest), false, "%s", reason);
    }
}

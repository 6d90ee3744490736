#include "libworker/core/links.h"

static const struct channel_handler handler;

/* ---- Frames */

static struct payload *empty(struct payload *payload)
{
    payload->gather.count = payload->gather.size = payload->encoded_bytes = 0;
    return payload;
}

static void send_next(void *owner)
{
    struct link *link = owner;
    const struct carried *all = link->set->carried, *sender = link->sender;
    if (sender && sender->traffic->sent)
        sender->traffic->sent(sender->owner, &link->out);
    span_end(link->set->config->tracer, &link->out.span, &link->control->remote);
    link->sender = NULL;
    for (sender = all; link->linked && !link->sender && sender < all + TRAFFIC_KINDS; sender++)
        link->sender =
            sender->traffic->send(sender->owner, link, empty(&link->out)) ? sender : NULL;
}

static const struct carried *find_receiver(const struct link *link, const struct frame *frame)
{
    for (size_t i = 0; i < TRAFFIC_KINDS && link->linked; i++) {
        if (link->set->carried[i].traffic->answer == frame->type)
            return &link->set->carried[i];
    }
    return NULL;
}

static int expect(struct link *link, const struct frame *frame, struct error *error)
{
    const struct carried *receiver = find_receiver(link, frame);
    if (!receiver)
        return frame_unexpected(frame, error);
    if (receiver->traffic->expect(receiver->owner, link, frame->header, empty(&link->in), error) <
        0)
        return -1;
    if (frame->payload_size != link->in.gather.size)
        return error_set(error, "it sent %zu bytes for chunks of %zu", frame->payload_size,
                         link->in.gather.size);
    return 0;
}

static void *route(void *owner, const struct frame *frame, struct error *error)
{
    struct link *link = owner;
    return expect(link, frame, error) < 0 ? NULL : channel_scatter(link->channel, &link->in.gather);
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct link *link = owner;
    if (frame->type == MESSAGE_LINKED && !link->linked) {
        if (link->transport->shares && !((const Pb__Linked *)frame->header)->mapped)
            link->transport = &link_transports[LINK_TCP];
        link->linked = true;
        link->set->linked++;
        link->set->with_payloads += !link->transport->shares;
        link->set->round_trip_us =
            (uint32_t)max_u64(link->set->round_trip_us, link->channel->round_trip_us);
        link->set->shared_shards += link->transport->shares && link->lane == 0;
        return 0;
    }
    if (frame->type == MESSAGE_HEARTBEAT && link->linked) {
        link->unheard_ms = ((const Pb__Heartbeat *)frame->header)->unheard_ms;
        return 0;
    }
    if ((frame->type == MESSAGE_GONE || frame->type == MESSAGE_DISCORD) && link->linked) {
        link->set->controls->hooks.news(link->set->controls->hooks.owner, frame);
        return 0;
    }
    if (frame->payload_size == 0 && expect(link, frame, error) < 0)
        return -1;
    const struct carried *receiver = find_receiver(link, frame);
    receiver->traffic->receive(receiver->owner, link, frame->header, empty(&link->in));
    span_end(link->set->config->tracer, &link->in.span, &link->control->remote);
    return 0;
}

void links_note_news(struct links *links, uint32_t number)
{
    bitset_add(&links->with_news, number);
    links->config->host->needs_poll = true;
}

void links_wake(struct links *links)
{
    while (links->with_news.count > 0) {
        struct channel *channel = links->all[bitset_pop(&links->with_news)].channel;
        if (channel)
            channel_wake(channel);
    }
}

/* ---- Connecting */

static void introduce(void *owner)
{
    struct link *link = owner;
    Pb__Link message = PB__LINK__INIT;
    message.stamp = link->set->controls->member->stamp;
    message.worker = link->set->controls->member->worker;
    message.lane = link->lane;
    channel_send(link->channel, &message.base);
}

/* By that transport, or the next that reaches the shard. */
static bool dial(struct link *link, const struct link_transport *transport)
{
    const struct client_config *config = link->set->config;
    struct address address;
    while (!transport->locate(&link->control->remote, &address))
        transport++;
    link->transport = transport;
    if (transport == &link_transports[LINK_TCP] &&
        (link->channel = spares_take(&link->set->spares, &link->control->remote, &handler, link))) {
        if (channel_is_open(link->channel))
            introduce(link);
        return true;
    }
    link->channel =
        config->host->dial(config->host, &address, transport->shares ? DIAL_SHARED : DIAL_PAYLOADS);
    if (link->channel)
        channel_start(link->channel, SIDE_CLIENT, config->secret, &handler, link);
    return link->channel != NULL;
}

static void lose(void *owner, enum loss loss UNUSED, const char *reason)
{
    struct link *link = owner;
    const struct controls *controls = link->set->controls;
    link->channel = NULL;
    if (!link->linked && link->transport != &link_transports[LINK_TCP]) {
        log_debug(controls->config->log, "no shared memory with %s (%s); using TCP",
                  link->control->remote.address.text, reason);
        if (!dial(link, link->transport + 1))
            controls->hooks.failed(controls->hooks.owner, LW_ENOMEM, "out of memory");
    } else if (controls->member->phase != PHASE_LEAVING) {
        controls->hooks.lost(controls->hooks.owner, link->control, reason);
    }
}

static const struct channel_handler handler = {
    .opened = introduce,
    .route = route,
    .receive = receive,
    .drained = send_next,
    .lost = lose,
};

void links_tick(struct links *links, uint64_t awake_ms)
{
    const struct connection_hooks *hooks = &links->controls->hooks;
    spares_tick(&links->spares, awake_ms);
    links->linking_ms += links->linked < links->count ? awake_ms : 0;
    for (uint32_t i = 0; i < links->count; i++) {
        struct link *link = &links->all[i];
        uint64_t limit_ms = data_timeout_ms(link->control->remote.timeout_ms);
        if (!link->linked || !link->channel) {
            if (!link->linked && links->linking_ms >= HANDSHAKE_TIMEOUT_MS)
                hooks->lost(hooks->owner, link->control, "a data connection got no answer");
        } else if (channel_count_silence(link->channel, awake_ms, link->control->busy) >=
                   limit_ms) {
            struct error reason;
            error_format(&reason, "a data connection was silent for %g s", (double)limit_ms / 1000);
            channel_lose(link->channel, LOSS_BROKEN, reason.text);
        } else if (channel_is_drained(link->channel)) {
            channel_send(link->channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
        }
    }
}

uint32_t links_first_of(const struct links *links, const struct control *control)
{
    return links->firsts[control - links->controls->listed];
}

enum links_state links_state(const struct links *links)
{
    enum links_state state = LINKS_IDLE;
    for (uint32_t i = 0; i < links->count; i++) {
        const struct link *link = &links->all[i];
        uint64_t silent_ms =
            link->channel ? max_u64(link->channel->silent_ms, link->unheard_ms) : 0;
        if ((link->channel && link->sender) ||
            silent_ms > 2 * (uint64_t)heartbeat_ms(link->control->remote.timeout_ms))
            return LINKS_HELD_UP;
        state = silent_ms > 0 ? LINKS_DOUBTFUL : state;
    }
    return state;
}

static bool add_link(struct links *links, const struct control *control, uint32_t lane)
{
    const struct client_config *config = links->config;
    struct link *link = &links->all[links->count];
    *link = (struct link){.set = links, .control = control, .number = links->count++, .lane = lane};
    if (!wires[config->spec->wire].exact &&
        !((link->out.encoded = malloc(config->layout->frame_bytes)) &&
          (link->in.encoded = malloc(config->layout->frame_bytes))))
        return false;
    return dial(link, &link_transports[config->tcp_only ? LINK_TCP : 0]);
}

bool links_open(struct links *links)
{
    const struct controls *controls = links->controls;
    uint32_t count = 1;
    for (uint32_t i = 0; i < controls->shards.count; i++)
        count += controls->listed[i].remote.lanes;
    links->with_payloads = links->round_trip_us = 0;
    links->all = calloc(count, sizeof *links->all);
    links->firsts = calloc(controls->shards.count + 1, sizeof *links->firsts);
    bool made = links->all && links->firsts && bitset_init(&links->with_news, count);
    for (uint32_t i = 0; made && i < controls->shards.count; i++) {
        links->firsts[i] = links->count;
        for (uint32_t lane = 0; made && lane < controls->listed[i].remote.lanes; lane++)
            made = add_link(links, &controls->listed[i], lane);
    }
    spares_close(&links->spares);
    for (size_t i = TRAFFIC_KINDS; i-- > 0;) {
        const struct carried *each = &links->carried[i];
        made = made && (!each->traffic->open || each->traffic->open(each->owner));
    }
    return made;
}

void links_close(struct links *links)
{
    spares_close(&links->spares);
    for (uint32_t i = 0; i < links->count; i++) {
        if (links->all[i].channel)
            channel_close(links->all[i].channel);
        free(links->all[i].out.encoded);
        free(links->all[i].in.encoded);
    }
    for (size_t i = 0; i < TRAFFIC_KINDS && links->all; i++)
        links->carried[i].traffic->close(links->carried[i].owner);
    free(links->all);
    free(links->firsts);
    bitset_free(&links->with_news);
    links->all = NULL;
    links->firsts = NULL;
    links->linking_ms = links->count = links->linked = links->shared_shards = 0;
}

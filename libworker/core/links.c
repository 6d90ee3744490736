#include "libworker/core/links.h"

#include <string.h>

static const struct channel_handler handler;

/* ---- Frames */

static struct payload *empty(struct payload *payload)
{
    payload->gather.count = payload->gather.size = payload->encoded_bytes = 0;
    return payload;
}

static bool carries(const struct link *link, const struct carried *carried)
{
    return !link->twin || carried->traffic->answer == MESSAGE_VALUES;
}

/* A join's pulls go right behind Link, unless the shard has yet to say whether it maps the arenas.
 */
static bool may_send(const struct link *link)
{
    return link->linked ||
           (link->set->controls->member->phase == PHASE_LOADING && !link->transport->shares);
}

static void send_next(void *owner)
{
    struct link *link = owner;
    const struct carried *all = link->set->carried, *sender = link->sender;
    if (sender && sender->traffic->sent)
        sender->traffic->sent(sender->owner, &link->out);
    span_end(link->set->config->tracer, &link->out.span, &link->control->remote);
    link->sender = NULL;
    for (sender = all; may_send(link) && !link->sender && sender < all + TRAFFIC_KINDS; sender++) {
        if (carries(link, sender) && sender->traffic->send(sender->owner, link, empty(&link->out)))
            link->sender = sender;
    }
}

static const struct carried *find_receiver(const struct link *link, const struct frame *frame)
{
    for (size_t i = 0; i < TRAFFIC_KINDS && link->linked; i++) {
        if (link->set->carried[i].traffic->answer == frame->type &&
            carries(link, &link->set->carried[i]))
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

static void note_linked(struct link *link, const Pb__Linked *linked);

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct link *link = owner;
    if (frame->type == MESSAGE_LINKED && !link->linked) {
        note_linked(link, frame->header);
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
        const struct link *link = &links->all[bitset_pop(&links->with_news)];
        if (link->channel)
            channel_wake(link->channel);
        if (link->reader && link->reader->channel)
            channel_wake(link->reader->channel);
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
    message.part = link->control->remote.index;
    message.early = link->control->expected;
    message.reads_copy = link->twin != NULL;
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

static bool dial_best(struct link *link)
{
    const struct links *links = link->set;
    return dial(link, &link_transports[links->config->tcp_only || links->unshared ? LINK_TCP : 0]);
}

static void fail(const struct links *links, int code, const char *reason)
{
    links->controls->hooks.failed(links->controls->hooks.owner, code, reason);
}

/* ---- Mending. A link keeps what it has asked for until it is linked again. */

static bool can_dial(const struct link *link)
{
    return link->control->remote.channel && !link->control->remote.resuming;
}

static void take_down(struct link *link)
{
    const struct carried *sender = link->sender;
    if (link->channel)
        channel_close(link->channel);
    if (sender && sender->traffic->sent)
        sender->traffic->sent(sender->owner, &link->out);
    link->channel = NULL;
    link->sender = NULL;
    link->set->linked -= link->linked && !link->twin;
    link->rewinds |= link->linked;
    link->linked = link->doubted = false;
}

/* False if the membership has ended. */
static bool redial(struct link *link)
{
    if (link->channel || !can_dial(link) || dial_best(link))
        return true;
    fail(link->set, LW_ENOMEM, "out of memory");
    return false;
}

/* A shard that has the arenas, and has not closed its end, may only be frozen. So the arenas move
 * out of its reach, and every link begins anew. False if the membership has ended. */
static bool give_up(struct link *link)
{
    struct links *links = link->set;
    const struct connection_hooks *hooks = &links->controls->hooks;
    bool renews = link->linked && link->transport->shares && (link->channel || link->doubted) &&
                  hooks->has_open_grants(hooks->owner);
    struct error error;
    take_down(link);
    if (!renews)
        return true;
    for (uint32_t i = 0; i < links->count; i++) {
        take_down(&links->all[i]);
        if (links->all[i].reader)
            take_down(links->all[i].reader);
    }
    links->unshared = true;
    if (links->config->host->renew_arenas(links->config->host, &error) < 0) {
        fail(links, LW_ESYSTEM, error.text);
        return false;
    }
    for (uint32_t i = 0; i < links->count; i++) {
        if (!redial(&links->all[i]))
            return false;
    }
    return true;
}

void links_renew(struct links *links, const struct control *control)
{
    for (uint32_t lane = 0; lane < control->remote.lanes; lane++) {
        struct link *link = &links->all[links_first_of(links, control) + lane];
        link->down_ms = 0;
        if (!give_up(link) || !redial(link))
            return;
    }
}

static void note_linked(struct link *link, const Pb__Linked *linked)
{
    struct links *links = link->set;
    if (link->transport->shares && !linked->mapped)
        link->transport = &link_transports[LINK_TCP];
    link->linked = true;
    link->down_ms = 0;
    if (link->twin)
        return;
    channel_wake(link->channel);
    links->linked++;
    links->with_payloads += !link->transport->shares && !link->rewinds;
    links->round_trip_us = (uint32_t)max_u64(links->round_trip_us, link->channel->round_trip_us);
    links->shared_shards += link->transport->shares && link->lane == 0 && !link->rewinds;
    if (!link->rewinds || (link->reader && (!give_up(link->reader) || !link->linked)))
        return;
    link->rewinds = false;
    for (size_t i = TRAFFIC_KINDS; i-- > 0;) {
        if (links->carried[i].traffic->rewind)
            links->carried[i].traffic->rewind(links->carried[i].owner, link);
    }
}

/* What was asked of a reader is asked of the owner instead. */
static void lose_reader(struct link *reader)
{
    struct link *twin = reader->twin;
    bool was_linked = reader->linked;
    if (give_up(reader) && was_linked && twin->linked && give_up(twin))
        redial(twin);
}

static void warn_of_rdma(const struct link *link, const char *reason)
{
    if (link->set->config->rdma && !link->linked && !link->transport->shares && link->lane == 0)
        log_warning(link->set->config->log, "no RDMA to %s: %s; trying again",
                    link->control->remote.address.text, reason);
}

/* Before the first join, an end that cannot do RDMA is a mistake. Later it may be a port that is
 * down, so the link is left to its tick. */
static void miss_rdma(const struct link *link, const char *reason)
{
    struct error text;
    error_format(&text, "no RDMA to %s: %s", link->control->remote.address.text, reason);
    if (link->set->controls->member->joined)
        warn_of_rdma(link, reason);
    else
        fail(link->set, LW_ESYSTEM, text.text);
}

static void lose(void *owner, enum loss loss, const char *reason)
{
    struct link *link = owner;
    const struct controls *controls = link->set->controls;
    bool was_linked = link->linked, mends = controls_can_mend(controls);
    bool lacks_rdma = loss == LOSS_REJECTED && channel_is_diverting(link->channel);
    link->channel = NULL;
    if (loss == LOSS_BROKEN)
        warn_of_rdma(link, reason);
    if (lacks_rdma) {
        miss_rdma(link, reason);
    } else if (link->twin && (mends || !link->linked)) {
        lose_reader(link);
    } else if (!link->linked && link->transport != &link_transports[LINK_TCP] && can_dial(link)) {
        log_debug(controls->config->log, "no shared memory with %s (%s); using TCP",
                  link->control->remote.address.text, reason);
        if (!dial(link, link->transport + 1))
            fail(link->set, LW_ENOMEM, "out of memory");
    } else if (mends && (loss == LOSS_BROKEN || !was_linked || link->control->remote.resuming ||
                         strcmp(reason, EXIT_REASON) == 0)) {
        if (give_up(link) && was_linked)
            redial(link);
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

static void tick_linked(struct link *link, uint64_t awake_ms)
{
    uint64_t limit_ms = data_timeout_ms(link->control->remote.timeout_ms);
    if (channel_count_silence(link->channel, awake_ms, link->control->busy) >= limit_ms) {
        struct error reason;
        error_format(&reason, "a data connection was silent for %g s", (double)limit_ms / 1000);
        link->doubted = true;
        channel_lose(link->channel, LOSS_BROKEN, reason.text);
    } else if (channel_is_drained(link->channel)) {
        channel_send(link->channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
    }
}

/* While its part awaits another owner, that wait is what counts. */
static void tick_unlinked(struct link *link, uint64_t awake_ms)
{
    const struct controls *controls = link->set->controls;
    link->down_ms += link->control->remote.resuming ? 0 : awake_ms;
    uint64_t limit_ms =
        max_u64(HANDSHAKE_TIMEOUT_MS,
                link->rewinds ? data_timeout_ms(link->control->remote.timeout_ms) : 0);
    if (link->down_ms >= limit_ms) {
        const char *reason = "a data connection got no answer";
        if (link->channel)
            warn_of_rdma(link, reason);
        controls->hooks.lost(controls->hooks.owner, link->control, reason);
    } else if (link->rewinds && controls_can_mend(controls)) {
        redial(link);
    }
}

void links_tick(struct links *links, uint64_t awake_ms)
{
    spares_tick(&links->spares, awake_ms);
    for (uint32_t i = 0; i < links->count; i++) {
        struct link *link = &links->all[i];
        if (!link->linked)
            tick_unlinked(link, awake_ms);
        else if (link->channel)
            tick_linked(link, awake_ms);
        if (i < links->count && link->reader && link->reader->linked && link->reader->channel)
            tick_linked(link->reader, awake_ms);
    }
}

/* A reader answers a push with the next version, which is its value only where all steps are whole.
 */
void links_open_readers(struct links *links)
{
    const struct client_config *config = links->config;
    if (!controls_can_mend(links->controls) || config->tcp_only || config->spec->async ||
        config->spec->aggregate)
        return;
    for (struct link *link = links->all; link < links->all + links->count; link++) {
        const char *socket = routing_copy_socket(links->controls->routing, &link->control->remote);
        struct address address;
        struct error ignored;
        if (link->transport->shares || !socket || address_parse(&address, socket, &ignored) < 0 ||
            !address.local || !(link->reader = malloc(sizeof *link)))
            continue;
        *link->reader = (struct link){links,
                                      link->control,
                                      config->host->dial(config->host, &address, DIAL_SHARED),
                                      &link_transports[LINK_SHARED_MEMORY],
                                      link->number,
                                      link->lane,
                                      .twin = link};
        if (link->reader->channel)
            channel_start(link->reader->channel, SIDE_CLIENT, config->secret, &handler,
                          link->reader);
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
    return dial_best(link);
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
        if (links->all[i].reader && links->all[i].reader->channel)
            channel_close(links->all[i].reader->channel);
        free(links->all[i].reader);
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
    links->unshared = false;
    links->count = links->linked = links->shared_shards = 0;
}

#include "psd/job/feeds.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "psd/job/budget.h"

struct outlet {
    struct feeds *feeds;
    LIST_ENTRY(outlet) link;
    enum feed_role role;
    char address[ADDRESS_BYTES];
    struct channel *channel; /* NULL once a lane has it, or it is lost */
    bool fed;
    uint64_t waited_ms;

    Pb__Feed header;
    uint8_t sections[TABLE_SECTIONS / 8];
    uint32_t lane;     /* of this part, */
    struct feed *feed; /* and its own. NULL for the one that stays here */
};

static const struct job_env *env_of(const struct feeds *feeds)
{
    return feeds->generation->env;
}

static void fail(struct outlet *outlet, const char *reason)
{
    struct error *failure = &outlet->feeds->groups[outlet->role].failure;
    if (!failure->text[0])
        error_format(failure, "%s: %s", outlet->address, reason);
    lanes_wake(outlet->feeds->generation->lanes);
}

/* ---- One connection */

static void introduce(void *owner)
{
    struct outlet *outlet = owner;
    const struct generation *generation = outlet->feeds->generation;
    Pb__Point start = point_message(generation->start);
    Pb__Feed header = outlet->header;
    header.start = &start;
    header.sections = (ProtobufCBinaryData){sizeof outlet->sections, outlet->sections};
    channel_send_copy(outlet->channel, &header.base, generation->live->job.bytes,
                      generation->live->job.size);
}

static void hand_to_lane(struct outlet *outlet)
{
    struct lanes *lanes = outlet->feeds->generation->lanes;
    if (!lanes_connect_feed(lanes, outlet->lane, outlet->feed, outlet->channel))
        fail(outlet, "psd is out of memory or descriptors");
    channel_close(outlet->channel);
    outlet->channel = NULL;
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct outlet *outlet = owner;
    struct feeds *feeds = outlet->feeds;
    if (frame->type == MESSAGE_HEARTBEAT)
        return 0;
    if (frame->type == MESSAGE_FED && !outlet->fed) {
        outlet->fed = true;
        if (outlet->feed)
            hand_to_lane(outlet);
    } else if (frame->type == MESSAGE_KEPT && outlet->role == FEED_GUARD &&
               feeds->queues_kept < feeds->queues_sent) {
        feeds->queues_kept++;
    } else {
        return frame_unexpected(frame, error);
    }
    lanes_wake(feeds->generation->lanes);
    return 0;
}

static void lose(void *owner, enum loss loss UNUSED, const char *reason)
{
    ((struct outlet *)owner)->channel = NULL;
    fail(owner, reason);
}

static bool dial(struct outlet *outlet, const Pb__Member *member)
{
    static const struct channel_handler handler = {
        .opened = introduce, .receive = receive, .lost = lose};
    const struct job_env *env = env_of(outlet->feeds);
    struct address address;
    struct error ignored; /* charter_read() has checked it */
    address_parse(&address, member->address, &ignored);
    memcpy(outlet->address, address.text, sizeof outlet->address);
    outlet->channel = env->config->host->dial(env->config->host, &address);
    if (outlet->channel)
        channel_start(outlet->channel, SIDE_CLIENT, env->config->secret, &handler, outlet);
    return outlet->channel != NULL;
}

static bool add_outlet(const struct outlet *pattern, const Pb__Member *member)
{
    struct outlet *outlet = malloc(sizeof *outlet);
    if (!outlet)
        return false;
    *outlet = *pattern;
    LIST_INSERT_HEAD(&outlet->feeds->groups[outlet->role].outlets, outlet, link);
    budget_count_connections(env_of(outlet->feeds)->budget, 1);
    return dial(outlet, member);
}

/* ---- Opening and closing */

/* Each of this part's lanes feeds each of the replica's with which it shares anything. */
static bool open_replica(struct outlet pattern, struct feed_plan plan, uint64_t id)
{
    const struct job_env *env = env_of(pattern.feeds);
    struct lanes *lanes = pattern.feeds->generation->lanes;
    const Pb__Member *member = charter_member(env->route, id);
    pattern.header.part = plan.part;
    pattern.header.of_queue = true;
    bool made = !(plan.role == FEED_GUARD || env->index == 0) || add_outlet(&pattern, member);
    pattern.header.of_queue = false;
    for (pattern.lane = 0; made && pattern.lane < lanes->count; pattern.lane++) {
        for (plan.lane = 0; made && plan.lane < plan.lane_count; plan.lane++) {
            pattern.header.lane = plan.lane;
            made = lanes_add_feed(lanes, pattern.lane, &plan, &pattern.feed, pattern.sections) &&
                   (!pattern.feed || add_outlet(&pattern, member));
        }
    }
    return made;
}

static bool open_next(struct outlet pattern, const Pb__Placement *placement)
{
    struct layout layout;
    struct error ignored;
    if (layout_init(&layout, pattern.feeds->generation->live->job.spec, (uint32_t)placement->n_next,
                    &ignored) < 0)
        return false;
    bool made = true;
    for (uint32_t i = 0; made && i < placement->n_next; i++) {
        const Pb__Holders *holders = placement->next[i];
        struct feed_plan plan = {FEED_BUILD, &layout, i, .lane_count = holders->lanes};
        made = open_replica(pattern, plan, holders->owner) &&
               (!holders->copy || open_replica(pattern, plan, holders->copy));
    }
    layout_free(&layout);
    return made;
}

bool feeds_open(struct feeds *feeds, enum feed_role role, bool synced)
{
    const struct job_env *env = env_of(feeds);
    if (!env->route)
        return true;
    const Pb__Placement *placement = env->route->jobs[0];
    struct feed_group *group = &feeds->groups[role];
    group->key = role == FEED_GUARD ? placement->parts[env->index]->copy : placement->next_id;
    if (!group->key)
        return true;
    struct outlet pattern = {feeds, .role = role, .header = PB__FEED__INIT};
    pattern.header.job = (char *)env->name;
    pattern.header.set = env->post.set;
    pattern.header.epoch = env->route->epoch;
    pattern.header.from = env->post.owner;
    pattern.header.placement = role == FEED_GUARD ? placement->id : placement->next_id;
    pattern.header.stamp = feeds->generation->stamp;
    pattern.header.synced = synced;
    struct feed_plan own = {role, &feeds->generation->live->layout, env->index,
                            .lane_count = env->lane_count, .synced = synced};
    if (role == FEED_GUARD ? open_replica(pattern, own, group->key) : open_next(pattern, placement))
        return true;
    error_format(&group->failure, "psd is out of memory");
    return false;
}

static void close_group(struct feeds *feeds, enum feed_role role, const char *farewell)
{
    struct feed_group *group = &feeds->groups[role];
    for (struct outlet *outlet = LIST_FIRST(&group->outlets), *next; outlet; outlet = next) {
        next = LIST_NEXT(outlet, link);
        if (outlet->channel && farewell)
            channel_refuse(outlet->channel, false, "%s", farewell);
        else if (outlet->channel)
            channel_close(outlet->channel);
        budget_count_connections(env_of(feeds)->budget, -1);
        free(outlet);
    }
    *group = (struct feed_group){0};
    if (role == FEED_GUARD)
        feeds->queues_sent = feeds->queues_kept = 0;
}

void feeds_end(struct feeds *feeds, enum feed_role role)
{
    close_group(feeds, role, NULL);
    lanes_end_feeds(feeds->generation->lanes, role);
}

void feeds_stop(struct feeds *feeds, bool over)
{
    close_group(feeds, FEED_GUARD, over ? CLOSED_REASON : NULL);
    close_group(feeds, FEED_BUILD, NULL);
}

/* ---- Looking */

void feeds_poll(struct feeds *feeds)
{
    for (enum feed_role role = 0; role < FEED_ROLES; role++) {
        struct feed_group *group = &feeds->groups[role];
        if (group->key && !group->failure.text[0])
            lanes_find_feed_loss(feeds->generation->lanes, role, &group->failure);
    }
}

bool feeds_are_level(const struct feeds *feeds, const uint64_t *step)
{
    const struct feed_group *group = &feeds->groups[FEED_BUILD];
    bool level = group->key && !group->failure.text[0];
    for (const struct outlet *at = LIST_FIRST(&group->outlets); at; at = LIST_NEXT(at, link))
        level &= at->fed;
    return level && lanes_are_level(feeds->generation->lanes, step);
}

void feeds_tick(struct feeds *feeds, uint64_t awake_ms)
{
    uint64_t limit_ms = data_timeout_ms(env_of(feeds)->config->timeout_ms);
    for (enum feed_role role = 0; role < FEED_ROLES; role++) {
        for (struct outlet *at = LIST_FIRST(&feeds->groups[role].outlets); at;
             at = LIST_NEXT(at, link)) {
            at->waited_ms += awake_ms;
            if (at->channel && channel_count_silence(at->channel, awake_ms, false) >= limit_ms)
                channel_lose(at->channel, LOSS_BROKEN, "it does not answer");
            else if (at->channel && at->fed)
                channel_send(at->channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
        }
    }
    feeds_poll(feeds);
}

static struct outlet *find_own(const struct feeds *feeds, enum feed_role role, struct outlet *after)
{
    struct outlet *at = after ? LIST_NEXT(after, link) : LIST_FIRST(&feeds->groups[role].outlets);
    while (at && (at->feed || !at->channel))
        at = LIST_NEXT(at, link);
    return at;
}

void feeds_describe_wait(const struct feeds *feeds, uint64_t long_ms, struct error *text)
{
    const struct feed_group *guard = &feeds->groups[FEED_GUARD];
    if (guard->failure.text[0])
        error_format(text, "the set to give up its copy on %s", guard->failure.text);
    for (enum feed_role role = 0; role < FEED_ROLES; role++) {
        for (struct outlet *at = NULL; !text->text[0] && (at = find_own(feeds, role, at));) {
            uint64_t silent_ms = at->fed ? at->channel->silent_ms : at->waited_ms;
            if (silent_ms >= long_ms)
                error_format(text, "its copy on %s, silent for %" PRIu64 " s and given up at %g s",
                             at->address, silent_ms / 1000,
                             env_of(feeds)->config->timeout_ms / 1000.0);
        }
    }
}

/* ---- The token queue */

bool feeds_can_send_queue(const struct feeds *feeds)
{
    const struct outlet *outlet = find_own(feeds, FEED_GUARD, NULL);
    return outlet && outlet->fed && feeds->queues_kept == feeds->queues_sent;
}

void feeds_send_queue(struct feeds *feeds, const Pb__Queue *queue)
{
    feeds->queues_sent++;
    channel_send_packed(find_own(feeds, FEED_GUARD, NULL)->channel,
                        &((Pb__CopyQueue)PB__COPY_QUEUE__INIT).base, &queue->base);
}

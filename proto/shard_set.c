#include "proto/shard_set.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

bool shard_set_init(struct shard_set *set, uint32_t count)
{
    struct remote **lists = calloc(2 * (size_t)count, sizeof(struct remote *));
    if (lists)
        *set = (struct shard_set){.count = count, .listed = lists, .by_index = lists + count};
    return lists != NULL;
}

void shard_set_free(struct shard_set *set)
{
    free(set->listed);
    message_free(set->roster);
}

void remote_open(struct remote *remote, const char *name, const char *job, bool is_worker)
{
    Pb__Open open = PB__OPEN__INIT;
    open.name = (char *)name;
    open.job = (char *)job;
    open.is_worker = is_worker;
    Pb__Post post = post_message(remote->post);
    open.post = remote->post.set ? &post : NULL;
    channel_send(remote->channel, &open.base);
}

struct shell_word remote_job_folder(const struct remote *remote, uint64_t job)
{
    struct error path;
    error_format(&path, "%s/job-%016" PRIx64, remote->checkpoint_dir, job);
    return shell_word(remote->named ? remote->checkpoint_dir : path.text);
}

bool shard_set_is_whole(const struct shard_set *set)
{
    for (uint32_t i = 0; i < set->count; i++) {
        if (!set->listed[i]->welcomed)
            return false;
    }
    return true;
}

void shard_set_advise(const struct shard_set *set, const struct remote *remote,
                      const struct secret *secret, struct error *advice)
{
    const struct remote *first = set->listed[0];
    secret_advise(secret, &remote->address, &first->address, first->welcomed, advice);
}

static int check_pair(const struct remote *a, const struct remote *b, struct error *error)
{
    if (a->instance == b->instance)
        return error_set(error,
                         "shard %u/%u is listed twice, as %s and as %s; list each shard once",
                         a->index, a->count, a->address.text, b->address.text);
    if (a->count != b->count)
        return error_set(
            error,
            "%s is shard %u/%u and %s is shard %u/%u, so they belong to different sets; "
            "check the list and each psd's --shard",
            a->address.text, a->index, a->count, b->address.text, b->index, b->count);
    if (a->copies && b->copies && a->copies != b->copies)
        return error_set(error,
                         "%s has --copies %u and %s has --copies %u; give all shards the same",
                         a->address.text, a->copies, b->address.text, b->copies);
    if (a->index == b->index)
        return error_set(
            error,
            "shard %u/%u is doubled: both %s and %s say that they are it; give each psd "
            "its own --shard I/N",
            a->index, a->count, a->address.text, b->address.text);
    return 0;
}

static bool is_listed(const struct shard_set *set, uint32_t index)
{
    for (uint32_t i = 0; i < set->count; i++) {
        if (set->listed[i]->index == index)
            return true;
    }
    return false;
}

/* Only when all have answered can the missing one be named. */
static int check_count(const struct shard_set *set, const struct remote *remote,
                       struct error *error)
{
    if (remote->count < set->count)
        return error_set(error,
                         "%s is shard %u/%u, but the list names %u shards; start each psd with its "
                         "own --shard I/%u, or shorten the list",
                         remote->address.text, remote->index, remote->count, set->count,
                         set->count);
    if (remote->count == set->count || !shard_set_is_whole(set))
        return 0;
    uint32_t missing = 0;
    while (is_listed(set, missing))
        missing++;
    return error_set(error, "shard %u/%u is missing from the list, which names %u; add its address",
                     missing, remote->count, set->count);
}

int shard_set_welcome(struct shard_set *set, struct remote *remote, const Pb__Welcome *welcome,
                      struct error *error)
{
    if (welcome->shard >= welcome->shards || welcome->shards > MAX_SHARDS || welcome->lanes == 0 ||
        welcome->lanes > MAX_LANES || welcome->timeout_ms < MIN_TIMEOUT_MS)
        return error_set(error, "%s sent a Welcome that makes no sense", remote->address.text);
    remote->welcomed = true;
    remote->index = welcome->shard;
    remote->count = welcome->shards;
    remote->lanes = welcome->lanes;
    remote->timeout_ms = welcome->timeout_ms;
    remote->instance = welcome->instance;
    snprintf(remote->checkpoint_dir, sizeof remote->checkpoint_dir, "%s", welcome->checkpoint_dir);
    remote->named = welcome->named;
    remote->saved = (struct barrier){0};
    snprintf(remote->local_address, sizeof remote->local_address, "%s", welcome->local_address);
    const Pb__Member *member = welcome->member;
    remote->copies = member ? welcome->copies : 0;
    remote->member = member ? member->id : 0;
    remote->machine = member ? member->machine : 0;
    remote->network = member ? member->network : 0;
    remote->set = welcome->set;
    if (remote->post.set && (remote->index != remote->post.part || remote->count != set->count))
        return error_set(error, "%s has another part than its set says", remote->address.text);
    for (uint32_t i = 0; i < set->count && !remote->post.set; i++) {
        const struct remote *other = set->listed[i];
        if (other != remote && other->welcomed && check_pair(other, remote, error) < 0)
            return -1;
    }
    if (check_count(set, remote, error) < 0)
        return -1;
    if (remote->index < set->count)
        set->by_index[remote->index] = remote;
    if (remote->resuming)
        return 0;
    set->roster_version = set->barrier_serial = set->settled_serial = 0;
    set->barrier = (struct barrier){0};
    message_free(set->roster);
    set->roster = NULL;
    return 0;
}

int shard_set_found(const struct shard_set *set, struct error *error)
{
    Pb__Charter charter = PB__CHARTER__INIT;
    Pb__Member members[MAX_MEMBERS], *list[MAX_MEMBERS];
    charter.members = list;
    bool known = true;
    for (uint32_t i = 0; i < set->count; i++) {
        struct remote *remote = set->by_index[i];
        if (!remote->copies || set->count > MAX_MEMBERS)
            return remote->copies > 1
                       ? error_set(error, "a set with copies has at most %d shards", MAX_MEMBERS)
                       : 0;
        members[i] = (Pb__Member)PB__MEMBER__INIT;
        members[i].id = remote->member;
        members[i].address = remote->address.text;
        members[i].local_address = remote->local_address;
        members[i].lanes = remote->lanes;
        members[i].machine = remote->machine;
        members[i].network = remote->network;
        list[charter.n_members++] = &members[i];
    }
    charter_found(&charter, set->by_index[0]->copies);
    for (uint32_t i = 0; i < set->count; i++)
        known &= set->by_index[i]->set == charter.set;
    Pb__Found found = PB__FOUND__INIT;
    found.charter = &charter;
    if (!known)
        shard_set_send(set, NULL, &found.base);
    return !charter.asleep;
}

bool remote_follow(struct remote *remote, const Pb__Charter *route, uint32_t part)
{
    const Pb__Placement *placement = route->jobs[0];
    const Pb__Holders *holders = placement->parts[part];
    const Pb__Member *owner = charter_member(route, holders->owner);
    struct error ignored; /* charter_read() has checked it */
    address_parse(&remote->address, owner ? owner->address : holders->lost_at, &ignored);
    remote->post = (struct post){route->set, placement->id, holders->owner, part};
    return owner != NULL;
}

void shard_set_send(const struct shard_set *set, const struct remote *except,
                    const ProtobufCMessage *message)
{
    for (uint32_t i = 0; i < set->count; i++) {
        if (set->listed[i] != except && set->listed[i]->channel && !set->listed[i]->resuming)
            channel_send(set->listed[i]->channel, message);
    }
}

void shard_set_send_end(const struct shard_set *set, struct point end)
{
    Pb__Point point = point_message(end);
    Pb__End message = PB__END__INIT;
    message.point = &point;
    shard_set_send(set, NULL, &message.base);
}

void shard_set_send_stored(const struct shard_set *set, struct point end)
{
    Pb__Point point = point_message(end);
    Pb__Stored message = PB__STORED__INIT;
    message.point = &point;
    shard_set_send(set, NULL, &message.base);
}

static void hear_saved(struct shard_set *set, struct remote *from, const Pb__Saved *saved)
{
    from->saved = barrier_from(saved->barrier);
    from->saved_upload = saved->upload;
    error_format(&from->failure, "%s", saved->failure);
    Pb__Settled settled = PB__SETTLED__INIT;
    settled.barrier = saved->barrier;
    settled.whole = true;
    for (uint32_t i = 0; i < set->count; i++) {
        const struct remote *remote = set->listed[i];
        if (remote->saved.serial != from->saved.serial ||
            !point_equal(remote->saved.point, from->saved.point))
            return;
        if (remote->saved_upload && saved->upload && remote->saved_upload != saved->upload)
            error_format(&from->failure,
                         "two workers uploaded that step, and neither to all shards");
        settled.failed |= from->failure.text[0] || remote->failure.text[0] != '\0';
        settled.whole &= !settled.failed && remote->saved.persist == from->saved.persist;
    }
    set->settled_serial = from->saved.serial;
    set->settled_failed = settled.failed;
    shard_set_send(set, NULL, &settled.base);
}

static void keep_roster(struct shard_set *set, struct remote *from, const ProtobufCMessage *roster)
{
    message_free(set->roster);
    set->roster = message_clone(roster);
    if (!set->roster)
        channel_break(from->channel, "out of memory");
}

void shard_set_repeat_news(const struct shard_set *set, const struct remote *to)
{
    struct barrier_room room;
    if (set->roster)
        channel_send(to->channel, &set->roster->base);
    if (shard_set_has_open_barrier(set))
        channel_send(to->channel, &barrier_message(set->barrier, &room)->base);
}

bool shard_set_relay(struct shard_set *set, struct remote *from, const struct frame *frame)
{
    switch (frame->type) {
    case MESSAGE_SAVED:
        hear_saved(set, from, frame->header);
        return true;
    case MESSAGE_WANT:
        if (set->by_index[0]->channel && !set->by_index[0]->resuming)
            channel_send(set->by_index[0]->channel, frame->header);
        return true;
    case MESSAGE_ROSTER:
        set->roster_version = ((const Pb__Roster *)frame->header)->version;
        if (from->post.set)
            keep_roster(set, from, frame->header);
        break;
    case MESSAGE_BARRIER:
        set->barrier_serial = ((const Pb__Barrier *)frame->header)->serial;
        set->barrier = barrier_from(frame->header);
        break;
    case MESSAGE_EVICTED:
        break;
    default:
        return false;
    }
    shard_set_send(set, from, frame->header);
    return true;
}

#include "proto/net/convoy.h"

/* A share lasts this long on the fastest member. More lets them drift apart, and less leaves a busy
 * host no time to write the next. */
#define SHARE_MS 8
#define SMALLEST_SHARE_BYTES (16 * KIB)

_Static_assert(2 * CONVOY_PATIENCE_MS < MIN_TIMEOUT_MS, "a shard would take waiting for silence");

#define EACH_MEMBER(each, convoy)                                                                  \
    for (struct convoy_member * (each) = LIST_FIRST(&(convoy)->members); (each);                   \
         (each) = LIST_NEXT(each, link))

void convoy_join(struct convoy *convoy, struct convoy_member *member, struct path *path)
{
    *member = (struct convoy_member){.path = path};
    LIST_INSERT_HEAD(&convoy->members, member, link);
}

void convoy_leave(struct convoy_member *member)
{
    if (member->path)
        LIST_REMOVE(member, link);
    member->path = NULL;
}

void convoy_before_write(struct convoy *convoy, struct convoy_member *member, struct spans *output)
{
    if (!member->path)
        return;
    member->waits = member->share_bytes == 0;
    convoy->awaited |= member->waits;
    unsigned count = 0;
    for (size_t left = member->share_bytes; left > 0 && count < output->count; count++) {
        output->parts[count].iov_len = min_u64(output->parts[count].iov_len, left);
        left -= output->parts[count].iov_len;
    }
    output->count = count;
}

void convoy_after_write(struct convoy_member *member, size_t sent_bytes, bool blocked)
{
    member->share_bytes -= min_u64(member->share_bytes, sent_bytes);
    member->lags = blocked;
    member->straggles &= member->share_bytes > 0;
}

static size_t next_share_bytes(const struct convoy *convoy)
{
    uint64_t bytes_per_ms = 0;
    uint32_t members = 0;
    EACH_MEMBER(each, convoy) {
        bytes_per_ms = max_u64(bytes_per_ms, each->path->channel->bytes_per_ms);
        members++;
    }
    bool matters = members > 1 && bytes_per_ms > UNKNOWN_BYTES_PER_MS;
    return max_u64(SHARE_MS * bytes_per_ms, matters ? SMALLEST_SHARE_BYTES : UNSENT_BYTES);
}

bool convoy_advance(struct convoy *convoy)
{
    if (!convoy->awaited)
        return true;
    EACH_MEMBER(each, convoy) {
        if (each->lags && !each->straggles)
            return false;
    }
    convoy->awaited = false;
    convoy->round++;
    size_t share_bytes = next_share_bytes(convoy);
    EACH_MEMBER(each, convoy) {
        /* What the kernel has taken and not sent is a lead that no share limits. */
        path_limit_unsent(each->path, share_bytes);
        each->share_bytes = share_bytes;
        if (each->waits)
            channel_wake(each->path->channel);
        each->waits = false;
    }
    return true;
}

void convoy_lose_patience(struct convoy *convoy)
{
    EACH_MEMBER(each, convoy)
        each->straggles |= each->lags;
}

/* Keeps a worker's data connections to other hosts abreast. Left to TCP, they share its link by
 * their windows. The slowest then sends most of its bytes when the others are done, all workers'
 * last bytes crowd one shard's link, and that shard's values come late. */
#pragma once

#include <sys/queue.h>

#include "proto/net/path.h"

/* For which a round waits. The others are silent meanwhile, so it is well under any timeout. */
#define CONVOY_PATIENCE_MS 40

struct convoy_member {
    struct path *path; /* NULL unless it is in a convoy */
    LIST_ENTRY(convoy_member) link;
    size_t share_bytes;
    bool waits;     /* for the next round */
    bool lags;      /* the kernel has yet to take its share */
    bool straggles; /* it has held up a round, and nobody waits for it until it keeps pace */
};

/* It goes in rounds, in which each member may write the same number of bytes. */
struct convoy {
    LIST_HEAD(, convoy_member) members;
    uint64_t round;
    bool awaited; /* some member waits */
};

/* `path` stays open until it leaves. */
void convoy_join(struct convoy *convoy, struct convoy_member *member, struct path *path);

/* This and the next two do nothing for one that is in no convoy. */
void convoy_leave(struct convoy_member *member);

/* These surround each write. The first cuts `output` to what may go now, which can be nothing. */
void convoy_before_write(struct convoy *convoy, struct convoy_member *member, struct spans *output);
void convoy_after_write(struct convoy_member *member, size_t sent_bytes, bool blocked);

/* Once all have written what they can. Begins a round if one is awaited, and wakes the channels
 * that waited. Returns false if a member holds that up. */
bool convoy_advance(struct convoy *convoy);

/* When that has lasted for CONVOY_PATIENCE_MS. */
void convoy_lose_patience(struct convoy *convoy);

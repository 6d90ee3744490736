/* Sums and copies between the devices of one host. */
#include "trainer/update/method.h"

void replica_follow(struct stream *stream, struct replica *leader, struct stream *leading)
{
    const struct backend *backend = leader->device->backend;
    backend->event_record(leader->handover, leading);
    backend->stream_wait(stream, leader->handover);
}

static void reduce_part(struct update *update, struct replica *owner, size_t offset, size_t count)
{
    struct weighted_sum sum = {.to = owner->gradients + offset, .count = count};
    for (int i = 0; i < update->count; i++) {
        const struct replica *peer = &update->replicas[i];
        if (peer->samples == 0)
            continue;
        const float *from = peer->gradients + offset;
        if (!owner->reaches[i]) {
            float *near = owner->scratch + (size_t)i * COLLECTIVE_SCRATCH_COUNT;
            update->backend->copy(owner->outbound, near, from, count * sizeof *from);
            from = near;
        }
        sum.from[sum.terms] = from;
        sum.weights[sum.terms++] = (float)peer->samples / (float)update->samples;
    }
    update->backend->sum(owner->outbound, &sum);
}

void collective_reduce(struct update *update, int owner, struct place range)
{
    if (update->count == 1)
        return;
    struct replica *replica = &update->replicas[owner];
    size_t most = replica->scratch ? COLLECTIVE_SCRATCH_COUNT : range.count;
    for (size_t done = 0; done < range.count; done += most)
        reduce_part(update, replica, range.offset + done, min_u64(most, range.count - done));
}

static struct stream *carrier(const struct replica *replica, enum cargo cargo)
{
    return cargo == CARGO_DELIVERED_VALUES ? replica->inbound : replica->outbound;
}

static float *hold(const struct replica *replica, enum cargo cargo)
{
    return cargo == CARGO_GRADIENTS ? replica->gradients : replica->values;
}

void collective_share(struct update *update, int owner, struct place range, enum cargo cargo)
{
    if (update->count == 1 || range.count == 0)
        return;
    const struct backend *backend = update->backend;
    struct replica *source = &update->replicas[owner];
    backend->event_record(source->handover, carrier(source, cargo));
    for (int i = 0; i < update->count; i++) {
        struct replica *peer = &update->replicas[i];
        if (peer == source)
            continue;
        backend->stream_wait(carrier(peer, cargo), source->handover);
        backend->copy(carrier(peer, cargo), hold(peer, cargo) + range.offset,
                      hold(source, cargo) + range.offset, range.count * sizeof(float));
    }
}

void collective_upload(struct update *update, int device, struct place range)
{
    struct replica *replica = &update->replicas[device];
    if (range.count > 0 && replica->values != update->arena_values)
        update->backend->copy(replica->inbound, replica->values + range.offset,
                              update->arena_values + range.offset, range.count * sizeof(float));
}

void collective_download(struct update *update, int device, struct place range, float *host)
{
    struct replica *replica = &update->replicas[device];
    if (range.count > 0 && replica->gradients != host)
        update->backend->copy(replica->outbound, host + range.offset,
                              replica->gradients + range.offset, range.count * sizeof(float));
}

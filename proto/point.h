/* A place in the history of a job, as a plain value. */
#pragma once

#include <stdbool.h>

#include "proto/base/util.h"
#include "proto/bounds.h"
#include "proto/psd.pb-c.h"

struct point {
    uint64_t job;        /* random; 0 stands for no point */
    uint64_t generation; /* rises with each recovery, after which steps may repeat */
    uint64_t step;       /* the values are those that this step starts from */
    uint64_t position;   /* in the data stream */
};

/* One file of a checkpoint. */
struct part {
    struct point point;
    uint32_t index, count; /* the shard that wrote it, and of how many */
    bool last;             /* written with no worker left, as the shard exited */
    bool ended;            /* its job ended there */
    bool initial;          /* written as its job began, and worth nothing to another */
    uint64_t model;        /* spec_fingerprint(), in a shard's list of its files */
    uint64_t upload;       /* that it is of, or 0 for any */
    bool unfiled;          /* that is only in memory */
};

/* The point at which every shard is to copy itself. */
struct barrier {
    uint64_t serial; /* from 1 in each generation */
    struct point point;
    bool persist;      /* as a checkpoint */
    uint32_t uploader; /* the worker that brings the state, or 0 */
};

#define FINAL_SERIAL UINT64_MAX /* of the barrier that the end of a job implies */

/* A point that is missing or out of range becomes no point. */
static inline struct point point_from(const Pb__Point *point)
{
    if (!point || (point->generation | point->step | point->position) >= MAX_COUNTER)
        return (struct point){0};
    return (struct point){point->job, point->generation, point->step, point->position};
}

static inline Pb__Point point_message(struct point point)
{
    Pb__Point message = PB__POINT__INIT;
    message.job = point.job;
    message.generation = point.generation;
    message.step = point.step;
    message.position = point.position;
    return message;
}

static inline struct part part_from(const Pb__Part *part)
{
    if (!part || part->index >= part->count || part->count > MAX_SHARDS)
        return (struct part){0};
    return (struct part){
        point_from(part->point), part->index, part->count,  part->last,   part->ended,
        part->initial,           part->model, part->upload, part->unfiled};
}

/* `point` is where the message keeps its point. */
static inline Pb__Part part_message(struct part part, Pb__Point *point)
{
    Pb__Part message = PB__PART__INIT;
    *point = point_message(part.point);
    message.point = point;
    message.index = part.index;
    message.count = part.count;
    message.last = part.last;
    message.ended = part.ended;
    message.initial = part.initial;
    message.model = part.model;
    message.upload = part.upload;
    message.unfiled = part.unfiled;
    return message;
}

static inline struct barrier barrier_from(const Pb__Barrier *barrier)
{
    if (!barrier)
        return (struct barrier){0};
    return (struct barrier){barrier->serial, point_from(barrier->point), barrier->persist,
                            barrier->uploader};
}

struct barrier_room {
    Pb__Barrier barrier;
    Pb__Point point;
};

static inline Pb__Barrier *barrier_message(struct barrier barrier, struct barrier_room *room)
{
    *room = (struct barrier_room){PB__BARRIER__INIT, point_message(barrier.point)};
    room->barrier.serial = barrier.serial;
    room->barrier.point = &room->point;
    room->barrier.persist = barrier.persist;
    room->barrier.uploader = barrier.uploader;
    return &room->barrier;
}

static inline bool point_equal(struct point a, struct point b)
{
    return a.job == b.job && a.generation == b.generation && a.step == b.step;
}

/* Of two points of one job. */
static inline bool point_before(struct point a, struct point b)
{
    return a.generation != b.generation ? a.generation < b.generation : a.step < b.step;
}

static inline void point_raise(struct point *point, uint64_t step, uint64_t position)
{
    point->step = max_u64(point->step, step);
    point->position = max_u64(point->position, position);
}

static inline bool part_equal(struct part a, struct part b)
{
    return point_equal(a.point, b.point) && a.index == b.index && a.count == b.count;
}

static inline struct part part_at(struct point point, uint32_t index, uint32_t count)
{
    return (struct part){.point = point, .index = index, .count = count};
}

/* Whether `file` holds what its shard held at `wanted`. Workers that die in mid-step leave some
 * shards unaware of that step. For those it is empty, so their last values stand for it too. */
static inline bool part_serves(struct part file, struct part wanted)
{
    if (file.last && file.point.step < wanted.point.step)
        file.point.step = wanted.point.step;
    return part_equal(file, wanted) &&
           (!file.upload || !wanted.upload || file.upload == wanted.upload);
}

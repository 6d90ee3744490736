#include "psd/lane/shown.h"

#include "proto/base/util.h"
#include "proto/int8.h"
#include "psd/optimizer/optimizer.h"

#define LINE_BYTES 64

static const struct wire *whole_wire(const struct wire *wire)
{
    return wire == &wires[WIRE_INT8] ? &wires[WIRE_FP32] : wire;
}

static size_t whole_room_bytes(const struct wire *wire, size_t count)
{
    return wire->exact ? 0 : round_up(whole_wire(wire)->size_bytes(count), LINE_BYTES);
}

size_t shown_room_bytes(const struct wire *wire, size_t count)
{
    size_t change_bytes = wire == &wires[WIRE_INT8] ? int8_size_bytes(count) : 0;
    return whole_room_bytes(wire, count) + round_up(change_bytes, LINE_BYTES);
}

void shown_init(struct shown *shown, const struct wire *wire, float *value, size_t count,
                uint8_t *room)
{
    *shown = (struct shown){
        .wire = whole_wire(wire),
        .whole = wire->exact ? (void *)value : room,
        .change = wire == &wires[WIRE_INT8] ? room + whole_room_bytes(wire, count) : NULL,
    };
    shown_restart(shown, value, count);
}

void shown_restart(struct shown *shown, const float *value, size_t count)
{
    if (shown->whole != value)
        shown->wire->encode(shown->whole, value, count);
    shown->edition += 2;
}

void shown_step(struct shown *shown, const float *value, size_t count)
{
    shown->edition++;
    if (!shown->change)
        return;
    int8_follow(shown->change, shown->whole, value, count);
    if (!kernels_best()->is_finite(shown->whole, count)) /* the difference has overflowed */
        shown_restart(shown, value, count);
}

struct view shown_view(const struct shown *shown, size_t count, uint64_t edition)
{
    if (edition == shown->edition)
        return (struct view){.form = VALUE_SAME};
    if (edition + 1 == shown->edition && shown->change)
        return (struct view){VALUE_CHANGE, shown->change, int8_size_bytes(count)};
    return (struct view){VALUE_WHOLE, shown->whole, shown->wire->size_bytes(count)};
}

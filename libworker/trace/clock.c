#include "libworker/trace/clock.h"

#include <math.h>
#include <string.h>

#define PERIOD_NS 5000000000

/* Two crystals part by about 50 in a million, so a reading's error grows by that much. */
#define AGE_PER_ERROR 20000

struct clock_reading far_clock_latest(const struct far_clock *clock)
{
    return clock->count ? clock->anchors[clock->count - 1] : (struct clock_reading){0};
}

/* Drops the anchor that leaves the least gap for its age. With slow steps a trace holds hours, so
 * the past gets fewer anchors, but never none. */
static void thin_out(struct far_clock *clock, int64_t now_ns)
{
    struct clock_reading *least = clock->anchors + 1, *newest = clock->anchors + --clock->count;
    double least_gap = INFINITY;
    for (struct clock_reading *anchor = least; anchor < newest; anchor++) {
        double gap =
            (double)(anchor[1].at_ns - anchor[-1].at_ns) / (double)(now_ns - anchor[-1].at_ns);
        if (gap < least_gap) {
            least_gap = gap;
            least = anchor;
        }
    }
    memmove(least, least + 1, (size_t)(newest - least) * sizeof *least);
}

/* However a round trip's time was divided between its two ways, its middle is off by at most half
 * of it. So the quickest trip counts, and one that queued behind gradients does no harm. */
void far_clock_note(struct far_clock *clock, int64_t asked_ns, int64_t far_ns, int64_t answered_ns)
{
    int64_t half_ns = (answered_ns - asked_ns) / 2;
    struct clock_reading reading = {asked_ns + half_ns, far_ns - (asked_ns + half_ns), half_ns};
    struct clock_reading best = far_clock_latest(clock);
    if (clock->count && half_ns > best.error_ns + (reading.at_ns - best.at_ns) / AGE_PER_ERROR)
        return;
    if (!clock->count || reading.at_ns - clock->period_start_ns >= PERIOD_NS) {
        if (clock->count == CLOCK_ANCHORS)
            thin_out(clock, reading.at_ns);
        clock->count++;
        clock->period_start_ns = reading.at_ns;
    }
    clock->anchors[clock->count - 1] = reading;
}

int64_t far_clock_at(const struct far_clock *clock, int64_t local_ns)
{
    unsigned next = clock->count;
    while (next > 0 && clock->anchors[next - 1].at_ns > local_ns)
        next--;
    if (next == 0 || next == clock->count)
        return local_ns + clock->anchors[next ? next - 1 : 0].offset_ns;
    const struct clock_reading *before = &clock->anchors[next - 1], *after = before + 1;
    double way = (double)(local_ns - before->at_ns) / (double)(after->at_ns - before->at_ns);
    return local_ns + before->offset_ns +
           (int64_t)(way * (double)(after->offset_ns - before->offset_ns));
}

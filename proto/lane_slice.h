/* What a lane did and when, as it lies in the payload of a Slices frame. */
#ifndef PSD_PROTO_LANE_SLICE_H
#define PSD_PROTO_LANE_SLICE_H

#include <stdint.h>

enum lane_slice_kind {
    LANE_SLICE_ADD,    /* took a frame of the worker's gradients, which closed no chunk's step */
    LANE_SLICE_UPDATE, /* took one that did, and ran the optimizer */
    LANE_SLICE_WAIT,   /* from a step's first whole delivery to its last, which was the worker's */
};

struct lane_slice {
    uint64_t begin_ns, end_ns; /* by the shard's monotonic clock */
    uint64_t step;
    uint32_t worker;
    uint32_t variable; /* the frame's first, or UINT32_MAX */
    uint32_t bytes;    /* of its gradients, in fp32 */
    uint16_t lane;
    uint8_t kind;    /* enum lane_slice_kind */
    uint8_t several; /* the frame has further variables */
};

_Static_assert(sizeof(struct lane_slice) == 40, "a slice has no padding");

#endif

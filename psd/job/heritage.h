/* What a replica leaves to the job that goes on from it. */
#pragma once

#include "proto/tensors.h"
#include "psd/table/shelves.h"

struct heritage {
    struct tensors *live;
    struct shelves *shelves;
    uint64_t stamp;
    struct point start;

    /* In a take-over the generation goes on where it was, and otherwise it is about to begin. */
    bool takes_over;
    struct mirror *mirrors[MAX_LANES]; /* each for its lane to take */
    Pb__Queue *queue;                  /* NULL unless a state of it has come */
};

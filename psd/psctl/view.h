/* One frame of psctl status --watch, as text. */
#pragma once

#include <stdio.h>

#include "psd/psctl/status.h"

struct view {
    FILE *out;

    /* Of a terminal, whose cursor is at home. With 0 rows the frame is plain text, and whole. */
    unsigned rows, columns;

    const char *clock;    /* the time of day */
    const char *farewell; /* about a job that is gone; may be empty */
    unsigned used_rows;
};

/* The status has been through trend_judge(). */
void view_print(struct view *view, const json_t *status);

/* The three figures of a step line, as tf_cnn_benchmarks defines them, in constant memory. */
#pragma once

#include <stdint.h>

/* The jitter is exact up to this many steps, and then comes from an even sample of them. */
#define SPEED_KEPT 4096

/* Starts as zeros. */
struct speed {
    int64_t steps;
    double images, seconds;
    double mean_rate, squares; /* Welford's running mean and sum of squared deviations */
    unsigned kept, thinnings;  /* every 2^thinnings-th rate is kept */
    double rates[SPEED_KEPT];
};

struct speed_figures {
    double images_per_sec; /* all images over all time */
    double uncertainty;    /* the standard error of the steps' own rates */
    double jitter;         /* their median absolute deviation, scaled to a standard deviation */
};

void speed_add(struct speed *speed, int64_t images, double seconds);

/* Zeros before the first step. */
struct speed_figures speed_figures(const struct speed *speed);

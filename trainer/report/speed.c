#include "trainer/report/speed.h"

#include <math.h>
#include <stddef.h>
#include <string.h>

#define MAD_TO_DEVIATION 1.4826

static void keep(struct speed *speed, double rate)
{
    if (speed->steps % ((int64_t)1 << speed->thinnings) != 0)
        return;
    if (speed->kept == SPEED_KEPT) {
        speed->kept /= 2;
        speed->thinnings++;
        for (size_t i = 0; i < speed->kept; i++)
            speed->rates[i] = speed->rates[2 * i];
    }
    speed->rates[speed->kept++] = rate;
}

void speed_add(struct speed *speed, int64_t images, double seconds)
{
    double rate = (double)images / seconds;
    keep(speed, rate);
    speed->steps++;
    speed->images += (double)images;
    speed->seconds += seconds;
    double deviation = rate - speed->mean_rate;
    speed->mean_rate += deviation / (double)speed->steps;
    speed->squares += deviation * (rate - speed->mean_rate);
}

/* Hoare's selection, which reorders `values`. A sort would cost more than a short step does. */
static double nth_smallest(double *values, ptrdiff_t count, ptrdiff_t n)
{
    ptrdiff_t low = 0;
    ptrdiff_t high = count - 1;
    while (low < high) {
        double pivot = values[n];
        ptrdiff_t i = low;
        ptrdiff_t j = high;
        while (i <= j) {
            while (values[i] < pivot)
                i++;
            while (values[j] > pivot)
                j--;
            if (i <= j) {
                double held = values[i];
                values[i++] = values[j];
                values[j--] = held;
            }
        }
        if (j < n)
            low = i;
        if (n < i)
            high = j;
    }
    return values[n];
}

static double median(double *values, ptrdiff_t count)
{
    double upper = nth_smallest(values, count, count / 2);
    return count % 2 ? upper : (nth_smallest(values, count, count / 2 - 1) + upper) / 2;
}

struct speed_figures speed_figures(const struct speed *speed)
{
    if (speed->steps == 0)
        return (struct speed_figures){0};
    double scratch[SPEED_KEPT];
    memcpy(scratch, speed->rates, sizeof scratch);
    double middle = median(scratch, speed->kept);
    for (size_t i = 0; i < speed->kept; i++)
        scratch[i] = fabs(scratch[i] - middle);
    return (struct speed_figures){
        .images_per_sec = speed->images / speed->seconds,
        .uncertainty = sqrt(speed->squares) / (double)speed->steps,
        .jitter = MAD_TO_DEVIATION * median(scratch, speed->kept),
    };
}

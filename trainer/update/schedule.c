#include "trainer/update/schedule.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static bool take(const char **text, const char *word)
{
    size_t length = strlen(word);
    if (strncmp(*text, word, length) != 0)
        return false;
    *text += length;
    return true;
}

static bool take_positive(const char **text, double *number)
{
    char *end;
    *number = strtod(*text, &end);
    *text = end;
    return isfinite(*number) && *number > 0;
}

static bool take_drops(const char **text, struct schedule *schedule)
{
    double previous = 0;
    do {
        double epoch;
        if (schedule->drops == SCHEDULE_MAX_DROPS || !take_positive(text, &epoch) ||
            epoch <= previous)
            return false;
        schedule->drop_epochs[schedule->drops++] = previous = epoch;
    } while (take(text, ","));
    return true;
}

static bool take_schedule(const char **text, struct schedule *schedule)
{
    if (take(text, "constant")) {
        schedule->kind = SCHEDULE_CONSTANT;
    } else if (take(text, "cosine")) {
        schedule->kind = SCHEDULE_COSINE;
    } else if (take(text, "linear")) {
        schedule->kind = SCHEDULE_LINEAR;
    } else if (take(text, "step")) {
        schedule->kind = SCHEDULE_STEP;
        schedule->factor = 0.1;
        return (!take(text, ":") || take_drops(text, schedule)) &&
               (!take(text, ":") || take_positive(text, &schedule->factor));
    } else if (take(text, "exponential")) {
        schedule->kind = SCHEDULE_EXPONENTIAL;
        schedule->factor = 0.94;
        schedule->period_epochs = 2;
        return (!take(text, ":") || take_positive(text, &schedule->factor)) &&
               (!take(text, ":") || take_positive(text, &schedule->period_epochs));
    } else {
        return false;
    }
    return true;
}

int schedule_parse(struct schedule *schedule, const char *text, struct error *error)
{
    struct schedule parsed = {.warmup_epochs = schedule->warmup_epochs};
    const char *rest = text;
    if (!take_schedule(&rest, &parsed) || *rest || parsed.factor > 1)
        return error_set(error,
                         "'%s' is not a schedule; use constant, cosine, linear, step:30,60,80:0.1 "
                         "(up to %d rising epochs, then a factor of at most 1) or "
                         "exponential:0.94:2 (a factor, then its period in epochs)",
                         text, SCHEDULE_MAX_DROPS);
    *schedule = parsed;
    return 0;
}

static int drops_passed(const struct schedule *schedule, struct progress progress)
{
    if (schedule->drops == 0)
        return (progress.epoch >= 0.5 * progress.job_epochs) +
               (progress.epoch >= 0.75 * progress.job_epochs);
    int passed = 0;
    while (passed < schedule->drops && progress.epoch >= schedule->drop_epochs[passed])
        passed++;
    return passed;
}

static double decay(const struct schedule *schedule, struct progress progress)
{
    double span = progress.job_epochs - schedule->warmup_epochs;
    double done = span > 0 ? (progress.epoch - schedule->warmup_epochs) / span : 0;
    done = fmin(fmax(done, 0), 1);
    switch (schedule->kind) {
    case SCHEDULE_COSINE:
        return (1 + cos(M_PI * done)) / 2;
    case SCHEDULE_LINEAR:
        return 1 - done;
    case SCHEDULE_STEP:
        return pow(schedule->factor, drops_passed(schedule, progress));
    case SCHEDULE_EXPONENTIAL:
        return pow(schedule->factor, floor(progress.epoch / schedule->period_epochs));
    case SCHEDULE_CONSTANT:
        break;
    }
    return 1;
}

double schedule_factor(const struct schedule *schedule, struct progress progress)
{
    /* Warm-up counts to the step's end, so that the first step does not have rate zero. */
    double end = progress.epoch + progress.step_epochs;
    double warmth = end < schedule->warmup_epochs ? end / schedule->warmup_epochs : 1;
    return warmth * decay(schedule, progress);
}

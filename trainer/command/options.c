#include "trainer/command/options.h"

#include <string.h>

const char *const optimizer_names[] = {"sgd",  "momentum", "nesterov", "rmsprop",
                                       "adam", "adamw",    "adagrad",  NULL};
const char *const mode_names[] = {"sync", "async", NULL};
const char *const precision_names[] = {"fp32", "bf16", NULL};
const char *const wire_names[] = {"fp32", "bf16", "int8", NULL};

struct shell_word options_job_flag(const struct options *options)
{
    struct shell_word flag = {""};
    if (options->job && strcmp(options->job, "default") != 0)
        snprintf(flag.text, sizeof flag.text, " --job=%.400s", shell_word(options->job).text);
    return flag;
}

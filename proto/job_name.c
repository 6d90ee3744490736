#include "proto/job_name.h"

#include <stdio.h>
#include <string.h>

int job_name_check(const char *name, struct error *error)
{
    char clean[MAX_JOB_NAME_BYTES + 1];
    size_t size = strlen(name);
    if (size == 0 || size >= sizeof clean)
        return error_set(error, "a job's name has 1 to %d bytes, not %zu", MAX_JOB_NAME_BYTES,
                         size);
    text_clean(memcpy(clean, name, size + 1));
    if (strcmp(clean, name) != 0)
        return error_set(error,
                         "the job's name '%s' has a control character, or is not UTF-8; choose "
                         "one of plain text",
                         clean);
    return 0;
}

bool job_name_is_default(const char *name)
{
    return strcmp(name, DEFAULT_JOB) == 0;
}

struct shell_word job_name_flag(const char *name)
{
    struct shell_word flag = {""};
    if (!job_name_is_default(name))
        snprintf(flag.text, sizeof flag.text, " --job%c%.400s", *name == '-' ? '=' : ' ',
                 shell_word(name).text);
    return flag;
}

/* The command line of every program, parsed and explained from one table.
 *
 *     int64_t threads = 1;
 *     const struct flag flags[] = {
 *         {.heading = "Speed"},
 *         {"threads", "N", "event loops (default 1)", .integer = &threads, .min = 1, .max = 64},
 *         {0},
 *     };
 *     struct command command = {.name = "psd", .usage = "[FLAGS]", .flags = flags};
 *     flags_parse_or_exit(&command, argc, argv);
 *
 * --help, --version and --log-level are built in. A value follows its flag after a space or '=',
 * the last one given wins, and "--" ends the flags. Strings point into argv. */
#ifndef PSD_BASE_FLAGS_H
#define PSD_BASE_FLAGS_H

#include <stdbool.h>
#include <stdio.h>

#include "proto/base/error.h"
#include "proto/base/log.h"

#define EXIT_USAGE 2
#define FLAGS_MAX_WORDS 1024

struct words {
    size_t count;
    const char *items[FLAGS_MAX_WORDS];
};

struct flag {
    const char *name;       /* without its dashes */
    const char *value_name; /* "N", "FILE". NULL for a boolean; a choice lists its names */
    const char *help;       /* wrapped when shown; it should name the default */

    /* Exactly one target, which keeps its value unless the flag is given. */
    bool *boolean;       /* --name, --name=true, --name=false */
    int64_t *integer;    /* within min and max */
    double *real;        /* finite, and within min and max */
    uint64_t *size;      /* bytes, or 1.5G, 512M, 4GiB: powers of 1024 */
    const char **string; /* never empty */
    int *choice;         /* the index in `choices` */
    struct words *list;  /* repeatable; takes every word up to the next flag */

    double min, max;            /* inclusive. A max of 0 means none */
    const char *const *choices; /* ends with NULL */
    bool *given;                /* set if the flag is given; may be NULL */

    const char *heading; /* alone in its row: starts a section of --help */
};

struct command {
    const char *name;
    const char *usage;        /* what follows the name */
    const char *summary;      /* shown as it is, above the flags; may be NULL */
    const char *examples;     /* lines, shown indented below the flags; may be NULL */
    const struct flag *flags; /* ends with {0} */
    struct words *words;      /* gets the words that belong to no flag. NULL refuses them */

    enum log_level log_level; /* a result: LOG_INFO unless --log-level is given */
};

enum flags_result {
    FLAGS_WRONG = -1,
    FLAGS_OK,
    FLAGS_HELP,
    FLAGS_VERSION,
};

/* Answers --help and --version, and wrong usage with EXIT_USAGE. Returns only to run. */
void flags_parse_or_exit(struct command *command, int argc, char *const *argv);

/* For wrong usage that the table cannot see: prints it as the parser would, and exits. */
_Noreturn void flags_fail(const struct command *command, const char *format, ...) PRINTF_LIKE(2, 3);

/* The index of `word` in the NULL-terminated `names`. Else -1, and a sentence that calls it an
 * unknown `what` and offers the nearest name or all of them. */
int flags_choose(const char *what, const char *word, const char *const *names, struct error *error);

/* The two halves of flags_parse_or_exit(). */
enum flags_result flags_parse(struct command *command, int argc, char *const *argv,
                              struct error *error);
void flags_print_help(const struct command *command, FILE *out);

#endif

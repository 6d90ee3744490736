/* Passes a child's output on in whole lines, so that those of several children never mix. */
#pragma once

#include <uv.h>

struct output;

/* Returns NULL with errno set. What is written to *write_fd, which the caller closes, goes to
 * `target_fd` with `tag` before each line. */
struct output *output_open(uv_loop_t *loop, int target_fd, const char *tag, int *write_fd);

/* Passes on what is in the pipe, and frees the output, which may be NULL. */
void output_close(struct output *output);

/* A reader that takes nothing holds psrun up only until psrun is told to stop. Pending signals are
 * noticed; this is for one that was taken. */
void output_hurry(void);

/* `pulse` is called before every write, and several times a second while a reader holds one up.
 * It must write no output. */
void output_set_pulse(void (*pulse)(void *context), void *context);

/* log_to_stderr(), with the same limit on waiting. */
void output_log(void *context, int level, const char *line);

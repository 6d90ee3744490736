#include "psd/psrun/output.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/base/log.h"
#include "proto/base/util.h"

#define LINE_BYTES 65536 /* a longer line goes in pieces */
#define TAG_BYTES 32
#define PATIENCE_MS 1000
#define PULSE_MS 100
#define LAST_READS 64 /* empty the largest pipe, but do not follow a writer that goes on */

struct output {
    uv_poll_t poll;
    int fd, target_fd;
    char tag[TAG_BYTES];
    bool in_line; /* the start of this line has gone, and its tag with it */
    size_t used;
    char pending[LINE_BYTES];
};

static bool hurried;
static bool stuck[STDERR_FILENO + 1];
static void (*pulse)(void *context);
static void *pulse_context;

void output_set_pulse(void (*new_pulse)(void *context), void *context)
{
    pulse = new_pulse;
    pulse_context = context;
}

void output_hurry(void)
{
    hurried = true;
}

static bool is_told_to_stop(void)
{
    sigset_t pending;
    sigpending(&pending);
    return hurried || sigismember(&pending, SIGINT) || sigismember(&pending, SIGTERM) ||
           sigismember(&pending, SIGHUP);
}

/* Whether PIPE_BUF bytes can now be written without blocking. */
static bool await_room(int fd)
{
    struct pollfd target = {.fd = fd, .events = POLLOUT};
    for (uint64_t waited_ms = PULSE_MS;; waited_ms += PULSE_MS) {
        if (pulse)
            pulse(pulse_context);
        if (poll(&target, 1, stuck[fd] ? 0 : PULSE_MS) != 0)
            break;
        stuck[fd] = (stuck[fd] || waited_ms >= PATIENCE_MS) && is_told_to_stop();
        if (stuck[fd])
            return false;
    }
    stuck[fd] = false;
    return true;
}

void output_log(void *context, int level, const char *line)
{
    if (await_room(STDERR_FILENO))
        log_to_stderr(context, level, line);
}

/* Output that nobody takes is dropped: the job matters more than its log. */
static void write_all(int fd, const char *text, size_t size)
{
    while (size > 0 && await_room(fd)) {
        ssize_t written = write(fd, text, min_u64(size, PIPE_BUF));
        if (written < 0 && errno != EAGAIN && errno != EINTR)
            return;
        text += written > 0 ? written : 0;
        size -= written > 0 ? (size_t)written : 0;
    }
}

static void emit(struct output *output, const char *text, size_t size)
{
    static char line[TAG_BYTES + LINE_BYTES];
    size_t tag_size = output->in_line ? 0 : strlen(output->tag);
    memcpy(line, output->tag, tag_size);
    memcpy(line + tag_size, text, size);
    write_all(output->target_fd, line, tag_size + size);
    output->in_line = text[size - 1] != '\n' && text[size - 1] != '\r';
}

/* A progress bar ends its lines with a bare carriage return. */
static void emit_lines(struct output *output)
{
    const char *text = output->pending;
    size_t start = 0, used = output->used;
    for (size_t i = 0; i < used; i++) {
        if (text[i] == '\n' || (text[i] == '\r' && i + 1 < used && text[i + 1] != '\n')) {
            emit(output, text + start, i + 1 - start);
            start = i + 1;
        }
    }
    if (start == 0 && used == LINE_BYTES) {
        emit(output, text, used);
        start = used;
    }
    output->used -= start;
    memmove(output->pending, text + start, output->used);
}

static ssize_t take(struct output *output)
{
    ssize_t size = read(output->fd, output->pending + output->used, LINE_BYTES - output->used);
    if (size > 0) {
        output->used += (size_t)size;
        emit_lines(output);
    }
    return size;
}

static void on_readable(uv_poll_t *poll, int status UNUSED, int events UNUSED)
{
    if (take(CONTAINER_OF(poll, struct output, poll)) == 0)
        uv_poll_stop(poll);
}

struct output *output_open(uv_loop_t *loop, int target_fd, const char *tag, int *write_fd)
{
    int ends[2];
    struct output *output = calloc(1, sizeof *output);
    if (!output || pipe2(ends, O_CLOEXEC) < 0) {
        free(output);
        return NULL;
    }
    output->fd = ends[0];
    output->target_fd = target_fd;
    snprintf(output->tag, sizeof output->tag, "%s", tag);
    uv_poll_init(loop, &output->poll, output->fd); /* which makes it non-blocking */
    uv_poll_start(&output->poll, UV_READABLE, on_readable);
    *write_fd = ends[1];
    return output;
}

static void free_output(uv_handle_t *handle)
{
    struct output *output = CONTAINER_OF(handle, struct output, poll);
    close(output->fd);
    free(output);
}

void output_close(struct output *output)
{
    if (!output)
        return;
    for (int i = 0; i < LAST_READS && take(output) > 0; i++) {
    }
    if (output->used > 0 || output->in_line) {
        output->pending[output->used] = '\n';
        emit(output, output->pending, output->used + 1);
    }
    uv_close((uv_handle_t *)&output->poll, free_output);
}

#include "trainer/report/console.h"

#include "proto/base/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define REDRAW_NS 200000000
#define BAR_WIDTH 20

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char progress[160]; /* empty when none is shown */
static uint64_t drawn_ns;

static void erase(void)
{
    if (progress[0])
        fputs("\r\033[K", stderr);
}

static void draw(void)
{
    if (!progress[0])
        return;
    /* A line that wraps cannot be erased. */
    struct winsize window = {0};
    bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
    fprintf(stderr, "%.*s", known ? window.ws_col - 1 : 79, progress);
}

void console_print(const char *format, ...)
{
    pthread_mutex_lock(&lock);
    erase();
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    fflush(stdout);
    draw();
    pthread_mutex_unlock(&lock);
}

void console_log(void *context, int level, const char *line)
{
    pthread_mutex_lock(&lock);
    erase();
    log_to_stderr(context, level, line);
    draw();
    pthread_mutex_unlock(&lock);
}

static bool can_redraw(void)
{
    const char *terminal = getenv("TERM");
    return isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0);
}

static void compose(const char *label, double fraction, double seconds_left)
{
    char bar[BAR_WIDTH + 1] = {0};
    for (int i = 0; i < BAR_WIDTH; i++)
        bar[i] = i + 1 <= fraction * BAR_WIDTH ? '#' : '.';
    char left[40] = "";
    if (seconds_left >= 0 && seconds_left < 1e9) {
        long seconds = (long)seconds_left;
        snprintf(left, sizeof left, ", %ld:%02ld:%02ld left", seconds / 3600, seconds / 60 % 60,
                 seconds % 60);
    }
    snprintf(progress, sizeof progress, "[%s] %d%%%s: %s", bar, (int)(fraction * 100), left, label);
}

void console_progress(const char *label, double fraction, double seconds_left)
{
    uint64_t now_ns = monotonic_ns();
    pthread_mutex_lock(&lock);
    if (now_ns - drawn_ns >= REDRAW_NS) {
        drawn_ns = now_ns;
        if (can_redraw()) {
            erase();
            compose(label, fraction, seconds_left);
            draw();
        }
    }
    pthread_mutex_unlock(&lock);
}

void console_end_progress(void)
{
    pthread_mutex_lock(&lock);
    erase();
    progress[0] = '\0';
    pthread_mutex_unlock(&lock);
}

#include "psd/psctl/watch.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "psd/psctl/trend.h"
#include "psd/psctl/view.h"

#define FRAME_MS 1000
#define ANSWER_MS 900   /* a frame waits this long for a shard, */
#define MISSED_FRAMES 3 /* and then shows its older report this often */

/* The alternate screen, no cursor, and no wrapping should a character be wider than it seemed. */
#define ENTER_SCREEN "\033[?1049h\033[?25l\033[?7l"
#define LEAVE_SCREEN "\033[?7h\033[?25h\033[?1049l"
#define CURSOR_HOME "\033[H"

struct watched_shard {
    struct trend trend;
    bool asked; /* in this frame */
    unsigned missed_frames;
};

struct watch {
    struct console *console;
    struct watched_shard *shards; /* as the terminals are */
    uint32_t room;
    bool json, on_screen;
    json_t *status; /* of the newest frame */
    char clock[16];
    struct error farewell;
};

static volatile sig_atomic_t must_quit, must_suspend, must_redraw;

static void on_signal(int number)
{
    if (number == SIGTSTP)
        must_suspend = 1;
    else if (number == SIGWINCH || number == SIGCONT)
        must_redraw = 1;
    else
        must_quit = 1;
}

/* Without SA_RESTART, so that a write to a full pipe gives way too. */
static void catch_signal(int number)
{
    struct sigaction action = {.sa_handler = on_signal};
    sigaction(number, &action, NULL);
}

/* ---- Output */

static bool is_screen(void)
{
    const char *kind = getenv("TERM");
    return isatty(STDOUT_FILENO) && kind && *kind && strcmp(kind, "dumb") != 0;
}

static void take_screen(void)
{
    static char buffer[64 * KIB]; /* a frame goes out in one piece, and does not flicker */
    static const int numbers[] = {SIGHUP, SIGQUIT, SIGTSTP, SIGCONT, SIGWINCH};
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        catch_signal(numbers[i]);
    fputs(ENTER_SCREEN, stdout);
}

static void leave_screen(void)
{
    fputs(LEAVE_SCREEN, stdout);
    fflush(stdout);
}

static void suspend(void)
{
    must_suspend = 0;
    leave_screen();
    signal(SIGTSTP, SIG_DFL);
    raise(SIGTSTP);
    catch_signal(SIGTSTP);
    fputs(ENTER_SCREEN, stdout);
    must_redraw = 1;
}

static void draw(const struct watch *watch)
{
    struct view view = {.out = stdout, .clock = watch->clock, .farewell = watch->farewell.text};
    must_redraw = 0;
    if (watch->on_screen) {
        struct winsize size = {0};
        ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
        view.rows = size.ws_row ? size.ws_row : 24;
        view.columns = size.ws_col ? size.ws_col : 80;
        fputs(CURSOR_HOME, stdout);
    }
    if (watch->json) {
        json_dumpf(watch->status, stdout, JSON_COMPACT | JSON_REAL_PRECISION(6));
        putchar('\n');
    } else {
        view_print(&view, watch->status);
    }
}

/* ---- Frames */

static uint64_t now_ms(void)
{
    return monotonic_ns() / 1000000;
}

/* Asks each shard once in a frame, as soon as it can be asked. Returns whether all have answered,
 * or cannot. */
static bool gather(struct watch *watch)
{
    bool all = true;
    for (uint32_t i = 0; i < watch->console->shards.count; i++) {
        struct terminal *terminal = &watch->console->terminals[i];
        if (terminal->remote.channel && !terminal->expected && !watch->shards[i].asked) {
            watch->shards[i].asked = true;
            terminal_survey(terminal, !string_at(watch->status, "job"));
        }
        all &= !terminal->expected;
    }
    return all && !(watch->console->roll.charter && roll_is_expecting(&watch->console->roll));
}

static void note_silence(struct watch *watch)
{
    for (uint32_t i = 0; i < watch->console->shards.count; i++) {
        struct terminal *terminal = &watch->console->terminals[i];
        struct watched_shard *shard = &watch->shards[i];
        shard->missed_frames = terminal->expected ? shard->missed_frames + 1 : 0;
        if (shard->missed_frames >= MISSED_FRAMES)
            terminal->report = NULL;
        if (shard->missed_frames >= MISSED_FRAMES ||
            (!terminal->report && !terminal->loss.text[0])) {
            const char *cause =
                terminal->remote.channel ? terminal->remote.channel->dialling : NULL;
            error_format(&terminal->loss, "%s", cause ? cause : "it does not answer");
        }
    }
}

static int make_frame(struct watch *watch, struct error *error)
{
    note_silence(watch);
    json_t *status = status_merge(watch->console);
    if (!status)
        return error_set(error, "out of memory");
    json_decref(watch->status);
    watch->status = status;
    trend_begin(status);
    for (uint32_t i = 0; i < watch->console->shards.count; i++)
        trend_add(&watch->shards[i].trend, &watch->console->terminals[i], status);
    trend_judge(status);
    time_t now = time(NULL);
    struct tm local;
    strftime(watch->clock, sizeof watch->clock, "%H:%M:%S", localtime_r(&now, &local));
    json_object_set_new(status, "unix_time", json_integer(now));
    if (string_at(status, "job"))
        error_format(&watch->farewell, "Last seen: job %s at step %lld, at %s",
                     string_at(status, "job"), integer_at(status, "step"), watch->clock);
    return 0;
}

static int dial(struct watch *watch, struct error *error)
{
    for (uint32_t i = 0; i < watch->room; i++)
        watch->shards[i].asked = false;
    return console_dial(watch->console, error);
}

static int run(struct watch *watch, struct error *error)
{
    struct console *console = watch->console;
    uint64_t began_ms = 0;
    bool gathering = false;
    while (!must_quit) {
        if (!gathering && (!watch->status || now_ms() - began_ms >= FRAME_MS)) {
            began_ms = now_ms();
            gathering = true;
            if (dial(watch, error) < 0)
                return -1;
        }
        if (gathering && console_is_behind(console) && dial(watch, error) < 0)
            return -1;
        if (gathering && (gather(watch) || now_ms() - began_ms >= ANSWER_MS)) {
            gathering = false;
            if (console_check_lasting(console, error) < 0 || make_frame(watch, error) < 0)
                return -1;
            must_redraw = 1;
        }
        if (must_suspend)
            suspend();
        if (must_redraw && watch->status)
            draw(watch);
        if (fflush(stdout) != 0 || ferror(stdout)) {
            if (errno == EPIPE || must_quit)
                return 0;
            if (errno != EINTR)
                return error_set(error, "cannot write the status: %s", strerror(errno));
            clearerr(stdout);
        }
        console_wait(console, NULL);
    }
    return 0;
}

int watch_run(struct console *console, bool json, struct error *error)
{
    static const struct log silence; /* a line of the log would tear the screen */
    struct watch watch = {.console = console, .json = json, .on_screen = !json && is_screen()};
    watch.room = (uint32_t)max_u64(console->shards.count, MAX_MEMBERS);
    watch.shards = calloc(watch.room, sizeof *watch.shards);
    if (!watch.shards)
        return error_set(error, "out of memory");
    console->log = &silence;
    catch_signal(SIGINT);
    catch_signal(SIGTERM);
    if (watch.on_screen)
        take_screen();
    int result = run(&watch, error);
    if (watch.on_screen)
        leave_screen();
    for (uint32_t i = 0; i < watch.room; i++)
        trend_free(&watch.shards[i].trend);
    free(watch.shards);
    json_decref(watch.status);
    return result;
}

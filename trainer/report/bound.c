#include "trainer/report/bound.h"

#include "proto/base/cores.h"
#include "proto/base/text.h"
#include "proto/base/util.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Input and the exchange run beside compute, so a wait for either that lasts means that it sets the
 * pace. A shorter one than this is the jitter of any job. */
#define NOTABLE_SHARE 0.2

/* A thread that was busy for this part of the wait for it was no faster than the link. */
#define BUSY_THREAD 0.7

/* An I/O thread also has about this part of the compute to work in. */
#define OVERLAPPED 0.5

/* On a link that all share, somebody is last too. One that is so for this part of the wait has a
 * slow link of its own. */
#define OWN_LINK 0.75

/* With no link in between, one that ran for less than this part was kept from running. */
#define STARVED_SHARD 0.3

struct finding {
    const struct time_spent *spent;
    const struct setting *setting;
    struct bound bound;
};

static double share_of(const struct finding *finding, double seconds)
{
    return fmin(fmax(seconds / finding->spent->seconds, 0), 1);
}

static double percent(const struct finding *finding, double seconds)
{
    return 100 * share_of(finding, seconds);
}

static void PRINTF_LIKE(2, 3) say(struct finding *finding, const char *format, ...)
{
    char *sentence = finding->bound.sentence;
    size_t length = strlen(sentence);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sentence + length, sizeof finding->bound.sentence - length, format, arguments);
    va_end(arguments);
}

static void conclude(struct finding *finding, const char *cause, double seconds)
{
    finding->bound.cause = cause;
    finding->bound.share = share_of(finding, seconds);
}

/* Says so if this worker was the job's slowest: it was late, or held others for `seconds` or more.
 */
static bool tell_of_others(struct finding *finding, double seconds)
{
    const struct time_spent *spent = finding->spent;
    bool holds = spent->by_others_seconds >= fmax(NOTABLE_SHARE * spent->seconds, seconds);
    bool late = spent->late_steps > 0 && 2 * spent->late_steps >= spent->steps;
    if (holds)
        say(finding, ", and other workers waited for it for %.0f%%",
            percent(finding, spent->by_others_seconds));
    else if (late)
        say(finding, ", and came too late to count in %" PRId64 " step%s", spent->late_steps,
            plural((uint64_t)spent->late_steps));
    return holds || late;
}

static void blame_compute(struct finding *finding, double seconds)
{
    const struct setting *setting = finding->setting;
    conclude(finding, "compute", seconds);
    say(finding, "%scompute: this worker computed for %.0f%% of the time",
        setting->emulated ? "emulated " : "", percent(finding, seconds));
    if (share_of(finding, finding->spent->chore_seconds) >= NOTABLE_SHARE)
        say(finding, ", with %.0f%% in evaluating and saving; raise --eval-every or --save-every",
            percent(finding, finding->spent->chore_seconds));
    else if (tell_of_others(finding, seconds / 3))
        say(finding, "; give it a smaller --batch-size than theirs, or a faster device");
    else if (setting->evaluates_only)
        say(finding, "; try %s", setting->on_cpu ? "a GPU or more cores" : "more GPUs");
    else
        say(finding, "; try %s or more workers",
            setting->on_cpu ? "a GPU, more cores" : "more GPUs");
}

static void blame_input(struct finding *finding, double seconds)
{
    conclude(finding, "input", seconds);
    say(finding, "input: this worker waited for images for %.0f%% of the time",
        percent(finding, seconds));
    tell_of_others(finding, seconds / 3);
    say(finding, "; store smaller images, or give it more cores or a faster disk");
}

static void blame_others(struct finding *finding, double seconds)
{
    const struct time_spent *spent = finding->spent;
    double part = spent->for_worker_seconds / (spent->for_others_seconds + spent->for_last_seconds);
    char name[sizeof spent->worker_name];
    memcpy(name, spent->worker_name, sizeof name);
    text_clean(name);
    conclude(finding, "worker", seconds);
    finding->bound.worker = spent->worker;
    if (part >= 0.5)
        say(finding,
            "worker %d (%s): this worker waited for it for %.0f%% of the time; its own closing "
            "line says why it is slow, or",
            spent->worker, name, percent(finding, part * seconds));
    else
        say(finding,
            "other workers in turn: this worker waited for them for %.0f%% of the time, most of "
            "all for worker %d (%s);",
            percent(finding, seconds), spent->worker, name);
    if (finding->setting->async)
        say(finding, " raise --max-staleness");
    else if (finding->setting->all_reduces)
        say(finding, " give slower workers a smaller --batch-size");
    else
        say(finding, " use --aggregate or --mode async, which do not wait for the slowest");
}

static void conclude_link(struct finding *finding, const char *limit, const char *name,
                          double seconds)
{
    conclude(finding, "link", seconds);
    finding->bound.limit = limit;
    say(finding, "the link's %s: this worker waited for the network for %.0f%% of the time, ", name,
        percent(finding, seconds));
}

/* A shard's link carries a model for each worker that it serves, and int8 a quarter of fp32. */
static void blame_rate(struct finding *finding, double seconds)
{
    const struct time_spent *spent = finding->spent;
    const struct setting *setting = finding->setting;
    double mbit = 8e-6 / spent->seconds;
    conclude_link(finding, "rate", "rate", seconds);
    say(finding, "with %.*f Mbit/s out and %.*f in", mbit * (double)spent->bytes_sent < 10,
        mbit * (double)spent->bytes_sent, mbit * (double)spent->bytes_received < 10,
        mbit * (double)spent->bytes_received);
    bool own = tell_of_others(finding, OWN_LINK * seconds);
    int int8_gain = setting->fp32_wire ? 4 : setting->int8_wire ? 1 : 2;
    say(finding, own ? "; check its own link, or try " : "; try ");
    if (!own && setting->workers > int8_gain * setting->shards)
        say(finding, "more shards on hosts of their own, up to %d", setting->workers);
    else
        say(finding, setting->int8_wire ? "a larger --batch-size" : "--wire int8");
}

static void blame_delay(struct finding *finding, double seconds)
{
    double trip_ms = 1000 * finding->spent->round_trip_seconds;
    conclude_link(finding, "delay", "delay", seconds);
    say(finding, "and each step needs a round trip of %.*f ms", trip_ms < 10 ? 2 : 0, trip_ms);
    tell_of_others(finding, OWN_LINK * seconds);
    say(finding, "; try a larger --batch-size, which needs fewer steps");
}

/* A connection is on one thread, and a shard has one for each of its own. */
static void blame_io_threads(struct finding *finding, double seconds)
{
    const struct time_spent *spent = finding->spent;
    const struct setting *setting = finding->setting;
    int usable = spent->connections < setting->cores ? spent->connections : setting->cores;
    usable = usable < MAX_IO_THREADS ? usable : MAX_IO_THREADS;
    conclude_link(finding, "cpu", "CPU", seconds);
    say(finding, "and its busiest I/O thread ran for %.0f%%",
        percent(finding, spent->io_cpu_seconds));
    tell_of_others(finding, OWN_LINK * seconds);
    if (spent->io_threads < usable)
        say(finding, "; set PSD_IO_THREADS=%d", usable);
    else if (spent->connections < setting->cores)
        say(finding, "; give psd more --threads, each of which gets a connection of its own");
    else
        say(finding, "; try %s", setting->fp32_wire ? "--wire bf16" : "a larger --batch-size");
}

static void blame_links_of_others(struct finding *finding, double seconds)
{
    conclude(finding, "link", seconds);
    say(finding,
        "the link: this worker shares memory with the shards, and waited for other workers' "
        "gradients to cross the network for %.0f%% of the time; their closing lines name its limit",
        percent(finding, seconds));
}

static void blame_shards(struct finding *finding, double seconds)
{
    const struct time_spent *spent = finding->spent;
    conclude(finding, "shards", seconds);
    say(finding,
        "the shards' CPU: this worker waited for updates for %.0f%% of the time, and their busiest "
        "thread, on shard %d, ran for %.0f%%; ",
        percent(finding, seconds), spent->shard, percent(finding, spent->shard_cpu_seconds));
    if (spent->shard_cpu_seconds < STARVED_SHARD * seconds)
        say(finding, "it lacked a free core or stood still, so leave it one, or try a larger "
                     "--batch-size");
    else if (finding->setting->embedded)
        say(finding, "try a larger --batch-size, or --ps with a psd that has more --threads");
    else
        say(finding, "give psd more --threads, add shards, or try a larger --batch-size");
}

static void blame_faults(struct finding *finding, double seconds)
{
    const struct time_spent *spent = finding->spent;
    conclude(finding, "fault", seconds);
    if (spent->rejoin_seconds >= spent->stall_seconds)
        say(finding,
            "lost shards: this worker joined again %" PRId64 " time%s, which took %.0f%% of the "
            "time; its log and theirs say why",
            spent->rejoins, plural((uint64_t)spent->rejoins),
            percent(finding, spent->rejoin_seconds));
    else
        say(finding,
            "a stall: this worker was stopped in a wait that had taken %.0f%% of the time; its log "
            "or psctl status%s says for whom",
            percent(finding, spent->stall_seconds), finding->setting->job_flag.text);
}

struct bound bound_find(const struct time_spent *spent, const struct setting *setting)
{
    struct finding finding = {spent, setting, {.sentence = "bounded by "}};
    double input = spent->input_seconds;
    double faults = fmin(spent->rejoin_seconds + spent->stall_seconds, spent->exchange_seconds);
    double others = fmin(spent->for_others_seconds, spent->exchange_seconds - faults);
    double rest = spent->exchange_seconds - faults - others;
    bool busy_shard = spent->shard_cpu_seconds >= BUSY_THREAD * rest;
    double computed = spent->seconds - input - spent->exchange_seconds;
    bool busy_io = setting->over_tcp && spent->io_cpu_seconds > spent->shard_cpu_seconds &&
                   spent->io_cpu_seconds >= BUSY_THREAD * (rest + OVERLAPPED * computed);
    if (!busy_shard && spent->for_last_seconds >= OWN_LINK * rest) {
        others += fmin(spent->for_last_seconds, rest);
        rest -= fmin(spent->for_last_seconds, rest);
    }
    double longest = fmax(fmax(input, faults), fmax(others, rest));
    if (share_of(&finding, longest) < NOTABLE_SHARE)
        blame_compute(&finding, computed);
    else if (longest == input)
        blame_input(&finding, input);
    else if (longest == faults)
        blame_faults(&finding, faults);
    else if (longest == others)
        blame_others(&finding, others);
    else if (busy_io)
        blame_io_threads(&finding, rest);
    else if (!busy_shard && (double)spent->steps * spent->round_trip_seconds >= rest / 2)
        blame_delay(&finding, rest);
    else if (!busy_shard && setting->over_tcp)
        blame_rate(&finding, rest);
    else if (!busy_shard && spent->for_links_seconds >= rest / 2)
        blame_links_of_others(&finding, rest);
    else
        blame_shards(&finding, rest);
    say(&finding, ".");
    return finding.bound;
}

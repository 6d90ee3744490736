/* psd: one shard of the parameter server. */
#include <ctype.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "proto/base/flags.h"
#include "psd/cold_store.h"
#include "psd/disk.h"
#include "psd/machine.h"
#include "psd/metrics/exporter.h"
#include "psd/systemd.h"

#define DEFAULT_MEMORY_SHARE 0.9

/* timeout(1) delivers one request twice, and a parent's death once for each of its threads. */
#define ECHO_NS 1000000000

struct settings {
    struct shard_config config;
    struct address listen, metrics;
    bool serves_metrics, keeps_checkpoints;
    const char *checkpoint_dir, *table_dir, *secret_file;
    struct log log;
};

struct daemon {
    struct settings settings;
    struct server server;
    struct disk disk;
    struct exporter exporter;
    struct secret secret;
    struct systemd systemd;
    uv_signal_t signals[2];
    uint64_t terminating_ns; /* since then, unless 0 */
};

static void parse_shard(const struct command *command, const char *text,
                        struct shard_config *config)
{
    char *end = NULL;
    unsigned long index = strtoul(text, &end, 10), count = 0;
    if (isdigit((unsigned char)*text) && *end == '/' && isdigit((unsigned char)end[1]))
        count = strtoul(end + 1, &end, 10);
    if (count == 0 || count > MAX_SHARDS || *end)
        flags_fail(command, "--shard takes I/N, such as 0/2, with N from 1 to %d; not '%s'",
                   MAX_SHARDS, text);
    if (index >= count)
        flags_fail(command,
                   "--shard %s does not exist: shards count from 0, so the last is %lu/%lu", text,
                   count - 1, count);
    config->index = (uint32_t)index;
    config->count = (uint32_t)count;
}

static void parse_address(const struct command *command, const char *flag, const char *text,
                          struct address *address)
{
    struct error error;
    if (address_parse(address, text, &error) < 0)
        flags_fail(command, "%s: %s", flag, error.text);
    if (address->local)
        flags_fail(command, "%s takes host:port or :port, not '%s'", flag, text);
}

static void parse_sponsors(const struct command *command, const char *text, bool has_shard,
                           struct shard_config *config)
{
    struct error error;
    if (has_shard)
        flags_fail(command,
                   "--join contradicts --shard: a shard that joins gets its part from the set");
    if (!(config->sponsors = address_parse_list(text, &config->sponsor_count, &error)))
        flags_fail(command, "--join: %s", error.text);
    for (uint32_t i = 0; i < config->sponsor_count; i++) {
        if (config->sponsors[i].local || config->sponsors[i].port == 0)
            flags_fail(command, "--join takes a running shard's host:port, not '%s'",
                       config->sponsors[i].text);
    }
}

static void parse_settings(struct settings *settings, int argc, char **argv)
{
    struct shard_config *config = &settings->config;
    const char *shard = "0/1", *listen = ":50000", *metrics = NULL, *join = NULL;
    bool has_shard = false;
    int64_t threads = server_default_lanes(), steps = 0, keep = 2, copies = 1;
    double timeout = DEFAULT_TIMEOUT_MS / 1000.0, seconds = 0;
    double step_timeout = DEFAULT_STEP_TIMEOUT_MS / 1000.0;
    config->max_bytes = (uint64_t)(DEFAULT_MEMORY_SHARE * (double)machine_memory_bytes());
    const struct flag flags[] = {
        {"shard", "I/N", "which of how many shards this is, from 0 (default 0/1)", .string = &shard,
         .given = &has_shard},
        {"listen", "ADDR",
         "host:port, [v6]:port, or :port for every address. Port 0 takes a free "
         "one, which the log names (default :50000)",
         .string = &listen},
        {"threads", "N",
         "event loops that move and update chunks (default: one for every 4 "
         "processors, at most 4)",
         .integer = &threads, .min = 1, .max = MAX_LANES},
        {"exit-when-done", NULL,
         "exit once no job is left: 0 when each has ended and is stored, and 1 when the workers of "
         "one have been gone "
         "for two timeouts",
         .boolean = &config->exit_when_done},
        {"timeout", "SECONDS",
         "evict a worker that is silent for this long; a long step is not "
         "silence (default 20)",
         .real = &timeout, .min = MIN_TIMEOUT_MS / 1000.0, .max = 86400},
        {"step-timeout", "SECONDS",
         "evict a worker that keeps the others waiting for this long, and for ten usual steps. "
         "Shard 0's setting counts (default 600)",
         .real = &step_timeout, .min = MIN_TIMEOUT_MS / 1000.0, .max = 1e9},
        {"max-memory", "SIZE",
         "refuse a job with which all would need more here, such as 16G (default: 90% of the "
         "machine or its cgroup)",
         .size = &config->max_bytes},
        {"table-dir", "DIR",
         "keep the rows of tables that do not fit in --max-memory here, best on a local SSD. It is "
         "scratch space, which shards may share (default: refuse such rows)",
         .string = &settings->table_dir},
        {"secret-file", "FILE",
         "serve only clients that hold the same secret (default: psd/secret in $XDG_CONFIG_HOME or "
         "~/.config, made on first use). 'none' serves anyone, without encryption",
         .string = &settings->secret_file},
        {"metrics", "ADDR",
         "serve Prometheus metrics at /metrics, and checks at /healthz and /readyz, "
         "such as :9500. They need no secret",
         .string = &metrics, .given = &settings->serves_metrics},
        {.heading = "Copies"},
        {"copies", "N",
         "with 2, every part of a job also lives on a second shard, which takes over if the first "
         "is lost. All shards of a set need the same (default 1)",
         .integer = &copies, .min = 1, .max = 2},
        {"join", "ADDRS",
         "add this shard to the set of any of these, in place of --shard. Its jobs spread over it "
         "as they train. Shards that are all given the same list of themselves found a set",
         .string = &join},
        {.heading = "Checkpoints"},
        {"checkpoint-dir", "DIR",
         "write checkpoints here, and let any worker resume from them. Shards may share it. 'none' "
         "writes none (default: psd/ in $XDG_STATE_HOME or ~/.local/state, which only recovers a "
         "job, and keeps the newest few)",
         .string = &settings->checkpoint_dir},
        {"checkpoint-steps", "N", "write one every N steps. Shard 0's setting counts",
         .integer = &steps, .min = 1},
        {"checkpoint-secs", "N",
         "or every N seconds (default 300, and less for a young job, unless steps are given)",
         .real = &seconds, .min = 0.001, .max = 1e9},
        {"checkpoint-keep", "N", "how many of a job's stay (default 2)", .integer = &keep, .min = 2,
         .max = 1000},
        {0},
    };
    struct command command = {
        .name = "psd",
        .usage = "[FLAGS]",
        .summary =
            "One shard of a parameter server. It needs no model: its first worker brings the job.",
        .examples = "psd --shard 0/2 --listen :50000      # on host0\n"
                    "psd --shard 1/2 --listen :50000      # on host1\n"
                    "worker --ps host0:50000,host1:50000  # on each worker's host\n"
                    "psd --shard 0/2 --copies 2           # survives the loss of a host\n"
                    "psd --join host0:50000               # adds a shard to a running set\n"
                    "psd --checkpoint-dir /var/lib/psd --secret-file /etc/psd/secret\n",
        .flags = flags,
        .environment = true,
    };
    flags_parse_or_exit(&command, argc, argv);
    parse_shard(&command, shard, config);
    parse_address(&command, "--listen", listen, &settings->listen);
    config->copies = (uint32_t)copies;
    if (join)
        parse_sponsors(&command, join, has_shard, config);
    if (metrics)
        parse_address(&command, "--metrics", metrics, &settings->metrics);
    config->other_descriptors = metrics ? EXPORTER_DESCRIPTORS : 0;
    settings->keeps_checkpoints =
        !settings->checkpoint_dir || strcmp(settings->checkpoint_dir, "none") != 0;
    if ((steps > 0 || seconds > 0) && !settings->keeps_checkpoints)
        flags_fail(&command, "--checkpoint-%s contradicts --checkpoint-dir none",
                   steps ? "steps" : "secs");
    settings->log = (struct log){log_to_stderr, "psd", command.log_level};
    config->log = &settings->log;
    config->lane_count = (uint32_t)threads;
    config->timeout_ms = (uint32_t)(timeout * 1000);
    config->step_timeout_ms = (uint64_t)(step_timeout * 1000);
    config->checkpoints_early = !steps && seconds <= 0 && !settings->checkpoint_dir;
    config->further_checkpoints = (uint32_t)keep - 2;
    config->chained_bytes = CHAINED_BYTES;
    config->checkpoint_steps = (uint64_t)steps;
    config->checkpoint_ms =
        (uint64_t)(1000 * (steps || seconds > 0 ? seconds : DEFAULT_CHECKPOINT_SECS));
}

static void on_signal(uv_signal_t *handle, int number)
{
    struct daemon *daemon = handle->data;
    const struct log *log = &daemon->settings.log;
    if (daemon->terminating_ns) {
        if (monotonic_ns() - daemon->terminating_ns < ECHO_NS)
            return;
        log_warning(log, "a second signal: exiting at once");
        _Exit(EXIT_FAILURE); /* a checkpoint that is half written has no name yet */
    }
    daemon->terminating_ns = monotonic_ns();
    const char *manner = shard_would_drain(daemon->server.shard) ? " once this shard is drained"
                         : daemon->settings.keeps_checkpoints
                             ? " after a last checkpoint, if one is needed"
                             : "";
    log_info(log, "%s: exiting%s", number == SIGINT ? "SIGINT" : "SIGTERM", manner);
    systemd_stopping(&daemon->systemd);
    shard_terminate(daemon->server.shard);
    net_leave(&daemon->server.net);
}

static volatile sig_atomic_t idle_status = EXIT_SUCCESS;

/* Before and after it serves, psd has nothing to save. The first process of a container needs a
 * handler even so, or the kernel drops the signal. */
static void on_idle_signal(int number UNUSED)
{
    _Exit(idle_status);
}

/* Closing libuv's handles would bring back the default action, and a signal would hide `status`. */
static void unwatch_signals(struct daemon *daemon, int status)
{
    idle_status = status;
    for (size_t i = 0; i < COUNT_OF(daemon->signals); i++) {
        int number = daemon->signals[i].signum;
        if (number) {
            uv_signal_stop(&daemon->signals[i]);
            signal(number, on_idle_signal);
        }
    }
}

static void watch_signals(struct daemon *daemon)
{
    static const int numbers[] = {SIGINT, SIGTERM};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        uv_signal_init(&daemon->server.net.loop, &daemon->signals[i]);
        daemon->signals[i].data = daemon;
        uv_signal_start(&daemon->signals[i], on_signal, numbers[i]);
    }
}

static int start(struct daemon *daemon, struct error *error)
{
    struct settings *settings = &daemon->settings;
    struct shard_config *config = &settings->config;
    if (secret_open(&daemon->secret, settings->secret_file, SECRET_FOR_SERVER, &config->secret,
                    error) < 0)
        return -1;
    if (settings->table_dir &&
        !(config->cold = cold_store_open(settings->table_dir, config->log, error)))
        return -1;
    if (settings->keeps_checkpoints) {
        const char *advice = "give --checkpoint-dir another folder, or 'none'";
        if (disk_init(&daemon->disk, settings->checkpoint_dir, advice, config, &daemon->server,
                      error) < 0)
            return -1;
        config->disk = &daemon->disk.requests;
    }
    net_await_own_name(&settings->listen, config->timeout_ms, config->log);
    /* The port comes first: if another psd has it, that one's folder must stay untouched. */
    if (server_open(&daemon->server, *config, &settings->listen, error) < 0)
        return -1;
    struct exporter *exporter = settings->serves_metrics ? &daemon->exporter : NULL;
    if (exporter)
        net_await_own_name(&settings->metrics, config->timeout_ms, config->log);
    if (exporter && exporter_open(exporter, &daemon->server, config, &settings->metrics, error) < 0)
        return -1;
    if (config->disk && disk_open(&daemon->disk, error) < 0)
        return -1;
    if (exporter && exporter_start(exporter, error) < 0)
        return -1;
    watch_signals(daemon);
    if (!config->secret && !daemon->server.tcp.loopback)
        log_warning(config->log, "anyone who reaches this port can read and change the job, "
                                 "because of --secret-file none");
    struct error who = {"a new shard"};
    if (config->sponsor_count == 0)
        error_format(&who, "shard %u/%u", config->index, config->count);
    log_info(config->log, "%s is listening on %s with %u thread%s", who.text,
             daemon->server.tcp.address, config->lane_count, plural(config->lane_count));
    systemd_ready(&daemon->systemd, &daemon->server, config->log);
    return 0;
}

int main(int argc, char **argv)
{
    static struct daemon daemon;
    parse_settings(&daemon.settings, argc, argv);
    signal(SIGINT, on_idle_signal);
    signal(SIGTERM, on_idle_signal);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    machine_raise_file_limit();
    struct error error;
    int status = EXIT_FAILURE;
    if (start(&daemon, &error) == 0)
        status = server_run(&daemon.server);
    else
        log_error(&daemon.settings.log, "%s", error.text);
    unwatch_signals(&daemon, status);
    disk_settle(&daemon.disk);
    exporter_close(&daemon.exporter);
    server_close(&daemon.server);
    cold_store_close(daemon.settings.config.cold);
    return status;
}

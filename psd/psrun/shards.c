#include "psd/psrun/shards.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/base/text.h"
#include "psd/psrun/place.h"

static void pass(const char *variable, const char *value)
{
    if (value)
        setenv(variable, value, true);
}

static void prepare(const void *context)
{
    const struct shard_process *shard = context;
    const struct settings *settings = shard->settings;
    char text[ADDRESS_BYTES];
    /* Slurm's --signal warns every process of a step that its time runs out. */
    signal(SIGUSR1, SIG_IGN);
    signal(SIGUSR2, SIG_IGN);
    unsetenv("NOTIFY_SOCKET");
    unsetenv("PSD_EXIT_WHEN_DONE");
    unsetenv("PSD_JOIN");
    snprintf(text, sizeof text, "%d", shard->copies);
    pass("PSD_COPIES", text);
    pass("PSD_SECRET_FILE", trust_is_default(shard->trust) ? NULL : shard->trust->file);
    pass("PSD_CHECKPOINT_DIR", settings->checkpoint_dir);
    pass("PSD_CHECKPOINT_STEPS", settings->checkpoint_steps);
    pass("PSD_CHECKPOINT_SECS", settings->checkpoint_secs);
    pass("PSD_TABLE_DIR", settings->table_dir);
    snprintf(text, sizeof text, "%.3f", (double)settings->timeout_ms / 1000);
    pass("PSD_TIMEOUT", text);
    snprintf(text, sizeof text, "%.3f", (double)settings->step_timeout_ms / 1000);
    pass("PSD_STEP_TIMEOUT", text);
    /* All shards tell the same story, so one does. */
    bool echo = shard->index > 0 && settings->log.level == LOG_INFO;
    pass("PSD_LOG_LEVEL", log_level_names[echo ? LOG_WARNING : settings->log.level]);
    unsigned port = settings->metrics.port;
    place_join_address(text, settings->metrics.host,
                       port ? port + (unsigned)shard->local_index : 0);
    pass("PSD_METRICS", *settings->metrics.text ? text : NULL);
}

/* Slurm sends SIGTERM to all processes at once, but the shards must outlast the workers. */
int shards_stop_signal(void)
{
    return getenv("SLURM_JOB_ID") ? SIGINT : SIGTERM;
}

int shard_process_start(struct shard_process *shard, uv_loop_t *loop, struct error *error)
{
    if (shard->port <= 0)
        shard->port = place_reserve_port(shard->host);
    if (shard->port < 0) {
        error_format(error, "there is no free port for shard %d: %s", shard->index,
                     strerror(errno));
        return EXIT_FAILURE;
    }
    char number[32], tag[32], listen[ADDRESS_BYTES];
    snprintf(number, sizeof number, "%d/%d", shard->index, shard->count);
    snprintf(tag, sizeof tag, "[shard %d] ", shard->index);
    place_join_address(listen, shard->host, (unsigned)shard->port);
    char *argv[] = {"psd", "--shard", number, "--listen", listen, NULL};
    struct child_plan plan = {argv, .ours = true, .tag = tag, .prepare = prepare, .context = shard};
    /* mpirun kills psrun a second after its SIGTERM, which is no time for a last checkpoint. */
    plan.last_signal = shards_stop_signal();
    plan.deaf_to = shards_stop_signal() == SIGTERM ? 0 : SIGTERM;
    return child_start(&shard->child, loop, &plan, error);
}

static void on_answer(struct probe *probe, Pb__ShardReport *const *reports UNUSED,
                      size_t count UNUSED)
{
    CONTAINER_OF(probe, struct shard_process, probe)->answered = true;
}

void shard_process_ask(struct shard_process *shard, struct net *net)
{
    struct probe_target target = {net, shard->settings, shard->trust->secret, ""};
    place_join_address(target.address, *shard->host ? shard->host : "127.0.0.1",
                       (unsigned)shard->port);
    shard->probe.answered = on_answer;
    probe_ask(&shard->probe, &target);
}

const char *shards_psctl_flags(const struct trust *trust, const char *servers, const char *job)
{
    static char flags[2048];
    const char *quote = strchr(servers, '[') ? "'" : "";
    bool own = trust_is_default(trust);
    snprintf(flags, sizeof flags, "%s%s%s --ps %s%s%s", job_name_flag(job).text,
             own ? "" : " --secret-file ", own ? "" : shell_word(trust->file).text, quote, servers,
             quote);
    return flags;
}

static void silence(const void *context UNUSED)
{
    int fd = open("/dev/null", O_WRONLY | O_CLOEXEC);
    dup2(fd, STDOUT_FILENO);
    dup2(fd, STDERR_FILENO);
}

int shards_order_checkpoint(struct child *psctl, const char *servers, const char *job,
                            const char *secret_file, struct error *error)
{
    struct error flag;
    error_format(&flag, "--job=%s", job);
    char *argv[] = {"psctl",         "checkpoint",    flag.text,           "--ps",
                    (char *)servers, "--secret-file", (char *)secret_file, NULL};
    return child_start(psctl, NULL, &(struct child_plan){argv, .ours = true, .prepare = silence},
                       error);
}

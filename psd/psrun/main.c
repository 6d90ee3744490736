/* psrun: starts the shards and workers of one job, under mpirun, under srun or on one machine. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "proto/base/flags.h"
#include "psd/psrun/agent.h"
#include "psd/psrun/awake.h"
#include "psd/psrun/chief.h"
#include "psd/psrun/output.h"
#include "psd/psrun/seat.h"

#define TICK_MS 25
#define DEFAULT_TIMEOUT_S 20
#define DEFAULT_STEP_TIMEOUT_S 600

/* timeout(1) and schedulers deliver one request twice. */
#define ECHO_MS 1000

struct launcher {
    struct settings settings;
    struct place place;
    struct net net;
    struct chief chief; /* in task 0, and later perhaps in its heirs */
    struct agent agent;
    uv_timer_t tick;
    uv_poll_t signals;
    int signal_fd;
    uint64_t pulse_ms;
    uint64_t interrupted_ms; /* unless 0 */
};

static const char summary[] =
    "Starts psd shards, and PROGRAM as their workers: the trainer, or anything that uses\n"
    "libworker. Under mpirun or srun, each task has a worker and each host a shard. The job goes\n"
    "on when a worker dies and, with copies, when a host is lost. The exit status is that of the\n"
    "first failure.\n\n"
    "PROGRAM gets PSD_PS, PSD_JOB, PSD_WORKERS, PSD_SECRET_FILE, PSD_RANK, PSD_LOCAL_RANK and\n"
    "PSD_LOCAL_WORKERS. The shards take psd's other flags from the environment.";

static const char examples[] =
    "psrun --shards 2 --workers 4 worker --model resnet20\n"
    "mpirun --host host0,host1 psrun worker --model resnet50\n"
    "srun --nodes 4 --ntasks-per-node 1 psrun --checkpoint-dir checkpoints python train.py\n";

static void parse_settings(struct settings *settings, int argc, char **argv)
{
    const char *metrics = NULL;
    double timeout = DEFAULT_TIMEOUT_S, step_timeout = DEFAULT_STEP_TIMEOUT_S;
    settings->job = DEFAULT_JOB;
    const struct flag flags[] = {
        {"job", "NAME", "the job's name, unless the program gives its own (default: default)",
         .string = &settings->job},
        {"workers", "N",
         "in the whole job (default: one for each task). Hosts that get none run the shards",
         .integer = &settings->workers, .min = 1, .max = MAX_WORKERS},
        {"shards", "N", "in the whole job (default: one for each host that runs shards)",
         .integer = &settings->shards, .min = 1, .max = MAX_SHARDS},
        {"copies", "N",
         "2 keeps all that the shards hold on two hosts, so that the job outlives any one "
         "(default: 2 "
         "where shards sit beside workers on several hosts, else 1)",
         .integer = &settings->copies, .min = 1, .max = 2},
        {"interface", "NAME",
         "the network between hosts, such as eth1 (default: the one by which they reach the "
         "first host's name)",
         .string = &settings->interface},
        {"secret-file", "FILE",
         "the job's secret, on every host (default: the user's, psd/secret in $XDG_CONFIG_HOME or "
         "~/.config). 'none' serves anyone, without encryption",
         .string = &settings->secret_file},
        {.heading = "For the shards"},
        {"timeout", "SECONDS",
         "give up a worker or a task that is silent for this long. Tasks have three times as long "
         "to find each other (default 20)",
         .real = &timeout, .min = MIN_TIMEOUT_MS / 1000.0, .max = 86400},
        {"step-timeout", "SECONDS",
         "evict a worker that keeps the others waiting for this long. Workers have as long to exit "
         "after 'psctl stop' (default 600)",
         .real = &step_timeout, .min = MIN_TIMEOUT_MS / 1000.0, .max = 1e9},
        {"checkpoint-dir", "DIR",
         "write checkpoints here, and resume from them. 'none' writes none (default: psd/ in "
         "$XDG_STATE_HOME or ~/.local/state, from which no later job resumes unasked)",
         .string = &settings->checkpoint_dir},
        {"checkpoint-steps", "N", "write one every N steps", .string = &settings->checkpoint_steps},
        {"checkpoint-secs", "N", "or every N seconds (default 300)",
         .string = &settings->checkpoint_secs},
        {"table-dir", "DIR", "keep the rows of tables that do not fit in a shard's memory here",
         .string = &settings->table_dir},
        {"metrics", "ADDR", "serve metrics here; further shards of a host take the next ports",
         .string = &metrics},
        {0},
    };
    struct command command = {
        .name = "psrun",
        .usage = "[FLAGS] [--] PROGRAM [ARGUMENTS]",
        .summary = summary,
        .examples = examples,
        .flags = flags,
        .environment = true,
        .wraps = true,
    };
    flags_parse_or_exit(&command, argc, argv);
    struct error error;
    if (command.parsed == argc)
        flags_fail(&command, "name the program that is to be the workers, such as: psrun worker");
    if (job_name_check(settings->job, &error) < 0)
        flags_fail(&command, "--job: %s", error.text);
    if (metrics && address_parse(&settings->metrics, metrics, &error) < 0)
        flags_fail(&command, "--metrics: %s", error.text);
    if (settings->metrics.local)
        flags_fail(&command, "--metrics takes host:port or :port, not '%s'", metrics);
    settings->program = argv + command.parsed;
    settings->timeout_ms = (uint64_t)(timeout * 1000);
    settings->step_timeout_ms = (uint64_t)(step_timeout * 1000);
    settings->log = (struct log){output_log, "psrun", command.log_level};
}

/* Also while the output holds psrun up, since the other tasks must not take that for its end. */
static void send_heartbeats(void *context)
{
    struct launcher *launcher = context;
    uint64_t now_ms = monotonic_ns() / 1000000;
    if (now_ms - launcher->pulse_ms < min_u64(HEARTBEAT_MS, launcher->settings.timeout_ms / 4))
        return;
    launcher->pulse_ms = now_ms;
    note_send_heartbeat(uplink_channel(&launcher->agent.uplink));
    chief_send_heartbeats(&launcher->chief);
    net_flush(&launcher->net);
}

/* If this fails, the agent finds no chief, and stops as the others do. */
static void succeed(struct launcher *launcher)
{
    struct agent *agent = &launcher->agent;
    struct chief *chief = &launcher->chief;
    struct error error;
    if (chief_init(chief, &error) < 0 ||
        place_reopen_door(&launcher->place, &chief->listener, (unsigned)agent->door_port, &error) <
            0 ||
        chief_succeed(chief, agent->will, agent->uplink.succession.text, &error) < 0)
        log_error(&launcher->settings.log, "task %d cannot lead: %s", launcher->place.task,
                  error.text);
    json_decref(agent->will);
    agent->will = NULL;
}

static void on_tick(uv_timer_t *timer)
{
    struct launcher *launcher = CONTAINER_OF(timer, struct launcher, tick);
    awake_ms();
    send_heartbeats(launcher);
    if (launcher->agent.will && launcher->agent.uplink.chief == launcher->place.task)
        succeed(launcher);
    agent_tick(&launcher->agent);
    bool has_chief = launcher->place.task == 0 || launcher->chief.started;
    if (has_chief)
        chief_tick(&launcher->chief);
    net_leave(&launcher->net);
    if (launcher->agent.over && (!has_chief || !chief_lingers(&launcher->chief)))
        uv_stop(timer->loop);
}

/* ---- Signals */

/* Slurm signals every process of a step itself, and a worker may take a second signal as an order
 * to drop everything. */
static bool comes_from_slurm(pid_t sender)
{
    char path[64], name[16] = "";
    if (!getenv("SLURM_JOB_ID"))
        return false;
    snprintf(path, sizeof path, "/proc/%d/comm", sender);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) /* it is hidden from us, or outside our container */
        return sender == getppid() || sender == 0;
    bool named = read(fd, name, sizeof name - 1) > 0;
    close(fd);
    return named && strcmp(name, "slurmstepd\n") == 0;
}

static void handle_signal(struct launcher *launcher, int number, pid_t sender)
{
    struct agent *agent = &launcher->agent;
    uint64_t now_ms = uv_now(&launcher->net.loop);
    if (number == SIGCHLD)
        return;
    bool everywhere = comes_from_slurm(sender);
    if (number == SIGUSR1 || number == SIGUSR2) {
        agent_signal(agent, everywhere ? 0 : number, false);
    } else if (number == SIGTSTP) {
        agent_signal(agent, SIGSTOP, true);
        raise(SIGSTOP);
        agent_signal(agent, SIGCONT, true);
    } else if (!launcher->interrupted_ms) {
        launcher->interrupted_ms = now_ms;
        output_hurry();
        agent_interrupt(agent, number, everywhere);
    } else if (now_ms - launcher->interrupted_ms > ECHO_MS) {
        log_warning(&launcher->settings.log, "a second signal: killing everything here at once");
        agent_signal(agent, SIGKILL, true);
        _Exit(EXIT_SIGNAL_BASE + number);
    }
}

static void on_signals(uv_poll_t *poll, int status UNUSED, int events UNUSED)
{
    struct launcher *launcher = CONTAINER_OF(poll, struct launcher, signals);
    struct signalfd_siginfo info;
    while (read(launcher->signal_fd, &info, sizeof info) == sizeof info)
        handle_signal(launcher, (int)info.ssi_signo, (pid_t)info.ssi_pid);
    on_tick(&launcher->tick);
}

static int watch_signals(struct launcher *launcher, struct error *error)
{
    static const int numbers[] = {SIGCHLD, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        sigaddset(&set, numbers[i]);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* as under nohup */
        sigaddset(&set, SIGHUP);
    sigprocmask(SIG_BLOCK, &set, NULL);
    launcher->signal_fd = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    if (launcher->signal_fd < 0)
        return error_set(error, "cannot watch signals: %s", strerror(errno));
    uv_poll_init(&launcher->net.loop, &launcher->signals, launcher->signal_fd);
    uv_poll_start(&launcher->signals, UV_READABLE, on_signals);
    return 0;
}

static int start(struct launcher *launcher, struct error *error)
{
    const struct settings *settings = &launcher->settings;
    struct place *place = &launcher->place;
    struct chief *chief = &launcher->chief;
    if (place_find(place, settings, error) < 0 ||
        children_init(place->scheduler != SCHEDULER_SLURM || place->tasks == 1, error) < 0 ||
        net_init(&launcher->net, error) < 0)
        return -1;
    seat_unbind();
    seat_check_gpus(&settings->log);
    agent_init(&launcher->agent, &launcher->net, settings, place);
    chief->listener.net = &launcher->net;
    chief->settings = settings;
    chief->place = place;
    /* Until the tasks have met there is nothing to clean up, so a signal may simply end psrun. */
    if ((place->task == 0 && chief_init(chief, error) < 0) ||
        place_meet(place, settings, &chief->listener, error) < 0 ||
        watch_signals(launcher, error) < 0)
        return -1;
    output_set_pulse(send_heartbeats, launcher);
    uv_timer_init(&launcher->net.loop, &launcher->tick);
    uv_timer_start(&launcher->tick, on_tick, 0, TICK_MS);
    return 0;
}

int main(int argc, char **argv)
{
    static struct launcher launcher;
    parse_settings(&launcher.settings, argc, argv);
    signal(SIGPIPE, SIG_IGN);
    /* A pipe must never get the number of a standard stream that was closed. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
            return EXIT_FAILURE;
    }
    struct error error;
    int status = EXIT_FAILURE;
    if (start(&launcher, &error) == 0) {
        uv_run(&launcher.net.loop, UV_RUN_DEFAULT);
        status = launcher.agent.status;
    } else {
        log_error(&launcher.settings.log, "%s", error.text);
    }
    children_finish();
    return status;
}

#include "psd/psrun/child.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proto/bounds.h"

#define MAX_CHILDREN (MAX_WORKERS + MAX_SHARDS)

/* The process groups that are alive, shared with the keeper. NULL if children have none. */
static volatile struct group {
    pid_t leader;
    bool spared;
} * groups;
static pid_t keeper;
static int lifeline[2];          /* a pipe, whose end the keeper waits for */
static struct rlimit file_limit; /* as psrun found it */

/* ---- The keeper */

static _Noreturn void keep(void)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    setsid();
    prctl(PR_SET_NAME, "psd-keeper");
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        close(fd);
    char byte;
    while (read(lifeline[0], &byte, 1) < 0 && errno == EINTR) {
    }
    for (size_t i = 0; i < MAX_CHILDREN; i++) {
        if (groups[i].leader)
            kill(-groups[i].leader, groups[i].spared ? SIGCONT : SIGKILL);
    }
    _exit(0);
}

int children_init(bool own_groups, struct error *error)
{
    getrlimit(RLIMIT_NOFILE, &file_limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){file_limit.rlim_max, file_limit.rlim_max});
    signal(SIGCHLD, SIG_DFL);
    if (!own_groups)
        return 0;
    groups = mmap(NULL, MAX_CHILDREN * sizeof *groups, PROT_READ | PROT_WRITE,
                  MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (groups == MAP_FAILED || pipe2(lifeline, O_CLOEXEC) < 0 || (keeper = fork()) < 0)
        return error_set(error, "cannot start a process: %s", strerror(errno));
    close(lifeline[keeper == 0]);
    if (keeper == 0)
        keep();
    return 0;
}

void children_finish(void)
{
    if (keeper <= 0)
        return;
    close(lifeline[1]);
    waitpid(keeper, NULL, 0);
}

static void replace_group(pid_t old, struct group new)
{
    for (size_t i = 0; groups && i < MAX_CHILDREN; i++) {
        if (groups[i].leader == old) {
            groups[i] = new;
            return;
        }
    }
}

/* ---- Starting */

static void exec_beside_psrun(char *const *argv)
{
    char own[PATH_MAX] = "", path[2 * PATH_MAX];
    char *slash = readlink("/proc/self/exe", own, sizeof own - 1) > 0 ? strrchr(own, '/') : NULL;
    if (!slash || strchr(argv[0], '/'))
        return;
    snprintf(path, sizeof path, "%.*s/%s", (int)(slash - own), own, argv[0]);
    execv(path, argv);
}

/* Returns only on failure, with its errno. */
static int become(const struct child_plan *plan, const int output_fds[2], pid_t parent)
{
    prctl(PR_SET_PDEATHSIG, plan->last_signal ? plan->last_signal : SIGKILL);
    if (getppid() != parent)
        return ESRCH;
    /* A session, since a mere group would be stopped for reading the terminal. */
    if (groups)
        setsid();
    replace_group(0, (struct group){getpid(), .spared = plan->last_signal});
    if (!plan->has_input)
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    for (int i = 0; i < 2 && plan->tag; i++)
        dup2(output_fds[i], STDOUT_FILENO + i);
    setrlimit(RLIMIT_NOFILE, &file_limit);
    signal(SIGPIPE, SIG_DFL);
    signal(SIGINT, SIG_DFL); /* a shell ignores it in its background jobs, but we pass it on */
    sigset_t blocked;
    sigemptyset(&blocked);
    if (plan->deaf_to)
        sigaddset(&blocked, plan->deaf_to);
    plan->prepare(plan->context);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    if (plan->ours)
        exec_beside_psrun(plan->argv);
    execvp(plan->argv[0], plan->argv);
    int code = errno;
    if (!plan->ours && code == ENOENT)
        exec_beside_psrun(plan->argv);
    return code;
}

/* Returns an errno. */
static int spawn(struct child *child, const struct child_plan *plan, const int output_fds[2])
{
    int news[2], code = 0;
    if (pipe2(news, O_CLOEXEC) < 0)
        return errno;
    pid_t parent = getpid(), pid = fork();
    if (pid == 0) {
        code = become(plan, output_fds, parent);
        _exit(write(news[1], &code, sizeof code) < 0);
    }
    code = pid < 0 ? errno : 0;
    close(news[1]);
    if (pid > 0 && read(news[0], &code, sizeof code) > 0) {
        replace_group(pid, (struct group){0});
        waitpid(pid, NULL, 0);
    }
    close(news[0]);
    child->pid = code ? 0 : pid;
    return code;
}

static void close_outputs(struct child *child)
{
    for (int i = 0; i < 2; i++) {
        output_close(child->outputs[i]);
        child->outputs[i] = NULL;
    }
}

int child_start(struct child *child, uv_loop_t *loop, const struct child_plan *plan,
                struct error *error)
{
    int output_fds[2] = {-1, -1}, code = 0;
    *child = (struct child){0};
    for (int i = 0; i < 2 && plan->tag && !code; i++) {
        child->outputs[i] = output_open(loop, STDOUT_FILENO + i, plan->tag, &output_fds[i]);
        code = child->outputs[i] ? 0 : errno;
    }
    if (!code)
        code = spawn(child, plan, output_fds);
    for (int i = 0; i < 2 && output_fds[i] >= 0; i++)
        close(output_fds[i]);
    if (!code)
        return 0;
    close_outputs(child);
    const char *advice =
        code == EACCES ? "; make it executable, or name its interpreter first" : "";
    if (code == ENOENT && !strchr(plan->argv[0], '/'))
        advice = "; it is neither on PATH nor beside psrun";
    error_format(error, "cannot run %.300s: %s%s", plan->argv[0], strerror(code), advice);
    return code == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

/* ---- Ending */

void child_signal(const struct child *child, int number)
{
    if (child->pid)
        kill(groups ? -child->pid : child->pid, number);
}

bool child_is_frozen(const struct child *child)
{
    siginfo_t news = {0};
    return child->pid &&
           waitid(P_PID, (id_t)child->pid, &news, WSTOPPED | WNOHANG | WNOWAIT) == 0 && news.si_pid;
}

int child_reap(struct child *child, struct error *how)
{
    /* Until it is waited for, its number stays its own, and so does that of its group. */
    siginfo_t end = {0};
    if (!child->pid || waitid(P_PID, (id_t)child->pid, &end, WEXITED | WNOHANG | WNOWAIT) < 0 ||
        !end.si_pid)
        return -1;
    child_signal(child, SIGKILL);
    replace_group(child->pid, (struct group){0});
    waitpid(child->pid, NULL, 0);
    child->pid = 0;
    close_outputs(child);
    if (end.si_code == CLD_EXITED) {
        error_format(how, "exited with status %d", end.si_status);
        return end.si_status;
    }
    error_format(how, "was killed by signal %d (%s)", end.si_status, strsignal(end.si_status));
    return EXIT_SIGNAL_BASE + end.si_status;
}

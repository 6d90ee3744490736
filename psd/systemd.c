#include "psd/systemd.h"

#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#define FEEDS_PER_WATCHDOG 4

/* A manager that has stopped reading holds the control loop up for no longer than this. */
#define SEND_TIMEOUT_US 200000

/* `target` is a path, or @name for an abstract socket. Returns 0 or an errno. */
static int send_datagram(const char *target, const char *text)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(target);
    if (length >= sizeof address.sun_path)
        return ENAMETOOLONG;
    memcpy(address.sun_path, target, length);
    if (*target == '@')
        address.sun_path[0] = '\0';
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    struct timeval patience = {.tv_usec = SEND_TIMEOUT_US};
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);
    int failure =
        sendto(fd, text, strlen(text), 0, (struct sockaddr *)&address, size) < 0 ? errno : 0;
    close(fd);
    return failure;
}

static void notify(struct systemd *systemd, const char *text)
{
    const char *target = getenv("NOTIFY_SOCKET");
    int failure = target && *target ? send_datagram(target, text) : 0;
    if (failure && !systemd->warned)
        log_warning(systemd->log, "cannot notify the service manager at %s (NOTIFY_SOCKET): %s",
                    target, strerror(failure));
    systemd->warned = failure != 0;
}

static void answer(void *argument UNUSED)
{
}

static void feed_watchdog(uv_timer_t *timer)
{
    struct systemd *systemd = CONTAINER_OF(timer, struct systemd, watchdog);
    struct server *server = systemd->server;
    for (uint32_t lane = 0; lane < server->lane_count; lane++)
        server->host.on_lane(&server->host, lane, answer, NULL);
    notify(systemd, "WATCHDOG=1");
}

/* 0 if there is no watchdog, or if it watches the process that started this one. */
static uint64_t watchdog_us(void)
{
    const char *period = getenv("WATCHDOG_USEC"), *owner = getenv("WATCHDOG_PID");
    if (!period || (owner && strtol(owner, NULL, 10) != getpid()))
        return 0;
    return strtoull(period, NULL, 10);
}

void systemd_ready(struct systemd *systemd, struct server *server, const struct log *log)
{
    *systemd = (struct systemd){.server = server, .log = log};
    notify(systemd, "READY=1");
    uint64_t period_us = watchdog_us();
    if (period_us == 0)
        return;
    uint64_t interval_ms = max_u64(period_us / 1000 / FEEDS_PER_WATCHDOG, 1);
    uv_timer_init(&server->net.loop, &systemd->watchdog);
    uv_timer_start(&systemd->watchdog, feed_watchdog, interval_ms, interval_ms);
}

void systemd_stopping(struct systemd *systemd)
{
    notify(systemd, "STOPPING=1");
}

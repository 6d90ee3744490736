/* Tells a service manager that psd is ready, alive or stopping, by the protocol of sd_notify(3).
 * Without NOTIFY_SOCKET in the environment all of it does nothing. */
#pragma once

#include "psd/server.h"

struct systemd {
    struct server *server;
    const struct log *log;
    uv_timer_t watchdog;
    bool warned;
};

/* Call once `server` listens. If the manager has a watchdog, it is fed for as long as the control
 * loop and every lane answer. Keep `systemd` until server_close(). */
void systemd_ready(struct systemd *systemd, struct server *server, const struct log *log);

void systemd_stopping(struct systemd *systemd);

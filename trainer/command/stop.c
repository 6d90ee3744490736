#include "trainer/command/stop.h"

#include "proto/base/util.h"

#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#define PATIENCE_NS 10000000000

/* timeout(1) and launchers that pass signals on deliver one request twice. */
#define ECHO_NS 1000000000

static _Atomic uint64_t requested_ns;

void stop_request(void)
{
    uint64_t never = 0;
    atomic_compare_exchange_strong(&requested_ns, &never, monotonic_ns());
}

static void on_signal(int number)
{
    if (requested_ns && monotonic_ns() - requested_ns > ECHO_NS) {
        if (getpid() == 1) /* of a container, which the kernel shields from the default action */
            _exit(128 + number);
        sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        raise(number);
    }
    stop_request();
}

void stop_on_signals(void)
{
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

bool stop_requested(void)
{
    return requested_ns != 0;
}

bool stop_overdue(void)
{
    return stop_requested() && monotonic_ns() - requested_ns > PATIENCE_NS;
}

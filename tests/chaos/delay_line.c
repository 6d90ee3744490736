/* delay_line LEFT RIGHT MICROSECONDS: a long cable, for kernels without netem.
 *
 * It makes two tap devices, says "ready", and passes each frame from one to the other after that
 * delay, until its standard input closes. It loses and reorders nothing. Segments stay as large as
 * the kernel made them, so a frame of 64 KiB costs one read and one write. */
#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/queue.h>
#include <unistd.h>

#include "proto/bounds.h"
#include "tests/bench/workload.h"

#define LARGEST_FRAME_BYTES (65 * KIB)

struct frame {
    STAILQ_ENTRY(frame) next;
    uint64_t due_ns;
    size_t size;
    uint8_t bytes[];
};
STAILQ_HEAD(frames, frame);

static int open_tap(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request) < 0 ||
        ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6) < 0)
        die("cannot make a tap device with /dev/net/tun: %s", strerror(errno));
    return fd;
}

static void take_arrived(int tap, struct frames *frames, uint64_t delay_ns)
{
    static uint8_t bytes[LARGEST_FRAME_BYTES];
    for (ssize_t size; (size = read(tap, bytes, sizeof bytes)) > 0;) {
        struct frame *frame = allocate(1, sizeof *frame + (size_t)size);
        frame->due_ns = monotonic_ns() + delay_ns;
        frame->size = (size_t)size;
        memcpy(frame->bytes, bytes, frame->size);
        STAILQ_INSERT_TAIL(frames, frame, next);
    }
}

/* Returns when the next frame is due. */
static uint64_t pass_due(struct frames *frames, int tap)
{
    struct frame *frame = NULL;
    while ((frame = STAILQ_FIRST(frames)) && frame->due_ns <= monotonic_ns()) {
        if (write(tap, frame->bytes, frame->size) < 0 && errno != EIO) /* it is not up yet */
            die("cannot pass a frame on: %s", strerror(errno));
        STAILQ_REMOVE_HEAD(frames, next);
        free(frame);
    }
    return frame ? frame->due_ns : UINT64_MAX;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        die("usage: delay_line LEFT RIGHT MICROSECONDS");
    uint64_t delay_ns = 1000 * strtoull(argv[3], NULL, 10);
    struct pollfd polled[] = {{.fd = open_tap(argv[1]), .events = POLLIN},
                              {.fd = open_tap(argv[2]), .events = POLLIN},
                              {.fd = STDIN_FILENO, .events = POLLIN}};
    struct frames from[] = {STAILQ_HEAD_INITIALIZER(from[0]), STAILQ_HEAD_INITIALIZER(from[1])};
    prctl(PR_SET_TIMERSLACK, 1);
    puts("ready");
    fflush(stdout);
    while (!polled[2].revents) {
        uint64_t due_ns = UINT64_MAX;
        for (int side = 0; side < 2; side++) {
            if (polled[side].revents)
                take_arrived(polled[side].fd, &from[side], delay_ns);
            due_ns = min_u64(due_ns, pass_due(&from[side], polled[!side].fd));
        }
        uint64_t wait_ns = due_ns - min_u64(due_ns, monotonic_ns());
        struct timespec wait = {(time_t)(wait_ns / 1000000000), (long)(wait_ns % 1000000000)};
        ppoll(polled, COUNT_OF(polled), due_ns == UINT64_MAX ? NULL : &wait, NULL);
    }
    return 0;
}

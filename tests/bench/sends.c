/* The ways to give a socket a model's bytes: copying, sendfile() and MSG_ZEROCOPY. One thread sends
 * frames over loopback, and another reads them. Prints the CPU seconds that both take a gigabyte.
 */
#include <errno.h>
#include <netinet/in.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <time.h>
#include <unistd.h>

#include <linux/errqueue.h>

#include "proto/base/flags.h"
#include "proto/bounds.h"
#include "tests/bench/workload.h"

#define MODEL_BYTES (200 * MAX_CHUNK_BYTES)
#define PASSES 20

enum way {
    COPY,
    SENDFILE,
    ZEROCOPY,
};

static uint64_t notices, copied_notices;

static void *read_all(void *argument)
{
    static uint8_t inbox[MAX_CHUNK_BYTES];
    while (recv(*(int *)argument, inbox, sizeof inbox, MSG_WAITALL) > 0)
        continue;
    return NULL;
}

/* The kernel tells when it has let go of pages, and whether it copied them after all. */
static void take_notices(int fd)
{
    _Alignas(struct cmsghdr) char control[128];
    for (;;) {
        struct msghdr message = {.msg_control = control, .msg_controllen = sizeof control};
        if (recvmsg(fd, &message, MSG_ERRQUEUE) < 0 || !CMSG_FIRSTHDR(&message))
            return;
        struct sock_extended_err notice;
        memcpy(&notice, CMSG_DATA((struct cmsghdr *)control), sizeof notice);
        notices++;
        copied_notices += notice.ee_code == SO_EE_CODE_ZEROCOPY_COPIED;
    }
}

static void send_model(int fd, enum way way, int file, const uint8_t *model)
{
    for (size_t at = 0; at < MODEL_BYTES;) {
        size_t size = min_u64(MAX_CHUNK_BYTES, MODEL_BYTES - at);
        ssize_t sent = way == SENDFILE ? sendfile(fd, file, &(off_t){(off_t)at}, size)
                                       : send(fd, model + at, size, way == COPY ? 0 : MSG_ZEROCOPY);
        if (sent < 0 && errno != ENOBUFS)
            die("cannot send: %s", strerror(errno));
        at += sent < 0 ? 0 : (size_t)sent;
        if (way == ZEROCOPY)
            take_notices(fd);
    }
}

int main(int argc, char **argv)
{
    int way = COPY;
    const struct flag flags[] = {
        {"way", .choice = &way, .choices = (const char *[]){"copy", "sendfile", "zerocopy", NULL}},
        {0},
    };
    struct command command = {.name = "sends", .usage = "[FLAGS]", .flags = flags};
    flags_parse_or_exit(&command, argc, argv);

    int file = memfd_create("model", 0), near = -1, far = -1;
    uint8_t *model = mmap(NULL, MODEL_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (model == MAP_FAILED || ftruncate(file, MODEL_BYTES) < 0)
        die("out of memory");
    memset(model, 1, MODEL_BYTES);
    workload_connect(&near, &far, 0);
    if (way == ZEROCOPY && setsockopt(near, SOL_SOCKET, SO_ZEROCOPY, &(int){1}, sizeof(int)) < 0)
        die("this kernel has no MSG_ZEROCOPY");
    pthread_t reader;
    clock_t start = clock();
    if (pthread_create(&reader, NULL, read_all, &far) != 0)
        die("cannot start a thread");
    for (int pass = 0; pass < PASSES; pass++)
        send_model(near, way, file, model);
    close(near);
    pthread_join(reader, NULL);
    printf("{\"cpu_s_per_gb\": %g, \"copied_anyway\": %g}\n",
           (double)(clock() - start) / CLOCKS_PER_SEC / (1e-9 * PASSES * MODEL_BYTES),
           (double)copied_notices / (double)max_u64(notices, 1));
    return 0;
}

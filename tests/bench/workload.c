#include "tests/bench/workload.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Whole periods, so that gigabytes are filled and compared at the speed of memory. */
#define BLOCK (WORKLOAD_PERIOD * 256)

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s: ", program_invocation_short_name);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(EXIT_FAILURE);
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (!memory)
        die("out of memory");
    return memory;
}

static void fill_block(float block[BLOCK], size_t count, size_t variable, float scale)
{
    for (size_t i = 0; i < min_u64(count, BLOCK); i++)
        block[i] = scale * (float)(1 + (variable + i) % WORKLOAD_PERIOD);
}

void workload_fill(float *gradient, size_t count, size_t variable, int64_t rank)
{
    float block[BLOCK];
    fill_block(block, count, variable, (float)(rank + 1));
    for (size_t i = 0; i < count; i += BLOCK)
        memcpy(gradient + i, block, min_u64(count - i, BLOCK) * sizeof *block);
}

void workload_check(const float *value, size_t count, size_t variable, int64_t workers,
                    int64_t steps, float slack)
{
    float block[BLOCK] = {0};
    fill_block(block, count, variable, -WORKLOAD_RATE * (float)(steps * (workers + 1)) / 2);
    for (size_t first = 0; first < count; first += BLOCK) {
        size_t length = min_u64(count - first, BLOCK), wrong = 0;
        for (size_t i = 0; i < length; i++)
            wrong += !(fabsf(value[first + i] - block[i]) <= slack);
        for (size_t i = 0; wrong > 0 && i < length; i++) {
            if (!(fabsf(value[first + i] - block[i]) <= slack))
                die("element %zu of variable %zu is %.9g, and should be %.9g", first + i, variable,
                    value[first + i], block[i]);
        }
    }
}

void workload_print_ends(const uint64_t *ends_ns, size_t count)
{
    printf("\"ends_ns\": [");
    for (size_t i = 0; i < count; i++)
        printf("%s%" PRIu64, i ? ", " : "", ends_ns[i]);
    printf("]");
}

static void tune(int fd, int bytes)
{
    if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) < 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4) < 0 ||
        (bytes > 0 && (setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes) < 0 ||
                       setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &bytes, sizeof bytes) < 0)))
        die("setsockopt: %s", strerror(errno));
}

void workload_connect(int *near, int *far, int buffer_bytes)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    *near = socket(AF_INET, SOCK_STREAM, 0);
    tune(listener, buffer_bytes);
    tune(*near, buffer_bytes);
    if (bind(listener, (struct sockaddr *)&address, size) < 0 || listen(listener, 1) < 0 ||
        getsockname(listener, (struct sockaddr *)&address, &size) < 0 ||
        connect(*near, (struct sockaddr *)&address, size) < 0 ||
        (*far = accept(listener, NULL, NULL)) < 0)
        die("cannot connect over loopback: %s", strerror(errno));
    close(listener);
}

#include "proto/base/descriptors.h"

#include <fcntl.h>
#include <unistd.h>

void reserve_standard_descriptors(void)
{
    for (int number = STDIN_FILENO; number <= STDERR_FILENO; number++) {
        /* Reads and writes of an O_PATH descriptor give EBADF, and the root is always there. */
        int fd = fcntl(number, F_GETFD) < 0 ? open("/", O_PATH) : -1;
        if (fd > STDERR_FILENO)
            close(fd); /* another thread came first */
    }
}

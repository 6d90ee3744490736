/* What moves a connection's bytes in place of its TCP socket. One thread uses it at a time. */
#pragma once

#include <sys/types.h>

#include "proto/buffers.h"

struct carrier {
    const struct carrier_calls *calls;
    int news; /* a descriptor that is readable when there is some */
    int line; /* the TCP socket, whose end tells of the peer's. Its owner sets and closes it */

    bool readable;       /* read() has bytes, or an end, to tell of */
    bool sending;        /* the peer may yet get bytes that write() has taken */
    const char *failure; /* static: why the connection has ended, or NULL */
};

struct carrier_calls {
    void (*take_news)(struct carrier *carrier);

    /* As readv() and writev() on a socket that does not block, with libuv's error codes. */
    ssize_t (*read)(struct carrier *carrier, struct spans room);
    ssize_t (*write)(struct carrier *carrier, struct spans bytes);

    /* Its channel has closed, so whatever arrives is dropped. */
    void (*stop_reading)(struct carrier *carrier);

    void (*destroy)(struct carrier *carrier);
};

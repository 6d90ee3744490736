/* A stream of bytes over one reliable RDMA connection.
 *
 * Bytes are copied into registered slots, and leave by SEND into slots that the peer has posted. No
 * memory is open to remote reads or writes. Each message begins with a random tag that its receiver
 * chose, so whoever cannot see the connection's packets cannot add to it. */
#pragma once

#include "proto/base/error.h"
#include "proto/net/carrier.h"
#include "proto/psd.pb-c.h"

/* The address of `line`, the TCP socket, guides the choice of a port. `theirs` is NULL for the end
 * that speaks first. Fills in `ours`, which then points into the result. */
struct carrier *queue_pair_create(int line, const Pb__Rdma *theirs, Pb__Rdma *ours,
                                  struct error *error);

int queue_pair_connect(struct carrier *carrier, const Pb__Rdma *theirs, struct error *error);

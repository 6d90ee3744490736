/* Moves a TCP connection to RDMA, below its frames. The ends trade their addresses after the
 * handshake, so only a holder of the secret gets a queue pair. */
#pragma once

#include "proto/base/log.h"
#include "proto/channel.h"

/* For a channel of proto/net, before its handshake. A client's then asks for RDMA, and a server's
 * grants it if it is asked. If either end cannot, the client's loss is LOSS_REJECTED. */
void rdma_allow(struct channel *channel);

/* Whether this host has a port to use. Logs that RDMA is not encrypted. */
int rdma_check(const struct log *log, struct error *error);

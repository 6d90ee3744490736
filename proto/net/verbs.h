/* libibverbs and this host's RDMA devices. The library is loaded by the first call of verbs_find(),
 * and nothing links it. Any thread may call. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

#include "proto/base/error.h"

#define VERBS_CALLS(X)                                                                             \
    X(ibv_ack_cq_events)                                                                           \
    X(ibv_alloc_pd)                                                                                \
    X(ibv_close_device)                                                                            \
    X(ibv_create_comp_channel)                                                                     \
    X(ibv_create_cq)                                                                               \
    X(ibv_create_qp)                                                                               \
    X(ibv_dealloc_pd)                                                                              \
    X(ibv_dereg_mr)                                                                                \
    X(ibv_destroy_comp_channel)                                                                    \
    X(ibv_destroy_cq)                                                                              \
    X(ibv_destroy_qp)                                                                              \
    X(ibv_fork_init)                                                                               \
    X(ibv_free_device_list)                                                                        \
    X(ibv_get_cq_event)                                                                            \
    X(ibv_get_device_list)                                                                         \
    X(ibv_modify_qp)                                                                               \
    X(ibv_open_device)                                                                             \
    X(ibv_query_port)                                                                              \
    X(ibv_reg_mr)                                                                                  \
    X(ibv_wc_status_str)                                                                           \
    X(_ibv_query_gid_table)

/* Set once verbs_find() has succeeded. Two names are also macros, and so need parentheses. */
extern struct verbs_calls {
#define X(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
    VERBS_CALLS(X)
#undef X
} verbs;

/* An active port, and one of its addresses. */
struct verbs_port {
    struct verbs_devices *devices;
    struct ibv_pd *domain;
    char name[80];
    uint8_t number;
    bool infiniband; /* and not RoCE */
    enum ibv_mtu mtu;
    uint16_t lid;
    uint8_t gid_index;
    union ibv_gid gid;
};

struct verbs_wish {
    union ibv_gid own;              /* the address of this end of the TCP connection, or zeros */
    const struct verbs_port *other; /* NULL, or the peer's choice: its `infiniband` and `gid` */
};

/* Among the ports that PSD_RDMA_DEVICE allows, prefers InfiniBand, then RoCE v2 with the wished
 * address, then RoCE v2 with any other. Its device stays open until verbs_release(). */
int verbs_find(struct verbs_port *port, const struct verbs_wish *wish, struct error *error);

/* `port` may be zeros. */
void verbs_release(struct verbs_port *port);

#include "proto/net/rdma.h"

#include <fcntl.h>
#include <sys/epoll.h>

#include "proto/net/queue_pair.h"
#include "proto/net/socket.h"
#include "proto/net/verbs.h"

/* The loop polls one descriptor for each socket, so the carrier's two are put behind one. */
static int switch_to_carrier(struct socket *socket)
{
    struct carrier *carrier = socket->carrier;
    struct epoll_event readable = {.events = EPOLLIN};
    forks_hold();
    int status = carrier->line = or_errno(fcntl(socket->fd, F_DUPFD_CLOEXEC, 0));
    if (status >= 0)
        status = socket_replace_fd(socket, or_errno(epoll_create1(EPOLL_CLOEXEC)));
    forks_allow();
    if (status >= 0)
        status = or_errno(epoll_ctl(socket->fd, EPOLL_CTL_ADD, carrier->line, &readable));
    if (status >= 0)
        status = or_errno(epoll_ctl(socket->fd, EPOLL_CTL_ADD, carrier->news, &readable));
    return status;
}

/* The client makes its end before it has heard of the server's, and the server afterwards. */
static int negotiate(struct socket *socket, const Pb__Rdma *theirs, struct error *error)
{
    Pb__Rdma ours;
    bool speaks = !socket->carrier;
    if (speaks) {
        struct carrier *carrier = queue_pair_create(socket->fd, theirs, &ours, error);
        if (!carrier)
            return -1;
        forks_hold();
        socket->carrier = carrier;
        forks_allow();
    }
    if (theirs && queue_pair_connect(socket->carrier, theirs, error) < 0)
        return -1;
    if (speaks)
        channel_send(&socket->channel, &ours.base);
    return 0;
}

static void divert(struct channel *channel, const Pb__Rdma *theirs)
{
    struct socket *socket = CONTAINER_OF(channel, struct socket, channel);
    bool server = channel->handshake.side == SIDE_SERVER;
    struct error error;
    convoy_leave(&socket->in_convoy);
    path_close(&socket->path);
    if (negotiate(socket, theirs, &error) < 0) {
        if (server) {
            Pb__Refusal refusal = PB__REFUSAL__INIT;
            error_prepend(&error, "on the shard's side");
            refusal.reason = error.text;
            refusal.permanent = true;
            channel_send(channel, &refusal.base);
        }
        channel_lose(channel, LOSS_REJECTED, error.text);
        return;
    }
    if (!theirs)
        return;
    if (server)
        socket_flush(socket); /* the answer is the last frame on TCP, and the kernel has room */
    int status = channel_is_drained(channel) ? switch_to_carrier(socket) : UV_ECONNRESET;
    if (status < 0) {
        socket->failure = uv_strerror(status);
        channel_lose(channel, LOSS_BROKEN, socket->failure);
    }
}

void rdma_allow(struct channel *channel)
{
    channel->divert = divert;
}

int rdma_check(const struct log *log, struct error *error)
{
    struct verbs_port port;
    if (verbs_find(&port, &(struct verbs_wish){0}, error) < 0)
        return error_wrap(error, "cannot use RDMA");
    log_info(log, "tensors for other hosts go by %s, and are not encrypted",
             port.infiniband ? "InfiniBand" : "RoCE");
    verbs_release(&port);
    return 0;
}

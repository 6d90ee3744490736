/* A channel lends memory that may change while the peer is slow, and scatters and gathers its
 * payloads. libuv's streams can do neither, so libuv only says when a descriptor is ready. */
#include "proto/net/socket.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "proto/base/descriptors.h"

/* After writing this much, or taking frames for this long, the loop looks for input again. */
#define WRITE_BUDGET_BYTES (1 * MIB)
#define TURN_NS 1000000

/* For which a loop that stops lets carriers deliver their last bytes. */
#define LINGER_NS 500000000

#define READS_AT_ONCE 32
#define SMALLEST_REFERENCE_BYTES (64 * KIB)

static void unlock(struct net *net)
{
    if (net->lock)
        pthread_mutex_unlock(net->lock);
}

void net_enter(struct net *net)
{
    if (net->lock)
        pthread_mutex_lock(net->lock);
    net->entered = true;
}

/* Between these two the core may run on other threads, and has to claim this socket's channel. */
static void begin_moving(struct socket *socket)
{
    if (socket->net->lock)
        pthread_mutex_lock(&socket->moving);
    unlock(socket->net);
}

static void end_moving(struct socket *socket)
{
    if (socket->net->lock)
        pthread_mutex_unlock(&socket->moving);
    net_enter(socket->net);
}

static void claim(const struct channel *channel)
{
    struct socket *socket = CONTAINER_OF(channel, struct socket, channel);
    pthread_mutex_lock(&socket->moving);
    pthread_mutex_unlock(&socket->moving);
}

static void make_due(struct channel *channel)
{
    struct socket *socket = CONTAINER_OF(channel, struct socket, channel);
    if (!socket->due)
        STAILQ_INSERT_TAIL(&socket->net->due, socket, in_due);
    socket->due = true;
    if (socket->net->wake && !socket->net->entered)
        uv_async_send(socket->net->wake);
}

static void unlock_for_cipher(struct channel *channel, bool begins)
{
    (begins ? begin_moving : end_moving)(CONTAINER_OF(channel, struct socket, channel));
}

struct socket *socket_create(struct net *net)
{
    struct socket *socket = calloc(1, sizeof *socket);
    if (!socket)
        return NULL;
    socket->channel.changed = make_due;
    socket->channel.ciphering = unlock_for_cipher;
    socket->channel.claim = net->lock ? claim : NULL;
    socket->net = net;
    socket->moving = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    socket->lendable = net->lendable;
    socket->fd = -1;
    forks_hold();
    LIST_INSERT_HEAD(&net->sockets, socket, in_net);
    forks_allow();
    return socket;
}

static void free_poll(uv_handle_t *poll)
{
    free(poll);
}

static int begin_polling(struct socket *socket)
{
    uv_poll_t *poll = malloc(sizeof *poll);
    int status = poll ? uv_poll_init(&socket->net->loop, poll, socket->fd) : UV_ENOMEM;
    if (status < 0)
        free(poll);
    else
        (socket->poll = poll)->data = socket;
    return status;
}

static void end_polling(struct socket *socket)
{
    if (socket->poll) {
        socket->poll->data = NULL;
        uv_close((uv_handle_t *)socket->poll, free_poll);
    }
    socket->events = 0;
    socket->poll = NULL;
}

int socket_replace_fd(struct socket *socket, int fd)
{
    end_polling(socket);
    if (socket->fd >= 0)
        close(socket->fd);
    socket->fd = fd < 0 ? -1 : fd;
    return fd < 0 ? fd : begin_polling(socket);
}

struct socket *socket_of(struct net *net, int fd)
{
    struct socket *socket = fd < 0 ? NULL : socket_create(net);
    if (socket && socket_replace_fd(socket, fd) == 0)
        return socket;
    if (socket)
        channel_close(&socket->channel);
    else if (fd >= 0)
        close(fd);
    return NULL;
}

int socket_renew(struct socket *self, int family)
{
    self->local = family == AF_UNIX;
    forks_hold();
    int status = socket_replace_fd(self, or_errno(socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0)));
    forks_allow();
    return status;
}

void socket_connected(struct socket *socket)
{
    socket->connected = true;
    make_due(&socket->channel);
}

void socket_fail(struct socket *socket, const char *reason)
{
    socket->failure = reason;
    make_due(&socket->channel);
}

static struct carrier *carrier_of(const struct socket *socket)
{
    return socket->carrier && socket->carrier->line >= 0 ? socket->carrier : NULL;
}

static void destroy(struct socket *socket)
{
    struct carrier *carrier = carrier_of(socket);
    /* A child that is about to exec may hold the descriptor too, and the peer must still see the
     * end. */
    if (socket->connected && !socket->moved)
        shutdown(carrier ? carrier->line : socket->fd, SHUT_WR);
    forks_hold();
    if (carrier)
        close(carrier->line);
    socket_replace_fd(socket, -1);
    LIST_REMOVE(socket, in_net);
    forks_allow();
    convoy_leave(&socket->in_convoy);
    if (socket->carrier)
        socket->carrier->calls->destroy(socket->carrier);
    if (socket->lookup)
        socket->end_lookup(socket);
    uv_freeaddrinfo(socket->addresses);
    if (socket->channel.shared)
        munmap(socket->channel.shared, socket->channel.shared_size);
    channel_free(&socket->channel);
    free(socket);
}

/* ---- Reading */

/* Returns whether there may be more to read at once. */
static bool read_once(struct socket *socket)
{
    struct spans input = channel_input(&socket->channel);
    size_t room = spans_size(input);
    if (room == 0)
        return false;
    struct carrier *carrier = carrier_of(socket);
    begin_moving(socket);
    ssize_t size = carrier ? carrier->calls->read(carrier, input)
                           : or_errno((int)readv(socket->fd, input.parts, (int)input.count));
    end_moving(socket);
    if (size > 0) {
        socket->most_bytes = max_u64(socket->most_bytes, (size_t)size);
        socket->net->bytes_received += (uint64_t)size;
        channel_received(&socket->channel, (size_t)size);
    } else if (size != UV_EAGAIN && carrier) {
        channel_lose(&socket->channel, LOSS_BROKEN, carrier->failure);
    } else if (size != UV_EAGAIN) {
        channel_lose(&socket->channel, LOSS_BROKEN,
                     size == 0 ? "the connection was closed" : uv_strerror((int)size));
    }
    return size == (ssize_t)room;
}

static void on_ready(uv_poll_t *poll, int status, int events)
{
    struct socket *socket = poll->data;
    struct net *net = socket->net;
    if (status < 0) { /* libuv has stopped polling, and the next system call tells why */
        events = socket->events;
        socket->events = 0;
    }
    if (carrier_of(socket)) { /* serve() reads what has come */
        socket->carrier->calls->take_news(socket->carrier);
        events = UV_WRITABLE;
    }
    socket->blocked &= !(events & UV_WRITABLE);
    bool more = true;
    for (int i = 0; more && i < READS_AT_ONCE && poll->data; i++) {
        net_enter(net);
        more = socket->reading && (events & UV_READABLE) && read_once(socket);
        if (!socket->connected && !socket->channel.closed)
            socket->prepare(socket);
        make_due(&socket->channel);
        net_leave(net);
    }
}

void socket_await(struct socket *socket, int events, void (*prepare)(struct socket *socket))
{
    if (events != socket->events)
        uv_poll_start(socket->poll, events, on_ready);
    socket->events = events;
    socket->prepare = prepare;
}

/* ---- Writing */

static bool goes_by_reference(const struct socket *socket, struct iovec part)
{
    const struct mapped_file *file = &socket->lendable;
    return part.iov_len >= SMALLEST_REFERENCE_BYTES &&
           (uintptr_t)part.iov_base - (uintptr_t)file->base < file->size && !socket->local;
}

/* Writes the first range that goes by reference, or else all before it, and says how long that is.
 * Returns the bytes written or a libuv error. */
static ssize_t write_parts(struct socket *socket, struct iovec *parts, unsigned count, size_t *size)
{
    if (carrier_of(socket)) {
        *size = spans_size((struct spans){parts, count});
        return socket->carrier->calls->write(socket->carrier, (struct spans){parts, count});
    }
    struct mapped_file *file = &socket->lendable;
    struct msghdr copied = {.msg_iov = parts};
    while (copied.msg_iovlen < count && !goes_by_reference(socket, parts[copied.msg_iovlen]))
        *size += parts[copied.msg_iovlen++].iov_len;
    if (copied.msg_iovlen > 0)
        return or_errno((int)sendmsg(socket->fd, &copied,
                                     MSG_NOSIGNAL | (copied.msg_iovlen < count ? MSG_MORE : 0)));
    off_t offset = (off_t)file->offset + ((const uint8_t *)parts->iov_base - file->base);
    *size = parts->iov_len;
    ssize_t written = sendfile(socket->fd, file->fd, &offset, *size);
    if (written < 0 && errno != EAGAIN)
        file->size = 0; /* whether the call or the connection is at fault, copying tells */
    return written < 0 ? UV_EAGAIN : written;
}

/* Returns whether there may be more to write at once. */
static bool write_once(struct socket *socket)
{
    struct net *net = socket->net;
    struct iovec parts[CHANNEL_MAX_OUTPUTS];
    if (!socket->connected || socket->blocked || socket->mute)
        return false;
    struct spans output = {parts, channel_output(&socket->channel, parts)};
    if (output.count == 0)
        return false;
    path_before_write(&socket->path, output);
    if (socket->keeps_abreast && socket->path.channel && !socket->in_convoy.path)
        convoy_join(net->convoy, &socket->in_convoy, &socket->path);
    if (!socket->channel.closed && !socket->channel.muffled)
        convoy_before_write(net->convoy, &socket->in_convoy, &output);
    if (output.count == 0)
        return false;
    size_t size = 0;
    begin_moving(socket);
    ssize_t written = write_parts(socket, parts, output.count, &size);
    end_moving(socket);
    if (written < 0 && written != UV_EAGAIN) {
        socket->mute = true;
        return false;
    }
    size_t sent = written < 0 ? 0 : (size_t)written;
    channel_sent(&socket->channel, sent);
    socket->most_bytes = max_u64(socket->most_bytes, sent);
    net->bytes_sent += sent;
    net->write_budget_bytes -= min_u64(net->write_budget_bytes, sent);
    socket->blocked = sent < size;
    convoy_after_write(&socket->in_convoy, sent, socket->blocked);
    path_after_write(&socket->path);
    return !socket->blocked;
}

/* As much as the kernel takes, of a channel that is closed or muffled. */
static void write_queued(struct socket *socket)
{
    while (write_once(socket))
        continue;
}

void socket_flush(struct socket *socket)
{
    socket->channel.muffled = true;
    write_queued(socket);
    socket->channel.muffled = false;
}

/* Of a closed channel. Returns whether the socket must stay: the kernel delivers what it has taken
 * after a close, but a carrier does not. */
static bool write_last(struct socket *socket)
{
    struct carrier *carrier = carrier_of(socket);
    if (carrier) {
        carrier->calls->stop_reading(carrier);
        socket->blocked = false;
    }
    write_queued(socket);
    return carrier && !carrier->failure && !socket->channel.broken && !socket->failure &&
           (carrier->sending || !channel_is_drained(&socket->channel));
}

/* ---- The loop */

static int awaited_events(const struct socket *socket)
{
    if (carrier_of(socket))
        return socket->carrier->failure ? 0 : UV_READABLE;
    return (socket->channel.paused ? 0 : UV_READABLE) | (socket->blocked ? UV_WRITABLE : 0);
}

static void on_later(uv_idle_t *idle)
{
    struct net *net = CONTAINER_OF(idle, struct net, later);
    uv_idle_stop(idle);
    net_enter(net);
    net_leave(net);
}

static void on_path_tick(uv_timer_t *timer)
{
    struct net *net = CONTAINER_OF(timer, struct net, path_timer);
    bool needed = false;
    net_enter(net);
    for (struct socket *each = LIST_FIRST(&net->sockets); each; each = LIST_NEXT(each, in_net)) {
        path_tick(&each->path);
        needed |= each->path.needs_ticks;
    }
    if (!needed)
        uv_timer_stop(timer);
    net_leave(net);
}

static void on_convoy_timer(uv_timer_t *timer)
{
    struct net *net = CONTAINER_OF(timer, struct net, convoy_timer);
    net_enter(net);
    if (net->timed_round == net->convoy->round)
        convoy_lose_patience(net->convoy);
    net_leave(net);
}

static void advance_convoy(struct net *net)
{
    if (!net->convoy || convoy_advance(net->convoy)) {
        uv_timer_stop(&net->convoy_timer);
    } else if (!uv_is_active((uv_handle_t *)&net->convoy_timer) ||
               net->timed_round != net->convoy->round) {
        net->timed_round = net->convoy->round;
        uv_timer_start(&net->convoy_timer, on_convoy_timer, CONVOY_PATIENCE_MS, 0);
    }
}

void net_keep_abreast(struct channel *channel)
{
    CONTAINER_OF(channel, struct socket, channel)->keeps_abreast = true;
}

void net_hand_over(struct channel *channel, struct net *heir, size_t least_bytes)
{
    struct socket *socket = CONTAINER_OF(channel, struct socket, channel);
    socket->heir = heir == socket->net ? NULL : heir;
    socket->heir_bytes = least_bytes;
}

/* The heir begins to poll it, since a loop belongs to its thread. */
static void bequeath(struct socket *socket)
{
    end_polling(socket);
    forks_hold();
    LIST_REMOVE(socket, in_net);
    LIST_INSERT_HEAD(&socket->heir->sockets, socket, in_net);
    forks_allow();
    socket->net = socket->heir;
    socket->heir = NULL;
    socket->postponed = socket->yielded = false;
    make_due(&socket->channel);
}

/* Returns whether only the end of the turn keeps it from going on. */
static bool serve(struct socket *socket, uint64_t turn_end_ns)
{
    struct channel *channel = &socket->channel;
    if (socket->heir && socket->connected && socket->most_bytes >= socket->heir_bytes &&
        !channel->closed) {
        bequeath(socket);
        return false;
    }
    if (socket->connected && !socket->poll && begin_polling(socket) < 0)
        socket->failure = "out of memory";
    if (socket->failure)
        channel_lose(channel, LOSS_BROKEN, socket->failure);
    if (!socket->yielded && channel_dispatch(channel)) {
        socket->yielded = monotonic_ns() > turn_end_ns;
        make_due(channel);
    } else if (!socket->yielded && !channel->paused && !channel->closed && carrier_of(socket) &&
               socket->carrier->readable) {
        read_once(socket);
        make_due(channel);
    }
    if (channel->closed) {
        if (!socket->due && write_last(socket))
            socket_await(socket, UV_READABLE, NULL);
        else if (!socket->due)
            destroy(socket);
        return false;
    }
    if (!socket->connected)
        return false;
    socket->reading = !channel->paused && !socket->yielded;
    bool out_of_budget = socket->net->write_budget_bytes == 0;
    if (!out_of_budget && write_once(socket))
        make_due(channel);
    if (socket->path.needs_ticks && !uv_is_active((uv_handle_t *)&socket->net->path_timer))
        uv_timer_start(&socket->net->path_timer, on_path_tick, PATH_TICK_MS, PATH_TICK_MS);
    if (!socket->due)
        socket_await(socket, awaited_events(socket), NULL);
    return out_of_budget || socket->yielded;
}

/* Serves the due sockets in turn, a frame and a write each, so that a value leaves while it is
 * still in the cache and no peer starves another. */
void net_leave(struct net *net)
{
    net->write_budget_bytes = WRITE_BUDGET_BYTES;
    uint64_t turn_end_ns = monotonic_ns() + TURN_NS;
    bool postponed = false;
    do {
        for (struct socket *socket; (socket = STAILQ_FIRST(&net->due));) {
            STAILQ_REMOVE_HEAD(&net->due, in_due);
            socket->due = false;
            if (serve(socket, turn_end_ns))
                socket->postponed = postponed = true;
        }
        if (net->settled)
            net->settled(net);
        advance_convoy(net);
    } while (!STAILQ_EMPTY(&net->due));
    for (struct socket *socket = postponed ? LIST_FIRST(&net->sockets) : NULL; socket;
         socket = LIST_NEXT(socket, in_net)) {
        if (socket->postponed)
            make_due(&socket->channel);
        socket->postponed = socket->yielded = false;
    }
    if (!STAILQ_EMPTY(&net->due) && !uv_is_closing((uv_handle_t *)&net->later))
        uv_idle_start(&net->later, on_later);
    net->entered = false;
    unlock(net);
}

void net_flush(struct net *net)
{
    for (struct socket *socket = STAILQ_FIRST(&net->due); socket;
         socket = STAILQ_NEXT(socket, in_due))
        socket_flush(socket);
}

/* libuv has no call that drops a loop without touching what the parent shares, so this names the
 * fields that hold its descriptors. Those that are not open are -1. */
static void close_in_child(struct fork_guard *guard)
{
    const struct net *net = CONTAINER_OF(guard, struct net, guard);
    for (struct socket *socket = LIST_FIRST(&net->sockets); socket;
         socket = LIST_NEXT(socket, in_net)) {
        close(socket->fd);
        if (carrier_of(socket))
            close(socket->carrier->line);
    }
    const uv_loop_t *loop = &net->loop;
    const int own[] = {loop->backend_fd, loop->async_io_watcher.fd, loop->signal_pipefd[0],
                       loop->signal_pipefd[1], loop->emfile_fd};
    for (size_t i = 0; i < COUNT_OF(own); i++)
        close(own[i]);
}

int net_init(struct net *net, struct error *error)
{
    *net = (struct net){.due = STAILQ_HEAD_INITIALIZER(net->due)};
    reserve_standard_descriptors();
    forks_hold();
    int status = uv_loop_init(&net->loop);
    if (status == 0)
        fork_guard_add(&net->guard, close_in_child);
    forks_allow();
    if (status < 0)
        return error_set(error, "cannot make an event loop: %s", uv_strerror(status));
    uv_idle_init(&net->loop, &net->later);
    uv_timer_init(&net->loop, &net->path_timer);
    uv_timer_init(&net->loop, &net->convoy_timer);
    return 0;
}

static void close_handle(uv_handle_t *handle, void *context UNUSED)
{
    if (!uv_is_closing(handle))
        uv_close(handle, NULL);
}

void net_stop(struct net *net)
{
    net->settled = NULL;
    uint64_t end_ns = monotonic_ns() + LINGER_NS;
    for (struct socket *socket = LIST_FIRST(&net->sockets), *next = NULL; socket; socket = next) {
        next = LIST_NEXT(socket, in_net);
        channel_close(&socket->channel);
        while (write_last(socket) && monotonic_ns() < end_ns) {
            poll(&(struct pollfd){socket->fd, POLLIN, 0}, 1, 1);
            socket->carrier->calls->take_news(socket->carrier);
        }
        destroy(socket);
        STAILQ_INIT(&net->due); /* or the next close would link itself to this freed socket */
    }
    forks_hold();
    uv_walk(&net->loop, close_handle, NULL);
    forks_allow();
}

void net_free(struct net *net)
{
    uv_run(&net->loop, UV_RUN_DEFAULT);
    forks_hold();
    fork_guard_remove(&net->guard);
    uv_loop_close(&net->loop);
    forks_allow();
}

struct channel *net_move(struct net *net, struct channel *from)
{
    struct socket *old = CONTAINER_OF(from, struct socket, channel);
    forks_hold();
    struct socket *socket = socket_of(net, fcntl(old->fd, F_DUPFD_CLOEXEC, 0));
    if (socket) {
        socket->carrier = old->carrier;
        old->carrier = NULL;
    }
    forks_allow();
    if (!socket)
        return NULL;
    old->moved = true;
    socket->local = old->local;
    if (old->path.channel)
        path_open(&socket->path, socket->fd, &socket->channel);
    socket_connected(socket);
    channel_move(&socket->channel, from);
    return &socket->channel;
}

/* Reading and writing. A channel lends memory that may change while the peer is slow, so libuv
 * never holds it: writes are uv_try_write(), and when the kernel is full, a uv_write() of one
 * copied byte tells when it has room again. */
#include "proto/net/socket.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "proto/base/descriptors.h"

/* After writing this much, or taking frames for this long, the loop looks for input again. */
#define WRITE_BUDGET_BYTES (1 * MIB)
#define TURN_NS 1000000

#define SMALLEST_REFERENCE_BYTES (64 * KIB)

_Static_assert(sizeof(uv_buf_t) == sizeof(struct iovec), "libuv promises this on Unix");

static void unlock(struct net *net)
{
    if (net->lock)
        pthread_mutex_unlock(net->lock);
}

void net_enter(struct net *net)
{
    if (net->lock)
        pthread_mutex_lock(net->lock);
}

static void make_due(struct channel *channel)
{
    struct socket *socket = CONTAINER_OF(channel, struct socket, channel);
    struct net *net = socket->net;
    if (socket->due)
        return;
    socket->due = true;
    socket->next_due = NULL;
    *(net->first_due ? &net->last_due->next_due : &net->first_due) = socket;
    net->last_due = socket;
}

static void unlock_for_cipher(struct channel *channel, bool begins)
{
    struct net *net = CONTAINER_OF(channel, struct socket, channel)->net;
    if (begins)
        unlock(net);
    else
        net_enter(net);
}

struct socket *socket_create(struct net *net)
{
    struct socket *socket = calloc(1, sizeof *socket);
    if (!socket)
        return NULL;
    socket->channel.changed = make_due;
    socket->channel.ciphering = unlock_for_cipher;
    socket->net = net;
    socket->greeting_fd = -1;
    forks_hold();
    socket->next = net->sockets;
    socket->link = &net->sockets;
    if (socket->next)
        socket->next->link = &socket->next;
    net->sockets = socket;
    forks_allow();
    return socket;
}

struct stream *socket_new_stream(struct socket *socket)
{
    socket->stream = calloc(1, sizeof *socket->stream);
    if (socket->stream)
        socket->stream->socket = socket;
    return socket->stream;
}

static void free_stream(uv_handle_t *handle)
{
    free(handle);
}

void socket_drop_stream(struct socket *socket)
{
    if (!socket->stream)
        return;
    socket->stream->socket = NULL;
    forks_hold();
    uv_close(&socket->stream->handle, free_stream);
    socket->stream = NULL;
    forks_allow();
}

int socket_open(struct socket *socket, int fd, bool tcp)
{
    struct stream *stream = socket_new_stream(socket);
    int status = UV_ENOMEM;
    if (stream && tcp) {
        uv_tcp_init(&socket->net->loop, &stream->tcp);
        status = uv_tcp_open(&stream->tcp, fd);
    } else if (stream) {
        uv_pipe_init(&socket->net->loop, &stream->pipe, 0);
        status = uv_pipe_open(&stream->pipe, fd);
    }
    if (status < 0)
        close(fd);
    else
        socket_connected(socket);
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

int socket_fd(const struct socket *socket)
{
    int fd = -1;
    uv_fileno(&socket->stream->handle, &fd);
    return fd;
}

static void destroy(struct socket *socket)
{
    /* A child that is about to exec may hold the descriptor too, and the peer must still see the
     * end. */
    if (socket->connected && !socket->moved)
        shutdown(socket_fd(socket), SHUT_WR);
    forks_hold();
    socket_drop_stream(socket);
    if (socket->greeting_fd >= 0)
        close(socket->greeting_fd);
    *socket->link = socket->next;
    if (socket->next)
        socket->next->link = socket->link;
    forks_allow();
    if (socket->lookup)
        socket->end_lookup(socket);
    uv_freeaddrinfo(socket->addresses);
    if (socket->channel.shared)
        munmap(socket->channel.shared, socket->channel.shared_size);
    channel_free(&socket->channel);
    free(socket);
}

/* ---- Reading */

static void choose_buffer(uv_handle_t *handle, size_t suggested UNUSED, uv_buf_t *buffer)
{
    struct socket *socket = ((struct stream *)handle)->socket;
    net_enter(socket->net);
    struct iovec input = channel_input(&socket->channel);
    unlock(socket->net);
    *buffer = (uv_buf_t){input.iov_base, input.iov_len};
}

/* libuv reads into one range at a time, and a frame of small chunks has many. An error is left for
 * its next read to find. */
static void read_scattered(struct socket *socket)
{
    struct spans input = channel_scattered_input(&socket->channel);
    if (input.count == 0)
        return;
    unlock(socket->net);
    ssize_t size = readv(socket_fd(socket), input.parts, (int)input.count);
    net_enter(socket->net);
    if (size > 0) {
        socket->net->bytes_received += (uint64_t)size;
        channel_received(&socket->channel, (size_t)size);
    }
}

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer UNUSED)
{
    struct socket *socket = ((struct stream *)stream)->socket;
    struct net *net = socket->net;
    if (size == 0)
        return;
    net_enter(net);
    make_due(&socket->channel);
    if (size > 0) {
        net->bytes_received += (uint64_t)size;
        channel_received(&socket->channel, (size_t)size);
        read_scattered(socket);
    } else if (size != UV_ENOBUFS) {
        channel_lose(&socket->channel, LOSS_BROKEN,
                     size == UV_EOF ? "the connection was closed" : uv_strerror((int)size));
    }
    net_leave(net);
}

static void update_reading(struct socket *socket)
{
    bool wanted = !socket->channel.paused && !socket->yielded;
    if (wanted == socket->reading)
        return;
    socket->reading = wanted;
    if (wanted)
        uv_read_start(&socket->stream->stream, choose_buffer, on_read);
    else
        uv_read_stop(&socket->stream->stream);
}

/* ---- Writing */

static void on_writable(uv_write_t *request, int status)
{
    struct socket *socket = CONTAINER_OF(request, struct stream, write)->socket;
    if (!socket)
        return;
    struct net *net = socket->net;
    net_enter(net);
    socket->blocked = false;
    socket->mute = status < 0;
    make_due(&socket->channel);
    net_leave(net);
}

static void await_room(struct socket *socket)
{
    struct iovec parts[CHANNEL_MAX_OUTPUTS];
    struct stream *stream = socket->stream;
    if (channel_output(&socket->channel, parts) == 0)
        return;
    stream->nudge = *(const char *)parts[0].iov_base;
    channel_sent(&socket->channel, 1);
    socket->net->bytes_sent++;
    uv_buf_t buffer = {&stream->nudge, 1};
    socket->blocked = uv_write(&stream->write, &stream->stream, &buffer, 1, on_writable) == 0;
    socket->mute = !socket->blocked;
}

static bool goes_by_reference(const struct socket *socket, struct iovec part)
{
    const struct mapped_file *file = &socket->net->lendable;
    return part.iov_len >= SMALLEST_REFERENCE_BYTES &&
           (uintptr_t)part.iov_base - (uintptr_t)file->base < file->size &&
           socket->stream->handle.type == UV_TCP;
}

/* Writes the first range that goes by reference, or else all before it, and says how long that is.
 * Returns the bytes written or a libuv error. */
static ssize_t write_parts(struct socket *socket, struct iovec *parts, unsigned count, size_t *size)
{
    const struct mapped_file *file = &socket->net->lendable;
    unsigned copied = 0;
    for (*size = 0; copied < count && !goes_by_reference(socket, parts[copied]); copied++)
        *size += parts[copied].iov_len;
    if (copied == count)
        return uv_try_write(&socket->stream->stream, (const uv_buf_t *)parts, count);
    ssize_t written = 0;
    if (copied > 0) {
        written =
            sendmsg(socket_fd(socket), &(struct msghdr){.msg_iov = parts, .msg_iovlen = copied},
                    MSG_MORE | MSG_NOSIGNAL);
    } else {
        off_t offset = (off_t)file->offset + ((const uint8_t *)parts->iov_base - file->base);
        *size = parts->iov_len;
        written = sendfile(socket_fd(socket), file->fd, &offset, *size);
    }
    if (written >= 0 || errno == EAGAIN)
        return written < 0 ? UV_EAGAIN : written;
    socket->net->lendable.size =
        0; /* whether the call or the connection is at fault, copying tells */
    return UV_EAGAIN;
}

/* Returns whether there may be more to write at once. */
static bool write_once(struct socket *socket)
{
    struct net *net = socket->net;
    struct iovec parts[CHANNEL_MAX_OUTPUTS];
    if (!socket->connected || socket->blocked || socket->mute)
        return false;
    unsigned count = channel_output(&socket->channel, parts);
    if (count == 0)
        return false;
    size_t size = 0;
    unlock(net);
    ssize_t written = write_parts(socket, parts, count, &size);
    net_enter(net);
    if (written < 0 && written != UV_EAGAIN) {
        socket->mute = true;
        return false;
    }
    size_t sent = written < 0 ? 0 : (size_t)written;
    channel_sent(&socket->channel, sent);
    net->bytes_sent += sent;
    net->write_budget_bytes -= min_u64(net->write_budget_bytes, sent);
    if (sent < size && !socket->channel.closed)
        await_room(socket);
    return sent == size;
}

/* As much as the kernel takes, of a channel that is closed or muffled. */
static void write_queued(struct socket *socket)
{
    while (write_once(socket))
        continue;
}

/* ---- The loop */

static void on_later(uv_idle_t *idle)
{
    struct net *net = CONTAINER_OF(idle, struct net, later);
    uv_idle_stop(idle);
    net_enter(net);
    net_leave(net);
}

/* Returns whether only the end of the turn keeps it from going on. */
static bool serve(struct socket *socket, uint64_t turn_end_ns)
{
    struct channel *channel = &socket->channel;
    if (socket->failure)
        channel_lose(channel, LOSS_BROKEN, socket->failure);
    if (!socket->yielded && channel_dispatch(channel)) {
        socket->yielded = monotonic_ns() > turn_end_ns;
        make_due(channel);
    }
    if (channel->closed) {
        if (!socket->due) {
            write_queued(socket);
            destroy(socket);
        }
        return false;
    }
    if (!socket->connected)
        return false;
    update_reading(socket);
    if (socket->net->write_budget_bytes == 0)
        return true;
    if (write_once(socket))
        make_due(channel);
    return socket->yielded;
}

/* Serves the due sockets in turn, a frame and a write each, so that a value leaves while it is
 * still in the cache and no peer starves another. */
void net_leave(struct net *net)
{
    net->write_budget_bytes = WRITE_BUDGET_BYTES;
    uint64_t turn_end_ns = monotonic_ns() + TURN_NS;
    bool postponed = false;
    do {
        while (net->first_due) {
            struct socket *socket = net->first_due;
            net->first_due = socket->next_due;
            socket->due = false;
            if (serve(socket, turn_end_ns))
                socket->postponed = postponed = true;
        }
        if (net->settled)
            net->settled(net);
    } while (net->first_due);
    for (struct socket *socket = net->sockets; postponed && socket; socket = socket->next) {
        if (socket->postponed)
            make_due(&socket->channel);
        socket->postponed = socket->yielded = false;
    }
    if (net->first_due && !uv_is_closing((uv_handle_t *)&net->later))
        uv_idle_start(&net->later, on_later);
    unlock(net);
}

void net_flush(struct net *net)
{
    for (struct socket *socket = net->first_due; socket; socket = socket->next_due) {
        socket->channel.muffled = true;
        write_queued(socket);
        socket->channel.muffled = false;
    }
}

/* libuv has no call that drops a loop without touching what the parent shares, so this names the
 * fields that hold its descriptors. Those that are not open are -1. */
static void close_in_child(struct fork_guard *guard)
{
    const struct net *net = CONTAINER_OF(guard, struct net, guard);
    for (const struct socket *socket = net->sockets; socket; socket = socket->next) {
        close(socket->stream ? socket_fd(socket) : -1);
        close(socket->greeting_fd);
    }
    close(net->local_listener_fd);
    const uv_loop_t *loop = &net->loop;
    const int own[] = {loop->backend_fd, loop->async_io_watcher.fd, loop->signal_pipefd[0],
                       loop->signal_pipefd[1], loop->emfile_fd};
    for (size_t i = 0; i < COUNT_OF(own); i++)
        close(own[i]);
}

int net_init(struct net *net, struct error *error)
{
    *net = (struct net){.local_listener_fd = -1};
    reserve_standard_descriptors();
    forks_hold();
    int status = uv_loop_init(&net->loop);
    if (status == 0)
        fork_guard_add(&net->guard, close_in_child);
    forks_allow();
    if (status < 0)
        return error_set(error, "cannot make an event loop: %s", uv_strerror(status));
    uv_idle_init(&net->loop, &net->later);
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
    for (struct socket *socket = net->sockets, *next = NULL; socket; socket = next) {
        next = socket->next;
        channel_close(&socket->channel);
        write_queued(socket);
        destroy(socket);
        net->first_due = NULL; /* or the next close would link itself to this freed socket */
    }
    forks_hold();
    uv_walk(&net->loop, close_handle, NULL);
    if (net->local_listener_fd >= 0)
        close(net->local_listener_fd);
    net->local_listener_fd = -1;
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

static struct channel *move_socket(struct net *net, struct channel *from)
{
    struct socket *old = CONTAINER_OF(from, struct socket, channel);
    int fd = fcntl(socket_fd(old), F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return NULL;
    struct socket *socket = socket_create(net);
    if (!socket) {
        close(fd);
        return NULL;
    }
    if (socket_open(socket, fd, old->stream->handle.type == UV_TCP) < 0) {
        channel_close(&socket->channel);
        return NULL;
    }
    old->moved = true;
    channel_move(&socket->channel, from);
    return &socket->channel;
}

struct channel *net_move(struct net *net, struct channel *from)
{
    forks_hold();
    struct channel *moved = move_socket(net, from);
    forks_allow();
    return moved;
}

#include "proto/net/local.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "proto/net/process.h"

#define ACCEPT_PAUSE_MS 100
#define ROUTE "local"

struct greeting {
    char byte;
    struct iovec part;
    struct msghdr message;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static void greeting_init(struct greeting *greeting)
{
    memset(greeting, 0, sizeof *greeting);
    greeting->part = (struct iovec){&greeting->byte, 1};
    greeting->message.msg_iov = &greeting->part;
    greeting->message.msg_iovlen = 1;
    greeting->message.msg_control = greeting->control;
    greeting->message.msg_controllen = sizeof greeting->control;
}

static socklen_t abstract_address(struct sockaddr_un *address, const char *name)
{
    size_t length = strnlen(name, sizeof address->sun_path - 1);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path + 1, name, length);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

static bool is_same_user(int fd)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

static int greet(int fd, const char *name, int shared_fd)
{
    struct sockaddr_un address;
    socklen_t size = abstract_address(&address, name);
    if (connect(fd, (struct sockaddr *)&address, size) < 0)
        return -errno;
    if (!is_same_user(fd))
        return UV_EACCES;
    struct greeting greeting;
    greeting_init(&greeting);
    struct cmsghdr *rights = CMSG_FIRSTHDR(&greeting.message);
    if (shared_fd >= 0 && rights) {
        rights->cmsg_len = CMSG_LEN(sizeof shared_fd);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(rights), &shared_fd, sizeof shared_fd);
    } else {
        greeting.message.msg_controllen = 0;
    }
    return sendmsg(fd, &greeting.message, MSG_NOSIGNAL) < 0 ? -errno : 0;
}

void local_dial(struct socket *self, const char *name, int shared_fd)
{
    snprintf(self->channel.peer, sizeof self->channel.peer, "@%.64s", name);
    snprintf(self->channel.route, sizeof self->channel.route, ROUTE);
    forks_hold();
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int status = fd < 0 ? -errno : greet(fd, name, shared_fd);
    if (status == 0)
        status = socket_open(self, fd, false);
    else if (fd >= 0)
        close(fd);
    forks_allow();
    if (status < 0)
        socket_fail(self, uv_strerror(status));
}

/* Only a file that cannot shrink is safe to map: touching a page that is gone would be SIGBUS. */
static void map_shared(struct channel *channel, int fd)
{
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &file) < 0)
        return;
    void *shared = mmap(NULL, (size_t)file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared != MAP_FAILED) {
        madvise(shared, (size_t)file.st_size, MADV_DONTFORK);
        channel->shared = shared;
        channel->shared_size = (size_t)file.st_size;
    }
}

static void take_rights(struct channel *channel, struct msghdr *message)
{
    struct cmsghdr *rights = CMSG_FIRSTHDR(message);
    if (!rights || rights->cmsg_level != SOL_SOCKET || rights->cmsg_type != SCM_RIGHTS)
        return;
    for (size_t i = 0; CMSG_LEN((i + 1) * sizeof(int)) <= rights->cmsg_len; i++) {
        int fd = -1;
        memcpy(&fd, CMSG_DATA(rights) + i * sizeof fd, sizeof fd);
        if (i == 0)
            map_shared(channel, fd);
        close(fd);
    }
}

static void read_greeting(struct socket *self)
{
    struct greeting greeting;
    greeting_init(&greeting);
    int fd = self->greeting_fd;
    ssize_t size = recvmsg(fd, &greeting.message, MSG_CMSG_CLOEXEC);
    if (size < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    socket_drop_stream(self);
    self->greeting_fd = -1;
    if (size > 0)
        take_rights(&self->channel, &greeting.message);
    if (socket_open(self, fd, false) < 0)
        socket_fail(self, "out of memory");
}

static void on_greeting(uv_poll_t *poll, int status UNUSED, int events UNUSED)
{
    struct socket *self = ((struct stream *)poll)->socket;
    struct net *net = self->net;
    net_enter(net);
    forks_hold();
    read_greeting(self);
    forks_allow();
    net_leave(net);
}

static bool await_greeting(struct socket *self)
{
    struct stream *stream = socket_new_stream(self);
    if (stream && uv_poll_init(&self->net->loop, &stream->poll, self->greeting_fd) == 0)
        return uv_poll_start(&stream->poll, UV_READABLE, on_greeting) == 0;
    free(stream);
    self->stream = NULL;
    return false;
}

static void on_connection(uv_poll_t *poll, int status, int events);

static void resume_listening(uv_timer_t *timer)
{
    uv_poll_start(&CONTAINER_OF(timer, struct listener, pause)->poll, UV_READABLE, on_connection);
}

/* Returns NULL if there is nobody to accept. This does not leave it to libuv, which would read past
 * the greeting, and would hold the descriptor where a fork cannot find it. */
static struct socket *accept_one(struct listener *listener)
{
    int fd = accept4(listener->net->local_listener_fd, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0 && errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
        uv_poll_stop(&listener->poll); /* out of descriptors or memory, and it must not spin */
        uv_timer_start(&listener->pause, resume_listening, ACCEPT_PAUSE_MS, 0);
    }
    struct socket *self = fd >= 0 && is_same_user(fd) ? socket_create(listener->net) : NULL;
    if (!self) {
        if (fd >= 0)
            close(fd);
        return NULL;
    }
    snprintf(self->channel.peer, sizeof self->channel.peer, "this host");
    snprintf(self->channel.route, sizeof self->channel.route, ROUTE);
    self->greeting_fd = fd;
    if (await_greeting(self))
        return self;
    channel_close(&self->channel);
    return NULL;
}

static void on_connection(uv_poll_t *poll, int status UNUSED, int events UNUSED)
{
    struct listener *listener = CONTAINER_OF(poll, struct listener, poll);
    net_enter(listener->net);
    forks_hold();
    struct socket *self = accept_one(listener);
    forks_allow();
    if (self)
        listener->accepted(listener, &self->channel);
    net_leave(listener->net);
}

int net_listen_locally(struct listener *listener, struct error *error)
{
    snprintf(listener->address, sizeof listener->address, "@psd-%016" PRIx64, net_entropy());
    listener->loopback = true;
    struct sockaddr_un address;
    socklen_t size = abstract_address(&address, listener->address + 1);
    struct net *net = listener->net;
    forks_hold();
    int fd = net->local_listener_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    forks_allow();
    int status =
        fd < 0 || bind(fd, (struct sockaddr *)&address, size) < 0 || listen(fd, SOMAXCONN) < 0
            ? -errno
            : uv_poll_init(&net->loop, &listener->poll, fd);
    if (status < 0)
        return error_set(error, "cannot listen on a local socket: %s", uv_strerror(status));
    uv_timer_init(&net->loop, &listener->pause);
    resume_listening(&listener->pause);
    return 0;
}

#include "proto/net/local.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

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
    int status = socket_renew(self, AF_UNIX);
    if (status < 0 || (status = greet(self->fd, name, shared_fd)) < 0)
        socket_fail(self, uv_strerror(status));
    else
        socket_connected(self);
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
    forks_hold();
    int size = or_errno((int)recvmsg(self->fd, &greeting.message, MSG_CMSG_CLOEXEC));
    if (size > 0)
        take_rights(&self->channel, &greeting.message);
    forks_allow();
    if (size != UV_EAGAIN)
        socket_connected(self);
}

bool local_admit(struct socket *self)
{
    snprintf(self->channel.peer, sizeof self->channel.peer, "this host");
    snprintf(self->channel.route, sizeof self->channel.route, ROUTE);
    self->local = true;
    socket_await(self, UV_READABLE, read_greeting);
    return is_same_user(self->fd);
}

int local_listen(struct socket *self, const char *name)
{
    struct sockaddr_un address;
    socklen_t size = abstract_address(&address, name);
    int status = socket_renew(self, AF_UNIX);
    if (status == 0)
        status = or_errno(bind(self->fd, (struct sockaddr *)&address, size));
    return status < 0 ? status : or_errno(listen(self->fd, SOMAXCONN));
}

#include "proto/net/net.h"

#include <fcntl.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/base/descriptors.h"
#include "proto/net/local.h"
#include "proto/net/lookup.h"

#define BACKLOG 4096

/* A silent address gives way to the next after this long, which allows for two lost SYNs. */
#define CONNECT_TIMEOUT_MS 3500

#define OWN_NAME_PAUSE_MS 250
#define ACCEPT_PAUSE_MS 100

#define BOOT_ID_BYTES 36
#define HOST_TAG_BYTES 16

/* An IPv4 peer of an IPv6 listener is shown as IPv4. */
static struct sockaddr_storage unmapped(const struct sockaddr_storage *address)
{
    const struct sockaddr_in6 *v6 = (const struct sockaddr_in6 *)address;
    if (address->ss_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&v6->sin6_addr))
        return *address;
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = v6->sin6_port};
    memcpy(&v4.sin_addr, &v6->sin6_addr.s6_addr[12], sizeof v4.sin_addr);
    struct sockaddr_storage plain = {0};
    memcpy(&plain, &v4, sizeof v4);
    return plain;
}

/* One end of a TCP socket. */
struct endpoint {
    char text[80];
    bool loopback;
};

static struct endpoint endpoint_of(int fd, bool own)
{
    struct sockaddr_storage address = {0};
    (own ? getsockname : getpeername)(fd, (struct sockaddr *)&address,
                                      &(socklen_t){sizeof address});
    address = unmapped(&address);
    char host[64] = "?", port[8] = "?";
    getnameinfo((const struct sockaddr *)&address, sizeof address, host, sizeof host, port,
                sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
    struct endpoint end = {.loopback = strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0};
    snprintf(end.text, sizeof end.text, address.ss_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host,
             port);
    return end;
}

static bool read_boot_id(char id[BOOT_ID_BYTES])
{
    forks_hold();
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    bool done = fd >= 0 && read(fd, id, BOOT_ID_BYTES) == BOOT_ID_BYTES;
    if (fd >= 0)
        close(fd);
    forks_allow();
    return done;
}

void net_identify_host(uint64_t *machine, uint64_t *network)
{
    char id[BOOT_ID_BYTES];
    uint8_t digest[KEY_BYTES] = {0};
    struct stat space = {0};
    if (read_boot_id(id))
        crypto_sha256(digest, id, sizeof id);
    memcpy(machine, digest, sizeof *machine);
    *network = stat("/proc/thread-self/ns/net", &space) == 0 ? space.st_ino : 0;
}

/* Behind a tunnel that keeps the source port, two hosts see the same addresses. So a route starts
 * with a tag of the kernel and its network namespace. That hash covers the addresses too, and so
 * does not identify the host from one connection to the next. A failure leaves no route. */
static void write_route(char route[ROUTE_BYTES], const char *client, const char *server)
{
    struct {
        uint64_t device, inode;
        char boot_id[BOOT_ID_BYTES], addresses[ROUTE_BYTES - 2 * HOST_TAG_BYTES - 1];
    } place;
    memset(&place, 0, sizeof place);
    struct stat network;
    if (!read_boot_id(place.boot_id) || stat("/proc/thread-self/ns/net", &network) < 0)
        return;
    place.device = network.st_dev;
    place.inode = network.st_ino;
    snprintf(place.addresses, sizeof place.addresses, "%.62s %.62s", client, server);
    uint8_t digest[KEY_BYTES];
    if (!crypto_sha256(digest, &place, sizeof place))
        return;
    for (size_t i = 0; i < HOST_TAG_BYTES; i++)
        snprintf(route + 2 * i, 3, "%02x", digest[i]);
    snprintf(route + 2 * HOST_TAG_BYTES, sizeof place.addresses + 1, " %s", place.addresses);
}

static void set_option(int fd, int name, int value)
{
    setsockopt(fd, IPPROTO_TCP, name, &value, sizeof value);
}

/* Names the peer, and sets options. Each only makes things faster, so a kernel may refuse it. */
static void tcp_connected(struct socket *self, enum side side)
{
    struct endpoint near = endpoint_of(self->fd, true), far = endpoint_of(self->fd, false);
    snprintf(self->channel.peer, sizeof self->channel.peer, "%s", far.text);
    /* What is sent to the socket's own address never reaches a network card either. */
    size_t host_length = (size_t)(strrchr(near.text, ':') - near.text);
    if (far.loopback || strncmp(near.text, far.text, host_length + 1) == 0)
        write_route(self->channel.route, side == SIDE_CLIENT ? near.text : far.text,
                    side == SIDE_CLIENT ? far.text : near.text);
    else
        path_open(&self->path, self->fd, &self->channel);
    set_option(self->fd, TCP_NODELAY, 1);
    if (far.loopback)
        setsockopt(self->fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
    socket_connected(self);
}

/* ---- Dialling */

static void try_next_address(struct socket *self, int last_status);

static void on_connect(struct socket *self)
{
    int code = 0;
    getsockopt(self->fd, SOL_SOCKET, SO_ERROR, &code, &(socklen_t){sizeof code});
    /* With nobody listening, the kernel may pick the very port that is dialled, and connect the
     * socket to itself. */
    if (!code && strcmp(endpoint_of(self->fd, true).text, endpoint_of(self->fd, false).text) == 0) {
        setsockopt(self->fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                   sizeof(struct linger));
        code = ECONNREFUSED;
    }
    if (code) {
        try_next_address(self, -code);
        return;
    }
    self->channel.dialling = NULL;
    set_option(self->fd, TCP_USER_TIMEOUT, 0); /* the kernel's default */
    tcp_connected(self, SIDE_CLIENT);
}

static int connect_to(struct socket *self, const struct addrinfo *address)
{
    int status = socket_renew(self, address->ai_family);
    if (status < 0)
        return status;
    /* TCP_SYNCNT would not do: what a retry takes depends on the kernel. */
    set_option(self->fd, TCP_USER_TIMEOUT, CONNECT_TIMEOUT_MS);
    if (connect(self->fd, address->ai_addr, address->ai_addrlen) < 0 && errno != EINPROGRESS)
        return -errno;
    socket_await(self, UV_WRITABLE, on_connect);
    return 0;
}

/* Of several failures, a refusal tells most: the host is there. */
static void try_next_address(struct socket *self, int last_status)
{
    for (; last_status != 0; self->untried = self->untried->ai_next) {
        if (self->dial_status != UV_ECONNREFUSED)
            self->dial_status = last_status;
        if (!self->untried) {
            self->channel.turned_away = self->dial_status == UV_ECONNREFUSED;
            socket_fail(self, uv_strerror(self->dial_status));
            return;
        }
        last_status = connect_to(self, self->untried);
    }
}

/* Takes the list. */
static void dial_addresses(struct socket *socket, struct addrinfo *addresses)
{
    socket->addresses = socket->untried = addresses;
    socket->channel.dialling = addresses->ai_next ? "its addresses are being tried" : NULL;
    try_next_address(socket, UV_EAI_NODATA);
}

struct channel *net_dial(struct net *net, const struct address *address, int shared_fd)
{
    reserve_standard_descriptors();
    struct socket *socket = socket_create(net);
    if (!socket)
        return NULL;
    struct addrinfo *addresses = NULL;
    if (address->local)
        local_dial(socket, address->host, shared_fd);
    else if (lookup_now(address->host, address->port, AI_NUMERICHOST, &addresses) == 0)
        dial_addresses(socket, addresses);
    else
        lookup_begin(socket, address, dial_addresses);
    return &socket->channel;
}

/* ---- Listening */

static void accept_one(struct socket *door);

static void resume_listening(uv_timer_t *timer)
{
    socket_await(CONTAINER_OF(timer, struct listener, pause)->door, UV_READABLE, accept_one);
}

static void accept_one(struct socket *door)
{
    struct listener *listener = door->channel.owner;
    forks_hold();
    int fd = or_errno(accept4(door->fd, NULL, NULL, SOCK_CLOEXEC));
    struct socket *self = socket_of(door->net, fd);
    forks_allow();
    if (fd < 0 && fd != UV_EAGAIN && fd != UV_ECONNABORTED) {
        socket_await(door, 0, NULL); /* out of descriptors or memory, and it must not spin */
        uv_timer_start(&listener->pause, resume_listening, ACCEPT_PAUSE_MS, 0);
    }
    if (!self)
        return;
    if (!door->local)
        tcp_connected(self, SIDE_SERVER);
    if (door->local && !local_admit(self))
        channel_close(&self->channel);
    else
        listener->accepted(listener, &self->channel);
}

static void open_door(struct listener *listener, struct socket *door)
{
    listener->door = door;
    door->channel.owner = listener;
    uv_timer_init(&listener->net->loop, &listener->pause);
    resume_listening(&listener->pause);
}

int net_listen_locally(struct listener *listener, struct error *error)
{
    snprintf(listener->address, sizeof listener->address, "@psd-%016" PRIx64, net_entropy());
    listener->loopback = true;
    struct socket *door = socket_create(listener->net);
    int status = door ? local_listen(door, listener->address + 1) : UV_ENOMEM;
    if (status < 0)
        return error_set(error, "cannot listen on a local socket: %s", uv_strerror(status));
    open_door(listener, door);
    return 0;
}

static int bind_to(const struct addrinfo *address)
{
    int on = 1, off = 0;
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -errno;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (address->ai_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, BACKLOG) == 0)
        return fd;
    int status = -errno;
    close(fd);
    return status;
}

/* Returns the descriptor, a negative errno, or UV_EAI_NONAME. */
static int bind_host(const char *host, uint16_t port)
{
    struct addrinfo *addresses = NULL;
    if (lookup_now(host, port, 0, &addresses) != 0)
        return UV_EAI_NONAME;
    int fd = -EADDRNOTAVAIL;
    for (const struct addrinfo *a = addresses; a && fd < 0 && fd != -EADDRINUSE; a = a->ai_next)
        fd = bind_to(a);
    freeaddrinfo(addresses);
    return fd;
}

static const char *describe(int status)
{
    return status == UV_EAI_NONAME ? lookup_failure(EAI_NONAME) : uv_strerror(status);
}

void net_await_own_name(const struct address *address, uint32_t patience_ms, const struct log *log)
{
    struct addrinfo *literal = NULL;
    if (!*address->host)
        return;
    if (lookup_now(address->host, 0, AI_NUMERICHOST, &literal) == 0) {
        freeaddrinfo(literal);
        return;
    }
    uint64_t since_ns = monotonic_ns(), waited_ms = 0, remind_ms = 0;
    int fd = -1, told = 0;
    while ((fd = bind_host(address->host, 0)) == UV_EAI_NONAME || fd == UV_EADDRNOTAVAIL) {
        waited_ms = (monotonic_ns() - since_ns) / 1000000;
        if (waited_ms >= patience_ms)
            return;
        if (fd != told || waited_ms >= remind_ms) {
            log_info(log, "waiting to listen on %s: %s", address->text,
                     fd == UV_EAI_NONAME ? describe(fd)
                                         : "its name leads to no address of this host");
            told = fd;
            remind_ms = waited_ms + REMINDER_MS;
        }
        uv_sleep(OWN_NAME_PAUSE_MS);
    }
    if (fd >= 0)
        close(fd);
}

static const char *advice(int status)
{
    if (status == UV_EADDRINUSE)
        return "; stop the program that has this port, or choose another with ";
    if (status == UV_EADDRNOTAVAIL || status == UV_EAI_NONAME)
        return "; give an address of this host, or only :PORT";
    return status == UV_EACCES ? "; choose a port above 1023" : "";
}

int net_bind(const struct address *address, const char *flag, struct listener *listener,
             struct error *error)
{
    int fd = bind_host(*address->host ? address->host : "::", address->port);
    if (fd < 0 && fd != -EADDRINUSE && !*address->host)
        fd = bind_host("0.0.0.0", address->port);
    if (fd < 0)
        return error_set(error, "cannot listen on %s: %s%s%s", address->text, describe(fd),
                         advice(fd), fd == UV_EADDRINUSE ? flag : "");
    struct endpoint bound = endpoint_of(fd, true);
    snprintf(listener->address, sizeof listener->address, "%s", bound.text);
    listener->loopback = bound.loopback;
    return fd;
}

int net_listen(struct listener *listener, const struct address *address, struct error *error)
{
    int fd = net_bind(address, "--listen", listener, error);
    if (fd < 0)
        return -1;
    struct socket *door = socket_of(listener->net, fd);
    if (!door)
        return error_set(error, "cannot listen on %s: out of memory", address->text);
    open_door(listener, door);
    return 0;
}

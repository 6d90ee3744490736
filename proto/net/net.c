#include "proto/net/net.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/base/descriptors.h"
#include "proto/net/lookup.h"

#define BACKLOG 4096

/* Little waits in the kernel, so that an urgent chunk can overtake. */
#define UNSENT_BYTES (256 * KIB)

/* A silent address gives way to the next after this long, which allows for two lost SYNs. */
#define CONNECT_TIMEOUT_MS 3500

#define OWN_NAME_PAUSE_MS 250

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

static void sockaddr_text(const struct sockaddr_storage *address, char *text, size_t size)
{
    struct sockaddr_storage plain = unmapped(address);
    char host[64] = "?", port[8] = "?";
    getnameinfo((const struct sockaddr *)&plain, sizeof plain, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(text, size, plain.ss_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
}

static bool sockaddr_is_loopback(const struct sockaddr_storage *address)
{
    struct sockaddr_storage plain = unmapped(address);
    if (plain.ss_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)&plain)->sin6_addr);
    struct sockaddr_in v4;
    memcpy(&v4, &plain, sizeof v4);
    return ntohl(v4.sin_addr.s_addr) >> 24 == 127;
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

/* What is sent to the socket's own address never reaches a network card either. */
static void find_route(struct socket *socket, const struct sockaddr_storage *peer, enum side side)
{
    struct channel *channel = &socket->channel;
    struct sockaddr_storage own = {0};
    socklen_t size = sizeof own;
    if (getsockname(socket_fd(socket), (struct sockaddr *)&own, &size) < 0)
        return;
    char near[sizeof channel->peer];
    sockaddr_text(&own, near, sizeof near);
    size_t host_length = (size_t)(strrchr(near, ':') - near);
    if (sockaddr_is_loopback(peer) || strncmp(near, channel->peer, host_length + 1) == 0)
        write_route(channel->route, side == SIDE_CLIENT ? near : channel->peer,
                    side == SIDE_CLIENT ? channel->peer : near);
}

/* Names the peer of a connected socket, and sets its options. Each only makes things faster, so a
 * kernel may refuse it. */
static void tune(struct socket *socket, enum side side)
{
    int fd = socket_fd(socket), unsent = UNSENT_BYTES;
    struct sockaddr_storage peer = {0};
    socklen_t size = sizeof peer;
    getpeername(fd, (struct sockaddr *)&peer, &size);
    sockaddr_text(&peer, socket->channel.peer, sizeof socket->channel.peer);
    find_route(socket, &peer, side);
    uv_tcp_nodelay(&socket->stream->tcp, 1);
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent, sizeof unsent);
    if (sockaddr_is_loopback(&peer))
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
}

static void try_next_address(struct socket *socket, int last_status);

/* 0 is the kernel's default. TCP_SYNCNT would not do: what a retry takes depends on the kernel. */
static void set_patience(struct socket *socket, unsigned timeout_ms)
{
    setsockopt(socket_fd(socket), IPPROTO_TCP, TCP_USER_TIMEOUT, &timeout_ms, sizeof timeout_ms);
}

/* With nobody listening, the kernel may pick the very port that is dialled, and connect the socket
 * to itself. */
static bool reached_itself(uv_tcp_t *tcp)
{
    struct sockaddr_storage near = {0}, far = {0};
    int near_size = sizeof near, far_size = sizeof far;
    uv_tcp_getsockname(tcp, (struct sockaddr *)&near, &near_size);
    uv_tcp_getpeername(tcp, (struct sockaddr *)&far, &far_size);
    if (near_size != far_size || memcmp(&near, &far, (size_t)near_size) != 0)
        return false;
    int fd = -1;
    struct linger at_once = {.l_onoff = 1};
    uv_fileno((uv_handle_t *)tcp, &fd);
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    return true;
}

static void on_connect(uv_connect_t *request, int status)
{
    struct stream *stream = CONTAINER_OF(request, struct stream, connect);
    struct socket *socket = stream->socket;
    if (!socket)
        return;
    struct net *net = socket->net;
    net_enter(net);
    if (status == 0 && reached_itself(&stream->tcp))
        status = UV_ECONNREFUSED;
    if (status == 0) {
        socket->channel.dialling = NULL;
        set_patience(socket, 0);
        tune(socket, SIDE_CLIENT);
        socket_connected(socket);
    } else {
        try_next_address(socket, status);
    }
    net_leave(net);
}

static int connect_to(struct socket *socket, const struct addrinfo *address)
{
    struct stream *stream = socket_new_stream(socket);
    if (!stream)
        return UV_ENOMEM;
    int status = uv_tcp_init_ex(&socket->net->loop, &stream->tcp, (unsigned)address->ai_family);
    if (status < 0) {
        free(stream);
        socket->stream = NULL;
        return status;
    }
    set_patience(socket, CONNECT_TIMEOUT_MS);
    return uv_tcp_connect(&stream->connect, &stream->tcp, address->ai_addr, on_connect);
}

/* Of several failures, a refusal tells most: the host is there. */
static void try_next_address(struct socket *socket, int last_status)
{
    while (last_status != 0) {
        if (socket->dial_status != UV_ECONNREFUSED)
            socket->dial_status = last_status;
        socket_drop_stream(socket);
        const struct addrinfo *address = socket->untried;
        if (!address) {
            socket_fail(socket, uv_strerror(socket->dial_status));
            return;
        }
        socket->untried = address->ai_next;
        forks_hold();
        last_status = connect_to(socket, address);
        forks_allow();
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

static void on_connection(uv_stream_t *server, int status)
{
    struct listener *listener = CONTAINER_OF(server, struct listener, tcp);
    struct net *net = listener->net;
    net_enter(net);
    struct socket *socket = status == 0 ? socket_create(net) : NULL;
    forks_hold();
    struct stream *stream = socket ? socket_new_stream(socket) : NULL;
    bool taken = stream && uv_tcp_init(&net->loop, &stream->tcp) == 0 &&
                 uv_accept(server, &stream->stream) == 0;
    forks_allow();
    if (taken) {
        tune(socket, SIDE_SERVER);
        socket_connected(socket);
        listener->accepted(listener, &socket->channel);
    } else if (socket) {
        channel_close(&socket->channel);
    }
    net_leave(net);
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
    struct sockaddr_storage bound = {0};
    getsockname(fd, (struct sockaddr *)&bound, &(socklen_t){sizeof bound});
    sockaddr_text(&bound, listener->address, sizeof listener->address);
    listener->loopback = sockaddr_is_loopback(&bound);
    return fd;
}

int net_listen(struct listener *listener, const struct address *address, struct error *error)
{
    int fd = net_bind(address, "--listen", listener, error);
    if (fd < 0)
        return -1;
    uv_tcp_init(&listener->net->loop, &listener->tcp);
    int status = uv_tcp_open(&listener->tcp, fd);
    if (status == 0)
        status = uv_listen((uv_stream_t *)&listener->tcp, BACKLOG, on_connection);
    return status ? error_set(error, "cannot listen on %s: %s", address->text, describe(status))
                  : 0;
}

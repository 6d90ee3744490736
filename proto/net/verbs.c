#include "proto/net/verbs.h"

#include <dlfcn.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/base/util.h"

#define LIBRARY "libibverbs.so.1"
#define VARIABLE "PSD_RDMA_DEVICE"
#define MAX_DEVICES 64
#define MAX_GIDS 1024

/* Opening a device is slow and takes scarce resources, so all connections share them. */
struct verbs_devices {
    unsigned users, count;
    struct ibv_pd *domains[MAX_DEVICES];
};

struct verbs_calls verbs;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static struct error load_failure;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct verbs_devices *shared;

/* ---- The library */

static void forget_in_child(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    shared = NULL;
}

static void load(void)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_NODELETE);
    bool whole = library;
#define X(name) whole = whole && (verbs.name = (__typeof__(verbs.name))dlsym(library, #name));
    VERBS_CALLS(X)
#undef X
    if (!whole) {
        error_format(&load_failure,
                     "%s; install rdma-core 32 or later (Debian: libibverbs1 ibverbs-providers)",
                     dlerror());
        return;
    }
    verbs.ibv_fork_init(); /* before Linux 5.12, a fork would take the queues' pages away */
    pthread_atfork(NULL, NULL, forget_in_child);
}

/* ---- Devices */

static void close_devices(struct verbs_devices *devices)
{
    for (unsigned i = 0; i < devices->count; i++) {
        struct ibv_context *context = devices->domains[i]->context;
        verbs.ibv_dealloc_pd(devices->domains[i]);
        verbs.ibv_close_device(context);
    }
    free(devices);
}

static struct verbs_devices *open_devices(struct error *error)
{
    struct verbs_devices *devices = calloc(1, sizeof *devices);
    if (!devices) {
        error_format(error, "out of memory");
        return NULL;
    }
    struct error reason = {"this host has no RDMA device that `ibv_devices` lists; load the card's "
                           "modules and install ibverbs-providers, or choose another transport"};
    struct ibv_device **list = verbs.ibv_get_device_list(NULL);
    for (size_t i = 0; list && list[i] && devices->count < MAX_DEVICES; i++) {
        struct ibv_context *context = verbs.ibv_open_device(list[i]);
        struct ibv_pd *domain = context ? verbs.ibv_alloc_pd(context) : NULL;
        if (domain)
            devices->domains[devices->count++] = domain;
        else
            error_format(&reason, "cannot open the RDMA device %s: %s; see /dev/infiniband",
                         list[i]->name, strerror(errno));
        if (context && !domain)
            verbs.ibv_close_device(context);
    }
    if (list)
        verbs.ibv_free_device_list(list);
    if (devices->count > 0)
        return devices;
    *error = reason;
    free(devices);
    return NULL;
}

/* With `stale`, later connections look at the devices anew. */
static void let_go(struct verbs_devices *devices, bool stale)
{
    pthread_mutex_lock(&lock);
    bool last = --devices->users == 0;
    if (shared == devices && (last || stale))
        shared = NULL;
    pthread_mutex_unlock(&lock);
    if (last)
        close_devices(devices);
}

/* ---- Ports */

static bool is_ipv4(const union ibv_gid *gid)
{
    return IN6_IS_ADDR_V4MAPPED((const struct in6_addr *)gid->raw);
}

/* Higher is better, and 0 will not do. */
static int rate(const struct ibv_gid_entry *entry, const struct verbs_wish *wish)
{
    bool infiniband = entry->gid_type == IBV_GID_TYPE_IB;
    if (entry->gid_index > UINT8_MAX || entry->gid_type == IBV_GID_TYPE_ROCE_V1 ||
        (wish->other && (wish->other->infiniband != infiniband ||
                         is_ipv4(&wish->other->gid) != is_ipv4(&entry->gid))))
        return 0;
    if (infiniband)
        return 5;
    if (memcmp(&entry->gid, &wish->own, sizeof wish->own) == 0)
        return 4;
    if (is_ipv4(&entry->gid))
        return 3;
    return IN6_IS_ADDR_LINKLOCAL((const struct in6_addr *)entry->gid.raw) ? 1 : 2;
}

/* `allowed` is a device's name, or that with a colon and a port's number. */
static bool is_allowed(const char *port_name, const char *allowed)
{
    size_t length = strlen(allowed);
    return strncmp(port_name, allowed, length) == 0 &&
           (length == 0 || port_name[length] == '\0' || port_name[length] == ':');
}

/* Replaces `best` with each better port of the device, and returns the rating that it then has. */
static int search(struct ibv_pd *domain, const struct verbs_wish *wish, const char *allowed,
                  struct verbs_port *best, int best_rating)
{
    struct ibv_context *context = domain->context;
    struct ibv_gid_entry entries[MAX_GIDS];
    ssize_t count = verbs._ibv_query_gid_table(context, entries, MAX_GIDS, 0, sizeof *entries);
    if (context->device->transport_type != IBV_TRANSPORT_IB) /* iWARP needs librdmacm */
        return best_rating;
    for (const struct ibv_gid_entry *entry = entries; entry - entries < count; entry++) {
        struct verbs_port port = {best->devices,
                                  domain,
                                  .number = (uint8_t)entry->port_num,
                                  .infiniband = entry->gid_type == IBV_GID_TYPE_IB,
                                  .gid_index = (uint8_t)entry->gid_index,
                                  .gid = entry->gid};
        snprintf(port.name, sizeof port.name, "%s:%u", context->device->name, port.number);
        struct ibv_port_attr state = {0};
        if (rate(entry, wish) <= best_rating || !is_allowed(port.name, allowed) ||
            (verbs.ibv_query_port)(context, port.number, (void *)&state) != 0 ||
            state.state != IBV_PORT_ACTIVE)
            continue;
        port.mtu = state.active_mtu;
        port.lid = state.lid;
        *best = port;
        best_rating = rate(entry, wish);
    }
    return best_rating;
}

static int explain_absence(const struct verbs_wish *wish, const char *allowed, struct error *error)
{
    const char *kind = !wish->other                 ? "InfiniBand or RoCE v2"
                       : wish->other->infiniband    ? "InfiniBand"
                       : is_ipv4(&wish->other->gid) ? "RoCE v2 over IPv4"
                                                    : "RoCE v2 over IPv6";
    if (*allowed)
        return error_set(error,
                         VARIABLE " is '%.80s', which is no active port for %s; see "
                                  "`ibv_devinfo`",
                         allowed, kind);
    return error_set(error, "this host has no active port for %s; see `ibv_devinfo`", kind);
}

int verbs_find(struct verbs_port *port, const struct verbs_wish *wish, struct error *error)
{
    *port = (struct verbs_port){0};
    pthread_once(&once, load);
    if (load_failure.text[0])
        return error_set(error, "%s", load_failure.text);
    pthread_mutex_lock(&lock);
    struct verbs_devices *devices = shared = shared ? shared : open_devices(error);
    if (devices)
        devices->users++;
    pthread_mutex_unlock(&lock);
    if (!devices)
        return -1;
    const char *allowed = secure_getenv(VARIABLE);
    allowed = allowed ? allowed : "";
    port->devices = devices;
    int rating = 0;
    for (unsigned i = 0; i < devices->count; i++)
        rating = search(devices->domains[i], wish, allowed, port, rating);
    if (rating > 0)
        return 0;
    let_go(devices, true);
    port->devices = NULL;
    return explain_absence(wish, allowed, error);
}

void verbs_release(struct verbs_port *port)
{
    if (port->devices)
        let_go(port->devices, false);
    port->devices = NULL;
}

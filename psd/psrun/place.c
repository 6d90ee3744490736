#include "psd/psrun/place.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "psd/psrun/handover.h"
#include "psd/psrun/slurm.h"

/* Slurm has no channel between tasks, so task 0 takes the first free one of a few ports that follow
 * from the step's number. They lie below the ports that the kernel gives out. */
#define SLURM_FIRST_PORT 20000
#define SLURM_PORTS 10000
#define SLURM_DOORS 8
#define SLURM_SPECIAL_STEPS 0xFFFFFFF0 /* the batch script, and salloc's shell */

#define MAX_TASKS (MAX_WORKERS + MAX_SHARDS)

static const char *text_of(const char *variable)
{
    const char *text = getenv(variable);
    return text ? text : "";
}

/* -1 unless the variable holds a number. */
static long long number_of(const char *variable)
{
    char *end;
    const char *text = text_of(variable);
    long long number = strtoll(text, &end, 10);
    return end == text || *end ? -1 : number;
}

void place_join_address(char text[ADDRESS_BYTES], const char *host, unsigned port)
{
    snprintf(text, ADDRESS_BYTES, strchr(host, ':') ? "[%.255s]:%u" : "%.255s:%u", host, port);
}

static int reserve_port(const char *host)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST}, *found = NULL;
    if (getaddrinfo(host, "0", &hints, &found) != 0)
        return -1;
    int fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1, off = 0;
    struct sockaddr_in6 bound = {0}; /* the port of an IPv4 address lies in the same place */
    socklen_t size = sizeof bound;
    if (fd >= 0) {
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
        if (bind(fd, found->ai_addr, found->ai_addrlen) == 0 &&
            setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0)
            getsockname(fd, (struct sockaddr *)&bound, &size);
        else
            close(fd);
    }
    freeaddrinfo(found);
    return bound.sin6_port ? ntohs(bound.sin6_port) : -1;
}

int place_reserve_port(const char *host)
{
    int port = reserve_port(*host ? host : "::");
    return port < 0 && !*host ? reserve_port("0.0.0.0") : port;
}

/* ---- Addresses */

struct hosts {
    char names[PLACE_MAX_DOORS][ADDRESS_BYTES];
    size_t count;
};

static bool is_offered(const struct ifaddrs *entry, int family, const char *interface)
{
    if (!entry->ifa_addr || entry->ifa_addr->sa_family != family || !(entry->ifa_flags & IFF_UP))
        return false;
    if (family == AF_INET6 &&
        IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)entry->ifa_addr)->sin6_addr))
        return false;
    return interface ? strcmp(entry->ifa_name, interface) == 0 : !(entry->ifa_flags & IFF_LOOPBACK);
}

/* Adds the addresses of `interface`, or of all but loopback if that is NULL. IPv4 comes first. */
static void list_addresses(struct hosts *hosts, const char *interface)
{
    static const int families[] = {AF_INET, AF_INET6};
    struct ifaddrs *all = NULL;
    getifaddrs(&all);
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        socklen_t size = i == 0 ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
        for (struct ifaddrs *at = all; at && hosts->count < PLACE_MAX_DOORS; at = at->ifa_next) {
            if (is_offered(at, families[i], interface))
                hosts->count += getnameinfo(at->ifa_addr, size, hosts->names[hosts->count],
                                            ADDRESS_BYTES, NULL, 0, NI_NUMERICHOST) == 0;
        }
    }
    freeifaddrs(all);
}

static int add_door(struct place *place, const char *host, unsigned port, struct error *error)
{
    char text[ADDRESS_BYTES];
    place_join_address(text, host, port);
    if (place->door_count == PLACE_MAX_DOORS)
        return 0;
    return address_parse(&place->doors[place->door_count++], text, error);
}

/* Returns the port, and makes it the chief's only door. */
static int open_door(struct place *place, struct listener *listener, unsigned port,
                     struct error *error)
{
    struct address address;
    char text[ADDRESS_BYTES];
    place_join_address(text, place->tasks > 1 ? "" : "127.0.0.1", port);
    if (address_parse(&address, text, error) < 0 || net_listen(listener, &address, error) < 0)
        return -1;
    port = (unsigned)strtoul(strrchr(listener->address, ':') + 1, NULL, 10);
    return add_door(place, "127.0.0.1", port, error) < 0 ? -1 : (int)port;
}

int place_reopen_door(struct place *place, struct listener *listener, unsigned port,
                      struct error *error)
{
    place->door_count = 0;
    return open_door(place, listener, port, error) < 0 ? -1 : 0;
}

/* ---- Schedulers */

static int read_tasks(struct place *place, const char *task, const char *tasks, struct error *error)
{
    long long index = number_of(task), count = number_of(tasks);
    if (count > MAX_TASKS)
        return error_set(error, "%s is %lld, and the limit is %d; start one task a host", tasks,
                         count, MAX_TASKS);
    if (index < 0 || index >= count)
        return error_set(error,
                         "%s='%.40s' is no task of %s=%lld; unset both to run on one machine", task,
                         text_of(task), tasks, count);
    place->task = (int)index;
    place->tasks = (int)count;
    return 0;
}

int place_find(struct place *place, const struct settings *settings, struct error *error)
{
    *place = (struct place){.tasks = 1};
    gethostname(place->host, sizeof place->host - 1);
    if (settings->interface) {
        struct hosts own = {0};
        list_addresses(&own, settings->interface);
        if (own.count == 0)
            return error_set(error, "%s has no interface '%s' with an address; see `ip address`",
                             place->host, settings->interface);
        memcpy(place->address, own.names[0], sizeof place->address);
    }
    /* Inside an allocation, mpirun's own daemons are the tasks of a step. */
    if (number_of("OMPI_COMM_WORLD_SIZE") > 0) {
        place->scheduler = SCHEDULER_MPIRUN;
        return read_tasks(place, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", error);
    }
    /* The steps that a shell of `srun --pty` starts inherit its variable, but not its terminal. */
    bool in_shell = number_of("SLURM_STEP_ID") >= SLURM_SPECIAL_STEPS ||
                    (getenv("SLURM_PTY_PORT") && isatty(STDIN_FILENO));
    if (number_of("SLURM_STEP_NUM_TASKS") > 0 && !in_shell &&
        number_of("PMI_SIZE") <= number_of("SLURM_STEP_NUM_TASKS")) {
        place->scheduler = SCHEDULER_SLURM;
        if (*text_of("SLURMD_NODENAME"))
            snprintf(place->host, sizeof place->host, "%s", text_of("SLURMD_NODENAME"));
        return read_tasks(place, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", error);
    }
    if (number_of("PMI_SIZE") > 1)
        return error_set(error, "this mpirun is not Open MPI's, so its tasks cannot find each "
                                "other; use Open MPI or srun");
    return 0;
}

static unsigned slurm_port(int door)
{
    uint64_t state =
        (uint64_t)number_of("SLURM_JOB_ID") << 32 ^ (uint64_t)number_of("SLURM_STEP_ID");
    while (door-- > 0)
        random_next(&state);
    return SLURM_FIRST_PORT + (unsigned)(random_next(&state) % SLURM_PORTS);
}

static int add_slurm_doors(struct place *place, const char *host, struct error *error)
{
    for (int i = 0; i < SLURM_DOORS; i++) {
        if (add_door(place, host, slurm_port(i), error) < 0)
            return -1;
    }
    return 0;
}

static int find_first_node(struct place *place, const struct settings *settings, const char *node,
                           struct error *error)
{
    char host[ADDRESS_BYTES];
    if (number_of("SLURM_NODEID") == 0)
        return add_slurm_doors(place, "127.0.0.1", error);
    if (slurm_node_host(node, host, error) == 0)
        return add_slurm_doors(place, host, error);

    /* A batch script, and so its srun, is on the job's first node. */
    const char *launcher = text_of("SLURM_LAUNCH_NODE_IPADDR");
    if (*launcher) {
        log_warning(&settings->log,
                    "%s; task %d tries srun's host, %s. If that fails, put scontrol on PATH, or "
                    "start the job with sbatch",
                    error->text, place->task, launcher);
        if (add_slurm_doors(place, launcher, error) < 0)
            return -1;
    }
    return add_slurm_doors(place, node, error);
}

static int meet_under_slurm(struct place *place, const struct settings *settings,
                            struct listener *listener, struct error *error)
{
    char node[ADDRESS_BYTES];
    slurm_first_node(text_of("SLURM_STEP_NODELIST"), node);
    if (!*node)
        return error_set(error, "SLURM_STEP_NODELIST names no node; start psrun with srun");
    if (place->task > 0)
        return find_first_node(place, settings, node, error);
    if (number_of("SLURM_NODEID") > 0)
        return error_set(error,
                         "task 0 must run on %s, the step's first node; change "
                         "--distribution",
                         node);
    for (int i = 0; i < SLURM_DOORS; i++) {
        if (open_door(place, listener, slurm_port(i), error) >= 0)
            return 0;
    }
    return error_set(error, "all %d ports of this step are taken; run srun again", SLURM_DOORS);
}

/* Task 0's card is "PORT HOST...". */
static int meet_under_mpirun(struct place *place, const struct settings *settings, int port,
                             struct error *error)
{
    struct card card = {0};
    char *text = card.text, *rest;
    if (place->task == 0) {
        struct hosts own = {0};
        list_addresses(&own, settings->interface);
        size_t used = (size_t)snprintf(text, sizeof card.text, "%d %s", port,
                                       settings->interface ? "" : place->host);
        for (size_t i = 0; i < own.count && used < sizeof card.text; i++)
            used += (size_t)snprintf(text + used, sizeof card.text - used, " %s", own.names[i]);
    }
    struct handover handover = {place->task, place->tasks, &card, place->trust.token};
    if (handover_run(&handover, settings_start_ms(settings), error) < 0)
        return -1;
    if (place->task == 0)
        return 0;
    port = (int)strtol(text, &rest, 10);
    for (const char *host; (host = strsep(&rest, " "));) {
        if (*host && add_door(place, host, (unsigned)port, error) < 0)
            return -1;
    }
    /* The last resort, for one machine whose name does not resolve. */
    return add_door(place, "127.0.0.1", (unsigned)port, error);
}

int place_meet(struct place *place, const struct settings *settings, struct listener *listener,
               struct error *error)
{
    struct trust *trust = &place->trust;
    if (place->tasks > 1 && place->scheduler == SCHEDULER_SLURM) {
        struct error step;
        error_format(&step, "%s.%s of %u from %s", text_of("SLURM_JOB_ID"),
                     text_of("SLURM_STEP_ID"), getuid(), text_of("SLURM_SRUN_COMM_PORT"));
        trust_name_token(trust, step.text);
        /* Each task may make the file. One that only looked for it could be told by NFS's cache,
         * for up to a minute, that there is none. */
        if (trust_open(trust, settings, SECRET_FOR_SERVER, error) < 0)
            return -1;
        return meet_under_slurm(place, settings, listener, error);
    }
    if (trust_make_token(trust, error) < 0)
        return -1;
    if (place->task > 0) {
        if (meet_under_mpirun(place, settings, 0, error) < 0)
            return -1;
        return trust_open(trust, settings, SECRET_FOR_CLIENT, error); /* task 0 has made it */
    }
    if (trust_open(trust, settings, SECRET_FOR_SERVER, error) < 0)
        return -1;
    int port = open_door(place, listener, 0, error);
    if (port < 0)
        return -1;
    return place->tasks > 1 ? meet_under_mpirun(place, settings, port, error) : 0;
}

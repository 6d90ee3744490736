/* The shell of a member of a set, and the hosts that it shares with workers. */
#include <stdio.h>

#include "psd/set/council.h"
#include "psd/set/set.h"
#include "tests/sim/sets/sets.h"

struct cluster cluster;

/* ---- Addresses */

uint32_t site_of(const char *address)
{
    bool known = strncmp(address, "shard", 5) == 0 && address[5] >= '0';
    return known ? (uint32_t)min_u64((uint64_t)(address[5] - '0'), SIM_SHARDS) : SIM_SHARDS;
}

bool hosts_can_talk(uint32_t one, uint32_t other)
{
    return cluster.cuts_until_us[one][other] <= world.now_us &&
           cluster.cuts_until_us[other][one] <= world.now_us;
}

struct channel *members_dial(struct process *from, const struct address *address,
                             struct mapping *mapping)
{
    uint32_t index = site_of(address->host);
    require(index < SIM_SHARDS, "%s dials '%s', which nobody has named", from->name, address->text);
    if (index == SIM_SHARDS)
        return wire_dial(from, NULL, NULL, NULL);
    const struct berth *site = &cluster.sites[index];
    if (address->local && site->host != from->host)
        return wire_dial(from, NULL, NULL, NULL);
    struct channel *channel =
        wire_call(from,
                  (struct call_route){&world.servers[index], &site->silent,
                                      &cluster.cuts_until_us[from->host][site->host],
                                      &cluster.cuts_until_us[site->host][from->host]},
                  mapping);
    snprintf(channel->peer, sizeof channel->peer, "shard%u:1", index);
    return channel;
}

static void add_address(struct address *list, uint32_t *count, uint32_t index)
{
    struct error error;
    char text[] = "shard0:1";
    text[5] = (char)('0' + index);
    address_parse(&list[(*count)++], text, &error);
}

/* Once the set is awake, any member will do. */
struct address *members_list(uint32_t *count)
{
    struct address *list = sim_alloc(SIM_SHARDS * sizeof *list);
    const Pb__Charter *charter = cluster.charter;
    bool founders = !charter || charter->asleep || (charter->epoch < 3 && one_in(2));
    uint32_t most = one_in(3) ? 1 : SIM_SHARDS;
    uint64_t first = below(SIM_SHARDS);
    *count = 0;
    for (size_t i = 0; !founders && i < charter->n_members && *count < most; i++) {
        const Pb__Member *member = charter->members[(first + i) % charter->n_members];
        if (most > 1 || charters_server(member->id))
            add_address(list, count, site_of(member->address));
    }
    founders = founders || *count == 0;
    for (size_t i = 0; !founders && i < charter->n_members; i++) {
        const struct server *server = charters_server(charter->members[i]->id);
        if (server && server->council->charter && !server->council->charter->asleep)
            return list;
    }
    *count = 0;
    for (uint32_t i = 0; i < world.shard_count; i++)
        add_address(list, count, (first + i) % world.shard_count);
    return list;
}

bool member_has_trouble(const struct server *server)
{
    return server->council && CONTAINER_OF(server->council, struct set, council)->trouble.text[0];
}

bool member_is_leaving(const struct server *server)
{
    const struct set *set =
        server->council ? CONTAINER_OF(server->council, struct set, council) : NULL;
    return set && (set->draining || set->exiting);
}

bool members_are_halting(void)
{
    EACH_SERVER(server)
    {
        const Pb__Word *word =
            server->council ? CONTAINER_OF(server->council, struct set, council)->progress : NULL;
        for (size_t i = 0; word && i < word->n_jobs; i++) {
            if (word->jobs[i]->halt || word->jobs[i]->stage == PB__PROGRESS__STAGE__STILL)
                return true;
        }
    }
    return false;
}

/* ---- The shell */

static struct channel *move(struct shard_host *host UNUSED, uint32_t lane UNUSED,
                            struct channel *channel)
{
    return wire_move(channel);
}

static struct channel *dial(struct shard_host *host, const struct address *address)
{
    return members_dial(&CONTAINER_OF(host, struct server, host)->process, address, NULL);
}

static void leave(struct shard_host *host, int status)
{
    struct server *server = CONTAINER_OF(host, struct server, host);
    trace("%s exits with %d", server->process.name, status);
    require(cluster.sites[server->index].leaving, "%s exits for no reason, with %d",
            server->process.name, status);
    bool drained = server->council && !server->council->charter;
    require(!drained || status == 0 || cluster.refounded || focus->harmed,
            "%s is drained, and exits with %d", server->process.name, status);
    sim_cases[CASE_DRAINED] += drained;
    timer_arm(&server->exit, 0);
}

static void on_exit_timer(struct timer *timer)
{
    struct server *server = CONTAINER_OF(timer, struct server, exit);
    folder_finish(server);
    member_kill(server, false);
    if (cluster.sites[server->index].returns)
        member_start_later(server->index, below(world.timeout_ms * MS));
}

void member_start(uint32_t index)
{
    struct berth *site = &cluster.sites[index];
    struct shard_config config;
    struct server *server = server_create(index, &config);
    site->used = true;
    site->silent = site->signalled = site->leaving = site->returns = false;
    server->process.host = site->host;
    server->host.move = move;
    server->host.dial = dial;
    server->host.exit = leave;
    server->exit.fire = on_exit_timer;
    char *address = sim_alloc(16);
    snprintf(address, 16, "shard%u:1", index);
    config.address = address;
    config.copies = cluster.copies;
    config.machine = config.network = 1 + site->host;
    config.max_bytes = GIB;
    if (!site->founder) {
        config.index = 0;
        config.count = config.copies = 1;
        config.sponsors = members_list(&config.sponsor_count);
    }
    trace("%s starts on host %u with %u lanes%s", server->process.name, site->host,
          config.lane_count, site->founder ? "" : ", to join");
    server_run(server, &config);
    folder_open(server);
    wire_settle(&server->process);
}

static void on_revival(struct timer *timer)
{
    uint32_t index = (uint32_t)(timer - world.revivals);
    if (!world.servers[index])
        member_start(index);
}

void member_start_later(uint32_t index, uint64_t delay_us)
{
    world.revivals[index].fire = on_revival;
    world.calm_us = max_u64(world.calm_us, world.now_us + delay_us);
    timer_arm(&world.revivals[index], delay_us);
}

void member_kill(struct server *server, bool silently)
{
    bool belonged = !cluster.charter || (server->council && server->council->charter) ||
                    cluster.charter->asleep;
    wire_sever(&server->process, silently);
    folder_crash(server);
    shard_destroy(server->shard);
    folder_close(server);
    wire_free(&server->process);
    world.servers[server->index] = NULL;
    cluster.sites[server->index].silent = silently;
    if (belonged && !world.over)
        charters_note_death();
}

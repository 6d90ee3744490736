/* The operator of a set, who does only what the messages ask, and only when the set cannot help
 * itself. */
#include "libworker/core/client_state.h"
#include "psd/job/parts.h"
#include "psd/set/amend.h"
#include "psd/set/set.h"
#include "tests/sim/sets/sets.h"

#define ROUND_US (300 * MS)
#define OWN_HOST (SIM_HOSTS - 1) /* which no partition cuts off */

/* After the last fault or act of the operator's, so many timeouts and seconds may pass without a
 * step, or without all copies. */
#define PATIENCE_TIMEOUTS 10
#define PATIENCE_S 40

/* ---- psctl */

struct survey {
    struct channel *channel;
    uint32_t index;
    Pb__Survey message;
};

static void on_opened(void *owner)
{
    struct survey *survey = owner;
    channel_send(survey->channel, &survey->message.base);
    cluster.sites[survey->index].leaving |= survey->message.drain;
}

static int on_report(void *owner, const struct frame *frame, struct error *error)
{
    struct survey *survey = owner;
    Pb__SetReport *report = frame->type == MESSAGE_REPORT
                                ? pb__set_report__unpack(NULL, frame->payload_size, frame->payload)
                                : NULL;
    if (!report)
        return frame_unexpected(frame, error);
    if (report->refusal[0]) {
        trace("psctl: shard%u refuses: %s", survey->index, report->refusal);
        cluster.sites[survey->index].leaving &=
            !survey->message.drain || cluster.sites[survey->index].signalled;
    } else {
        cluster.sites[survey->index].leaving |= survey->message.drain;
    }
    message_free(report);
    channel_close(survey->channel);
    return 0;
}

static void on_lost(void *owner UNUSED, enum loss loss, const char *reason)
{
    require(loss != LOSS_NONSENSE, "psctl takes a shard's frame for nonsense: %s", reason);
}

void admin_ask(const struct server *server, bool drain, const char *lost)
{
    static const struct channel_handler handler = {
        .opened = on_opened, .receive = on_report, .lost = on_lost};
    struct survey *survey = sim_alloc(sizeof *survey);
    *survey = (struct survey){wire_dial(&cluster.admin, world.servers[server->index], NULL, NULL),
                              server->index, PB__SURVEY__INIT};
    survey->message.drain = drain;
    survey->message.lost = (char *)lost;
    channel_start(survey->channel, SIDE_CLIENT, NULL, &handler, survey);
    wire_settle(&cluster.admin);
}

/* ---- The set */

static uint64_t calm_for_us(void)
{
    return world.now_us - min_u64(world.now_us, max_u64(world.calm_us, cluster.tended_us));
}

/* The side that cannot go on, if there is one. */
static void stop_one_side(void)
{
    uint32_t hosts = (1U << OWN_HOST) - 1, side = cluster.cut_off, members[2] = {0};
    for (size_t i = 0; cluster.charter && i < cluster.charter->n_members; i++) {
        const struct server *server = charters_server(cluster.charter->members[i]->id);
        if (server)
            members[side >> server->process.host & 1]++;
    }
    side = members[0] == 0 || (members[1] > 0 && one_in(2)) ? hosts & ~side : side;
    trace("the operator switches hosts %#x off", side);
    sim_cases[CASE_SIDE_STOPPED]++;
    mishaps_switch_off(side);
    memset(cluster.cuts_until_us, 0, sizeof cluster.cuts_until_us);
    cluster.cut_off = 0;
}

/* psctl takes nobody's word that a shard is lost while another psd at its address runs a job. */
static bool has_busy_successor(uint32_t index, const Pb__Charter *charter)
{
    const struct server *server = world.servers[index];
    bool runs = false;
    if (!server || (server->council && charter_member(charter, server->council->self)))
        return false;
    EACH_JOB()
        runs |= server_job(server)->generation.phase != PB__PHASE__EMPTY;
    return runs;
}

static void replace_or_forsake(const char *address)
{
    uint32_t index = site_of(address);
    bool drained = cluster.sites[index].leaving && !cluster.sites[index].signalled;
    if (!world.servers[index] && !drained && one_in(2)) {
        member_start(index);
        return;
    }
    if (has_busy_successor(index, cluster.charter)) {
        trace("the operator stops %s", address);
        mishaps_switch_off(1U << cluster.sites[index].host);
    }
    trace("the operator says that %s is lost", address);
    sim_cases[CASE_FORSAKEN]++;
    cluster.forsaken = true;
    EACH_SERVER(server)
    {
        if (server->council && charter_member(cluster.charter, server->council->self))
            admin_ask(server, false, address);
    }
}

/* As its message asks. */
static void forsake_lost_contacts(const struct server *server)
{
    EACH_CONTACT(contact, server->council->mesh) {
        if (contact->kind != CONTACT_MEMBER || !contact_is_lost(contact) || contact->proven ||
            charters_server(contact->id))
            continue;
        if (has_busy_successor(site_of(contact->address.text), server->council->charter)) {
            trace("the operator stops %s, which the job has left behind", server->process.name);
            mishaps_switch_off(1U << server->process.host);
            return;
        }
        cluster.forsaken = true;
        admin_ask(server, false,
                  memcpy(sim_alloc(ADDRESS_BYTES), contact->address.text, ADDRESS_BYTES));
    }
}

/* One that was given up, and has outlived the rest, does not know that. Returns whether there is
 * any. */
static bool tend_survivors(void)
{
    const struct server *newest = NULL;
    EACH_SERVER(server)
    {
        const Pb__Charter *charter = member_has_trouble(server) ? server->council->charter : NULL;
        newest = charter && (!newest || charter->epoch > newest->council->charter->epoch) ? server
                                                                                          : newest;
    }
    if (newest) {
        charters_go_back(newest->council->charter);
        forsake_lost_contacts(newest);
    }
    return newest != NULL;
}

static bool has_members(void)
{
    bool any = false;
    EACH_SERVER(server)
    any |= server->council && server->council->charter;
    return any;
}

/* One that knows no address of a member is started again with some. */
static void tend_joiners(void)
{
    EACH_SERVER(server)
    {
        const struct set *set =
            server->council ? CONTAINER_OF(server->council, struct set, council) : NULL;
        bool stranded = set ? set->joining_ms != 0 : !cluster.sites[server->index].founder;
        for (const struct contact *at = set ? TAILQ_FIRST(&set->mesh.contacts) : NULL; at;
             at = TAILQ_NEXT(at, link)) {
            const struct server *sponsor = world.servers[site_of(at->address.text)];
            stranded &= !sponsor || !sponsor->council || !sponsor->council->charter;
        }
        uint32_t index = server->index;
        if (stranded && has_members() && one_in(4)) {
            cluster.tended_us = world.now_us;
            member_kill(server, false);
            member_start(index);
        }
    }
}

static void tend_set(void)
{
    const Pb__Charter *charter = cluster.charter;
    bool lives = false, explained = false, vacant = false;
    for (size_t i = 0; charter && !charter->asleep && i < charter->n_members; i++) {
        const struct server *server = charters_server(charter->members[i]->id);
        lives |= server && server->council->charter && !server->council->charter->asleep;
        explained |= server && (member_has_trouble(server) || member_is_leaving(server));
    }
    cluster.tended_us = lives ? world.now_us : cluster.tended_us;
    tend_joiners();
    if (!lives && tend_survivors())
        return;
    for (uint32_t i = 0; !lives && i < world.shard_count; i++) {
        if (!world.servers[i]) {
            cluster.tended_us = world.now_us;
            member_start(i);
        }
    }
    for (size_t i = 0; lives && i < charter->n_members; i++) {
        if (!charters_server(charter->members[i]->id))
            replace_or_forsake(charter->members[i]->address);
    }
    for (size_t i = 0; lives && i < charter->n_jobs; i++) {
        const Pb__Holders *vacancy = placement_find_vacancy(charter->jobs[i]);
        vacant |= vacancy != NULL;
        if (vacancy)
            replace_or_forsake(vacancy->lost_at);
    }
    EACH_SERVER(server)
    {
        if (lives && member_has_trouble(server) && charter_member(charter, server->council->self) &&
            server->council->charter && server->council->charter->epoch < charter->epoch)
            forsake_lost_contacts(server);
    }
    require(!lives || explained || vacant, "the set is stuck, and no member says why");
}

/* ---- Workers */

uint32_t admin_choose_host(void)
{
    uint32_t host = one_in(world.mapped_odds) ? (uint32_t)below(cluster.host_count) : SIM_SHARDS;
    return host;
}

/* A job is not to end before the set has shown what it does, so its later steps slow down. */
uint64_t admin_pause_us(const lw_token *token)
{
    uint64_t length = focus->spec.steps ? focus->spec.steps : focus->spec.total_samples;
    uint64_t reached = (uint64_t)(focus->spec.steps ? token->step : token->position);
    if (charters_are_settled() || focus->stall.turns > 0) {
        cluster.troubled_us = 0;
        return 0;
    }
    cluster.troubled_us = cluster.troubled_us ? cluster.troubled_us : world.now_us;
    uint64_t pause_us =
        (world.now_us - cluster.troubled_us + 5 * MS) / (2 * reached < length ? 8 : 1);
    pause_us = min_u64(pause_us, 3000 * MS);
    cluster.paused_us = max_u64(cluster.paused_us, world.now_us + pause_us);
    return pause_us;
}

void admin_judge_refusal(const struct client *client, int code, const char *reason)
{
    if (code == LW_EBROKEN && world.infinite_odds > 0) {
        focus->harmed = focus->left_early = true;
        return;
    }
    bool unstored = code == LW_EUNSTORED || strstr(reason, "not stored yet");
    bool hopeless = focus->lost_us && code == LW_EREFUSED &&
                    (strstr(reason, "no checkpoint") || strstr(reason, "another job than") ||
                     strstr(reason, "lost their job while") || strstr(reason, "is foreign") ||
                     strstr(reason, "list"));
    bool replaced = strstr(reason, "another job than") && (focus->ended || focus->left_early);
    hopeless |= (strstr(reason, "no checkpoint is whole") && charters_count_absent() > 0) ||
                (strstr(reason, "missing from the list") && cluster.struck_us);
    require(hopeless || replaced ||
                (unstored && (focus->harmed ||
                              (cluster.struck_us && strstr(reason, "lost before it had written")) ||
                              (code != LW_EUNSTORED && !world.checkpoints))),
            "%s fails: %s", client->config.name, reason);
    focus->needs_restart |= !client->member.joined && !unstored;
    focus->ended |= unstored;
}

static void hire(void)
{
    struct habits habits = operator_habits();
    habits.restart = focus->needs_restart;
    focus->needs_restart = focus->steady = false;
    operator_hire(habits, 0);
}

static bool knows_a_member(const struct client *client)
{
    const Pb__Charter *route = client->routing.route;
    bool known = false;
    for (size_t i = 0; route && i < route->n_members; i++)
        known |= charters_server(route->members[i]->id) != NULL;
    return known;
}

/* Whether it waits, rightly, for what only its user can give it. */
static bool is_stranded(const struct client *client)
{
    if (client->config.observer && client->member.phase == PHASE_RUNNING && focus->ended)
        return true;
    if (client->controls.resuming > 0)
        return !knows_a_member(client);
    if (client->member.phase == PHASE_RUNNING) /* for a quorum */
        return (focus->harmed || focus->ended) && client->config.quorum > 1 &&
               client->requests.token.world == 0;
    if (client->joining.plan.verdict == PLAN_WAIT && client->member.phase <= PHASE_PAUSED &&
        strstr(client->joining.plan.reason.text, "has lost its values")) {
        require(focus->lost_us, "a shard has lost its values, though no part has lost both copies");
        focus->needs_restart = true;
        return true;
    }
    if (client->config.observer || client->member.phase > PHASE_CONNECTING)
        return client->config.observer && (focus->ended || focus->harmed);
    /* All that it knows of have gone, or are of another set. */
    bool known = false;
    for (uint32_t i = 0; !client->member.joined && i < client->config.layout->shard_count; i++)
        known |= world.servers[site_of(client->config.addresses[i].host)] != NULL;
    return (focus->lost_us && cluster.struck_us) || (!client->member.joined && !known);
}

static void tend_job(void)
{
    uint64_t idle_us = min_u64(calm_for_us(), world.now_us - focus->progress_us);
    uint32_t workers = 0;
    for (uint32_t i = focus->trainer_count; i-- > 0;) {
        const struct client *client = trainer_client(focus->trainers[i]);
        trainer_check_wait(focus->trainers[i]);
        workers += !client->config.observer;
        if (idle_us < (4 * world.timeout_ms + 6000) * MS || !is_stranded(client))
            continue;
        trace("the operator ends %s", client->config.name);
        focus->harmed = true;
        trainer_kill(focus->trainers[i], false);
    }
    if (workers == 0 && focus->hires == 0 && !focus->ended)
        hire();
    require(focus->over ||
                idle_us < (PATIENCE_TIMEOUTS * world.timeout_ms + PATIENCE_S * 1000) * MS,
            "job %s does not end", focus->name);
    focus->over = focus->ended && focus->trainer_count == 0 && focus->hires == 0;
}

static void on_round(struct timer *timer)
{
    timer_arm(timer, ROUND_US);
    require(world.now_us < 3600000 * MS, "the seed does not end");
    if (cluster.cut_off && world.now_us >= cluster.cut_off_until_us)
        stop_one_side();
    if (calm_for_us() > (2 * world.timeout_ms + 1500) * MS && charters_need_operator())
        tend_set();
    if (calm_for_us() > (4 * world.timeout_ms + 5000) * MS)
        tend_joiners();
    EACH_SERVER(server)
    { /* of two sets that were founded at once */
        if (calm_for_us() > (4 * world.timeout_ms + 3000) * MS && member_has_trouble(server) &&
            server->council->charter && server->council->charter->set != cluster.charter->set)
            forsake_lost_contacts(server);
    }
    bool runs = false, kept = false; /* for an export, which holds a drain up */
    EACH_JOB() {
        tend_job();
        runs |= !focus->ended;
        kept |= focus->ended && focus->harmed && charters_placement();
    }
    uint64_t short_us = cluster.troubled_us ? world.now_us - cluster.troubled_us : 0;
    require(!runs || kept || cluster.refounded || charters_are_settled() ||
                min_u64(short_us, calm_for_us()) <
                    (PATIENCE_TIMEOUTS * world.timeout_ms + PATIENCE_S * 500) * MS,
            "the set does not come to rest with all its copies");
}

void admin_start(void)
{
    cluster = (struct cluster){.copies = one_in(6) ? 1 : 2, .host_count = SIM_SHARDS};
    bool crowded = one_in(8);
    for (uint32_t i = 0; i < SIM_SHARDS; i++)
        cluster.sites[i] = (struct berth){crowded ? i / 2 : i, .founder = i < world.shard_count,
                                          .used = i < world.shard_count};
    cluster.host_count = cluster.sites[world.shard_count - 1].host + 1 + one_in(3);
    for (uint32_t i = 0; i < world.shard_count; i++)
        member_start_later(i, below(one_in(8) ? 200 * MS : MS));
    process_init(&cluster.admin, "psctl", 0);
    cluster.admin.host = OWN_HOST;
    cluster.rounds = (struct timer){.fire = on_round, .owner = &cluster.admin};
    timer_arm(&cluster.rounds, ROUND_US);
    trace("the set keeps %u copies", cluster.copies);
}

void admin_stop(void)
{
    EACH_JOB()
        folders_check_end();
    wire_sever(&cluster.admin, false);
    wire_free(&cluster.admin);
    EACH_SERVER(server)
    member_kill(server, false);
    folders_free();
    charters_free();
}

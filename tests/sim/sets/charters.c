/* Every charter that a member adopts, and what the newest says that the jobs must survive. */
#include "libworker/core/client_state.h"
#include "psd/set/amend.h"
#include "psd/set/council.h"
#include "tests/sim/sets/sets.h"

/* The linker sends the sets' calls to the second. */
// NOLINTNEXTLINE(bugprone-reserved-identifier)
__typeof__(council_begin_epoch) __real_council_begin_epoch, __wrap_council_begin_epoch;

struct charter_record {
    struct charter_record *older;
    Pb__Charter *charter;
    uint8_t *bytes;
    size_t size;
};

struct server *charters_server(uint64_t member)
{
    EACH_SERVER(server)
    {
        if (member && server->council && server->council->self == member)
            return server;
    }
    return NULL;
}

const Pb__Placement *charters_placement(void)
{
    return cluster.charter ? charter_job(cluster.charter, focus->name) : NULL;
}

/* ---- From one to the next */

/* A value that a worker sets may then be half-way to its copy. */
static bool is_opening(void)
{
    bool opening = false;
    for (uint32_t i = 0; i < focus->trainer_count; i++) {
        const struct client *client = trainer_client(focus->trainers[i]);
        opening |= client->requests.now.has_set ||
                   client->requests.token.step < steps_opening(&client->steps);
    }
    return opening && world.chore_odds > 0;
}

static void check_holders(const Pb__Holders *old, const Pb__Holders *new, uint32_t part)
{
    if (new->owner == old->owner)
        return;
    bool taken = new->owner &&new->owner == old->copy;
    if (taken && !spec_is_held(&focus->spec)) {
        sim_cases[CASE_TAKE_OVER]++;
        sim_cases[CASE_QUEUE_TAKE_OVER] += part == 0;
        sim_cases[CASE_FENCED] += charters_server(old->owner) != NULL;
        focus->taken_over = true;
        focus->harmed |= is_opening();
        if (focus->turns_to_copy > 0)
            lineage_note_loss();
        return;
    }
    require(taken || (!charters_server(old->owner) && !charters_server(old->copy)),
            "the set gives up a part of the job that a live shard has");
    sim_cases[CASE_HELD_TAKE_OVER] += taken;
    sim_cases[CASE_VACANCY] += !new->owner;
    lineage_note_loss();
}

static void follow_job(const Pb__Charter *before, const Pb__Charter *after)
{
    const Pb__Placement *old = before ? charter_job(before, focus->name) : NULL;
    const Pb__Placement *new = charter_job(after, focus->name);
    if (new &&new->stamp)
        lineage_note_move(new->stamp, point_from(new->start));
    if (!old || !new)
        return;
    if (old->id != new->id) {
        focus->harmed |= spec_is_held(&focus->spec);
        focus->turns_to_copy = 0;
    }
    bool cancelled = old->next_id && new->id == old->id && !new->next_id;
    sim_cases[CASE_MOVE_CANCELLED] += cancelled;
    focus->unhalted |= cancelled;
    for (uint32_t i = 0; old->id == new->id &&i < old->n_parts; i++) {
        check_holders(old->parts[i], new->parts[i], i);
        if (!old->parts[i]->copy && new->parts[i]->copy) {
            sim_cases[CASE_COPY_ADDED]++;
            focus->turns_to_copy = 4 * SIM_RANKS;
        }
        sim_cases[CASE_COPY_DROPPED] +=
            new->parts[i]->owner == old->parts[i]->owner &&
            !new->parts[i]->copy &&charter_member(after, old->parts[i]->copy);
    }
}

static bool has_lost_a_part(void)
{
    const Pb__Placement *placement = charters_placement();
    bool lost = !placement;
    for (size_t i = 0; placement && i < placement->n_parts; i++) {
        const Pb__Holders *part = placement->parts[i];
        lost |= !charters_server(part->owner) &&
                (!charters_server(part->copy) || spec_is_held(&focus->spec));
    }
    return lost;
}

static void follow(const Pb__Charter *charter)
{
    const Pb__Charter *before =
        cluster.charter && cluster.charter->set == charter->set ? cluster.charter : NULL;
    bool is_another = cluster.charter && !before;
    cluster.refounded |= is_another;
    sim_cases[CASE_WOKEN] += before && before->asleep && !charter->asleep;
    cluster.charter = charter;
    cluster.changed_us = charter->epoch > 2 ? world.now_us : 0;
    trace("charter %" PRIu64 " has %zu members%s", charter->epoch, charter->n_members,
          charter->asleep ? ", asleep" : "");
    EACH_JOB() {
        follow_job(before, charter);
        if (is_another || (charters_placement() && has_lost_a_part()))
            lineage_note_loss();
        const Pb__Placement *placement = charters_placement();
        struct error text = {""};
        for (size_t i = 0; sim_verbosity && placement && i < placement->n_parts + placement->n_next;
             i++) {
            const Pb__Holders *part = i < placement->n_parts
                                          ? placement->parts[i]
                                          : placement->next[i - placement->n_parts];
            const Pb__Member *owner = charter_member(charter, part->owner);
            const Pb__Member *copy = charter_member(charter, part->copy);
            error_append(&text, "%s %.6s+%.6s", i == placement->n_parts ? ", next" : "",
                         owner ? owner->address : "none", copy ? copy->address : "none");
        }
        if (placement)
            trace("  job %s, placement %" PRIu64 ":%s", focus->name, placement->id, text.text);
    }
}

/* A worker that is cut off may found a set beside the one that is at work. */
static bool is_beside_another(const Pb__Charter *charter)
{
    bool beside = false;
    EACH_SERVER(server)
    {
        const Pb__Charter *own = server->council ? server->council->charter : NULL;
        beside |= own && cluster.charter && own->set == cluster.charter->set &&
                  own->set != charter->set && own->epoch > 1;
    }
    return beside && charter->epoch == 1;
}

/* On the operator's word, a member may go on from a charter after which the dead had others. */
static bool is_outlived(const struct council *council, const Pb__Charter *charter)
{
    bool outlived = cluster.forsaken;
    EACH_SERVER(server)
    {
        const Pb__Charter *own = server->council ? server->council->charter : NULL;
        outlived &= server->council == council || !own || own->set != charter->set ||
                    own->epoch < charter->epoch;
    }
    return outlived;
}

static void record(const struct council *council, const Pb__Charter *charter)
{
    uint8_t *bytes = sim_alloc(pb__charter__get_packed_size(charter));
    size_t size = pb__charter__pack(charter, bytes);
    bool newest = true;
    for (const struct charter_record *other = cluster.charters; other; other = other->older) {
        if (other->charter->set != charter->set)
            continue;
        newest &= other->charter->epoch < charter->epoch;
        if (other->charter->epoch != charter->epoch)
            continue;
        if (other->size == size && memcmp(other->bytes, bytes, size) == 0)
            return;
        require(is_outlived(council, charter), "members hold different charters for epoch %" PRIu64,
                charter->epoch);
        charters_go_back(&(Pb__Charter){.set = charter->set, .epoch = charter->epoch - 1});
        newest = true;
        break;
    }
    struct charter_record *added = sim_alloc(sizeof *added);
    *added = (struct charter_record){cluster.charters, message_clone(&charter->base), bytes, size};
    cluster.charters = added;
    if (!newest || is_beside_another(charter))
        return;
    follow(added->charter);
    cluster.pioneer =
        1 + CONTAINER_OF(council->mesh->env->config->host, struct server, host)->process.host;
}

void __wrap_council_begin_epoch(struct council *council, const Pb__Charter *charter, uint64_t self)
{
    __real_council_begin_epoch(council, charter, self);
    if (!world.sets)
        return;
    CONTAINER_OF(council->mesh->env->config->host, struct server, host)->council = council;
    if (charter)
        record(council, charter);
}

void charters_go_back(const Pb__Charter *charter)
{
    trace("the set goes back to charter %" PRIu64, charter->epoch);
    for (const struct charter_record *each = cluster.charters; each; each = each->older) {
        if (each->charter->set == charter->set && each->charter->epoch > charter->epoch)
            each->charter->set = 0;
        else if (each->charter->set == charter->set && each->charter->epoch == charter->epoch)
            cluster.charter = each->charter;
    }
    cluster.refounded = cluster.went_back = true;
    EACH_JOB()
        lineage_note_loss();
}

void charters_note_death(void)
{
    EACH_JOB() {
        if (has_lost_a_part())
            lineage_note_loss();
        /* After a move, only a deterministic job waits for long. */
        for (uint32_t i = 0; i < focus->trainer_count && !focus->spec.deterministic; i++) {
            const struct membership *member = &trainer_client(focus->trainers[i])->member;
            focus->harmed |= member->joined && member->phase < PHASE_ENLISTING;
        }
    }
}

void charters_free(void)
{
    for (const struct charter_record *each = cluster.charters; each; each = each->older)
        message_free(each->charter);
}

/* ---- Questions */

static uint32_t count_dead(void)
{
    uint32_t count = 0;
    for (size_t i = 0; i < cluster.charter->n_members; i++)
        count += !charters_server(cluster.charter->members[i]->id);
    return count;
}

uint32_t charters_count_absent(void)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < SIM_SHARDS; i++) {
        const struct council *council = world.servers[i] ? world.servers[i]->council : NULL;
        count += cluster.sites[i].used && !cluster.sites[i].wiped &&
                 (!council || !charter_member(cluster.charter, council->self) ||
                  member_is_leaving(world.servers[i]));
    }
    return count;
}

static bool is_where_it_belongs(const Pb__Placement *placement)
{
    const Pb__Charter *charter = cluster.charter;
    bool right = placement->n_parts == charter_count_active(charter) && !placement->next_id;
    for (size_t i = 0; right && i < placement->n_parts; i++) {
        const Pb__Member *owner = charter_member(charter, placement->parts[i]->owner);
        const Pb__Member *copy = charter_member(charter, placement->parts[i]->copy);
        bool choice = false; /* of another host for its copy */
        for (size_t k = 0; owner && k < charter->n_members; k++)
            choice |= charter->members[k]->machine != owner->machine;
        right = owner && (charter->copies < 2 || placement->n_parts < 2 ||
                          (copy && (!choice || copy->machine != owner->machine)));
    }
    return right;
}

bool charters_are_settled(void)
{
    const Pb__Charter *charter = cluster.charter;
    bool settled = charter && count_dead() == 0;
    EACH_SERVER(server)
    {
        const Pb__Charter *own = server->council ? server->council->charter : NULL;
        settled = settled && !member_is_leaving(server) && own && own->epoch == charter->epoch;
    }
    EACH_JOB() {
        const Pb__Placement *placement = charters_placement();
        if (settled && !charter->asleep && !focus->ended)
            settled = placement && is_where_it_belongs(placement);
    }
    return settled;
}

bool charters_need_operator(void)
{
    const Pb__Charter *charter = cluster.charter;
    if (!charter || charter->asleep)
        return !charter || count_dead() > 0;
    size_t votes =
        2 * (charter->n_members - count_dead()) + !!charters_server(charter->members[0]->id);
    bool needed = votes <= charter->n_members;
    for (size_t i = 0; i < charter->n_jobs; i++) {
        for (size_t k = 0; k < charter->jobs[i]->n_parts; k++) {
            const Pb__Holders *part = charter->jobs[i]->parts[k];
            needed |= !charters_server(part->owner) && !charters_server(part->copy);
        }
    }
    return needed;
}

enum sim_case charters_moment(void)
{
    bool voting = false, moving = false;
    EACH_SERVER(server)
    voting |= server->council && server->council->motion != PB__WORD__MOTION__NONE;
    for (size_t i = 0; cluster.charter && i < cluster.charter->n_jobs; i++)
        moving |= cluster.charter->jobs[i]->next_id != 0;
    if (voting)
        return moving ? CASE_IN_COMMIT : CASE_IN_VOTE;
    if (world.now_us < cluster.changed_us + 30 * (uint64_t)world.latency_us && !moving)
        return CASE_IN_TAKE_OVER;
    return !moving ? CASE_COUNT : members_are_halting() ? CASE_IN_HALT : CASE_IN_BUILD;
}

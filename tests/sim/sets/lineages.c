/* A job's generations, as its workers meet them. One goes on from the last unless a part has lost
 * all its copies. */
#include "libworker/core/client_state.h"
#include "tests/sim/sets/sets.h"

void lineage_note_loss(void)
{
    if (!focus->lost_us)
        trace("job %s may go back", focus->name);
    focus->lost_us = world.now_us;
    focus->harmed = true;
}

void lineage_note_reset(const struct client *client)
{
    const struct plan *plan = &client->joining.plan;
    struct epoch *epoch = model_epoch(client->joining.stamp);
    epoch->start = plan->point;
    epoch->born_us = world.now_us;
    epoch->reset = true;
    epoch->goes_back = plan->restored.job || plan->state_lost;
    epoch->seeded = plan->state_lost;
    require(!world.named_folder || cluster.lost_disks + charters_count_absent() > 1 ||
                focus->restarted || plan->point.job != focus->safe.job ||
                plan->point.step >= focus->safe.step || focus->safe_us > focus->lost_us ||
                focus->spec.async || cluster.refounded,
            "%s goes back to step %" PRIu64 ", though two disks had all of step %" PRIu64,
            client->config.name, plan->point.step, focus->safe.step);
}

void lineage_note_move(uint64_t stamp, struct point start)
{
    struct epoch *epoch = model_epoch(stamp);
    if (epoch->born_us)
        return;
    const struct epoch *before = NULL;
    for (const struct epoch *other = focus->epochs; other; other = other->next) {
        if (other->start.job == start.job && other->start.generation + 1 == start.generation &&
            (!before || other->born_us > before->born_us))
            before = other;
    }
    epoch->start = start;
    epoch->born_us = world.now_us;
    if (before && !before->lineage &&
        before->start.step == start.step) { /* it has had no step, and this one stands in for it */
        epoch->reset = before->reset;
        epoch->goes_back = before->goes_back;
        epoch->seeded = before->seeded;
    }
    sim_cases[CASE_MOVE]++;
    sim_cases[CASE_ROW_MOVE] += focus->tables != NULL;
}

static struct lineage *find_lineage(const struct epoch *epoch)
{
    struct lineage *last = focus->lineage;
    bool late = last && epoch->born_us < last->born_us;
    /* A copy may get a generation's first values only as its first step closes. */
    bool early = last && epoch->goes_back && last->counted_steps <= last->start.step + 1 &&
                 focus->taken_over;
    bool whole = last && !late && !early && last->born_us > focus->lost_us;
    if (last && !late && last->start.job == epoch->start.job && (whole || !epoch->reset)) {
        bool resumes = (focus->ended || focus->left_early) && !epoch->seeded &&
                       (focus->spec.async || epoch->start.step >= last->counted_steps);
        require(!epoch->goes_back || resumes || spec_is_held(&focus->spec),
                "the job goes back to step %" PRIu64 ", though no part has lost both copies",
                epoch->start.step);
        if (epoch->goes_back)
            tree_note_resumption(last, epoch->start.step);
        return last;
    }
    require(!whole || focus->ended || focus->left_early || focus->restarted || !focus->counted,
            "the job is lost, though no part has lost both copies");
    struct lineage *lineage = sim_alloc(sizeof *lineage);
    *lineage = (struct lineage){late ? last->older : last, epoch->start, epoch->born_us,
                                .seeded = epoch->seeded};
    *(late ? &last->older : &focus->lineage) = lineage;
    sim_cases[CASE_SET_ROLLBACK] += epoch->goes_back;
    return lineage;
}

/* What a worker gets in a quiet run. */
static void check_sequel(const struct turn *turn, const struct turn *before)
{
    const Pb__Job *spec = &focus->spec;
    require(spec->aggregate || turn->worker == before->worker,
            "worker %u becomes worker %u, though it was spared", before->worker, turn->worker);
    require(spec->async || spec->aggregate || spec->total_samples ||
                turn->token.step == before->token.step + 1,
            "worker %u skips or repeats a step, though it was spared", turn->worker);
    require(
        !focus->steady || !spec->deterministic ||
            (turn->token.world == before->token.world && turn->token.rank == before->token.rank),
        "worker %u has another rank or roster than in a quiet run", turn->worker);
}

static void note_progress(void)
{
    uint64_t stall_us = world.now_us - max_u64(focus->progress_us, focus->stall.since_us);
    if (focus->stall.turns > 0 && !focus->harmed) {
        require(stall_us < focus->stall.limit_us, "the loss of a shard costs %" PRIu64 " ms",
                stall_us / MS);
        sim_cases[focus->stall.silent ? CASE_TIMED_SILENCE : CASE_TIMED_KILL] +=
            --focus->stall.turns == 0;
    }
    focus->progress_us = world.now_us;
}

void lineage_note_turn(const struct client *client, const struct turn *turn,
                       const struct turn *before)
{
    struct epoch *epoch = turn->epoch;
    note_progress();
    focus->turns_to_copy -= focus->turns_to_copy > 0 && !client->config.observer;
    if (!epoch->stamp) /* it has missed the end */
        return;
    require(epoch->born_us, "%s is in a generation that nobody has begun", client->config.name);
    if (!epoch->lineage)
        epoch->lineage = find_lineage(epoch);
    if (before && !focus->harmed && !client->steps.done && !client->config.observer &&
        !spec_is_held(&focus->spec))
        check_sequel(turn, before);
}

void lineage_note_counted(const struct gradient *gradient)
{
    struct epoch *own = gradient->turn->epoch;
    focus->counted = true;
    own->lineage->counted_steps =
        max_u64(own->lineage->counted_steps, (uint64_t)gradient->turn->token.step + 1);
    own->counted_us = own->counted_us ? own->counted_us : world.now_us;
    for (const struct epoch *other = focus->epochs; other; other = other->next)
        require(other->born_us <= own->born_us || !other->counted_us ||
                    gradient->turn->begun_us <= other->counted_us,
                "two halves make steps: one counts step %" PRId64
                ", which began after a later generation had made one",
                gradient->turn->token.step);
}

void lineage_use(struct turn *turn)
{
    require(
        turn->used || samples_add(turn->epoch->lineage->used, &turn->token) ||
            ((focus->harmed || focus->left_early) && samples_add(turn->epoch->used, &turn->token)),
        "samples from %" PRId64 " are given out twice", turn->token.first_sample);
    samples_add(turn->epoch->used, &turn->token);
    turn->used = true;
}

void lineage_check_end(const struct epoch *epoch, uint64_t position)
{
    if (focus->harmed || focus->spec.aggregate || !epoch->lineage || focus->left_early)
        return;
    const struct lineage *lineage = epoch->lineage;
    for (uint64_t i = lineage->start.position; i < min_u64(position, SIM_SAMPLES); i++)
        require(lineage->used[i / 64] >> i % 64 & 1,
                "sample %" PRIu64 " is lost, though the workers were spared", i);
}

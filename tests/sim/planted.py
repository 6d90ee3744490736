#!/usr/bin/env python3
"""Plants bugs in a copy of the cores, one at a time, and fails unless the first seeds catch each.

With the argument `sets`, only those of sets and copies.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
# The first, and how many.
SEEDS = (("1", "1500"), ("1000001", "1000"), ("2000001", "500"))
SET_SEEDS = (("3000001", "3000"),)  # three times CI's, since one bug needs a rare seed


class Bug(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str


BUGS = (
    Bug(
        "a dead worker's slice is given out again",
        "psd/job/queue.c",
        "return !ticket->issued;",
        "return true;",
    ),
    Bug(
        "three gradients are added in any order",
        "psd/lane/slot.c",
        "commutes = slots->peers->count <= 2;",
        "commutes = true;",
    ),
    Bug(
        "max_staleness allows one step more",
        "psd/job/queue.c",
        "member->clock >= slowest_clock(queue) + bound",
        "member->clock > slowest_clock(queue) + bound",
    ),
    Bug(
        "no copy on write for a slow reader",
        "psd/lane/peer.c",
        "channel_spill(peers->at[i]->port.channel);",
        "",
    ),
    Bug(
        "the youngest worker's settings are used",
        "psd/lane/sum.c",
        "gradient->worker < sum->setter",
        "gradient->worker > sum->setter",
    ),
    Bug(
        "a gradient that is one step late counts",
        "psd/lane/slot.h",
        "step < slots->at[index].version",
        "step + 1 < slots->at[index].version",
    ),
    Bug(
        "a rollback takes the oldest checkpoint",
        "libworker/core/plan.c",
        "point_before(newest->point, part->point)",
        "point_before(part->point, newest->point)",
    ),
    Bug(
        "a wait for a connection is not logged",
        "libworker/core/waits.c",
        "remind_of_connections(joining->controls, seconds);",
        "return;",
    ),
    Bug(
        "Link ignores the stamp",
        "psd/job/job.c",
        "link->stamp == parts->generation.stamp",
        "link->stamp",
    ),
    Bug(
        "Reset ignores changes since the Query",
        "psd/job/recovery.c",
        "session->seen_changes != job->sessions.changes || ",
        "",
    ),
    Bug(
        "a push may overtake its roster",
        "psd/lane/work.c",
        "work->roster > slots->peers->roster_version || ",
        "",
    ),
    Bug(
        "chunks do not close when a worker goes",
        "psd/lane/slot.c",
        "cursor > rank;\n        settle(slots, i);",
        "cursor > rank;",
    ),
    Bug(
        "a worker that loses a shard keeps its shared pages",
        "libworker/core/membership.c",
        "grants_open && host",
        "false && host",
    ),
    Bug(
        "a push may overtake a checkpoint's barrier",
        "psd/lane/work.c",
        " || work->barrier > slots->keeper->serial",
        "",
    ),
    Bug(
        "a collective's floats are added as they come",
        "psd/lane/meetings.c",
        "meeting->parties[at - 1].order > party.order",
        "false",
    ),
    Bug(
        "ranks may differ in their reduction",
        "proto/call.c",
        "a->reduction == b->reduction && ",
        "",
    ),
    Bug(
        "a lane does not say that a rank has gone",
        "psd/lane/meetings.c",
        "if (reason && attendee->seat.world &&",
        "if (false && reason && attendee->seat.world &&",
    ),
    Bug(
        "a mean waits for a worker that has gone",
        "psd/lane/meetings.c",
        "meeting->awaited -= !meeting->world &&",
        "meeting->awaited -= false &&",
    ),
    Bug(
        "a checkpoint takes an upload of another step",
        "psd/job/barriers.c",
        "if (uploads_have(uploads, barrier.point)) {",
        "if (uploads->kept) {",
    ),
    Bug(
        "a step goes on without its donor",
        "libworker/core/calls.c",
        "calls->spoilt |= missing && (int)flow->what.root == calls->donor;",
        "",
    ),
    Bug(
        "a step begins from an older state",
        "libworker/core/holding.c",
        "step != token->step || !own || ",
        "(!own && false) || ",
    ),
    Bug(
        "the final state is asked only of the oldest",
        "psd/job/partings.c",
        "(final || parting->was_oldest",
        "(parting->was_oldest",
    ),
    Bug(
        "rows count with the anchor of a later step",
        "psd/lane/row_step.c",
        "if (stage->step != number)",
        "if (false && stage->step != number)",
    ),
    Bug(
        "a prefetch misses the rows that its step changes",
        "psd/table/steps.c",
        "entry->step >= lookup->since",
        "entry->step > lookup->since",
    ),
    Bug(
        "a push's room is used again before its step has closed",
        "libworker/core/errands.c",
        "return errand->kind == ERRAND_PUSH &&",
        "return false && errand->kind == ERRAND_PUSH &&",
    ),
    Bug(
        "a row file leaves out the first step after the last",
        "psd/job/row_snapshot.c",
        "chain->links[chain->count - 1].step : 0",
        "chain->links[chain->count - 1].step + 1 : 0",
    ),
    Bug(
        "a late worker trains on the next step's rows",
        "libworker/core/steps.c",
        "newest_step <= step ||",
        "newest_step <= step + 1 ||",
    ),
    Bug(
        "a worker forgets what int8 rounded away",
        "libworker/core/transports.c",
        "if (gradient.residual)",
        "if (false)",
    ),
    Bug(
        "a worker that has missed a change gets only the next",
        "psd/lane/shown.c",
        "edition + 1 == shown->edition",
        "edition > 0",
    ),
    Bug(
        "a lane forgets what it rounded away from a sum",
        "psd/lane/meetings.c",
        "meeting->count > 1 && first->site",
        "false",
    ),
)


SET_BUGS = (
    Bug(
        "a value is shown before the copy has it",
        "psd/lane/slot.h",
        "slots->feeder->pending[index] > 0",
        "false",
    ),
    Bug(
        "a token is given out before the copy has it",
        "psd/job/queue_copy.h",
        "changes < copy->kept_changes",
        "changes + 1",
    ),
    Bug(
        "either half of a set may go on",
        "psd/set/council.c",
        "2 * votes + has_oldest > charter->n_members",
        "2 * votes + has_oldest >= charter->n_members",
    ),
    Bug(
        "a closed port proves a death after any silence",
        "psd/set/mesh.c",
        "now_ms(contact->mesh) < contact->lease_ms",
        "true",
    ),
    Bug("silence proves a death", "psd/set/council.c", "lost && contact->proven", "lost"),
    Bug(
        "a motion ignores what others have accepted",
        "psd/set/council.c",
        "answer->accepted > council->proposal_ballot",
        "false",
    ),
    Bug(
        "a copy that lacks chunks takes over",
        "psd/lane/mirror.c",
        "return mirror->level && !mirror->failed && mirror->missing == 0;",
        "return true;",
    ),
    Bug(
        "a copy starts its count of updates anew",
        "psd/lane/mirror.c",
        "*holding->updates = copy->updates[i];",
        "",
    ),
    Bug(
        "an async push that may have counted is sent again",
        "libworker/core/chunks.c",
        "counted ? CHUNK_PULLS : state->queue",
        "counted && !i ? CHUNK_PULLS : state->queue",
    ),
    Bug(
        "a push that was lost with its owner is not sent again",
        "libworker/core/chunks.c",
        "chunks->config->spec->async && state->queue < CHUNK_PULLS",
        "state->queue < CHUNK_PULLS",
    ),
    Bug(
        "a queue that is taken over forgets its position",
        "psd/job/queue.c",
        "queue->position = state->position;",
        "",
    ),
    Bug(
        "a part that is taken over does not wait for its workers",
        "psd/job/succession.c",
        "!worker->observer && !roster_find(&job->roster, worker->id)",
        "!worker",
    ),
    Bug(
        "a copy misses the rows that were set",
        "psd/lane/mirror_rows.c",
        "else\n        shelf_set(",
        "else if (!item)\n        shelf_set(",
    ),
    Bug(
        "a job moves before its new parts have everything",
        "psd/job/feeds.c",
        "return level && lanes_are_level(feeds->generation->lanes, step);",
        "return level;",
    ),
)


def first_failure(tree: Path, families: Sequence[tuple[str, str]]) -> str | None:
    subprocess.run(
        ["ninja", "-C", tree / "build", "tests/sim/sim"], check=True, capture_output=True
    )
    for seeds in families:
        command = [str(tree / "build/tests/sim/sim"), *seeds]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if said := re.search(r"^seed \d+\b.*", run.stderr, re.M):
            return said[0]
    return None


def main() -> int:
    missed = 0
    only_sets = sys.argv[1:] == ["sets"]
    bugs = SET_BUGS if only_sets else BUGS + SET_BUGS
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "psd")
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".git", "build", "build-*"))
        options = ["-Dtests=true", "-Dtrainer=disabled", "-Dcuda=disabled"]
        subprocess.run(
            ["meson", "setup", "build", *options], cwd=tree, check=True, capture_output=True
        )
        if failure := first_failure(tree, SET_SEEDS if only_sets else SEEDS + SET_SEEDS):
            sys.exit(f"the cores fail as they are: {failure}")
        for bug in bugs:
            source = (ROOT / bug.file).read_text()
            (tree / bug.file).write_text(source.replace(bug.right, bug.wrong))
            failure = first_failure(tree, SET_SEEDS if bug in SET_BUGS else SEEDS)
            (tree / bug.file).write_text(source)
            missed += failure is None
            print(f"{bug.name}: {failure or 'MISSED'}", flush=True)
    print(f"{len(bugs) - missed} of {len(bugs)} caught")
    return missed > 0


if __name__ == "__main__":
    sys.exit(main())

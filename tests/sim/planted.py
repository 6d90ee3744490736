#!/usr/bin/env python3
"""Plants bugs in a copy of the cores, one at a time, and fails unless CI's seeds catch each."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
SEEDS = (("1", "1500"), ("1000001", "1000"), ("2000001", "500"))  # the first, and how many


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


def first_failure(tree: Path) -> str | None:
    subprocess.run(
        ["ninja", "-C", tree / "build", "tests/sim/sim"], check=True, capture_output=True
    )
    for seeds in SEEDS:
        command = [str(tree / "build/tests/sim/sim"), *seeds]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if said := re.search(r"^seed \d+\b.*", run.stderr, re.M):
            return said[0]
    return None


def main() -> int:
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "psd")
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".git", "build", "build-*"))
        options = ["-Dtests=true", "-Dtrainer=disabled", "-Dcuda=disabled"]
        subprocess.run(
            ["meson", "setup", "build", *options], cwd=tree, check=True, capture_output=True
        )
        if failure := first_failure(tree):
            sys.exit(f"the cores fail as they are: {failure}")
        for bug in BUGS:
            source = (ROOT / bug.file).read_text()
            (tree / bug.file).write_text(source.replace(bug.right, bug.wrong))
            failure = first_failure(tree)
            (tree / bug.file).write_text(source)
            missed += failure is None
            print(f"{bug.name}: {failure or 'MISSED'}", flush=True)
    print(f"{len(BUGS) - missed} of {len(BUGS)} caught")
    return missed > 0


if __name__ == "__main__":
    sys.exit(main())

"""A program for psrun that names no shards, and a way to see what a launch has left behind.

Its one argument is a JSON object: `steps`, `workers`, `step_s`, and by rank what happens `before`
joining or `at_step_3`: a line of Python.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from harness.processes import wait_until


def command(**plan: Any) -> list[str]:
    return [sys.executable, __file__, json.dumps(plan)]


def wait_for_file(name: str) -> str:
    """A line for a plan."""
    return f"wait_until(Path({name!r}).exists, 'a file')"


def slurm_task(task: int, tasks: int, first_node: str) -> dict[str, str]:
    """The variables that srun would give it, on a node of its own."""
    env = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": str(tasks)}
    env |= {"SLURM_PROCID": str(task), "SLURMD_NODENAME": f"node{task}"}
    return env | {"SLURM_STEP_NODELIST": first_node}


def running_in(folder: Path) -> dict[int, str]:
    """The psrun, psd, shell and Python processes that work in `folder`, by id."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            name = (entry / "comm").read_text().strip()
            if name.startswith(("ps", "sh", "python", "tail")) and (entry / "cwd").samefile(folder):
                found[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ")
        except OSError:
            continue
    return found


def shard_id(folder: Path, shard: str) -> int:
    """Of the psd that runs in `folder` as `shard`, such as 1/2."""
    [pid] = (pid for pid, line in running_in(folder).items() if f"--shard {shard} " in line)
    return pid


def wait_until_all_gone(folder: Path) -> None:
    wait_until(lambda: not running_in(folder), f"the end of {running_in(folder)}", 30)


def wait_for_copies(processes: Any, host: Any, servers: str, members: int) -> None:
    """Until the job runs on just so many shards, with every copy that they can keep."""

    def settled() -> bool:
        run = processes.run("psctl", "status", "--json", "--ps", servers, host=host, expect=None)
        status = json.loads(run.stdout or "{}")
        jobs = status.get("set", {}).get("jobs", [])
        return (
            run.status == 0
            and status["state"] == "running"
            and status["step"] > 0
            and len(status["set"]["members"]) == members
            and all(len(job["parts"]) == members and not job["building"] for job in jobs)
            and (members == 1 or not any(job["single_parts"] for job in jobs))
        )

    wait_until(settled, f"copies on {members} shards", pause_s=0.1)


def push_to_one_shard(worker: Any) -> None:
    """Then waits, so that a signal finds the shards at different steps."""
    worker.pull(0)
    worker.push(0, worker.gradient(0))
    print("held")
    wait_until(lambda: False, "a signal")


def main() -> None:
    from harness import counting

    plan, rank = json.loads(sys.argv[1]), os.environ["PSD_RANK"]
    exec(plan.get("before", {}).get(rank, ""))
    with counting.join(None, steps=plan.get("steps", 10), workers=plan.get("workers", 0)) as worker:
        for token in worker.tokens():
            if token.step == 0:
                print(f"world {token.world} on {os.uname().nodename} with {os.environ['PSD_PS']}")
            if token.step == 3:
                exec(plan.get("at_step_3", {}).get(rank, ""))
                print("under way")
            time.sleep(plan.get("step_s", 0))
            counting.push_ones(worker)
        print(f"done {sorted(counting.values(worker))}")


if __name__ == "__main__":
    main()

"""Shards with copies are killed at random, and the job must end with the bits of a quiet run."""

import random
import shutil
import time
from typing import Any

from harness import Processes, digesting
from harness.sets import COPIES, await_repair

SHARDS = 3
STEPS_A_KILL = 40


def run(processes: Processes, seed: int, signals: int) -> None:
    """Each victim loses its disk and starts again, and the next follows once that is repaired."""
    chance = random.Random(seed)
    options: dict[str, Any] = {"steps": STEPS_A_KILL * signals + 200, "patience_s": 4 * signals}
    shards = processes.shards(SHARDS, *COPIES, "--checkpoint-dir", "c{shard}", "--timeout", 5)
    job = digesting.Job(processes, shards.servers, **options)
    start = time.monotonic()
    for _ in range(signals):
        time.sleep(chance.uniform(0, 0.2))
        victim = chance.randrange(SHARDS)
        shards[victim].kill()
        shutil.rmtree(processes.folder / f"c{victim}")
        if chance.random() < 0.5:
            job.goes_on()
        shards.restart(victim)
        await_repair(processes, shards.addresses[victim + 1 :] + shards.addresses[: victim + 1])
    print(f"seed {seed}: {signals} kills in {time.monotonic() - start:.0f} s")
    print(f"the longest step took {job.longest_step_s(start):.2f} s")
    stormy = job.finish(timeout_s=600)
    assert not any("rolls back" in worker.stderr for worker in job.workers), "the job went back"
    quiet = digesting.Job(processes, processes.shards(1).servers, **options).finish(timeout_s=600)
    print(f"after the kills: {stormy}\nin a quiet run:  {quiet}")
    assert stormy == quiet, "the bits differ"

"""A deterministic job with Adam and tables, which ends by printing a digest of all its bits.

Each gradient depends on the values and on the token's samples, so a step that is lost, repeated or
dealt otherwise changes the digest. As a program it takes the shards and a JSON object of options.
"""

import hashlib
import json
import logging
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import libworker

if TYPE_CHECKING:
    from harness import Host, Process, Processes

WORKERS = 2
SIZES = (40_000, 7, 9_000)
KEYS = np.arange(2000) * 0x3_4567_89AB_CDEF
HURRY = "hurry"  # until this file exists, the job slows down as it nears its end


class Job:
    """Its workers, which have all made a step when this returns."""

    def __init__(
        self,
        processes: "Processes",
        servers: str,
        hosts: "list[Host] | None" = None,
        **options: Any,
    ) -> None:
        self._hurry = processes.folder / HURRY
        self._hurry.unlink(missing_ok=True)
        command = (sys.executable, __file__, servers, json.dumps({"steps": 200, **options}))
        self.workers: list[Process] = [
            processes.start(*command, host=hosts[rank] if hosts else None)
            for rank in range(WORKERS)
        ]
        self.goes_on()

    def goes_on(self) -> None:
        for worker in self.workers:
            worker.wait_for("^step ", count=worker.stdout.count("\n") + 3)

    def longest_step_s(self, since: float) -> float:
        """Of those that have ended since that time.monotonic()."""
        steps = re.findall(r"^step \d+ at (\S+) after (\S+)$", self.workers[0].stdout, re.MULTILINE)
        return max(float(seconds) for end, seconds in steps if float(end) > since)

    def finish(self, timeout_s: float = 120) -> str:
        self._hurry.touch()
        ends = [worker.wait(timeout_s=timeout_s).stdout.splitlines()[-1] for worker in self.workers]
        assert ends[0].startswith("digest ") and len(set(ends)) == 1, ends
        return ends[0]


def train(worker: libworker.Worker, token: libworker.Token, sizes: list[int]) -> None:
    random = np.random.default_rng(token.first_sample)
    for table in range(2):
        keys = random.choice(KEYS, 200)
        rows = worker.pull_rows(table, keys)
        worker.push_rows(table, keys, rows + random.standard_normal(rows.shape, np.float32))
    for variable in range(len(sizes)):
        worker.push(variable, worker.pull(variable) + np.float32(random.standard_normal()))


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    options = json.loads(sys.argv[2])
    sizes = options.pop("sizes", list(SIZES))
    patience_s = options.pop("patience_s", 5)
    options |= {"workers": WORKERS, "deterministic": True, "timeout": 100, "keep_state": True}
    with libworker.Worker(sys.argv[1], optimizer=libworker.Adam(lr=0.01), **options) as worker:
        for number, size in enumerate(sizes):
            worker.declare(f"v{number}", np.linspace(-1, 1, size, dtype=np.float32))
        worker.declare_table("adam", 24, optimizer=libworker.Adam(lr=0.1), seed=1)
        worker.declare_table("small", 5, optimizer=libworker.Adagrad(), max_rows=900, admit_after=2)
        worker.join()
        began = time.monotonic()
        for token in worker.tokens():
            train(worker, token, sizes)
            ended = time.monotonic()
            print(f"step {token.step} at {ended:.3f} after {ended - began:.3f}", flush=True)
            if not Path(HURRY).exists():
                time.sleep(patience_s / (options["steps"] - token.step))
            began = time.monotonic()
        digest = hashlib.sha256()
        for variable in range(len(sizes)):
            digest.update(worker.pull(variable).tobytes())
        for table in range(2):
            digest.update(worker.peek_rows(table, KEYS).tobytes())
    print("digest", digest.hexdigest())


if __name__ == "__main__":
    main()

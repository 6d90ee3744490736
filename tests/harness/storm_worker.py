"""A storm's worker whose values count the steps, and the check of what it has counted.

As a program it takes the shards and SGD's momentum. Its loop hangs while there is a file named
PID.hang in its folder. PSD_TRANSPORT may name another transport than TCP.
"""

import logging
import os
import sys
import time
from pathlib import Path

import numpy as np

import libworker
from harness import Host, Process, Processes, counting

STEP_S = 0.002

# A product with it is exact. And if its buffer is lost, a value falls between two steps' values.
MOMENTUM = 0.25


def start(processes: Processes, momentum: float, servers: str, host: Host) -> Process:
    return processes.start(sys.executable, "-m", __name__, servers, momentum, host=host)


def check(
    workers: list[Process], values: set[float], steps: int, momentum: float, slack: int
) -> None:
    """No step counted twice, no momentum was lost, and no chunk missed more than `slack` steps."""
    ends = {worker.stdout.splitlines()[-1] for worker in workers}
    assert ends - {"stale"} == {f"done {sorted(values)}"}, (ends, values)
    history, buffer = [np.float32(0)], np.float32(0)
    for _ in range(steps):
        buffer = np.float32(momentum) * buffer + np.float32(1)
        history.append(history[-1] - buffer)
    allowed = {float(value) for value in history[-1 - slack :]}
    assert values <= allowed, f"{steps} steps give {history[-1]}, but the job has {values}"


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    optimizer = libworker.SGD(lr=1, momentum=float(sys.argv[2]))
    hang = Path(f"{os.getpid()}.hang")
    transport = os.environ.get("PSD_TRANSPORT", "tcp")
    with counting.join(sys.argv[1], optimizer=optimizer, workers=2, transport=transport) as worker:
        for _ in worker.tokens():
            time.sleep(STEP_S)
            while hang.exists():
                time.sleep(STEP_S)
            counting.push_ones(worker)
        print("stale" if worker.stale else f"done {sorted(counting.values(worker))}")


if __name__ == "__main__":
    main()

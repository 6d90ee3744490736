"""Workers whose result is known: with gradients of one and a rate of one, each step subtracts one.

As a program it takes the shards and a JSON object of options, prints a line for each step, and
checks every value that it sees.
"""

import json
import logging
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import libworker

if TYPE_CHECKING:
    from harness import Host, Process, Processes

# Enough chunks for every shard and lane of a test to hold some.
SHAPES = ((5,), (100, 300), (7,))


def join(
    servers: str | None, shapes: Sequence[Sequence[int]] = SHAPES, fill: float = 0, **options: Any
) -> libworker.Worker:
    options = {"optimizer": libworker.SGD(lr=1), "timeout": 100, **options}
    worker = libworker.Worker(servers, **options)
    for index, shape in enumerate(shapes):
        initial = np.full(shape, fill, np.float32) if fill else None
        worker.declare(f"v{index}", initial, shape=shape)
    worker.join()
    return worker


def push_ones(worker: libworker.Worker, variables: int = len(SHAPES)) -> None:
    for variable in reversed(range(variables)):
        worker.wait(variable)
        worker.gradient(variable)[...] = 1
        worker.push(variable, worker.gradient(variable))


def values(worker: libworker.Worker, variables: int = len(SHAPES)) -> set[float]:
    """Every number that occurs in the values."""
    return {float(x) for variable in range(variables) for x in np.unique(worker.pull(variable))}


def count(worker: libworker.Worker, steps: int) -> None:
    for _ in range(steps):
        assert worker.next_step() is not None
        push_ones(worker)


def finish_step(*workers: libworker.Worker) -> None:
    """Waits for the values of the step that they pushed, so that the shards have counted it."""
    for worker in workers:
        worker.next_step()
        values(worker)


def start(
    processes: "Processes", servers: str, host: "Host | None" = None, **options: Any
) -> "Process":
    """Beside a worker's options: `step_s` of work in each step, and `shapes`."""
    return processes.start(sys.executable, __file__, servers, json.dumps(options), host=host)


def start_named(processes: "Processes", servers: str, name: bytes, **options: Any) -> "Process":
    """start(), on a host of that name. Only the kernel's call takes any bytes for one."""
    rename = (
        f"import os, socket, sys; socket.sethostname({name!r}); os.execv(sys.argv[1], sys.argv[1:])"
    )
    return processes.start(
        *("unshare", "--map-root-user", "--uts", sys.executable, "-c", rename),
        *(sys.executable, __file__, servers, json.dumps(options)),
    )


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    options = json.loads(sys.argv[2])
    step_s = options.pop("step_s", 0.002)
    variables = len(options.get("shapes", SHAPES))
    with join(sys.argv[1], **options) as worker:
        for token in worker.tokens():
            print(f"step {token.step} world {token.world} join {token.joins}", flush=True)
            time.sleep(step_s)
            push_ones(worker, variables)
        print("stale" if worker.stale else f"done {sorted(values(worker, variables))}")


if __name__ == "__main__":
    main()

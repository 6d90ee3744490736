"""A worker for each kind of traffic on a data connection, with large frames and checked results.

As a program it takes the kind, the shards, its rank of two, and a JSON object of options. It ends
with a line of JSON: the bytes that each of its I/O threads has read from sockets.
"""

import json
import logging
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

import libworker
from harness import Host, Process, Processes

ELEMENTS = 700_001
ROWS, WIDTH = 10_000, 32
STEPS = 4


def _reads() -> list[int]:
    return [
        int(re.findall(r"rchar: (\d+)", (task / "io").read_text())[0])
        for task in Path("/proc/self/task").iterdir()
        if (task / "comm").read_text() == "lw-io\n"
    ]


def _numbers(rank: int, *shape: int) -> np.ndarray[Any, Any]:
    """Small whole ones, so that every sum is exact."""
    return np.random.default_rng(rank).integers(-9, 9, shape).astype(np.float32)


def _join(servers: str, **options: Any) -> libworker.Worker:
    return libworker.Worker(servers, optimizer=libworker.SGD(lr=2), workers=2, **options)


def values(servers: str, rank: int, **options: Any) -> list[int]:
    total = _numbers(0, ELEMENTS) + _numbers(1, ELEMENTS)
    with _join(servers, steps=STEPS, **options) as worker:
        worker.declare("v", shape=(ELEMENTS,))
        worker.join()
        for token in worker.tokens():
            np.testing.assert_array_equal(worker.pull(0), -token.step * total)
            worker.push(0, _numbers(rank, ELEMENTS))
        np.testing.assert_array_equal(worker.pull(0), -STEPS * total)
        return _reads()


def rows(servers: str, rank: int, **options: Any) -> list[int]:
    keys = np.arange(ROWS) * 0x1234_5678_9ABC
    total = _numbers(0, ROWS, WIDTH) + _numbers(1, ROWS, WIDTH)
    with _join(servers, steps=STEPS, **options) as worker:
        worker.declare_table("t", WIDTH, optimizer=libworker.SGD(lr=2), init_scale=0)
        worker.join()
        for token in worker.tokens():
            np.testing.assert_array_equal(worker.pull_rows(0, keys), -token.step * total)
            worker.push_rows(0, keys, _numbers(rank, ROWS, WIDTH))
        return _reads()


def collectives(servers: str, rank: int, **options: Any) -> list[int]:
    """The last call's root leaves as soon as it has given its part."""
    with libworker.Ranks(servers, rank=rank, size=2, **options) as ranks:
        for _ in range(STEPS):
            ranks.all_reduce(own := _numbers(rank, ELEMENTS)).wait()
            np.testing.assert_array_equal(own, _numbers(0, ELEMENTS) + _numbers(1, ELEMENTS))
        ranks.broadcast(own := _numbers(rank, ELEMENTS), 1).wait()
        np.testing.assert_array_equal(own, _numbers(1, ELEMENTS))
        return _reads()


KINDS = {kind.__name__: kind for kind in (values, rows, collectives)}


def run(
    processes: Processes, kind: str, servers: str, host: Host | None, **options: Any
) -> list[Process]:
    """Both workers, to their end."""
    command = (sys.executable, "-m", __name__, kind, servers)
    workers = [processes.start(*command, r, json.dumps(options), host=host) for r in (0, 1)]
    return [worker.wait() for worker in workers]


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    print(KINDS[sys.argv[1]](sys.argv[2], int(sys.argv[3]), **json.loads(sys.argv[4])))

"""Storms over workers whose values count the steps, for each way in which a job recovers."""

import functools
from collections.abc import Sequence

import numpy as np
from safetensors.numpy import load_file

from harness import Network, Processes, storm_worker
from harness.storm import TIMEOUT_S, Burst, Mishap, Storm, plan

FLAGS = ("--checkpoint-steps", 10, "--step-timeout", 2 * TIMEOUT_S)


def count_through(
    processes: Processes, network: Network, bursts: Sequence[Burst], named: bool, momentum: float
) -> Storm:
    start_worker = functools.partial(storm_worker.start, processes, momentum)
    export = processes.folder / "final.safetensors"
    with Storm(processes, network, start_worker, *FLAGS, named=named) as storm:
        storm.blow(bursts)
        storm.stop_job()
        steps = storm.finish(export)
    values = {float(x) for tensor in load_file(export).values() for x in np.unique(tensor)}
    # A chunk misses a step only if a burst took both workers from it.
    storm_worker.check(storm.workers, values, steps, momentum, slack=len(bursts))
    return storm


def run(processes: Processes, seed: int, signals: int) -> None:
    rollback_reads = (Mishap.START_UNREADABLE, Mishap.ROLLBACK_UNREADABLE)
    for name, named, momentum, mishaps in (
        ("default folder, momentum", False, storm_worker.MOMENTUM, list(Mishap)),
        ("default folder, plain SGD", False, 0, [m for m in Mishap if m not in rollback_reads]),
        ("named folder, plain SGD", True, 0, list(Mishap)),
    ):
        bursts = plan(seed, signals, partitions=2, mishaps=2 * mishaps)
        with (
            Processes(processes.folder / name.replace(",", "").replace(" ", "-")) as own,
            Network() as network,
        ):
            print(f"{name}:\n{count_through(own, network, bursts, named, momentum).summary()}")

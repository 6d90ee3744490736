"""What the loss of one of two workers costs the other, with a job of ResNet-50's size."""

import signal
import statistics
import time
from typing import Any

import libworker
from harness import Processes, counting

SHAPES = [(25_557_032,)]
TIMEOUT_S = 1
SLACK_S = 1  # the target: a kill costs less than this, and a freeze less beyond the timeout


def step(worker: libworker.Worker) -> tuple[int, float]:
    """The step's world, and its seconds."""
    start = time.monotonic()
    token = worker.next_step()
    assert token
    counting.push_ones(worker, len(SHAPES))
    return token.world, time.monotonic() - start


def measure(processes: Processes, transport: str, number: int) -> tuple[float, float]:
    """The survivor's usual step, and its longest from the signal until it has a step alone."""
    shards = processes.shards(2, "--timeout", TIMEOUT_S)
    options: dict[str, Any] = {"shapes": SHAPES, "workers": 2, "transport": transport}
    victim = counting.start(processes, shards.servers, step_s=0, **options)
    with counting.join(shards.servers, **options) as survivor:
        usual_s = statistics.median(step(survivor)[1] for _ in range(3))
        victim.send(number)
        world, longest_s = 2, 0.0
        while world == 2:
            world, seconds = step(survivor)
            longest_s = max(longest_s, seconds)
        longest_s = max(longest_s, step(survivor)[1])
        assert survivor.stats.joins == 1, "the survivor was evicted too: is the machine busy?"
    for process in (victim, *shards):
        process.kill()
    return usual_s, longest_s


def run(processes: Processes) -> None:
    print(f"{'signal':8} {'transport':10} {'usual step':>11} {'longest step':>13} {'target':>8}")
    missed = False
    for number, target_s in (signal.SIGKILL, SLACK_S), (signal.SIGSTOP, TIMEOUT_S + SLACK_S):
        for transport in ("tcp", "auto"):
            usual_s, longest_s = measure(processes, transport, number)
            missed |= longest_s >= target_s
            print(
                f"{number.name:8} {transport:10} {usual_s:9.3f} s {longest_s:11.3f} s"
                f" {f'< {target_s} s':>8}"
            )
    assert not missed, "a target was missed"

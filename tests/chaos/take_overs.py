"""What a job of ResNet-50's size with copies pays for a shard that is lost, added or drained."""

import signal
import time
from collections.abc import Callable

from harness import Processes, Shards, digesting
from harness.sets import COPIES, add_shard, await_repair

SIZES = [511_140] * 50
TIMEOUT_S = 3
SLACK_S = 1
FLAGS = ("--timeout", TIMEOUT_S, "--checkpoint-dir", "none")

Event = Callable[[Processes, Shards], None]


def lose(index: int, number: int) -> Event:
    def event(processes: Processes, shards: Shards) -> None:
        shards[index].send(number)
        await_repair(processes, shards.addresses[:index] + shards.addresses[index + 1 :])

    return event


def grow_and_shrink(processes: Processes, shards: Shards) -> None:
    added = [add_shard(processes, each, "--threads", 1, *FLAGS) for each in shards.addresses]
    await_repair(processes, shards.addresses + [address for _, address in added])
    for shard, _ in added:
        shard.send(signal.SIGTERM)
    await_repair(processes, shards.addresses)


def measure(processes: Processes, count: int, transport: str, event: Event) -> tuple[float, float]:
    """The longest step before the event, and from then until the job has all its copies again."""
    first = len(processes.started)
    shards = processes.shards(count, *COPIES, *FLAGS)
    options = {"sizes": SIZES, "transport": transport, "steps": 10**6}
    job = digesting.Job(processes, shards.servers, **options)
    start = time.monotonic()
    job.goes_on()
    usual_s, start = job.longest_step_s(start), time.monotonic()
    event(processes, shards)
    job.goes_on()
    longest_s = job.longest_step_s(start)
    for process in processes.started[first:]:
        process.close()
    return usual_s, longest_s


def run(processes: Processes) -> None:
    events = [
        ("shard 0 is killed", 3, lose(0, signal.SIGKILL), 0),
        ("shard 1 is killed", 3, lose(1, signal.SIGKILL), 0),
        ("shard 0 is frozen", 3, lose(0, signal.SIGSTOP), TIMEOUT_S),
        ("2 shards, 4, and 2", 2, grow_and_shrink, 0),
    ]
    print(f"{'event':20} {'transport':10} {'usual step':>11} {'longest step':>13} {'target':>8}")
    missed = False
    for name, count, event, wait_s in events:
        for transport in ("tcp", "auto"):
            usual_s, longest_s = measure(processes, count, transport, event)
            target_s = usual_s + wait_s + SLACK_S
            missed |= longest_s >= target_s
            print(
                f"{name:20} {transport:10} {usual_s:9.3f} s {longest_s:11.3f} s {target_s:6.2f} s",
                flush=True,
            )
    assert not missed, "a target was missed"

"""What a job of ResNet-50's size with copies pays for a shard that is lost, added or drained."""

import signal
import time
from collections.abc import Callable, Sequence

from harness import Host, Network, Processes, Shards, digesting
from harness.sets import COPIES, add_shard, await_repair

SIZES = [511_140] * 50
TIMEOUT_S = 3
SLACK_S = 1
FLAGS = ("--timeout", TIMEOUT_S, "--checkpoint-dir", "none")

# It calls the last where the set is at rest on other shards than at first.
Event = Callable[[Processes, Shards, Sequence[Host], Callable[[], None]], None]


def lose(index: int, number: int) -> Event:
    def event(processes: Processes, shards: Shards, hosts: Sequence[Host], _: object) -> None:
        shards[index].send(number)
        others = shards.addresses[:index] + shards.addresses[index + 1 :]
        await_repair(processes, others, hosts[-1])

    return event


def grow_and_shrink(
    processes: Processes, shards: Shards, hosts: Sequence[Host], rest: Callable[[], None]
) -> None:
    flags = ("--threads", 1, *FLAGS)
    added = [add_shard(processes, shards.addresses[0], *flags, host=host) for host in hosts[2:]]
    await_repair(processes, shards.addresses + [address for _, address in added], hosts[-1])
    rest()
    for shard, _ in added:
        shard.send(signal.SIGTERM)
    await_repair(processes, shards.addresses, hosts[-1])


def measure(processes: Processes, count: int, mbit: int, event: Event) -> tuple[float, ...]:
    """The longest step at rest and from the event on, and the time until all is copied."""
    first = len(processes.started)
    with Network() as network:
        hosts = network.hosts(4, mbit) if mbit else 4 * network.hosts(1)
        shards = processes.shards(count, *COPIES, *FLAGS, hosts=hosts[:count])
        job = digesting.Job(processes, shards.servers, hosts, sizes=SIZES, steps=10**6)
        usual_s: list[float] = []

        def rest() -> None:
            job.goes_on()
            since = time.monotonic()
            job.goes_on()
            usual_s.append(job.longest_step_s(since))

        rest()
        start = time.monotonic()
        event(processes, shards, hosts, rest)
        repair_s = time.monotonic() - start
        job.goes_on()
        longest_s = job.longest_step_s(start)
        for process in processes.started[first:]:
            process.close()
    return max(usual_s), longest_s, repair_s


def run(processes: Processes) -> None:
    events = [
        ("shard 0 is killed", 3, lose(0, signal.SIGKILL), 0),
        ("shard 0 is frozen", 3, lose(0, signal.SIGSTOP), TIMEOUT_S),
        ("2 shards, 4, and 2", 2, grow_and_shrink, 0),
    ]
    print("| event | link | usual step | longest step | target | all copies after |")
    missed = False
    for name, count, event, wait_s in events:
        for mbit in (0, 1000):
            usual_s, longest_s, repair_s = measure(processes, count, mbit, event)
            target_s = usual_s + wait_s + SLACK_S
            missed |= longest_s >= target_s
            link = "1 Gbit/s" if mbit else "one host"
            figures = " | ".join(f"{each:.2f} s" for each in (usual_s, longest_s, target_s))
            print(f"| {name} | {link} | {figures} | {repair_s:.1f} s |", flush=True)
    assert not missed, "a target was missed"

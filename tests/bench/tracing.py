"""What --trace costs `worker`."""

import dataclasses
import functools
import json
import statistics
from collections.abc import Sequence

from bench.contenders import scratch
from bench.session import Session, Target, print_figures, print_targets, ratios
from harness import program

UNTIMED_STEPS = 2
EMULATED = "tests/trainer/worker/emulated_worker"
ON_CPU = ("--cpus", 1, "--threads", 1, "--transport", "tcp")


@dataclasses.dataclass(frozen=True)
class Training:
    program: str
    workers: int
    steps: int
    turns: int  # in a round. Runs of real compute differ by far more than the target
    flags: Sequence[object]


JOBS = {
    "resnet20, batch 32": Training(
        "worker", 1, 5, 4, ("--model", "resnet20", "--batch-size", 32, *ON_CPU)
    ),
    "cnn, batch 16": Training("worker", 1, 30, 24, ("--model", "cnn", "--batch-size", 16, *ON_CPU)),
    "resnet50, emulated compute": Training(
        EMULATED,
        2,
        5,
        1,
        ("--model", "resnet50", "--batch-size", 12, "--gpus", 4, "--optimizer", "sgd"),
    ),
}


def step_ms(session: Session, job: Training, *more: str) -> float:
    steps = UNTIMED_STEPS + (session.steps or job.steps)
    with scratch() as processes:
        shards = processes.shards(2, *session.psd_flags)
        flags = ("--ps", shards.servers, "--workers", job.workers, *job.flags, *more)
        length = ("--steps", steps, "--untimed-steps", UNTIMED_STEPS)
        for worker in [
            processes.start(program(job.program), *flags, *length, "--json", f"{index}.json")
            for index in range(job.workers)
        ]:
            worker.wait()
        if more and b'"cat":"shard"' not in (processes.folder / "trace.json").read_bytes():
            raise AssertionError("the trace has nothing of the shards")
        results = json.loads((processes.folder / "0.json").read_text())
        return float(1000 * results["seconds"] / results["timed_steps"])


def tracing(session: Session) -> None:
    """worker with and without --trace, on two shards."""
    targets = []
    for name, job in JOBS.items():
        plain = functools.partial(step_ms, session, job)
        traced = functools.partial(plain, "--trace", "trace.json")
        turns = dataclasses.replace(session, rounds=session.rounds * job.turns)
        figures = turns.take_turns({"plain": plain, "traced": traced})
        print_figures(f"{name}: ms a step, in {turns.rounds} turns", figures)
        costs = [100 * (each - 1) for each in ratios(figures["traced"], figures["plain"])]
        targets.append(Target(f"{name}: cost, %", costs, at_most=2))
        if len(costs) > 1:  # that of a median is 1.25 times that of a mean
            error = 1.25 * statistics.stdev(costs) / len(costs) ** 0.5
            targets.append(Target("  its standard error", [error]))
    print_targets(targets)

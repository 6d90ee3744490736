"""What --trace costs `worker`."""

import dataclasses
import functools
import json
from collections.abc import Sequence

from bench.contenders import scratch
from bench.session import Session, Target, print_figures, print_targets, ratios
from harness import program

UNTIMED_STEPS = 2
NOISY_TURNS = 5  # in each round, for real compute, whose runs differ by more than the target
EMULATED = "tests/trainer/worker/emulated_worker"
ONE_THREAD = ("--cpus", 1, "--threads", 1)

# The program, its workers, their timed steps, and its flags.
JOBS: dict[str, tuple[str, int, int, Sequence[object]]] = {
    "resnet20, batch 32": (
        "worker",
        1,
        5,
        ("--model", "resnet20", "--batch-size", 32, *ONE_THREAD),
    ),
    "cnn, batch 16": ("worker", 1, 40, ("--model", "cnn", "--batch-size", 16, *ONE_THREAD)),
    "resnet50, emulated compute": (
        EMULATED,
        2,
        5,
        ("--model", "resnet50", "--batch-size", 12, "--gpus", 4, "--optimizer", "sgd"),
    ),
}


def step_ms(session: Session, name: str, *more: str) -> float:
    worker, workers, steps, flags = JOBS[name]
    length = ("--steps", UNTIMED_STEPS + (session.steps or steps), "--untimed-steps", UNTIMED_STEPS)
    with scratch() as processes:
        shards = processes.shards(2, *session.psd_flags)
        job = ("--ps", shards.servers, "--workers", workers, *length, *flags, *more)
        transport = ("--transport", "tcp" if worker == "worker" else "auto")
        for each in [
            processes.start(program(worker), *job, *transport, "--json", f"{index}.json")
            for index in range(workers)
        ]:
            each.wait()
        if more and b'"cat":"shard"' not in (processes.folder / "trace.json").read_bytes():
            raise AssertionError("the trace has nothing of the shards")
        results = json.loads((processes.folder / "0.json").read_text())
        return float(1000 * results["seconds"] / results["timed_steps"])


def tracing(session: Session) -> None:
    """worker with and without --trace, on two shards."""
    targets = []
    for name, (worker, *_) in JOBS.items():
        plain = functools.partial(step_ms, session, name)
        traced = functools.partial(plain, "--trace", "trace.json")
        rounds = session.rounds * (1 if worker == EMULATED else NOISY_TURNS)
        turns = dataclasses.replace(session, rounds=rounds)
        figures = turns.take_turns({"plain": plain, "traced": traced})
        print_figures(f"{name}: ms a step", figures)
        costs = [100 * (each - 1) for each in ratios(figures["traced"], figures["plain"])]
        targets.append(Target(f"{name}: cost, %", costs, at_most=2))
    print_targets(targets)

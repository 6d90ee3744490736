"""How psd holds up: many workers, large and finely cut models, stragglers, and nothing to do."""

import contextlib
import dataclasses
import functools
import statistics
import time

from bench import contenders
from bench.contenders import Job, Result, collect, scratch, start_shards, start_worker
from bench.models import Model, emulated_resnet50
from bench.session import Figures, Session, Target, print_figures, print_targets, ratios

MIB = 1 << 20


def many_workers(session: Session) -> None:
    """A shard's CPU time for each byte, with 64 workers and with 4, on 4 shards over TCP."""

    def ns_per_byte(workers: int) -> float:
        job = session.local_job(Model.uniform(8, MIB), 1, workers, 4)
        steps = (session.steps or 6) * 64 // workers  # as many bytes in both runs
        flags = (*job.psd_flags, "--checkpoint-dir", "none")  # the last one would count as CPU time
        result = contenders.psd(dataclasses.replace(job, timed_steps=steps, psd_flags=flags))
        return 1e9 * result.shard_cpu_s / sum(int(report["bytes"]) for report in result.reports)

    figures = session.take_turns(
        {f"{n} workers": functools.partial(ns_per_byte, n) for n in (64, 4)}
    )
    print_figures("34 MB: shards' CPU ns for each byte in or out", figures)
    print_targets([Target("64 workers over 4", ratios(*figures.values()), at_most=1.3)])


def _tenfold(session: Session, name: str, model: Model, steps: int) -> None:
    joins: Figures = {f"10 x {name}": [], name: []}

    def step_ms(label: str, job: Job) -> float:
        result = contenders.psd(job)
        joins[label].append(max(report["join_ns"] for report in result.reports) / 1e6)
        return result.median_ms

    jobs = (session.local_job(each, steps) for each in (model.repeated(10), model))
    figures = session.take_turns(
        {
            label: functools.partial(step_ms, label, job)
            for label, job in zip(joins, jobs, strict=True)
        }
    )
    print_figures("over TCP: ms a step", figures)
    print_figures("ms to join", joins)
    print_targets(
        [
            Target("a step, tenfold over single", ratios(*figures.values()), at_most=12),
            Target("joining, tenfold over single", ratios(*joins.values())),
        ]
    )


def ten_models(session: Session) -> None:
    """Ten ResNet-50s end to end, against one. It needs 7 GB."""
    _tenfold(session, "resnet50", Model.named("resnet50"), 4)


def tiny_variables(session: Session) -> None:
    """100,000 variables of 16 elements, against 10,000."""
    _tenfold(session, "10,000 variables", Model.uniform(10000, 16), 20)


def huge_variable(session: Session) -> None:
    """One variable of 4.1 GiB on one worker and one shard. It needs 14 GB."""
    job = session.local_job(Model.uniform(1, 1_100_000_003), 1, workers=1, shards=1)
    runs = {
        "psd-tcp": lambda: contenders.psd(job).median_ms,
        "psd-shared": lambda: contenders.psd_shared(job).median_ms,
    }
    print_figures("every value exact: ms a step", session.take_turns(session.chosen(runs)))


def stopped_reader(session: Session) -> None:
    """Async ResNet-50 over TCP, while a third worker has stopped reading in mid-step."""
    model = Model.named("resnet50")
    peaks_mib: list[float] = []

    def step_ms(workers: int) -> float:
        job = session.local_job(model, 15, workers)
        with scratch() as processes:
            shards = start_shards(processes, job, "--timeout", 3600)
            started = [
                start_worker(processes, job, shards, rank, "--mode", "async")
                for rank in range(workers)
            ]
            for third in started[2:]:
                third.wait_for("under way")
                third.freeze()
            result = collect(started[:2], shards)
            if workers > 2:
                peaks_mib.append(max(shard.memory_bytes("VmHWM") for shard in shards) / MIB)
            return statistics.mean(Result([report]).median_ms for report in result.reports)

    figures = session.take_turns(
        {"two alone": lambda: step_ms(2), "beside the stopped one": lambda: step_ms(3)}
    )
    print_figures("ms a step", figures)
    # Half the values, and as much again for the accumulator; two connections for each worker.
    allowed_mib = round(1.25 * model.size_bytes / MIB + 32 + 3 * 2)
    print_targets(
        [
            Target("a shard's peak memory, MiB", peaks_mib, at_most=allowed_mib),
            Target("speed that the others keep", ratios(*figures.values())),
        ]
    )


def steady_memory(session: Session) -> None:
    """Resident memory over 2,000 steps of ResNet-50: one worker on TCP, one on shared memory."""
    job = session.local_job(Model.named("resnet50"), 2000)
    with scratch() as processes:
        shards = start_shards(processes, job)
        workers = [
            start_worker(processes, job, shards, rank, "--transport", transport)
            for rank, transport in enumerate(("tcp", "auto"))
        ]
        workers[0].wait_for("under way")
        names = ("shard 0", "shard 1", "TCP worker", "shared-memory worker")
        sizes: Figures = {name: [] for name in names}
        while all(worker.status is None for worker in workers):
            with contextlib.suppress(IndexError):  # a process that is exiting has no sizes
                for name, process in zip(names, (*shards, *workers), strict=True):
                    sizes[name].append(process.memory_bytes() / MIB)
            time.sleep(1)
        collect(workers, shards)
    print_figures("resident MiB, each second", sizes)
    print_targets(
        Target(f"{name}: growth after 5 s, MiB", [max(each[5:]) - each[5]], at_most=1)
        for name, each in sizes.items()
        if len(each) > 5
    )


def idle(session: Session) -> None:
    """The CPU time of a shard with no job, and of one whose first worker waits for a second."""
    job = session.local_job(Model.named("resnet20"), 1, shards=1)
    with scratch() as processes:
        (empty,), shards = start_shards(processes, job), start_shards(processes, job)
        worker = start_worker(processes, job, shards, 0)
        watched = {"psd with no job": empty, "psd with a job": shards[0], "its worker": worker}
        time.sleep(1)
        before = {name: process.cpu_s() for name, process in watched.items()}
        time.sleep(5)
        shares = {name: 100 * (p.cpu_s() - before[name]) / 5 for name, p in watched.items()}
        collect([worker, start_worker(processes, job, shards, 1)], shards)
    print_targets(Target(f"{name}, % of a core", [s], at_most=0.1) for name, s in shares.items())


def backup_workers(session: Session) -> None:
    """Emulated compute: --aggregate 3, with one of four workers five times slower."""
    model = Model.named("resnet20")

    def step_ms(workers: int) -> float:
        job = session.local_job(model.pausing(20), 100, workers)
        with scratch() as processes:
            shards = start_shards(processes, job)
            slow = ("--model", model.pausing(100).write(processes.folder / "slow.txt"))
            started = [
                start_worker(
                    processes, job, shards, rank, "--aggregate", 3, *(slow if rank == 3 else ())
                )
                for rank in range(workers)
            ]
            return Result(collect(started, shards).reports[:3]).mean_ms

    figures = session.take_turns(
        {"three alone": lambda: step_ms(3), "with the slow one": lambda: step_ms(4)}
    )
    print_figures("resnet20, 20 ms of emulated compute: ms a step", figures)
    print_targets([Target("speed that the three keep", ratios(*figures.values()), 0.9)])


def checkpoints(session: Session) -> None:
    """Emulated compute: ResNet-50 at 281 ms a step on one host, with and without checkpoints."""
    job = session.local_job(emulated_resnet50(281), 80)

    def step_ms(*flags: object) -> float:
        with scratch() as processes:
            shards = start_shards(processes, job, *flags)
            started = [
                start_worker(processes, job, shards, rank, "--transport", "auto")
                for rank in range(2)
            ]
            return collect(started, shards).mean_ms

    runs = {
        "none": functools.partial(step_ms, "--checkpoint-dir", "none"),
        "every 10 s": functools.partial(
            step_ms, "--checkpoint-dir", "saved", "--checkpoint-secs", 10
        ),
    }
    figures = session.take_turns(runs)
    print_figures("emulated compute: ms a step", figures)
    kept = ratios(figures["none"], figures["every 10 s"])
    print_targets([Target("speed that is kept", kept, 0.99)])

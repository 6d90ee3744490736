"""What encryption costs between hosts, beside --secret-file none."""

import collections
import dataclasses
import functools
import os
import statistics
from unittest import mock

from bench import contenders
from bench.contenders import Job, Result
from bench.models import Model
from bench.session import (
    Figures,
    Session,
    Target,
    print_figures,
    print_table,
    print_targets,
    ratios,
    summary,
)

SECRETS = {"encrypted": "", "plain": "none"}
THREADS = 4
FAST_GBIT = (25, 100)


def _run(job: Job, name: str) -> Result:
    flags = (*job.psd_flags, "--checkpoint-dir", "none")  # the last one would count as CPU time
    with mock.patch.dict(os.environ, PSD_SECRET_FILE=SECRETS[name]):
        return contenders.psd_shared(dataclasses.replace(job, psd_flags=flags))


def _speed(session: Session, gbit: int, steps: int, goal: float | None) -> None:
    hosts = session.network.pair(mbit=1000 * gbit)
    job = session.job(Model.named("resnet50"), steps, hosts, hosts)

    def step_ms(name: str) -> float:
        return _run(job, name).median_ms

    figures = session.take_turns({name: functools.partial(step_ms, name) for name in SECRETS})
    print_figures(f"resnet50 on two hosts at {gbit} Gbit/s: ms a step", figures)
    print_targets(
        [Target("speed that is kept", ratios(figures["plain"], figures["encrypted"]), goal)]
    )


def encryption(session: Session) -> None:
    """ResNet-50 with and without encryption, at 1 and 10 Gbit/s."""
    _speed(session, 1, 5, 0.95)
    _speed(session, 10, 20, None)


def fast_links(session: Session) -> None:
    """CPU seconds a gigabyte, and from them by arithmetic the cores that fast links need."""
    near, far = session.network.pair()
    job = session.job(Model.named("resnet50"), 40, [near], [far])
    job = dataclasses.replace(job, psd_flags=("--threads", str(THREADS), *job.psd_flags))
    costs: Figures = collections.defaultdict(list)

    def step_ms(name: str, threads: int) -> float:
        with mock.patch.dict(os.environ, PSD_IO_THREADS=str(threads)):
            result = _run(job, name)
        (report,) = result.reports
        costs[f"worker, {name}, {threads} thread(s)"].append(report["cpu_ns"] / report["bytes"])
        if threads == THREADS:
            costs[f"shard, {name}"].append(1e9 * result.shard_cpu_s / report["bytes"])
        return result.median_ms

    runs = {
        f"{name}, {threads} I/O thread(s)": functools.partial(step_ms, name, threads)
        for name in SECRETS
        for threads in (1, THREADS)
    }
    print_figures(
        "one worker and one shard, on an unshaped link: ms a step", session.take_turns(runs)
    )
    print_table(
        ["end", "CPU seconds a gigabyte, in or out"]
        + [f"arithmetic: cores for {gbit} Gbit/s each way" for gbit in FAST_GBIT],
        [
            [end, summary(each)]
            + [f"{statistics.median(each) * 2 * gbit / 8:.1f}" for gbit in FAST_GBIT]
            for end, each in sorted(costs.items())
        ],
    )

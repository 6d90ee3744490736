"""What encryption costs between hosts, beside --secret-file none."""

import dataclasses
import functools
import os
from unittest import mock

from bench import contenders
from bench.contenders import Job, Result
from bench.models import Model
from bench.session import Figures, Session, Target, print_figures, print_targets, ratios

SECRETS = {"encrypted": "", "plain": "none"}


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


def _cpu(session: Session) -> None:
    near, far = session.network.pair(mbit=10000)
    job = session.job(Model.named("resnet50"), 20, [near], [far])
    costs: Figures = {f"{end}, {name}": [] for end in ("worker", "shard") for name in SECRETS}

    def step_ms(name: str) -> float:
        result = _run(job, name)
        (report,) = result.reports
        costs[f"worker, {name}"].append(report["cpu_ns"] / report["bytes"])
        costs[f"shard, {name}"].append(1e9 * result.shard_cpu_s / report["bytes"])
        return result.median_ms

    figures = session.take_turns({name: functools.partial(step_ms, name) for name in SECRETS})
    print_figures("one worker, and one shard 10 Gbit/s away: ms a step", figures)
    print_figures("CPU seconds a gigabyte, in or out", costs)


def encryption(session: Session) -> None:
    """ResNet-50 with and without encryption, at 1 and 10 Gbit/s, and in CPU time."""
    _speed(session, 1, 5, 0.95)
    _speed(session, 10, 20, None)
    _cpu(session)

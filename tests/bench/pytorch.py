"""libworker.torch beside DistributedDataParallel, and local SGD beside sync mode."""

import functools
import json
import math
import re
import sys
import time
from collections.abc import Sequence
from typing import Any

from bench import contenders
from bench.exchange import GOODPUT
from bench.models import Model
from bench.session import (
    Figures,
    Session,
    Target,
    print_figures,
    print_table,
    print_targets,
    ratios,
    speedup,
)
from harness import ROOT, Host

MODEL = "resnet50"
TIMED_STEPS = 4

# DDP at its best: no copy into its buckets, and no broadcast of buffers before each forward.
_DDP = {"gradient_as_bucket_view": True, "broadcast_buffers": False}
_CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ddp": ("--ddp", {}),
    "ddp-tuned": ("--ddp", {**_DDP, "bucket_cap_mb": 5}),
    "ddp-psd": ("--ddp", {"backend": "psd"}),
    "psd": ("--psd", {}),
    "psd-overlap": ("--psd", {"overlap": True}),
    "psd-tcp": ("--psd", {"transport": "tcp"}),
}


class _Race:
    """Two processes, each on its host with a shard beside it."""

    def __init__(self, session: Session, hosts: Sequence[Host], batch: int) -> None:
        self._session, self._hosts, self._batch = session, hosts, batch
        self._steps = contenders.UNTIMED_STEPS + (session.steps or TIMED_STEPS)
        self._losses: list[float] = []

    def step_ms(self, name: str | None) -> float:
        """Of a contender, or of the two processes training with no exchange."""
        with contenders.scratch() as processes:
            flags: list[object] = ["--model", MODEL, "--batch", self._batch, "--steps", self._steps]
            env = {"GLOO_SOCKET_IFNAME": "lo" if self._hosts[0] is self._hosts[1] else "eth0"}
            if name:
                flag, options = _CONTENDERS[name]
                if "psd" in name:
                    env["PSD_PS"] = processes.shards(
                        2, *self._session.psd_flags, hosts=self._hosts
                    ).servers
                flags += [flag, json.dumps(options), "--meet", processes.folder / "store"]
            result = contenders.collect(
                [
                    processes.start(
                        *(sys.executable, "-m", "bench.pytorch_worker", "--rank", rank, *flags),
                        host=host,
                        env=env,
                    )
                    for rank, host in enumerate(self._hosts)
                ]
            )
        if name:
            self._check(name, result.reports[0]["losses"][: contenders.UNTIMED_STEPS + 1])
        return result.mean_ms

    def run(self, *names: str) -> Figures:
        runs = {name: functools.partial(self.step_ms, name) for name in names}
        figures = self._session.take_turns(self._session.chosen(runs))
        rates = {name: [2e3 * self._batch / ms for ms in each] for name, each in figures.items()}
        print_figures(f"{MODEL}, {self._batch} images a process: images/s", rates)
        return figures

    def _check(self, name: str, losses: list[float]) -> None:
        """Over the first steps, before rounding has grown, all train alike."""
        self._losses = self._losses or losses
        if not all(map(functools.partial(math.isclose, rel_tol=0.02), losses, self._losses)):
            raise AssertionError(f"{name}'s losses are {losses}, and were {self._losses}")


def ddp(session: Session) -> None:
    """PyTorch on two hosts, on a link where a step's bytes take as long as its compute."""
    hosts = session.network.pair()
    race = _Race(session, hosts, 4)
    compute_ms = race.step_ms(None)
    mbit = Model.named(MODEL).size_bytes * 8e-3 / compute_ms / GOODPUT
    for host in hosts:
        host.shape(mbit, "256kb")  # or the shaping takes a third of the cores from training
    print(f"A step with no exchange takes {compute_ms:,.0f} ms, so tbf is at {mbit:,.0f} Mbit/s.\n")
    figures = race.run("ddp", "ddp-tuned", "ddp-psd", "psd", "psd-overlap")
    print_targets(
        speedup(figures, "psd-overlap", "ddp", 1.25)
        + speedup(figures, "psd-overlap", "ddp-tuned", None)
        + speedup(figures, "psd", "ddp", None)
        + speedup(figures, "ddp-psd", "ddp", None)
    )


def ddp_loopback(session: Session) -> None:
    """PyTorch in two processes of one host."""
    (host,) = session.network.hosts(1)
    host.sysctl("ipv4.tcp_congestion_control", "reno")
    figures = _Race(session, [host, host], 2).run("ddp", "ddp-tuned", "ddp-psd", "psd", "psd-tcp")
    print_targets(
        speedup(figures, "psd", "ddp", 1)
        + speedup(figures, "psd", "ddp-tuned", None)
        + speedup(figures, "psd-tcp", "ddp", 1)
        + speedup(figures, "ddp-psd", "ddp", None)
    )


def local_sgd(session: Session) -> None:
    """examples/cnn.py for 5 epochs on two hosts at 100 Mbit/s: sync mode, and --every 50."""

    def train(*flags: object) -> tuple[float, float, float]:
        hosts = session.network.pair(mbit=100)
        with contenders.scratch() as processes:
            servers, start = processes.shards(2, hosts=hosts).servers, time.monotonic()
            command = (sys.executable, ROOT / "libworker/examples/cnn.py", "--ps", servers, *flags)
            workers = [
                processes.start(*command, "--workers", 2, host=host, env={"OMP_NUM_THREADS": "1"})
                for host in hosts
            ]
            outputs = [worker.wait(timeout_s=contenders.DEADLINE_S).stdout for worker in workers]
            top1 = float(re.findall(r"top-1: (.*)%", outputs[0])[0])
            return top1, sum(host.sent_bytes() for host in hosts) / 1e6, time.monotonic() - start

    runs = {"sync": ("--epochs", 5), "every 50": ("--epochs", 5, "--every", 50)}
    rounds = [{name: train(*flags) for name, flags in runs.items()} for _ in range(session.rounds)]
    print_table(
        ["", "top-1, %", "MB on the link", "seconds"],
        [(name, *(f"{x:,.1f}" for x in run)) for each in rounds for name, run in each.items()],
    )
    sync, local = ([each[name] for each in rounds] for name in runs)
    lost = [a[0] - b[0] for a, b in zip(sync, local, strict=True)]
    saved = ratios([run[1] for run in sync], [run[1] for run in local])
    print_targets(
        [
            Target("points of top-1 lost", lost, at_most=1),
            Target("bytes of sync over local SGD's, the join included", saved),
        ]
    )

"""The exchange beside its peers: on loopback, on shaped links, and under emulated compute."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path

from bench import contenders
from bench.contenders import Job, Result
from bench.models import Model, emulated_resnet50
from bench.session import (
    Figures,
    Session,
    Target,
    print_figures,
    print_targets,
    ratios,
    speedup,
)
from harness import program

LOOPBACK_STEPS = {"resnet20": 500, "resnet50": 12, "vgg16": 12}
PUBLISHED_STEP_MS = 281
GOODPUT = 1448 / 1514  # of a full Ethernet frame with TCP timestamps


def loopback(session: Session) -> None:
    """Two workers and two shards on one host, beside the floor, Gloo and TensorFlow."""
    for name in session.models:
        job = session.local_job(Model.named(name), LOOPBACK_STEPS[name])
        figures = _loopback_figures(session, job)
        small = name == "resnet20"
        print_figures(f"{name}, {job.model.size_bytes / 1e6:.0f} MB: ms a step", figures)
        print_targets(
            speedup(figures, "psd-tcp", "floor-tcp", None if small else 0.9)
            + speedup(figures, "psd-tcp", "tensorflow", 15 if small else 3)
            + speedup(figures, "psd-tcp", "gloo", 1.5 if small else None)
            + speedup(figures, "psd-bf16", "gloo", None)
            + speedup(figures, "psd-shared", "gloo", 3)
            + speedup(figures, "psd-shared", "floor-shared", None)
            + [it for name in figures for it in speedup(figures, name, f"{name}, beside", None)]
        )


def _loopback_figures(session: Session, job: Job) -> Figures:
    short = dataclasses.replace(job, timed_steps=min(job.timed_steps, 50))
    ours: dict[str, Callable[[Job], Result]] = {
        "psd-tcp": contenders.psd,
        "psd-bf16": lambda job: contenders.psd(job, "--wire", "bf16"),
        "psd-shared": contenders.psd_shared,
    }

    def step_ms(name: str, build: Path) -> float:
        return ours[name](dataclasses.replace(job, build=build)).median_ms

    runs: dict[str, Callable[[], float]] = {
        **{name: functools.partial(step_ms, name, job.build) for name in ours},
        "floor-tcp": lambda: contenders.floor(job).median_ms,
        "gloo": lambda: contenders.gloo(job).median_ms,
        "floor-shared": lambda: contenders.floor(job, "--shared").median_ms,
    }
    if session.tensorflow:
        runs["tensorflow"] = lambda: contenders.tensorflow(short).median_ms
    runs = session.chosen(runs)
    if other := session.beside:
        runs |= {
            f"{it}, beside": functools.partial(step_ms, it, other) for it in ours if it in runs
        }
    return session.take_turns(runs)


def _on_gigabit(session: Session, job: Job, *wires: str) -> Figures:
    """In both layouts a link carries one model's bytes each way. "iperf3" is their time."""
    near, far = job.workers[:2]
    assert near and far
    runs = {
        "iperf3": lambda: job.model.size_bytes * 8e-3 / contenders.iperf3_mbit(near, far),
        "psd": lambda: contenders.psd_shared(job).median_ms,
        "gloo": lambda: contenders.gloo(job).median_ms,
    }

    def narrow_ms(wire: str) -> float:
        return contenders.psd_shared(job, "--wire", wire).median_ms

    runs |= {f"psd-{wire}": functools.partial(narrow_ms, wire) for wire in wires}
    figures = session.take_turns(session.chosen(runs))
    print_figures("resnet50: ms a step (iperf3: for its bytes, one way)", figures)
    return figures


def two_hosts(session: Session) -> None:
    """Two hosts at 1 Gbit/s, each with a shard and a worker."""
    hosts = session.network.pair(mbit=1000)
    job = session.job(Model.named("resnet50"), 5, hosts, hosts)
    figures = _on_gigabit(session, job, "bf16", "int8")
    print_targets(
        speedup(figures, "psd", "iperf3", 0.97)
        + speedup(figures, "psd", "gloo", None)
        + speedup(figures, "psd-bf16", "gloo", 1.9)
        + speedup(figures, "psd-int8", "gloo", 3.5)
    )


def eight_hosts(session: Session) -> None:
    """Four worker hosts and four shard hosts at 1 Gbit/s, and Gloo among the workers."""
    hosts = session.network.hosts(8, mbit=1000)
    job = session.job(Model.named("resnet50"), 5, hosts[:4], hosts[4:])
    figures = _on_gigabit(session, job)
    print_targets(speedup(figures, "psd", "iperf3", None) + speedup(figures, "psd", "gloo", 1.35))


def _emulated(session: Session, model: Model, mbit: float, goal: float) -> None:
    hosts = session.network.pair(mbit)
    job = session.job(model, 15, hosts, hosts)
    runs = {
        "iperf3": lambda: model.size_bytes * 8e-3 / contenders.iperf3_mbit(*hosts),
        "psd": lambda: contenders.psd_shared(job).mean_ms,
    }
    figures = session.take_turns(session.chosen(runs))
    print_figures(f"tbf at {mbit:,.0f} Mbit/s: ms a step (iperf3: for its bytes, one way)", figures)
    if "psd" in figures:
        efficiency = [PUBLISHED_STEP_MS / step_ms for step_ms in figures["psd"]]
        print_targets([Target("efficiency, with emulated compute", efficiency, goal)])


def scaling(session: Session) -> None:
    """Emulated compute: ResNet-50 at 281 ms a step, on two hosts at 10 Gbit/s."""
    _emulated(session, emulated_resnet50(PUBLISHED_STEP_MS), 10000, 0.98)


def scaling_slow(session: Session) -> None:
    """Emulated compute: the same, on a link where the bytes take 80% of a step."""
    model = emulated_resnet50(PUBLISHED_STEP_MS)
    _emulated(session, model, model.size_bytes * 8e-3 / (0.8 * PUBLISHED_STEP_MS) / GOODPUT, 0.95)


def slow_start(session: Session) -> None:
    """What restarting slow start costs at 1 Gbit/s, when the link idles 400 ms between steps."""

    def exchange_ms(restarts: int) -> float:
        hosts = session.network.pair(mbit=1000)
        for host in hosts:
            host.sysctl("ipv4.tcp_slow_start_after_idle", restarts)
            host.use_congestion_control("reno")  # BBR keeps its own rate, and ignores the setting
        job = session.job(Model.uniform(8, 1 << 18).pausing(400), 5, hosts, hosts)
        return contenders.psd_shared(job).median_ms - 400

    runs = {f"tcp_slow_start_after_idle={on}": functools.partial(exchange_ms, on) for on in (1, 0)}
    figures = session.take_turns(runs)
    print_figures("8 MB: ms an exchange", figures)
    print_targets([Target("time with it over time without", ratios(*figures.values()))])


def congestion(session: Session) -> None:
    """Each congestion control that the kernel has, on loopback and at 1 Gbit/s."""

    def step_ms(name: str, shaped: bool) -> float:
        hosts = session.network.pair(mbit=1000) if shaped else session.network.hosts(1) * 2
        for host in set(hosts):
            host.use_congestion_control(name)
        job = session.job(Model.named("resnet50"), 4 if shaped else 12, hosts, hosts)
        return (contenders.psd_shared if shaped else contenders.psd)(job).median_ms

    names = Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text().split()
    for shaped, where in ((False, "over loopback TCP"), (True, "on two hosts at 1 Gbit/s")):
        runs = {name: functools.partial(step_ms, name, shaped) for name in names}
        print_figures(f"resnet50 {where}: ms a step", session.take_turns(runs))


def sends(session: Session) -> None:
    """The CPU time of copying into a socket, of sendfile and of MSG_ZEROCOPY."""
    (host,) = session.network.hosts(1)
    copied = []

    def cost(way: str) -> float:
        with contenders.scratch() as processes:
            run = processes.run(program("tests/bench/sends"), "--way", way, host=host)
            report = json.loads(run.stdout)
        if way == "zerocopy":
            copied.append(report["copied_anyway"])
        return float(report["cpu_s_per_gb"])

    ways = ("copy", "sendfile", "zerocopy")
    figures = session.take_turns({way: functools.partial(cost, way) for way in ways})
    print_figures("sender and reader: CPU seconds a gigabyte", figures)
    print_targets([Target("share of MSG_ZEROCOPY that the kernel copied after all", copied)])

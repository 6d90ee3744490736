"""Links of 100 Mbit/s with a delay: a step against the link's limit, beside Gloo, and joining."""

import dataclasses
import functools
import itertools

from bench import contenders
from bench.models import Model
from bench.session import Session, Target, print_figures, print_targets, speedup
from harness import Host

MBIT = 100
ROUND_TRIPS_MS = (1, 20, 100)
PAUSE_MS = 1000  # several retransmission timeouts, after each of which Linux halves an idle window


def _pair(session: Session, round_trip_ms: float, control: str) -> list[Host]:
    hosts = session.network.pair(MBIT, round_trip_ms)
    for host in hosts:
        host.use_congestion_control(control)
    return hosts


def _exchange_ms(job: contenders.Job, pause_ms: float) -> float:
    return contenders.psd(job).median_ms - pause_ms


def _against_limit(session: Session, control: str) -> None:
    models = {"1 MB": (Model.named("resnet20"), 9), "20 MB": (Model.uniform(20, 250_000), 3)}
    targets = []
    for round_trip_ms in ROUND_TRIPS_MS:
        near, far = _pair(session, round_trip_ms, control)
        mbit = contenders.iperf3_mbit(near, far)
        for (size, (model, steps)), pause_ms in itertools.product(models.items(), (0, PAUSE_MS)):
            job = session.job(model.pausing(pause_ms), steps, [near], [far])
            limit_ms = model.size_bytes * 8e-3 / mbit + round_trip_ms
            name = f"{round_trip_ms} ms, {size}{', after a pause' if pause_ms else ''}"
            run = functools.partial(_exchange_ms, job, pause_ms)
            over = [ms / limit_ms for ms in session.take_turns({name: run})[name]]
            measure = f"{name}: over {limit_ms:,.0f} ms at {mbit:.1f} Mbit/s"
            targets.append(Target(measure, over, at_most=1.05))
    print_targets(targets)


def long_bbr(session: Session) -> None:
    """A worker and a shard 1, 20 and 100 ms apart with BBR: a step over its bytes and one trip."""
    _against_limit(session, "bbr")


def long_cubic(session: Session) -> None:
    """The same with CUBIC."""
    _against_limit(session, "cubic")


def long_4_hosts(session: Session) -> None:
    """ResNet-20 on four hosts 20 ms apart, each with a shard and a worker, beside Gloo."""
    hosts = session.network.hosts(8, MBIT, 20)
    beside = session.job(Model.named("resnet20"), 20, hosts[:4], hosts[:4])
    apart = dataclasses.replace(beside, shards=hosts[4:])
    runs = {
        "psd": lambda: contenders.psd_shared(beside).median_ms,
        "psd-bf16": lambda: contenders.psd_shared(beside, "--wire", "bf16").median_ms,
        "psd-apart": lambda: contenders.psd(apart).median_ms,
        "gloo": lambda: contenders.gloo(beside).median_ms,
    }
    for control in ("bbr", "cubic"):
        for host in hosts:
            host.use_congestion_control(control)
        figures = session.take_turns(session.chosen(runs))
        print_figures(f"{control}: ms a step (apart: the shards have four more hosts)", figures)
        print_targets(it for name in list(runs)[:-1] for it in speedup(figures, name, "gloo", 2))

"""Links of 100 Mbit/s with a delay: a step against the link's limit, beside Gloo, and joining."""

import dataclasses
import functools
import itertools
import signal
import sys
import time

from bench import contenders
from bench.models import Model
from bench.session import Figures, Session, Target, print_figures, print_targets, speedup
from harness import Host, Process

MBIT = 100
ROUND_TRIPS_MS = (1, 20, 100)
JOIN_TRIP_MS = 200  # so that the work at both ends counts for little
PAUSE_MS = 1000  # several retransmission timeouts, after each of which Linux halves an idle window


def _pair(session: Session, round_trip_ms: float, control: str) -> list[Host]:
    hosts = session.network.pair(MBIT, round_trip_ms)
    for host in hosts:
        host.use_congestion_control(control)
    return hosts


def _exchange_ms(job: contenders.Job, pause_ms: float) -> float:
    return contenders.psd(job).median_ms - pause_ms


def _against_limit(session: Session, control: str) -> None:
    models = {
        "100 KB": (Model.uniform(10, 2_500), 9),
        "1 MB": (Model.named("resnet20"), 9),
        "20 MB": (Model.uniform(20, 250_000), 7),
    }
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


def _trips(workers: list[Process], word: str) -> float:
    """Sets the workers off together. The round trips that the last one needs to say that word."""
    for worker in workers:
        worker.send(signal.SIGUSR1)
    return max(float(it.wait_for(rf"^{word} (\S+)")[1]) for it in workers) * 1e3 / JOIN_TRIP_MS


def _joins(near: Host, far: Host, count: int, momentum: float) -> dict[str, float]:
    """Each way that the values take costs one trip, and so does the token after a recovery."""
    with contenders.scratch() as processes:
        shards = processes.shards(2, hosts=[far, far])
        command = (sys.executable, "-m", "bench.join_worker", shards.servers, momentum, count)
        workers = [processes.start(*command, host=near) for _ in range(2 * count)]
        for worker in workers:
            worker.wait_for("^ready")
        founders, later = workers[:count], workers[count:]
        trips = {"start a job": _trips(founders, "joined") - 2}
        for worker in founders:
            worker.wait_for("^in a step")
        trips["join a running job"] = _trips(later, "joined") - 1
        for worker in later:
            worker.kill()
        shards.restart(1)
        time.sleep(JOIN_TRIP_MS / 1e3)  # until they have heard of it
        if momentum:
            return {"recover from a checkpoint": _trips(founders, "recovered") - 2}
        return trips | {"recover from a worker": _trips(founders, "recovered") - 3}


def long_joins(session: Session) -> None:
    """Round trips besides the values, with two shards and encryption, for 1 worker and for 8."""
    near, far = session.network.pair(round_trip_ms=JOIN_TRIP_MS)
    _joins(near, far, 1, 0)  # so that ARP has had its round trip
    figures: Figures = {}
    for _, count, momentum in itertools.product(range(session.rounds), (1, 8), (0, 0.9)):
        for name, trips in _joins(near, far, count, momentum).items():
            figures.setdefault(f"{name}, {count} at once", []).append(trips)
    print_targets(
        Target(name, [round(it) for it in trips], at_most=6) for name, trips in figures.items()
    )
    print_figures("not rounded", figures)

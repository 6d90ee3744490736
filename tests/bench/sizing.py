"""The formula of docs/sizing.md, beside what shaped links give."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Mapping
from pathlib import Path

from bench import contenders
from bench.exchange import GOODPUT
from bench.models import Model, emulated_resnet50
from bench.session import Session, number, print_table, summary
from harness import Network

MBIT = 100  # slow enough that two cores can be every host's network card
MODEL = Model.uniform(8, 1 << 17)


@dataclasses.dataclass(frozen=True)
class Cluster:
    workers: int
    shards: int
    beside: bool = False  # each shard is on a worker's host
    wire: str = "fp32"
    congestion: str = "cubic"
    model: Model = MODEL

    def __str__(self) -> str:
        return f"W={self.workers}, S={self.shards}, {self.wire}, {self.congestion}"

    @property
    def compute_ms(self) -> float:
        return sum(map(sum, self.model.times_ns.values())) / 1e6

    @property
    def exchange_ms(self) -> float:
        size = self.model.size_bytes
        chunk = min(max(2 ** math.ceil(math.log2(size / 64)), 16 << 10), 512 << 10)
        shares = self.workers + self.shards - 2 if self.beside else max(self.workers, self.shards)
        wire_bits = 4 if self.wire == "bf16" else 8
        return shares * (size / self.shards + chunk) * wire_bits * 1e-3 / (MBIT * GOODPUT)


def _step_ms(session: Session, cluster: Cluster) -> float:
    with Network() as network:
        hosts = network.hosts(cluster.workers + (0 if cluster.beside else cluster.shards), MBIT)
        for host in hosts:
            host.use_congestion_control(cluster.congestion)
        job = session.job(cluster.model, 8, hosts[: cluster.workers], hosts[-cluster.shards :])
        return contenders.psd_shared(job, "--wire", cluster.wire).mean_ms


def _compare(session: Session, title: str, clusters: Mapping[str, Cluster]) -> None:
    figures = session.take_turns(
        {name: functools.partial(_step_ms, session, each) for name, each in clusters.items()}
    )
    rows = []
    for name, cluster in clusters.items():
        predicted = max(cluster.compute_ms, cluster.exchange_ms)
        ratio = statistics.median(figures[name]) / predicted
        rows.append((name, number(predicted), summary(figures[name]), f"{ratio:.2f}"))
    print_table([title, "formula", "measured", "ratio"], rows)


def sizing(session: Session) -> None:
    """The formula of docs/sizing.md at 100 Mbit/s, with shards on hosts of their own."""
    sizes = ((2, 1), (2, 4), (4, 2), (4, 4), (8, 4), (8, 8), (16, 4))
    clusters = [*(Cluster(*size) for size in sizes), Cluster(4, 2, wire="bf16")]
    _compare(session, "4 MiB: ms a step", {str(each): each for each in clusters})


def sizing_beside(session: Session) -> None:
    """The same with shards on the workers' hosts, and with BBR where the kernel has it."""
    clusters = [Cluster(*size, beside=True) for size in ((2, 2), (4, 2), (4, 4), (8, 8))]
    if "bbr" in Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text().split():
        clusters.append(Cluster(8, 8, beside=True, congestion="bbr"))
    _compare(session, "4 MiB: ms a step", {str(each): each for each in clusters})


def sizing_overlap(session: Session) -> None:
    """Emulated compute: the formula again, where compute takes from half to twice the exchange."""
    shapes = Model.named("resnet50").shapes
    small = Model({name: (math.prod(shape) // 24,) for name, shape in shapes.items()})
    idle, clusters = Cluster(4, 2, model=small), {}
    for times in (0.5, 1, 1.5, 2):
        model = Model(small.shapes, emulated_resnet50(times * idle.exchange_ms).times_ns)
        clusters[f"compute is {times:g} x the exchange"] = dataclasses.replace(idle, model=model)
    _compare(session, f"resnet50 at 1/24 of its bytes, {idle}: ms a step", clusters)

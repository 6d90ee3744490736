"""torch.distributed's all_reduce on the back end "psd", beside Gloo."""

import functools
import sys
from collections.abc import Sequence

from bench import contenders
from bench.session import Figures, Session, print_figures, print_targets, speedup
from harness import Host

LARGE_BYTES = 100_000_000
_VARIABLES = {
    "gloo": {},
    "psd": {},
    "psd-bf16": {"PSD_WIRE": "bf16"},
    "psd-int8": {"PSD_WIRE": "int8"},
}


def _median_ms(
    name: str, ranks: Sequence[Host], shards: Sequence[Host], size_bytes: int, steps: int
) -> float:
    """Without hosts for them, the ranks start their own shards, as under torchrun."""
    backend = name.partition("-")[0]
    with contenders.scratch() as processes:
        env = {
            "MASTER_ADDR": ranks[0].address,
            "MASTER_PORT": "29500",
            "WORLD_SIZE": str(len(ranks)),
            "GLOO_SOCKET_IFNAME": "lo" if len(set(ranks)) == 1 else "eth0",
            **_VARIABLES[name],
        }
        if shards and backend == "psd":
            env["PSD_PS"] = processes.shards(len(shards), hosts=shards).servers
        flags = (
            "--backend",
            backend,
            "--bytes",
            size_bytes,
            "--steps",
            contenders.UNTIMED_STEPS + steps,
        )
        started = [
            processes.start(
                sys.executable,
                "-m",
                "bench.all_reduce_worker",
                *flags,
                host=host,
                env={**env, "RANK": str(rank)},
            )
            for rank, host in enumerate(ranks)
        ]
        return contenders.collect(started).median_ms


def _race(
    session: Session,
    names: Sequence[str],
    ranks: Sequence[Host],
    shards: Sequence[Host],
    size_bytes: int,
    steps: int,
) -> Figures:
    runs = {
        name: functools.partial(_median_ms, name, ranks, shards, size_bytes, session.steps or steps)
        for name in names
    }
    figures = session.take_turns(session.chosen(runs))
    print_figures(f"{size_bytes:,} bytes, {len(ranks)} ranks: ms a call", figures)
    return figures


def all_reduce(session: Session) -> None:
    """All-reduce of 100 MB and of 4 bytes, between two ranks of one host."""
    (host,) = session.network.hosts(1)
    host.sysctl("ipv4.tcp_congestion_control", "reno")
    for size_bytes, steps, goal in [(LARGE_BYTES, 30, 3), (4, 3000, 1)]:
        figures = _race(session, ["gloo", "psd"], [host] * 2, [], size_bytes, steps)
        print_targets(speedup(figures, "psd", "gloo", goal))


def all_reduce_2_hosts(session: Session) -> None:
    """The same between two hosts at 1 Gbit/s."""
    hosts = session.network.pair(mbit=1000)
    figures = _race(session, ["gloo", "psd", "psd-bf16", "psd-int8"], hosts, [], LARGE_BYTES, 5)
    print_targets(
        speedup(figures, "psd", "gloo", 1)
        + speedup(figures, "psd-bf16", "gloo", 1.9)
        + speedup(figures, "psd-int8", "gloo", 3.5)
    )
    print_targets(speedup(_race(session, ["gloo", "psd"], hosts, [], 4, 3000), "psd", "gloo", 1))


def all_reduce_8_hosts(session: Session) -> None:
    """100 MB among four hosts at 1 Gbit/s, with four more for shards."""
    hosts = session.network.hosts(8, mbit=1000)
    figures = _race(session, ["gloo", "psd"], hosts[:4], hosts[4:], LARGE_BYTES, 5)
    print_targets(speedup(figures, "psd", "gloo", 1.35))

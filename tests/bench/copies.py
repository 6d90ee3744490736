"""What --copies 2 costs an exchange, in time and in the shards' memory."""

import dataclasses
import functools
from collections.abc import Sequence

from bench import contenders
from bench.models import Model
from bench.session import Figures, Session, Target, print_figures, print_targets, ratios
from harness import Host


def _compare(
    session: Session, workers: Sequence[Host], shards: Sequence[Host], goal: float | None
) -> None:
    job = session.job(Model.named("resnet50"), 5, workers, shards)
    memory: Figures = {"1 copy": [], "2 copies": []}

    def run(name: str) -> float:
        flags = (*job.psd_flags, "--copies", name[0])
        result = contenders.psd_shared(dataclasses.replace(job, psd_flags=flags, weighs=True))
        memory[name].append(result.shard_bytes / 1e6)
        return result.median_ms

    figures = session.take_turns({name: functools.partial(run, name) for name in memory})
    print_figures("ms a step", figures)
    print_figures("MB of all shards' own memory", memory)
    print_targets(
        [
            Target(
                "time with copies, over none",
                ratios(figures["2 copies"], figures["1 copy"]),
                None,
                goal,
            )
        ]
    )


def copies_2_hosts(session: Session) -> None:
    """Two hosts at 1 Gbit/s, each with a shard and a worker, with copies and without."""
    hosts = session.network.pair(mbit=1000)
    _compare(session, hosts, hosts, 1.05)


def copies_4_hosts(session: Session) -> None:
    """The same on four hosts."""
    hosts = session.network.hosts(4, mbit=1000)
    _compare(session, hosts, hosts, 1.05)


def copies_apart(session: Session) -> None:
    """Two worker hosts and two shard hosts at 1 Gbit/s, with copies and without."""
    hosts = session.network.hosts(4, mbit=1000)
    _compare(session, hosts[:2], hosts[2:], None)

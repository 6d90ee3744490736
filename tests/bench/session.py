"""What the cases share: the user's choices, rounds taken in turns, and Markdown tables."""

import dataclasses
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from bench.contenders import Job
from bench.models import Model
from harness import Host, Network

Figures = dict[str, list[float]]  # one figure a round, by contender


@dataclasses.dataclass
class Session:
    network: Network
    rounds: int
    steps: int | None
    only: Sequence[str]
    models: Sequence[str]
    tensorflow: bool
    psd_flags: Sequence[str]
    beside: Path | None = None

    def job(self, model: Model, steps: int, workers: Sequence[Host], shards: Sequence[Host]) -> Job:
        return Job(model, self.steps or steps, workers, shards, self.psd_flags)

    def local_job(self, model: Model, steps: int, workers: int = 2, shards: int = 2) -> Job:
        """On the loopback of a new host, where every contender gets Reno, the fastest there."""
        (host,) = self.network.hosts(1)
        host.sysctl("ipv4.tcp_congestion_control", "reno")
        return self.job(model, steps, [host] * workers, [host] * shards)

    def chosen(self, runs: Mapping[str, Callable[[], float]]) -> dict[str, Callable[[], float]]:
        return {name: run for name, run in runs.items() if not self.only or name in self.only}

    def take_turns(self, runs: Mapping[str, Callable[[], float]]) -> Figures:
        """Each round runs each contender once, and starts with the next one."""
        figures: Figures = {name: [] for name in runs}
        names = list(runs)
        for turn in range(self.rounds):
            for place in range(len(names)):
                name = names[(turn + place) % len(names)]
                figures[name].append(runs[name]())
                print(f"  round {turn + 1}, {name}: {number(figures[name][-1])}", file=sys.stderr)
        return figures


def number(value: float) -> str:
    """Three significant digits, or more before the point."""
    return f"{value:,.0f}" if value >= 999.5 else f"{value:#.3g}".rstrip(".")


def summary(values: Sequence[float]) -> str:
    """The median, and the range of several rounds."""
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(statistics.median(values)) + spread


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round, so that a slow spell of the machine touches both sides."""
    return [a / b for a, b in zip(above, below, strict=True)]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, *rows]
    if len(lines) == 1:
        return
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    print(flush=True)


def print_figures(title: str, figures: Figures) -> None:
    print_table([title, "measured"], [(name, summary(each)) for name, each in figures.items()])


@dataclasses.dataclass(frozen=True)
class Target:
    measure: str
    values: Sequence[float]
    at_least: float | None = None
    at_most: float | None = None

    def row(self) -> tuple[str, ...]:
        value = statistics.median(self.values)
        goal, met = "", None
        if self.at_least is not None:
            goal, met = f"{self.at_least:g} or more", value >= self.at_least
        if self.at_most is not None:
            goal, met = f"{self.at_most:g} or less", value <= self.at_most
        verdict = "" if met is None else "met" if met else "MISSED"
        return self.measure, summary(self.values), goal, verdict


def speedup(figures: Figures, ours: str, theirs: str, goal: float | None) -> list[Target]:
    """A target for two rows of times, or none if either was left out."""
    if ours not in figures or theirs not in figures:
        return []
    return [Target(f"{ours}: speed over {theirs}", ratios(figures[theirs], figures[ours]), goal)]


def print_targets(targets: Iterable[Target]) -> None:
    print_table(["measure", "measured", "target", ""], [target.row() for target in targets])

"""From runs to figures, and from figures to the series that tables and plots show."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from libworker.sweep._store import Cell, Run, Sweep

EMULATED = "emulated compute"
AXES = {"batch_size": "batch size", "workers": "workers", "shards": "shards"}


@dataclass
class Point:
    cell: Cell
    good: list[Run]
    failed: list[Run]
    samples_per_s: float | None  # the median
    speed_up: float | None = None
    efficiency: float | None = None

    @property
    def emulated(self) -> bool:
        return any(run.emulated for run in self.good)


def points_of(sweep: Sweep) -> list[Point]:
    """Speed-up counts from the best cell with the fewest workers and the same mode and batch."""
    points = []
    for cell in sweep.grid.cells():
        runs = sweep.runs_of(cell)
        good = [run for run in runs if not run.failure]
        rate = statistics.median(run.samples_per_s for run in good) if good else None
        points.append(Point(cell, good, [run for run in runs if run.failure], rate))
    fewest = min(sweep.grid.workers)
    bases: dict[tuple[str, int], float] = {}
    for point in points:
        kind = point.cell.mode, point.cell.batch_size
        if point.cell.workers == fewest:
            bases[kind] = max(bases.get(kind, 0), point.samples_per_s or 0)
    for point in points:
        base = bases[point.cell.mode, point.cell.batch_size]
        if base and point.samples_per_s:
            point.speed_up = point.samples_per_s / base
            point.efficiency = point.speed_up * fewest / point.cell.workers
    return points


@dataclass
class Series:
    """The points of one sweep that differ only along one axis."""

    sweep: Sweep
    settings: str  # the values of the other axes
    points: dict[int, Point]

    @property
    def emulated(self) -> bool:
        return any(point.emulated for point in self.points.values())


def describe(cell: Cell, without: str = "") -> str:
    parts = {
        "mode": cell.mode,
        "batch_size": f"batch {cell.batch_size}" if cell.batch_size else "",
        "workers": counted(cell.workers, "worker"),
        "shards": counted(cell.shards, "shard") if cell.shards else "a shard per worker",
    }
    return ", ".join(text for axis, text in parts.items() if text and axis != without)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def series_along(axis: str, sweeps: Sequence[Sweep]) -> list[Series]:
    """Those of equal settings follow each other. None if the axis has only one value."""
    found: dict[str, dict[int, Series]] = {}
    for index, sweep in enumerate(sweeps):
        for point in points_of(sweep):
            settings = describe(point.cell, without=axis)
            series = found.setdefault(settings, {}).setdefault(index, Series(sweep, settings, {}))
            series.points[getattr(point.cell.job, axis)] = point
    every = [series for group in found.values() for series in group.values()]
    varies = any(len(series.points) > 1 for series in every)
    return every if varies or axis == "workers" else []


def title_of(axis: str, series: Sequence[Series]) -> str:
    emulated = [one.emulated for one in series if any(x.good for x in one.points.values())]
    note = "" if not any(emulated) else EMULATED if all(emulated) else f"partly {EMULATED}"
    return f"Throughput by {AXES[axis]}" + (f" ({note})" if note else "")

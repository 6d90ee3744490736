"""A sweep's folder: what was asked, and every run so far, in results.json."""

import itertools
import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 1
RESULTS = "results.json"

# Values of an axis that stand for no number.
OWN_BATCH_SIZE = 0
OWN_MODE = ""
SHARD_PER_WORKER = 0


class SweepError(Exception):
    """One sentence for the user."""


class Cell(NamedTuple):
    mode: str
    batch_size: int
    shards: int
    workers: int

    @property
    def shard_count(self) -> int:
        return self.shards or self.workers

    @property
    def job(self) -> "Cell":
        """Equal for cells that start the same processes."""
        return self._replace(shards=self.shard_count)


@dataclass
class Grid:
    modes: list[str]
    batch_sizes: list[int]
    shards: list[int]
    workers: list[int]
    repeats: int

    def cells(self) -> list[Cell]:
        axes = (self.modes, self.batch_sizes, self.shards, self.workers)
        return [Cell(*values) for values in itertools.product(*axes)]


@dataclass
class Setup:
    """All that decides a result, beside its cell. Runs of different setups never share a folder."""

    command: list[str]
    launcher: list[str]
    apart: bool
    steps: int
    environment: dict[str, str]
    files: dict[str, str]  # checksums of the program, its scripts, psd and the list of hosts
    machine: str  # empty under a scheduler, whose hosts we do not see


@dataclass
class Run:
    job: Cell
    repeat: int
    samples_per_s: float = 0
    failure: str = ""
    hosts: int = 0
    bounded_by: str = ""  # the trainer's closing sentence
    header: dict[str, str] = field(default_factory=dict)  # the Name: value lines of its log

    @property
    def emulated(self) -> bool:
        return "emulated" in self.header.get("Devices", "").lower()


@dataclass
class Sweep:
    label: str
    setup: Setup
    grid: Grid
    runs: list[Run]

    def runs_of(self, cell: Cell) -> list[Run]:
        return [run for run in self.runs if run.job == cell.job and run.repeat < self.grid.repeats]

    def record(self, run: Run) -> None:
        self.runs = [old for old in self.runs if (old.job, old.repeat) != (run.job, run.repeat)]
        self.runs.append(run)


def write_file(path: Path, text: str) -> None:
    """Readers see the old file or the new one, whatever happens."""
    temporary = path.with_name(f".{path.name}.new")
    with temporary.open("w", encoding="utf-8", errors="replace", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def save(sweep: Sweep, folder: Path) -> None:
    runs = [{**asdict(run), "job": run.job._asdict()} for run in sweep.runs]
    stored = {"format": FORMAT, **asdict(sweep), "runs": runs}
    write_file(folder / RESULTS, json.dumps(stored, indent=1) + "\n")


def _fits(value: Any, kind: Any) -> bool:
    """Whether a value from JSON has the type that a field is annotated with."""
    parts = getattr(kind, "__args__", ())
    if parts:
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, kind.__origin__) and all(_fits(x, parts[-1]) for x in items)
    if kind in (int, float):
        return isinstance(value, int | kind) and math.isfinite(value) and value >= 0
    fields = getattr(kind, "__annotations__", {})
    return isinstance(value, kind) and all(_fits(getattr(value, x), fields[x]) for x in fields)


def load(folder: Path) -> Sweep:
    path = folder if folder.is_file() else folder / RESULTS
    damaged = f"{path} is damaged, or not from pssweep; move it aside, or name another folder"
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise SweepError(
                f"{path} has format {stored['format']!r}, and this pssweep reads {FORMAT}; "
                "upgrade it, or name another folder"
            )
        runs = [Run(**{**run, "job": Cell(**run["job"])}) for run in stored["runs"]]
        sweep = Sweep(stored["label"], Setup(**stored["setup"]), Grid(**stored["grid"]), runs)
        if not _fits(sweep, Sweep) or not sweep.grid.cells() or 0 in sweep.grid.workers:
            raise SweepError(damaged)
    except FileNotFoundError:
        raise SweepError(f"there is no {path}; name a folder that pssweep run has filled") from None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise SweepError(damaged) from None
    return sweep

"""The command line."""

import argparse
import difflib
import logging
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

from libworker import version
from libworker.sweep import _report, _run, _store
from libworker.sweep._figures import points_of
from libworker.sweep._store import OWN_BATCH_SIZE, OWN_MODE, SHARD_PER_WORKER, Grid, SweepError

_log = logging.getLogger("pssweep")
T = TypeVar("T", int, str)

_MAX_RUNS = 10_000
_USAGE = """pssweep run FOLDER [FLAGS] -- PROGRAM [ARGUMENTS]
       pssweep report FOLDER
       pssweep compare FOLDER FOLDER... --out FOLDER"""
_SUMMARY = """Runs a grid of jobs through psrun, and writes tables and plots of how they scale.

  run      run the cells that FOLDER lacks, and write its report. Repeat it to resume
  report   write the report again
  compare  set several sweeps side by side

PROGRAM is worker, or anything that takes the same flags and prints "total images/sec: N"."""
_EXAMPLES = """examples:
  pssweep run here --workers 1,2 --batch-sizes 32,64 --steps 20 -- worker --model resnet20
  pssweep run there --workers 1,2,4,8 --shards 1,workers --launcher srun -- worker
  pssweep compare here there --out both"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"pssweep: {message} (see pssweep --help)\n")


def _whole(most: int, **words: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text in words:
            return words[text]
        if not (text.isascii() and text.isdigit() and 1 <= int(text) <= most):
            others = "".join(f" or '{word}'" for word in words)
            raise argparse.ArgumentTypeError(f"{text!r} is no number from 1 to {most}{others}")
        return int(text)

    return parse


def _mode(text: str) -> str:
    if text not in ("sync", "async"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither sync nor async")
    return text


def _list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))


def _launcher(text: str) -> list[str]:
    try:
        words = [] if text == "local" else shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None
    if words and _run.TASKS not in text:
        if Path(words[0]).name.partition(".")[0] not in _run.SCHEDULERS:
            raise argparse.ArgumentTypeError(
                f"{words[0]!r} is not local, mpirun or srun, so put {_run.TASKS} where it takes "
                "the number of tasks"
            )
        if {"-n", "-np", "--np", "--ntasks"} & {word.partition("=")[0] for word in words}:
            raise argparse.ArgumentTypeError("leave out the number of tasks, which the grid sets")
    return words


def _parser() -> _Parser:
    parser = _Parser(
        "pssweep", _USAGE, _SUMMARY, _EXAMPLES, [], argparse.RawDescriptionHelpFormatter
    )
    parser.allow_abbrev = False
    add = parser.add_argument
    add("words", nargs="*", type=Path, help=argparse.SUPPRESS)
    add("--out", metavar="FOLDER", type=Path, help="compare: where the report goes")
    add("--log-level", choices=("error", "warning", "info", "debug"), default="info")
    add("--version", action="store_true", help="print the version")
    add = parser.add_argument_group("flags of run").add_argument
    shards = _whole(1024, workers=SHARD_PER_WORKER)
    for flag, parse, default, text in (
        ("--workers", _whole(4096), 1, "such as 1,2,4 (default 1)"),
        ("--shards", shards, SHARD_PER_WORKER, "numbers, or 'workers' for as many (the default)"),
        ("--batch-sizes", _whole(2**31), OWN_BATCH_SIZE, "of a device (default: the program's)"),
    ):
        add(flag, metavar="LIST", type=_list_of(parse), default=[default], help=text)
    modes = "sync, async or both (default: the program's)"
    add("--modes", metavar="LIST", type=_list_of(_mode), default=[OWN_MODE], help=modes)
    for flag, default, text in (
        ("--steps", 0, "timed steps of each worker (default: the program's length)"),
        ("--repeats", 1, "runs of each cell, of which the median counts (default 1)"),
        ("--limit-secs", 3600, "a run that takes longer has failed (default 3600)"),
    ):
        add(flag, metavar="N", type=_whole(10**6), default=default, help=text)
    launcher = "local (the default), or mpirun or srun with their own flags, in quotes"
    add("--launcher", metavar="COMMAND", type=_launcher, default=[], help=launcher)
    add("--apart", action="store_true", help="ask the launcher for a task for each shard, too")
    add("--label", metavar="TEXT", help="names the sweep in reports (default: its folder's name)")
    return parser


def _unknown(what: str, word: str, names: Sequence[str]) -> str:
    near = difflib.get_close_matches(word, names, 1)
    return f"unknown {what} {word}" + (f"; did you mean {near[0]}?" if near else "")


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _parser()
    split = words.index("--") if "--" in words else len(words)
    asked, rest = parser.parse_known_intermixed_args(words[:split])
    if asked.version:
        print(f"pssweep {version()}")
        parser.exit()
    if rest:
        flags = [f"--{name.replace('_', '-')}" for name in vars(asked) if name != "words"]
        text = _unknown("flag", rest[0].partition("=")[0], flags)
        parser.error(text if split < len(words) else f"{text} (a program's flags go after --)")
    if not asked.words:
        parser.error("name a command: run, report or compare")
    run_only = [
        f"--{name.replace('_', '-')}"
        for name, value in vars(asked).items()
        if name not in ("words", "out", "log_level") and value != parser.get_default(name)
    ] + words[split : split + 1]
    asked.verb, asked.folders, asked.program = (
        str(asked.words[0]),
        asked.words[1:],
        words[split + 1 :],
    )
    asked.grid = Grid(asked.modes, asked.batch_sizes, asked.shards, asked.workers, asked.repeats)
    runs = asked.repeats * len(asked.modes) * len(asked.batch_sizes)
    runs *= len(asked.shards) * len(asked.workers)
    verbs, one_folder = ("run", "report", "compare"), len(asked.folders) == 1
    for wrong, text in (
        (asked.verb not in verbs, _unknown("command", asked.verb, verbs)),
        (
            asked.verb == "run" and not asked.program,
            "name the program after --, such as: -- worker",
        ),
        (asked.verb != "compare" and not one_folder, f"{asked.verb} takes one folder"),
        (asked.verb == "compare" and len(asked.folders) < 2, "compare takes two folders or more"),
        ((asked.verb == "compare") != bool(asked.out), "compare, and only that, takes --out"),
        (asked.verb != "run" and run_only, f"only run takes {', '.join(run_only)}"),
        (asked.apart and not asked.launcher, "--apart needs --launcher mpirun or srun"),
        (runs > _MAX_RUNS, f"this grid has {runs} runs, and the limit is {_MAX_RUNS}"),
    ):
        if wrong:
            parser.error(text)
    return asked


def _write_report(sweeps: Sequence[_store.Sweep], folder: Path) -> None:
    text = _report.write(sweeps, folder)
    _log.info("the report is %s", folder / "report.html")
    sys.stdout.buffer.write(text.encode(errors="replace"))


def _sweep(asked: argparse.Namespace) -> int:
    setup = _run.describe(asked.program, asked.launcher, asked.apart, asked.steps)
    with _run.opened(asked.folders[0], asked.label, setup, asked.grid) as sweep:
        try:
            _run.run_missing(sweep, asked.folders[0], asked.limit_secs)
        except KeyboardInterrupt:
            _log.warning("interrupted; the same command goes on from here")
            raise
        _write_report([sweep], asked.folders[0])
    if any(point.failed for point in points_of(sweep)):
        raise SweepError("some runs failed; the same command tries them again")
    return 0


def _compare(folders: Sequence[Path], out: Path) -> None:
    if (out / _store.RESULTS).exists():
        raise SweepError(
            f"{out} holds a sweep, whose report would be lost; give --out a new folder"
        )
    sweeps = [_store.load(folder) for folder in folders]
    if len({sweep.label for sweep in sweeps}) < len(sweeps):
        for sweep, folder in zip(sweeps, folders, strict=True):
            sweep.label += f" ({folder})"
    _write_report(sweeps, out)


def main() -> int:
    asked = _parse(sys.argv[1:])
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s", datefmt="%H:%M:%S")
    _log.setLevel(asked.log_level.upper())
    stopped_by = signal.SIGINT.value

    def stop(number: int, _: object) -> None:
        nonlocal stopped_by
        stopped_by = number
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)
    if not _report.can_plot():
        _log.warning("there will be no plots; pip install matplotlib, then run pssweep report")
    try:
        if asked.verb == "run":
            return _sweep(asked)
        if asked.verb == "report":
            folder = asked.folders[0]
            _write_report([_store.load(folder)], folder.parent if folder.is_file() else folder)
        else:
            _compare(asked.folders, asked.out)
    except (SweepError, OSError) as error:
        _log.error("error: %s", error)
        return 1
    except KeyboardInterrupt:
        return 128 + stopped_by
    return 0

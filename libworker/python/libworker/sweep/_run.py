"""Running the cells of a grid that have no result yet."""

import contextlib
import ctypes
import fcntl
import hashlib
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from libworker.sweep import _store
from libworker.sweep._store import Cell, Grid, Run, Setup, Sweep, SweepError

_log = logging.getLogger("pssweep")

SCHEDULERS = ("mpirun", "mpiexec", "srun")
TASKS = "{tasks}"
_STOP_S = 30
_PR_SET_PDEATHSIG = 1
_HOST_FILE_FLAG = re.compile(r"(?:^|\0)(?:--?(?:host|machine|node|rank)file|-F)[=\0]([^\0]+)")
_HEADER = ("Model", "Dataset", "Batch size", "Devices")

# Cells keep no checkpoints. They would take time, and push real jobs' out of the state folder.
_WITHHELD = ("PSD_CHECKPOINT_DIR", "PSD_CHECKPOINT_STEPS", "PSD_CHECKPOINT_SECS", "PSD_LOG_LEVEL")


def find_psrun() -> str:
    beside = Path(sys.argv[0]).resolve().with_name("psrun")
    found = shutil.which(beside) or shutil.which("psrun")
    if not found:
        raise SweepError("psrun is neither beside pssweep nor on PATH; see docs/install.md")
    return str(Path(found).absolute())


def this_machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else os.uname().machine}"


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _WITHHELD}


def describe(command: list[str], launcher: list[str], apart: bool, steps: int) -> Setup:
    """Raises unless the programs exist. Under a scheduler, only other hosts may have `command`."""
    ours = Path(find_psrun()).resolve().parent
    program = shutil.which(command[0]) or shutil.which(ours / command[0])
    if launcher and not shutil.which(launcher[0]):
        raise SweepError(f"cannot find the launcher {launcher[0]}; check --launcher and PATH")
    if not launcher and not program:
        advice = "check its name and PATH"
        if command[0] == "worker":
            advice = "pip does not install the trainer, but meson and the Debian package do"
        raise SweepError(f"cannot find the program {command[0]}; {advice}")
    paths = {word: word for word in command[1:] if word.endswith((".py", ".sh"))}
    paths |= {word: word for word in _HOST_FILE_FLAG.findall("\0".join(launcher))}
    paths["psd"] = shutil.which(ours / "psd") or shutil.which("psd") or ""
    files = {}
    for word, path in {**paths, command[0]: program or ""}.items():
        with contextlib.suppress(OSError), Path(path).open("rb") as file:
            files[word] = hashlib.file_digest(file, "sha256").hexdigest()
    telling = re.compile(r"PSD_(?!.*_(PORT|HOST)(_|$)|PORT)|OMP_NUM_THREADS|CUDA_VISIBLE_DEVICES")
    variables = {name: value for name, value in _environment().items() if telling.match(name)}
    return Setup(
        command, launcher, apart, steps, variables, files, "" if launcher else this_machine()
    )


@contextlib.contextmanager
def opened(folder: Path, label: str | None, setup: Setup, grid: Grid) -> Iterator[Sweep]:
    """The folder's sweep with this grid, locked against a second pssweep."""
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SweepError(f"another pssweep is running in {folder}; wait for it") from None
        except OSError:
            _log.debug("%s has no locks", folder)
        sweep = Sweep(label or folder.resolve().name, setup, grid, [])
        if (folder / _store.RESULTS).exists():
            old = _store.load(folder)
            _check_same(folder, old, setup)
            sweep.label = label or old.label
            sweep.runs = old.runs if old.setup == setup else []
        _store.save(sweep, folder)
        yield sweep


def _check_same(folder: Path, old: Sweep, setup: Setup) -> None:
    if all(run.failure for run in old.runs):
        return
    for name, was in asdict(old.setup).items():
        if was != (now := getattr(setup, name)):
            change = f"{name} was {was!r}, and is now {now!r}"
            if name == "files":
                changed = (x for x in {**was, **now} if was.get(x) != now.get(x))
                change = f"{', '.join(changed)} has changed"
            raise SweepError(f"{folder} holds another sweep: its {change}. Name a new folder")


def command_of(setup: Setup, job: Cell) -> list[str]:
    tasks = str(job.workers + (job.shards if setup.apart else 0))
    launcher = [word.replace(TASKS, tasks) for word in setup.launcher]
    if launcher and launcher == setup.launcher:
        launcher[1:1] = ["-n", tasks]
    flags = ["--batch-size", str(job.batch_size)] if job.batch_size else []
    flags += ["--mode", job.mode] if job.mode else []
    if setup.steps:
        typed = re.findall(r"--mode[ =](\w+)", " ".join([*setup.command, *flags]))
        mode = typed[-1] if typed else setup.environment.get("PSD_MODE")
        each = job.workers if mode == "async" else 1  # there, a step is one worker's batch
        untimed = max(2, setup.steps // 10)
        flags += ["--untimed-steps", str(untimed * each)]
        flags += ["--steps", str((untimed + setup.steps) * each)]
    psrun = [find_psrun(), "--workers", str(job.workers), "--shards", str(job.shards)]
    psrun += ["--checkpoint-dir", "none", "--"]
    return [*launcher, *psrun, *setup.command, *flags]


def _execute(command: Sequence[str], log: Path, limit_s: float) -> int | None:
    """The exit status, or None if time ran out. The job never outlives this process."""
    prctl = ctypes.CDLL(None).prctl
    with log.open("wb") as output:
        output.write(os.fsencode(f"$ {shlex.join(command)}\n"))
        output.flush()
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=_environment(),
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),  # noqa: PLW1509
        )
    try:
        return child.wait(limit_s)
    except subprocess.TimeoutExpired:
        return None
    finally:
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_S)
        child.kill()


def read_log(run: Run, text: str, status: int) -> None:
    """Fills in the run from its output, in which a launcher may have tagged the lines."""
    text = text.partition("\n")[2]
    start = r"^(?:\[[^\]\n]*\](?:<stdout>:| )| *\d+: )*"
    for name in _HEADER:
        if found := re.search(rf"{start}{name}: +(.*)", text, re.MULTILINE):
            run.header[name] = found[1].strip()
    if found := re.search(r"psrun: starting .* on (\d+) host", text):
        run.hosts = int(found[1])
    if found := re.search(rf"{start}bounded by (.*)", text, re.MULTILINE):
        run.bounded_by = found[1].strip()
    totals = re.findall(
        rf"{start}total (?:images|samples)/sec: (\d+\.?\d*)\s*$", text, re.MULTILINE
    )
    if status != 0:
        cause = re.search(r"(?:\berror|Error): (.*)|(\S+: .*) \(see \S+ --help\)", text)
        run.failure = f"exit status {status}" + (
            f": {cause[cause.lastindex or 0]}" if cause else ""
        )
    elif not totals or float(totals[0]) == 0:
        run.failure = "it printed no line 'total images/sec: N'"
    elif "Workers came or went" in text:
        run.failure = "workers came or went during the timed steps"
    else:
        run.samples_per_s = float(totals[0])


def log_name(job: Cell, repeat: int) -> str:
    parts = [job.mode, f"batch{job.batch_size}" if job.batch_size else ""]
    parts += [f"workers{job.workers}", f"shards{job.shards}", f"run{repeat + 1}"]
    return f"logs/{'-'.join(filter(None, parts))}.log"


def run_missing(sweep: Sweep, folder: Path, limit_s: float) -> None:
    """Saves after each run. Repeats go round the grid, so that a slow hour spoils no one cell."""
    jobs = dict.fromkeys(cell.job for cell in sweep.grid.cells())
    wanted = [(job, repeat) for repeat in range(sweep.grid.repeats) for job in jobs]
    done = {(run.job, run.repeat) for run in sweep.runs if not run.failure}
    missing = [pair for pair in wanted if pair not in done]
    if len(missing) < len(wanted):
        _log.info("%d of %d runs are done already", len(wanted) - len(missing), len(wanted))
    for number, (job, repeat) in enumerate(missing, 1 + len(wanted) - len(missing)):
        run, log = Run(job, repeat), folder / log_name(job, repeat)
        _log.info("run %d of %d: %s", number, len(wanted), log)
        status = _execute(command_of(sweep.setup, job), log, limit_s)
        read_log(run, log.read_text(errors="replace"), 1 if status is None else status)
        if status is None:
            run.failure = f"it took longer than --limit-secs {limit_s:g}"
        sweep.record(run)
        _store.save(sweep, folder)
        if run.failure:
            _log.warning("that run failed: %s", run.failure)
        else:
            _log.info("%.2f samples/s%s", run.samples_per_s, ", emulated compute" * run.emulated)

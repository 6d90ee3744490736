"""Random faults, dealt to the real processes of one job: two shards and two workers.

Faults come in bursts that overlap, and now and then during the recovery from the last burst. The
seed fixes the faults and their order; where in a step each one lands is up to the machine.
"""

import contextlib
import ctypes
import enum
import json
import os
import random
import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from harness.network import Host, Network
from harness.processes import DEADLINE_S, Process, Processes, wait_until

TIMEOUT_S = 1.0
POLL_S = 0.1  # each poll starts psctl
SHARDS = WORKERS = 2


class Harm(enum.Enum):
    KILL = "killed"
    PAUSE = "stopped briefly"
    FREEZE = "stopped past the timeout"
    CUT = "cut off"


@dataclass(frozen=True)
class Fault:
    harm: Harm
    victim: int  # the shards, then the workers
    delay_s: float


@dataclass(frozen=True)
class Burst:
    faults: Sequence[Fault]
    aimed: bool = False  # its first fault waits until that shard writes a checkpoint
    hasty: bool = False  # it does not wait for the job to recover


def plan(seed: int, signals: int, partitions: int) -> list[Burst]:
    """Every fourth burst is aimed. Partitions cut off a shard and a worker in turn."""
    dice = random.Random(seed)
    bursts: list[Burst] = []
    while signals > 0:
        victims = dice.sample(range(SHARDS + WORKERS), min(signals, dice.randint(1, 3)))
        aimed = len(bursts) % 4 == 0
        if aimed and victims[0] >= SHARDS:
            shard = dice.randrange(SHARDS)
            victims = [shard, *(victim for victim in victims[1:] if victim != shard)]
        harms = dice.choices([Harm.KILL, Harm.PAUSE, Harm.FREEZE], [3, 2, 1], k=len(victims))
        if len(bursts) % 8 == 0:
            harms[0] = Harm.KILL
        faults = [Fault(h, v, dice.uniform(0, 0.06)) for h, v in zip(harms, victims, strict=True)]
        bursts.append(Burst(faults, aimed, hasty=not aimed and dice.random() < 0.3))
        signals -= len(faults)
    for index in range(partitions):
        victim = dice.randrange(SHARDS) if index % 2 == 0 else SHARDS + dice.randrange(WORKERS)
        bursts.insert(dice.randrange(len(bursts)), Burst([Fault(Harm.CUT, victim, 0)]))
    return bursts


def _check_sum(path: Path) -> None:
    """As docs/checkpoints.md defines it. psctl cannot read a file whose partner is missing."""
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits_withSeed
    xxh3.argtypes = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64
    xxh3.restype = ctypes.c_uint64
    with safe_open(path, "numpy") as file:
        names, metadata = file.keys(), file.metadata()
        checksum = int(metadata["header_checksum"], 16)
        for name in ("updates", "values", "state.0", "state.1"):
            if name in names:
                content = file.get_tensor(name).tobytes()
                checksum = xxh3(content, len(content), checksum)
    assert checksum == int(metadata["checksum"], 16), f"{path.name} is torn"


class Storm:
    """Starts the job, each process on a host of its own."""

    def __init__(
        self,
        processes: Processes,
        network: Network,
        start_worker: Callable[[str, Host], Process],
        checkpoint_steps: int,
    ) -> None:
        self._processes, self._start_worker = processes, start_worker
        *self._hosts, self._console = network.hosts(SHARDS + WORKERS + 1)
        self._folders = [processes.folder / f"checkpoints{index}" for index in range(SHARDS)]
        self._audited: set[str] = set()
        self.tally: Counter[str] = Counter()
        self.longest_recovery_s = 0.0
        self.shards = processes.shards(
            SHARDS,
            *("--timeout", TIMEOUT_S, "--threads", 1, "--checkpoint-steps", checkpoint_steps),
            *("--checkpoint-dir", processes.folder / "checkpoints{shard}"),
            hosts=self._hosts,
        )
        self.workers = [start_worker(self.shards.servers, host) for host in self._hosts[SHARDS:]]

    def blow(self, bursts: Sequence[Burst], over_samples: int = 0) -> int:
        """Spreads the bursts over that much of the job, which must outlast them. Returns how many
        samples it has given out by the time that it has recovered from the last."""
        # Until there is a checkpoint, the death of every holder of the values would be final.
        for shard in self.shards:
            shard.wait_for("wrote the checkpoint", count=2)
        for index, burst in enumerate(bursts):
            if not burst.hasty:
                self._await_recovery(over_samples * index // len(bursts))
            self._deal(burst)
        return self._await_recovery(0)

    def stop_job(self) -> None:
        self._processes.run("psctl", "stop", "--ps", self.shards.servers, host=self._console)

    def finish(self, export: Path, timeout_s: float = DEADLINE_S) -> int:
        """Waits for the job's end, exports its last checkpoint, and returns the job's steps."""
        for worker in self.workers:
            worker.wait(timeout_s=timeout_s)
        steps = int(self.shards[0].wait_for(r"ended after (\d+) steps")[1])
        for shard in self.shards:
            shard.stop()
        self._audit()
        assert self._export(export, *self._folders) == steps, "the end left no checkpoint"
        return steps

    def _status(self) -> Any:
        """What psctl says, if the job runs with both of today's workers. Else None."""
        for process in (*self.shards, *self.workers):
            assert process.status is None, f"an exit before the last fault: {process.report()}"
        words = ("psctl", "status", "--json", "--ps", self.shards.servers)
        run = self._processes.run(*words, expect=None, host=self._console)
        if run.status != 0:
            return None
        status = json.loads(run.stdout)
        pids = sorted(int(worker["host"].split()[-1]) for worker in status["workers"])
        whole = status["state"] == "running" and pids == sorted(w.pid for w in self.workers)
        return status if whole else None

    def _await_recovery(self, samples: int) -> int:
        """Waits for a whole step with every worker, and then until the job has come that far."""
        start = time.monotonic()
        first_steps: dict[tuple[int, ...], int] = {}

        def has_stepped() -> Any:
            if not (status := self._status()):
                return None
            team = (status["generation"], *(worker["id"] for worker in status["workers"]))
            return status["step"] >= first_steps.setdefault(team, status["step"]) + 2 and status

        def has_come_far() -> Any:
            return (status := self._status()) and status["samples"] >= samples and status

        status = wait_until(has_stepped, "the job to recover", pause_s=POLL_S)
        self.longest_recovery_s = max(self.longest_recovery_s, time.monotonic() - start)
        if status["samples"] < samples:
            status = wait_until(has_come_far, f"sample {samples}", pause_s=POLL_S)
        return int(status["samples"])

    def _deal(self, burst: Burst) -> None:
        for index, fault in enumerate(burst.faults):
            if burst.aimed and index == 0:
                self._await_write(fault.victim)
            else:
                time.sleep(fault.delay_s)
            self._strike(fault)
        if any(fault.harm in (Harm.FREEZE, Harm.CUT) for fault in burst.faults):
            time.sleep(1.5 * TIMEOUT_S)
        if any(fault.harm is Harm.KILL and fault.victim < SHARDS for fault in burst.faults):
            self._audit()
        for fault in burst.faults:
            time.sleep(fault.delay_s)
            self._mend(fault)

    def _is_writing(self, shard: int) -> bool:
        return any(name.endswith(".tmp") for name in os.listdir(self._folders[shard]))

    def _await_write(self, shard: int) -> None:
        """A write lasts milliseconds, too few for wait_until()."""
        deadline = time.monotonic() + DEADLINE_S
        while not self._is_writing(shard):
            assert time.monotonic() < deadline, f"shard {shard} writes no checkpoints"
            time.sleep(0.0003)

    def _process(self, victim: int) -> Process:
        return (*self.shards, *self.workers)[victim]

    def _strike(self, fault: Fault) -> None:
        process, is_shard = self._process(fault.victim), fault.victim < SHARDS
        assert process.status is None, f"an exit before the last fault: {process.report()}"
        if fault.harm is Harm.CUT:
            self._hosts[fault.victim].cut()
        elif fault.harm is Harm.KILL:
            process.kill()
        else:
            process.freeze()
        self.tally[f"{'shards' if is_shard else 'workers'} {fault.harm.value}"] += 1
        # The shard is dead or still by now, so its temporary file proves where it was.
        if is_shard and fault.harm is not Harm.CUT and self._is_writing(fault.victim):
            verb = "killed" if fault.harm is Harm.KILL else "stopped"
            self.tally[f"checkpoint writes {verb}"] += 1

    def _mend(self, fault: Fault) -> None:
        if fault.harm is Harm.CUT:
            self._hosts[fault.victim].mend()
        elif fault.harm is not Harm.KILL:
            self._process(fault.victim).thaw()
        elif fault.victim < SHARDS:
            self.shards.restart(fault.victim)
        else:
            worker = self._start_worker(self.shards.servers, self._hosts[fault.victim])
            self.workers[fault.victim - SHARDS] = worker

    def _export(self, file: Path, *folders: Path) -> int:
        run = self._processes.run("psctl", "export", file, "--from", *folders)
        assert "skipping" not in run.stderr, run.report()
        return int(run.wait_for(r"values of step (\d+)")[1])

    def _audit(self) -> None:
        """Checks each file that has its final name, through links that no shard will delete."""
        with tempfile.TemporaryDirectory(dir=self._processes.folder) as scratch:
            points: defaultdict[Path, list[Path]] = defaultdict(list)
            for file in (f for folder in self._folders for f in folder.glob("*.safetensors")):
                point = Path(scratch, re.sub(r"shard-\d+", "", file.stem))
                point.mkdir(exist_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    os.link(file, point / file.name)
                    points[point].append(point / file.name)
            for point, files in points.items():
                fresh = [file for file in files if file.name not in self._audited]
                for file in fresh:
                    _check_sum(file)
                    self._audited.add(file.name)
                    self.tally["checkpoint files checked"] += 1
                if fresh and len(files) == SHARDS:
                    self._export(point / "export", point)
                    self.tally["checkpoints exported"] += 1

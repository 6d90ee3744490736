"""Random faults, dealt to the real processes of one job: two shards and two workers.

Faults come in bursts that overlap, and now and then during the recovery from the last burst. Some
bursts fall into a spell of another mishap, which lasts until the job has got over it. The
seed fixes the faults and their order; where in a step each one lands is up to the machine.
"""

import contextlib
import ctypes
import enum
import json
import os
import random
import re
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open

from harness.mishaps import DiskHost, client_ports, forgotten
from harness.network import Host, Network
from harness.processes import DEADLINE_S, Process, Processes, wait_until

TIMEOUT_S = 1.0
POLL_S = 0.1  # each poll starts psctl
SHARDS = WORKERS = 2
PORT = 50000
DISK_MIB = 128
READ_FAILURE = "Input/output error"


class Harm(enum.Enum):
    KILL = "killed"
    PAUSE = "stopped briefly"
    FREEZE = "stopped past the timeout"
    CUT = "cut off"


class Mishap(enum.Enum):
    """Its value is its line in the tally, where it counts once it is seen to have struck."""

    DATA_DROPPED = "data connections dropped"
    CONTROL_DROPPED = "control connections dropped"
    FULL_DISK = "disks filled"
    START_UNREADABLE = "starts with failed reads"
    ROLLBACK_UNREADABLE = "rollbacks with failed reads"
    HANG = "loops hung"  # only storm_worker can


@dataclass(frozen=True)
class Spell:
    mishap: Mishap
    shard: int
    worker: int
    good_reads: int  # before those that fail
    bad_reads: int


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
    spell: Spell | None = None


def _plan_spell(dice: random.Random, mishap: Mishap, first: bool) -> Burst:
    """psd tries a read three times. The first spell of a kind outlasts that."""
    shard, bad_reads = dice.randrange(SHARDS), 4 if first else dice.randint(1, 7)
    spell = Spell(mishap, shard, dice.randrange(WORKERS), dice.randrange(5), bad_reads)
    victims = {
        Mishap.FULL_DISK: [dice.randrange(SHARDS)],
        Mishap.START_UNREADABLE: [shard],
        Mishap.ROLLBACK_UNREADABLE: [(shard + 1) % SHARDS],
    }.get(mishap, [])
    return Burst([Fault(Harm.KILL, victim, 0) for victim in victims], spell=spell)


def plan(seed: int, signals: int, partitions: int, mishaps: Sequence[Mishap] = ()) -> list[Burst]:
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
    for index, mishap in enumerate(mishaps):
        burst = _plan_spell(dice, mishap, first=mishap not in mishaps[:index])
        bursts.insert(dice.randrange(len(bursts)), burst)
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


def _watch(pattern: str, *processes: Process) -> Callable[[], int]:
    """Counts what they log from now on."""

    def count() -> int:
        return sum(len(re.findall(pattern, process.stderr)) for process in processes)

    before = count()
    return lambda: count() - before


class Storm:
    """Starts the job, each process on a host of its own and each shard with a small disk. Unless
    `named`, the checkpoints go to the default folder on that disk."""

    def __init__(
        self,
        processes: Processes,
        network: Network,
        start_worker: Callable[[str, Host], Process],
        *shard_flags: object,
        named: bool,
    ) -> None:
        self._processes, self._start_worker = processes, start_worker
        self._shard_flags, self._named = shard_flags, named
        *self._hosts, self._console = network.hosts(SHARDS + WORKERS + 1)
        self._servers = ",".join(f"{host.address}:{PORT}" for host in self._hosts[:SHARDS])
        self._audited: set[str] = set()
        self._stopped = False
        self._newest_whole_step = 0
        self._floors: list[tuple[Process, int]] = []  # the earliest step that each may start from
        self.tally: Counter[str] = Counter()
        self.longest_recovery_s = 0.0
        self._disks = [
            DiskHost(self._hosts[index], processes.folder / f"disk{index}", DISK_MIB)
            for index in range(SHARDS)
        ]
        self.shards = [self._start_shard(index) for index in range(SHARDS)]
        self.workers = [start_worker(self._servers, host) for host in self._hosts[SHARDS:]]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for disk in self._disks:
            disk.close()

    def blow(self, bursts: Sequence[Burst], over_samples: int = 0) -> int:
        """Spreads the bursts over that much of the job, which must outlast them. Returns how many
        samples it has given out by the time that it has recovered from the last."""
        # Until there is a checkpoint, the death of every holder of the values would be final.
        for shard in self.shards:
            shard.wait_for("wrote the checkpoint", count=2)
        killed: set[int] = set()  # since the last recovery
        for index, burst in enumerate(bursts):
            doomed = {fault.victim for fault in burst.faults if fault.harm is Harm.KILL}
            # The default folder serves only a job that some process still knows.
            fatal = not self._named and len(killed | doomed) == SHARDS + WORKERS
            if fatal or not burst.hasty:
                self._await_recovery(over_samples * index // len(bursts))
                killed.clear()
            killed |= doomed
            if burst.spell:
                self._weather(burst, burst.spell)
            else:
                self._deal(burst)
        return self._await_recovery(0)

    def stop_job(self) -> None:
        self._processes.run("psctl", "stop", "--ps", self._servers, host=self._console)
        self._stopped = True

    def finish(self, export: Path, timeout_s: float = DEADLINE_S) -> int:
        """Waits for the job's end, exports its last checkpoint, and returns the job's steps."""
        for worker in self.workers:
            worker.wait(timeout_s=timeout_s)
        steps = int(self.shards[0].wait_for(r"ended after (\d+) steps")[1])
        for shard in self.shards:
            (shard.wait if self._stopped else shard.stop)()
        self._audit()
        self._check_floors()
        folders = [self._folder(shard) for shard in range(SHARDS)]
        assert self._export(export, *folders) == steps, "the end left no checkpoint"
        return steps

    def summary(self) -> str:
        return "\n".join(f"{count:6} {what}" for what, count in sorted(self.tally.items()))

    def _start_shard(self, index: int) -> Process:
        """One that cannot read a named folder gives up, and is started again as systemd would."""
        host = self._disks[index]
        shard = self._processes.start(
            *("psd", "--shard", f"{index}/{SHARDS}", "--listen", f"{host.address}:{PORT}"),
            *("--timeout", TIMEOUT_S, "--threads", 1, *self._shard_flags),
            *(("--checkpoint-dir", host.mount_point / "checkpoints") if self._named else ()),
            host=host,
            env={**host.environment, "XDG_STATE_HOME": str(host.mount_point)},
        )
        self._floors.append((shard, self._newest_whole_step))
        if shard.wait_for(f"listening on|{READ_FAILURE}")[0] != READ_FAILURE:
            return shard
        self.tally["starts with an unreadable file"] += 1
        if not self._named:
            shard.wait_for("listening on")
            return shard
        shard.wait(expect=1)
        return self._start_shard(index)

    def _folder(self, shard: int) -> Path:
        if self._named:
            return self._disks[shard].path / "checkpoints"
        folder, *others = self._disks[shard].path.glob("psd/job-*")
        assert not others, "the job was given up for a new one"
        return folder

    def _check_floors(self) -> None:
        for shard, floor in self._floors:
            assert "skipping" not in shard.stderr, f"a good file is skipped by {shard.report()}"
            starts = (
                r"job \w+ (?:starts in|(?:resumes from the checkpoint of|goes on at) step (\d+))"
            )
            for step in re.findall(starts, shard.stderr):
                assert int(step or 0) >= floor, f"step {floor} is passed over by {shard.report()}"
                self.tally["recoveries checked"] += floor > 0

    def _status(self) -> Any:
        """What psctl says, if the job runs with both of today's workers. Else None."""
        for process in (*self.shards, *self.workers):
            assert process.status is None, f"an exit before the last fault: {process.report()}"
        words = ("psctl", "status", "--json", "--ps", self._servers)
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

    def _weather(self, burst: Burst, spell: Spell) -> None:
        with {
            Mishap.DATA_DROPPED: self._dropped_connection,
            Mishap.CONTROL_DROPPED: self._dropped_connection,
            Mishap.FULL_DISK: self._full_disk,
            Mishap.START_UNREADABLE: self._failing_reads,
            Mishap.ROLLBACK_UNREADABLE: self._failing_reads,
            Mishap.HANG: self._hung_loop,
        }[spell.mishap](spell):
            self._deal(burst)
            self._await_recovery(0)
        self.tally[spell.mishap.value] += 1

    @contextlib.contextmanager
    def _dropped_connection(self, spell: Spell) -> Iterator[None]:
        client, server = self._hosts[SHARDS + spell.worker], self._hosts[spell.shard]
        control, data = wait_until(
            lambda: ports if len(ports := client_ports(client, server)) == 2 else None,
            "a worker's two connections",
        )
        port, complaint = (
            (data, "data connection was silent")
            if spell.mishap is Mishap.DATA_DROPPED
            else (control, "it was silent for|no answer in")
        )
        noticed = _watch(complaint, self.shards[spell.shard], self.workers[spell.worker])
        with forgotten(client, port, server, PORT):
            wait_until(noticed, f"either end to say '{complaint}'")
            yield
            assert port not in client_ports(client, server), "the dropped connection is still open"

    @contextlib.contextmanager
    def _full_disk(self, spell: Spell) -> Iterator[None]:
        disk = self._disks[spell.shard]
        failures = _watch(r"checkpoint of step \d+ failed.*No space left", self.shards[spell.shard])

        def has_failed_often() -> bool:
            disk.fill()  # again, since the shard may have deleted an old file
            return failures() >= 3  # more than it keeps

        wait_until(has_failed_often, "checkpoints to fail on a full disk")
        yield
        written = _watch("wrote the checkpoint", self.shards[spell.shard])
        disk.make_room()
        wait_until(written, "a checkpoint on a disk that has room again")

    @contextlib.contextmanager
    def _failing_reads(self, spell: Spell) -> Iterator[None]:
        disk, shard = self._disks[spell.shard], self.shards[spell.shard]
        given_up = _watch(READ_FAILURE, shard)
        disk.fail_reads(spell.bad_reads, after=spell.good_reads)
        yield
        assert disk.reads_to_fail() == 0, f"no checkpoint was read by {shard.report()}"
        self.tally["reads failed"] += spell.bad_reads
        self.tally["rollbacks repeated after a failed read"] += given_up()

    @contextlib.contextmanager
    def _hung_loop(self, spell: Spell) -> Iterator[None]:
        pid = self.workers[spell.worker].pid
        evicted = _watch(rf"pid {pid}\) is evicted.*kept the others waiting", self.shards[0])
        hang = self._processes.folder / f"{pid}.hang"
        hang.touch()
        wait_until(evicted, "a hung worker to be evicted")
        wait_until(_watch("wrote the checkpoint", self.shards[0]), "the other worker to go on")
        hang.unlink()
        yield

    def _is_writing(self, shard: int) -> bool:
        return any(name.endswith(".tmp") for name in os.listdir(self._folder(shard)))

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
            self.shards[fault.victim] = self._start_shard(fault.victim)
        else:
            worker = self._start_worker(self._servers, self._hosts[fault.victim])
            self.workers[fault.victim - SHARDS] = worker

    def _export(self, file: Path, *folders: Path) -> int:
        run = self._processes.run("psctl", "export", file, "--from", *folders)
        assert "skipping" not in run.stderr, run.report()
        return int(run.wait_for(r"values of step (\d+)")[1])

    def _audit(self) -> None:
        """Checks each file that has its final name, through copies that no shard will delete."""
        with tempfile.TemporaryDirectory(dir=self._processes.folder) as scratch:
            points: defaultdict[Path, list[Path]] = defaultdict(list)
            for file in (f for i in range(SHARDS) for f in self._folder(i).glob("*.safetensors")):
                point = Path(scratch, re.sub(r"shard-\d+", "", file.stem))
                point.mkdir(exist_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(file, point / file.name)
                    points[point].append(point / file.name)
            for point, files in points.items():
                fresh = [file for file in files if file.name not in self._audited]
                for file in fresh:
                    _check_sum(file)
                    self._audited.add(file.name)
                    self.tally["checkpoint files checked"] += 1
                if fresh and len(files) == SHARDS:
                    step = self._export(point / "export", point)
                    self._newest_whole_step = max(self._newest_whole_step, step)
                    self.tally["checkpoints exported"] += 1

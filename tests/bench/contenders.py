"""One run of the exchange workload by each system. Every one checks its own final values."""

import dataclasses
import itertools
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from bench.models import Model
from harness import BUILD, Host, Process, Processes, Shards, program, wait_until

UNTIMED_STEPS = 3
DEADLINE_S = 900
TENSORFLOW_PYTHON = Path(sys.prefix).with_name("venv-tensorflow") / "bin/python"


@dataclasses.dataclass(frozen=True)
class Job:
    """One host for each worker and each shard. None is this machine itself."""

    model: Model
    timed_steps: int
    workers: Sequence[Host | None]
    shards: Sequence[Host | None]
    psd_flags: Sequence[str] = ()
    build: Path = BUILD
    weighs: bool = False  # the shards' memory

    @property
    def steps(self) -> int:
        return UNTIMED_STEPS + self.timed_steps

    @property
    def is_local(self) -> bool:
        return len({*self.workers, *self.shards}) == 1


@dataclasses.dataclass(frozen=True)
class Result:
    reports: list[dict[str, Any]]  # one from each worker
    shard_cpu_s: float = 0
    shard_bytes: int = 0  # without the workers' memory that they map

    @property
    def steps_ms(self) -> list[float]:
        """The timed steps. One ends when its last worker has every value."""
        ends = [max(step) for step in zip(*(r["ends_ns"] for r in self.reports), strict=False)]
        return [(b - a) / 1e6 for a, b in itertools.pairwise(ends[UNTIMED_STEPS - 1 :])]

    @property
    def median_ms(self) -> float:
        return statistics.median(self.steps_ms)

    @property
    def mean_ms(self) -> float:
        return statistics.mean(self.steps_ms)


@contextmanager
def scratch() -> Iterator[Processes]:
    """A run's default checkpoints go with its folder, so that no later run meets them."""
    with (
        tempfile.TemporaryDirectory(prefix="psd-bench-") as name,
        mock.patch.dict(os.environ, XDG_STATE_HOME=name),
        Processes(Path(name)) as made,
    ):
        try:
            yield made
        except (AssertionError, TimeoutError):
            print(*(process.report(8) for process in made.started[:8]), sep="\n", file=sys.stderr)
            raise


def collect(
    workers: Sequence[Process], others: Sequence[Process] = (), weighs: bool = False
) -> Result:
    """Waits for each worker's report, which follows its check, or for anything to fail."""

    peak_bytes = 0

    def reported() -> bool:
        nonlocal peak_bytes
        if weighs:
            peak_bytes = max(peak_bytes, sum(each.memory_bytes("RssAnon") for each in others))
        for process in (*workers, *others):
            if process.status:
                process.wait()
        return all(worker.stdout.endswith("}\n") for worker in workers)

    wait_until(reported, "the workers' reports", DEADLINE_S)
    reports = [json.loads(worker.stdout.splitlines()[-1]) for worker in workers]
    return Result(reports, sum(process.cpu_s() for process in others), peak_bytes)


def start_shards(processes: Processes, job: Job, *flags: object) -> Shards:
    hosts = [host for host in job.shards if host]
    processes.build = job.build
    return processes.shards(len(job.shards), *flags, *job.psd_flags, hosts=hosts)


def start_worker(
    processes: Processes, job: Job, shards: Shards, rank: int, *flags: object
) -> Process:
    return processes.start(
        program("tests/bench/bench_worker", job.build),
        *_common_flags(processes, job, rank),
        *("--ps", shards.servers, "--transport", "tcp", *flags),
        host=job.workers[rank],
    )


def psd(job: Job, *flags: object) -> Result:
    """Over TCP, unless `flags` for the workers say otherwise."""
    with scratch() as processes:
        shards = start_shards(processes, job)
        ranks = range(len(job.workers))
        return collect(
            [start_worker(processes, job, shards, r, *flags) for r in ranks], shards, job.weighs
        )


def psd_shared(job: Job, *flags: object) -> Result:
    """With shared memory between a worker and each shard on its host."""
    result = psd(job, "--transport", "auto", *flags)
    for host, report in zip(job.workers, result.reports, strict=True):
        if report["shared_shards"] != list(job.shards).count(host):
            raise AssertionError("a worker fell back from shared memory to TCP")
    return result


def floor(job: Job, *flags: object) -> Result:
    """The faster of two sizes of chunk, since the best one depends on the caches."""
    results = []
    for chunk in ("32K", "128K") if "--shared" in flags else ("256K", "1M"):
        with scratch() as processes:
            process = processes.run(
                program("tests/bench/floor"),
                *("--elements", job.model.size_bytes // 4, "--steps", job.steps),
                *("--chunk", chunk, *flags),
                host=job.workers[0],
                timeout_s=DEADLINE_S,
            )
            results.append(collect([process]))
    return min(results, key=lambda result: result.median_ms)


def gloo(job: Job) -> Result:
    with scratch() as processes:
        workers = [
            processes.start(
                *(sys.executable, "-m", "bench.peer_gloo", *_common_flags(processes, job, rank)),
                *("--meet", processes.folder / "store"),
                host=host,
                env={"GLOO_SOCKET_IFNAME": "lo" if job.is_local else "eth0"},
            )
            for rank, host in enumerate(job.workers)
        ]
        return collect(workers)


def tensorflow(job: Job) -> Result:
    """On one host, whose ports are all free."""
    hosts = [*job.workers, *job.shards]
    assert job.is_local and hosts[0], "gRPC would listen on every interface of this machine"
    addresses = ",".join(f"127.0.0.1:{20000 + rank}" for rank in range(len(hosts)))
    with scratch() as processes:
        started = [
            processes.start(
                *(TENSORFLOW_PYTHON, "-m", "bench.peer_tensorflow", "--meet", addresses),
                *_common_flags(processes, job, rank),
                host=host,
                env={"TF_CPP_MIN_LOG_LEVEL": "2", "no_grpc_proxy": "127.0.0.1"},
            )
            for rank, host in enumerate(hosts)
        ]
        return collect(started[: len(job.workers)], started[len(job.workers) :])


def iperf3_mbit(near: Host, far: Host) -> float:
    """What one stream delivers in one direction, in its best half second after the first."""
    with scratch() as processes:
        server = processes.start("iperf3", "-s", "-1", "-B", far.address, "--forceflush", host=far)
        server.wait_for("listening")
        client = processes.run("iperf3", "-c", far.address, "-RJ", "-t3", "-i0.5", host=near)
        intervals = json.loads(client.stdout)["intervals"][1:6]
        return max(float(each["sum"]["bits_per_second"]) for each in intervals) / 1e6


def _common_flags(processes: Processes, job: Job, rank: int) -> tuple[object, ...]:
    model = processes.folder / "model.txt"
    if not model.exists():
        job.model.write(model)
    return ("--model", model, "--rank", rank, "--workers", len(job.workers), "--steps", job.steps)

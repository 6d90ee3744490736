"""Real psd, psctl and libworker processes under the sanitizers. Any report fails its scene."""

import functools
import os
import re
import secrets
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from harness import BUILD, ROOT, SHAPES, Host, Network, Processes, Shards, program
from harness.sets import add_shard, await_repair

THREADS = "tests/chaos/threads"
BENCH_WORKER = "tests/bench/bench_worker"
SANITIZERS = {"address": (b"__asan_init", b"__ubsan_handle"), "thread": (b"__tsan_init",)}
REPORT = re.compile(r"Sanitizer|: runtime error: ")

Way = Sequence[str]


@functools.cache
def build_with(sanitizer: str) -> Path:
    subprocess.run([ROOT / "tests/chaos/build.sh", sanitizer], check=True)
    build = Path(f"{BUILD}-{sanitizer}")
    for name in ("psd", "psctl", "libworker/libworker.so", THREADS, BENCH_WORKER):
        code = program(name, build).read_bytes()
        assert all(symbol in code for symbol in SANITIZERS[sanitizer]), f"{name} has no sanitizer"
    return build


@pytest.fixture(autouse=True, params=SANITIZERS)
def sanitized(
    request: pytest.FixtureRequest, processes: Processes, monkeypatch: pytest.MonkeyPatch
) -> Iterator[None]:
    processes.build = build_with(request.param)
    yield from watched(processes, monkeypatch)


def watched(processes: Processes, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    environment = {
        "LD_PRELOAD": program("tests/chaos/libslow_lanes.so", processes.build),
        "ASAN_OPTIONS": "detect_leaks=1:detect_stack_use_after_return=1:verify_asan_link_order=0",
        "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
        "TSAN_OPTIONS": f"halt_on_error=1:suppressions='{ROOT}/tests/chaos/tsan.supp'",
        "XDG_CONFIG_HOME": processes.folder / "config",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    yield
    # A killed process has no exit status to tell of its reports.
    reports = [p.report(lines=150) for p in processes.started if REPORT.search(p.stderr)]
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)


def ways(*names: str) -> pytest.MarkDecorator:
    """Each is a mode and a transport. On one host, `auto` is shared memory."""
    pairs = (name.split("-") for name in names)
    flags = [("--mode", mode, "--transport", transport) for mode, transport in pairs]
    return pytest.mark.parametrize("way", flags, ids=names)


def start_shards(processes: Processes, *flags: object, hosts: Sequence[Host] = ()) -> Shards:
    folder = f"checkpoints{len(processes.started)}-{{shard}}"
    checkpoints = ("--checkpoint-dir", folder, "--checkpoint-steps", 4)
    return processes.shards(2, "--threads", 2, *checkpoints, *flags, hosts=hosts)


@ways("sync-tcp", "sync-auto")
def test_exchange(processes: Processes, way: Way) -> None:
    """Known values, also with a narrow wire and with a backup worker."""
    for extra in ((), ("--wire", "bf16"), ("--aggregate", 1)):
        shards = start_shards(processes)
        job = ("--model", SHAPES / "resnet20.txt", "--ps", shards.servers, "--workers", 2, *extra)
        workers = [
            processes.start(processes.build / BENCH_WORKER, *job, *way, "--rank", r) for r in (0, 1)
        ]
        for worker in workers:
            worker.wait()
        for shard in shards:
            shard.stop()


@ways("sync-auto", "async-tcp")
def test_embedded(processes: Processes, way: Way) -> None:
    processes.run(processes.build / BENCH_WORKER, "--model", SHAPES / "resnet20.txt", *way)
    processes.run(processes.build / THREADS, "--steps", 30, *way)
    processes.run(processes.build / THREADS, "--aborts", 10, *way)


@ways("sync-tcp", "sync-auto")
def test_collectives(processes: Processes, way: Way) -> None:
    shards = start_shards(processes)
    processes.run(processes.build / THREADS, "--ranks", "--ps", shards.servers, *way)
    for shard in shards:
        shard.stop()


def harass(processes: Processes, shards: Shards, way: Sequence[object], host: Host | None) -> None:
    """Aborts, a killed and an evicted worker, each shard restarted, and psctl's commands."""
    job = (processes.build / THREADS, "--ps", shards.servers, *way)
    processes.run(*job, "--aborts", 10, host=host)
    survivor, victim = processes.start(*job, host=host), processes.start(*job, host=host)

    def psctl(*words: str) -> None:
        processes.run("psctl", *words, "--ps", shards.servers, host=host)

    for process in (survivor, victim):
        shards[0].wait_for(rf"pid {process.pid}\).* join", count=2)
    psctl("checkpoint")
    victim.kill()
    shards[0].wait_for(rf"pid {victim.pid}\) is evicted")
    for index in (0, 1):
        shards.restart(index)
        survivor.wait_for("back in the job", count=2 * (index + 1))
        psctl("checkpoint")
    psctl("evict", survivor.wait_for(r"back in the job .* as worker (\d+)", count=4)[1])
    survivor.wait_for("back in the job", count=5)
    shards[0].wait_for("is not finite")
    shards[0].wait_for("slow_lanes: a call has timed out")
    psctl("status")
    psctl("export", "live.safetensors")
    psctl("stop")
    for process in (survivor, *shards):
        process.wait()


@ways("sync-tcp", "sync-auto", "async-tcp", "async-auto")
def test_faults(processes: Processes, way: Way) -> None:
    harass(processes, start_shards(processes), way, None)


@ways("sync-tcp", "async-auto")
def test_faults_in_tight_memory(processes: Processes, way: Way) -> None:
    """With no room for a copy, checkpoints and exports read the live values."""
    harass(processes, start_shards(processes, "--max-memory", "8M"), way, None)


@ways("sync-auto", "async-tcp")
def test_faults_behind_tls(processes: Processes, network: Network, way: Way) -> None:
    """The workers share a host with shard 0, and reach shard 1 through TLS."""
    hosts = network.pair()
    harass(processes, start_shards(processes, hosts=hosts), way, hosts[0])


@ways("sync-tcp")
def test_io_threads(
    processes: Processes, network: Network, monkeypatch: pytest.MonkeyPatch, way: Way
) -> None:
    """Frames that are large enough to spread, in the clear to shard 0 and through TLS to shard 1.
    Aborts and restarts close connections that other threads are reading and writing."""
    monkeypatch.setenv("PSD_IO_THREADS", "3")
    hosts = network.pair()
    large = (*way, "--elements", 400_000)
    shards = start_shards(processes, hosts=hosts)
    job = (processes.build / THREADS, "--ps", shards.servers, *large)
    processes.run(*job, "--ranks", host=hosts[0])
    for index in (0, 1):
        shards.restart(index)
    harass(processes, shards, large, hosts[0])


@ways("sync-auto", "async-tcp")
def test_copies(processes: Processes, way: Way) -> None:
    """A shard joins, one is killed, and one is drained, while the job writes checkpoints."""
    shards = start_shards(processes, "--copies", 2)
    job = processes.start(processes.build / THREADS, "--ps", shards.servers, *way)
    shards[0].wait_for(rf"pid {job.pid}\).* join", count=2)
    added, address = add_shard(processes, shards.addresses[1], "--checkpoint-dir", "added")
    await_repair(processes, [*shards.addresses, address])
    added.wait_for(rf"pid {job.pid}\) joined", count=2)
    shards[0].kill()
    await_repair(processes, [shards.addresses[1], address])
    shards[1].stop()
    processes.run("psctl", "stop", "--ps", address)
    for process in (job, added):
        process.wait()


def make_passphrase() -> str:
    """It has to be stretched, so reading it lasts long enough for handshakes to fall into that."""
    return f"what a person chose {secrets.token_hex(8)}"


@ways("sync-auto")
def test_replaced_secret(processes: Processes, way: Way) -> None:
    """Under a running job, first a newcomer's file is replaced, and then the shards'."""
    theirs = Path(os.environ["XDG_CONFIG_HOME"], "psd/secret")
    home = processes.folder / f"home{len(processes.started)}"
    ours = home / "psd/secret"
    for file in (ours, theirs):
        file.parent.mkdir(parents=True, exist_ok=True)
    theirs.write_text(make_passphrase())
    shards = start_shards(processes, "--timeout", 4)
    job = (processes.build / THREADS, "--ps", shards.servers, *way)
    workers = []
    for source, target in ((theirs, ours), (ours, theirs)):
        ours.write_text(make_passphrase())
        workers.append(processes.start(*job, env={"XDG_CONFIG_HOME": str(home)}))
        workers[-1].wait_for("waiting for .*secret", count=2)
        target.write_text(source.read_text())
        shards[0].wait_for(rf"pid {workers[-1].pid}\).* join", count=2)
    processes.run("psctl", "stop", "--ps", shards.servers)
    for process in (*workers, *shards):
        process.wait()

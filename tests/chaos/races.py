"""The threads of psd and libworker under ThreadSanitizer."""

import itertools
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from harness import SHAPES, Host, Network, Processes, Shards, program

THREADS = "tests/chaos/threads"
BENCH_WORKER = "tests/bench/bench_worker"


def start_shards(processes: Processes, *flags: object, hosts: Sequence[Host] = ()) -> Shards:
    folder = f"checkpoints{len(processes.started)}-{{shard}}"
    checkpoints = ("--checkpoint-dir", folder, "--checkpoint-steps", 4)
    return processes.shards(2, "--threads", 2, *checkpoints, *flags, hosts=hosts)


def exchange(processes: Processes, *way: str) -> None:
    """Known values, also with a narrow wire and with a backup worker."""
    for extra in ((), ("--wire", "bf16"), *([("--aggregate", 1)] if "sync" in way else [])):
        shards = start_shards(processes)
        job = ("--model", SHAPES / "resnet20.txt", "--ps", shards.servers, "--workers", 2, *extra)
        workers = [processes.start(program(BENCH_WORKER), *job, *way, "--rank", r) for r in (0, 1)]
        for worker in workers:
            worker.wait()
        for shard in shards:
            shard.stop()


def embedded(processes: Processes, *way: str) -> None:
    processes.run(program(BENCH_WORKER), "--model", SHAPES / "resnet20.txt", *way)
    processes.run(program(THREADS), "--steps", 30, *way)
    processes.run(program(THREADS), "--aborts", 10, *way)


def harass(processes: Processes, shards: Shards, way: Sequence[str], host: Host | None) -> None:
    """Aborts, a killed and an evicted worker, each shard restarted, and psctl's commands."""
    job = (program(THREADS), "--ps", shards.servers, *way)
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


def faults(processes: Processes, *way: str) -> None:
    harass(processes, start_shards(processes), way, None)


def tight(processes: Processes, *way: str) -> None:
    """With no room for a copy, checkpoints and exports read the live values."""
    harass(processes, start_shards(processes, "--max-memory", "8M"), way, None)


def encrypted(processes: Processes, *way: str) -> None:
    """The workers share a host with shard 0, and reach shard 1 through TLS."""
    with Network() as network:
        hosts = network.pair()
        harass(processes, start_shards(processes, hosts=hosts), way, hosts[0])


def make_passphrase() -> str:
    """It has to be stretched, so reading it lasts long enough for handshakes to fall into that."""
    return f"what a person chose {secrets.token_hex(8)}"


def secret(processes: Processes, *way: str) -> None:
    """Under a running job, first a newcomer's file is replaced, and then the shards'."""
    theirs = Path(os.environ["XDG_CONFIG_HOME"], "psd/secret")
    home = processes.folder / f"home{len(processes.started)}"
    ours = home / "psd/secret"
    for file in (ours, theirs):
        file.parent.mkdir(parents=True, exist_ok=True)
    theirs.write_text(make_passphrase())
    shards = start_shards(processes, "--timeout", 4)
    job = (program(THREADS), "--ps", shards.servers, *way)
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


def run(processes: Processes) -> None:
    for name in ("psd", "libworker/libworker.so", THREADS, BENCH_WORKER):
        assert b"__tsan_init" in program(name).read_bytes(), f"{name} has no ThreadSanitizer"
    os.environ["LD_PRELOAD"] = str(program("tests/chaos/libslow_lanes.so"))
    scenes: tuple[Callable[..., None], ...] = (faults, tight, encrypted, secret, embedded, exchange)
    for scene, mode, transport in itertools.product(scenes, ("sync", "async"), ("tcp", "auto")):
        first = len(processes.started)
        try:
            scene(processes, "--mode", mode, "--transport", transport)
        finally:
            # A killed process has no exit status to tell of its races.
            for process in processes.started[first:]:
                assert "ThreadSanitizer" not in process.stderr, process.report(lines=120)
        print(f"clean: {scene.__name__}, {mode}, transport {transport}")

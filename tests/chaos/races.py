"""The threads of psd and libworker under ThreadSanitizer."""

import itertools
from collections.abc import Callable

from harness import SHAPES, Processes, Shards, program

THREADS = "tests/chaos/threads"
BENCH_WORKER = "tests/bench/bench_worker"


def start_shards(processes: Processes) -> Shards:
    folder = f"checkpoints{len(processes.started)}-{{shard}}"
    return processes.shards(2, "--threads", 2, "--checkpoint-dir", folder, "--checkpoint-steps", 4)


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


def faults(processes: Processes, *way: str) -> None:
    """Aborts, a killed worker, each shard restarted, and psctl's commands."""
    shards = start_shards(processes)
    job = (program(THREADS), "--ps", shards.servers, *way)
    processes.run(*job, "--aborts", 10)
    survivor, victim = processes.start(*job), processes.start(*job)

    def psctl(*words: str) -> None:
        processes.run("psctl", *words, "--ps", shards.servers)

    for process in (survivor, victim):
        shards[0].wait_for(rf"pid {process.pid}\).* join", count=2)
    psctl("checkpoint")
    victim.kill()
    shards[0].wait_for(rf"pid {victim.pid}\) is evicted")
    for index in (0, 1):
        shards.restart(index)
        survivor.wait_for("back in the job", count=2 * (index + 1))
        psctl("checkpoint")
    psctl("status")
    psctl("export", "live.safetensors")
    psctl("stop")
    survivor.wait()
    for shard in shards:
        shard.stop()


def run(processes: Processes) -> None:
    for name in ("psd", "libworker/libworker.so", THREADS, BENCH_WORKER):
        assert b"__tsan_init" in program(name).read_bytes(), f"{name} has no ThreadSanitizer"
    scenes: tuple[Callable[..., None], ...] = (faults, embedded, exchange)
    for scene, mode, transport in itertools.product(scenes, ("sync", "async"), ("tcp", "auto")):
        first = len(processes.started)
        try:
            scene(processes, "--mode", mode, "--transport", transport)
        finally:
            # A killed process has no exit status to tell of its races.
            for process in processes.started[first:]:
                assert "ThreadSanitizer" not in process.stderr, process.report(lines=120)
        print(f"clean: {scene.__name__}, {mode}, transport {transport}")

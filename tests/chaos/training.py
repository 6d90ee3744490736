"""Fashion-MNIST with the recipe of deploy/demo.sh, once through a storm and once in quiet."""

import gzip
import json
import time
from pathlib import Path

from harness import FASHION_MNIST, Host, Network, Process, Processes
from harness.storm import SHARDS, WORKERS, Mishap, Storm, plan

EPOCHS = 2
SAMPLES = EPOCHS * 60_000
STORMY_SHARE = 0.85  # of the job. The rest is slack, since a recovery takes steps too
JOB_DEADLINE_S = 1200
MISHAPS = 4 * [mishap for mishap in Mishap if mishap is not Mishap.HANG]


def unpack(folder: Path) -> Path:
    """Workers start often, and would spend most of that time on gzip."""
    folder.mkdir()
    for file in FASHION_MNIST.glob("*-ubyte.gz"):
        (folder / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    return folder


def run(processes: Processes, seed: int, signals: int) -> None:
    folder = processes.folder
    model = ("worker", "--model", "cnn", "--data", unpack(folder / "data"), "--threads", 1)
    recipe = ("--batch-size", 64, "--epochs", EPOCHS, "--workers", WORKERS, "--cpus", 1)

    def start_worker(servers: str, host: Host | None, *flags: object) -> Process:
        way = ("--ps", servers, "--transport", "tcp", "--eval-every", 0)
        return processes.start(*model, *recipe, *way, *flags, host=host)

    def top1(weights: Path) -> float:
        results = weights.with_suffix(".json")
        processes.run(*model, "--cpus", 1, "--eval", "--init-from", weights, "--json", results)
        return 100 * float(json.loads(results.read_text())["top1"])

    bursts = plan(seed, signals, partitions=4, mishaps=MISHAPS)
    with (
        Network() as network,
        Storm(processes, network, start_worker, "--checkpoint-steps", 4, named=False) as storm,
    ):
        start = time.monotonic()
        reached = storm.blow(bursts, int(STORMY_SHARE * SAMPLES))
        print(f"seed {seed}: {signals} signals in {time.monotonic() - start:.0f} s")
        print(f"the longest recovery took {storm.longest_recovery_s:.1f} s")
        print(f"after the last one the job was at sample {reached} of {SAMPLES}")
        assert reached < SAMPLES, "the job ended before the faults did"
        steps = storm.finish(folder / "stormy.safetensors", JOB_DEADLINE_S)
    print(storm.summary())
    stormy = top1(folder / "stormy.safetensors")
    print(f"top-1 after the storm: {stormy:.2f}% ({steps} steps)")

    servers = processes.shards(SHARDS, "--threads", 1).servers
    save = ("--save", folder / "quiet.safetensors")
    for worker in [start_worker(servers, None, *save) for _ in range(WORKERS)]:
        worker.wait(timeout_s=JOB_DEADLINE_S)
    quiet = top1(folder / "quiet.safetensors")
    print(f"top-1 of a quiet run:  {quiet:.2f}%")
    assert abs(stormy - quiet) <= 1, "top-1 differs by more than one point"
    assert storm.tally["checkpoint writes killed"], "no kill was seen to hit a checkpoint write"

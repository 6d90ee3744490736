"""The case that tf_cnn_benchmarks published at 77%, through worker's real update code.

COMPUTE IS EMULATED: each device takes a K80's time for ResNet-50 and computes nothing, and its
copies take the time of PCIe and move nothing. The shards, libworker, the update methods and the
bytes on the link are real. Hosts are network namespaces that share this machine's cores.

    PYTHONPATH=tests python tests/bench/emulated_gpus.py
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness import Host, Network, Processes, program

WORKER = "tests/trainer/worker/emulated_worker"
UNTIMED_STEPS = 3
PARAMETERS = 25_557_032
TARGET = 0.95

# Hosts, devices on each, the batch of a device, and the published efficiency.
CASES = [(1, 4, 12, 0.961), (2, 1, 12, 0.927), (2, 4, 12, 0.768), (2, 4, 64, 0.944)]
JUDGED = (2, 4, 12)


def images_per_sec(hosts: Sequence[Host], flags: Sequence[object]) -> float:
    """With several hosts, each has a shard and a worker."""
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        if len(hosts) > 1:
            shards = processes.shards(len(hosts), "--threads", 1, hosts=hosts)
            flags = (*flags, "--ps", shards.servers, "--workers", len(hosts))
        sent_before = hosts[0].sent_bytes()
        workers = [
            processes.start(program(WORKER), *flags, "--json", f"{index}.json", host=host)
            for index, host in enumerate(hosts)
        ]
        for worker in workers:
            worker.wait()
        results = json.loads(Path(folder, "0.json").read_text())
        # Half of the gradients and half of the values leave a host in each step, in bf16 at least.
        sent_bytes = hosts[0].sent_bytes() - sent_before
        if len(hosts) > 1 and sent_bytes < results["steps"] * 2 * PARAMETERS:
            raise RuntimeError(f"only {sent_bytes} bytes crossed the link")
        return float(results["images_per_sec"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=6, help="timed, for each case")
    parser.add_argument("--gbit", type=float, default=10, help="the link's limit")
    parser.add_argument("--only", action="store_true", help="only 2 x 4 at batch 12")
    parser.add_argument("flags", nargs="*", help="after --, more flags for the workers")
    arguments = parser.parse_args()

    def measure(hosts: Sequence[Host], devices: int, batch: int, *more: str) -> float:
        steps = UNTIMED_STEPS + max(2, round(arguments.seconds / (0.281 * batch / 12)))
        flags = ("--model", "resnet50", "--gpus", devices, "--batch-size", batch, *more)
        length = ("--steps", steps, "--untimed-steps", UNTIMED_STEPS)
        return images_per_sec(hosts, (*flags, *length, "--optimizer", "sgd"))

    met = True
    with Network() as network:
        pair = network.pair(mbit=1000 * arguments.gbit)
        # An emulated device's speed does not depend on its batch, so one base serves all cases.
        base = measure(pair[:1], 1, 12)
        print(f"EMULATED COMPUTE. One device: {base:.2f} images/s (published: 42.67)")
        print("hosts x devices  batch  images/s  efficiency  published")
        for hosts, devices, batch, published in CASES:
            judged = (hosts, devices, batch) == JUDGED
            if arguments.only and not judged:
                continue
            rate = measure(pair[:hosts], devices, batch, *arguments.flags)
            efficiency = rate / (base * hosts * devices)
            met &= efficiency >= TARGET or not judged
            print(
                f"{hosts:>11} x {devices}{batch:>7}{rate:>10.1f}{efficiency:>12.3f}{published:>11}"
                + (f"  target {TARGET}: {'met' if met else 'MISSED'}" if judged else ""),
                flush=True,
            )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())

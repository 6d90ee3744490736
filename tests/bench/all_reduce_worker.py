"""One rank that times torch.distributed's all_reduce on a back end, and checks the sums."""

import argparse
import os
import time

import torch
import torch.distributed as dist

from bench import workload


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", required=True)
    parser.add_argument("--bytes", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    job = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group(job.backend)
    size = dist.get_world_size()
    # Each sum makes the numbers larger by a power of two, and too seldom to move the median they
    # start again.
    first = (torch.arange(job.bytes // 4) % 61 + 1).float()
    data, ends_ns, sums = first.clone(), [], 0
    for _ in range(job.steps):
        if sums == 50:
            data, sums = data.copy_(first), 0
        dist.all_reduce(data)
        sums += 1
        ends_ns.append(time.monotonic_ns())
    dist.barrier()
    dist.destroy_process_group()
    rounding = 61 / 127 * sums if os.environ.get("PSD_WIRE") == "int8" else 0
    if not torch.allclose(data / float(size) ** sums, first, rtol=0, atol=rounding):
        raise SystemExit("the sums are wrong")
    workload.report(ends_ns)


if __name__ == "__main__":
    main()

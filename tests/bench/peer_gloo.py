"""One worker of the exchange workload on PyTorch's Gloo all-reduce, at its best.

Gradients already lie in their 25 MiB buckets, all buckets are in flight at once, each is applied as
it completes, and the division by the number of workers is folded into the rate. So it does less
than DistributedDataParallel does.
"""

import math
import time

import torch
import torch.distributed as dist

from bench import workload
from harness import read_shapes

BUCKET_ELEMENTS = (25 << 20) // 4
RESCALE_STEPS = 32


def main() -> None:
    job = workload.arguments()
    torch.set_num_threads(1)
    shapes = list(read_shapes(job.model).values())[::-1]
    sizes = [math.prod(shape) for shape in shapes]
    variables = range(len(shapes) - 1, -1, -1)
    values, gradients = torch.zeros(sum(sizes)), torch.empty(sum(sizes))
    for variable, part in zip(variables, gradients.split(sizes), strict=True):
        part.copy_(torch.from_numpy(workload.gradient((len(part),), variable, job.rank)))
    buckets = list(
        zip(values.split(BUCKET_ELEMENTS), gradients.split(BUCKET_ELEMENTS), strict=True)
    )

    dist.init_process_group("gloo", f"file://{job.meet}", world_size=job.workers, rank=job.rank)
    ends_ns = []
    # All-reduce sums in place. Rather than pay for a fresh copy, let the gradients grow by that
    # factor, a power of two, and scale them back too seldom to move the median.
    growth = 1.0
    for step in range(1, job.steps + 1):
        growth *= job.workers
        pending = [dist.all_reduce(gradient, async_op=True) for _, gradient in buckets]
        for work, (value, gradient) in zip(pending, buckets, strict=True):
            work.wait()
            value.add_(gradient, alpha=-workload.RATE / growth)
        ends_ns.append(time.monotonic_ns())
        if step % RESCALE_STEPS == 0:
            gradients /= growth
            growth = 1.0
    dist.barrier()
    dist.destroy_process_group()

    for variable, part in zip(variables, values.split(sizes), strict=True):
        workload.check(part.numpy(), variable, job.workers, job.steps)
    workload.report(ends_ns)


if __name__ == "__main__":
    main()

"""One process that trains a torchvision model on one thread, with psd, with DDP or alone."""

import argparse
import json
import time

import torch
import torchvision

import libworker.torch


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--psd", type=json.loads, help="the options of DistributedOptimizer")
    parser.add_argument("--ddp", type=json.loads, help="the options of DistributedDataParallel")
    parser.add_argument("--meet", help="a file, for Gloo")
    job = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = network = torchvision.models.get_model(job.model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4)
    if job.psd is not None:
        optimizer = libworker.torch.DistributedOptimizer(model, optimizer, workers=2, **job.psd)
    if job.ddp is not None:
        torch.distributed.init_process_group(
            job.ddp.pop("backend", "gloo"), f"file://{job.meet}", world_size=2, rank=job.rank
        )
        network = torch.nn.parallel.DistributedDataParallel(model, **job.ddp)

    torch.manual_seed(job.rank)
    images, labels = torch.randn(job.batch, 3, 224, 224), torch.randint(1000, (job.batch,))
    ends_ns, losses = [], []
    for _ in range(job.steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(images), labels)
        # All values have come by now, also where step() does not wait for them.
        ends_ns.append(time.monotonic_ns())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if job.psd is not None:
        optimizer.finish()
    if job.ddp is not None:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    print(json.dumps({"ends_ns": ends_ns, "losses": losses}), flush=True)


if __name__ == "__main__":
    main()

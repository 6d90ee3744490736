"""An ordinary DistributedDataParallel or FSDP script. Only the back end's name is psd's.

torchrun --nproc-per-node 2 ddp.py
psrun --workers 2 python ddp.py --fsdp
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard


def main() -> None:
    parser = argparse.ArgumentParser(description="Fits a small network to a curve.")
    parser.add_argument("--backend", default="psd", help="or gloo, or nccl")
    parser.add_argument("--fsdp", action="store_true", help="shard the model over the ranks")
    parser.add_argument("--save", help="a file for the weights")
    flags = parser.parse_args()

    dist.init_process_group(flags.backend)
    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)
    ).to(device)
    network = fully_shard(model) if flags.fsdp else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.02, momentum=0.9)

    torch.manual_seed(dist.get_rank())
    for step in range(1, 201):
        x = 2 * torch.rand(64, 2, device=device) - 1
        optimizer.zero_grad()
        loss = (network(x) - (2 * x).sin().sum(1, keepdim=True)).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        if step % 50 == 0:
            dist.all_reduce(total := loss.detach().clone())
            if dist.get_rank() == 0:
                print(f"step {step}: loss {total.item() / dist.get_world_size():.4f}")

    weights = {
        name: each.full_tensor() if flags.fsdp else each
        for name, each in model.state_dict().items()
    }
    if flags.save and dist.get_rank() == 0:
        torch.save(weights, flags.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

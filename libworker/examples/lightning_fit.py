"""Fits a small network to a curve with Lightning. It needs: pip install lightning

torchrun --nproc-per-node 2 lightning_fit.py         # on the back end
psrun --workers 2 python lightning_fit.py --wrap     # with the wrapper, so a worker may die
"""

import argparse
import os
from typing import Any

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Curve(lightning.LightningModule):
    def __init__(self, wrap: bool) -> None:
        super().__init__()
        self.wrap = wrap
        self.layers = nn.Sequential(nn.Linear(2, 256), nn.Tanh(), nn.Linear(256, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)
        if self.wrap:
            import libworker.torch

            optimizer = libworker.torch.DistributedOptimizer(self, optimizer)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def on_train_end(self) -> None:
        if self.wrap:
            self.trainer.optimizers[0].finish()


def main() -> None:
    parser = argparse.ArgumentParser(description="Fits a small network to a curve.")
    parser.add_argument("--backend", default="psd", help="or gloo, or nccl")
    parser.add_argument("--wrap", action="store_true", help="use DistributedOptimizer instead")
    parser.add_argument("--save", help="a file for the weights")
    flags = parser.parse_args()

    torch.manual_seed(0)
    x = 2 * torch.rand(1200, 2) - 1
    y = (2 * x).sin().sum(1, keepdim=True)
    data, model = TensorDataset(x, y), Curve(flags.wrap)
    if flags.wrap:  # each Trainer takes itself to be alone, so the script deals out the data
        rank, count = int(os.environ.get("PSD_RANK", "0")), int(os.environ.get("PSD_WORKERS", "1"))
        loader = DataLoader(data, 20, sampler=DistributedSampler(data, count, rank))
    else:
        rank, loader = 0, DataLoader(data, 20)

    strategy: Any = "auto" if flags.wrap else DDPStrategy(process_group_backend=flags.backend)
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    trainer = lightning.Trainer(
        devices=devices, strategy=strategy, max_epochs=8, gradient_clip_val=1, barebones=True
    )
    trainer.fit(model, loader)
    if trainer.is_global_zero and rank == 0:
        print(f"loss {model.cpu().training_step([x, y]).item():.4f}")
        if flags.save:
            torch.save(model.state_dict(), flags.save)


if __name__ == "__main__":
    main()

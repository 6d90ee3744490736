"""Trains a small CNN on Fashion-MNIST with PyTorch.

python cnn.py                                        # alone, with an embedded shard
python cnn.py --ps host0:50000,host1:50000           # as one of any number of workers
python cnn.py --ps host0:50000 --every 50            # on a slow link: exchange every 50 steps
"""

import argparse
import gzip
import logging
import math
from pathlib import Path

import numpy as np
import torch
from torch import nn

import libworker.torch


def read(folder: Path, part: str) -> torch.utils.data.TensorDataset:
    def numbers(name: str, header_bytes: int) -> torch.Tensor:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header_bytes))

    images = numbers("images-idx3", 16).view(-1, 1, 28, 28) / 255
    return torch.utils.data.TensorDataset(images, numbers("labels-idx1", 8).long())


def make_model() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.MaxPool2d(2), nn.ReLU())

    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(block(1, 16), block(16, 32), *head).to(memory_format=torch.channels_last)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small CNN on Fashion-MNIST.")
    parser.add_argument("--ps", help="the shards (default: PSD_PS, else an embedded one)")
    parser.add_argument("--workers", type=int, default=0, help="wait for this many at the start")
    parser.add_argument("--epochs", type=float, default=2, help="of the whole job (default 2)")
    parser.add_argument("--every", type=int, help="steps between exchanges, for local SGD")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    flags = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        train, test = read(flags.data, "train"), read(flags.data, "t10k")
    except OSError as error:
        parser.error(f"{error}; install Debian's dataset-fashion-mnist, or give --data")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = make_model().to(device)
    sgd = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)
    total = math.ceil(flags.epochs * len(train))
    job = {"servers": flags.ps, "workers": flags.workers, "samples": 64, "total_samples": total}
    optimizer = (
        libworker.torch.LocalOptimizer(model, sgd, every=flags.every, **job)
        if flags.every
        else libworker.torch.DistributedOptimizer(model, sgd, **job)
    )

    with optimizer:
        loader = libworker.torch.DataLoader(train, optimizer)
        while not optimizer.done:
            epoch, losses = loader.epoch, []
            for images, labels in loader:
                # By the samples behind us, the rate falls to zero however many workers there are.
                sgd.param_groups[0]["lr"] = 0.03 * (1 - loader.position / total)
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            print(f"epoch {epoch + 1}: loss {np.mean(losses):.3f}, workers {optimizer.world}")

    model.eval()
    with torch.no_grad():
        guesses = [model(part.to(device)).argmax(1).cpu() for part in test.tensors[0].split(200)]
    print(f"top-1: {(torch.cat(guesses) == test.tensors[1]).float().mean():.1%}")


if __name__ == "__main__":
    main()

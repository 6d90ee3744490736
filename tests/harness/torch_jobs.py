"""Small PyTorch jobs whose every batch follows from its step, so that one process can repeat them.

As a program it takes a JSON object of settings, and is one worker that prints a line for each step.
"""

import hashlib
import json
import logging
import sys
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

import libworker.torch

if TYPE_CHECKING:
    from harness import Process, Processes

Batch = tuple[torch.Tensor, torch.Tensor]

_seeding = threading.Lock()


def make_model(seed: int = 0, norm: bool = False) -> nn.Module:
    with _seeding:
        torch.manual_seed(seed)
        return nn.Sequential(
            nn.Conv2d(3, 8, 3, bias=not norm),
            nn.BatchNorm2d(8) if norm else nn.Identity(),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(8 * 4 * 4, 300),
            nn.Tanh(),
            nn.Linear(300, 5),
        )


def make_optimizer(recipe: str, model: nn.Module) -> torch.optim.Optimizer:
    weights = [each for each in model.parameters() if each.ndim > 1]
    others = [each for each in model.parameters() if each.ndim == 1]
    groups = [{"params": weights, "weight_decay": 0.05}, {"params": others, "lr": 0.004}]
    if recipe == "sgd":
        return torch.optim.SGD(groups, lr=0.02, momentum=0.9)
    if recipe == "adagrad":
        return torch.optim.Adagrad(groups, lr_decay=0.1, initial_accumulator_value=0.1)
    return torch.optim.AdamW(groups, lr=0.002, weight_decay=0)


def make_scheduler(optimizer: torch.optim.Optimizer) -> Any:
    schedulers = torch.optim.lr_scheduler
    warm_up = schedulers.LinearLR(optimizer, 0.1, total_iters=5)
    decay = schedulers.ExponentialLR(optimizer, 0.999)
    return schedulers.SequentialLR(optimizer, [warm_up, decay], [5])


def batch(step: int, rows: slice = slice(None)) -> Batch:
    """Some rows of a step's 8."""
    generator = torch.Generator().manual_seed(step)
    images = torch.randn(8, 3, 6, 6, generator=generator)
    return images[rows], torch.randint(5, (8,), generator=generator)[rows]


def loss_of(model: nn.Module, data: Batch) -> torch.Tensor:
    return nn.functional.cross_entropy(model(data[0]), data[1])


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, data: Batch) -> None:
    optimizer.zero_grad()
    loss_of(model, data).backward()
    optimizer.step()


def digest(tensors: Iterable[torch.Tensor]) -> str:
    return hashlib.sha1(b"".join(each.detach().numpy().tobytes() for each in tensors)).hexdigest()


def assert_same(ours: nn.Module, theirs: nn.Module, tolerance: float = 2e-6) -> None:
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=tolerance)


def start(processes: "Processes", **settings: Any) -> "Process":
    return processes.start(sys.executable, __file__, json.dumps(settings))


def _work(recipe: str, seed: int, rows: list[int], settings: dict[str, Any]) -> None:
    """Beside the wrapper's options: `norm`, `pause_s`, `forks`, `fail_at` and `save`."""
    norm, pause_s, forks, fail_at, save = (
        settings.pop(key, None) for key in ("norm", "pause_s", "forks", "fail_at", "save")
    )
    model = make_model(seed, bool(norm))
    optimizer = libworker.torch.DistributedOptimizer(
        model, make_optimizer(recipe, model), samples=rows[1] - rows[0], **settings
    )
    scheduler = make_scheduler(optimizer)
    while not optimizer.done:
        # Each pass of this loader forks its processes anew.
        for _ in torch.utils.data.DataLoader(range(20), num_workers=forks or 0):
            token, state = optimizer.token, digest(model.state_dict().values())
            if token.step == fail_at:
                threading.Thread(target=threading.Event().wait).start()  # Python never exits
                raise RuntimeError("a fault in the loop")
            train_step(model, optimizer, batch(token.step, slice(*rows)))
            rate = optimizer.param_groups[0]["lr"]
            print(f"step {token.step} world {token.world} join {token.joins} {state} {rate!r}")
            scheduler.step()
            time.sleep(pause_s or 0)
            if optimizer.done:
                break
    optimizer.finish()
    if save:
        torch.save(model.state_dict(), save)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    torch.set_num_threads(1)
    settings = json.loads(sys.argv[1])
    recipe, seed = settings.pop("recipe", "sgd"), settings.pop("seed", 0)
    _work(recipe, seed, settings.pop("rows", [0, 8]), settings)


if __name__ == "__main__":
    main()

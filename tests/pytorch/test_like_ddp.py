"""The wrapper beside DistributedDataParallel on Gloo, on three ranks, also when one is killed."""

import contextlib
import functools
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch._dynamo  # which every rank needs for its first optimizer
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from harness import psctl, torch_ranks, wait_until
from libworker import RefusedError
from libworker.torch import DistributedOptimizer, _peers

STEPS, DEATH = 50, 20
OPTIMIZERS = {
    "adagrad": lambda model: [
        torch.optim.Adagrad(model.parameters(), 0.02, initial_accumulator_value=0.01)
    ],
    "adafactor": lambda model: [torch.optim.Adafactor(model.parameters(), 0.01)],
    "muon": lambda model: [
        torch.optim.Muon([it for it in model.parameters() if it.ndim == 2], 0.01),
        torch.optim.AdamW([it for it in model.parameters() if it.ndim != 2], eps=1e-4),
    ],
    "sgd": lambda model: [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)],
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh())
        self.rare, self.never, self.head = nn.Linear(16, 16), nn.Linear(2, 2), nn.Linear(16, 4)

    def forward(self, x, rare):
        x = self.first(x)
        return self.head(self.rare(x) if rare else x)


class Loop:
    """All that the shards' own optimizers cannot do. Each rank starts from other weights."""

    def __init__(self, recipe, seed, wrap):
        torch.manual_seed(seed)
        # Muon rounds to bfloat16, which would make much of the order in which floats are added.
        self.dtype = torch.float64 if recipe == "muon" else torch.float32
        self.model = Net().to(self.dtype)
        self.forward, self.optimizers = self.model, OPTIMIZERS[recipe](self.model)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=7)
        if wrap is None:
            self.forward = DistributedDataParallel(self.model, find_unused_parameters=True)
        else:
            self.optimizers[0] = DistributedOptimizer(self.model, self.optimizers[0], **wrap)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(
            self.optimizers[0], 0.02, STEPS + 1, cycle_momentum=recipe == "sgd"
        )

    def step(self, step, slot, weight=1):
        generator = torch.Generator().manual_seed(3 * step + slot)
        data = torch.randn(2, 16, 12, generator=generator, dtype=self.dtype)
        self.model.zero_grad()
        syncer = self.forward if hasattr(self.forward, "no_sync") else self.optimizers[0]
        for part, context in zip(data, (syncer.no_sync, contextlib.nullcontext), strict=True):
            with context():
                loss = (self.forward(part[:, :8], slot == step % 4) - part[:, 8:]).square().mean()
                overflow = torch.inf if step in (10, 30) and slot == 1 else 1
                self.scaler.scale(loss * weight * overflow).backward()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        self.scheduler.step()
        with torch.no_grad():
            self.model.head.weight.clamp_(-0.05, 0.05)

    def save(self, name):
        torch.save(
            {**self.model.state_dict(), "scale": torch.tensor(self.scaler.get_scale())}, name
        )


start_ranks = functools.partial(torch_ranks.start, imports=torch_ranks.TRAINING)


def under_ddp(rank, recipes, missed_step):
    dist.init_process_group("gloo")
    for recipe in recipes:
        loop = Loop(recipe, 0, None)
        for step in range(STEPS):
            loop.step(step, rank, 1 if step != missed_step else 0 if rank == 2 else 1.5)
        if rank == 0:
            loop.save(f"{recipe}-ddp")


def wrapped(rank, recipes):
    for recipe in recipes:
        loop = Loop(recipe, 0, {"steps": STEPS})  # it finds the others by itself
        with loop.optimizers[0] as optimizer:
            assert optimizer.world == 3
            for step in range(STEPS):
                loop.step(step, optimizer.rank)
        loop.save(f"{recipe}-{rank}")


def assert_all_match(folder, recipe, ranks):
    first, *others = (torch.load(folder / f"{recipe}-{rank}") for rank in ranks)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    torch.testing.assert_close(first, torch.load(folder / f"{recipe}-ddp"), rtol=0, atol=1e-5)
    assert first["head.weight"].abs().max() == pytest.approx(0.05, rel=0.01)
    assert first["scale"] == 2**19


def test_the_wrapper_matches_ddp(processes, tmp_path):
    runs = [
        start_ranks(processes, under_ddp, 3, list(OPTIMIZERS), -1),
        start_ranks(processes, wrapped, 3, list(OPTIMIZERS)),
    ]
    for run in runs:
        assert "Warning" not in run.wait().stderr
    for recipe in OPTIMIZERS:
        assert_all_match(tmp_path, recipe, range(3))


def mortal(rank, recipe, servers):
    """Rank 3 stands for the killed worker's return. The others take one step without it."""
    if rank == 3:
        wait_until(Path("missed").exists, "the death")
    loop = Loop(recipe, 7 * (rank == 3), {"servers": servers, "workers": 3, "steps": STEPS})
    with loop.optimizers[0] as optimizer:
        while not optimizer.done:
            step = optimizer.token.step
            if step == DEATH and optimizer.rank == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            if step == DEATH:
                wait_until(Path("back").exists, "the return")
            loop.step(step, optimizer.rank)
    loop.save(f"{recipe}-{optimizer.rank}")


@pytest.mark.parametrize("recipe", ["muon", "sgd"])
def test_it_still_does_after_one_is_killed_and_returns(processes, tmp_path, recipe):
    shards = processes.shards(2)
    reference = start_ranks(processes, under_ddp, 3, [recipe], DEATH)
    run = start_ranks(processes, mortal, 4, recipe, shards.servers)
    shards[0].wait_for("is evicted")
    (tmp_path / "missed").touch()
    shards[0].wait_for("worker 4 .* joined")
    wait_until(
        lambda: any(
            it["id"] == 4 and it["shared_memory_shards"] == 2
            for it in psctl.status(processes, shards.servers)["workers"]
        ),
        "its links",
    )
    (tmp_path / "back").touch()
    assert run.wait(None).status in (1, 2, 4) and "failed" not in run.stdout
    reference.wait()
    assert_all_match(tmp_path, recipe, range(3))


def start_apart(rank):
    for update in ["worker", "shards"] * 5:
        model = nn.Linear(1, 1)
        nn.init.constant_(model.weight, rank + 5)
        with DistributedOptimizer(
            model, torch.optim.SGD(model.parameters()), update=update
        ) as optimizer:
            assert model.weight.item() == 5
            assert optimizer.rank == rank or update == "shards"
    if rank == 1:  # it is slow to read, and rank 0 has the store
        hear = _peers.Peers._hear
        _peers.Peers._hear = lambda *arguments: time.sleep(0.2) or hear(*arguments)
    model = nn.Linear(1, 1 + (rank == 1))
    with pytest.raises(RefusedError, match="2x1 here and 1x1 there"):
        DistributedOptimizer(model, torch.optim.SGD(model.parameters()))


def test_under_torchrun_all_start_from_rank_0_or_all_are_refused(processes):
    start_ranks(processes, start_apart, 3).wait()


def start_in_reverse(rank, servers):
    if rank < 2:
        wait_until(Path(f"{rank}-may-join").exists, "its turn")
    model = nn.Linear(1, 1)
    nn.init.constant_(model.weight, rank + 5)
    with DistributedOptimizer(
        model, torch.optim.SGD(model.parameters()), servers, workers=3
    ) as optimizer:
        assert (optimizer.rank, model.weight.item()) == (rank, 5)


def test_on_named_shards_rank_0_gives_the_weights_though_it_comes_last(processes, tmp_path):
    shards = processes.shards(1)
    run = start_ranks(processes, start_in_reverse, 3, shards.servers)
    for rank in (1, 0):
        shards[0].wait_for(f"worker {2 - rank} .* joined")
        (tmp_path / f"{rank}-may-join").touch()
    run.wait()

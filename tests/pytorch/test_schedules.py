"""A scheduler follows the job: after a return, a restart and a rollback."""

import pytest
import torch
from torch.optim import lr_scheduler

from harness import in_threads, wait_until
from harness.psctl import status
from libworker.torch import DataLoader, DistributedOptimizer, LocalOptimizer

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["worker", "shards"])
def update(request):
    return request.param


class Around(lr_scheduler.LRScheduler):
    """As the packages for warming up are written."""

    def __init__(self, optimizer):
        self.after = lr_scheduler.ExponentialLR(optimizer, 0.9)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > 3:
            self.after.step()
        return self.after.get_last_lr()


SCHEDULERS = {
    "around": Around,
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 40),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, 40),
    "chained": lambda optimizer: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    ),
}


class Trainer:
    """Its gradient is 1, and it calls its scheduler after every `period` steps of the job."""

    def __init__(self, servers, kind="cosine", period=1, every=None, **options):
        self.model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.model.weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.scheduler = SCHEDULERS[kind](self.optimizer)
        self.period, self.every, self.steps, self.rates = period, every, 0, {}
        if servers:
            wrapper = LocalOptimizer if every else DistributedOptimizer
            options |= {"every": every} if every else {}
            self.optimizer = wrapper(self.model, self.optimizer, servers, **options)

    def run_to(self, end):
        while (step := self.current_step()) < end:
            self.optimizer.zero_grad()
            self.model.weight.sum().backward()
            self.optimizer.step()
            self.steps += 1
            self.rates[step] = [self.optimizer.param_groups[0][key] for key in ("lr", "momentum")]
            if (step + 1) % self.period == 0:
                self.scheduler.step()
        return self

    def current_step(self):
        if not hasattr(self.optimizer, "token"):
            return self.steps
        return self.optimizer.token.step * (self.every or 1) + self.steps % (self.every or 1)


@pytest.mark.parametrize(
    ("kind", "period", "stop", "every"),
    [
        *((kind, 1, 7, None) for kind in SCHEDULERS),
        ("cosine", 4, 10, None),
        ("cosine", 4, 12, None),  # between two epochs
        ("cosine", 1, 9, 3),
    ],
)
def test_the_only_worker_returns(processes, kind, period, stop, every, update):
    servers = processes.shards(1).servers
    options = {"every": every} if every else {"update": update}
    Trainer(servers, kind, period, **options).run_to(stop).optimizer.close()
    returned = Trainer(servers, kind, period, **options).run_to(21)
    returned.optimizer.finish()
    alone = Trainer(None, kind, period).run_to(21)
    assert returned.rates == {step: alone.rates[step] for step in range(stop, 21)}
    assert returned.model.weight.item() == pytest.approx(alone.model.weight.item(), rel=1e-6)


def test_a_wrong_forecast_is_corrected_by_the_others(processes, update):
    servers = processes.shards(1).servers
    senior = Trainer(servers, period=4, update=update).run_to(
        3
    )  # the scheduler has not shown its period yet

    def go_on():
        wait_until(lambda: len(status(processes, servers)["workers"]) == 2, "the second worker")
        senior.run_to(12).optimizer.finish()

    def join():
        with (junior := Trainer(servers, period=4, update=update)).optimizer:
            return junior.run_to(12)

    junior = in_threads(go_on, join)[1]
    later = range(min(junior.rates) + 1, 12)
    assert [junior.rates[step] for step in later] == [senior.rates[step] for step in later] != []


def test_a_step_that_comes_again_takes_the_scheduler_back(processes, tmp_path, update):
    shards = processes.shards(2, "--checkpoint-dir", tmp_path, "--checkpoint-steps", 10)
    trainer = Trainer(shards.servers, update=update).run_to(16)
    for shard in shards:
        shard.wait_for(r"checkpoint.* step 10\b")
    shards.restart(1)
    trainer.run_to(25).optimizer.finish()
    alone = Trainer(None).run_to(25)
    assert trainer.steps > 25
    assert trainer.rates == alone.rates
    assert trainer.model.weight.item() == pytest.approx(alone.model.weight.item(), rel=1e-6)


def test_a_rollback_to_the_start_takes_the_momentum_back(processes):
    shards = processes.shards(1)
    trainer = Trainer(shards.servers, "one-cycle", update="shards").run_to(8)
    shards.restart(0)
    trainer.run_to(12).optimizer.finish()
    alone = Trainer(None, "one-cycle").run_to(12)
    assert trainer.steps >= 20
    assert trainer.rates == alone.rates
    assert trainer.model.weight.item() == pytest.approx(alone.model.weight.item(), rel=1e-6)


def rates_by_epoch(servers, update, stop=None, at_step=None):
    """Epochs of 10 samples in batches of 4, so of 3 steps or 2."""
    model = torch.nn.Linear(1, 1)
    inner = torch.optim.SGD(model.parameters(), lr=1)
    optimizer = DistributedOptimizer(
        model, inner, servers, samples=4, total_samples=70, update=update
    )
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader, seen = DataLoader(range(10), optimizer), set()
    while not optimizer.done:
        for _ in loader:
            step, epoch = optimizer.token.step, loader.epoch
            if step == stop:
                optimizer.close()
                return seen
            if action := (at_step or {}).pop(step, None):
                action()
            optimizer.step()
            seen.add((epoch, inner.param_groups[0]["lr"]))
        scheduler.step()
    optimizer.finish()
    return seen


HALVING = {(epoch, 0.5**epoch) for epoch in range(7)}


@pytest.mark.parametrize("stop", [3, 7, 8, 10, 12])
def test_a_scheduler_of_uneven_epochs_resumes(processes, stop, update):
    servers = processes.shards(1).servers
    assert rates_by_epoch(servers, update, stop) | rates_by_epoch(servers, update) == HALVING


def test_a_rollback_into_an_earlier_epoch(processes, tmp_path, update):
    shards = processes.shards(1, "--checkpoint-dir", tmp_path, "--checkpoint-steps", 7)

    def crash():
        shards[0].wait_for(r"checkpoint.* step 7\b")
        shards.restart(0)

    assert rates_by_epoch(shards.servers, update, at_step={11: crash}) == HALVING


def test_in_async_mode_a_scheduler_counts_its_own_batches(processes):
    servers = processes.shards(1).servers
    early, late = in_threads(*[lambda: Trainer(servers, mode="async", workers=2)] * 2)
    with early.optimizer, late.optimizer:
        early.run_to(12)
        late.run_to(16)
        assert late.scheduler.last_epoch == late.steps


def test_a_rate_that_follows_a_metric_is_taken_over(processes, update):
    servers = processes.shards(1).servers

    def rate_after(steps):
        model = torch.nn.Linear(1, 1)
        optimizer = DistributedOptimizer(
            model, torch.optim.SGD(model.parameters(), 1), servers, update=update
        )
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=2)
        for _ in range(steps):
            optimizer.step()
            scheduler.step(1.0)
        optimizer.close()
        return optimizer.param_groups[0]["lr"]

    assert rate_after(5) == rate_after(1) == 0.3


def test_a_job_is_resumed_with_a_longer_schedule_and_another_rate(processes):
    servers = processes.shards(1).servers

    def rates(lr, length, steps, wrap=True):
        model, seen = torch.nn.Linear(1, 1), []
        optimizer = torch.optim.SGD(model.parameters(), lr)
        optimizer = DistributedOptimizer(model, optimizer, servers) if wrap else optimizer
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, length)
        for _ in range(steps):
            model(torch.ones(1)).backward()
            seen.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
        return seen  # and the wrapper leaves as it is dropped

    rates(1, 10, 8)
    wait_until(lambda: not status(processes, servers)["workers"], "the first to leave")
    assert rates(0.5, 40, 4) == rates(0.5, 40, 12, wrap=False)[8:]

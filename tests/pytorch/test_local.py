"""Local SGD and DiLoCo, beside the same arithmetic in plain PyTorch."""

import pytest
import torch

import libworker
from harness import in_threads
from harness.torch_jobs import assert_same, batch, make_model, train_step
from libworker.torch import DataLoader, DistributedOptimizer, LocalOptimizer

pytestmark = pytest.mark.filterwarnings("error")

ROWS = (slice(0, 2), slice(2, 8))
WEIGHTS = (0.25, 0.75)


def inner(model):
    return torch.optim.Adagrad(model.parameters(), lr=0.01, eps=1e-3)  # which the shards lack


def in_one_process(rounds, **outer_options):
    shared, models = make_model(norm=True), [make_model(norm=True) for _ in ROWS]
    outer = torch.optim.SGD(shared.parameters(), **outer_options)
    optimizers = [inner(model) for model in models]
    for steps in rounds:
        for model, optimizer, rows in zip(models, optimizers, ROWS, strict=True):
            model.load_state_dict(shared.state_dict())
            for step in steps:
                train_step(model, optimizer, batch(step, rows))
        for name, tensor in shared.state_dict(keep_vars=True).items():
            mean = sum(w * m.state_dict()[name] for w, m in zip(WEIGHTS, models, strict=True))
            if tensor.requires_grad:
                tensor.grad = tensor.detach() - mean
            else:
                tensor.copy_(mean)
        outer.step()
    return shared


@pytest.mark.parametrize(
    "outer", [None, {"lr": 0.7, "momentum": 0.9, "nesterov": True}], ids=["local-sgd", "diloco"]
)
def test_rounds_of_any_optimizer_with_a_short_last_one(processes, outer):
    job = {"servers": processes.shards(2).servers, "workers": 2, "every": 4}
    job["outer"] = outer and libworker.SGD(**outer)

    def work(rows):
        model = make_model(norm=True)
        with LocalOptimizer(
            model, inner(model), samples=rows.stop - rows.start, **job
        ) as optimizer:
            for step in range(14):
                train_step(model, optimizer, batch(step, rows))
            assert optimizer.state_dict()["state"][0]["step"] == 14
        return model

    first, second = in_threads(*(lambda rows=rows: work(rows) for rows in ROWS))
    rounds = [range(start, min(start + 4, 14)) for start in range(0, 14, 4)]
    assert_same(first, second, 0)
    assert_same(first, in_one_process(rounds, **(outer or {"lr": 1})), 1e-5)


def test_every_50_steps_sends_a_fiftieth_of_the_bytes(processes):
    servers = processes.shards(1).servers

    def bytes_of(wrapper, **options):
        model = make_model()
        sgd = torch.optim.SGD(model.parameters())
        with wrapper(model, sgd, servers, transport="tcp", **options) as optimizer:
            start = optimizer.stats
            for step in range(100):
                train_step(model, optimizer, batch(step))
        end = optimizer.stats
        return end.bytes_sent + end.bytes_received - start.bytes_sent - start.bytes_received

    assert bytes_of(DistributedOptimizer, update="shards") / bytes_of(LocalOptimizer, every=50) > 49


def descend(servers, steps, slope=1, every=4, dtype=torch.float32, start=0, **options):
    model = torch.nn.Linear(1, 1, bias=False, dtype=dtype)
    torch.nn.init.constant_(model.weight, start)
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    with LocalOptimizer(model, sgd, servers, every=every, **options) as optimizer:
        for _ in range(steps):
            optimizer.zero_grad()
            with optimizer.no_sync():
                (slope * model.weight.sum()).backward()
            optimizer.step()
    return model.weight.item()


def test_a_short_round_weighs_less(processes):
    servers = processes.shards(1).servers
    ends = in_threads(*(lambda n=n: descend(servers, n, workers=2) for n in (1, 3)))
    assert ends == [-(1 * 1 + 3 * 3) / 4] * 2


def test_async_rounds_add_up_to_the_mean(processes):
    job = {"workers": 2, "mode": "async", "max_staleness": 1}
    servers = processes.shards(1).servers
    assert min(in_threads(*[lambda: descend(servers, 8, **job)] * 2)) == -8


def test_rounding_to_bfloat16_does_not_undo_small_outer_steps():
    outer = libworker.SGD(lr=2**-8)
    assert descend(None, 128, 2**-4, 1, torch.bfloat16, 1, outer=outer) == 1 - 2**-5
    assert descend(None, 1, 0, 1, torch.bfloat16, 1, outer=outer) == 1


def test_a_grad_scaler_skips_a_step_and_the_round_goes_on():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    sgd, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("cpu")
    with LocalOptimizer(model, sgd, every=2, samples=1, total_samples=4) as optimizer:
        for slope in DataLoader(torch.tensor([1, torch.inf, 2, 4]), optimizer):
            optimizer.zero_grad()
            scaler.scale((slope * model.weight).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert model.weight.item() == -7

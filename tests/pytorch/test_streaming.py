"""Streaming DiLoCo: the arithmetic, that it does not wait, and its reconnections."""

import pytest
import torch

import libworker
from harness import in_threads, wait_until
from harness.torch_jobs import assert_same, batch, make_model, train_step
from harness.torch_relay import Relay
from libworker.torch import DataLoader, LocalOptimizer

pytestmark = pytest.mark.filterwarnings("error")

ROWS = (slice(0, 2), slice(2, 8))
WEIGHTS = (0.25, 0.75)
DILOCO = {"lr": 0.7, "momentum": 0.9, "nesterov": True}


def inner(model):
    return torch.optim.Adagrad(model.parameters(), lr=0.01, eps=1e-3)


def in_one_process(tokens, period):
    """Two fragments: the largest parameter, and the rest. The last token hands in both."""
    shared, models = make_model(), [make_model() for _ in ROWS]
    outer = torch.optim.SGD(shared.parameters(), **DILOCO)
    optimizers = [inner(model) for model in models]
    names = [name for name, _ in shared.named_parameters()]
    fragments = [["4.weight"], [name for name in names if name != "4.weight"]]

    def train(token):
        for model, optimizer, rows in zip(models, optimizers, ROWS, strict=True):
            for step in range(token * period, (token + 1) * period):
                train_step(model, optimizer, batch(step, rows))

    def exchange(due):
        sent = [{it: model.get_parameter(it).detach().clone() for it in due} for model in models]
        outer.zero_grad()
        for name in due:
            mean = sum(weight * each[name] for weight, each in zip(WEIGHTS, sent, strict=True))
            shared.get_parameter(name).grad = shared.get_parameter(name).detach() - mean
        outer.step()
        return sent

    for token in range(tokens - 1):
        sent = exchange(fragments[token % 2] if token else [])
        train(token)
        for model, then in zip(models, sent, strict=True):
            for name, value in then.items():
                model.get_parameter(name).data += shared.get_parameter(name).data - value
    train(tokens - 1)
    exchange(names)
    return shared


def test_two_workers_beside_the_same_arithmetic_in_plain_pytorch(processes):
    job = {"servers": processes.shards(2).servers, "workers": 2, "every": 4, "fragments": 2}
    job |= {"steps": 7, "outer": libworker.SGD(**DILOCO)}

    def work(rows):
        model, samples = make_model(), rows.stop - rows.start
        with LocalOptimizer(model, inner(model), samples=samples, **job) as optimizer:
            for step in range(14):
                train_step(model, optimizer, batch(step, rows))
            assert optimizer.done
        return model

    first, second = in_threads(*(lambda rows=rows: work(rows) for rows in ROWS))
    assert_same(first, second, 0)
    assert_same(first, in_one_process(7, 2), 1e-5)


class Climber:
    """Each step adds `slope` to every number of three parameters, and 1 to a buffer."""

    SIZE = 2 * 4096

    def __init__(self, servers, slope=1, **options):
        self.model = torch.nn.ParameterList(torch.zeros(self.SIZE) for _ in range(3))
        self.model.register_buffer("count", torch.zeros(1))
        self.sgd = torch.optim.SGD(self.model.parameters(), lr=1)
        options = {"every": 12, "fragments": 3, "transport": "tcp", **options}
        self.optimizer = LocalOptimizer(self.model, self.sgd, servers, **options)
        self.slope = slope

    def climb(self, steps):
        for _ in range(steps):
            for parameter in self.model:
                parameter.grad = torch.full([self.SIZE], -float(self.slope))
            self.model.count += 1
            self.optimizer.step()
        return self

    def await_token(self):
        """One that is on its way when a connection breaks is lost, with its step."""
        if coming := self.optimizer._member._coming:
            wait_until(coming.done, "the next token")

    def heights(self):
        return torch.cat(list(self.model)).unique().tolist()

    def finish(self):
        self.optimizer.finish()
        return self.heights()


@pytest.mark.parametrize("steps", [1, 4, 30])
def test_finishing_hands_in_every_step(processes, steps):
    servers = processes.shards(2).servers

    def work(slope):
        climber = Climber(servers, slope, workers=2).climb(steps)
        return climber.finish(), climber.model.count.item()

    assert in_threads(lambda: work(1), lambda: work(3)) == [([2 * steps], steps)] * 2


def test_a_worker_that_finishes_early_weighs_no_more_than_the_other(processes):
    servers = processes.shards(1).servers
    ends = in_threads(
        *(lambda n=n: Climber(servers, workers=2).climb(n).finish() for n in (20, 60))
    )
    assert 56 <= min(ends[1]) <= max(ends[1]) <= 60  # a short round is in each mean once


def test_async_fragments_add_up_to_the_mean(processes):
    servers = processes.shards(1).servers
    pair = in_threads(*[lambda: Climber(servers, workers=2, mode="async")] * 2)
    pair[0].climb(24).optimizer._member._settle()  # and stays, so that there are two throughout
    assert pair[1].climb(24).finish() == [24]
    pair[0].optimizer.close()


def test_training_goes_on_while_a_fragment_has_no_answer(processes):
    with Relay(processes.shards(1).servers) as relay:
        climber = Climber(relay.address).climb(7)
        climber.await_token()
        wait_until(lambda: all(map(climber.optimizer._member._worker.ready, range(5))), "values")
        relay.swallow("up")
        climber.climb(4)
        wait_until(lambda: relay.bytes["up"] > 4 * Climber.SIZE, "the fragment")
        assert climber.heights() == [11]
        relay.cut()
        assert climber.climb(19).finish() == [30]


@pytest.mark.parametrize(("wire", "size"), [("fp32", 4), ("int8", 1)])
def test_only_a_fragment_travels(processes, wire, size):
    climber = Climber(processes.shards(1).servers, wire=wire).climb(12)
    start = climber.optimizer.stats
    end = climber.climb(240).optimizer.stats
    assert all(abs(height - 252) < 0.1 for height in climber.finish())
    for moved in (end.bytes_sent - start.bytes_sent, end.bytes_received - start.bytes_received):
        assert 0.98 < moved / (60 * Climber.SIZE * size) < 1.15


@pytest.mark.parametrize("length", [{}, {"steps": 10}], ids=["own-length", "job-length"])
@pytest.mark.parametrize("before", [2, 9, 22, 34, 38])
def test_a_shard_restarts_and_each_step_counts_once(processes, before, length):
    shards = processes.shards(2)
    climber = Climber(shards.servers, **length).climb(before)
    climber.await_token()
    shards.restart(1)
    assert climber.climb(40 - before).finish() == [40]
    assert climber.optimizer.stats.joins == 2


def test_a_late_worker_takes_up_the_schedule_and_the_data(processes):
    job = {"servers": processes.shards(1).servers, "every": 4, "fragments": 2}
    job |= {"samples": 2, "total_samples": 400}
    seen, rates = [], []

    def start():
        model = torch.nn.Linear(1, 1)
        optimizer = LocalOptimizer(model, torch.optim.SGD(model.parameters(), lr=1), **job)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        for samples in DataLoader(torch.arange(400), optimizer):
            optimizer.zero_grad()
            model(torch.ones(1)).backward()
            optimizer.step()
            seen.extend(samples.tolist())
            scheduler.step()
            yield optimizer
        optimizer.finish()
        rates.append((scheduler.get_last_lr(), model.weight.item()))

    def go_on():
        wait_until(lambda: next(first).world == 2, "the second worker")
        list(first)

    first = start()
    for _ in range(20):
        next(first)
    in_threads(go_on, lambda: list(start()))
    assert sorted(seen) == list(range(400))
    assert rates[0][1] == rates[1][1]
    assert rates[0][0] == pytest.approx(rates[1][0], rel=0.025)


def test_weights_that_are_loaded_after_wrapping_count():
    climber = Climber(None, transport="auto")
    climber.model.load_state_dict({k: v + 100 for k, v in climber.model.state_dict().items()})
    assert climber.climb(20).finish() == [120]


def test_a_change_that_is_not_finite_is_dropped(caplog):
    climber = Climber(None, transport="auto").climb(13)
    climber.model[1].data[5] = torch.nan
    assert max(climber.climb(23).finish()) < 36
    assert "'1' is not finite" in caplog.text
    assert all(height >= 20 for height in climber.heights())


@pytest.mark.parametrize(
    ("fragments", "reason"), [(0, "1 or more"), (5, "must divide"), (4, "than the 3 parameters")]
)
def test_a_wrong_number_of_fragments(fragments, reason):
    with pytest.raises(libworker.ArgumentError, match=reason):
        Climber(None, fragments=fragments)

"""LocalOptimizer loses no round, and counts none twice, whenever its connections break."""

import pytest
import torch

import libworker
from harness import in_threads, wait_until
from harness.torch_relay import Relay
from libworker.torch import LocalOptimizer

pytestmark = pytest.mark.filterwarnings("error")

EVERY = 50
SIZE = 4 * 4096  # four chunks, so two on each of two shards
SHARD_BYTES = 2 * 4096 * 4
DILOCO = {"lr": 0.5, "momentum": 0.5, "nesterov": True}


class Climber:
    """Each step adds `slope` to every number of the model, and 1 to a buffer."""

    def __init__(self, servers, slope=1, **options):
        self.model = torch.nn.Module()
        self.model.height = torch.nn.Parameter(torch.zeros(SIZE))
        self.model.register_buffer("count", torch.zeros(1))
        sgd = torch.optim.SGD(self.model.parameters(), lr=1)
        self.optimizer = LocalOptimizer(
            self.model, sgd, servers, every=EVERY, transport="tcp", **options
        )
        self.slope = slope

    def climb(self, steps):
        for _ in range(steps):
            self.model.height.grad = torch.full([SIZE], -float(self.slope))
            self.model.count += 1
            self.optimizer.step()

    def notice_loss(self):
        wait_until(lambda: self.optimizer._member._worker.stale, "the worker to notice")

    def finish(self):
        """Trains to the job's length, if it has one, and returns the model's distinct numbers."""
        while any(self.optimizer._member._limits) and not self.optimizer.done:
            self.climb(1)
        self.optimizer.finish()
        return self.model.height.unique().tolist()


@pytest.mark.parametrize("steps", [0, 3], ids=["own-length", "job-length"])
@pytest.mark.parametrize("before", [25, 75, 125])
@pytest.mark.parametrize("count", [1, 2])
def test_a_shard_restarts_in_any_round(processes, count, before, steps):
    shards = processes.shards(count)
    climber = Climber(shards.servers, steps=steps)
    climber.climb(before)
    shards.restart(count - 1)
    climber.notice_loss()
    climber.climb(150 - before)
    assert climber.optimizer.done == bool(steps)
    assert climber.finish() == [150]
    assert climber.model.count == 150


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("before", [75, 125])
def test_the_shards_get_a_round_that_an_eviction_interrupted(processes, before, mode):
    servers = processes.shards(1).servers
    with Relay(servers) as relay:
        climber = Climber(relay.address, mode=mode)
        climber.climb(before)
        relay.cut()
        climber.notice_loss()
        climber.climb(150 - before)
        assert climber.finish() == [150]
    assert climber.optimizer.stats.joins == 2


@pytest.mark.parametrize("wire", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("lost", ["up", "down"], ids=["half-arrives", "no-reply"])
@pytest.mark.parametrize("outer", [None, DILOCO], ids=["local-sgd", "diloco"])
def test_a_push_that_is_cut_off_counts_once(processes, outer, lost, wire):
    shards = processes.shards(2)
    least = SHARD_BYTES // {"fp32": 1, "bf16": 2, "int8": 4}[wire]
    with Relay(shards.addresses[0]) as first, Relay(shards.addresses[1]) as second:
        servers = [first.address, second.address]
        climber = Climber(servers, outer=outer and libworker.SGD(**outer), wire=wire)
        climber.climb(2 * EVERY - 1)
        first.swallow(None)
        second.swallow(lost)

        def cut():
            wait_until(lambda: min(first.bytes["down"], second.bytes[lost]) > least, "the push")
            second.cut()

        in_threads(lambda: climber.climb(1), cut)
        climber.climb(EVERY)
        heights = climber.finish()

    def after(*changes):
        value = torch.zeros(1, requires_grad=True)
        sgd = torch.optim.SGD([value], **(outer or {"lr": 1}))
        for change in changes:
            value.grad = torch.tensor([-float(change)])
            sgd.step()
        return value.item()

    late = after(50, 100) if lost == "up" else after(50, 50, 50)
    rounding = {"fp32": 0, "bf16": 2**-8, "int8": 2**-7}[wire]
    ends = sorted([late, after(50, 50, 50)])
    assert len(heights) <= 2
    assert [heights[0], heights[-1]] == pytest.approx(ends, rel=rounding)


def two_near_their_second_exchange(servers, relay, steps):
    """The one behind the relay climbs three times as fast, so a round of both adds 100."""
    pair = in_threads(
        lambda: Climber(servers, 1, workers=2, steps=steps),
        lambda: Climber(relay.address, 3, workers=2, steps=steps),
    )
    in_threads(*(lambda it=it: it.climb(2 * EVERY - 1) for it in pair))
    return pair


def finish_with(stays, goes):
    wait_until(lambda: goes.optimizer.stats.joins == 2, "the worker to return")
    return stays.finish()


@pytest.mark.parametrize("noticed", [True, False])
def test_two_workers_end_as_if_one_had_never_been_evicted(processes, noticed):
    servers = processes.shards(1).servers
    with Relay(servers) as relay:
        stays, goes = two_near_their_second_exchange(servers, relay, steps=3)
        relay.swallow("up")
        if noticed:
            relay.cut()
            goes.notice_loss()

        def cut_and_go_on():
            if not noticed:
                wait_until(lambda: relay.bytes["up"], "the exchange to begin")
                relay.cut()
            return finish_with(stays, goes)

        assert in_threads(goes.finish, cut_and_go_on) == [[300]] * 2


def test_a_push_that_counted_among_others_is_not_repeated(processes):
    servers = processes.shards(1).servers
    with Relay(servers) as relay:
        stays, goes = two_near_their_second_exchange(servers, relay, steps=4)
        relay.swallow(None)

        def cut_and_go_on():
            wait_until(lambda: relay.bytes["up"] > 2 * SHARD_BYTES, "the push")
            relay.swallow("down")
            stays.climb(1)
            relay.cut()
            return finish_with(stays, goes)

        # The third round is that of the one that stays, alone.
        assert in_threads(goes.finish, cut_and_go_on) == [[100 + 100 + 50 + 100]] * 2


def test_a_shard_restarts_under_two_workers(processes):
    shards = processes.shards(2)
    climbers = in_threads(*[lambda: Climber(shards.servers, workers=2, steps=4)] * 2)
    in_threads(*(lambda it=it: it.climb(75) for it in climbers))
    shards.restart(1)
    for climber in climbers:
        climber.notice_loss()
    assert [200] in in_threads(*(climber.finish for climber in climbers))


def test_rounds_that_a_rollback_repeats_are_not_carried_too(processes, tmp_path):
    def run(restart_at):
        folder = tmp_path / str(restart_at)
        shards = processes.shards(1, "--checkpoint-dir", folder, "--checkpoint-steps", 2)
        climber = Climber(shards.servers, outer=libworker.SGD(**DILOCO), steps=4)
        if restart_at:
            climber.climb(restart_at)
            shards[0].wait_for(r"checkpoint.* step 2\b")
            shards.restart(0)
        return climber.finish()

    assert run(125) == run(175) == run(0)

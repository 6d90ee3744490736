"""Optimizer state, read from the shards and written to them."""

from functools import partial

import numpy as np
import pytest
import torch

import libworker
from harness import DEADLINE_S, in_threads
from harness.counting import SHAPES, count, join, push_ones, values
from libworker import State

MOMENTUM = libworker.SGD(lr=1, momentum=0.5)
OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("RMSProp", {}),
    ("RMSProp", {"momentum": 0.5}),
    ("AdamW", {"lr": 0.02}),
    ("Adagrad", {"lr_decay": 0.5, "initial_accumulator_value": 2}),
]
PATHS = [("tcp", "fp32"), ("auto", "fp32"), ("tcp", "bf16"), ("auto", "bf16")]


def full(number, shape=SHAPES[1]):
    return np.full(shape, number, np.float32)


def momentum(number, updates=0, shape=SHAPES[1]):
    return State(updates, {"momentum_buffer": full(number, shape)})


def summary(state):
    return state.updates, {key: set(np.unique(array)) for key, array in state.arrays.items()}


class Twin:
    """torch.optim, on seeded gradients that bf16 holds exactly."""

    def __init__(self, name, settings):
        self.random = torch.Generator().manual_seed(1)
        self.parameters = [torch.randn(s, generator=self.random).requires_grad_() for s in SHAPES]
        kind = getattr(torch.optim, name.replace("Prop", "prop"))
        self.optimizer = kind(self.parameters, **settings)
        self.steps = 0

    def step(self):
        for parameter in self.parameters:
            parameter.grad = torch.randn(parameter.shape, generator=self.random).bfloat16().float()
        self.optimizer.step()
        self.steps += 1

    def value(self, variable):
        return self.parameters[variable].detach().numpy()

    def state(self, variable):
        state = self.optimizer.state[self.parameters[variable]]
        arrays = {k: v.numpy() for k, v in state.items() if k != "step" and v is not None}
        return State(self.steps, arrays)

    def check(self, worker):
        for variable in range(len(SHAPES)):
            ours, theirs = worker.get_state(variable), self.state(variable)
            assert (ours.updates, {*ours.arrays}) == (theirs.updates, {*theirs.arrays})
            for key, array in theirs.arrays.items():
                np.testing.assert_allclose(ours.arrays[key], array, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("transport", "wire"), PATHS)
def test_a_job_takes_over_from_pytorch_and_its_state_follows(processes, transport, wire):
    servers = processes.shards(2, "--threads", 3).servers

    def train(twin, optimizer):
        twin.step()
        twin.step()
        options = {"transport": transport, "wire": wire, "workers": 2, "keep_state": True}
        with join(servers, optimizer=optimizer, steps=3, **options) as w:
            assert w.stats.shared_shards == (2 if transport == "auto" else 0)
            for token in w.tokens():
                for variable in range(len(SHAPES) if token.step == 0 else 0):
                    w.set_state(variable, value=twin.value(variable), state=twin.state(variable))
                    sent = torch.tensor(twin.value(variable))
                    seen = sent.bfloat16().float() if wire == "bf16" else sent
                    np.testing.assert_array_equal(w.value(variable), seen.numpy())
                twin.check(w)
                twin.step()
                for variable, parameter in enumerate(twin.parameters):
                    w.push(variable, parameter.grad.numpy())
            twin.check(w)
            for variable in range(len(SHAPES)):
                np.testing.assert_allclose(w.pull(variable), twin.value(variable), atol=1e-5)

    for name, settings in OPTIMIZERS:
        optimizer = getattr(libworker, name)(**settings)
        in_threads(*(partial(train, Twin(name, settings), optimizer) for _ in range(2)))


def test_state_is_that_of_the_tokens_step_while_others_run_ahead(processes):
    servers = processes.shards(2).servers
    with join(servers, optimizer=MOMENTUM) as slow, join(servers, optimizer=MOMENTUM) as fast:
        for step, expected in enumerate([0, 1, 1.5]):
            count(fast, 1)
            slow.next_step()
            assert summary(slow.get_state(1)) == (step, {"momentum_buffer": {expected}})
            push_ones(slow)


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_no_chunk_is_torn_in_async_mode(processes, transport):
    """With both betas at 0 the moments are the last gradient and its square."""
    servers = processes.shards(2).servers
    shape = (1 << 23,)  # in the largest chunks, whose state no socket takes at once
    options = {"mode": "async", "optimizer": libworker.Adam(betas=(0, 0))}
    reading = [True]

    def push():
        with join(servers, [shape], **options) as worker:
            while reading:
                step = worker.next_step().step
                worker.wait(0)
                worker.gradient(0)[...] = step % 100 + 1
                worker.push(0, worker.gradient(0))

    def read():
        with join(servers, [shape], observer=True, transport=transport, **options) as observer:
            seen = set()
            while len(seen) < 3:
                state = observer.get_state(0)
                first, second = (array.reshape(-1, 1 << 17) for array in state.arrays.values())
                assert (first == first[:, :1]).all() and (second == first[:, :1] ** 2).all()
                seen.add(state.updates)
            reading.clear()

    in_threads(push, read)


def test_any_kind_of_variable_is_set_and_a_later_worker_sees_it(processes):
    servers = processes.shards(2).servers

    def joined():
        worker = libworker.Worker(servers, optimizer=MOMENTUM, timeout=DEADLINE_S)
        for kind in ("trained", "averaged", "frozen"):
            worker.declare(kind, shape=SHAPES[1], kind=kind)
        worker.declare("empty", shape=(0,))
        worker.join()
        return worker

    with joined() as worker:
        worker.next_step()
        later = joined()
        worker.set_state(0, state=momentum(4, 9))
        for variable in range(3):
            worker.set_state(variable, value=full(variable + 1))
        worker.set_state(3, value=full(0, (0,)), state=momentum(0, 0, (0,)))
        assert worker.get_state(3).arrays["momentum_buffer"].shape == (0,)
        with pytest.raises(libworker.ArgumentError, match="'frozen' is not trained"):
            worker.get_state(2)
        with pytest.raises(libworker.ArgumentError, match="'averaged' is not trained"):
            worker.set_state(1, state=momentum(1))
        worker.push(0, full(1))
        with pytest.raises(libworker.OrderError, match="frozen, so that must come before"):
            worker.set_state(2, value=full(8))
        worker.next_step()
        with later:
            assert later.next_step().step == 1
            assert [set(np.unique(later.pull(v))) for v in range(3)] == [{-2}, {2}, {3}]
            assert summary(later.get_state(0)) == (10, {"momentum_buffer": {3}})


@pytest.mark.parametrize("options", [{"mode": "async"}, {"aggregate": 1}])
def test_a_late_worker_cannot_overwrite_live_state(processes, options):
    servers = processes.shards(2).servers
    options = {"optimizer": MOMENTUM, "workers": 2, **options}
    with join(servers, **options) as early, join(servers, **options) as late:
        in_threads(early.next_step, late.next_step)
        early.set_state(1, value=full(10), state=momentum(4, 9))
        push_ones(early)
        early.next_step()
        assert set(np.unique(early.pull(1))) == {7}
        late.set_state(1, value=full(10), state=momentum(4, 9))
        assert set(np.unique(late.value(1))) == {7}
        assert summary(late.get_state(1)) == (10, {"momentum_buffer": {3}})


def test_mistakes_are_named_and_change_nothing():
    good = {"exp_avg": full(-1), "exp_avg_sq": full(1)}
    spoiled = full(1)
    spoiled[-1, -1] = np.inf
    with join(None, optimizer=libworker.Adam(), steps=2) as worker:
        with pytest.raises(libworker.OrderError, match="token of the job's step 0"):
            worker.set_state(1, value=full(1))
        worker.next_step()
        for arguments, sentence in [
            ({}, "nothing to set"),
            ({"value": spoiled}, "the value given for 'v1' is not finite"),
            ({"value": full(1, (3,))}, "must have the shape"),
            ({"state": momentum(1)}, r"must have the arrays \['exp_avg', 'exp_avg_sq'\]"),
            ({"state": State(-1, good)}, "updates must be from 0"),
            ({"state": State(1, {**good, "exp_avg_sq": full(-1)})}, "squares .* is negative"),
            (
                {"value": full(1), "state": State(1, {**good, "exp_avg": full(np.nan)})},
                "the optimizer state given for 'v1' is not finite",
            ),
        ]:
            with pytest.raises(libworker.ArgumentError, match=sentence):
                worker.set_state(1, **arguments)
        assert values(worker) == {0}
        assert summary(worker.get_state(1)) == (0, {"exp_avg": {0}, "exp_avg_sq": {0}})
        push_ones(worker)
        for call in (lambda: worker.get_state(1), lambda: worker.set_state(1, value=full(1))):
            with pytest.raises(libworker.OrderError, match="'v1': it was pushed in this step"):
                call()
        worker.next_step()
        with pytest.raises(libworker.OrderError, match="token of the job's step 0"):
            worker.set_state(1, value=full(1))
        assert worker.next_step() is None
        with pytest.raises(libworker.OrderError, match="use keep_state"):
            worker.get_state(1)


def test_keep_state_holds_the_shards_until_finish_but_not_the_checkpoint(processes):
    shards = processes.shards(2, "--exit-when-done", "--checkpoint-dir", "saved")
    with join(shards.servers, optimizer=MOMENTUM, steps=2, keep_state=True) as worker:
        count(worker, 2)
        assert worker.next_step() is None
        for shard in shards:
            shard.wait_for("wrote the checkpoint of step 2")
        assert summary(worker.get_state(1)) == (2, {"momentum_buffer": {1.5}})
        worker.finish()
        with pytest.raises(libworker.OrderError, match="has left its job"):
            worker.get_state(1)
        for shard in shards:
            shard.wait()


def give_up(worker, shard, call):
    """Leaves the shard frozen."""
    worker.timeout = 0.05
    shard.freeze()
    with pytest.raises(TimeoutError):
        call()
    worker.timeout = DEADLINE_S


def test_a_call_that_timed_out_leaves_nothing_old_behind(processes):
    shards = processes.shards(2, "--timeout", 3600)
    with join(shards.servers, optimizer=MOMENTUM) as worker:
        worker.next_step()
        give_up(worker, shards[1], lambda: worker.set_state(1, value=full(5), state=momentum(8)))
        shards[1].thaw()
        worker.set_state(1, value=full(5), state=momentum(2))
        give_up(worker, shards[1], lambda: worker.get_state(1))
        shards[1].thaw()
        push_ones(worker)
        worker.next_step()
        assert summary(worker.get_state(1)) == (1, {"momentum_buffer": {2}})
        assert set(np.unique(worker.pull(1))) == {3}


@pytest.mark.parametrize("reads", [True, False])
def test_a_lost_shard_ends_the_wait_and_the_next_step_works(processes, reads):
    shards = processes.shards(2, "--timeout", 3600, "--checkpoint-dir", "none")

    def call():
        return worker.get_state(1) if reads else worker.set_state(1, value=full(5))

    with join(shards.servers, optimizer=MOMENTUM) as worker:
        worker.next_step()
        give_up(worker, shards[1], call)
        shards.restart(1)
        with pytest.raises(libworker.LostError, match="try again" if reads else "start again"):
            call()
        assert worker.next_step().step == 1
        assert summary(worker.get_state(1)) == (0, {"momentum_buffer": {0}})

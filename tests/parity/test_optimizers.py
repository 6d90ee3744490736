"""Each optimizer on a real shard follows torch.optim for 20 steps."""

import numpy as np
import pytest
import torch
from safetensors import safe_open

import libworker
from harness import DEADLINE_S, in_threads

STEPS = 20
SHAPES = [(130, 77), (33,), (5, 3, 3)]  # the first takes several chunks
SECOND_GROUP = {"lr": 0.003, "weight_decay": 0.2}

CASES = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.05}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True, "weight_decay": 0.01}),
    ("RMSProp", {}),
    ("RMSProp", {"lr": 0.02, "alpha": 0.9, "eps": 0.1, "momentum": 0.5, "weight_decay": 0.01}),
    ("Adam", {}),
    ("Adam", {"lr": 0.02, "betas": (0.7, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.3}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.5, "eps": 0.1}),
]


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_follows_pytorch(name, settings, mode):
    random = np.random.default_rng(1)
    initial = [random.standard_normal(shape, np.float32) for shape in SHAPES]
    parameters = [torch.tensor(array, requires_grad=True) for array in initial]
    groups = [{"params": parameters[:2]}, {"params": parameters[2:], **SECOND_GROUP}]
    theirs = getattr(torch.optim, name.replace("Prop", "prop"))(groups, **settings)
    first_rates = [group["lr"] for group in theirs.param_groups]

    def compare():
        for variable, parameter in enumerate(parameters):
            expected = parameter.detach().numpy()
            np.testing.assert_allclose(worker.pull(variable), expected, rtol=1e-6, atol=1e-6)

    ours = getattr(libworker, name)(**settings)
    with libworker.Worker(optimizer=ours, mode=mode, steps=STEPS, samples=3, timeout=120) as worker:
        for variable, array in enumerate(initial):
            worker.declare(f"v{variable}", array)
        worker.set_group(2, worker.add_group(**SECOND_GROUP))
        worker.join()
        steps = 0
        for token in worker.tokens():
            compare()
            if token.step >= 5:  # until then, the rates are those that were declared
                for number, group in enumerate(theirs.param_groups):
                    group["lr"] = first_rates[number] * (1.5 - token.step / STEPS)
                    worker.set_learning_rate(group["lr"], number)
            for variable, parameter in enumerate(parameters):
                # Without a gradient, a variable's value, state and count of steps all stand still.
                parameter.grad = None
                if variable != 1 or token.step % 3 != 2:
                    gradient = random.standard_normal(SHAPES[variable], np.float32)
                    worker.push(variable, gradient)
                    parameter.grad = torch.tensor(gradient)
            theirs.step()
            steps += 1
        compare()
    assert steps == STEPS


# ---- A group for each kind, whose every setting changes from step to step

GROUP_SHAPE = (90, 70)  # two chunks


def optimizers_at(step):
    x = step % 4 / 4
    rate, decay = 0.02 + x / 50, x / 10
    return [
        libworker.SGD(rate, weight_decay=decay),
        libworker.Adam(rate, (0.9 - x / 2, 0.99 - x / 10), 1e-3 + x, decay),
        libworker.SGD(rate, 0.75 - x, decay, nesterov=step % 3 == 1),  # a momentum of 0 too
        libworker.Adagrad(rate, x, decay, initial_accumulator_value=0.25, eps=1e-3 + x),
        libworker.RMSProp(rate, 0.9 - x, 0.1 + x, decay, 0.75 - x),
        libworker.AdamW(rate, (0.5 + x / 2, 0.9 + x / 10), 0.1 + x, decay),
    ]


GROUPS = range(len(optimizers_at(0)))


def gradient_at(step, group):
    return np.random.default_rng([step + 1, group]).standard_normal(GROUP_SHAPE, np.float32)


def in_pytorch(steps):
    """Each group's value, and its state."""
    results = []
    for group, first in enumerate(optimizers_at(0)):
        parameter = torch.tensor(gradient_at(-1, group), requires_grad=True)
        kind = getattr(torch.optim, type(first).__name__.replace("Prop", "prop"))
        optimizer = kind([parameter], **vars(first))
        for step in range(steps):
            optimizer.param_groups[0].update(vars(optimizers_at(step)[group]))
            parameter.grad = torch.tensor(gradient_at(step, group))
            optimizer.step()
        state = {k: v.numpy() for k, v in optimizer.state[parameter].items() if k != "step"}
        results.append((parameter.detach().numpy(), state))
    return results


def join_groups(servers, **options):
    first, *others = optimizers_at(0)
    worker = libworker.Worker(servers, optimizer=first, timeout=DEADLINE_S, **options)
    for group in GROUPS:
        worker.declare(f"v{group}", gradient_at(-1, group))
    worker.declare("constant", np.ones(GROUP_SHAPE, np.float32), kind="frozen")
    for group, optimizer in enumerate(others, 1):
        worker.set_group(group, worker.add_optimizer(optimizer))
    worker.join()
    return worker


def check_groups(worker, steps):
    for group, (value, state) in enumerate(in_pytorch(steps)):
        np.testing.assert_allclose(worker.pull(group), value, rtol=1e-5, atol=1e-5)
        arrays = worker.get_state(group).arrays
        assert steps == 0 or arrays.keys() == state.keys()
        for name, array in state.items():
            np.testing.assert_allclose(arrays[name], array, rtol=1e-5, atol=1e-5)


def push_groups(worker, step, settings_of=None):
    for group, optimizer in enumerate(optimizers_at(step if settings_of is None else settings_of)):
        worker.set_optimizer(optimizer, group)
        worker.push(group, gradient_at(step, group))
        worker.set_optimizer(optimizers_at(step + 2)[group], group)  # too late for that push


@pytest.mark.parametrize(("mode", "transport"), [("sync", "tcp"), ("async", "auto")])
def test_groups_of_every_kind_follow_pytorch(processes, mode, transport):
    servers = processes.shards(2, "--threads", 2).servers
    with join_groups(servers, mode=mode, transport=transport, steps=9, keep_state=True) as worker:
        for token in worker.tokens():
            check_groups(worker, token.step)
            push_groups(worker, token.step)
        check_groups(worker, 9)


def test_a_step_has_the_settings_of_its_oldest_worker(processes):
    shards = processes.shards(1)
    pair = in_threads(*[lambda: join_groups(shards.servers, workers=2)] * 2)
    with pair[0], pair[1]:
        for step in range(4):
            for worker in pair[:: (-1) ** step]:
                is_older = worker.next_step().rank == 0
                check_groups(worker, step)
                push_groups(worker, step, step if is_older else step + 12 + step % 2)
    shards[0].wait_for(r"in step 1 worker \d has learning rate .* the older worker's is used")


def test_groups_outlive_a_rollback_and_resume_on_other_shards(processes, tmp_path):
    shards = processes.shards(2, "--checkpoint-dir", "saved", "--checkpoint-steps", 4)
    seen = []
    with join_groups(shards.servers, steps=7) as worker:
        for token in worker.tokens():
            seen.append(token.step)
            if seen == list(range(7)):
                for shard in shards:
                    shard.wait_for(r"checkpoint.* step 4\b")
                shards.restart(1)
            push_groups(worker, token.step)
    assert seen.count(5) == 2
    for shard in shards:
        shard.stop()

    # Each array of state holds only the groups that have it.
    sizes = np.zeros(3)
    for path in (tmp_path / "saved").glob("step-000000007.*"):
        with safe_open(path, "np") as file:
            assert file.metadata()["psd_checkpoint"] == "2"
            sizes += [file.get_tensor(name).size for name in ("values", "state.0", "state.1")]
    assert list(sizes / 6304) == [7, 5, 3]  # a variable with its padding

    servers = processes.shards(3, "--checkpoint-dir", "saved").servers
    with join_groups(servers, steps=10, keep_state=True) as worker:
        assert [push_groups(worker, it.step) or it.step for it in worker.tokens()] == [7, 8, 9]
        check_groups(worker, 10)


@pytest.mark.parametrize(
    ("group", "optimizer", "sentence"),
    [
        (1, libworker.AdamW(), "group 1 has the state of Adam, so its kind cannot change"),
        (3, libworker.Adagrad(), "its initial_accumulator_value cannot change"),
        (0, libworker.SGD(momentum=0.5), "group 0 was declared without momentum"),
        (1, libworker.Adam(betas=(0.9, 1)), "beta2 is 1"),
        (1, libworker.Adam(eps=-1), "must not be negative"),
        (6, libworker.SGD(), "there is no group 6"),
    ],
)
def test_what_cannot_change_is_refused_and_changes_nothing(group, optimizer, sentence):
    with join_groups(None) as worker:
        with pytest.raises(libworker.ArgumentError, match=sentence):
            worker.set_optimizer(optimizer, group)
        worker.next_step()
        for each in GROUPS:
            worker.push(each, gradient_at(0, each))
        worker.next_step()
        check_groups(worker, 1)

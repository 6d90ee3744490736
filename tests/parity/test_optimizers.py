"""Each optimizer on a real shard follows torch.optim for 20 steps."""

import numpy as np
import pytest
import torch

import libworker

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

"""What the wrappers refuse, and how they say so."""

import copy
import gc
import subprocess
import sys

import pytest
import torch
from torch import nn

import libworker
from harness import in_threads
from harness.torch_jobs import assert_same, batch, loss_of, make_model, make_optimizer, train_step
from libworker.torch import DistributedOptimizer, LocalOptimizer


def wrapped(model, servers=None, **options):
    return DistributedOptimizer(model, make_optimizer("sgd", model), servers, **options)


class Custom(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        (torch.optim.Adagrad, {}, "Adagrad"),
        (Custom, {}, "Custom"),
        (torch.optim.Adam, {"amsgrad": True}, "amsgrad"),
        (torch.optim.AdamW, {"maximize": True}, "maximize"),
        (torch.optim.RMSprop, {"centered": True}, "centered"),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.1}, "dampening"),
    ],
)
def test_what_the_shards_lack_is_named(kind, options, named):
    model = make_model()
    with pytest.raises(ValueError, match=rf"the shards lack .*{named}.*LocalOptimizer"):
        DistributedOptimizer(model, kind(model.parameters(), **options))


def test_groups_differ_only_in_rate_and_decay():
    model = make_model()
    groups = [{"params": model[0].parameters()}, {"params": model[4].parameters(), "eps": 0.1}]
    with pytest.raises(ValueError, match=r"group 1 has eps=0\.1"):
        DistributedOptimizer(model, torch.optim.Adam(groups))


def test_a_scheduler_of_momentum_is_refused():
    model = make_model()
    with wrapped(model) as optimizer:
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
        with pytest.raises(ValueError, match=r"momentum .*cycle_momentum=False"):
            train_step(model, optimizer, batch(0))


@pytest.mark.parametrize(
    ("make", "sentence"),
    [
        (lambda: nn.Linear(2, 2).double(), "'weight' is torch.float64"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), "'weight' is torch.complex64"),
        (lambda: nn.Linear(2, 2, device="meta"), "'weight' is .* on meta"),
        (lambda: nn.LazyLinear(2), "'weight' has no shape yet"),
        (nn.LazyBatchNorm1d, "has no shape yet"),
        (lambda: nn.Linear(2, 2).requires_grad_(False), "none of the optimizer's parameters"),
    ],
)
def test_unfit_models(make, sentence):
    model = make()
    with pytest.raises((TypeError, ValueError), match=sentence):
        DistributedOptimizer(model, torch.optim.SGD(model.parameters()))


def test_wrong_arguments():
    model = make_model()
    inner = make_optimizer("sgd", model)
    with pytest.raises(TypeError, match="not SGD and Sequential"):
        DistributedOptimizer(inner, model)
    with pytest.raises(ValueError, match="not in the model"):
        DistributedOptimizer(model[0], inner)
    with pytest.raises(ValueError, match="push must be"):
        DistributedOptimizer(model, inner, push="later")
    with pytest.raises(TypeError, match="worker_count"):
        DistributedOptimizer(model, inner, worker_count=2)
    with pytest.raises(ValueError, match="every must be 1 or more"):
        LocalOptimizer(model, inner, every=0)
    with DistributedOptimizer(model, inner) as optimizer:
        with pytest.raises(ValueError, match="wrapped already"):
            DistributedOptimizer(model, optimizer)
        with pytest.raises(TypeError, match="use state_dict"):
            copy.deepcopy(optimizer)


def test_a_different_model_is_refused_by_the_job(processes):
    servers = processes.shards(1).servers
    other = make_model()
    other[6] = nn.Linear(300, 7)
    with wrapped(make_model(), servers), pytest.raises(libworker.RefusedError, match=r"6\.weight"):
        wrapped(other, servers)


def test_calls_out_of_order_leave_the_step_whole():
    model, reference = make_model(), make_model()
    train_step(reference, make_optimizer("sgd", reference), batch(0))
    optimizer = wrapped(model, push="backward")
    loss_of(model, batch(0)).backward()
    for call, sentence in [
        (loss_of(model, batch(1)).backward, "backward came again .*no_sync"),
        (optimizer.zero_grad, "between backward and step"),
        (optimizer.state_dict, "after a step"),
        (lambda: optimizer.set_samples(3), "before the step's first push"),
        (lambda: optimizer.add_param_group({"params": []}), "before wrapping"),
    ]:
        with pytest.raises(libworker.OrderError, match=sentence):
            call()
    optimizer.step()
    assert_same(model, reference)
    with pytest.raises(libworker.OrderError, match="before the first step"):
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.finish()
    optimizer.finish()
    with pytest.raises(libworker.OrderError, match="after finish"):
        optimizer.step()
    with pytest.raises(libworker.OrderError, match="before finish"):
        optimizer.state_dict()
    assert optimizer.stats.job_steps >= 1

    with wrapped(model) as again:  # the model is free for another job
        train_step(model, again, batch(1))


def test_a_step_past_the_end_warns():
    model = make_model()
    with wrapped(model, steps=1) as optimizer:
        train_step(model, optimizer, batch(0))
        final = copy.deepcopy(model)
        with pytest.warns(UserWarning, match="the job has ended"):
            train_step(model, optimizer, batch(1))
    assert_same(model, final, 0)


def test_changes_to_the_model_are_not_lost_in_silence():
    model = make_model()
    model[0].requires_grad_(False)
    with wrapped(model) as optimizer:
        train_step(model, optimizer, batch(0))
        with torch.no_grad():
            model[4].weight.clamp_(-0.01, 0.01)
        with pytest.warns(UserWarning, match="'4.weight' was changed outside the optimizer"):
            train_step(model, optimizer, batch(1))
        model[6].weight.data = torch.zeros(4, 300)
        model[6].bias.data = torch.zeros(4)
        with pytest.raises(ValueError, match=r"had the shape \(5.*now has \(4"):
            optimizer.step()

    model = make_model()
    model[0].requires_grad_(False)
    with wrapped(model) as optimizer:
        model[0].requires_grad_(True)
        with pytest.raises(libworker.OrderError, match=r"'0\.weight' was frozen"):
            train_step(model, optimizer, batch(0))


def test_overlap_refuses_code_that_it_cannot_see():
    model = make_model()
    with wrapped(model, overlap=True) as optimizer:
        train_step(model, optimizer, batch(0))
        with torch._C.DisableTorchFunction():  # as in TorchScript
            loss = loss_of(model, batch(1))
        with pytest.raises(libworker.OrderError, match="overlap=False"):
            loss.backward()


@pytest.mark.parametrize("how", ["with", "dropped"])
def test_a_worker_that_gives_up_does_not_hold_the_others(processes, how):
    servers = processes.shards(2, "--timeout", 1000).servers
    kept = []

    def give_up():
        kept.append(model := make_model())
        optimizer = wrapped(model, servers, workers=2)
        loss_of(model, batch(0)).backward()
        if how == "with":
            kept.append(optimizer)
            with pytest.raises(KeyError), optimizer:
                raise KeyError
        del optimizer
        gc.collect()

    def go_on():
        model = make_model()
        with wrapped(model, servers, workers=2) as optimizer:
            for step in range(3):
                train_step(model, optimizer, batch(step))
            return optimizer.world

    assert in_threads(give_up, go_on)[1] == 1


def test_without_pytorch_only_the_wrapper_is_missing():
    script = "import sys; sys.modules['torch'] = None; import libworker; import libworker.torch"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert b"libworker.torch needs PyTorch; run: pip install torch" in run.stderr

"""What the wrappers refuse, and how they say so."""

import copy
import functools
import gc
import logging
import signal
import subprocess
import sys
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import libworker
from harness import free_port, in_threads, wait_until
from harness.torch_jobs import assert_same, batch, loss_of, make_model, make_optimizer, train_step
from libworker.torch import DistributedOptimizer, LocalOptimizer

OnShards = functools.partial(DistributedOptimizer, update="shards")


def wrapped(model, servers=None, **options):
    return DistributedOptimizer(model, make_optimizer("sgd", model), servers, **options)


class Custom(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        (torch.optim.Adadelta, {}, "Adadelta"),
        (Custom, {}, "Custom"),
        (torch.optim.Adam, {"amsgrad": True}, "amsgrad"),
        (torch.optim.AdamW, {"maximize": True}, "maximize"),
        (torch.optim.RMSprop, {"centered": True}, "centered"),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.1}, "dampening"),
    ],
)
def test_what_the_shards_lack_is_named(kind, options, named):
    model = make_model()
    with pytest.raises(ValueError, match=rf"the shards lack .*{named}.*update=.worker"):
        OnShards(model, kind(model.parameters(), **options))


def test_a_momentum_that_was_0_at_the_wrapping_has_no_buffer():
    model = make_model()
    with OnShards(model, torch.optim.SGD(model.parameters())) as optimizer:
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
        with pytest.raises(ValueError, match=r"momentum .* was 0 .*scheduler before wrapping"):
            train_step(model, optimizer, batch(0))


@pytest.mark.parametrize(
    ("key", "sentence"),
    [("amsgrad", "lack Adam's option amsgrad"), ("decoupled_weight_decay", "kind cannot change")],
)
def test_a_later_change_that_the_shards_cannot_follow_is_named(key, sentence):
    model = make_model()
    with OnShards(model, torch.optim.Adam(model.parameters())) as optimizer:
        train_step(model, optimizer, batch(0))
        optimizer.param_groups[0][key] = True
        with pytest.raises(ValueError, match=sentence):
            train_step(model, optimizer, batch(1))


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
        OnShards(model, torch.optim.SGD(model.parameters()))


def test_wrong_arguments():
    model = make_model()
    inner = make_optimizer("sgd", model)
    with pytest.raises(TypeError, match="not SGD and Sequential"):
        DistributedOptimizer(inner, model)
    with pytest.raises(ValueError, match="not in the model"):
        DistributedOptimizer(model[0], inner)
    with pytest.raises(ValueError, match="push must be"):
        DistributedOptimizer(model, inner, push="later")
    with pytest.raises(ValueError, match="update must be"):
        DistributedOptimizer(model, inner, update="workers")
    with pytest.raises(ValueError, match="overlap needs the optimizer on the shards"):
        DistributedOptimizer(model, inner, update="worker", overlap=True)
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
    plain = make_optimizer("sgd", reference)
    train_step(reference, plain, batch(2))
    train_step(reference, plain, batch(0))
    optimizer = wrapped(model, update="shards", push="backward")
    train_step(model, optimizer, batch(2))
    optimizer.zero_grad()
    loss_of(model, batch(0)).backward()
    for call, sentence in [
        (loss_of(model, batch(1)).backward, "came again .*no_sync"),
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
    with wrapped(model, update="shards") as optimizer:
        train_step(model, optimizer, batch(0))
        model[6].weight.data = torch.zeros(4, 300)
        model[6].bias.data = torch.zeros(4)
        with pytest.raises(libworker.OrderError, match=r"the loop changed '6\.weight'"):
            optimizer.step()
        optimizer.close()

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
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        loss_of(model, batch(0)).backward()
        if how == "with":
            kept.append(optimizer)
            with pytest.raises(KeyError), optimizer:
                raise KeyError
        del optimizer, scheduler

    def go_on():
        model = make_model()
        with wrapped(model, servers, workers=2) as optimizer:
            for step in range(3):
                train_step(model, optimizer, batch(step))
            return optimizer.world

    gc.disable()  # an idle program collects nothing
    try:
        assert in_threads(give_up, go_on)[1] == 1
    finally:
        gc.enable()


@pytest.mark.parametrize("same_model", [False, True])
def test_a_cell_that_runs_again_replaces_its_wrapper(processes, same_model):
    servers = None if same_model else processes.shards(1).servers
    model = make_model()
    first = wrapped(model, servers)
    for step in range(3):
        train_step(model, first, batch(step))
    model = model if same_model else make_model(seed=1)
    with wrapped(model, servers) as second:
        train_step(model, second, batch(3))
        assert first.done and second.world == 1


@pytest.mark.parametrize(
    "wrap", [DistributedOptimizer, lambda *both: LocalOptimizer(*both, every=2)]
)
def test_the_wrapped_optimizer_cannot_be_stepped_past_the_job(wrap):
    model = make_model()
    inner = make_optimizer("sgd", model)
    with wrap(model, inner), pytest.raises(libworker.OrderError, match="train this worker alone"):
        train_step(model, inner, batch(0))
    train_step(model, inner, batch(0))


def test_a_pass_too_many_is_seen_after_a_cast():
    model = make_model()
    with wrapped(model, update="shards", push="backward"):
        model.bfloat16().float()
        loss_of(model, batch(0)).backward()
        with pytest.raises(libworker.OrderError, match="backward, which came again"):
            loss_of(model, batch(1)).backward()


def test_a_change_to_a_frozen_weight_on_the_shards_draws_a_warning():
    model = make_model()
    model[0].requires_grad_(False)
    with wrapped(model, update="shards") as optimizer:
        train_step(model, optimizer, batch(0))
        model[0].weight.data.mul_(0.5)
        with pytest.warns(UserWarning, match="'0.weight' was changed .*make it a buffer"):
            train_step(model, optimizer, batch(1))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("fault", "first"), [("clamps", 0), ("clamps", 4), ("clips", 0)])
def test_the_shards_refuse_a_loop_before_its_first_wrong_update(
    processes, tmp_path, fault, first, overlap
):
    servers = processes.shards(2).servers

    def train(model, optimizer, steps):
        for step in range(steps):
            optimizer.zero_grad()
            loss_of(model, batch(step)).backward()
            if fault == "clips" and step >= first:
                nn.utils.clip_grad_norm_(model.parameters(), 1e6)  # which has yet to bite
            optimizer.step()
            if fault == "clamps" and step >= first:
                model[4].weight.data.clamp_(-0.01, 0.01)

    def work():
        model = make_model()
        sentence = (
            "the loop changed '4.weight'" if fault == "clamps" else "between backward and step"
        )
        with (
            pytest.raises(libworker.OrderError, match=sentence),
            wrapped(model, servers, workers=2, update="shards", overlap=overlap) as optimizer,
        ):
            train(model, optimizer, 10)

    in_threads(work, work)
    processes.run("psctl", "export", "model.safetensors", "--ps", servers)
    expected = make_model()
    plain = make_optimizer("sgd", expected)
    for step in range(first + (fault == "clamps")):
        train_step(expected, plain, batch(step))
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected.state_dict())


def interrupt_when(condition):
    def interrupt():
        wait_until(condition, "the wait to be interrupted")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    return pytest.raises(KeyboardInterrupt)


def test_a_wait_speaks_without_any_logging_set_up(caplog):
    with interrupt_when(lambda: caplog.records):
        wrapped(make_model(), f"127.0.0.1:{free_port()}")
    assert caplog.records[0].levelno == logging.WARNING
    assert "waiting for 127.0.0.1" in caplog.records[0].message


@pytest.mark.parametrize("update", ["worker", "shards"])
def test_after_ctrl_c_the_state_can_be_saved(processes, caplog, update):
    shards = processes.shards(1, "--timeout", 1000)
    model, reference = make_model(), make_model()
    expected = make_optimizer("sgd", reference)
    train_step(reference, expected, batch(0))
    with wrapped(model, shards.servers, update=update) as optimizer:
        shards[0].freeze()
        with interrupt_when(lambda: "waiting for" in caplog.text):
            train_step(model, optimizer, batch(0))
        shards[0].thaw()
        torch.testing.assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"])
        assert_same(model, reference)


def test_without_pytorch_only_the_wrapper_is_missing():
    script = "import sys; sys.modules['torch'] = None; import libworker; import libworker.torch"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert b"libworker.torch needs PyTorch; run: pip install torch" in run.stderr

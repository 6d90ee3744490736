"""Steps that are not finite count for nothing, and a job that stays so ends with an error."""

import copy
import functools
import re

import pytest
import torch

import libworker
from harness.torch_jobs import assert_same, batch, loss_of, make_model, make_optimizer, train_step
from libworker.torch import DistributedOptimizer, LocalOptimizer

WRAPPERS = {
    "worker": DistributedOptimizer,
    "step": functools.partial(DistributedOptimizer, update="shards", push="step"),
    "backward": functools.partial(DistributedOptimizer, update="shards", push="backward"),
    "local": lambda *pair, **job: LocalOptimizer(*pair, every=2, **job),
}


def wrap(name, **job):
    model = make_model(norm=True)
    return model, WRAPPERS[name](model, make_optimizer("adamw", model), **job)


def spoilt_batch():
    images, labels = batch(0)
    return images * torch.nan, labels


@pytest.mark.parametrize("name", ["worker", "step", "local"])
def test_one_nan_in_the_last_gradient_keeps_all_the_others_back(name):
    model, optimizer = wrap(name)
    with optimizer:
        for step in range(2):
            train_step(model, optimizer, batch(step))
        before = copy.deepcopy(list(model.parameters()))
        optimizer.zero_grad()
        loss_of(model, batch(2)).backward()
        model[6].bias.grad[4] = torch.nan
        for _ in range(2):  # a whole round
            optimizer.step()
        torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)
    assert optimizer.stats.rejected_steps == (1 if name == "local" else 2)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_batch_with_no_finite_loss_leaves_no_trace(name):
    def train(*batches):
        model, optimizer = wrap(name)
        with optimizer:
            for data in batches:
                train_step(model, optimizer, data)
        return model

    assert_same(train(spoilt_batch(), batch(0)), train(batch(0)), 0)


@pytest.mark.parametrize(
    ("name", "scales"),
    [*((name, False) for name in WRAPPERS), ("worker", True), ("step", True), ("local", True)],
)
def test_a_job_that_stays_broken_ends(name, scales):
    model, optimizer = wrap(name)
    scaler = torch.amp.GradScaler("cpu", enabled=scales)

    def train():
        for _ in range(130):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, spoilt_batch())).backward()
            scaler.step(optimizer)
            scaler.update()

    with pytest.raises(libworker.BrokenError, match="not finite"):
        train()
    assert optimizer.done


MASKS = {
    "-inf": (-torch.inf, torch.float32),
    **{str(it): (torch.finfo(it).min, it) for it in (torch.float32, torch.bfloat16, torch.float16)},
}


@pytest.mark.parametrize("late", [False, True], ids=["from the start", "filled later"])
@pytest.mark.parametrize(("number", "dtype"), MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_mask_is_no_fault(name, number, dtype, late):
    def train(mask):
        model = make_model(norm=True)
        model.register_buffer("mask", torch.zeros_like(mask) if late else mask.clone())
        with WRAPPERS[name](model, make_optimizer("sgd", model)) as optimizer:
            model.mask.copy_(mask)
            for step in range(4):
                train_step(model, optimizer, batch(step))
        assert optimizer.stats.rejected_steps == 0
        assert torch.equal(model.mask, mask)
        return list(model.parameters())

    mask = torch.full((8, 8), number, dtype=dtype).triu(1)
    torch.testing.assert_close(train(mask), train(torch.zeros_like(mask)), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["step", "local"])
def test_the_warning_names_the_tensor(name, caplog):
    model = make_model()
    model.register_buffer("mean", torch.zeros(2))
    model.register_buffer("variance", torch.zeros(2))
    with WRAPPERS[name](model, make_optimizer("sgd", model)) as optimizer:
        model.mean[0], model.variance[0] = -torch.inf, torch.nan
        for step in range(4):
            train_step(model, optimizer, batch(step))
        assert re.search("'mean' .*is not finite", caplog.text)
        assert model.mean[0] == model.variance[0] == 0
        train_step(model, optimizer, spoilt_batch())
        assert "the gradient of '0.weight' in step" in caplog.text


def test_a_grad_scaler_may_skip_all_of_a_short_job():
    model, optimizer = wrap("step", steps=12)
    scaler = torch.amp.GradScaler("cpu")
    with optimizer:
        while not optimizer.done:
            optimizer.zero_grad()
            scaler.scale(loss_of(model, spoilt_batch())).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 2 ** (16 - 12)


@pytest.mark.parametrize("options", [{"overlap": True}, {"every": 2}], ids=str)
def test_the_model_has_the_final_values_when_the_last_checkpoint_fails(
    processes, tmp_path, options
):
    def train(model, servers):
        wrapper = LocalOptimizer if "every" in options else DistributedOptimizer
        optimizer = wrapper(model, make_optimizer("sgd", model), servers, **options)
        for step in range(3):
            train_step(model, optimizer, batch(step))
        return optimizer

    model, expected = make_model(), make_model()
    train(expected, None).finish()
    optimizer = train(model, processes.shards(1, "--checkpoint-dir", "folder").servers)
    (tmp_path / "folder").rename(tmp_path / "elsewhere")
    (tmp_path / "folder").touch()
    with pytest.raises(libworker.UnstoredError, match="psctl"):
        optimizer.finish()
    assert optimizer.done
    assert_same(model, expected, 0)

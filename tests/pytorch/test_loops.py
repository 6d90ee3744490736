"""Loops as people write them give the same model with the wrapper as without."""

import contextlib
import copy
import io
import itertools

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from harness import in_threads
from harness.torch_jobs import (
    assert_same,
    batch,
    loss_of,
    make_model,
    make_optimizer,
    train_step,
)
from libworker.torch import DistributedOptimizer

pytestmark = pytest.mark.filterwarnings("error")

STEPS = 6
both_ways = pytest.mark.parametrize("overlap", [False, True], ids=["waiting", "overlap"])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=0.1)


def plain_loop(model, optimizer):
    for step in range(STEPS):
        train_step(model, optimizer, batch(step))


def compare(loop, model=None, optimizer_of=sgd, tolerance=2e-6, **options):
    """With the update in both places, unless the options choose one."""
    if "update" not in options and not options.get("overlap"):
        compare(loop, copy.deepcopy(model), optimizer_of, tolerance, update="worker", **options)
        options["update"] = "shards"
    ours = model or make_model(norm=True)
    theirs = copy.deepcopy(ours)
    loop(theirs, optimizer_of(theirs))
    with DistributedOptimizer(ours, optimizer_of(ours), **options) as optimizer:
        loop(ours, optimizer)
    assert_same(ours, theirs, tolerance)
    return optimizer


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
        (torch.optim.RMSprop, {"momentum": 0.5, "alpha": 0.9, "eps": 1e-3}),
        (torch.optim.Adam, {"betas": (0.8, 0.9), "eps": 1e-4}),
        (torch.optim.Adam, {"decoupled_weight_decay": True, "eps": 1e-4}),
        (torch.optim.AdamW, {"fused": True, "eps": 1e-4}),
        (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.01}),
    ],
)
def test_optimizers(kind, options):
    compare(plain_loop, None, lambda m: kind(m.parameters(), 1e-3, weight_decay=0.1, **options))


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}, {"weight_decay": 0.3}),
        (torch.optim.RMSprop, {"alpha": 0.5, "eps": 0.1}, {"momentum": 0.5, "eps": 0.01}),
        (
            torch.optim.Adam,
            {"betas": (0.5, 0.6), "eps": 0.1},
            {"decoupled_weight_decay": True, "eps": 1e-3},
        ),
        (torch.optim.Adagrad, {"lr_decay": 0.5, "eps": 0.01}, {"eps": 0.1}),
    ],
)
def test_groups_differ_in_any_setting_and_the_loop_may_edit_them(kind, first, second):
    def optimizer_of(model):
        all_ = list(model.parameters())
        return kind([{"params": all_[::2], **first}, {"params": all_[1::2], **second}], lr=0.003)

    def loop(model, optimizer):
        for step in range(STEPS):
            optimizer.param_groups[step % 2]["weight_decay"] = step / 5
            train_step(model, optimizer, batch(step))

    compare(loop, None, optimizer_of)


def test_a_setting_that_changes_between_two_passes_counts():
    def loop(model, optimizer):
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, batch(step)).backward()
            optimizer.param_groups[0]["momentum"] = 0.9 - step / 20
            loss_of(model, batch(step + 1)).backward()
            optimizer.step()

    compare(loop)


@pytest.mark.parametrize(
    "optimizer_of", [sgd, lambda m: torch.optim.AdamW(m.parameters(), eps=0.01)]
)
@pytest.mark.parametrize(
    "scheduler_of",
    [
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, STEPS + 1),
        lambda optimizer: torch.optim.lr_scheduler.CyclicLR(optimizer, 0.001, 0.02, 2),
    ],
)
def test_schedulers_move_momentum(optimizer_of, scheduler_of):
    def loop(model, optimizer):
        scheduler = scheduler_of(optimizer)
        for step in range(STEPS):
            train_step(model, optimizer, batch(step))
            scheduler.step()

    compare(loop, None, optimizer_of)


def test_gradients_leave_during_backward_from_the_librarys_memory():
    model = make_model()
    with DistributedOptimizer(
        model, sgd(model), update="shards", push="backward", transport="tcp"
    ) as optimizer:
        plain_loop(model, optimizer)
        worker, last, seen = optimizer._member._worker, optimizer._member._trained[-2], []
        model[0].weight.register_hook(lambda _: seen.append(worker.ready(last.number)))
        optimizer.zero_grad()
        assert worker.ready(last.number) and model[6].weight.grad is None
        loss_of(model, batch(0)).backward()
        assert seen == [False]  # pushed, before the first layer had its gradient
        assert model[6].weight.grad.data_ptr() == worker.gradient(last.number).ctypes.data


@pytest.mark.parametrize("push", ["auto", "backward", "step"])
@both_ways
def test_channels_last_under_autocast(push, overlap):
    def loop(model, optimizer):
        for step in range(STEPS):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model, batch(step))
            loss.backward()
            optimizer.step()

    model = make_model(norm=True).to(memory_format=torch.channels_last)
    compare(loop, model, tolerance=2e-4, push=push, overlap=overlap)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_on_the_shards_bfloat16_parameters_have_float32_masters():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    with DistributedOptimizer(
        model, torch.optim.SGD(model.parameters(), 2**-12), update="shards"
    ) as optimizer:
        for _ in range(64):  # each step alone would be rounded away
            optimizer.zero_grad()
            model.weight.sum().backward()
            optimizer.step()
    assert model.weight.item() == 1 - 2**-6


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(5, 8), nn.Embedding(3, 8)
        self.attention = nn.MultiheadAttention(8, 2)  # which never calls its out_proj
        self.frozen, self.seldom, self.never = (nn.Linear(8, 8) for _ in range(3))
        self.head = nn.Linear(8, 5)
        self.head.weight = self.words.weight
        self.frozen.requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.empty = nn.Parameter(torch.zeros(0))
        self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
        self.register_buffer("constant", torch.full((8,), 0.1))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, words, seldom):
        self.calls = self.calls + 1
        x = self.words(words) + self.places.weight[:, None] + self.head.bias.sum() + self.constant
        x = self.frozen(self.attention(x, x, x, attn_mask=self.mask)[0])
        return self.head(self.seldom(x) if seldom else x) * self.scale


@both_ways
def test_frozen_tied_unused_and_borrowed_parameters(overlap):
    def loop(model, optimizer):
        for step in range(9):
            words = torch.randint(5, (3, 4), generator=torch.Generator().manual_seed(step))
            model.zero_grad()
            model(words, seldom=step % 3 == 2).square().mean().backward()
            assert model.never.weight.grad is None
            optimizer.step()

    torch.manual_seed(0)
    compare(loop, Awkward(), overlap=overlap)


def test_sparse_gradients():
    def loop(model, optimizer):
        for step in range(STEPS):
            optimizer.zero_grad()
            model(torch.tensor([step % 4, 1])).square().sum().backward()
            optimizer.step()

    compare(loop, nn.Embedding(4, 3, sparse=True), lambda m: torch.optim.SGD(m.parameters(), 0.1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_with_a_shared_layer(reentrant):
    def loop(model, optimizer):
        for _ in range(STEPS):
            optimizer.zero_grad()
            x = torch.ones(2, 4, requires_grad=True)
            for _ in range(3):
                x = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=reentrant)
            x.sum().backward()
            optimizer.step()

    compare(loop, nn.Sequential(nn.Linear(4, 4), nn.Tanh()))


@pytest.mark.parametrize(
    ("push", "marked", "overlap"),
    [
        ("auto", False, False),
        ("auto", True, False),
        ("auto", True, True),
        ("backward", True, False),
        ("step", False, True),
    ],
)
def test_accumulation(push, marked, overlap):
    def loop(model, optimizer):
        no_sync = getattr(optimizer, "no_sync", contextlib.nullcontext)
        for step in range(STEPS):
            passes = 2 if step == 4 else 3  # as at the end of an epoch
            for part in range(passes):
                with no_sync() if marked and part < passes - 1 else contextlib.nullcontext():
                    loss_of(model, batch(3 * step + part)).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    compare(loop, push=push, overlap=overlap)


def replace(model, _):
    model[0].weight.grad = model[0].weight.grad * 3


def rebind(model, _):
    model[4].weight.grad.data = model[4].weight.grad.data * 3


def drop(model, _):
    model[4].weight.grad = None


def slow_down(_, optimizer):
    optimizer.param_groups[0]["lr"] *= 0.5


CHANGES = {
    "clip": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "clip-values": lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    "through-data": lambda model, _: model[4].weight.grad.data.clamp_(-0.01, 0.01),
    "through-numpy": lambda model, _: model[4].bias.grad.numpy().fill(0.1),
    "replace": replace,
    "rebind": rebind,
    "drop": drop,
    "rate": slow_down,
    "decay": lambda _, optimizer: optimizer.param_groups[0].update(weight_decay=0.5),
}


def changing_loop(change, first_step):
    def loop(model, optimizer):
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, batch(step)).backward()
            if step >= first_step:
                CHANGES[change](model, optimizer)
            optimizer.step()

    return loop


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_backward_takes_effect_or_is_refused(change):
    compare(changing_loop(change, 4))
    compare(changing_loop(change, 4), push="step", overlap=True)
    with pytest.raises(RuntimeError, match=r'between backward and step.*push="step"'):
        compare(changing_loop(change, 4), overlap=True)


def test_reading_gradients_is_no_change():
    def loop(model, optimizer):
        for step in range(STEPS):
            optimizer.zero_grad()
            loss = loss_of(model, batch(step))
            torch.autograd.grad(loss, model[4].weight, retain_graph=True)
            loss.backward()
            assert nn.utils.get_total_norm([each.grad for each in model.parameters()]) > 0
            optimizer.step()

    compare(loop, push="backward")


@pytest.mark.parametrize("clips", [False, True])
def test_grad_scaler(clips):
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(STEPS):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, batch(step))).backward()
            if step == 3:
                model[0].bias.grad[0] = torch.inf
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**17

    compare(loop, make_model())
    with pytest.raises(RuntimeError, match="GradScaler"):
        compare(loop, make_model(), update="shards", push="backward")


def test_a_stray_backward_between_steps_as_in_a_gan():
    def loop(model, optimizer):
        for step in range(STEPS):
            train_step(model, optimizer, batch(step))
            loss_of(model, batch(100)).backward()

    compare(loop, make_model())


def test_hooks_of_the_wrapped_optimizer_run():
    calls = []

    def optimizer_of(model):
        optimizer = sgd(model)
        optimizer.register_step_pre_hook(lambda *_: CHANGES["clip-values"](model, optimizer))
        optimizer.register_step_post_hook(lambda *_: calls.append(model[6].bias.sum().item()))
        return optimizer

    compare(plain_loop, None, optimizer_of)
    assert calls == pytest.approx(calls[:STEPS] * 4, abs=1e-6)


def test_no_gradient_from_a_function_is_no_gradient():
    class Blocked(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda *_: None)

    def loop(model, optimizer):
        for _ in range(STEPS):
            optimizer.zero_grad()
            (Blocked.apply(model.weight).sum() + model.bias.sum()).backward()
            optimizer.step()

    compare(loop, nn.Linear(2, 2))


@pytest.mark.parametrize("update", ["worker", "shards"])
def test_a_compiled_model_keeps_its_names(processes, tmp_path, update):
    model, reference, servers = make_model(), make_model(), processes.shards(1).servers
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="leave out overlap"):
        DistributedOptimizer(compiled, sgd(model), overlap=True)
    for steps, given in [(range(3), compiled), (range(3, STEPS), model)]:
        optimizer = DistributedOptimizer(given, sgd(model), servers, update=update)
        for step in steps:
            train_step(compiled, optimizer, batch(step))
        optimizer.close()
        torch.compiler.reset()
    plain_loop(reference, sgd(reference))
    assert_same(model, reference)
    processes.run("psctl", "export", "model.safetensors", "--ps", servers)
    assert load_file(tmp_path / "model.safetensors").keys() == reference.state_dict().keys()


def test_a_closure_and_step_hooks():
    def loop(model, optimizer):
        calls = itertools.count()
        optimizer.register_step_post_hook(lambda *_: next(calls))
        for step in range(STEPS):
            optimizer.zero_grad()
            assert optimizer.step(lambda: loss_of(model, batch(step)).backward() or 7) == 7  # noqa: B023
        assert next(calls) == STEPS

    compare(loop)


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("look", [lambda model: model, copy.deepcopy, pickled])
def test_with_overlap_every_look_at_the_model_sees_the_new_values(look):
    ours, theirs = make_model(norm=True), make_model(norm=True)
    train_step(theirs, sgd(theirs), batch(0))
    with DistributedOptimizer(ours, sgd(ours), overlap=True) as optimizer:
        train_step(ours, optimizer, batch(0))
        seen = look(ours)
        assert_same(seen, theirs)
        assert {type(each) for each in seen.parameters()} == {nn.Parameter}


def test_with_overlap_forward_begins_while_a_later_value_is_missing(processes):
    servers = processes.shards(1).servers
    models = [make_model(), make_model()]
    fast, slow = in_threads(
        *(
            lambda model=model: DistributedOptimizer(
                model, sgd(model), servers, workers=2, overlap=True, push="backward"
            )
            for model in models
        )
    )
    with fast, slow:
        train_step(models[0], fast, batch(3))
        train_step(models[1], slow, batch(3))
        train_step(models[0], fast, batch(0))  # returns, though the other has pushed nothing
        before = models[1][0].weight.detach().clone()
        slow.zero_grad()
        loss = loss_of(models[1], batch(1))
        loss.backward(inputs=list(models[1][0].parameters()))
        models[0][0](batch(2)[0])
        assert not torch.equal(models[0][0].weight, before)
        assert [each.name for each in fast._member._trained if not each.awaited] == [
            "0.weight",
            "0.bias",
        ]
        slow.step()


@pytest.mark.parametrize("recipe", ["sgd", "adamw", "adagrad"])
@pytest.mark.parametrize("loads_first", [True, False], ids=["then-wraps", "after-wrapping"])
@pytest.mark.parametrize("update", ["worker", "shards"])
def test_state_dicts_pass_between_pytorch_and_psd(processes, recipe, loads_first, update):
    def train(steps, saved=None, wrap=False):
        def load():
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(copy.deepcopy(saved[1]))

        model = make_model(seed=steps[0], norm=True).to(memory_format=torch.channels_last)
        optimizer = make_optimizer(recipe, model)
        if saved and loads_first:
            load()
        if wrap:
            optimizer = DistributedOptimizer(
                model, optimizer, servers, steps=len(steps), update=update
            )
        if saved and not loads_first:
            load()
        for step in steps:
            train_step(model, optimizer, batch(step))
        result = model.state_dict(), optimizer.state_dict()
        if wrap:
            optimizer.finish()
        return result

    servers = processes.shards(2).servers
    ours = train(range(6, 9), train(range(3, 6), train(range(3)), wrap=True))
    theirs = train(range(9))
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=2e-5)
    torch.testing.assert_close(ours[1]["state"], theirs[1]["state"], rtol=0, atol=2e-5)
    assert ours[1]["param_groups"] == theirs[1]["param_groups"]


@pytest.mark.parametrize("update", ["worker", "shards"])
def test_an_export_loads_into_the_model(processes, tmp_path, update):
    shards = processes.shards(2, "--checkpoint-dir", tmp_path / "saved")
    model = make_model(norm=True).to(memory_format=torch.channels_last)
    with DistributedOptimizer(model, sgd(model), shards.servers, update=update) as optimizer:
        plain_loop(model, optimizer)
    processes.run("psctl", "export", "model.safetensors", "--from", "saved")
    loaded = make_model(seed=1, norm=True)
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same(loaded, model, 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@both_ways
def test_on_a_gpu(overlap):
    def loop(model, optimizer):
        for step in range(STEPS):
            train_step(model, optimizer, [each.cuda() for each in batch(step)])

    compare(loop, make_model(norm=True).cuda(), tolerance=1e-4, overlap=overlap)

"""Every model against PyTorch, on the same weights and batch.

PSD_ALL_MODELS=1 adds the models that take much time and memory."""

import copy
import functools
import itertools
import os

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from harness import program
from harness.torch_models import torch_model

MEAN = torch.tensor([0.485, 0.456, 0.406])
STD = torch.tensor([0.229, 0.224, 0.225])
CLASSES = 12
SMOOTHING = 0.1

# Batch, channels, image size, and the largest relative error of a gradient. Where a max pool has
# two nearly equal inputs, rounding may pick either, and that moves the gradients by up to 1%.
MODELS = {
    "cnn": (5, 1, 28, 1e-3),
    "lenet": (5, 3, 30, 1e-3),
    "resnet20": (4, 3, 32, 2e-4),
    "resnet20-v2": (4, 3, 32, 2e-4),
    "densenet40-k12": (4, 3, 18, 2e-3),
    "vgg16-cifar": (8, 1, 28, 2e-2),
    "trivial": (8, 3, 35, 2e-4),
    "overfeat": (2, 3, 71, 1e-2),
    "alexnet": (2, 3, 99, 1e-2),
    "resnet18": (3, 3, 64, 2e-2),
    "resnet50": (3, 3, 72, 2e-2),
    "resnet50-v2": (3, 3, 72, 2e-2),
    "densenet121": (3, 3, 72, 2e-2),
    "mobilenet-v2": (4, 3, 72, 2e-3),
    "googlenet": (3, 3, 72, 2e-2),
    "inception3": (3, 3, 139, 2e-2),
}
if os.environ.get("PSD_ALL_MODELS"):
    MODELS |= {
        "inception4": (3, 3, 139, 2e-2),
        "resnet32": (4, 3, 32, 2e-4),
        "resnet44": (4, 3, 32, 2e-4),
        "resnet56": (4, 3, 32, 2e-4),
        "resnet110": (4, 3, 32, 2e-4),
        "resnet32-v2": (4, 3, 32, 2e-4),
        "resnet44-v2": (4, 3, 32, 2e-4),
        "resnet56-v2": (4, 3, 32, 2e-4),
        "resnet110-v2": (4, 3, 32, 2e-4),
        "densenet100-k12": (4, 3, 18, 2e-3),
        "densenet100-k24": (4, 3, 18, 2e-3),
        "vgg11": (2, 3, 224, 2e-2),
        "vgg16": (2, 3, 64, 2e-2),
        "vgg19": (2, 3, 64, 2e-2),
        "resnet34": (3, 3, 64, 2e-2),
        "resnet101": (3, 3, 72, 2e-2),
        "resnet152": (3, 3, 72, 2e-2),
        "resnet101-v2": (3, 3, 72, 2e-2),
        "resnet152-v2": (3, 3, 72, 2e-2),
        "densenet169": (3, 3, 72, 2e-2),
        "densenet201": (3, 3, 72, 2e-2),
        "inception-resnet-v2": (3, 3, 139, 2e-2),
    }


def dropout_keeps(salt, row, count, rate):
    """op_dropout_keeps() for seed 0 and a batch at the start of the stream."""
    key = ((row + 1) * 0x9E3779B97F4A7C15 + salt * 0xD1B54A32D192ED03) % 2**64
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
    bits = np.uint32(key >> 32) + np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B9)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits >> 8 >= int(np.float32(rate) * 2**24)


def use_our_dropout_masks(model):
    salts = itertools.count()

    def drop(module, inputs, _output):
        (x,) = inputs
        salt = next(salts)
        keeps = np.stack([dropout_keeps(salt, i, x[0].numel(), module.p) for i in range(len(x))])
        assert keeps.mean() == pytest.approx(1 - module.p, abs=0.05)
        # Masks count in HWC order, and AlexNet's first dropout sees a flattened 256x6x6.
        channels = 256 if x.shape[1:] == (9216,) else x.shape[1]
        mask = torch.from_numpy(keeps).view(len(x), -1, channels).mT.reshape(x.shape)
        return x * mask / (1 - module.p)

    for module in model.modules():
        if isinstance(module, nn.Dropout) and module.p > 0:
            module.register_forward_hook(drop)


def uneven_norms(model, mean_bias):
    """Values for each batch norm that a mix-up of its variables would not survive. The last of a
    residual branch is small, which keeps a deep network from being chaotic. One before a ReLU6 is
    large enough to reach its limit."""
    values = {}
    for (name, module), (_, after) in itertools.pairwise(model.named_modules()):
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            last = name.endswith(".bn3") or (name.startswith("blocks") and name.endswith(".bn2"))
            noise = torch.rand(4, module.num_features)
            scale = 0.2 if last else 3 if isinstance(after, nn.ReLU6) else 1
            values[f"{name}.weight"] = (noise[0] + 0.5) * scale
            values[f"{name}.bias"] = noise[1] - 0.5 + mean_bias
            values[f"{name}.running_mean"] = noise[2] - 0.5
            values[f"{name}.running_var"] = noise[3] + 1
    return values


class ClearOfZero(TorchFunctionMode):
    """A ReLU whose input is nearly zero opens on one side and stays shut on the other, which moves
    a deep network's gradients by several percent. So this shifts the bias before each ReLU a
    little, until zero lies in a wide gap among each channel's inputs. It does the same for the
    limit of a ReLU6."""

    bias = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (functional.relu, torch.Tensor.relu, torch.Tensor.relu_, functional.hardtanh):
            x = args[0]
            rows = x.detach().transpose(0, 1).flatten(1)
            if func is functional.hardtanh:
                rows = torch.where(rows > 3, rows - 6, rows)
            edges = functional.pad(rows.clamp(-0.02, 0.02), (1, 0), value=-0.02)
            edges = functional.pad(edges, (0, 1), value=0.02).sort().values
            widest = edges.diff().argmax(1, keepdim=True)
            shift = -(edges.gather(1, widest) + edges.gather(1, widest + 1)).flatten() / 2
            (slope,) = torch.autograd.grad(x.sum() / rows.shape[1], self.bias, retain_graph=True)
            self.bias.data += shift / slope
            x.data += shift.view(-1, *[1] * (x.dim() - 2))
        return func(*args, **(kwargs or {}))


def biases_clear_of_zero(model, images):
    model, mode = copy.deepcopy(model).train(), ClearOfZero()
    use_our_dropout_masks(model)
    for module in model.modules():
        if getattr(module, "bias", None) is not None:
            module.register_forward_pre_hook(lambda module, _: setattr(mode, "bias", module.bias))
    with mode:
        model(images)
    return {key: value.data for key, value in model.named_parameters() if key.endswith("bias")}


def our_step(processes, folder, name, classes, given):
    save_file(given, folder / "in.safetensors")
    flags = ["--classes", str(classes), "--label-smoothing", str(SMOOTHING)]
    step = program("tests/trainer/engine/model_step")
    processes.run(step, name, "in.safetensors", "out.safetensors", *flags)
    return load_file(folder / "out.safetensors")


def random_batch(samples, channels, size):
    """Smooth images, which differ from each other even after many pools."""
    coarse = functional.interpolate(torch.rand(samples, channels, 4, 4), size, mode="bilinear")
    pixels = (coarse * 200 + torch.rand(coarse.shape) * 55).to(torch.uint8)
    images = (pixels / 255 - MEAN[:channels, None, None]) / STD[:channels, None, None]
    labels = torch.randint(CLASSES, (samples,))
    return (
        images,
        labels,
        {"pixels": pixels.permute(0, 2, 3, 1).contiguous(), "labels": labels.int()},
    )


def error_of(ours, theirs, floor=0.0):
    return float((ours - theirs).norm() / (theirs.norm() + floor))


def check_scores(scores, logits, labels, smoothing):
    loss = functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
    hits = logits.topk(5).indices == labels[:, None]
    assert scores[0].item() == pytest.approx(loss.item(), rel=2e-4)
    assert scores[1:].tolist() == [int(hits[:, 0].sum()), int(hits.sum())]


def check_start(ours, theirs, name):
    """Both come from one distribution: the spread agrees, and a uniform one has no tails."""
    ours, theirs = ours.flatten()[:100_000], theirs.flatten()[:100_000]
    slack = 4 / len(ours) ** 0.5
    assert float(ours.norm()) == pytest.approx(float(theirs.norm()), rel=slack), name
    if len(ours) > 1000:
        assert (ours.max() > 2 * ours.std()) == (theirs.max() > 2 * theirs.std()), name


def gradients_that_differ(processes, tmp_path, name, seed):
    """Takes a step on both sides, and checks all else."""
    samples, channels, size, tolerance = MODELS[name]
    torch.manual_seed(seed)
    model = torch_model(name, channels, size, CLASSES)
    images, labels, batch = random_batch(samples, channels, size)
    # So deep and with no shortcuts, it magnifies rounding unless most of its ReLUs are open.
    norms = uneven_norms(model, mean_bias=1 if name == "inception4" else 0)
    ours = our_step(processes, tmp_path, name, CLASSES, batch | norms)

    variables = {key: value for key, value in ours.items() if f"gradient/{key}" in ours}
    for key, start in model.named_parameters():
        if key not in norms:
            check_start(variables[key], start.detach(), key)
    model.load_state_dict(variables, strict=True)
    biases = biases_clear_of_zero(model, images)
    model.load_state_dict(variables | biases, strict=True)
    ours = our_step(processes, tmp_path, name, CLASSES, batch | norms | biases)

    with torch.no_grad():
        logits = model.eval()(images)
    assert error_of(ours["logits"], logits) < 1e-4
    check_scores(ours["scores"][0], logits, labels, 0)

    use_our_dropout_masks(model)
    logits = model.train()(images)
    check_scores(ours["scores"][1], logits, labels, SMOOTHING)
    functional.cross_entropy(logits, labels, label_smoothing=SMOOTHING).backward()
    # A bias just before a batch norm has a gradient of zero, and both sides compute only noise.
    floor = 1e-4 * max(parameter.grad.norm() for parameter in model.parameters())
    errors = {
        key: error_of(ours[f"gradient/{key}"], parameter.grad, floor)
        for key, parameter in model.named_parameters()
    }
    print(f"{name}: the largest error of a gradient is {max(errors.values()):.1e}")
    for key, statistic in model.named_buffers():
        if not key.endswith("num_batches_tracked"):
            assert error_of(ours[f"gradient/{key}"], statistic) < 1e-3, key
    return {key: error for key, error in errors.items() if not error < tolerance}


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("name", MODELS)
def test_a_step_matches_pytorch(processes, tmp_path, name):
    """A near tie in a late max pool can cost more than the tolerance, and which way it falls
    depends on the processor. That spoils one batch, where a fault spoils both."""
    step = functools.partial(gradients_that_differ, processes, tmp_path, name)
    assert (step(seed=0) and step(seed=1)) == {}


def test_pretrained_resnet18_gives_timms_logits(processes, tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    images, _, batch = random_batch(2, 3, 224)
    ours = our_step(processes, tmp_path, "resnet18", 1000, batch | model.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(ours["logits"], model(images), rtol=0, atol=1e-3)

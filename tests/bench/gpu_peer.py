"""PyTorch's training speed for resnet50 on synthetic data, as deploy/gpu-check measures it.

Channels-last, bf16 autocast, cuDNN's benchmark mode, TF32 and fused SGD with momentum. The batch
stays on the GPU and the loss is never read back, which both favour PyTorch. The network is built
here because a GPU host may have no torchvision.
"""

import argparse
import time

import torch
from torch import nn


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            conv_norm(inputs, width, 1),
            nn.ReLU(inplace=True),
            conv_norm(width, width, 3, stride),
            nn.ReLU(inplace=True),
            conv_norm(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else conv_norm(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.branch(x)
        return y.add_(self.shortcut(x)).relu_()


def resnet50() -> nn.Module:
    layers = [conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, 64 << stage, 2 if stage and not block else 1))
            channels = 256 << stage
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    assert sum(p.numel() for p in model.parameters()) == 25_557_032  # as torchvision's
    return model


def images_per_second(options: argparse.Namespace) -> float:
    device = torch.device(options.device)
    on_gpu = device.type == "cuda"
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    model = resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True)
    network = torch.compile(model) if options.compile else model
    shape = (options.batch_size, 3, options.image_size, options.image_size)
    images = torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, (options.batch_size,), device=device)

    def train(steps: int) -> float:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
                loss = nn.functional.cross_entropy(network(images), labels)
            loss.backward()
            optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    start = train(options.untimed_steps)
    timed_steps = options.steps - options.untimed_steps
    return float(timed_steps * options.batch_size / (train(timed_steps) - start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=110, help="untimed steps included")
    parser.add_argument("--untimed-steps", type=int, default=10)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    options = parser.parse_args()
    print(f"PyTorch {torch.__version__}", flush=True)
    print(f"total images/sec: {images_per_second(options):.2f}")


if __name__ == "__main__":
    main()

"""One of two processes that train on one thread each, in one of several ways, and time it."""

import argparse
import json
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import libworker.torch
from harness import FASHION_MNIST, ROOT

TEXTS = Path("/usr/share/common-licenses")


class Task(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    size: int  # of the training set
    batch: int
    loss: Callable[[nn.Module, torch.Tensor], torch.Tensor]  # of those samples
    score: Callable[[], float]  # on others


def _fashion(name: str) -> Task:
    example = runpy.run_path(str(ROOT / "libworker/examples/cnn.py"))
    (images, labels), test = (
        example["read"](FASHION_MNIST, it).tensors for it in ("train", "t10k")
    )
    wide = (nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    model = example["make_model"]() if name == "cnn" else nn.Sequential(nn.Flatten(), *wide)
    rate = 0.03 if name == "cnn" else 0.1

    def top1() -> float:
        guesses = torch.cat([model(part).argmax(1) for part in test[0].split(200)])
        return 100 * float((guesses == test[1]).float().mean())

    return Task(
        model,
        torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9, weight_decay=5e-4),
        len(labels),
        64,
        lambda network, at: nn.functional.cross_entropy(network(images[at]), labels[at]),
        top1,
    )


def _language() -> Task:
    """Without dropout. Every 32nd passage is held out."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    text = "".join(each.read_text() for each in sorted(TEXTS.iterdir()) if not each.is_symlink())
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(text.split()), verbose=False).input_ids
    passages = torch.tensor(tokens).unfold(0, 64, 64)
    is_held_out = torch.arange(len(passages)) % 32 == 0
    train, test = passages[~is_held_out], passages[is_held_out]
    model = AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    return Task(
        model,
        torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True),
        len(train),
        2,
        lambda network, at: network(train[at], labels=train[at]).loss,
        lambda: float(model(test, labels=test).loss),
    )


def _wrap(task: Task, way: dict[str, Any], rank: int, meet: str) -> tuple[nn.Module, Any]:
    """`way` has the options of a wrapper, or `ddp` with a back end and perhaps a hook."""
    if "every" in way:
        way["outer"] = libworker.SGD(**way.get("outer", {"lr": 1}))
        return task.model, libworker.torch.LocalOptimizer(*task[:2], workers=2, **way)
    if "ddp" not in way:
        return task.model, libworker.torch.DistributedOptimizer(*task[:2], workers=2, **way)
    dist.init_process_group(way["ddp"], f"file://{meet}", world_size=2, rank=rank)
    # On Gloo, PowerSGD's hook hangs if there are two buckets.
    buckets = {"bucket_cap_mb": 1000} if "power_rank" in way else {}
    network = nn.parallel.DistributedDataParallel(
        task.model, gradient_as_bucket_view=True, **buckets
    )
    if way.get("fp16"):
        network.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if "power_rank" in way:
        state = powerSGD_hook.PowerSGDState(None, way["power_rank"], start_powerSGD_iter=10)
        network.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return network, task.optimizer


def _score(task: Task) -> float:
    task.model.eval()
    with torch.no_grad():
        score = task.score()
    task.model.train()
    return score


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", choices=["cnn", "mlp", "gpt2"], required=True)
    parser.add_argument("--way", type=json.loads, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--meet", required=True, help="a file, for a process group")
    parser.add_argument("--look-every", type=int, default=0, help="steps between two scores")
    job = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(job.seed)
    task = _language() if job.model == "gpt2" else _fashion(job.model)
    epochs = -(-2 * task.batch * job.steps // task.size)
    order = torch.cat([torch.randperm(task.size) for _ in range(epochs)])
    batches = order[: 2 * task.batch * job.steps].view(job.steps, 2, -1)[:, job.rank]
    inner_s = [0.0]

    def clock(sign: int) -> Callable[..., None]:
        return lambda *_: inner_s.append(sign * time.monotonic())

    task.optimizer.register_step_pre_hook(clock(-1))
    task.optimizer.register_step_post_hook(clock(1))
    network, optimizer = _wrap(task, job.way, job.rank, job.meet)
    rate, stepping_s, kept = task.optimizer.param_groups[0]["lr"], 0.0, []
    start = time.monotonic()
    for step, at in enumerate(batches):
        task.optimizer.param_groups[0]["lr"] = rate * (1 - step / job.steps)
        optimizer.zero_grad()
        loss = task.loss(network, at)
        if job.look_every and step % job.look_every == 0 and job.rank == 0:
            # All values have come by now. They are scored afterwards, off the clock.
            state = {name: it.clone() for name, it in task.model.state_dict().items()}
            kept.append((time.monotonic() - start, state))
        loss.backward()
        stepping_s -= time.monotonic()
        optimizer.step()
        stepping_s += time.monotonic()
    seconds = time.monotonic() - start
    if "ddp" in job.way:
        dist.barrier()
        dist.destroy_process_group()
    else:
        optimizer.finish()
    report = {"seconds": seconds, "computing": 1 - (stepping_s - sum(inner_s)) / seconds}
    scores = [(seconds, _score(task))] if job.rank == 0 else []
    for then, state in kept:
        task.model.load_state_dict(state)
        scores.insert(-1, (then, _score(task)))
    print(json.dumps({**report, "scores": scores}), flush=True)


if __name__ == "__main__":
    main()

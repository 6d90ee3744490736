"""Training over thin links: the int8 wire beside PyTorch's hooks, and streaming DiLoCo."""

import functools
import json
import math
import statistics
import sys
from collections.abc import Sequence
from typing import Any

from bench import contenders
from bench.session import Figures, Session, Target, print_figures, print_targets, speedup
from harness import Host

EPOCH_STEPS = 469  # of Fashion-MNIST, for two workers
RACE_TOP1 = 84
RACERS: dict[str, dict[str, Any]] = {
    "ddp": {"ddp": "gloo"},
    "ddp-fp16": {"ddp": "gloo", "fp16": True},
    "ddp-powersgd-1": {"ddp": "gloo", "power_rank": 1},
    "ddp-powersgd-4": {"ddp": "gloo", "power_rank": 4},
    "ddp-psd-int8": {"ddp": "psd"},
    "psd-int8": {"wire": "int8", "overlap": True},
}
_ROUNDED: dict[str, dict[str, Any]] = {
    "fp32": {},
    "int8, update on the workers": {"wire": "int8"},
    "int8, update on the shards": {"wire": "int8", "update": "shards", "transport": "tcp"},
}


def _train(
    hosts: Sequence[Host], model: str, steps: int, way: dict[str, Any], seed: int, *more: object
) -> list[dict[str, Any]]:
    """Each worker has a shard beside it. The first one's report has the scores."""
    with contenders.scratch() as processes:
        env = {"GLOO_SOCKET_IFNAME": "eth0", "PSD_WIRE": "int8"}  # that of the back end
        if way.get("ddp") != "gloo":
            env["PSD_PS"] = processes.shards(2, hosts=hosts).servers
        flags = ("--model", model, "--steps", steps, "--way", json.dumps(way), "--seed", seed)
        command = (sys.executable, "-m", "bench.thin_worker", *flags, *more)
        workers = [
            processes.start(
                *command, "--meet", processes.folder / "store", "--rank", rank, host=host, env=env
            )
            for rank, host in enumerate(hosts)
        ]
        return list(contenders.collect(workers).reports)


def _by_seed(session: Session, model: str, steps: int) -> Figures:
    hosts, scores = session.network.pair(), {}
    for name, way in _ROUNDED.items():
        runs = [
            _train(hosts, model, session.steps or steps, way, seed)
            for seed in range(session.rounds)
        ]
        scores[name] = [run[0]["scores"][-1][1] for run in runs]
        print(f"  {name}: {scores[name]}", file=sys.stderr)
    return scores


def int8_accuracy(session: Session) -> None:
    """Top-1 of the CNN of examples/cnn.py after 2 epochs, with a seed for each round."""
    scores = _by_seed(session, "cnn", 2 * EPOCH_STEPS)
    print_figures("top-1, %", scores)
    exact = statistics.mean(scores.pop("fp32"))
    print_targets(
        Target(f"{name}: mean points from fp32", [abs(statistics.mean(each) - exact)], at_most=0.3)
        for name, each in scores.items()
    )


def int8_language(session: Session) -> None:
    """DistilGPT2's held-out loss after 25 steps of AdamW, with a seed for each round."""
    losses = _by_seed(session, "gpt2", 25)
    print_figures("loss", losses)
    exact = losses.pop("fp32")
    print_targets(
        Target(
            f"{name}: % from fp32",
            [100 * abs(ours / theirs - 1) for ours, theirs in zip(each, exact, strict=True)],
            at_most=1,
        )
        for name, each in losses.items()
    )


def int8_race(session: Session) -> None:
    """Seconds until a perceptron of 7.5 MB has 84% of Fashion-MNIST, on two hosts at 1 Gbit/s."""
    hosts = session.network.pair()
    for host in hosts:
        host.shape(1000, "256kb")
    names = [name for name in RACERS if not session.only or name in session.only]
    finals: Figures = {name: [] for name in names}
    paces: Figures = {name: [] for name in names}

    def seconds(name: str) -> float:
        steps, seed = session.steps or EPOCH_STEPS, len(finals[name])
        scores = _train(hosts, "mlp", steps, RACERS[name], seed, "--look-every", 20)[0]["scores"]
        finals[name].append(scores[-1][1])
        paces[name].append(1e3 * scores[-1][0] / steps)
        return next((float(then) for then, top1 in scores if top1 >= RACE_TOP1), math.inf)

    figures = session.take_turns({name: functools.partial(seconds, name) for name in names})
    print_figures(f"seconds to {RACE_TOP1}%", figures)
    print_figures("ms a step", paces)
    print_figures("top-1 after an epoch, %", finals)
    print_targets(
        target
        for ours in ("psd-int8", "ddp-psd-int8")
        for theirs in list(RACERS)[:4]
        for target in speedup(figures, ours, theirs, None if theirs == "ddp" else 1)
    )


def streaming(session: Session) -> None:
    """The CNN for 5 epochs, on two hosts at 100 Mbit/s and 100 ms: fragments=2 and none."""
    far, near = session.network.pair(100, round_trip_ms=100), session.network.pair()
    runs = {
        "sync, on a fast link": (near, {}),
        "every=100": (far, {"every": 100}),
        "every=100, fragments=2": (far, {"every": 100, "fragments": 2}),
    }
    scores: Figures = {name: [] for name in runs}
    shares: Figures = {name: [] for name in list(runs)[1:]}
    for seed in range(session.rounds):
        for name, (hosts, way) in runs.items():
            reports = _train(hosts, "cnn", session.steps or 5 * EPOCH_STEPS, way, seed)
            scores[name].append(reports[0]["scores"][-1][1])
            print(f"  round {seed + 1}, {name}: {reports}", file=sys.stderr)
            if name in shares:
                shares[name].append(100 * statistics.mean(it["computing"] for it in reports))
    print_figures("top-1, %", scores)
    print_figures("computing, % of the time", shares)
    sync, _, streamed = scores.values()
    lost = [theirs - ours for theirs, ours in zip(sync, streamed, strict=True)]
    print_targets(
        [
            Target("streaming: % of the time computing", shares[list(runs)[-1]], at_least=95),
            Target("streaming: points of top-1 below sync mode", lost, at_most=1),
        ]
    )

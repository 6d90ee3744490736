"""The exchange workload of workload.h, for the peers."""

import argparse
import json
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

RATE = 0.015625
PERIOD = 5


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", type=Path)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--meet", required=True, help="how the processes find each other")
    return parser.parse_args()


def gradient(shape: tuple[int, ...], variable: int, rank: int) -> NDArray[np.float32]:
    count = math.prod(shape)
    period = np.array([1 + (variable + i) % PERIOD for i in range(PERIOD)], np.float32)
    return np.tile(period * np.float32(rank + 1), count // PERIOD + 1)[:count].reshape(shape)


def check(value: NDArray[np.float32], variable: int, workers: int, steps: int) -> None:
    expected = gradient(value.shape, variable, 0) * np.float32(-RATE * steps * (workers + 1) / 2)
    if not np.array_equal(value, expected):
        raise SystemExit(f"variable {variable} is {value.flat[:5]}..., not {expected.flat[:5]}...")


def report(ends_ns: list[int]) -> None:
    print(json.dumps({"ends_ns": ends_ns}), flush=True)

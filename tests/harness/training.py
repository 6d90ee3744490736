"""Small data sets, and whole jobs of `worker`."""

import functools
import gzip
import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from harness.build import FASHION_MNIST
from harness.processes import Process, Processes

Pixels = NDArray[np.uint8]
Values = dict[str, NDArray[np.float32]]


@functools.cache
def fashion() -> tuple[Pixels, Pixels]:
    """The 10,000 images and labels of Fashion-MNIST's test set."""

    def read(name: str, header_bytes: int) -> Pixels:
        content = gzip.decompress((FASHION_MNIST / name).read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    images = read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    return images, read("t10k-labels-idx1-ubyte.gz", 8)


def small_fashion(folder: Path, train: int = 600, test: int = 101, classes: int = 10) -> Path:
    """Writes some of Fashion-MNIST as IDX files, at 14 x 14 pixels."""
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = fashion()
    for split, part in (("train", slice(train)), ("t10k", slice(len(labels) - test, None))):
        for name, array in (
            ("images-idx3", images[part, ::2, ::2]),
            ("labels-idx1", labels[part] % classes),
        ):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (folder / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    return folder


@dataclass
class Run:
    """A worker that writes --json and --save."""

    process: Process
    stem: Path

    @property
    def file(self) -> Path:
        return self.stem.with_suffix(".safetensors")

    @property
    def values(self) -> Values:
        self.process.wait()
        return load_file(self.file)

    @property
    def results(self) -> Any:
        self.process.wait()
        return json.loads(self.stem.with_suffix(".json").read_text())


def start_worker(
    processes: Processes,
    *flags: object,
    worker: object = "worker",
    env: Mapping[str, str] | None = None,
) -> Run:
    stem = processes.folder / f"run{len(processes.started)}"
    outputs = ("--json", f"{stem}.json", "--save", f"{stem}.safetensors")
    return Run(processes.start(worker, "--threads", 1, *outputs, *flags, env=env), stem)


def start_job(
    processes: Processes,
    servers: str,
    common: Sequence[object],
    *own: Sequence[object],
    worker: object = "worker",
) -> list[Run]:
    """A worker for each list of its own flags. They take the first step together."""
    together = ("--ps", servers, "--workers", len(own), *common)
    return [start_worker(processes, *together, *flags, worker=worker) for flags in own]


def assert_same_bits(actual: Values, expected: Values) -> None:
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].tobytes() == value.tobytes(), name


def assert_same_training(actual: Values, expected: Values, initial: Values) -> None:
    """Every variable moved, and the two differ by a small part of how far."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        moved = np.linalg.norm(value - initial[name])
        assert np.linalg.norm(actual[name] - value) < 0.002 * moved, name

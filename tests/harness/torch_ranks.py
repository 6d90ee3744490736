"""Runs a function of a test file on several ranks, with the variables that torchrun sets.

The ranks are forks of one process, so PyTorch is imported once. Each prints its failure, if any.
"""

import gc
import importlib
import json
import multiprocessing
import os
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from harness import Host, Process, Processes, free_port

TRAINING = ("torch._dynamo",)  # what the first optimizer imports


def start(
    processes: Processes,
    function: Callable[..., None],
    size: int,
    *arguments: object,
    env: Mapping[str, str] | None = None,
    only: list[int] | None = None,
    host: Host | None = None,
    imports: Sequence[str] = (),
) -> Process:
    """Calls function(rank, *arguments). The exit status has a bit for each rank that failed."""
    plan = [
        function.__code__.co_filename,
        function.__name__,
        only or list(range(size)),
        arguments,
        imports,
    ]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    env = {**place, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **(env or {})}
    return processes.start(
        sys.executable, "-m", "harness.torch_ranks", json.dumps(plan), env=env, host=host
    )


def _be_rank(function: Callable[..., None], rank: int, arguments: list[Any]) -> None:
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    try:
        function(rank, *arguments)
    except Exception as error:
        os.write(1, f"rank {rank} failed: {type(error).__name__}: {error}\n".encode())
        raise


def main() -> int:
    path, name, numbers, arguments, imports = json.loads(sys.argv[1])
    gc.disable()  # looking through what the imports make would take a third of their time
    for module in imports:
        importlib.import_module(module)
    function = runpy.run_path(path)[name]
    gc.freeze()
    gc.enable()
    forks = multiprocessing.get_context("fork")
    ranks = {
        rank: forks.Process(target=_be_rank, args=(function, rank, arguments)) for rank in numbers
    }
    for process in ranks.values():
        process.start()
    for process in ranks.values():
        process.join()
    return sum(1 << rank for rank, process in ranks.items() if process.exitcode)


if __name__ == "__main__":
    os._exit(main())  # it has written nothing, and unloading PyTorch takes long

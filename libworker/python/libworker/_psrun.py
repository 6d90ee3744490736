"""Lets init_process_group("psd") find its ranks under psrun.

psrun leaves torchrun's variables unset, since libraries take them as a call to start DDP. PyTorch
looks for them before it loads a back end, so `import torch` calls prepare(), by an entry point.
"""

import importlib
import os
from collections.abc import Iterator
from typing import Any


def prepare() -> None:
    if "PSD_RANK" in os.environ and "MASTER_ADDR" not in os.environ:
        handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
        handlers["env"] = _meet


def _meet(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
    if "MASTER_ADDR" in os.environ:  # the script has its own plans
        rendezvous = importlib.import_module("torch.distributed.rendezvous")
        yield from rendezvous._env_rendezvous_handler(url, **options)
        return
    from libworker.torch._world import OwnStore

    os.environ["RANK"], os.environ["WORLD_SIZE"] = os.environ["PSD_RANK"], os.environ["PSD_WORKERS"]
    own_gpus = "CUDA_VISIBLE_DEVICES" in os.environ
    os.environ.setdefault("LOCAL_RANK", "0" if own_gpus else os.environ["PSD_LOCAL_RANK"])
    yield OwnStore(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

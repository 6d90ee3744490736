"""psctl, for tests that look at a job from outside."""

import json
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from harness.processes import Processes


def status(processes: Processes, servers: str, *flags: object, expect: int = 0) -> Any:
    run = processes.run("psctl", "status", "--json", "--ps", servers, *flags, expect=expect)
    return json.loads(run.stdout)


def exported(processes: Processes, *source: object) -> set[float]:
    """Every number that occurs in an export."""
    processes.run("psctl", "export", "out", *source)
    tensors = load_file(processes.folder / "out").values()
    return {float(x) for tensor in tensors for x in np.unique(tensor)}

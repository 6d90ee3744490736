"""Real processes and networks, for the tests and the benchmarks."""

from harness.build import BUILD, FASHION_MNIST, ROOT, SHAPES, program, read_shapes
from harness.network import Host, Network, NoNamespacesError
from harness.processes import (
    DEADLINE_S,
    Process,
    Processes,
    Shards,
    free_port,
    in_threads,
    wait_until,
)

__all__ = [
    "BUILD",
    "DEADLINE_S",
    "FASHION_MNIST",
    "ROOT",
    "SHAPES",
    "Host",
    "Network",
    "NoNamespacesError",
    "Process",
    "Processes",
    "Shards",
    "free_port",
    "in_threads",
    "program",
    "read_shapes",
    "wait_until",
]

"""A worker's arenas get huge pages where they are sure to be used."""

import os
import re
from pathlib import Path

import libworker

MIB = 2**20


def kernel_has_them() -> bool:
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    return release >= (6, 1) and setting.exists() and "[deny]" not in setting.read_text()


def arenas_mib(field: str) -> float:
    maps = Path("/proc/self/smaps").read_text()
    return sum(map(int, re.findall(rf"memfd:libworker.*?\n{field}: +(\d+)", maps, re.S))) / 1024


def test_trained_variables_get_them_and_a_frozen_gradient_takes_no_memory(processes):
    huge, resident = arenas_mib("ShmemPmdMapped"), arenas_mib("Rss")
    with libworker.Worker(processes.shards().servers, transport="tcp") as worker:
        worker.declare("frozen", shape=(8 * MIB,), kind="frozen")
        worker.declare("trained", shape=(4 * MIB,))
        worker.join()
        assert arenas_mib("Rss") - resident < 32 + 2 * 16 + 1
        assert arenas_mib("ShmemPmdMapped") - huge >= (24 if kernel_has_them() else 0)

"""Shards with copies: adding one, and waiting until a job has all its copies."""

import json
from collections.abc import Sequence
from typing import Any

from harness.network import Host
from harness.processes import DEADLINE_S, Process, Processes, wait_until

COPIES = ("--copies", 2, "--threads", 1)


def add_shard(
    processes: Processes, sponsor: str, *flags: object, host: Host | None = None
) -> tuple[Process, str]:
    """With its address."""
    listen = f"{host.address if host else '127.0.0.1'}:0"
    shard = processes.start("psd", "--join", sponsor, "--listen", listen, *flags, host=host)
    return shard, shard.wait_for(r"listening on (\S+:\d+)")[1]


def await_repair(
    processes: Processes,
    addresses: Sequence[str],
    host: Host | None = None,
    timeout_s: float = DEADLINE_S,
) -> None:
    """Until the default job is spread over just these shards, each part with its copy."""

    def is_repaired() -> bool:
        command = ("psctl", "status", "--json", "--ps", addresses[0])
        status: dict[str, Any] = json.loads(
            processes.run(*command, expect=None, host=host).stdout or "{}"
        )
        jobs = (status.get("set") or {}).get("jobs") or [{"parts": [], "building": None}]
        parts = jobs[0]["parts"]
        return (
            sorted(part["owner"] or "" for part in parts) == sorted(addresses)
            and (len(parts) == 1 or all(part["copy"] in addresses for part in parts))
            and not jobs[0]["building"]
        )

    wait_until(is_repaired, "the job to have all its copies", timeout_s, pause_s=0.05)

"""Shards for ranks that were given none, as under torchrun: each host's first rank has one."""

import collections
import json
import os
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from libworker._checks import _text
from libworker._errors import ArgumentError, Error, RefusedError
from libworker._handle import logger
from libworker._worker import Worker
from libworker.torch import _leaving

_REMINDER_S = 5
_PARTING_S = 2  # in which the others hear from the shard why this rank has failed
_READING_S = 10  # in which a rank reads from the store what all have put there
_meetings: collections.Counter[str] = collections.Counter()
_stores: list[Any] = []  # without torchrun's agent, rank 0 serves the store while it holds it


class Peers(NamedTuple):
    store: Any
    rank: int
    size: int

    def meet(self, party: str = "wrappers") -> "Peers":
        """With keys that no earlier meeting has used. The same ranks come to all of a `party`."""
        run = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        _meetings[party] += 1
        prefix = f"psd/{run}/{party}/{_meetings[party]}"
        return self._replace(store=dist.PrefixStore(prefix, self.store))

    def gather(self, topic: str, own: object) -> list[Any]:
        self.store.set(f"{topic}/{self.rank}", json.dumps(own))
        told = [self._hear(topic, rank) for rank in range(self.size)]
        self._part(topic)
        return told

    def _part(self, topic: str) -> None:
        """Rank 0 goes last, since the store may end with it. One that has died is not awaited."""
        if self.rank:
            self.store.set(f"{topic}/heard/{self.rank}", "")
            return
        others = [f"{topic}/heard/{rank}" for rank in range(1, self.size)]
        until = time.monotonic() + _READING_S
        while not self.store.check(others) and time.monotonic() < until:
            time.sleep(0.005)

    def _hear(self, topic: str, rank: int) -> Any:
        start = told = time.monotonic()
        while not self.store.check([f"{topic}/{rank}"]):
            time.sleep(0.005)
            waited = time.monotonic() - start
            if waited > self.store.timeout.total_seconds():
                raise TimeoutError(f"rank {rank} has not come to psd in {waited:.0f} s")
            if time.monotonic() > told + _REMINDER_S:
                told = time.monotonic()
                logger.warning("waiting for rank %d to come to psd (%.0f s)", rank, waited)
        return json.loads(self.store.get(f"{topic}/{rank}"))

    def join(self, worker: Worker, *, in_order: bool) -> None:
        """Rank 0 is first, so that the job starts from its values. If one is refused, all are."""
        if self.rank:
            self._hear("join", self.rank - 1 if in_order else 0)
        try:
            worker.join()
        except Error as error:
            self.gather("join", str(error))
            raise
        for rank, fault in enumerate(self.gather("join", None)):
            if fault:
                raise RefusedError(f"rank {rank} cannot join: {fault}")


def find() -> Peers | None:
    """Those of the default process group, or else of torchrun. None for a process that is alone."""
    if dist.is_available() and dist.is_initialized():
        peers = Peers(
            dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
        )
        return peers.meet() if peers.size > 1 else None
    if os.environ.get("WORLD_SIZE", "1") in ("", "1"):
        return None
    if missing := [
        name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)
    ]:
        raise ArgumentError(
            f"WORLD_SIZE is set, but without {missing[0]} this worker cannot find the others; "
            f"start it with torchrun or psrun, or give servers="
        )
    if not _stores:
        _stores.append(next(dist.rendezvous("env://")))
    return Peers(*_stores[0]).meet()


def _host_name() -> str:
    """The same for processes that can share a local socket."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{boot} {os.readlink('/proc/self/ns/net')} {os.geteuid()}"


def _own_address() -> str:
    """That by which this host reaches the first. To itself, that one's name may mean loopback."""
    first = os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, kind, _, _, place = socket.getaddrinfo(first, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(place)  # which sends nothing
        own = str(probe.getsockname()[0])
    own = first if own.startswith("127.") or own == "::1" else own
    return f"[{own}]" if ":" in own else own


def start_shards(
    peers: Peers, secret_file: str | os.PathLike[str] | None = None, *, stores: bool = False
) -> dict[str, int]:
    """Returns the rank that hosts each address. A shard lasts until its process ends."""
    hosts = peers.gather("host", _host_name())
    owners = sorted({host: rank for rank, host in reversed(list(enumerate(hosts)))}.values())
    address = None
    if peers.rank in owners:
        shard, listens = Worker(secret_file=secret_file), len(owners) > 1
        secret = _text("secret_file", secret_file or os.environ.get("PSD_SECRET_FILE") or None)
        shard._call(
            "lw_host_shard",
            owners.index(peers.rank),
            len(owners),
            b":0" if listens else None,
            secret,
            stores,
        )
        _leaving.at_exit(lambda failed: _linger(shard, failed))
        address = str(shard.embedded_address)
        if listens:
            address = f"{_own_address()}:{address.rpartition(':')[2]}"
    addresses = peers.gather("shard", address)
    return {addresses[rank]: rank for rank in owners}


def _linger(shard: Worker, failed: bool) -> None:
    start = told = time.monotonic()
    while count := shard._open().query("lw_hosted_workers"):
        if count < 0 or (failed and time.monotonic() > start + _PARTING_S):
            break
        if time.monotonic() > told + _REMINDER_S:
            told = time.monotonic()
            logger.warning(
                "waiting for %d other rank(s) to leave the shard that this one hosts (%.0f s)",
                count,
                told - start,
            )
        time.sleep(0.005)
    shard.close()

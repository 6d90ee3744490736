"""The ranks behind the process groups of one init_process_group("psd")."""

import contextlib
import os
import secrets
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch.distributed as dist

from libworker._calls import Ranks
from libworker._checks import _choice
from libworker._errors import ArgumentError, CallError, Error
from libworker.torch import _cuda, _leaving, _peers


class World:
    open: ClassVar[list["World"]] = []
    _count = 0  # of this process, so far

    def __init__(
        self, store: Any, rank: int, size: int, *, shares_store: bool, listed: list[int]
    ) -> None:
        """`listed` has its ranks in the default group, and none if it is that group."""
        self.is_default = not listed
        self.last_tasks: list[Callable[[], None]] = []
        servers = os.environ.get("PSD_PS")
        options: dict[str, Any] = {}
        choices = {"wire": ("fp32", "bf16", "int8"), "transport": ("auto", "tcp", "rdma")}
        for key, words in choices.items():
            options[key] = os.environ.get(f"PSD_{key.upper()}") or words[0]
            _choice(f"the variable PSD_{key.upper()}", options[key], *words)
        self._owners: dict[str, int] = {}
        World._count += 1
        name = zlib.crc32(f"{servers} {World._count}".encode())
        if shares_store and size > 1:
            peers = _peers.Peers(store, rank, size).meet(f"{zlib.crc32(repr(listed).encode()):08x}")
            told = peers.gather("world", [secrets.randbits(64), bool(servers)])
            name, given = told[0][0], [each[1] for each in told]
            if any(given) and not all(given):
                raise ArgumentError(
                    f"rank {given.index(True)} has PSD_PS and rank {given.index(False)} has not; "
                    f"set it for all or for none"
                )
            self._owners = {} if servers else _peers.start_shards(peers)
        self.place = (servers, os.environ.get("PSD_JOB") or "default")
        self.line = _cuda.Line()
        self.unfinished: dict[Any, None] = {}  # its groups' calls, the oldest first
        self.ranks = Ranks(
            servers or list(self._owners) or None, rank=rank, size=size, world=name, **options
        )
        World.open.append(self)
        _leaving.at_exit(self.leave)

    def fail(self, error: Exception) -> NoReturn:
        """Of a shard that a rank hosts, the rank is the news."""
        for address, rank in self._owners.items():
            if isinstance(error, CallError) and f" at {address}: " in str(error):
                text = str(error).replace(
                    f" at {address}: ", f", and with it rank {rank}, its host: "
                )
                raise CallError(text) from None
        raise error

    def leave(self, failed: bool = False) -> None:
        if self not in World.open:
            return
        World.open.remove(self)
        failed = failed or any(work.is_overdue for work in self.unfinished.copy())
        try:
            with contextlib.suppress(Error, TimeoutError):  # nobody has asked for these
                for work in [] if failed else list(self.unfinished):
                    work.wait()
                if not failed:
                    self.ranks.finish()
        finally:
            self.ranks.close()
            for task in self.last_tasks:
                task()


os.register_at_fork(after_in_child=World.open.clear)


class OwnStore(dist.Store):
    """Under psrun the ranks meet at the shards, and open no port for a store."""

    made: ClassVar[list["OwnStore"]] = []  # C++ holds only its half of one

    def __init__(self) -> None:
        super().__init__()
        OwnStore.made.append(self)
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes | str) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: list[str], _timeout: object = None) -> None:
        if not self.check(keys):
            self.add(keys[0], 0)

    def add(self, key: str, _amount: int) -> int:
        raise RuntimeError(
            f"under psrun the ranks share no store, so {key!r} cannot reach them; give every group "
            f"the back end 'psd', or start the script with torchrun"
        )

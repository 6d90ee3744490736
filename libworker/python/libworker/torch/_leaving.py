"""Ways out of a job for a program that calls neither finish() nor close().

Its heartbeats go on for as long as the process lives, so the other workers would wait for it.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import TYPE_CHECKING

from libworker._handle import logger
from libworker._worker import Worker

if TYPE_CHECKING:
    from libworker.torch._member import Member

_members: "weakref.WeakSet[Member]" = weakref.WeakSet()
_earlier_hooks: list[Callable[..., object]] = []


def watch(member: "Member", worker: Worker, releases: Iterable[Callable[[], None]]) -> None:
    """Has it leave when it is dropped, after calling `releases`, and on an uncaught exception."""
    _members.add(member)
    member._when_dropped = weakref.finalize(member, _on_drop, worker, releases)
    member._when_dropped.atexit = False
    if not _earlier_hooks:
        _earlier_hooks.append(sys.excepthook)
        sys.excepthook = _on_uncaught_exception


def close_earlier(member: "Member", is_in_the_way: Callable[["Member"], bool]) -> None:
    """For a notebook's cell that runs again, and for a function that is retried."""
    for other in list(_members):
        if other is not member and not other._left and is_in_the_way(other):
            logger.warning("a new wrapper takes the place of an earlier one, which leaves its job")
            other.close()


def _on_drop(worker: Worker, releases: Iterable[Callable[[], None]]) -> None:
    """The collector may run on the library's own thread, which cannot wait for its own end."""
    for release in releases:
        release()
    threading.Thread(target=worker.close).start()


def _on_uncaught_exception(
    kind: type[BaseException], exception: BaseException, traceback: TracebackType | None
) -> None:
    """Python waits for its other threads before it exits, and the job must not wait with it."""
    if not hasattr(sys, "ps1"):  # at a prompt, the user goes on
        for member in list(_members):
            member.close()
    _earlier_hooks[0](kind, exception, traceback)

"""Ways out of a job for a program that calls neither finish() nor close().

Its heartbeats go on for as long as the process lives, so the other workers would wait for it.
"""

import atexit
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, Protocol

from libworker._handle import logger


class Leaver(Protocol):
    def release(self) -> None:
        """Lets go of the model, at once."""

    def close(self) -> None: ...


_members: list[Any] = []  # of this process, which have not left
_last_tasks: list[Callable[[bool], None]] = []
_hooked: dict[int, Callable[..., object]] = {}  # by process: the earlier sys.excepthook
os.register_at_fork(after_in_child=_members.clear)
os.register_at_fork(after_in_child=_last_tasks.clear)


def members() -> list[Any]:
    return list(_members)


def watch(member: Leaver, wrapper: object) -> None:
    """Has it leave when its wrapper is dropped, on an uncaught exception, and at the exit."""
    _hook()
    _members.append(member)
    weakref.finalize(wrapper, _on_drop, weakref.ref(member)).atexit = False


def forget(member: Leaver) -> None:
    if member in _members:
        _members.remove(member)


def at_exit(task: Callable[[bool], None]) -> None:
    """After the members have left, the last first. It is told whether the program has failed."""
    _hook()
    _last_tasks.append(task)


def close_earlier(member: Leaver, is_in_the_way: Callable[[Any], bool]) -> None:
    """For a notebook's cell that runs again, and for a function that is retried."""
    for other in members():
        if other is not member and is_in_the_way(other):
            if other.wrapper():
                logger.warning(
                    "a new wrapper takes the place of an earlier one, which leaves its job"
                )
            other.close()


def _hook() -> None:
    if os.getpid() in _hooked:
        return
    _hooked[os.getpid()] = next(iter(_hooked.values()), sys.excepthook)
    sys.excepthook = _on_uncaught_exception
    atexit.register(_on_exit)
    multiprocessing.util.Finalize(None, _on_exit, exitpriority=0)  # its children skip atexit


def _on_drop(dropped: "weakref.ref[Leaver]") -> None:
    """The collector may run on the library's own thread, which cannot wait for its own end."""
    if (member := dropped()) and member in _members:
        member.release()
        threading.Thread(target=member.close).start()


def _on_exit() -> None:
    failed = hasattr(sys, "last_value") or sys.exc_info()[0] is not None
    for member in members():
        member.close()
    while _last_tasks:
        _last_tasks.pop()(failed)


def _on_uncaught_exception(
    kind: type[BaseException], exception: BaseException, traceback: TracebackType | None
) -> None:
    """Python waits for its other threads before it exits, and the job must not wait with it."""
    next(iter(_hooked.values()))(kind, exception, traceback)
    if not hasattr(sys, "ps1"):  # at a prompt, the user goes on
        _on_exit()

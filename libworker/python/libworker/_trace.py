"""The life of one lw_trace."""

import ctypes
import os
import threading

from libworker import _native


class Trace:
    """Its worker must have been aborted before close(). A forked child leaves it alone."""

    def __init__(self, path: bytes) -> None:
        self._path = os.fsdecode(path)
        self._pid = os.getpid()
        self._lock = threading.RLock()  # a signal handler may close it within add()
        self.pointer: int | None = _native.library().lw_trace_open(path)
        if not self.pointer:
            raise self._failure()

    def add(self, track: str, name: str, begin_ns: int, end_ns: int) -> None:
        """After close() it does nothing."""
        texts = [str(text).encode(errors="replace") for text in (track, name)]
        if os.getpid() == self._pid:
            with self._lock:
                _native.library().lw_trace_add(self.pointer, *texts, begin_ns, end_ns)

    def close(self) -> None:
        """Writes the file, the first time."""
        with self._lock:
            pointer, self.pointer = self.pointer, None
            if _native.library().lw_trace_close(pointer) < 0:
                raise self._failure()

    def _failure(self) -> OSError:
        code = ctypes.get_errno()
        return OSError(code, f"cannot write the trace: {os.strerror(code)}", self._path)

"""Copies between a GPU and the host, through pinned buffers and on streams of their own."""

import functools
import mmap
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


@functools.cache
def _stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device)


def _unpin(address: int, _pages: mmap.mmap) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)


class Pinned:
    """Page-locked memory of just this size. PyTorch's own would be rounded up to a power of two."""

    def __init__(self, size_bytes: int) -> None:
        pages = mmap.mmap(-1, max(size_bytes, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        whole = torch.frombuffer(pages, dtype=torch.uint8)
        torch.cuda.check_error(
            torch.cuda.cudart().cudaHostRegister(whole.data_ptr(), len(pages), 1)
        )  # for all GPUs
        weakref.finalize(self, _unpin, whole.data_ptr(), pages).atexit = False
        self.bytes = whole[:size_bytes]

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.bytes.view(tensor.dtype).view(tensor.shape)


def download(tensor: torch.Tensor, host: torch.Tensor) -> "torch.cuda.Event":
    """Behind what the current stream has queued, and beside what it queues next."""
    stream = _stream(tensor.device)
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(stream):
        host.copy_(tensor, non_blocking=True)
    tensor.record_stream(stream)
    return stream.record_event(torch.cuda.Event(blocking=True))


def upload(host: torch.Tensor, tensor: torch.Tensor) -> None:
    """Behind what the current stream has queued. On return, every stream sees all of it."""
    tensor.copy_(host, non_blocking=True)
    torch.cuda.current_stream(tensor.device).record_event().synchronize()


class Line:
    """Runs tasks in order, each once its downloads are over. Without any it needs no thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "libworker")  # which starts with its first task
        self._pending: list[Future[object]] = []

    def run(
        self, task: Callable[[], T], after: Sequence["torch.cuda.Event"] = ()
    ) -> Callable[[], T]:
        """Returns a function that waits for the task's result."""
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()
        if not after and not self._pending:
            result = task()
            return lambda: result

        def later() -> T:
            for event in after:
                event.synchronize()
            return task()

        future = self._thread.submit(later)
        self._pending.append(future)  # type: ignore[arg-type]
        return future.result

    def forget(self) -> None:
        """Waits, and keeps the tasks' failures from later callers."""
        while self._pending:
            self._pending[0].exception()
            self._pending.pop(0)

    def wait(self) -> None:
        while self._pending:
            self._pending[0].exception()  # waits, and Ctrl-C leaves it pending
            self._pending.pop(0).result()

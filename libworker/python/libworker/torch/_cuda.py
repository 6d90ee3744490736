"""Copies between a GPU and the host, through pinned buffers.

PyTorch's allocator keeps those for reuse, and knows when a copy is done with one.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch


def upload(value: torch.Tensor, to: torch.Tensor) -> None:
    """Queues the copy on the current stream. `value` is free again on return."""
    pinned = torch.empty_like(to, device="cpu", pin_memory=True)
    to.copy_(pinned.copy_(value), non_blocking=True)


class Downloads:
    """Brings tensors to the host on a stream and a thread of its own, so that backward goes on."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "libworker")  # which starts with its first task
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._pending: list[Future[None]] = []

    def start(self, tensor: torch.Tensor, deliver: Callable[[torch.Tensor], None]) -> None:
        if tensor.device not in self._streams:
            self._streams[tensor.device] = torch.cuda.Stream(tensor.device)
        stream = self._streams[tensor.device]
        pinned = torch.empty_like(tensor, device="cpu", pin_memory=True)
        stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(stream):
            pinned.copy_(tensor, non_blocking=True)
        tensor.record_stream(stream)
        copied = stream.record_event(torch.cuda.Event(blocking=True))

        def finish() -> None:
            copied.synchronize()
            deliver(pinned)

        self._pending.append(self._thread.submit(finish))

    def wait(self) -> None:
        """Until all have been delivered."""
        while self._pending:
            self._pending[0].exception()  # waits, and Ctrl-C leaves it pending
            self._pending.pop(0).result()

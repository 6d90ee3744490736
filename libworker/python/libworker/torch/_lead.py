"""What all take from the longest-serving worker in each step: buffers, rates, the data's order."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from libworker._calls import Call, Communicator
from libworker._errors import LostError, RefusedError
from libworker._handle import logger
from libworker.torch import _cuda
from libworker.torch._settings import set_rate
from libworker.torch._spans import bytes_of, span_of
from libworker.torch._variables import not_finite, overwrite


def _padding(size_bytes: int) -> int:
    """So that each part can be viewed as its own type."""
    return -size_bytes % 16


class Lead:
    def __init__(self, roster: Communicator, line: _cuda.Line) -> None:
        self._roster, self._line = roster, line
        self._call: Callable[[], Call] | None = None
        self._sound: dict[str, Tensor] = {}  # the buffers of the last step without a NaN
        self._marked = self._sound
        self._warned = False

    def note_sound(self, buffers: dict[str, Tensor]) -> None:
        self._sound = {name: each.detach().to("cpu", copy=True) for name, each in buffers.items()}

    def mark(self) -> None:
        self._marked = self._sound

    def undo(self, buffers: dict[str, Tensor]) -> None:
        """Back to the mark, after a step that is void."""
        self._sound = self._marked
        self._give(buffers)

    def _give(self, buffers: dict[str, Tensor]) -> None:
        for name, buffer in buffers.items():
            if (value := self._sound.get(name)) is not None and value.shape == buffer.shape:
                overwrite(buffer, value)

    def send(
        self, buffers: dict[str, Tensor], groups: Sequence[dict[str, Any]], order: int
    ) -> None:
        numbers = [order, *(float(group.get("lr") or 0) for group in groups)]
        self._own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        self._tensors = [self._own, *buffers.values()]
        self._sizes = [
            size for each in self._tensors for size in (each.nbytes, _padding(each.nbytes))
        ]
        if self._roster.rank == 0:
            parts = [
                part
                for each in self._tensors
                for part in (
                    bytes_of(each),
                    each.new_zeros(_padding(each.nbytes), dtype=torch.uint8),
                )
            ]
            device = self._tensors[-1].device  # one copy from a GPU
            self._flat = torch.cat([part.to(device) for part in parts]).cpu()
        else:
            self._flat = torch.empty(sum(self._sizes), dtype=torch.uint8, device="cpu")
        span, self._call = span_of(self._flat), None
        with contextlib.suppress(LostError):
            self._call = self._line.run(lambda: self._roster.broadcast(span, 0))

    def take(self, buffers: dict[str, Tensor], groups: Sequence[dict[str, Any]]) -> None:
        """If that worker has gone, the next step does it."""
        call, self._call = self._call, None
        try:
            if not call:
                return
            call().wait()
        except LostError:
            return
        parts = self._flat.split(self._sizes)[::2]
        numbers, *theirs = (
            part.view(like.dtype).view(like.shape)
            for part, like in zip(parts, self._tensors, strict=True)
        )
        self._take_buffers(buffers, dict(zip(buffers, theirs, strict=True)))
        (order, *rates), (own_order, *own_rates) = numbers.tolist(), self._own.tolist()
        if order and own_order and order != own_order:
            raise RefusedError(
                "this worker differs from the job on the shards: its loader has another seed, "
                "shuffle or length of the data set. Match that job, or name another with job="
            )
        for group, rate, own in zip(groups, rates, own_rates, strict=True):
            if rate != own and not self._warned:
                logger.warning(
                    "this worker's learning rate is %g, and it takes the job's %g; let the rate "
                    "follow optimizer.token.step",
                    own,
                    rate,
                )
                self._warned = True
            if rate != own:
                set_rate(group, rate)

    def _take_buffers(self, buffers: dict[str, Tensor], theirs: dict[str, Tensor]) -> None:
        """A NaN or +inf would stay in a running mean for good. Masks have only -inf."""
        suspects = not_finite({name: it for name, it in theirs.items() if it.is_floating_point()})
        fresh = [
            name
            for name in suspects
            if name in self._sound and float(self._sound[name].max()) < math.inf
        ]
        spoilt = [name for name in fresh if not float(theirs[name].max()) < math.inf]
        if spoilt:
            logger.warning("the buffer %r is not finite, so all keep their last values", spoilt[0])
        else:
            self._sound = theirs
        if spoilt or self._roster.rank > 0:
            self._give(buffers)

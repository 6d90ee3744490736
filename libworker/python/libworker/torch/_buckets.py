"""The mean of the workers' gradients, a bucket at a time while backward goes on."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from libworker._calls import Call, Communicator
from libworker._errors import LostError
from libworker.torch import _cuda
from libworker.torch._spans import is_plain, span_of

_ALONE_BYTES = 1 << 18  # a gradient of this size goes from where it lies
_BUCKET_BYTES = 1 << 20
_SPARSE, _DENSE, _LATE = 1, 2, 4  # what a worker had for a parameter; _LATE came after it had left


class _Bucket:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self._sizes = [each.numel() for each in parameters]
        self._pinned: _cuda.Pinned | None = None

    def send(self, roster: Communicator, line: _cuda.Line) -> list[int]:
        """Takes the gradients away, so that autograd cannot add to one in flight."""
        first, had = self.parameters[0], [each.grad for each in self.parameters]
        kinds = [0 if each is None else _SPARSE if each.is_sparse else _DENSE for each in had]
        parts = [
            (
                parameter.new_zeros(parameter.shape)
                if gradient is None
                else gradient.detach().to_dense()
            )
            .reshape(-1)
            .to(first.device, first.dtype)
            for parameter, gradient in zip(self.parameters, had, strict=True)
        ]
        for parameter in self.parameters:
            parameter.grad = None
        given = self._mean = torch.cat(parts) if len(parts) > 1 else parts[0]
        downloads = []
        if given.is_cuda:
            if not self._pinned or self._pinned.bytes.numel() != given.nbytes:
                self._pinned = _cuda.Pinned(given.nbytes)
            self._mean = self._pinned.like(given)
            downloads.append(_cuda.download(given, self._mean))
            given = self._mean
        elif len(parts) == 1:  # autograd may share its memory with a gradient that it still needs
            given = given if is_plain(given) else given.resolve_conj().clone()
            self._mean = torch.empty_like(given)
        spans = span_of(given), span_of(self._mean)
        self.call = line.run(lambda: roster.all_reduce(spans[0], "mean", spans[1]), downloads)
        return kinds

    def deliver(self, kinds: Sequence[int]) -> None:
        mean, device = self._mean, self.parameters[0].device
        if device.type == "cuda":
            mean = torch.empty_like(mean, device=device)
            _cuda.upload(self._mean, mean)
        for parameter, part, kind in zip(
            self.parameters, mean.split(self._sizes), kinds, strict=True
        ):
            if not kind & (_SPARSE | _DENSE):
                continue
            gradient = part.view(parameter.shape).to(parameter.device)
            if not kind & _DENSE:
                gradient = gradient.to_sparse(1)
            elif not parameter.is_contiguous():
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad
        self.forget()

    def forget(self) -> None:
        self.__dict__.pop("_mean", None)


def _deal(parameters: Sequence[Tensor]) -> list[_Bucket]:
    """In the order in which backward fills them. It depends only on sizes and types."""
    full: list[list[Tensor]] = []
    filling: dict[torch.dtype, list[Tensor]] = {}
    sizes: dict[torch.dtype, int] = {}
    for parameter in reversed(parameters):
        kind = parameter.dtype
        if parameter.nbytes >= _ALONE_BYTES:
            full.append([parameter])
            continue
        filling.setdefault(kind, []).append(parameter)
        sizes[kind] = sizes.get(kind, 0) + parameter.nbytes
        if sizes[kind] >= _BUCKET_BYTES:
            full.append(filling.pop(kind))
            del sizes[kind]
    return [_Bucket(each) for each in (*full, *filling.values())]


class Buckets:
    """A pass is any number of note(), and finish(). All send the same buckets in one order."""

    def __init__(
        self, parameters: Sequence[Tensor], roster: Communicator, line: _cuda.Line
    ) -> None:
        self._roster, self._line = roster, line
        self._buckets = _deal(parameters)
        self._places = {
            each: at for at, bucket in enumerate(self._buckets) for each in bucket.parameters
        }
        self._reset()

    def _reset(self) -> None:
        self._awaited = [set(bucket.parameters) for bucket in self._buckets]
        self._sent: list[list[int]] = []
        self._summary: tuple[Tensor, Callable[[], Call]] | None = None

    def note(self, parameter: Tensor) -> None:
        """Its gradient is there."""
        if (place := self._places.get(parameter)) is None:
            return
        self._awaited[place].discard(parameter)
        with contextlib.suppress(LostError):  # finish() meets it again
            while len(self._sent) < len(self._buckets) and not self._awaited[len(self._sent)]:
                self._sent.append(self._buckets[len(self._sent)].send(self._roster, self._line))

    def finish(self, *, counts: bool) -> None:
        """Gives each parameter that any worker used the mean. After Ctrl-C it may be called again.

        `counts` says that this worker has a weight. After LostError there are no gradients.
        """
        try:
            while self._finish_round(counts):
                pass
        except LostError:
            for bucket in self._buckets:
                bucket.forget()
                for parameter in bucket.parameters:
                    parameter.grad = None
            self._reset()
            raise

    def _finish_round(self, counts: bool) -> bool:
        """Returns whether a gradient came again, as under reentrant checkpointing."""
        for bucket in self._buckets[len(self._sent) :]:
            self._sent.append(bucket.send(self._roster, self._line))
        if not self._summary:
            own = [
                (kind | _LATE * (parameter.grad is not None)) * counts
                for bucket, kinds in zip(self._buckets, self._sent, strict=True)
                for parameter, kind in zip(bucket.parameters, kinds, strict=True)
            ]
            flags = torch.tensor(own, dtype=torch.uint8, device="cpu")
            self._summary = (
                flags,
                self._line.run(lambda: self._roster.all_reduce(span_of(flags), "or")),
            )
        flags, summary = self._summary
        for call in (*(bucket.call for bucket in self._buckets), summary):
            call().wait()
        all_kinds = flags.tolist()
        rest = iter(all_kinds)
        for bucket in self._buckets:
            for parameter in () if counts else bucket.parameters:
                parameter.grad = None
            bucket.deliver([next(rest) for _ in bucket.parameters])
        self._reset()
        return any(kind & _LATE for kind in all_kinds)

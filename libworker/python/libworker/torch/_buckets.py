"""The mean of the workers' gradients, a bucket at a time while backward goes on."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from libworker._calls import Call, Communicator
from libworker._errors import LostError
from libworker.torch import _cuda
from libworker.torch._spans import span_of

_BUCKET_BYTES = 1 << 20  # at least, but for the last
_SPARSE, _DENSE, _LATE = 1, 2, 4  # what a worker had for a parameter; _LATE came after it had left


def _holders(tensor: Tensor) -> int:
    """Of its memory."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def _gradient_type(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


class _Bucket:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self._sizes = [each.numel() for each in parameters]
        self._flat: Tensor | None = None
        self._pinned: _cuda.Pinned | None = None

    def _room(self) -> Tensor:
        """The last mean's, unless the loop still holds that. New pages cost as much as the sum."""
        first, flat = self.parameters[0], self._flat
        dtype = _gradient_type(first)
        fits = flat is not None and (flat.dtype, flat.device) == (dtype, first.device)
        if flat is None or not fits or _holders(flat) > self._own_holders:
            flat = self._flat = first.new_empty(sum(self._sizes), dtype=dtype)
            self._own_holders: int = _holders(flat)
            self._pinned = _cuda.Pinned(flat.nbytes) if flat.is_cuda and not fits else self._pinned
        return flat

    def send(self, roster: Communicator, line: _cuda.Line) -> list[int]:
        """Takes the gradients away, so that autograd cannot add to one in flight."""
        had = [each.grad for each in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        flat = self._flat
        if flat is None or not self._lie_in(flat, had):
            flat = self._room()
            for part, gradient in zip(flat.split(self._sizes), had, strict=True):
                if gradient is None:
                    part.zero_()
                else:
                    part.view(gradient.shape).copy_(gradient.detach().to_dense())
        downloads = []
        if flat.is_cuda and self._pinned:
            downloads.append(_cuda.download(flat, host := self._pinned.like(flat)))
            flat = host
        span = span_of(flat)
        self.call = line.run(lambda: roster.all_reduce(span, "mean"), downloads)
        return [0 if each is None else _SPARSE if each.is_sparse else _DENSE for each in had]

    def _lie_in(self, flat: Tensor, gradients: Sequence[Tensor | None]) -> bool:
        """As when autograd has added to the last mean."""
        address = flat.data_ptr()
        for gradient in gradients:
            if gradient is None or gradient.is_sparse or gradient.data_ptr() != address:
                return False
            address += gradient.nbytes
        return True

    def deliver(self, kinds: Sequence[int]) -> None:
        flat = self._flat
        assert flat is not None
        if flat.is_cuda and self._pinned:
            _cuda.upload(self._pinned.like(flat), flat)
        for parameter, part, kind in zip(
            self.parameters, flat.split(self._sizes), kinds, strict=True
        ):
            if not kind & (_SPARSE | _DENSE):
                continue
            # It is no view to autograd, so what is done to it leaves the others' versions alone.
            gradient = part.view(parameter.shape).data.to(parameter.device)
            if not kind & _DENSE:
                gradient = gradient.to_sparse(1)
            elif not parameter.is_contiguous():
                gradient = torch.empty_like(parameter, dtype=flat.dtype).copy_(gradient)
            parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad


def _deal(parameters: Sequence[Tensor]) -> list[_Bucket]:
    """In the order in which backward fills them. It depends only on sizes and types."""
    full: list[list[Tensor]] = []
    filling: dict[torch.dtype, list[Tensor]] = {}
    sizes: dict[torch.dtype, int] = {}
    for parameter in reversed(parameters):
        kind = _gradient_type(parameter)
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
        self._latest: list[Tensor] = []
        self._sent: list[list[int]] = []
        self._summary: tuple[Tensor, Callable[[], Call]] | None = None

    def note(self, parameter: Tensor) -> None:
        """Its gradient is there. If other hooks may yet read that, it stays until the next."""
        ready, self._latest = [*self._latest, parameter], []
        if len(parameter._post_accumulate_grad_hooks) > 1:
            self._latest.append(ready.pop())
        for each in ready:
            if (place := self._places.get(each)) is not None:
                self._awaited[place].discard(each)
        with contextlib.suppress(LostError):  # finish() meets it again
            while len(self._sent) < len(self._buckets) and not self._awaited[len(self._sent)]:
                self._sent.append(self._buckets[len(self._sent)].send(self._roster, self._line))

    def finish(self, *, counts: bool) -> None:
        """Gives each parameter that any worker used the mean. After Ctrl-C it may be called again.

        `counts` says that this worker has a weight. After LostError all gradients are zero, since a
        GradScaler fails without any.
        """
        try:
            while self._finish_round(counts):
                pass
        except LostError:
            for bucket in self._buckets:
                for parameter in bucket.parameters:
                    parameter.grad = torch.zeros_like(parameter, dtype=_gradient_type(parameter))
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

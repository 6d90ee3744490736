"""A replica's state on its way to a newcomer, to the shards, and back from a checkpoint."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from libworker import _native
from libworker._calls import TYPES, Communicator, Span
from libworker._errors import RefusedError
from libworker._worker import Token, Worker
from libworker.torch._replica import Replica, State, digest, pack, unpack

_EXACT = (torch.float32, torch.bfloat16, torch.float16)  # as float32


class Handover:
    """Frozen weights travel only to a worker that has others. Once a second worker has come with
    the same, they are not stored either, for as long as they stay what the script made them."""

    def __init__(self, worker: Worker, replica: Replica) -> None:
        self._worker, self._replica = worker, replica
        self._shapes = {
            name: tensor.shape
            for name, tensor in (replica.parameters | replica.buffers).items()
            if tensor.is_floating_point() or name.endswith("num_batches_tracked")
        }
        for name, shape in self._shapes.items():
            worker.declare(name, shape=shape, kind="held")
        self._first = {
            name: digest(it) for name, it in replica.parameters.items() if not it.requires_grad
        }
        self._common: dict[str, bool] = {}  # whether every newcomer has had it

    def _capture(self, pending: State | None, left_out: list[str]) -> State:
        """What is `pending` is newer than the companions, which may not exist yet."""
        if pending:
            self._replica.apply(pending, whole=False)
        state = self._replica.capture(left_out)
        return state | {key: value for key, value in (pending or {}).items() if key != "tensors"}

    def share(self, roster: Communicator, token: Token, pending: State | None) -> State | None:
        """All of the roster call this. It returns the donor's state to those who need it."""
        same = self._compare_frozen(roster, token)
        packed = (
            np.frombuffer(pack(self._capture(pending, same)), np.uint8)
            if token.rank == token.donor
            else np.empty(0, np.uint8)
        )
        size = np.array([packed.size], np.int64)
        roster.broadcast(size, token.donor).wait()
        if token.needs_state:
            packed = np.empty(size[0], np.uint8)
        nothing = Span(None, int(size[0]), TYPES.index("uint8"))
        roster.broadcast(packed if packed.size else nothing, token.donor).wait()
        return unpack(packed.data) if token.needs_state else None

    def _compare_frozen(self, roster: Communicator, token: Token) -> list[str]:
        if not self._first:
            return []
        looks = token.needs_state or token.rank == token.donor
        own = np.array(
            [digest(self._replica.parameters[it]) if looks else 0 for it in self._first], np.int64
        )
        theirs = own.copy()
        roster.broadcast(theirs, token.donor).wait()
        differs = ((own != theirs) & bool(looks)).astype(np.uint8)
        roster.all_reduce(differs, "max").wait()
        for name, other in zip(self._first, differs, strict=True):
            self._common[name] = self._common.get(name, True) and not other
        return [name for name, other in zip(self._first, differs, strict=True) if not other]

    def store(self, pending: State | None) -> None:
        parameters = self._replica.parameters
        known = {
            name: first
            for name, first in self._first.items()
            if self._common.get(name) and digest(parameters[name]) == first
        }
        state = self._capture(pending, list(known))
        values: dict[str, Tensor] = {}
        for name, tensor in list(state["tensors"].items()):
            if self._shapes.get(name) == tensor.shape:
                values[name] = tensor.to("cpu", torch.float32).contiguous()
                if tensor.dtype in _EXACT:
                    del state["tensors"][name]
        rest = np.frombuffer(pack({**state, "known": known}), np.uint8)
        pointers = [values[name].data_ptr() if name in values else None for name in self._shapes]
        self._worker._call(
            "lw_store", (ctypes.c_void_p * len(pointers))(*pointers), rest.ctypes.data, rest.size
        )

    def load(self) -> State:
        rest = np.empty(self._worker._call("lw_load", _native.REST, None), np.uint8)
        self._worker._call("lw_load", _native.REST, rest.ctypes.data)
        state = unpack(rest.data)
        for name, known in state.pop("known").items():
            if self._first.get(name) != known:
                raise RefusedError(
                    f"the job's checkpoint leaves out the frozen weights that all its workers had, "
                    f"and this worker's {name!r} differs. Load the same weights before wrapping, "
                    f"or name another job with job="
                )
            self._common[name] = True
        for number, (name, shape) in enumerate(self._shapes.items()):
            if name not in state["tensors"] and self._worker._call("lw_load", number, None):
                value = state["tensors"][name] = torch.empty(
                    shape, dtype=torch.float32, device="cpu"
                )
                self._worker._call("lw_load", number, value.data_ptr())
        return state

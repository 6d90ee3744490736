"""A model's parameters and buffers as the variables of a job.

The model keeps its own memory, into which each new value is copied. So nothing changes under a
backward pass, and a value travels in the order of its shape whatever its strides, type and device.
"""

import ctypes
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
import torch

from libworker._checks import Array
from libworker._errors import ArgumentError
from libworker._worker import Worker
from libworker.torch import _cuda, _lazy
from libworker.torch._table import Table

Kind = Literal["trained", "averaged", "frozen"]

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def to_array(tensor: torch.Tensor) -> Array:
    array: Array = tensor.detach().to("cpu", torch.float32).numpy()
    return array


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def _extremes(tensor: torch.Tensor) -> tuple[float, float]:
    """Both are NaN if any number is."""
    least, greatest = _real(tensor).to_dense().aminmax()
    return float(least), float(greatest)


def overwrite(buffer: torch.Tensor, value: torch.Tensor) -> None:
    """With no new version, which a kept graph would refuse. An expanded one repeats its numbers."""
    once = tuple(slice(1 if stride == 0 else None) for stride in buffer.stride())
    buffer.data[once].copy_(value[once])


def not_finite(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """The names of those with a NaN or an infinity.

    A finite sum clears a tensor, in one pass and with one wait for each GPU. Any other sum may
    only have overflowed, and calls for a second look.
    """
    by_device: dict[torch.device, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        by_device.setdefault(tensor.device, {})[name] = _real(tensor).sum(dtype=torch.float32)
    return [
        name
        for sums in by_device.values()
        for name, total in zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)
        if not math.isfinite(total) and not all(map(math.isfinite, _extremes(tensors[name])))
    ]


class Variable:
    def __init__(self, name: str, kind: Kind, tensor: torch.Tensor) -> None:
        self.name, self.kind, self.tensor = name, kind, tensor
        self.awaited = False  # the tensor still holds the last step's value
        self._pinned: _cuda.Pinned | None = None  # a push and a load never overlap
        self._total: torch.Tensor | None = None
        self.hooks: list[torch.utils.hooks.RemovableHandle] = []

    def declare(self, worker: Worker) -> None:
        self._worker = worker
        self.number = worker.declare(self.name, to_array(self.tensor), kind=self.kind)

    def attach(self) -> None:
        """After joining."""
        with warnings.catch_warnings():  # that PyTorch has no read-only tensors
            warnings.simplefilter("ignore", UserWarning)
            self.value = torch.from_numpy(self._worker.value(self.number))
        self._gradient_array = self._worker.gradient(self.number)
        self.gradient = torch.from_numpy(self._gradient_array)

    def load(self, instead: torch.Tensor | None = None) -> None:
        """Waits for this step's value, and gives the model that or `instead`."""
        self._worker.wait(self.number)
        self.assign(self.value if instead is None else instead)

    def assign(self, value: torch.Tensor) -> None:
        _lazy.restore(self.tensor)
        self.awaited = False
        target = self.tensor.detach()
        self._check_shape(target)
        if not target.is_floating_point():
            value = value.round()
        if target.is_cuda:
            _cuda.upload(self._staging(target).copy_(value), target)
            self._total = target.sum(dtype=torch.float64)
        else:
            target.copy_(value)
        self._loaded_version = target._version

    def _staging(self, like: torch.Tensor) -> torch.Tensor:
        if not self._pinned or self._pinned.bytes.numel() != like.nbytes:
            self._pinned = _cuda.Pinned(like.nbytes)
        return self._pinned.like(like)

    def load_on_first_use(self) -> None:
        self.awaited = _lazy.defer(self.tensor, self.load)
        if not self.awaited:
            self.load()

    def release(self) -> None:
        """Leaves the tensor to itself. An awaited value will not come."""
        for hook in self.hooks:
            hook.remove()
        _lazy.restore(self.tensor)
        self.awaited = False

    def was_overwritten(self, *, thorough: bool) -> bool:
        """Before a push. Only a thorough look sees a change that was made through `.data`."""
        before, self._loaded_version = self._loaded_version, self.tensor._version
        if thorough and self.tensor.is_cuda and self._total is not None:  # to spare a download
            thorough = not torch.equal(self.tensor.detach().sum(dtype=torch.float64), self._total)
        suspect = thorough or before != self._loaded_version
        return suspect and not self._holds(self.tensor.detach().cpu())

    def push(self, tensor: torch.Tensor, line: _cuda.Line, *, if_changed: bool = False) -> None:
        self._check_shape(tensor)
        tensor = tensor.detach().to_dense()
        if tensor.is_cuda:
            host = self._staging(tensor)
            line.run(lambda: self._push_from_host(host, if_changed), [_cuda.download(tensor, host)])
        else:
            self._push_from_host(tensor, if_changed)

    def _push_from_host(self, tensor: torch.Tensor, if_changed: bool) -> None:
        if if_changed and self._holds(tensor):
            return  # or a constant would drift by the rounding of its mean
        if tensor.data_ptr() != self.gradient.data_ptr():
            self.gradient.copy_(tensor)
        self._worker.push(self.number, self._gradient_array)

    def _check_shape(self, tensor: torch.Tensor) -> None:
        if tensor.shape != self.value.shape:
            raise ArgumentError(
                f"{self.name!r} had the shape {tuple(self.value.shape)} when it was wrapped, and "
                f"now has {tuple(tensor.shape)}; a job's shapes cannot change"
            )

    def _holds(self, tensor: torch.Tensor) -> bool:
        if (
            tensor.dtype == torch.float32
            and tensor.is_contiguous()
            and tensor.shape == self.value.shape
        ):
            addresses = tensor.data_ptr(), self.value.data_ptr()
            if _memcmp(*addresses, tensor.nbytes) == 0:  # in a third of the time
                return True
        return bool(torch.equal(tensor, self.value.to(tensor.dtype)))


class Parameter(Variable):
    """Trained if it is in the optimizer's group number `group`, and frozen if that is None."""

    def __init__(self, name: str, tensor: torch.Tensor, group: int | None) -> None:
        super().__init__(name, "frozen" if group is None else "trained", tensor)
        self.group = group
        if tensor.dtype not in _FLOATS:
            raise TypeError(
                f"{name!r} is {tensor.dtype}, and shards hold float32; "
                "parameters must be float32, bfloat16 or float16"
            )


class Buffer(Variable):
    def __init__(self, name: str, module: torch.nn.Module, attribute: str) -> None:
        super().__init__(name, "averaged", module._buffers[attribute])
        self.module, self._attribute = module, attribute
        self.is_mask = False  # it has come to hold -inf, and so stays with this worker

    def current(self) -> torch.Tensor:
        """A module may have assigned a new tensor instead of writing to the old one."""
        self.tensor = self.module._buffers[self._attribute]
        return self.tensor

    def load(self, instead: torch.Tensor | None = None) -> None:
        if self.is_mask:
            _lazy.restore(self.tensor)
            self.awaited = False
            self._worker.wait(self.number)
        else:
            super().load(instead)


def check_buffers(buffers: Sequence[Buffer]) -> list[str]:
    """Notes which are masks, and names the others that are not finite.

    A mask has no NaN or +inf. Nor has the rest of its module, which tells it from a spoilt mean.
    """
    names = not_finite({buffer.name: buffer.current() for buffer in buffers})
    suspects = [buffer for buffer in buffers if buffer.name in names]
    spoilt = {each.module for each in suspects if not _extremes(each.tensor)[1] < math.inf}
    for buffer in buffers:
        buffer.is_mask = buffer in suspects and buffer.module not in spoilt
    return [buffer.name for buffer in suspects if not buffer.is_mask]


def gradients_of(parameters: Sequence[Parameter]) -> dict[str, torch.Tensor]:
    return {each.name: each.tensor.grad for each in parameters if each.tensor.grad is not None}


def _is_shared(module: torch.nn.Module, attribute: str, buffer: torch.Tensor) -> bool:
    """Indices, masks with infinities and caches stay with each worker."""
    if attribute in module._non_persistent_buffers_set:
        return False
    if attribute == "num_batches_tracked":
        return True
    return buffer.dtype in _FLOATS and bool(np.isfinite(to_array(buffer)).all())


def named_tensors(
    model: torch.nn.Module,
) -> Iterator[tuple[str, torch.nn.Module, str, torch.Tensor]]:
    """In the order of the modules, which is about that of first use. Tied ones count once."""
    seen: set[torch.Tensor] = set()
    for path, module in model.named_modules():
        # torch.compile's wrapper is no part of a name.
        prefix = "".join(f"{part}." for part in path.split(".") if part not in ("", "_orig_mod"))
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or tensor in seen:
                continue
            seen.add(tensor)
            name = prefix + attribute
            if torch.nn.parameter.is_lazy(tensor):
                raise ArgumentError(
                    f"{name!r} has no shape yet; run the model once before wrapping it"
                )
            if hasattr(tensor, "device_mesh"):
                raise ArgumentError(
                    f"{name!r} is a DTensor, and a wrapper needs the whole model on each worker; "
                    'for FSDP2, use init_process_group("psd") and no wrapper'
                )
            if tensor.device.type in ("cpu", "cuda") and tensor.layout == torch.strided:
                yield name, module, attribute, tensor
            elif attribute in module._parameters or tensor.is_meta:
                raise ArgumentError(
                    f"{name!r} is a {tensor.layout} tensor on {tensor.device}; "
                    "it must be dense, and on the CPU or a CUDA device"
                )


def find_variables(model: torch.nn.Module, groups: Mapping[torch.Tensor, int]) -> list[Variable]:
    found: list[Variable] = []
    for name, module, attribute, tensor in named_tensors(model):
        if isinstance(module, Table):
            continue
        if attribute not in module._parameters:
            if _is_shared(module, attribute, tensor):
                found.append(Buffer(name, module, attribute))
        elif tensor.requires_grad and tensor in groups:
            found.append(Parameter(name, tensor, groups[tensor]))
        elif tensor.dtype in _FLOATS:
            found.append(Parameter(name, tensor, None))
    return [variable for variable in found if variable.tensor.numel() > 0]

"""Tensors as the memory of collectives."""

import torch

from libworker._calls import TYPES, Span

_TYPES = {getattr(torch, name): (number, 1) for number, name in enumerate(TYPES)}
_TYPES |= {
    torch.bool: _TYPES[torch.uint8],
    torch.complex64: (TYPES.index("float32"), 2),
    torch.complex128: (TYPES.index("float64"), 2),
}


def can_add(dtype: torch.dtype) -> bool:
    return dtype in _TYPES


def elements_of(dtype: torch.dtype) -> tuple[int, int]:
    """The library's type for it, and how many of those make one. What it lacks travels as bytes."""
    return _TYPES.get(dtype) or (TYPES.index("uint8"), dtype.itemsize)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the library can read and write it where it is."""
    return bool(
        tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    )


def span_of(tensor: torch.Tensor) -> Span:
    """Of a plain tensor."""
    kind, width = elements_of(tensor.dtype)
    return Span(tensor.data_ptr(), tensor.numel() * width, kind, tensor)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """In the order of its shape, on its device."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)

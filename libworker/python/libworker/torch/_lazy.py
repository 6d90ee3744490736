"""Tensors whose new value is still on its way.

Such a tensor has another class for a while, through which PyTorch reports its first use, whoever
makes it: a module, a function that borrows the weight, state_dict() or print().
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_METADATA = {
    getattr(torch.Tensor, name).__get__
    for name in ("grad", "shape", "dtype", "device", "requires_grad", "ndim", "is_cuda", "is_leaf")
} | {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.grad.__set__}


def _load_all(things: Any) -> None:
    for thing in things:
        if isinstance(thing, _Awaited):
            thing.__dict__["_libworker_load"]()
        elif isinstance(thing, list | tuple):
            _load_all(thing)


class _Awaited:
    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = keywords or {}
        if function in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **keywords)
        _load_all((*arguments, *keywords.values()))
        return function(*arguments, **keywords)

    # Parameter's own versions of these two look at the class before they touch the data.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _load_all([self])
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _load_all([self])
        return self.__reduce_ex__(protocol)


class _AwaitedParameter(_Awaited, torch.nn.Parameter):
    pass


class _AwaitedTensor(_Awaited, torch.Tensor):
    pass


_AWAITED = {torch.nn.Parameter: _AwaitedParameter, torch.Tensor: _AwaitedTensor}
_PLAIN = {awaited: plain for plain, awaited in _AWAITED.items()}


def defer(tensor: torch.Tensor, load: Callable[[], None]) -> bool:
    """Has the first use of `tensor` call `load`, which must restore() it. False for a subclass."""
    if awaited := _AWAITED.get(type(tensor)):
        tensor.__dict__["_libworker_load"] = load
        tensor.__class__ = awaited
    return awaited is not None


def restore(tensor: torch.Tensor) -> None:
    if plain := _PLAIN.get(type(tensor)):
        tensor.__class__ = plain
        del tensor.__dict__["_libworker_load"]

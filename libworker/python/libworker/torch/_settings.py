"""A torch.optim optimizer's settings, in the terms of the shards."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch

from libworker._errors import ArgumentError
from libworker._optimizers import SGD, Adam, AdamW, Optimizer, RMSProp

_SHARED = ("momentum", "nesterov", "alpha", "betas", "eps", "decoupled_weight_decay")
_LACKING = ("dampening", "amsgrad", "centered", "maximize", "differentiable")
_CLASSES = (torch.optim.SGD, torch.optim.RMSprop, torch.optim.Adam, torch.optim.AdamW)
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
_WAY_OUT = "libworker.torch.LocalOptimizer runs any optimizer on the workers"


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, torch.Tensor) else value


def _fixed(group: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _plain(group[key]) for key in (*_SHARED, *_LACKING, "weight_decay") if key in group
    }


def _text(value: Any) -> str | None:
    """None for what is switched off, and for what has no text that two processes would share."""
    if isinstance(value, tuple):
        return ", ".join(_text(each) or "0" for each in value)
    if isinstance(value, bool | str):
        return str(value) if value else None
    return repr(float(value)) if isinstance(value, numbers.Real) and value else None


def arguments_of(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    """What it was made with. Unlike its groups, no scheduler and no checkpoint changes that."""
    implied = ("decoupled_weight_decay",) if isinstance(optimizer, torch.optim.AdamW) else ()
    return {
        key: text[:200]
        for key, value in optimizer.defaults.items()
        if key not in (*_IMPLEMENTATION, *implied) and (text := _text(_plain(value)))
    }


class Settings:
    """All but the learning rates is part of the job, and so stays as it was at the start."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._groups = [_fixed(group) for group in optimizer.param_groups]
        kind = type(optimizer)
        if kind not in _CLASSES:
            raise ArgumentError(
                f"the shards lack the optimizer {kind.__module__}.{kind.__qualname__}; they have "
                f"torch.optim's SGD, RMSprop, Adam and AdamW, and {_WAY_OUT}"
            )
        first = self._groups[0]
        for number, group in enumerate(self._groups):
            for key in filter(group.get, _LACKING):
                raise ArgumentError(
                    f"the shards lack {kind.__name__}'s option {key}={group[key]}; "
                    f"leave it out. {_WAY_OUT}"
                )
            for key in _SHARED:
                if group.get(key) != first.get(key):
                    raise ArgumentError(
                        f"parameter group {number} has {key}={group.get(key)} and group 0 has "
                        f"{first.get(key)}; on the shards, groups differ only in lr and "
                        f"weight_decay. {_WAY_OUT}"
                    )

    def for_shards(self) -> Optimizer:
        """With the rate and the weight decay of group 0."""
        kind, group = type(self._optimizer), self._groups[0]
        rate, decay = float(self._optimizer.param_groups[0]["lr"]), group["weight_decay"]
        if kind is torch.optim.SGD:
            return SGD(rate, group["momentum"], decay, group["nesterov"])
        if kind is torch.optim.RMSprop:
            return RMSProp(rate, group["alpha"], group["eps"], decay, group["momentum"])
        decoupled = kind is torch.optim.AdamW or group.get("decoupled_weight_decay")
        return (AdamW if decoupled else Adam)(rate, group["betas"], group["eps"], decay)

    def check_unchanged(self) -> None:
        groups = self._optimizer.param_groups
        if len(groups) != len(self._groups):
            raise ArgumentError(
                "a parameter group was added; add all before wrapping the optimizer"
            )
        for number, (group, before) in enumerate(zip(groups, self._groups, strict=True)):
            for key, value in _fixed(group).items():
                if value != before.get(key):
                    cyclic = key in ("momentum", "betas") and "max_momentum" in group
                    raise ArgumentError(
                        f"{key} of parameter group {number} changed from {before.get(key)} to "
                        f"{value}, and on the shards only lr can change; "
                        + ("give the scheduler cycle_momentum=False" if cyclic else _WAY_OUT)
                    )

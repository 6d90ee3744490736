"""A worker's copy of the whole state of a job: the model, its optimizers and their companions."""

import copy
import io
import threading
import warnings
import weakref
import zlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from libworker._errors import RefusedError
from libworker._handle import logger
from libworker.torch import _companions
from libworker.torch._settings import arguments_of
from libworker.torch._spans import bytes_of
from libworker.torch._variables import named_tensors, overwrite

State = dict[
    str, Any
]  # "tensors" by name, "moments" by optimizer, and "course"; any may be missing

_FORMAT = 1
_LEFT_OUT = object()


def _portable(value: Any) -> Any:
    """Without functions and other objects, which each worker has of its own."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        kept = {key: it for key, each in value.items() if (it := _portable(each)) is not _LEFT_OUT}
        return kept if type(value).__name__ != "Counter" else type(value)(kept)
    if isinstance(value, list | tuple):
        items = [_portable(each) for each in value]
        if any(each is _LEFT_OUT for each in items):
            return _LEFT_OUT
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value if type(value) in (bool, int, float, str, bytes, type(None)) else _LEFT_OUT


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def digest(tensor: Tensor) -> int:
    return zlib.crc32(bytes_of(tensor).cpu().numpy())


def pack(state: State) -> memoryview:
    file = io.BytesIO(bytes(8))
    file.seek(8)
    torch.save({**state, "format": _FORMAT}, file)
    packed = file.getbuffer()
    packed[:8] = len(packed).to_bytes(8, "little")
    return packed


def unpack(packed: memoryview) -> State:
    """It reads data, and runs nothing."""
    size = int.from_bytes(packed[:8], "little")
    state = torch.load(io.BytesIO(packed[8:size]), "cpu", weights_only=True) if size else {}
    if state.pop("format", None) != _FORMAT:
        raise RefusedError(
            "the job's state is not one that this DistributedOptimizer can read; upgrade "
            "libworker, or name another job with job="
        )
    return dict(state)


class Replica:
    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        wrapped: Callable[[], Collection[Any]],
        tracked: list[Any],
    ) -> None:
        """`wrapped` lists the optimizers that have a job of their own."""
        self._optimizer, self._wrapped, self._tracked = optimizer, wrapped, tracked
        self._thread = threading.current_thread()
        self._kept: list[Any] = []
        self._newest = -1
        self.parameters: dict[str, Tensor] = {}
        self._buffers: dict[str, tuple[torch.nn.Module, str]] = {}
        for name, module, attribute, tensor in named_tensors(model):
            if attribute in module._parameters:
                self.parameters[name] = tensor
            elif attribute not in module._non_persistent_buffers_set:
                self._buffers[name] = (module, attribute)
        self._places = set(self.parameters.values())
        first = [
            {**_settings(it), "lr": it.get("initial_lr", it.get("lr"))}
            for it in optimizer.param_groups
        ]
        self._recipe = _companions.describe(
            [type(optimizer).__name__, arguments_of(optimizer), first]
        )

    @property
    def buffers(self) -> dict[str, Tensor]:
        """A module may have assigned a new tensor instead of writing to the old one."""
        return {
            name: it
            for name, (module, key) in self._buffers.items()
            if (it := module._buffers[key]) is not None
        }

    @property
    def optimizers(self) -> list[Any]:
        taken = [self._optimizer, *self._wrapped()]
        ours = {each for it in taken for group in it.param_groups for each in group["params"]}
        return [self._optimizer, *_companions.optimizers(self._places - ours)]

    def keep_companions(self, wrapper: object) -> None:
        """A function that returns drops them, and the state is taken after that. A scheduler that
        is kept must not keep the wrapper in its job."""
        if self._newest == (newest := _companions.newest()):
            return
        optimizers = self.optimizers
        schedulers = _companions.schedulers(optimizers)
        for scheduler in schedulers:
            if scheduler.optimizer is wrapper:
                scheduler.optimizer = weakref.proxy(wrapper)
        self._newest, self._kept = (
            newest,
            [*optimizers, *schedulers, *_companions.scalers(self._thread)],
        )

    def release(self, wrapper: object) -> None:
        for each in self._kept:
            if type(vars(each).get("optimizer")) in weakref.ProxyTypes:
                each.optimizer = wrapper or self._optimizer

    # ---- Taking it

    def capture(self, left_out: Collection[str] = ()) -> State:
        """It shares the memory of the large tensors."""
        tensors = {
            name: it.detach()
            for name, it in (self.parameters | self.buffers).items()
            if name not in left_out
        }
        moments = [each.state_dict() for each in self.optimizers]
        for each in moments:
            each["param_groups"] = [{"params": group["params"]} for group in each["param_groups"]]
        return {"tensors": tensors, "moments": moments, "course": self.capture_course()}

    def capture_course(self) -> State:
        """What a loop moves on after each step(), whether or not that has counted."""
        optimizers = self.optimizers
        schedulers = _companions.schedulers(optimizers)
        return {
            "recipe": self._whole_recipe(schedulers),
            "groups": [
                [_portable(_settings(it)) for it in each.param_groups] for each in optimizers
            ],
            "schedulers": [_portable(each.state_dict()) for each in schedulers],
            "calls": [_companions.calls_of(each) for each in _companions.outermost(schedulers)],
            "scalers": [_portable(each.state_dict()) for each in _companions.scalers(self._thread)],
            "tracked": [_portable(each.state_dict()) for each in self._tracked],
        }

    def _whole_recipe(self, schedulers: list[Any]) -> str:
        return " ".join([self._recipe, *map(_companions.recipe_of, schedulers)])

    # ---- Giving it

    def apply(self, state: State, *, whole: bool) -> bool:
        """Returns whether a parameter changed. Until it is `whole`, companions may yet be made."""
        changed = False
        for name, value in state.get("tensors", {}).items():
            changed |= self._set_tensor(name, value)
        for optimizer, moments in zip(self.optimizers, state.get("moments", ()), strict=False):
            self._set_moments(optimizer, moments)
        self._set_course(state["course"], whole)
        return changed

    def _set_tensor(self, name: str, value: Tensor) -> bool:
        if (parameter := self.parameters.get(name)) is not None:
            value = value.to(parameter.device, parameter.dtype)
            if torch.equal(bytes_of(parameter), bytes_of(value)):
                return False
            parameter.data.copy_(value)
            return True
        if name in self._buffers:
            module, key = self._buffers[name]
            if (buffer := module._buffers[key]) is not None and buffer.shape == value.shape:
                overwrite(buffer, value)
            else:
                module._buffers[key] = value.to(getattr(buffer, "device", "cpu"), copy=True)
        return False

    def _set_moments(self, optimizer: Any, moments: State) -> None:
        """The groups stay as they are, and so does the type of each moment."""
        groups, own = optimizer.param_groups, optimizer.state_dict()["param_groups"]
        if [it["params"] for it in own] != [it["params"] for it in moments["param_groups"]]:
            raise RefusedError(
                "this worker differs from the job: its optimizer has other parameter groups. Match "
                "that job, or name another with job="
            )
        optimizer.load_state_dict({**moments, "param_groups": own})
        optimizer.param_groups = groups
        parameters = [each for group in groups for each in group["params"]]
        for number, held in moments["state"].items():
            loaded = optimizer.state[parameters[number]] if isinstance(number, int) else {}
            for key, value in held.items() if loaded else ():
                if isinstance(value, Tensor) and key != "step" and loaded[key].dtype != value.dtype:
                    loaded[key] = value.to(loaded[key].device)

    def _set_course(self, course: State, whole: bool) -> None:
        optimizers, course = self.optimizers, copy.deepcopy(course)
        schedulers = _companions.schedulers(optimizers)
        if course["recipe"] == self._whole_recipe(schedulers):
            # Without schedulers, what has changed since the first time is the loop's doing.
            all_groups = course["groups"] if schedulers or not whole else []
            for optimizer, groups in zip(optimizers, all_groups, strict=False):
                for group, settings in zip(optimizer.param_groups, groups, strict=True):
                    _update(group, settings)
            for scheduler, theirs in zip(schedulers, course["schedulers"], strict=True):
                scheduler.load_state_dict(theirs)
        elif whole:
            _replay(_companions.outermost(schedulers), course["calls"])
        for scaler, theirs in zip(
            _companions.scalers(self._thread), course["scalers"], strict=False
        ):
            scaler.load_state_dict(theirs)
        for thing, theirs in zip(self._tracked, course["tracked"], strict=False):
            thing.load_state_dict(theirs)


def _update(group: dict[str, Any], settings: dict[str, Any]) -> None:
    """A tensor may be on a GPU, and part of a compiled graph."""
    for key, value in settings.items():
        if isinstance(group.get(key), Tensor):
            group[key].copy_(torch.as_tensor(value))
        elif key not in ("foreach", "fused", "capturable"):
            group[key] = value


def _replay(schedulers: list[Any], calls: list[int]) -> None:
    """A worker with other settings or another schedule than the job had goes on with its own."""
    if len(schedulers) != len(calls):
        logger.warning(
            "the job was running with %d learning-rate scheduler(s) and this worker has %d, so "
            "they go on from where they stand",
            len(calls),
            len(schedulers),
        )
        return
    with warnings.catch_warnings():  # that the optimizer has not stepped yet
        warnings.simplefilter("ignore", UserWarning)
        for scheduler, wanted in zip(schedulers, calls, strict=True):
            for _ in range(
                0
                if isinstance(scheduler, ReduceLROnPlateau)
                else wanted - _companions.calls_of(scheduler)
            ):
                scheduler.step()

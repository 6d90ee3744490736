"""Keeps PyTorch's learning-rate schedulers at the job's place.

A scheduler counts its own calls, so it is wrong in a worker that has just joined, and after a
rollback. The job therefore holds one more variable, in which rank 0 notes how far its schedulers
are and how often they advance. Checkpoints keep it like any other.
"""

import copy
import gc
import logging
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from libworker._worker import Worker

logger = logging.getLogger("libworker")

NAME = ".schedule"
_FORMAT = 1
_MAX_SCHEDULERS = 4


class _Pace(NamedTuple):
    calls: int
    advanced_at: int  # the first step that used this many
    period: int  # in steps; 0 until it has advanced

    def calls_at(self, step: int, known_at: int) -> int:
        if self.period == 0:
            return self.calls
        before, after = ((at - self.advanced_at) // self.period for at in (known_at, step))
        return self.calls + after - before


def _calls(scheduler: LRScheduler) -> int:
    own = getattr(scheduler, "last_epoch", None)  # a ChainedScheduler has none
    return _calls(scheduler._schedulers[0]) if own is None else int(own)


def _find_schedulers(optimizers: Sequence[torch.optim.Optimizer]) -> list[LRScheduler]:
    """An optimizer is never told of its schedulers, so only the collector knows them."""
    found = [
        thing
        for thing in gc.get_objects()
        if LRScheduler in type(thing).__mro__ and getattr(thing, "optimizer", None) in optimizers
    ]
    parts = [part for whole in found for part in getattr(whole, "_schedulers", ())]
    wholes = (scheduler for scheduler in found if scheduler not in parts)
    return sorted(wholes, key=lambda scheduler: type(scheduler).__name__)


class Schedule:
    def __init__(self, worker: Worker, optimizer: torch.optim.Optimizer) -> None:
        self._worker, self._optimizer = worker, optimizer
        self._record = np.dtype(
            [
                ("format", "<i8"),  # 0 until the first step is over
                ("step", "<i8"),
                ("count", "<i8"),
                ("paces", "<i8", (_MAX_SCHEDULERS, 3)),
                ("rates", "<f8", (len(optimizer.param_groups),)),
            ]
        )
        # Each float holds 16 bits of the record, which the rounding of a mean cannot harm.
        self._number = worker.declare(NAME, shape=[self._record.itemsize // 2], kind="averaged")
        self._schedulers: list[LRScheduler] | None = None
        self._step = self._followed_step = -1
        self._looks_left = 0

    def lose_track(self) -> None:
        """The first look forecasts from the record. The second compares one step, and is exact."""
        self._looks_left = 2

    def follow(self, step: int, wrapper: torch.optim.Optimizer) -> None:
        """Once in each step, before its rates are read. By the first, the schedulers exist."""
        if self._schedulers is None:
            found = _find_schedulers([self._optimizer, wrapper])
            counted = [each for each in found if not isinstance(each, ReduceLROnPlateau)]
            self._follows_metric = len(counted) < len(found)
            self._schedulers = counted[:_MAX_SCHEDULERS]
            self._paces = [_Pace(_calls(each), step, 0) for each in self._schedulers]
            self._first_states = [copy.deepcopy(each.state_dict()) for each in self._schedulers]
            self._first_paces, self._first_rates = list(self._paces), self._rates()
        if self._looks_left:
            self._look(step, self._schedulers)
        for index, (scheduler, pace) in enumerate(zip(self._schedulers, self._paces, strict=True)):
            if (calls := _calls(scheduler)) != pace.calls:
                self._paces[index] = _Pace(calls, step, max(step - pace.advanced_at, 0))
        self._step = step

    def push(self) -> None:
        record = np.zeros(1, self._record)
        record["format"], record["step"], record["count"] = _FORMAT, self._step, len(self._paces)
        for index, pace in enumerate(self._paces):
            record["paces"][0, index] = pace
        record["rates"] = self._rates()
        self._worker.push(self._number, record.view("<u2").astype(np.float32))

    def _look(self, step: int, schedulers: list[LRScheduler]) -> None:
        record = self._worker.pull(self._number).round().astype("<u2").view(self._record)[0]
        known_at = int(record["step"])
        if record["format"] == 0:
            paces, targets = self._first_paces, [pace.calls for pace in self._first_paces]
            if step > 0:
                return
        elif record["format"] != _FORMAT or record["count"] != len(schedulers):
            logger.warning(
                "the job was running with %d learning-rate scheduler(s) and this worker has %d, "
                "so they start where they stand",
                record["count"],
                len(schedulers),
            )
            self._looks_left = 0
            return
        elif known_at >= step or (self._looks_left == 1 and known_at == self._followed_step):
            return  # this worker is late, or has seen this record
        else:
            paces = [_Pace(*map(int, pace)) for pace in record["paces"][: len(schedulers)]]
            targets = [
                _calls(scheduler) + theirs.calls - ours.calls
                if known_at == self._step
                else theirs.calls_at(step, known_at)
                for scheduler, theirs, ours in zip(schedulers, paces, self._paces, strict=True)
            ]
        self._move(schedulers, targets)
        if self._follows_metric and record["format"] and self._looks_left == 2:
            self._set_rates(record["rates"].tolist())
        self._paces, self._followed_step = list(paces), known_at
        self._looks_left = self._looks_left - 1 if record["format"] else 0

    def _move(self, schedulers: list[LRScheduler], targets: list[int]) -> None:
        """Most schedulers compute a rate from the last one, so the only way is to replay."""
        pairs = list(zip(schedulers, targets, strict=True))
        if any(_calls(scheduler) > target for scheduler, target in pairs):
            for scheduler, state in zip(schedulers, self._first_states, strict=True):
                scheduler.load_state_dict(copy.deepcopy(state))
            self._set_rates(self._first_rates)
        if any(_calls(scheduler) > target for scheduler, target in pairs):
            logger.warning("this worker's scheduler starts ahead of the job's, and cannot go back")
        with warnings.catch_warnings():  # that the optimizer has not stepped yet
            warnings.simplefilter("ignore", UserWarning)
            for scheduler, target in pairs:
                for _ in range(target - _calls(scheduler)):
                    scheduler.step()

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

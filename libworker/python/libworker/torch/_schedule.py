"""Keeps PyTorch's learning-rate schedulers at the job's place.

A scheduler counts its own calls, so it is wrong in a worker that has just joined, and after a
rollback. The job therefore holds one more variable, a record of how far its schedulers are and
how often they advance. Checkpoints keep it like any other. It also names the order of the data,
which a Sampler chooses too late for a setting of the job.
"""

import copy
import warnings
import weakref
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from libworker._checks import Array
from libworker._errors import RefusedError
from libworker._handle import logger
from libworker._worker import Worker
from libworker.torch import _companions
from libworker.torch._settings import set_rate

_NAME = ".schedule"
_FORMAT = 1
_MAX_SCHEDULERS = 4


class Moment(NamedTuple):
    step: int
    epoch: int  # -1 unless the tokens choose the data


class _Pace(NamedTuple):
    calls: int
    advanced_at: int  # the first step that used this many
    period: int  # in steps; 0 until it has advanced
    by_epoch: int  # whether it has advanced with the epochs so far, and only with them

    def forecast(self, then: Moment, now: Moment) -> int:
        if self.by_epoch and min(then.epoch, now.epoch) >= 0:
            return self.calls + now.epoch - then.epoch
        if self.period == 0:
            return self.calls
        before, after = ((each.step - self.advanced_at) // self.period for each in (then, now))
        return self.calls + after - before

    def observed(self, calls: int, then: Moment, now: Moment) -> "_Pace":
        by_epoch = self.by_epoch and calls - self.calls == now.epoch - then.epoch
        if calls == self.calls:
            return self._replace(by_epoch=by_epoch)
        return _Pace(calls, now.step, max(now.step - self.advanced_at, 0), by_epoch)


def _copy_state(state: Any, scheduler: LRScheduler) -> Any:
    """That of a scheduler around another one leads to the optimizer."""
    return copy.deepcopy(state, {id(scheduler.optimizer): scheduler.optimizer})


class _Track:
    def __init__(self, scheduler: LRScheduler, step: int) -> None:
        self.scheduler: Any = weakref.ref(scheduler)  # which holds the wrapper
        self.first_state = _copy_state(scheduler.state_dict(), scheduler)
        self.pace = self.first_pace = _Pace(_companions.calls_of(scheduler), step, 0, True)

    @property
    def calls(self) -> int:
        return _companions.calls_of(self.scheduler())


def room_beside_tables(count: int) -> int:
    """For so many rates. An observer must declare the record too, and knows no optimizer."""
    return count + 128


class Schedule:
    def __init__(
        self, worker: Worker, optimizers: Sequence[torch.optim.Optimizer], room: int = 0
    ) -> None:
        self._worker, self._optimizers = worker, optimizers
        self._record = np.dtype(
            [
                ("checksum", "<u4"),  # of the rest, which a mean of different records fails
                ("format", "<u2"),
                ("count", "<u2"),
                ("step", "<i8"),
                ("epoch", "<i4"),
                ("order", "<u4"),  # a digest from 1 to 2^31; anything else stands for none
                ("paces", "<i8", (_MAX_SCHEDULERS, 4)),
                ("rates", "<f8", (max(len(self._groups), room),)),
            ]
        )
        # Each float holds 16 bits of the record, which the rounding of a mean cannot harm.
        self._number = worker.declare(_NAME, shape=[self._record.itemsize // 2], kind="averaged")
        self._tracks: list[_Track] = []
        self._moment: Moment | None = None
        self._looked_at: int | None = None
        self.looks_left = 0
        self._order = 0
        self._first_step: int | None = None
        self._order_is_checked = False
        self._kept: Array | None = None

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.param_groups]

    def lose_track(self, *, in_lockstep: bool) -> None:
        """The first look forecasts from the record. A second compares one step, and is exact."""
        self.looks_left, self._looked_at = 2 if in_lockstep else 1, None

    def follow(self, now: Moment, token_step: int) -> None:
        """Once in each step, before its rates are read. By the first, the schedulers exist."""
        if self._moment is None:
            self._discover(now)
        self._tracks = [track for track in self._tracks if track.scheduler()]
        then = self._moment or now
        if self.looks_left and token_step != self._looked_at:
            then = self._look(now) or then
            self.looks_left, self._looked_at = self.looks_left - 1, token_step
        for track in self._tracks:
            track.pace = track.pace.observed(track.calls, then, now)
        self._moment = now

    def check_order(self, order: int) -> None:
        """After follow(). Only a record that is newer than this worker speaks for a live one."""
        self._order, step = order, self._moment.step if self._moment else 0
        if self._first_step is None:
            self._first_step = step
        if not order or self._order_is_checked or step <= self._first_step:
            return
        record = self._pull()
        if record is None or record["step"] < self._first_step:
            return
        self._order_is_checked = True
        if 0 < record["order"] <= 2**31 and record["order"] != order:
            raise RefusedError(
                "this worker differs from the job on the shards: its loader has another seed, "
                "shuffle or length of the data set. Match that job, or name another with job="
            )

    def keep_record(self) -> None:
        """For looks that come after the worker has ended its step."""
        self._kept = self._worker.pull(self._number)

    def forget_record(self) -> None:
        self._kept = None

    def push(self) -> None:
        record = np.zeros(1, self._record)
        record["format"], record["count"] = _FORMAT, len(self._tracks)
        record["step"], record["epoch"] = self._moment or (0, -1)
        record["order"] = self._order
        for index, track in enumerate(self._tracks):
            record["paces"][0, index] = track.pace
        if self._follows_metric:
            record["rates"][0, : len(self._groups)] = self._rates()
        record["checksum"] = zlib.crc32(record.tobytes()[4:])
        self._worker.push(self._number, record.view("<u2").astype(np.float32))

    def _discover(self, now: Moment) -> None:
        found = _companions.outermost(_companions.schedulers(self._optimizers))
        found.sort(key=lambda scheduler: type(scheduler).__name__)
        counted = [each for each in found if not isinstance(each, ReduceLROnPlateau)]
        self._follows_metric = len(counted) < len(found)
        self._tracks = [_Track(each, now.step) for each in counted[:_MAX_SCHEDULERS]]
        self._first_rates = self._rates()
        self._first_momenta = [  # of OneCycleLR and CyclicLR
            {
                key: group[key]
                for key in ("momentum", "betas")
                if {key, "max_momentum"} <= group.keys()
            }
            for group in self._groups
        ]
        if self.looks_left and not found and "initial_lr" in self._groups[0]:
            logger.warning(
                "the job is at step %d, and no scheduler of torch.optim was found to move there; "
                "let the learning rate follow optimizer.token.step",
                now.step,
            )

    def _pull(self) -> Any:
        """The job's record, or None if it is not whole."""
        numbers = self._worker.pull(self._number) if self._kept is None else self._kept
        words = numbers.round().astype("<u2")
        record = words.view(self._record)[0]
        whole = record["checksum"] == zlib.crc32(words.tobytes()[4:])
        return record if whole and record["format"] == _FORMAT else None

    def _look(self, now: Moment) -> Moment | None:
        """Takes over the job's paces if it can, and returns the moment that they are from."""
        if now.step == 0:
            self._move([(track.first_pace, track.first_pace.calls) for track in self._tracks])
            return now
        record = self._pull()
        if record is None or record["step"] >= now.step:
            return None
        then = Moment(int(record["step"]), int(record["epoch"]))
        if record["count"] != len(self._tracks):
            logger.warning(
                "the job was running with %d learning-rate scheduler(s) and this worker has %d, "
                "so they go on from where they stand",
                record["count"],
                len(self._tracks),
            )
            self.looks_left = 1
            return None
        goals = []
        for track, numbers in zip(self._tracks, record["paces"], strict=False):
            theirs = _Pace(*map(int, numbers))
            if self._moment and then.step == self._moment.step:
                goals.append((theirs, track.calls + theirs.calls - track.pace.calls))
            else:
                goals.append((theirs, theirs.forecast(then, now)))
        self._move(goals)
        if self._follows_metric and self._looked_at is None and record["rates"].any():
            self._set_rates(record["rates"][: len(self._groups)].tolist())
        return then

    def _move(self, goals: Sequence[tuple[_Pace, int]]) -> None:
        """Most schedulers compute a rate from the last one, so the only way is to replay."""
        pairs = [(track, calls) for track, (_, calls) in zip(self._tracks, goals, strict=True)]
        if any(track.calls > calls for track, calls in pairs):
            for track in self._tracks:
                scheduler = track.scheduler()
                scheduler.load_state_dict(_copy_state(track.first_state, scheduler))
            self._set_rates(self._first_rates)
            for group, first in zip(self._groups, self._first_momenta, strict=True):
                group.update(first)
        if any(track.calls > calls for track, calls in pairs):
            logger.warning("this worker's scheduler starts ahead of the job's, and cannot go back")
        with warnings.catch_warnings():  # that the optimizer has not stepped yet
            warnings.simplefilter("ignore", UserWarning)
            for track, (pace, calls) in zip(self._tracks, goals, strict=True):
                track.pace = pace
                for _ in range(calls - track.calls):
                    track.scheduler().step()

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self._groups, rates, strict=True):
            set_rate(group, rate)

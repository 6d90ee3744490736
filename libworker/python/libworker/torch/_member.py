"""What both wrappers are: a torch optimizer on the outside, and a worker that holds a token."""

import contextlib
import os
import threading
import warnings
import weakref
from typing import Any, NamedTuple, Self

import torch

from libworker._errors import (
    ArgumentError,
    BrokenError,
    Error,
    OrderError,
    RefusedError,
    UnstoredError,
)
from libworker._handle import logger
from libworker._worker import Stats, Token, Worker
from libworker.torch import _cuda, _leaving
from libworker.torch._missed import MissedEnd
from libworker.torch._opening import Opening
from libworker.torch._schedule import Moment, Schedule
from libworker.torch._variables import Buffer, Parameter, find_variables, not_finite, to_array

_STEPS_BETWEEN_LOOKS = 100  # at every number of the model, which takes as long as an update
_SCALER_SKIPS = 20  # in a row, with which a GradScaler may be finding its scale


class Slice(NamedTuple):
    """The data of one optimizer step. `position` is where that step of the whole job begins."""

    first: int
    samples: int
    position: int


class Member(torch.optim.Optimizer):
    _step_supports_amp_scaling = True  # so a GradScaler leaves the skipping of a step to us
    _when_dropped: weakref.finalize  # type: ignore[type-arg]

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        samples: int | None,
        steps_per_token: int,
        options: dict[str, Any],
    ) -> None:
        self.optimizer = optimizer
        # This is how Optimizer makes its hook tables without making parameter groups.
        self.__setstate__({})
        groups = {
            tensor: number
            for number, group in enumerate(optimizer.param_groups)
            for tensor in group["params"]
        }
        self._model = model
        self._variables = find_variables(model, groups)
        parameters = [each for each in self._variables if isinstance(each, Parameter)]
        self._trained = [each for each in parameters if each.kind == "trained"]
        self._frozen = [each for each in parameters if each.kind == "frozen"]
        self._buffers = [each for each in self._variables if isinstance(each, Buffer)]
        self._changing = [each for each in self._variables if each.kind != "frozen"]
        self._idle = [(each.name, each.tensor) for each in self._frozen if each.tensor in groups]
        if not self._trained:
            raise ArgumentError("none of the optimizer's parameters requires a gradient")

        self._samples, self._steps_per_token = samples, steps_per_token
        self._is_async = options.get("mode") == "async"
        self._limits = (options.get("steps", 0), options.get("total_samples", 0))
        self._steps_taken = 0  # calls of step() that counted
        self._tokens_used = 0
        self._skips = 0  # of the latest calls of step(), for gradients that were not finite
        self._is_broken = False  # those are more than a GradScaler explains
        self._epoch_samples = self._order = 0  # which a Sampler sets
        self._has_backups = bool(options.get("aggregate"))
        servers = options["servers"] or os.environ.get("PSD_PS")
        self._job = options.get("job") or os.environ.get("PSD_JOB") or "default"
        self._place = (threading.current_thread(), servers, self._job)
        self._sits_out = self._done = self._left = self._steps_inner = False
        self._needs_token = self._needs_values = False
        self._warned: set[str] = set()
        self._downloads = _cuda.Downloads()
        batch = 1 if samples is None else samples
        self._worker = Worker(samples=batch * steps_per_token, **options)
        self._opening = Opening(self._worker)
        self._last_stats = self._worker.stats
        wrapper = weakref.ref(self)
        guard = optimizer.register_step_pre_hook(lambda *_: _refuse_direct_step(wrapper()))
        self._guard_id = guard.id
        self._releases = [guard.remove, *(variable.release for variable in self._variables)]
        _leaving.watch(self, self._worker, self._releases)
        try:
            self._join()
        except BaseException:
            self.close()
            raise

    def _join(self) -> None:
        ours = {each.tensor for each in self._trained}
        _leaving.close_earlier(self, lambda it: any(each.tensor in ours for each in it._trained))
        self._schedule = Schedule(self._worker, self.optimizer)
        for variable in self._variables:
            variable.declare(self._worker)
        self._declare_method()
        self._worker.join()
        if self._place[1] and not self._is_async:  # one thread cannot be two workers of a step
            _leaving.close_earlier(self, lambda other: other._place == self._place)
        self._token = Token(self._worker.stats.job_steps, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0)
        self._next_token()
        for variable in self._variables:
            variable.attach()
            variable.load()

    def _declare_method(self) -> None:
        """Before joining: the groups, and the settings on which all workers must agree."""
        raise NotImplementedError

    # ---- As the wrapped optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = self.optimizer.param_groups
        return groups

    @property
    def defaults(self) -> Any:
        return self.optimizer.defaults

    @property
    def state(self) -> Any:
        return self.optimizer.state

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._catch_up()
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise OrderError(
            "a job's variables are fixed; add every group before wrapping the optimizer"
        )

    def __getstate__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied; use state_dict()")

    # ---- The job

    @property
    def token(self) -> Token:
        """That of the step in progress, and of the last one once the job is done."""
        return self._token

    @property
    def rank(self) -> int:
        """This worker's place among `world`. Both change as workers come and go."""
        return self._token.rank

    @property
    def world(self) -> int:
        return self._token.world

    @property
    def done(self) -> bool:
        """Whether the job has reached its `steps` or `total_samples`, or this worker has left."""
        return self._done or self._left

    @property
    def stats(self) -> Stats:
        return self._last_stats if self._left else self._worker.stats

    def finish(self) -> None:
        """Leaves the job, with its newest values in the model. The last worker to do so ends it.

        The model has them also after UnstoredError, which says that psd's last checkpoint failed.
        """
        if not self._left:
            self._catch_up()
            self._settle()
            try:
                self._worker.finish()
            except (UnstoredError, BrokenError):
                self.close()
                raise
            self.close()

    def close(self) -> None:
        """Leaves without finishing, so that the shards keep the job for a later worker."""
        if self._left:
            return
        self._left = True
        self._when_dropped.detach()
        with contextlib.suppress(Error):
            self._last_stats = self._worker.stats
        for release in self._releases:
            release()
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        try:
            if exception_type is None:
                self.finish()
        finally:
            self.close()

    # ---- For the wrappers

    def _settle(self) -> None:
        """Before finishing: brings the model up to date."""
        raise NotImplementedError

    def _may_step(self) -> bool:
        self._catch_up()
        self.optimizer._opt_called = True  # which a scheduler of the wrapped optimizer looks for
        if self._left:
            raise OrderError("step() comes after finish() or close(): this worker has left its job")
        if self._done:
            warnings.warn(
                "the job has ended, so step() changes nothing; stop the loop on optimizer.done",
                stacklevel=4,
            )
        for name, tensor in self._idle:
            if tensor.grad is not None and tensor.requires_grad:
                raise OrderError(
                    f"{name!r} was frozen when the optimizer was wrapped, and now has a gradient; "
                    "to train it later, freeze it after wrapping"
                )
        return not self._done

    def _job_is_new(self) -> bool:
        """Whether the shards still take values and optimizer state from a worker."""
        return self._tokens_used == 0 and self._job_opens()

    def _job_opens(self) -> bool:
        return self._token.step < (2 * self.world if self._is_async else 1) and not self._done

    def _follow_schedule(self, inner_step: int = 0) -> None:
        data, size = self._slice(0), self._epoch_samples
        epoch = data.position // size if data and size else -1
        now = Moment(self._token.step * self._steps_per_token + inner_step, epoch)
        self._schedule.follow(now, self._token.step, self)
        try:
            self._schedule.check_order(self._order)
        except RefusedError:
            self.close()
            raise

    def _accept_step(self, gradients: dict[str, torch.Tensor], spoilt: list[str]) -> bool:
        """Unscales the gradients. False if one is not finite or a buffer is spoilt: a skip."""
        overflowed = bool(getattr(self, "found_inf", False))  # set during a GradScaler's call
        faults = [] if overflowed else [f"the gradient of {it!r}" for it in not_finite(gradients)]
        faults += [f"the buffer {name!r}" for name in spoilt]
        accepted = not overflowed and not faults
        self._skips = 0 if accepted else self._skips + 1
        self._is_broken = self._skips > (_SCALER_SKIPS if overflowed else 0)
        if accepted:
            self._unscale()
        elif self._skips == 1 and not overflowed:
            logger.warning("%s in step %d is not finite", faults[0], self._token.step)
        return accepted

    def _unscale(self) -> None:
        if (scale := getattr(self, "grad_scale", None)) is not None:
            inverse = 1 / float(scale)
            for parameter in self._trained:
                if parameter.tensor.grad is not None:
                    parameter.tensor.grad.detach().mul_(inverse)

    def _heed_overwrite(self, parameter: Parameter) -> None:
        """Before its push. A script that resumes often loads its weights after it has wrapped."""
        thorough = self._tokens_used == 0 or self._tokens_used % _STEPS_BETWEEN_LOOKS == 1
        if not parameter.was_overwritten(thorough=thorough):
            return
        if self._job_is_new():
            self._opening.set_value(parameter.number, to_array(parameter.tensor))
            return
        if self._tokens_used == 0:
            self._sits_out = True
            if parameter.kind == "frozen":
                parameter.load()
        if parameter.kind not in self._warned:
            self._warned.add(parameter.kind)
            outcome = (
                f"the job is at step {self._token.step}, and the values on its shards stand"
                if parameter.kind == "trained" or self._tokens_used == 0
                else "only this worker has the change; to share it, make it a buffer"
            )
            warnings.warn(
                f"{parameter.name!r} was changed outside the optimizer: {outcome}", stacklevel=2
            )

    def _end_step(self) -> None:
        """Once the gradients are pushed."""
        # With backup workers, to abstain is to make the step wait for the slowest.
        for buffer in self._buffers:
            current = buffer.value if buffer.is_mask else buffer.current()
            is_noted = self._job_is_new() and self._opening.has_values
            if is_noted and not not_finite({buffer.name: current}):
                self._opening.note_value(buffer.number, to_array(current))
            if not self._sits_out:
                buffer.push(current, self._downloads, if_changed=not self._has_backups)
        if self.rank == 0 or (self._has_backups and not self._schedule.looks_left):
            self._schedule.push()
        self._downloads.wait()
        self._tokens_used += 1
        self._sits_out = False
        self._turn()

    def _turn(self) -> None:
        self._needs_token = self._needs_values = True
        self._catch_up()

    def _catch_up(self) -> None:
        """Goes on to the next step. If Ctrl-C interrupts its waits, the next call completes it."""
        if self._needs_token and not self._left:
            self._next_token()
            self._needs_token = False
        if self._needs_values and not self._left:
            self._opening.repeat_if_due()
            self._take_values()
            self._needs_values = False

    def _next_token(self) -> None:
        try:
            before, token = self._token, self._worker.next_step()
        except BrokenError:
            self.close()
            raise
        if token is None:
            if self._worker.stale and not self._done:
                self._releases.append(MissedEnd(self._model, self._job).settle)
            self._done = True
            return
        self._token = token
        self._opening.is_due = token.joins != before.joins and self._job_opens()
        follows = token.joins == before.joins and (self._is_async or token.step == before.step + 1)
        if not follows and not self._job_is_new():
            self._schedule.lose_track(in_lockstep=not self._is_async)

    def _take_values(self) -> None:
        for variable in self._changing:
            variable.load()

    def _forecast(self, tokens: int) -> Slice | None:
        """The slice of this token or of a later one. None past the end, and where nobody knows."""
        self._catch_up()
        token = self._token
        if self.done:
            return None
        if tokens == 0:
            return Slice(token.first_sample, token.samples, token.position)
        if token.next_samples == 0 or (tokens > 1 and token.stride == 0):
            return None
        first = token.next_first_sample + (tokens - 1) * token.stride
        steps, total_samples = self._limits
        samples = token.next_samples
        if total_samples:
            samples = min(samples, total_samples - first)
        if samples <= 0 or 0 < steps <= token.step + tokens:
            return None
        return Slice(
            first, samples, token.position + tokens * token.stride if token.stride else first
        )

    def _slice(self, ahead: int) -> Slice | None:
        """The data of the call of step() that comes `ahead` calls after the next one."""
        return self._forecast(ahead)


def _refuse_direct_step(wrapper: Member | None) -> None:
    if wrapper and not wrapper._steps_inner:
        raise OrderError(
            "the loop called step() of the wrapped optimizer, which would train this worker alone; "
            f"call that of the {type(wrapper).__name__}"
        )


def check_arguments(model: object, optimizer: object, options: dict[str, Any]) -> None:
    if not isinstance(model, torch.nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            "the first two arguments are a torch.nn.Module and a torch.optim.Optimizer, "
            f"not {type(model).__name__} and {type(optimizer).__name__}"
        )
    if isinstance(optimizer, Member):
        raise ArgumentError("this optimizer is wrapped already")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        raise ArgumentError("psd takes the place of DistributedDataParallel; pass the plain model")
    for name in {"observer", "timeout"} & options.keys():
        raise TypeError(f"{name} is an option of libworker.Worker alone")

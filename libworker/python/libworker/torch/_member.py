"""What both wrappers are: a torch optimizer on the outside, and a worker that holds a token."""

import contextlib
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple, Self

import torch

from libworker._errors import ArgumentError, Error, OrderError
from libworker._worker import Stats, Token, Worker
from libworker.torch import _cuda
from libworker.torch._schedule import Schedule
from libworker.torch._variables import Buffer, Parameter, Variable, find_variables, to_array


class Slice(NamedTuple):
    """The data of one optimizer step. `position` is where that step of the whole job begins."""

    first: int
    samples: int
    position: int


class Member(torch.optim.Optimizer):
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
        self._sits_out = self._done = self._left = self._warned = False
        self._downloads = _cuda.Downloads()
        batch = 1 if samples is None else samples
        self._worker = Worker(samples=batch * steps_per_token, **options)
        self._last_stats = self._worker.stats
        self._when_dropped = weakref.finalize(self, _abandon, self._variables, self._worker)
        self._when_dropped.atexit = False
        try:
            self._join()
        except BaseException:
            self.close()
            raise
        _leave_on_uncaught_exception(self)

    def _join(self) -> None:
        self._schedule = Schedule(self._worker, self.optimizer)
        for variable in self._variables:
            variable.declare(self._worker)
        self._declare_groups()
        self._worker.join()
        self._token = Token(self._worker.stats.job_steps, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0)
        self._next_token()
        for variable in self._variables:
            variable.attach()
            variable.load()

    def _declare_groups(self) -> None:
        """Before joining. All variables start in group 0."""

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
        """Leaves the job, with its newest values in the model. The last worker to do so ends it."""
        if not self._left:
            self._settle()
            self._worker.finish()
            self.close()

    def close(self) -> None:
        """Leaves without finishing, so that the shards keep the job for a later worker."""
        if self._left:
            return
        self._left = True
        self._when_dropped.detach()
        with contextlib.suppress(Error):
            self._last_stats = self._worker.stats
        for variable in self._variables:
            variable.release()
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
        steps = 2 * self.world if self._is_async else 1
        return self._tokens_used == 0 and self._token.step < steps and not self._done

    def _heed_overwrite(self, parameter: Parameter) -> None:
        """Before its push. A script that resumes often loads its weights after it has wrapped."""
        if not parameter.was_overwritten():
            return
        if self._job_is_new():
            self._worker.set_state(parameter.number, value=to_array(parameter.tensor))
            return
        if self._tokens_used == 0:
            self._sits_out = True
            if parameter.kind == "frozen":
                parameter.load()
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{parameter.name!r} was changed outside the optimizer, which the job does not "
                f"see: it is at step {self._token.step}, and the values on its shards stand",
                stacklevel=2,
            )

    def _end_step(self) -> None:
        """Once the gradients are pushed."""
        if not self._sits_out:
            for buffer in self._buffers:
                buffer.push_current(self._downloads)
        if self.rank == 0:
            self._schedule.push()
        self._downloads.wait()
        self._tokens_used += 1
        self._sits_out = False
        self._next_token()

    def _next_token(self) -> None:
        before, token = self._token, self._worker.next_step()
        if token is None:
            self._done = True
            return
        if token.joins != before.joins or not (self._is_async or token.step == before.step + 1):
            self._schedule.lose_track()
        self._token = token

    def _forecast(self, tokens: int) -> Slice | None:
        """The slice of this token or of a later one. None past the end, and where nobody knows."""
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


def _abandon(variables: list[Variable], worker: Worker) -> None:
    """The collector may run on the library's own thread, which cannot wait for its own end."""
    for variable in variables:
        variable.release()
    threading.Thread(target=worker.close).start()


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


_members: "weakref.WeakSet[Member]" = weakref.WeakSet()
_next_hook: Callable[..., object] | None = None


def _leave_on_uncaught_exception(member: Member) -> None:
    """Python waits for its other threads before it exits, and the job must not wait with it."""
    global _next_hook
    _members.add(member)
    if _next_hook is None:
        _next_hook, sys.excepthook = sys.excepthook, _on_uncaught_exception


def _on_uncaught_exception(
    kind: type[BaseException], exception: BaseException, traceback: TracebackType | None
) -> None:
    if not hasattr(sys, "ps1"):  # at a prompt, the user goes on
        for member in list(_members):
            member.close()
    if _next_hook:
        _next_hook(kind, exception, traceback)

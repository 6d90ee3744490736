"""What stands behind every wrapper: a worker that holds a token."""

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from libworker._errors import ArgumentError, BrokenError, Error, OrderError, UnstoredError
from libworker._handle import logger
from libworker._worker import Stats, Token, Worker
from libworker.torch import _companions, _cuda, _leaving, _peers
from libworker.torch._missed import MissedEnd
from libworker.torch._variables import named_tensors, not_finite
from libworker.torch._world import World

_SCALER_SKIPS = 20  # in a row, with which a GradScaler may be finding its scale


class Slice(NamedTuple):
    """The data of one optimizer step. `position` is where that step of the whole job begins."""

    first: int
    samples: int
    position: int


class Member:
    _joins_in_order = False  # of torchrun's ranks, which is slow if a join fetches the values
    _proxies: frozenset[torch.Tensor] = frozenset()  # of the model's tables

    def __init__(
        self,
        wrapper: Any,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        samples: int | None,
        steps_per_token: int,
        options: dict[str, Any],
    ) -> None:
        self.wrapper, self.optimizer, self._model = weakref.ref(wrapper), optimizer, model
        self.syncing = True
        names = {tensor: name for name, _, _, tensor in named_tensors(model)}
        for number, group in enumerate(optimizer.param_groups):
            for tensor in (each for each in group["params"] if each not in names):
                raise ArgumentError(
                    f"group {number} of the optimizer has a parameter of shape "
                    f"{tuple(tensor.shape)} that is not in the model; pass a module that holds "
                    f"them all, "
                    "such as a torch.nn.ModuleList"
                )
        listed = [each for group in optimizer.param_groups for each in group["params"]]
        listed = [each for each in listed if each not in self._proxies]
        self._own = {each for each in listed if each.requires_grad} | self._proxies
        self._idle = [(names[each], each) for each in listed if not each.requires_grad]
        if not any(each.numel() for each in self._own):
            raise ArgumentError("none of the optimizer's parameters requires a gradient")

        self._samples, self._steps_per_token = samples, steps_per_token
        self._is_async = options.get("mode") == "async"
        self._limits = (options.get("steps", 0), options.get("total_samples", 0))
        self._steps_taken = 0  # calls of step() that counted
        self._skips = 0  # of the latest calls of step(), for gradients that were not finite
        self._is_broken = False  # those are more than a GradScaler explains
        self._epoch_samples = self._order = 0  # which a Sampler sets
        self._done = self._left = self._steps_inner = self._has_joined = False
        self._needs_token = self._needs_values = False
        self._tracked: list[Any] = []
        self._line = _cuda.Line()
        self._closing = threading.RLock()
        batch = 1 if samples is None else samples
        options = self._locate(options)
        self._servers = options["servers"] or os.environ.get("PSD_PS")
        self._worker = Worker(samples=batch * steps_per_token, **options)
        self._last_stats = self._worker.stats
        guard = optimizer.register_step_pre_hook(self._refuse_direct_step)
        self._guard_id = guard.id
        self._releases: list[Callable[[], None]] = [guard.remove]
        _leaving.watch(self, wrapper)
        try:
            _leaving.close_earlier(self, lambda other: not self._own.isdisjoint(other._own))
            self._join()
        except BaseException:
            self.close()
            raise

    def _locate(self, options: dict[str, Any]) -> dict[str, Any]:
        """A process group that has the job's name on these shards keeps it."""
        servers = options["servers"] or os.environ.get("PSD_PS")
        listed = servers if isinstance(servers, str | None) else ",".join(servers)
        self._job = options.get("job") or os.environ.get("PSD_JOB") or "default"
        if servers and any(world.place == (listed, self._job) for world in World.open):
            self._job += "/model"
            options = {**options, "job": self._job}
        self._place = (threading.current_thread(), servers, self._job)
        self._peers = peers = None if servers else _peers.find()
        if peers:
            shards = list(
                _peers.start_shards(peers, options.get("secret_file"), stores=bool(self._proxies))
            )
            return {**options, "servers": shards, "workers": options.get("workers") or peers.size}
        if (
            servers
            and not options.get("workers")
            and not os.environ.get("PSD_WORKERS")
            and "TORCHELASTIC_RUN_ID" in os.environ
        ):
            return {**options, "workers": int(os.environ["WORLD_SIZE"])}
        return options

    def _enter_job(self) -> None:
        """Once all is declared."""
        if self._peers:
            self._peers.join(self._worker, in_order=self._joins_in_order)
        else:
            self._worker.join()
        self._has_joined = True
        servers = self._servers or self._worker.embedded_address or ""
        self.servers = servers if isinstance(servers, str) else ",".join(servers)
        if self._place[1] and not self._is_async:  # one thread cannot be two workers of a step
            _leaving.close_earlier(self, lambda other: other._place == self._place)
        self._token = Token(self._worker.stats.job_steps, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0)
        self._next_token()

    # ---- What each kind of member has

    def _join(self) -> None:
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None) -> Any:
        raise NotImplementedError

    def _take_values(self) -> None:
        """After each token but the first."""
        raise NotImplementedError

    def _settle(self) -> None:
        """Before finishing: brings the model up to date."""
        raise NotImplementedError

    # ---- For the wrapper

    @property
    def token(self) -> Token:
        return self._token

    @property
    def world(self) -> int:
        return self._token.world

    @property
    def done(self) -> bool:
        return self._done or self._left

    @property
    def stats(self) -> Stats:
        return self._last_stats if self._left else self._worker.stats

    def zero_grad(self, set_to_none: bool) -> None:
        self._catch_up()
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self) -> Any:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self.optimizer.load_state_dict(state_dict)

    def set_samples(self, samples: int) -> None:
        if not self.done:
            self._worker.set_samples(samples)

    def track(self, things: Sequence[Any]) -> None:
        for thing in things:
            if not hasattr(thing, "state_dict") or not hasattr(thing, "load_state_dict"):
                raise TypeError(
                    f"a {type(thing).__name__} has no state_dict() and load_state_dict()"
                )
            if isinstance(thing, torch.optim.lr_scheduler.LRScheduler | torch.optim.Optimizer):
                _companions.note(thing)
            else:
                self._tracked.append(thing)

    def finish(self) -> None:
        if not self._left:
            self._catch_up()
            self._line.wait()
            self._settle()
            try:
                self._finish()
            except (UnstoredError, BrokenError):
                self.close()
                raise
            self.close()

    def _finish(self) -> None:
        self._worker.finish()

    def release(self) -> None:
        while self._releases:
            self._releases.pop(0)()

    def _depart(self) -> None:
        """Before the connections close."""

    def close(self) -> None:
        with self._closing:
            if self._left:
                return
            self._left = True
            with contextlib.suppress(Error):
                self._last_stats = self._worker.stats
            try:
                self.release()
                self._depart()
            finally:
                self._worker.close()
                _leaving.forget(self)

    # ---- Steps

    def _may_step(self) -> bool:
        self._catch_up()
        self.optimizer._opt_called = True  # which a scheduler of the wrapped optimizer looks for
        if self._left:
            raise OrderError("step() comes after finish() or close(): this worker has left its job")
        if self._done:
            warnings.warn(
                "the job has ended, so step() changes nothing; stop the loop on optimizer.done",
                stacklevel=5,
            )
        for name, tensor in self._idle:
            if tensor.grad is not None and tensor.requires_grad:
                raise OrderError(
                    f"{name!r} was frozen when the optimizer was wrapped, and now has a gradient; "
                    "to train it later, freeze it after wrapping"
                )
        return not self._done

    def _refuse_direct_step(self, *_: object) -> None:
        if not self._steps_inner:
            raise OrderError(
                "the loop called step() of the wrapped optimizer, which would train this worker "
                "alone; "
                f"call that of the {type(self.wrapper()).__name__}"
            )

    def _step_inner(self, closure: Callable[[], Any] | None) -> Any:
        self._steps_inner = True
        try:
            return self.optimizer.step() if closure is None else self.optimizer.step(closure)
        finally:
            self._steps_inner = False

    def _accept_step(self, gradients: dict[str, torch.Tensor], spoilt: list[str]) -> bool:
        """Unscales the gradients. False if one is not finite or a buffer is spoilt: a skip."""
        overflowed = bool(
            getattr(self.wrapper(), "found_inf", False)
        )  # set during a GradScaler's call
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
        if (scale := getattr(self.wrapper(), "grad_scale", None)) is not None:
            inverse = 1 / float(scale)
            for parameter in self._own:
                if parameter.grad is not None:
                    parameter.grad.detach().mul_(inverse)

    def _turn(self) -> None:
        self._needs_token = self._needs_values = True
        self._catch_up()

    def _catch_up(self) -> None:
        """Goes on to the next step. If Ctrl-C interrupts its waits, the next call completes it."""
        if self._needs_token and not self._left:
            self._next_token()
            self._needs_token = False
        if self._needs_values and not self._left:
            self._take_values()
            self._needs_values = False

    def _await_token(self) -> tuple[Token, bool]:
        return self._worker._next()

    def _next_token(self) -> None:
        try:
            self._last_token, self._done = self._await_token()
        except BrokenError:
            self.close()
            raise
        if not self._done:
            self._token = self._last_token
        elif self._worker.stale:
            self._releases.append(MissedEnd(self._model, self._job).settle)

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

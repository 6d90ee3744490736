"""An exchange every so many steps, for slow links: local SGD and DiLoCo."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from libworker._errors import ArgumentError
from libworker._optimizers import SGD, Optimizer
from libworker.torch._member import Member, Slice, check_arguments


class LocalOptimizer(Member):
    """Runs `optimizer`, which may be any, on this worker, and exchanges after `every` steps.

    The shards take the mean of (values at the last exchange - local values) as the gradient of
    `outer`. The default averages the workers' values; DiLoCo is SGD(0.7, 0.9, nesterov=True).

    `samples` is this worker's batch for one step(). Other options are those of libworker.Worker,
    for which a step is an exchange.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        servers: str | Sequence[str] | None = None,
        *,
        every: int,
        outer: Optimizer | None = None,
        samples: int | None = None,
        **options: Any,
    ) -> None:
        check_arguments(model, optimizer, options)
        if operator.index(every) < 1:
            raise ArgumentError(f"every must be 1 or more, not {every}")
        self._inner_step = 0  # since the last exchange
        options = {**options, "servers": servers, "optimizer": outer or SGD(lr=1)}
        super().__init__(model, optimizer, samples, every, options)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A step of the wrapped optimizer, and then an exchange if one is due."""
        if not self._may_step():
            return None
        if self._inner_step == 0:
            self._take_up_overwrites()
        self._follow_schedule(self._inner_step)
        loss = self._step_inner(closure) if self._unscale() else None
        self._steps_taken += 1
        self._inner_step += 1
        if self._inner_step >= self._steps_in(self._token.samples):
            self._exchange()
        return loss

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """For loops that were written for the other wrappers. Backward sends nothing here."""
        return contextlib.nullcontext()

    def state_dict(self) -> Any:
        """The wrapped optimizer's. The state of the outer one is in psd's checkpoints."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self.optimizer.load_state_dict(state_dict)

    def _step_inner(self, closure: Callable[[], Any] | None) -> Any:
        self._steps_inner = True
        try:
            return self.optimizer.step() if closure is None else self.optimizer.step(closure)
        finally:
            self._steps_inner = False

    def _take_up_overwrites(self) -> None:
        """Later on, a change to a trained parameter is simply part of this worker's."""
        for parameter in (*self._frozen, *(self._trained if self._tokens_used == 0 else ())):
            self._heed_overwrite(parameter)

    def _steps_in(self, samples: int) -> int:
        return -(-samples // (self._samples or 1))

    def _exchange(self) -> None:
        if not self._sits_out:
            for parameter in self._trained:
                local = parameter.tensor.detach()
                # What rounding to the parameter's type took from the value is no change.
                torch.sub(
                    parameter.value.to(local.dtype).float(), local.cpu(), out=parameter.gradient
                )
                if self._is_async and self.world > 1:  # each change is applied alone
                    parameter.gradient /= self.world
                parameter.push(parameter.gradient, self._downloads)
        self._inner_step = 0
        self._end_step()

    def _settle(self) -> None:
        """The steps since the last exchange count too, by their samples."""
        if self._inner_step > 0:
            self._worker.set_samples(self._inner_step * (self._samples or 1))
            self._exchange()

    def _slice(self, ahead: int) -> Slice | None:
        batch, step, tokens = self._samples or 1, self._inner_step + ahead, 0
        while (whole := self._forecast(tokens)) and step >= self._steps_in(whole.samples):
            step -= self._steps_in(whole.samples)
            tokens += 1
        if whole is None:
            return None
        job_batch = self._token.stride // self._steps_per_token or batch
        position = whole.position + step * job_batch
        if total_samples := self._limits[1]:  # the last round is short, and begins no epoch
            position = min(position, total_samples - 1)
        return Slice(whole.first + step * batch, min(batch, whole.samples - step * batch), position)

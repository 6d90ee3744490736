"""An exchange every so many steps, for slow links: local SGD and DiLoCo."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from libworker._errors import LostError
from libworker._handle import logger
from libworker._optimizers import SGD, Optimizer
from libworker.torch._carry import Round, Rounding, mean_rate, warn_of_last_round
from libworker.torch._member import Slice
from libworker.torch._settings import arguments_of
from libworker.torch._sharing import Sharing
from libworker.torch._variables import Parameter, check_buffers, gradients_of, not_finite


class Local(Sharing):
    def __init__(
        self,
        wrapper: Any,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        samples: int | None,
        options: dict[str, Any],
        *,
        every: int,
        outer: Optimizer | None,
    ) -> None:
        self._inner_step = 0  # since the last exchange
        self._round: Round | None = None  # during an exchange
        self._owed: tuple[int, int] | None = None  # the step and samples of a round in the model
        self._outer = outer or SGD(lr=1)
        is_async = options.get("mode") == "async"
        self._rounding = Rounding(options.get("wire", "fp32"), is_async=is_async)
        super().__init__(
            wrapper, model, optimizer, samples, every, {**options, "optimizer": self._outer}
        )

    def _steps_per_round(self) -> int:
        return self._steps_per_token

    def _declare_method(self) -> None:
        settings = {
            "every": self._steps_per_round(),
            "outer's lr": float(self._outer.lr),
            "the optimizer": type(self.optimizer).__name__,
        }
        for key, text in arguments_of(self.optimizer).items():
            settings[f"the optimizer's {key}"] = text
        for name, value in settings.items():
            self._worker.declare_setting(name, value)

    def step(self, closure: Callable[[], Any] | None) -> Any:
        """A step of the wrapped optimizer, and then an exchange if one is due."""
        if not self._may_step():
            return None
        if self._inner_step == 0:
            self._take_up_overwrites()
        self._follow_schedule(self._inner_step)
        loss = None
        if self._accept_step({} if closure else gradients_of(self._trained), []):
            loss = self._step_inner(closure)
        else:
            self._mend_buffers()
        self._steps_taken += 1
        self._inner_step += 1
        if self._inner_step >= self._steps_in(self._token.samples):
            self._exchange(self._token.samples)
        return loss

    def _mend_buffers(self) -> None:
        """The forward pass of a skipped step may have spoilt statistics, which then start again."""
        if check_buffers(self._buffers):
            for buffer in self._buffers:
                buffer.load()

    def _take_up_overwrites(self) -> None:
        """Later on, a change to a trained parameter is simply part of this worker's."""
        for parameter in (*self._frozen, *(self._trained if self._tokens_used == 0 else ())):
            self._heed_overwrite(parameter)

    def _steps_in(self, samples: int) -> int:
        return -(-samples // (self._samples or 1))

    def _exchange(self, samples: int) -> None:
        self._push_round(samples)
        while self._owed and self._owed[0] == self._token.step:  # the job gives it out again
            self._push_round(self._owed[1])

    def _push_round(self, samples: int) -> None:
        if not self._sits_out and not self._measure_changes():
            self._worker.drop_step()
            self._sits_out = True
        self._owed = None
        if not self._sits_out:
            self._round = Round(self._token, samples, self._changing, self._rounding)
            self._round.sent = self._is_connected()
            self._worker.set_samples(samples)
            for parameter in self._trained:
                parameter.push(parameter.gradient, self._line)
        self._inner_step = 0
        self._end_step()

    def _is_connected(self) -> bool:
        """A loss may take a timeout to show. Among other workers, only a round trip is proof."""
        if self.world > 1:
            with contextlib.suppress(LostError):
                self._worker.get_state(min(self._trained, key=lambda it: it.value.numel()).number)
        return not self._worker.stale

    def _measure_changes(self) -> bool:
        """Into the library's buffers. False if the round is broken, as a whole or in every step."""
        for parameter in self._trained:
            local = parameter.tensor.detach()
            # What rounding to the parameter's type took from the value is no change.
            torch.sub(parameter.value.to(local.dtype).float(), local.cpu(), out=parameter.gradient)
            if self._is_async and self.world > 1:  # each change is applied alone
                parameter.gradient /= self.world
        changes = {each.name: each.gradient for each in self._trained}
        if names := not_finite(changes) + check_buffers(self._buffers):
            logger.warning("%r is not finite, so round %d was dropped", names[0], self._token.step)
            return False
        return bool(self._owed) or not (self._is_broken and self._skips >= self._inner_step)

    def _settle(self) -> None:
        """The steps since the last exchange count too, by their samples."""
        if self._inner_step > 0:
            self._exchange(self._inner_step * (self._samples or 1))
        while self._owed:
            self._exchange(self._owed[1])

    # ---- After a reconnection

    def _load_values(self) -> None:
        self._await_values()
        last, self._round = self._round, None
        if last and self._was_cut_off(last) and not self._comes_again(last):
            self._carry(last)
        else:
            super()._load_values()
        if last:
            last.note_moves()

    def _await_values(self) -> None:
        """A token may come before the values, and a loss between the two."""
        while True:
            for variable in self._changing:
                self._worker.wait(variable.number)
            if self._done or self._has_backups or not self._worker.stale:
                return
            self._needs_token = True
            self._next_token()
            self._needs_token = False
            self._opening.repeat_if_due()

    def _was_cut_off(self, last: Round) -> bool:
        return self._worker.stats.joins != last.token.joins or (self._done and self._worker.stale)

    def _comes_again(self, last: Round) -> bool:
        """Whether a rollback has this round's work done anew, as the tokens lead the loop."""
        return self._token.step < last.token.step and bool(any(self._limits) or self._epoch_samples)

    def _carry(self, last: Round) -> None:
        """Gives the model the job's values, and on top of them what the job lacks of `last`."""
        steps, owes = self._token.step - last.token.step, False
        last.sent &= steps > 0 or self._done or self._is_async
        for parameter in self._trained:
            unsent = last.unsent(parameter, unless_moved=self._done)
            rest = self._rest_of(last, parameter) * unsent
            parameter.load(parameter.value - rest)
            owes |= bool(unsent.any())
        for buffer in self._buffers:
            unsent = last.unsent(buffer, unless_moved=self._done or steps > 1)
            buffer.load(torch.where(unsent, buffer.tensor.detach().cpu(), buffer.value))
        if owes and self._done:
            warn_of_last_round()
        elif owes:
            self._owed = (last.token.step, last.samples)

    def _rest_of(self, last: Round, parameter: Parameter) -> torch.Tensor:
        had_stand_in = last.token.world > 1 and not self._is_async
        went_back = self._token.step < last.token.step
        if (rate := mean_rate(self._outer)) and (had_stand_in or went_back):
            return last.correction(parameter, self._token, rate)
        return last.change(parameter)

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

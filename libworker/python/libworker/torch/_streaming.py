"""Streaming DiLoCo: one fragment of the model travels while training goes on.

A token lasts `every / fragments` steps. Its fragment leaves at its start, and is back at its end.
Beside the model the worker keeps the job's values as it last took them in. The difference is its
work that the job lacks, so what it learns while a fragment travels stays, and goes the next time.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from libworker._errors import ArgumentError
from libworker._handle import logger
from libworker._worker import Token
from libworker.torch._carry import Round, warn_of_last_round
from libworker.torch._local import Local
from libworker.torch._variables import Parameter, check_buffers, not_finite


def _deal(parameters: Sequence[Parameter], count: int) -> list[list[Parameter]]:
    """The largest first, each to the fragment that has least."""
    if len(parameters) < count:
        raise ArgumentError(
            f"fragments={count} is more than the {len(parameters)} parameters that are trained"
        )
    fragments: list[list[Parameter]] = [[] for _ in range(count)]
    sizes = [0] * count
    for parameter in sorted(parameters, key=lambda each: -each.tensor.numel()):
        least = sizes.index(min(sizes))
        fragments[least].append(parameter)
        sizes[least] += parameter.tensor.numel()
    return fragments


def _behind(call: Callable[[], tuple[Token, bool]]) -> Future[tuple[Token, bool]]:
    """An executor's thread would keep the interpreter from ending while a shard is away."""
    future: Future[tuple[Token, bool]] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="libworker", daemon=True).start()
    return future


class Streaming(Local):
    def __init__(self, *arguments: Any, every: int, fragments: int, **options: Any) -> None:
        self._untold = [0] * fragments  # the samples in each since it last left
        self._coming: Future[tuple[Token, bool]] | None = None  # once this token's has left
        self._due: list[Parameter] = []  # in the exchange under way,
        self._sent: list[Parameter] = []  # and those of them that had a change
        self._has_buffers = False
        self._is_finishing = False
        super().__init__(*arguments, every=every // fragments, **options)

    def _join(self) -> None:
        self._fragments = _deal(self._trained, len(self._untold))
        super()._join()
        self._bases = {each: each.value.clone() for each in self._trained}
        self._sound = {each: each.value.clone() for each in self._buffers}  # as last sent

    def _steps_per_round(self) -> int:
        return self._steps_per_token * len(self._untold)

    def _declare_method(self) -> None:
        self._worker.declare_setting("fragments", len(self._fragments))
        super()._declare_method()

    def step(self, closure: Callable[[], Any] | None) -> Any:
        loss = super().step(closure)
        if self._tokens_used == 0 and self._steps_taken and not self._coming:
            self._send_early()  # until now, the loop may have loaded other weights
        return loss

    def _take_up_overwrites(self) -> None:
        super()._take_up_overwrites()
        if self._tokens_used == 0:
            self._start_anew(buffers=self._sits_out)
            self._sits_out = False

    def _mend_buffers(self) -> None:
        if check_buffers(self._buffers):
            for buffer in self._buffers:
                if not buffer.is_mask:
                    buffer.assign(self._sound[buffer])

    def _start_anew(self, *, buffers: bool = True) -> None:
        """From the job's values."""
        for parameter in self._trained:
            parameter.load()
            self._bases[parameter].copy_(parameter.value)
        for buffer in self._buffers if buffers else ():
            buffer.load()
            self._sound[buffer].copy_(buffer.value)
        self._untold = [0] * len(self._untold)

    # ---- Out

    def _exchange(self, samples: int) -> None:
        self._untold = [each + samples for each in self._untold]
        self._inner_step, step = 0, self._token.step
        while True:
            if not self._coming:
                self._send()
            self._tokens_used += 1
            self._turn()
            if self._done or self._token.step != step:  # or else the job gives it out again
                return

    def _is_last(self) -> bool:
        """Of the job, so that all hand in everything, after training on it."""
        token, total_samples = self._token, self._limits[1]
        has_more = token.position + token.step_samples < total_samples
        return token.next_samples == 0 and (self._is_async or not has_more)

    def _send_early(self) -> None:
        if not (self.done or self._is_finishing or self._is_last()):
            self._send()

    def _send(self) -> None:
        """Workers that handed in a fragment at different times would each move it in full."""
        self._schedule.keep_record()
        count = len(self._fragments)
        turn = (self._tokens_used if self._is_async else self._token.step) % count
        due = range(count) if self._is_last() else [turn]
        samples = max(self._untold[it] for it in due)
        self._due = [each for it in due for each in self._fragments[it]]
        self._sent = [each for it in due if self._untold[it] for each in self._fragments[it]]
        self._has_buffers = 0 in due and self._untold[0] > 0
        if samples and not self._measure_changes():
            self._worker.drop_step()
            self._start_anew()
            self._sent, self._has_buffers = [], False
        elif samples:
            self._worker.set_samples(samples)
        self._round = Round(self._token, samples, self._sent, self._rounding)
        for it in due:
            self._untold[it] = 0
        for parameter in self._sent:
            parameter.push(parameter.gradient, self._line)
        buffers = self._buffers if self._has_buffers else []
        for buffer in buffers:
            self._sound[buffer].copy_(buffer.value if buffer.is_mask else buffer.current().detach())
        self._push_the_rest(buffers)
        self._coming = _behind(self._worker._next)

    def _unshared(self, parameter: Parameter, out: torch.Tensor | None = None) -> torch.Tensor:
        """As a gradient. What rounding to the parameter's type took from the value is no change."""
        local = parameter.tensor.detach()
        return torch.sub(self._bases[parameter].to(local.dtype).float(), local.cpu(), out=out)

    def _measure_changes(self) -> bool:
        for parameter in self._sent:
            self._unshared(parameter, parameter.gradient)
            if self._is_async:  # each change is applied alone
                parameter.gradient /= self.world
        changes = {each.name: each.gradient for each in self._sent}
        if names := not_finite(changes) + check_buffers(self._buffers):
            logger.warning("%r is not finite, so round %d was dropped", names[0], self._token.step)
            return False
        return not (self._is_broken and self._skips >= self._steps_per_token * len(self._untold))

    # ---- In

    def _await_token(self) -> tuple[Token, bool]:
        if not self._coming:
            return super()._await_token()
        self._coming.exception()  # which waits, and may be interrupted
        coming, self._coming = self._coming, None
        return coming.result()

    def _load_values(self) -> None:
        for variable in self._changing:
            self._worker.wait(variable.number)
        if self._worker.stale and not (self._done or self._has_backups):
            self._coming = _behind(self._worker._next)  # it joins again, and the loop goes on
            return
        self._schedule.forget_record()
        last, self._round = self._round, None
        assert last is not None
        was_cut_off = self._was_cut_off(last)
        if was_cut_off and not self._comes_again(last):
            self._carry(last)
        elif was_cut_off or self._done:
            self._start_anew()
        else:
            self._take_in(last)
        last.note_moves()
        self._send_early()

    def _rebase(self, parameter: Parameter, rest: torch.Tensor) -> None:
        self._bases[parameter].copy_(parameter.value)
        parameter.load(torch.sub(parameter.value, rest, out=rest))

    def _take_in(self, last: Round) -> None:
        weight, sent = last.token.world if self._is_async else 1, set(self._sent)
        for parameter in self._due:
            rest = self._unshared(parameter)
            if parameter in sent:
                rest.sub_(parameter.gradient, alpha=weight)
            self._rebase(parameter, rest)
        for buffer in self._buffers if self._has_buffers else ():
            own, mean = buffer.current().detach().cpu().float(), buffer.value
            both = own + (mean - self._sound[buffer])
            is_variance = (own >= 0) & (mean >= 0)  # for all that can be told
            buffer.load(torch.where(is_variance & (both < 0), mean, both))

    def _carry(self, last: Round) -> None:
        """After a reconnection. What has not moved lacks this worker's change, which goes later."""
        weight, sent = last.token.world if self._is_async else 1, set(self._sent)
        for number, fragment in enumerate(self._fragments):
            for parameter in fragment:
                rest = self._unshared(parameter)
                if parameter in sent:
                    counted = last.moved(parameter)
                    rest.sub_(parameter.gradient * counted, alpha=weight)
                    if (parameter.gradient * ~counted).any():
                        self._untold[number] = max(self._untold[number], last.samples)
                self._rebase(parameter, rest)
        if self._done and any(self._untold):
            warn_of_last_round()

    def _settle(self) -> None:
        """Each fragment that has changed leaves once more, in its turn."""
        self._is_finishing = True
        if self._inner_step > 0:
            self._exchange(self._inner_step * (self._samples or 1))
        while (self._coming or any(self._untold)) and not self._done:
            self._exchange(0)
        if not self._done:
            self._start_anew()

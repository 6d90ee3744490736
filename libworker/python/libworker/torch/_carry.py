"""What is left to hand in of a round whose exchange met a reconnection.

A shard counts a chunk whole or not at all, and no reply may have said which. The values tell: a
chunk that nobody's change reached is as it was. One that has moved is taken to hold this worker's
change if that was sent, so nothing counts twice.
"""

from collections.abc import Iterable

import torch

from libworker._handle import logger
from libworker._optimizers import SGD, Optimizer
from libworker._worker import Token
from libworker.torch._variables import Variable

_BLOCK = 4096  # numbers; every chunk is a multiple of it, counted from its variable's start


def _largest(numbers: torch.Tensor) -> torch.Tensor:
    """Of each block."""
    padded = torch.nn.functional.pad(numbers.flatten(), (0, -numbers.numel() % _BLOCK))
    return padded.view(-1, _BLOCK).amax(1)


def _spread(by_block: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return by_block.repeat_interleave(_BLOCK)[: like.numel()].view(like.shape)


def _by_block(flags: torch.Tensor) -> torch.Tensor:
    """True throughout each block in which any flag is."""
    return _spread(_largest(flags), flags)


def mean_rate(outer: Optimizer) -> float | None:
    """The share of the mean change by which `outer` moves the values, if it does only that."""
    is_plain = isinstance(outer, SGD) and not outer.momentum and not outer.weight_decay
    return outer.lr if is_plain and outer.lr > 0 else None


def warn_of_last_round() -> None:
    logger.warning(
        "the job ended while this worker's last round was on its way; "
        "this model has that round, and the values on the shards lack it"
    )


class Rounding:
    """Tells a move of trained values from the rounding of those that came before exact ones."""

    def __init__(self, wire: str, *, is_async: bool) -> None:
        self._wire = "bf16" if wire == "int8" and is_async else wire
        self._strides: dict[Variable, torch.Tensor] = {}  # the last move, by block

    def note(self, variable: Variable, start: torch.Tensor) -> None:
        if self._wire == "int8":
            self._strides[variable] = _largest((start - variable.value).abs_())

    def move(self, variable: Variable, start: torch.Tensor) -> torch.Tensor:
        if self._wire == "bf16":
            return start - variable.value.bfloat16().float()
        move = start - variable.value
        if (stride := self._strides.get(variable)) is None:
            return move
        # int8 lags by half a 127th of the last move at most.
        return move * _spread(_largest(move.abs()) > stride / 127, move)


class Round:
    """Made before its pushes, while the library still holds the values that it began with."""

    def __init__(
        self, token: Token, samples: int, variables: Iterable[Variable], rounding: Rounding
    ) -> None:
        self.token, self.samples = token, samples
        self.sent = False  # whether any push can have counted
        self._rounding = rounding
        self._starts = {variable: variable.value.clone() for variable in variables}

    def note_moves(self) -> None:
        """Last of all, once the new values have come."""
        for variable, start in self._starts.items():
            if variable.kind == "trained":
                self._rounding.note(variable, start)

    def moved(self, variable: Variable) -> torch.Tensor:
        return _by_block(self._move(variable) != 0)

    def unsent(self, variable: Variable, *, unless_moved: bool) -> torch.Tensor:
        """Where the job lacks this worker's change. The model must still hold that."""
        start, local = self._starts[variable], variable.tensor.detach().cpu()
        changed = local != start.to(local.dtype)
        if not (self.sent or unless_moved):
            return _by_block(changed)
        return _by_block(changed) & ~_by_block(changed & (self._move(variable) != 0))

    def change(self, variable: Variable) -> torch.Tensor:
        local = variable.tensor.detach().cpu()
        return self._starts[variable].to(local.dtype).float() - local

    def correction(self, variable: Variable, now: Token, rate: float) -> torch.Tensor:
        """The change, where the others' mean has stood in for it: only what it differs by.

        At this worker's weight in the next mean, that gives the values of an undisturbed job.
        """
        move = self._move(variable)
        theirs = move / (rate * max(now.step - self.token.step, 1))
        share = min(now.step_samples / self.token.step_samples, 1)  # fewer workers weigh more
        difference = self.change(variable) - theirs
        if now.step <= self.token.step:
            return difference
        return torch.where(_by_block(move != 0), share * difference, difference)

    def _move(self, variable: Variable) -> torch.Tensor:
        """How far the job's value has come, in the direction of a gradient."""
        start = self._starts[variable]
        if variable.kind == "trained":
            return self._rounding.move(variable, start)
        return start - variable.value

"""What is left to hand in of a round whose exchange met a reconnection.

A shard counts a chunk whole or not at all, and no reply may have said which. The values tell: a
chunk that nobody's change reached is as it was. One that has moved is taken to hold this worker's
change if that was sent, so nothing counts twice.
"""

from collections.abc import Iterable

import torch

from libworker._optimizers import SGD, Optimizer
from libworker._worker import Token
from libworker.torch._variables import Variable

_BLOCK = 4096  # numbers; every chunk is a multiple of it, counted from its variable's start


def _by_block(flags: torch.Tensor) -> torch.Tensor:
    """True throughout each block in which any flag is."""
    count = flags.numel()
    blocks = torch.nn.functional.pad(flags.flatten(), (0, -count % _BLOCK)).view(-1, _BLOCK)
    return blocks.any(1).repeat_interleave(_BLOCK)[:count].view(flags.shape)


def mean_rate(outer: Optimizer) -> float | None:
    """The share of the mean change by which `outer` moves the values, if it does only that."""
    is_plain = isinstance(outer, SGD) and not outer.momentum and not outer.weight_decay
    return outer.lr if is_plain and outer.lr > 0 else None


class Round:
    """Made before its pushes, while the library still holds the values that it began with."""

    def __init__(
        self, token: Token, samples: int, variables: Iterable[Variable], *, narrow: bool
    ) -> None:
        """`narrow` says that trained values travel as bfloat16."""
        self.token, self.samples = token, samples
        self.sent = False  # whether any push can have counted
        self._narrow = narrow
        self._starts = {variable: variable.value.clone() for variable in variables}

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
        value = variable.value
        if self._narrow and variable.kind == "trained":  # the final values come exact
            value = value.bfloat16().float()
        return self._starts[variable] - value

"""A member whose model is a copy of variables that the shards keep."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from libworker._errors import OrderError, RefusedError
from libworker.torch._member import Member
from libworker.torch._opening import Opening
from libworker.torch._schedule import Moment, Schedule
from libworker.torch._variables import Buffer, Parameter, find_variables, not_finite, to_array

_STEPS_BETWEEN_LOOKS = 100  # at every frozen number, which takes as long as an update


class Sharing(Member):
    def __init__(
        self,
        wrapper: Any,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        samples: int | None,
        steps_per_token: int,
        options: dict[str, Any],
    ) -> None:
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
        self._tokens_used = 0
        self._has_backups = bool(options.get("aggregate"))
        self._sits_out = False
        self._warned: set[str] = set()
        super().__init__(wrapper, model, optimizer, samples, steps_per_token, options)

    def _join(self) -> None:
        self._releases += [variable.release for variable in self._variables]
        self._opening = Opening(self._worker)
        self._schedule = self._make_schedule()
        for variable in self._variables:
            variable.declare(self._worker)
        self._declare_method()
        self._enter_job()
        for variable in self._variables:
            variable.attach()
            variable.load()

    def _make_schedule(self) -> Schedule:
        return Schedule(self._worker, [self.optimizer])

    def _declare_method(self) -> None:
        """Before joining: the groups, and the settings on which all workers must agree."""
        raise NotImplementedError

    def _job_is_new(self) -> bool:
        """Whether the shards still take values and optimizer state from a worker."""
        return self._tokens_used == 0 and self._job_opens()

    def _job_opens(self) -> bool:
        return self._token.step < (2 * self.world if self._is_async else 1) and not self._done

    def _follow_schedule(self, inner_step: int = 0) -> None:
        data, size = self._slice(0), self._epoch_samples
        epoch = data.position // size if data and size else -1
        now = Moment(self._token.step * self._steps_per_token + inner_step, epoch)
        self._schedule.follow(now, self._token.step)
        try:
            self._schedule.check_order(self._order)
        except RefusedError:
            self.close()
            raise

    def _heed_overwrite(self, parameter: Parameter) -> None:
        """Before its push. A script that resumes often loads its weights after it has wrapped."""
        thorough = parameter.kind == "trained" or self._tokens_used % _STEPS_BETWEEN_LOOKS <= 1
        if not parameter.was_overwritten(thorough=thorough):
            return
        if self._job_is_new():
            self._opening.set_value(parameter.number, to_array(parameter.tensor))
            return
        if self._tokens_used > 0 and parameter.kind == "trained":
            raise OrderError(
                f"the loop changed {parameter.name!r}, which the shards would never see; "
                + (
                    "beside tables, only the optimizer may change it"
                    if self._proxies
                    else 'wrap the optimizer with update="worker"'
                )
            )
        if self._tokens_used == 0:
            self._sits_out = True
            if parameter.kind == "frozen":
                parameter.load()
        if parameter.kind not in self._warned:
            self._warned.add(parameter.kind)
            outcome = (
                f"the job is at step {self._token.step}, and the values on its shards stand"
                if self._tokens_used == 0
                else "only this worker has the change; to share it, make it a buffer"
            )
            warnings.warn(
                f"{parameter.name!r} was changed outside the optimizer: {outcome}", stacklevel=2
            )

    def _end_step(self) -> None:
        """Once the gradients are pushed."""
        self._push_the_rest(self._buffers)
        self._tokens_used += 1
        self._sits_out = False
        self._turn()

    def _push_the_rest(self, buffers: Sequence[Buffer]) -> None:
        # With backup workers, to abstain is to make the step wait for the slowest.
        for buffer in buffers:
            current = buffer.value if buffer.is_mask else buffer.current()
            is_noted = self._job_is_new() and self._opening.has_values
            if is_noted and not not_finite({buffer.name: current}):
                self._opening.note_value(buffer.number, to_array(current))
            if not self._sits_out:
                buffer.push(current, self._line, if_changed=not self._has_backups)
        if self._token.rank == 0 or (self._has_backups and not self._schedule.looks_left):
            self._schedule.push()
        self._line.wait()

    def _next_token(self) -> None:
        before = self._token
        super()._next_token()
        if self._done:
            return
        token = self._token
        self._opening.is_due = token.joins != before.joins and self._job_opens()
        follows = token.joins == before.joins and (self._is_async or token.step == before.step + 1)
        if not follows and not self._job_is_new():
            self._schedule.lose_track(in_lockstep=not self._is_async)

    def _take_values(self) -> None:
        self._opening.repeat_if_due()
        self._load_values()

    def _load_values(self) -> None:
        for variable in self._changing:
            variable.load()

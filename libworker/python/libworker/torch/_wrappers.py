"""The wrappers as a script sees them: torch optimizers, each in front of a member of a job."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self

import torch

from libworker._checks import _choice
from libworker._errors import ArgumentError, OrderError, RefusedError
from libworker._handle import logger
from libworker._optimizers import Optimizer
from libworker._worker import Stats, Token
from libworker.torch._local import Local
from libworker.torch._member import Member
from libworker.torch._on_shards import OnShards
from libworker.torch._on_workers import OnWorkers
from libworker.torch._streaming import Streaming
from libworker.torch._table import find_tables
from libworker.torch._with_tables import TableRates, WithTables


class Wrapper(torch.optim.Optimizer):
    _step_supports_amp_scaling = True  # so a GradScaler leaves the skipping of a step to us
    _member: Member

    def __init__(self, model: object, optimizer: Any, options: dict[str, Any]) -> None:
        if not isinstance(model, torch.nn.Module) or not isinstance(
            optimizer, torch.optim.Optimizer
        ):
            raise TypeError(
                "the first two arguments are a torch.nn.Module and a torch.optim.Optimizer, "
                f"not {type(model).__name__} and {type(optimizer).__name__}"
            )
        if isinstance(optimizer, Wrapper):
            raise ArgumentError("this optimizer is wrapped already")
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise ArgumentError(
                "the wrapper takes the place of DistributedDataParallel; pass the plain model"
            )
        for name in {"observer", "timeout"} & options.keys():
            raise TypeError(f"{name} is an option of libworker.Worker alone")
        self.optimizer = optimizer
        # This is how Optimizer makes its hook tables without making parameter groups.
        self.__setstate__({})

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
        self._member.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._member.step(closure)

    def state_dict(self) -> Any:
        """In the form of the wrapped optimizer's."""
        return self._member.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        """A job that is under way when this worker joins keeps its own state."""
        self._member.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise OrderError(
            "a job's variables are fixed; add every group before wrapping the optimizer"
        )

    def __getstate__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied; use state_dict()")

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here only accumulate, as under DistributedDataParallel's."""
        member = self._member
        before, member.syncing = member.syncing, False
        try:
            yield
        finally:
            member.syncing = before

    # ---- The job

    @property
    def token(self) -> Token:
        """That of the step in progress, and of the last one once the job is done."""
        return self._member.token

    @property
    def rank(self) -> int:
        """This worker's place among `world`. Both change as workers come and go."""
        return self.token.rank

    @property
    def world(self) -> int:
        return self.token.world

    @property
    def done(self) -> bool:
        """Whether the job has reached its `steps` or `total_samples`, or this worker has left."""
        return self._member.done

    @property
    def stats(self) -> Stats:
        return self._member.stats

    @property
    def servers(self) -> str:
        """The shards, also an embedded one: for psctl's --ps, or for an Observer."""
        return self._member.servers

    def track(self, *things: Any) -> None:
        """Before the first step: adds things that have a state_dict() to the job's state."""
        self._member.track(things)

    def finish(self) -> None:
        """Leaves the job, with its newest values in the model. The last worker to do so ends it.

        The model has them also after UnstoredError, which says that psd's last checkpoint failed.
        """
        self._member.finish()

    def close(self) -> None:
        """Leaves without finishing, so that the shards keep the job for a later worker."""
        self._member.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        try:
            if exception_type is None:
                self.finish()
        finally:
            self.close()


class DistributedOptimizer(Wrapper):
    """Trains `model` in a job of psd. It joins at once, and the model then holds the job's values.

    With update="worker", `.grad` holds the workers' mean after backward(), and each runs
    `optimizer`. With update="shards" the shards run it, which mode="async", `aggregate` and
    `overlap` need. With `overlap`, step() does not wait for the new values: each is awaited at its
    first use.

    `push` says when gradients leave. With "step" they leave in step(), so what the loop does to
    them before that applies to this worker's own. "auto" is "backward", but for update="shards"
    without `overlap`, where they leave in step() and must be unchanged.

    `samples` is this worker's batch for one step(), and so its weight in the mean. Other options
    are those of libworker.Worker.

    A model with tables has the update on the shards, and `optimizer` is for its dense parameters,
    if it has any. The tables' rates are in `tables`, which a scheduler takes as an optimizer.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        servers: str | Sequence[str] | None = None,
        *,
        samples: int | None = None,
        update: Literal["worker", "shards"] | None = None,
        push: Literal["auto", "backward", "step"] = "auto",
        overlap: bool = False,
        **options: Any,
    ) -> None:
        tables = find_tables(model) if isinstance(model, torch.nn.Module) else {}
        self.tables = TableRates(tables) if tables else None
        super().__init__(model, self.tables if optimizer is None else optimizer, options)
        _choice("push", push, "auto", "backward", "step")
        _choice("update", update or "worker", "worker", "shards")
        wishes = {
            'mode="async"': options.get("mode") == "async",
            "aggregate": options.get("aggregate"),
            "overlap": overlap,
            "a model with tables": tables,
        }
        needs = [name for name, given in wishes.items() if given]
        if needs and update == "worker":
            raise ArgumentError(
                f'{needs[0]} needs the optimizer on the shards; leave out update="worker"'
            )
        options["servers"] = servers
        if self.tables is not None:
            self._member = WithTables(
                self,
                model,
                optimizer,
                samples,
                options,
                tables=tables,
                rates=self.tables,
                push=push,
                overlap=overlap,
            )
            return
        if not needs and update != "shards":
            try:
                self._member = OnWorkers(self, model, optimizer, samples, options, push=push)
                return
            except RefusedError as error:
                if update or "on the workers here and on the shards there" not in str(error):
                    raise
            logger.warning('the job was begun with update="shards", and goes on so')
        self._member = OnShards(
            self, model, optimizer, samples, options, push=push, overlap=overlap
        )

    def set_samples(self, samples: int) -> None:
        """Before backward: this step's batch, where it is not the usual one."""
        self._member.set_samples(samples)


class LocalOptimizer(Wrapper):
    """Runs `optimizer`, which may be any, on this worker, and exchanges after `every` steps.

    The shards take the mean of (values at the last exchange - local values) as the gradient of
    `outer`. The default averages the workers' values; DiLoCo is SGD(0.7, 0.9, nesterov=True).
    What a reconnection keeps from the shards stays in the model, and goes with the next exchange.

    With `fragments`, the model is exchanged in so many parts, one after another, and each travels
    behind the `every / fragments` steps until the next leaves. That is streaming DiLoCo.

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
        fragments: int | None = None,
        samples: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, optimizer, options)
        if find_tables(model):
            raise ArgumentError(
                "a table's rows are on the shards, so they cannot take local steps; "
                "use DistributedOptimizer"
            )
        if operator.index(every) < 1:
            raise ArgumentError(f"every must be 1 or more, not {every}")
        common = (self, model, optimizer, samples, {**options, "servers": servers})
        if fragments is None:
            self._member = Local(*common, every=every, outer=outer)
        elif operator.index(fragments) < 1:
            raise ArgumentError(f"fragments must be 1 or more, not {fragments}")
        elif every % fragments:
            raise ArgumentError(f"fragments must divide every={every}, and {fragments} does not")
        else:
            self._member = Streaming(*common, every=every, fragments=fragments, outer=outer)

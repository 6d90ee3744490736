"""The update on the workers: the shards only add, and each worker's optimizer takes the mean."""

import contextlib
import dataclasses
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from libworker import _native
from libworker._calls import Communicator
from libworker._errors import CallError, Error, LostError, RefusedError
from libworker._handle import logger
from libworker.torch import _leaving
from libworker.torch._buckets import Buckets
from libworker.torch._handover import Handover
from libworker.torch._lead import Lead
from libworker.torch._member import Member, Slice
from libworker.torch._replica import Replica, State
from libworker.torch._settings import arguments_of
from libworker.torch._spans import span_of
from libworker.torch._variables import not_finite

_EMPTY = span_of(torch.empty(0, dtype=torch.float32, device="cpu"))
_EQUAL_PASSES = (
    ". Every worker must make as many backward passes in a step as the others; "
    "run all but the last under optimizer.no_sync()"
)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """That workers have made different calls comes to light in whichever call is next."""
    try:
        yield
    except CallError as error:
        raise CallError(str(error).removesuffix(_EQUAL_PASSES) + _EQUAL_PASSES) from None


def _digest(things: object) -> str:
    return f"{zlib.crc32(repr(things).encode()):08x}"


class OnWorkers(Member):
    """A step opens with its first forward pass, or else its first gradient. By then the loop has
    stepped its schedulers and edited its weights, so that is when a state is given and taken."""

    _joins_in_order = True

    def __init__(
        self,
        wrapper: Any,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        samples: int | None,
        options: dict[str, Any],
        *,
        push: str,
    ) -> None:
        self._in_backward = push != "step"
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._pending: State | None = None  # to be applied again when the step opens
        self._triggers: list[Any] = []
        self._mutes: list[Any] = []
        self._buckets: Buckets | None = None
        self._is_torn = self._is_open = self._is_passing = self._owes_share = self._lacks_state = (
            False
        )
        self._has_mean = self._is_filler = self._abstains = False
        super().__init__(wrapper, model, optimizer, samples, 1, options)

    def _join(self) -> None:
        self._roster = Communicator(self._worker, 0, 0, 1)
        self._lead = Lead(self._roster, self._line)
        self._replica = Replica(
            self._model,
            self.optimizer,
            lambda: [it.optimizer for it in _leaving.members()],
            self._tracked,
        )
        self._handover = Handover(self._worker, self._replica)
        self._learning = {
            name: it for name, it in self._replica.parameters.items() if it.requires_grad
        }
        self._declare_method()
        self._enter_job()
        self._begin_step(first=True)
        self._lead.note_sound(self._replica.buffers)
        self._releases += [
            self._disarm,
            self._unmute,
            lambda: self._replica.release(self.wrapper()),
        ]
        for parameter in self._learning.values():
            self._releases.append(
                parameter.register_post_accumulate_grad_hook(self._on_gradient).remove
            )

    def _declare_method(self) -> None:
        places = {each: at for at, each in enumerate(self._replica.parameters.values())}
        groups = [
            [places[each] for each in group["params"]] for group in self.optimizer.param_groups
        ]
        tensors = self._replica.parameters | self._replica.buffers
        settings = {
            "the optimizer": type(self.optimizer).__name__,
            "a digest of the optimizer's groups": _digest(groups),
            "a digest of which parameters are frozen": _digest(list(self._learning)),
            "a digest of the tensors' types": _digest(
                [(it.dtype, it.shape) for it in tensors.values()]
            ),
        }
        for key, text in arguments_of(self.optimizer).items():
            settings[key if key == "lr" else f"the optimizer's {key}"] = text
        for name, value in settings.items():
            self._worker.declare_setting(name, value)

    # ---- A step's opening

    def _take_values(self) -> None:
        self._begin_step(first=False)

    def _begin_step(self, *, first: bool) -> None:
        """A newcomer waits for its state here, unless the donor may be waiting for it elsewhere."""
        while True:
            token = self._last_token if self._done else self._token
            self._roster.rank, self._roster.size = token.rank, token.world
            self._is_open = self._has_mean = False
            self._is_filler = self._abstains = token.samples == 0
            self._owes_share, self._lacks_state = token.donor >= 0, bool(token.needs_state)
            if self._is_filler and not self._done:
                self._token = dataclasses.replace(token, first_sample=0, samples=1)
            if token.restored:
                self._adopt(self._handover.load())
            if self._done and token.store:
                self._handover.store(self._pending)
            if not (first or (self._lacks_state and self._is_only_tie())):
                break
            self._share()
            if not self._lacks_state:
                break
            self._next_token()
        if not self._done and (self._owes_share or self._pending or token.store):
            self._arm()

    def _is_only_tie(self) -> bool:
        others = [
            it for it in _leaving.members() if it is not self and it._place[0] is self._place[0]
        ]
        return not others and not (
            torch.distributed.is_available() and torch.distributed.is_initialized()
        )

    def _share(self) -> None:
        if not self._owes_share:
            return
        self._owes_share = False
        try:
            state = self._handover.share(self._roster, self._token, self._pending)
        except LostError:
            return  # the step is void
        except BaseException:
            self.close()  # or the others would wait for the rest of it
            raise
        if state:
            self._adopt(state)

    def _adopt(self, state: State) -> None:
        """At step 0 the script may still load weights of its own. Later the job's stand."""
        self._is_torn = True
        self._replica.apply(state, whole=False)
        self._lead.note_sound(self._replica.buffers)
        self._worker._call("lw_hold")
        self._is_torn = self._lacks_state = False
        self._pending = state if self._token.step > 0 or self._done else None

    def _arm(self) -> None:
        self._disarm()
        for module in self._model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                self._triggers.append(module.register_forward_pre_hook(_Trigger(self._on_forward)))
        if self._lacks_state:
            self._triggers.append(self._model.register_state_dict_pre_hook(_Trigger(self._share)))

    def _disarm(self) -> None:
        while self._triggers:
            self._triggers.pop().remove()

    def _on_forward(self) -> None:
        if torch.is_grad_enabled():
            self._open(computed=False)

    @_explained()
    def _open(self, *, computed: bool) -> None:
        """`computed` says that a forward pass has used the weights as they were."""
        self._catch_up()
        if self._is_open or self._done:
            return
        self._is_open = True
        self._disarm()
        self._unmute()
        self._replica.keep_companions(self.wrapper())
        outdated = self._lacks_state
        with torch.no_grad():
            self._share()
            if self._lacks_state:
                return
            if self._pending and self._replica.apply(self._pending, whole=True):
                outdated = True
                if self._steps_taken == 0:
                    logger.warning("the job is at step %d, so its weights stand", self._token.step)
            self._pending = None
            self._lead.mark()
            if self._token.store:
                self._handover.store(None)
        if computed and outdated:
            self._abstain()

    def _slice(self, ahead: int) -> Slice | None:
        """Every worker takes every step, with a filler if the data runs out before its turn."""
        data, token, (steps, total_samples) = self._forecast(ahead), self._token, self._limits
        position = token.position + ahead * token.stride
        if data or self.done or position >= total_samples or 0 < steps <= token.step + ahead:
            return data
        return Slice(0, 1, position)

    def _abstain(self) -> None:
        self._abstains = True
        self._worker.set_samples(0)

    def set_samples(self, samples: int) -> None:
        if not self.done and not self._is_filler:
            self._worker.set_samples(samples)
            self._abstains = samples == 0

    # ---- Backward

    @_explained()
    def _on_gradient(self, parameter: Tensor) -> None:
        with self._lock:
            if self.done:
                return
            self._open(computed=True)
            self._has_mean = False
            if not (self._in_backward and self.syncing):
                return
            if not self._is_passing:
                self._begin_pass()
                self._await_end_of_backward()
            if self._buckets and self.world > 1:
                self._buckets.note(parameter)

    def _await_end_of_backward(self, *_: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._on_end_of_backward)

    def _on_end_of_backward(self) -> None:
        """Reentrant checkpointing runs a backward pass inside a node of the one that matters."""
        outer = torch._C._current_autograd_node()
        after = [node for node, _ in getattr(outer, "next_functions", ()) if node]

        def await_outer(_: object) -> None:
            hook.remove()
            self._await_end_of_backward()

        if after:
            hook = after[0].register_prehook(await_outer)
            return
        with self._lock:
            if self._is_passing and not self.done:
                self._end_pass()

    def _begin_pass(self) -> None:
        if not self._buckets:
            others = [
                it for it in _leaving.members() if it is not self and isinstance(it, OnWorkers)
            ]
            taken = {
                each
                for it in others
                for each in (it._learning.values() if it._buckets else it._own)
            }
            taken -= self._own
            self._learning = {name: it for name, it in self._learning.items() if it not in taken}
            self._buckets = Buckets(list(self._learning.values()), self._roster, self._line)
        self._is_passing = True
        self._lead.send(self._replica.buffers, self.optimizer.param_groups, self._order)

    @_explained()
    def _end_pass(self) -> None:
        try:
            with contextlib.suppress(LostError), torch.no_grad():
                if self._buckets and self.world > 1:
                    self._buckets.finish(counts=not self._abstains)
                else:
                    self._roster.all_reduce(_EMPTY, "mean").wait()  # which uses the token
            if self._worker.stale:
                self._mute()
            self._line.forget()  # what is left in it belongs to a step that is void
            self._is_passing, self._has_mean = False, True
            self._lead.take(self._replica.buffers, self.optimizer.param_groups)
        except RefusedError:
            self.close()
            raise

    def _mute(self) -> None:
        """In a void step, any further optimizer finds no gradients."""
        self._mutes = self._mutes or [
            each.register_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad())
            for each in self._replica.optimizers[1:]
        ]

    def _unmute(self) -> None:
        while self._mutes:
            self._mutes.pop().remove()

    # ---- What the loop calls

    def zero_grad(self, set_to_none: bool) -> None:
        if self._is_passing and not self.done:  # backward has raised
            self._end_pass()
        super().zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None) -> Any:
        searches = isinstance(self.optimizer, torch.optim.LBFGS) and closure is not None
        with torch.enable_grad():
            loss = closure() if closure and not searches else None
        return self._step(closure, loss, searches=searches) if self._may_step() else loss

    @_explained()
    def _step(self, closure: Callable[[], Any] | None, loss: Any, *, searches: bool) -> Any:
        self._open(computed=not searches)
        course = None
        if searches or self._has_sound_mean():
            self._is_torn = True
            with contextlib.suppress(LostError):
                result = self._step_inner((lambda: self._mean_loss(closure)) if searches else None)
                loss = result if searches else loss
        if self._worker.stale and not self._lacks_state:
            course = {"course": self._replica.capture_course()}
            self._lead.undo(self._replica.buffers)
            self._mute()
            groups = [group for it in self._replica.optimizers[1:] for group in it.param_groups]
            for parameter in set(self._learning.values()).difference(
                *(group["params"] for group in groups)
            ):
                parameter.grad = None  # also for an optimizer that was not found
        self._pending = course or self._pending
        self._steps_taken += 1
        self._is_torn = False
        self._turn()
        return loss

    def _has_sound_mean(self) -> bool:
        """The same on every worker that is still in the step."""
        is_own = not self._has_mean and not self._is_passing
        if is_own:
            if not self._accept_step(self._gradients(), []):
                self._abstain()
            self._begin_pass()
        if self._is_passing:
            self._end_pass()
        if self._worker.stale:
            return False
        sound = (
            not not_finite(self._gradients())
            if is_own
            else self._accept_step(self._gradients(), [])
        )
        if self._is_broken:
            self._worker.drop_step()
        return sound

    def _gradients(self) -> dict[str, Tensor]:
        return {
            name: it.grad
            for name, it in self._learning.items()
            if it in self._own and it.grad is not None
        }

    def _mean_loss(self, closure: Any) -> Tensor:
        """A line search must take the same turns on every worker."""
        loss = torch.as_tensor(closure()).detach().to("cpu", torch.float64, copy=True)
        if not self._has_mean:
            self._begin_pass()
            self._end_pass()
        self._line.wait()
        self._roster.all_reduce(span_of(loss), "mean").wait()
        return loss

    def state_dict(self) -> Any:
        if self._lacks_state and not self._left:
            self._share()
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        if self._pending and "moments" in self._pending and not self._done:
            logger.warning("the job is at step %d, so its optimizer state stands", self._token.step)
        else:
            self.optimizer.load_state_dict(state_dict)

    # ---- The end

    def _settle(self) -> None:
        if self._is_passing and not self._done:
            self._end_pass()
        self._share()
        while self._lacks_state:
            self._turn()
            self._share()
        if self._pending and "tensors" in self._pending:
            self._replica.apply(self._pending, whole=False)

    def _take_leave(self, function: str) -> None:
        while self._worker._call(function) == _native.STORE:
            self._handover.store(self._pending)

    def _finish(self) -> None:
        self._take_leave("lw_finish")

    def _depart(self) -> None:
        """The shards are to keep the job, and have only what they are given."""
        if self._has_joined and not self._is_torn and not self._lacks_state and self._place[1]:
            with contextlib.suppress(Error):
                self._take_leave("lw_leave")


class _Trigger:
    """A hook that a copy of the model does not inherit, and that compiled code leaves out."""

    def __init__(self, action: Callable[[], None] | None = None) -> None:
        self._action = action

    def __call__(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._action:
            self._action()

    def __reduce__(self) -> Any:
        return _Trigger, ()

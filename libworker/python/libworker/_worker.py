"""The C interface as a class. libworker.h states the contract of each call in full."""

import contextlib
import ctypes
import dataclasses
import operator
import os
import time
from collections.abc import Iterator, Sequence
from typing import Literal, Self, TypeVar

import numpy as np

from libworker import _native
from libworker._checks import Array, _choice, _dense, _natural, _text
from libworker._errors import ArgumentError, OrderError, UnstoredError
from libworker._handle import Handle
from libworker._optimizers import SGD, Optimizer, state_names, to_struct
from libworker._tables import TableCalls
from libworker._trace import Trace


@dataclasses.dataclass(frozen=True)
class Token:
    """The right to one contribution, on `samples` samples of the stream from `first_sample`."""

    step: int
    rank: int
    world: int
    first_sample: int
    samples: int
    position: int
    step_samples: int
    next_first_sample: int
    next_samples: int
    stride: int
    joins: int
    restored: int = 0  # these four are for variables that the workers hold
    donor: int = -1
    needs_state: int = 0
    store: int = 0


@dataclasses.dataclass(frozen=True)
class Stats:
    job_steps: int
    job_samples: int
    roster_changes: int
    bytes_sent: int
    bytes_received: int
    wait_ns: int
    late_steps: int
    rejected_steps: int
    joins: int
    shards: int
    shared_shards: int
    unstored: int = 0


@dataclasses.dataclass(frozen=True)
class State:
    """A variable's optimizer state: PyTorch's `step`, and the optimizer's arrays by its names."""

    updates: int
    arrays: dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Waits:
    """Why a worker waited, as its shards tell it: see lw_waits."""

    for_others_ns: int
    for_worker_ns: int
    by_others_ns: int
    shard_cpu_ns: int
    shard: int
    worker: int
    worker_name: str
    for_links_ns: int
    for_last_ns: int
    round_trip_ns: int
    io_cpu_ns: int
    io_threads: int
    connections: int


Record = TypeVar("Record", Token, Stats, Waits)


def version() -> str:
    """The library's version."""
    return str(_native.library().lw_version().decode())


class Worker(TableCalls):
    """One worker of a job. Without `servers` it takes PSD_PS, or else embeds a shard.

    The options are those of lw_options, and four more. `keep_state` lets get_state() work after
    the job's end, by holding the shards until finish(). With `will_store` they also keep the final
    values unless finish() says that they are stored. `trace` names a file for a timeline, which
    close() or the interpreter's exit writes. After `timeout` seconds a wait raises TimeoutError and
    may be repeated. Waits release the GIL, and Ctrl-C interrupts them. The log goes to the logger
    "libworker". A `with` block finishes at its end, and on an exception only leaves, so that the
    shards keep the job.
    """

    def __init__(
        self,
        servers: str | Sequence[str] | None = None,
        *,
        job: str | None = None,
        mode: Literal["sync", "async"] = "sync",
        wire: Literal["fp32", "bf16", "int8"] = "fp32",
        optimizer: Optimizer | None = None,
        steps: int = 0,
        total_samples: int = 0,
        aggregate: int = 0,
        max_staleness: int = 0,
        deterministic: bool = False,
        data: str | None = None,
        workers: int = 0,
        transport: Literal["auto", "tcp", "rdma"] = "auto",
        samples: int = 1,
        restart: bool = False,
        observer: bool = False,
        secret_file: str | os.PathLike[str] | None = None,
        keep_state: bool = False,
        will_store: bool = False,
        trace: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        optimizer = SGD() if optimizer is None else optimizer
        if servers is not None and not isinstance(servers, str):
            servers = ",".join(servers)
        options = _native.OptionsStruct(
            servers=_text("servers", servers),
            job=_text("job", job),
            mode=_choice("mode", mode, "sync", "async"),
            wire=_choice("wire", wire, "fp32", "bf16", "int8"),
            optimizer=to_struct(optimizer),
            steps=_natural("steps", steps, 63),
            total_samples=_natural("total_samples", total_samples, 63),
            aggregate=_natural("aggregate", aggregate),
            max_staleness=_natural("max_staleness", max_staleness),
            deterministic=bool(deterministic),
            data=_text("data", data),
            workers=_natural("workers", workers),
            transport=_choice("transport", transport, "auto", "tcp", "rdma"),
            samples=_natural("samples", samples, 63),
            restart=bool(restart),
            observer=bool(observer),
            secret_file=_text("secret_file", secret_file),
        )
        path = _text("trace", trace)
        self.timeout = timeout
        self._handle: Handle | None = Handle(options, None if path is None else Trace(path))
        self._variables: dict[int, tuple[str, tuple[int, ...]]] = {}
        self._initial: list[Array] = []  # the library reads these until it has joined
        self._taking_part = False
        self._will_store = will_store
        self._state_names = [state_names(optimizer)]  # by group
        self._groups: dict[int, int] = {}  # by variable, unless 0
        self._tables = {}
        if keep_state:
            self._call("lw_keep_state")
        if will_store:
            self._call("lw_will_store")

    def declare(
        self,
        name: str,
        initial: Array | None = None,
        *,
        shape: Sequence[int] | None = None,
        kind: Literal["trained", "averaged", "frozen", "held"] = "trained",
    ) -> int:
        """Adds a variable, from an array or a shape of zeros, and returns its number.

        Declare in the order of first use. Leave `initial` unchanged until join() has returned.
        """
        if shape is None:
            if initial is None:
                raise ArgumentError(f"variable {name!r} needs an initial array or a shape")
            shape = np.shape(initial)
        sizes = tuple(_natural("a dimension", size, 63) for size in shape)
        address = None
        if initial is not None:
            initial = _dense(f"the initial value of {name!r}", initial, sizes)
            self._initial.append(initial)
            address = initial.ctypes.data
        number = self._call(
            "lw_declare",
            _text("a variable's name", name),
            _choice("kind", kind, "trained", "averaged", "frozen", "held"),
            len(sizes),
            (ctypes.c_int64 * len(sizes))(*sizes),
            address,
        )
        self._variables[number] = (name, sizes)
        return number

    def add_optimizer(self, optimizer: Optimizer) -> int:
        """Adds a group of variables with its own optimizer, and returns the group's number."""
        group = self._call("lw_add_optimizer", to_struct(optimizer))
        self._state_names.append(state_names(optimizer))
        return group

    def add_group(self, lr: float, weight_decay: float = 0.0) -> int:
        """add_optimizer() of group 0's, which is the worker's `optimizer`, with these two."""
        group = self._call("lw_add_group", float(lr), float(weight_decay))
        self._state_names.append(self._state_names[0])
        return group

    def set_group(self, variable: int, group: int) -> None:
        self._call("lw_set_group", _natural("variable", variable), _natural("group", group))
        self._groups[variable] = group

    def declare_setting(self, name: str, value: object) -> None:
        """Names something that decides what is trained. Live workers must agree on str(value)."""
        self._call("lw_declare_setting", _text("a setting's name", name), _text(name, str(value)))

    def join(self) -> None:
        """Waits for the shards, starts or joins their job, and fetches its values."""
        self._call("lw_join")
        self._initial.clear()
        self._taking_part = True

    def next_step(self) -> Token | None:
        """Ends this step, abstaining where nothing was pushed. None at the job's end."""
        token, done = self._next()
        return None if done else token

    def _next(self) -> tuple[Token, bool]:
        token = _native.TokenStruct(size=ctypes.sizeof(_native.TokenStruct))
        done = self._call("lw_next_step", token) == _native.DONE
        return _record(Token, token), done

    def tokens(self) -> Iterator[Token]:
        """next_step() until the job's end."""
        return iter(self.next_step, None)

    def pull(self, variable: int, out: Array | None = None) -> Array:
        """Waits for this step's value, and copies it to `out` or to a new array."""
        name, shape = self._describe(variable)
        if out is None:
            out = np.empty(shape, np.float32)
        elif _dense(f"the array for {name!r}", out, shape) is not out:
            raise ArgumentError(f"the array for {name!r} must be C-contiguous and aligned")
        elif not out.flags.writeable and out.ctypes.data != self._address("lw_value", variable):
            raise ArgumentError(f"the array for {name!r} is read-only")
        self._call("lw_pull", operator.index(variable), out.ctypes.data)
        return out

    def wait(self, variable: int) -> None:
        """A pull without the copy: afterwards value() holds this step's value."""
        self._call("lw_pull", _natural("variable", variable), None)

    def ready(self, variable: int) -> bool:
        """Whether a pull would not wait."""
        return bool(self._call("lw_ready", _natural("variable", variable)))

    def push(self, variable: int, gradient: Array) -> None:
        """Hands in this step's gradient, copying it unless it is gradient()."""
        name, shape = self._describe(variable)
        gradient = _dense(f"the gradient of {name!r}", gradient, shape)
        self._call("lw_push", operator.index(variable), gradient.ctypes.data)

    def drop_step(self) -> None:
        """Declares this step broken, as when its loss is not finite: no more of it is sent."""
        self._call("lw_drop_step")

    def value(self, variable: int) -> Array:
        """The library's own buffer, read-only. It changes between a push and the next pull."""
        return self._view("lw_value", variable, writable=False)

    def gradient(self, variable: int) -> Array:
        """The library's own buffer. Leave it alone between its push and the next pull."""
        return self._view("lw_gradient", variable, writable=True)

    def set_optimizer(self, optimizer: Optimizer, group: int = 0) -> None:
        """Changes a group's settings from the next push on. Its kind of state cannot change."""
        self._call("lw_set_optimizer", _natural("group", group), to_struct(optimizer))

    def set_learning_rate(self, lr: float, group: int = 0) -> None:
        """The same for the rate alone."""
        self._call("lw_set_learning_rate", _natural("group", group), float(lr))

    def set_samples(self, samples: int) -> None:
        """Before this step's first push: its gradients weigh this instead of token.samples."""
        self._call("lw_set_samples", _natural("samples", samples, 63))

    def get_state(self, variable: int) -> State:
        """Reads a trained variable's optimizer state from the shards, wherever pull() would do."""
        _, shape = self._describe(variable)
        arrays = {key: np.empty(shape, np.float32) for key in self._state_names_of(variable)}
        first, second, *_ = *(array.ctypes.data for array in arrays.values()), None, None
        updates = ctypes.c_int64()
        self._call("lw_get_state", operator.index(variable), first, second, updates)
        return State(updates.value, arrays)

    def set_state(
        self, variable: int, *, value: Array | None = None, state: State | None = None
    ) -> None:
        """Overwrites the value, the state or both: in step 0, before the variable's push.

        Every worker is to set the same. In async mode, step 0 is any step below 2 * token.world.
        """
        name, shape = self._describe(variable)
        if value is not None:
            value = _dense(f"the value of {name!r}", value, shape)
        arrays: list[Array] = []
        if state is not None:
            if not isinstance(state, State):
                raise TypeError(f"state must be a libworker.State, not {type(state).__name__}")
            names = self._state_names_of(variable)
            if set(state.arrays) != set(names):
                raise ArgumentError(
                    f"the state of {name!r} must have the arrays {list(names)}, "
                    f"not {list(state.arrays)}"
                )
            arrays = [_dense(f"{k} of {name!r}", state.arrays[k], shape) for k in names]
            arrays = arrays or [np.zeros(1, np.float32)]  # NULL would leave `updates` as it is
        first, second, *_ = *(array.ctypes.data for array in arrays), None, None
        self._call(
            "lw_set_state",
            operator.index(variable),
            None if value is None else value.ctypes.data,
            first,
            second,
            0 if state is None else _natural("updates", state.updates, 61),
        )

    @property
    def stale(self) -> bool:
        """Whether this step's pushes no longer count, so that the rest of it may be skipped."""
        return bool(self._call("lw_stale"))

    @property
    def stats(self) -> Stats:
        stats = _native.StatsStruct(size=ctypes.sizeof(_native.StatsStruct))
        self._call("lw_get_stats", stats)
        return _record(Stats, stats)

    def take_waits(self) -> Waits:
        """Why this worker has waited since the last such call."""
        waits = _native.WaitsStruct(size=ctypes.sizeof(_native.WaitsStruct))
        self._call("lw_take_waits", waits)
        name = waits.worker_name.decode(errors="replace")
        return dataclasses.replace(_record(Waits, waits), worker_name=name)

    @contextlib.contextmanager
    def span(self, name: str, track: str = "loop") -> Iterator[None]:
        """Makes a `with` block a slice of the timeline. Without `trace` it does nothing."""
        trace = self._handle.trace if self._handle else None
        begin_ns = time.monotonic_ns()
        try:
            yield
        finally:
            if trace:
                trace.add(track, name, begin_ns, time.monotonic_ns())

    @property
    def arena_bytes(self) -> int:
        """The size of the pages that hold all values, and of those that hold all gradients."""
        return int(self._open().query("lw_arena_bytes"))

    @property
    def embedded_address(self) -> str | None:
        """After join(), what other workers on this host may take as `servers`."""
        address = self._open().query("lw_embedded_address")
        return os.fsdecode(address) if address else None

    def finish(self) -> None:
        """Waits until this worker's pushes have counted, and leaves. The last one ends the job."""
        try:
            self._call("lw_finish")
        except UnstoredError:
            self._taking_part = False
            raise
        self._taking_part = False

    def close(self) -> None:
        """Leaves, if it has not finished. Views stay readable for as long as they live."""
        handle, self._handle = self._handle, None
        owed, self._taking_part = self._will_store and self._taking_part, False
        if handle:
            handle.abort(tell_kept=owed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        try:
            if exception_type is None and self._taking_part:
                self.finish()
        finally:
            self.close()

    def _open(self) -> Handle:
        if (handle := self._handle) is None:
            raise OrderError("this worker is closed")
        return handle

    def _call(self, name: str, *arguments: object) -> int:
        return self._open().call(name, *arguments, timeout_s=self.timeout)

    def _describe(self, variable: int) -> tuple[str, tuple[int, ...]]:
        if _natural("variable", variable) not in self._variables:
            raise ArgumentError(f"there is no variable {variable}; use what declare() returned")
        return self._variables[variable]

    def _state_names_of(self, variable: int) -> tuple[str, ...]:
        return self._state_names[self._groups.get(variable, 0)]

    def _address(self, function: str, variable: int) -> int:
        if not (address := self._open().query(function, operator.index(variable))):
            raise OrderError("the library's buffers exist only after join()")
        return int(address)

    def _view(self, function: str, variable: int, *, writable: bool) -> Array:
        _, shape = self._describe(variable)
        return np.asarray(_Memory(self._open(), self._address(function, variable), shape, writable))


class _Memory:
    """The base of a view, through which it keeps the worker's buffers mapped."""

    def __init__(self, handle: Handle, address: int, shape: tuple[int, ...], writable: bool):
        self.handle = handle
        self.__array_interface__ = {
            "version": 3,
            "typestr": np.dtype(np.float32).str,
            "shape": shape,
            "data": (address, not writable),
        }


def _record(kind: type[Record], struct: ctypes.Structure) -> Record:
    return kind(*(getattr(struct, name) for name in kind.__match_args__))

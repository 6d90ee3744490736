"""The back end "psd" of torch.distributed."""

import collections
import datetime
import queue
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from libworker import _psrun
from libworker._calls import Call, Communicator, Reduction, Span
from libworker._errors import ArgumentError, CallError, Error
from libworker.torch import _cuda
from libworker.torch._spans import can_add, elements_of, is_plain, span_of
from libworker.torch._world import OwnStore, World

_REDUCTIONS: dict[str, Reduction] = {
    "SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
_OPS = {getattr(dist.ReduceOp, name): word for name, word in _REDUCTIONS.items()}
_LOGICAL: dict[Reduction, Reduction] = {"sum": "max", "mean": "min"}
_KEPT_BUFFERS = 64
_spare_buffers: collections.deque[_cuda.Pinned] = collections.deque(maxlen=_KEPT_BUFFERS)


def _reduction(options: Any, tensor: Tensor) -> Reduction:
    op = _OPS.get(options.reduceOp.op)
    if op and tensor.dtype is torch.float32:
        return op
    if not op or not can_add(tensor.dtype) or (tensor.is_complex() and op not in ("sum", "mean")):
        raise ArgumentError(
            f"psd cannot reduce {tensor.dtype} by {options.reduceOp.op.name}; it has floats, "
            f"signed integers, uint8 and bool, and {', '.join(_REDUCTIONS)}"
        )
    return _LOGICAL.get(op, op) if tensor.dtype == torch.bool else op


class OverdueError(TimeoutError, RuntimeError):
    """Scripts catch the second, which Gloo and NCCL raise."""


class Work(dist.Work):
    """The calls behind one of torch's, and the copies of strided and CUDA tensors."""

    def __init__(self, group: "Backend", results: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._group, self._results = group, list(results)
        self._calls: list[Callable[[], Call]] = []
        self._downloads: list[Any] = []
        self._copies: list[tuple[Tensor, Tensor]] = []  # from and to, at the end
        self._pinned: list[_cuda.Pinned] = []
        self._lock = threading.Lock()
        self._future: Any = None
        self.source = -1  # the other end of a send or a receive
        self.earlier: list[Work] = []
        self.is_overdue = False

    def memory(self, *tensors: Tensor, given: bool = True, taken: bool = True) -> Span:
        """That holds the tensors end to end, before the call if `given` and after it if `taken`."""
        first = tensors[0]
        if len(tensors) == 1 and is_plain(first):
            return span_of(first)
        if any(each.dtype != first.dtype or each.layout != torch.strided for each in tensors):
            raise ArgumentError("this call takes dense tensors, all of one type")
        sizes = [each.numel() for each in tensors]
        flat = (
            self._pin(sum(sizes), first.dtype)
            if first.is_cuda
            else torch.empty(sum(sizes), dtype=first.dtype)
        )
        for part, tensor in zip(flat.split(sizes), map(Tensor.detach, tensors), strict=True):
            host = part.view(tensor.shape)
            if tensor.is_cuda:  # also the end of whatever still uses an output
                self._downloads.append(
                    _cuda.download(tensor, host)
                    if given
                    else torch.cuda.current_stream(tensor.device).record_event()
                )
            elif given:
                host.copy_(tensor)
            if taken:
                self._copies.append((host, tensor))
        return span_of(flat)

    def _pin(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        for _ in range(len(_spare_buffers)):
            if (pinned := _spare_buffers.popleft()).bytes.numel() == size:
                break
            _spare_buffers.append(pinned)
        else:
            pinned = _cuda.Pinned(size)
        self._pinned.append(pinned)
        return pinned.bytes.view(dtype)

    def begin(self, call: Callable[..., Call], *arguments: object) -> "Work":
        world = self._group.world
        try:
            self._calls.append(world.line.run(lambda: call(*arguments), self._downloads))
        except CallError as error:
            world.fail(error)
        self._downloads = []
        if (
            len(world.unfinished) > _KEPT_BUFFERS
            and (oldest := next(iter(world.unfinished.copy()), self)) is not self
        ):
            oldest.is_completed()  # its caller may never ask
        world.unfinished[self] = None
        return self

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        limit_s = (timeout or self._group.timeout).total_seconds()
        while self.earlier:
            self.earlier.pop().wait(timeout)
        try:
            for call in self._calls:
                call().wait(limit_s)
        except TimeoutError:
            self.is_overdue = True
            raise OverdueError(
                f"rank {self._group.world.ranks.rank} has waited for a call for its timeout of "
                f"{limit_s:g} s"
            ) from None
        except CallError as error:
            self._group.world.fail(error)
        with self._lock:
            for host, tensor in self._copies:
                with torch.inference_mode(tensor.is_inference()):  # this may be another thread
                    _cuda.upload(host, tensor) if tensor.is_cuda else tensor.copy_(host)
            _spare_buffers.extend(self._pinned)
            self._copies, self._pinned, self._calls = [], [], []
            self._group.world.unfinished.pop(self, None)
        return True

    def is_completed(self) -> bool:
        return all(call().done for call in self._calls) and self.wait()

    def result(self) -> list[Tensor]:
        return self._results

    def source_rank(self) -> int:
        return self.source

    def get_future(self) -> Any:
        if self._future is None:
            outcome = torch.futures.Future()
            # To C++, set_exception() gives a value. Only a callback that raises is a failure.
            self._future = outcome.then(lambda done: done.value())
            self._group.complete_later(self, outcome)
        return self._future


def _complete(work: Work, outcome: Any) -> None:
    try:
        work.wait()
    except (Error, RuntimeError) as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(work.result())


def _complete_all(works: "queue.SimpleQueue[tuple[Work, Any] | None]") -> None:
    for work, outcome in iter(works.get, None):
        _complete(work, outcome)
        del work, outcome


class Backend(torch._C._distributed_c10d.Backend):
    """One process group. The methods' names and arguments are those of c10d::Backend."""

    def __init__(
        self, world: World, members: Communicator, timeout: datetime.timedelta, *, owns_world: bool
    ) -> None:
        super().__init__(members.rank, members.size)
        self.world, self.timeout = world, timeout
        self._members, self._owns_world = members, owns_world
        self._futures: queue.SimpleQueue[tuple[Work, Any] | None] = queue.SimpleQueue()
        self._completer: threading.Thread | None = None

    def complete_later(self, work: Work, outcome: Any) -> None:
        if self._completer is threading.current_thread():  # in a callback, which may wait for it
            _complete(work, outcome)
            return
        if not self._completer:
            self._completer = threading.Thread(
                target=_complete_all, args=(self._futures,), name="libworker", daemon=True
            )
            self._completer.start()
            self.world.last_tasks.append(self._stop_completer)
        self._futures.put((work, outcome))

    def _stop_completer(self) -> None:
        """A thread that is inside PyTorch when the interpreter ends would abort the process."""
        self._futures.put(None)
        if self._completer and self._completer is not threading.current_thread():
            self._completer.join()

    def getBackendName(self) -> str:
        return "psd"

    def _get_sequence_number_for_group(self) -> int:
        """TORCH_DISTRIBUTED_DEBUG=DETAIL compares it among the ranks. The shards do that anyway."""
        return 0

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.timeout = timeout

    def shutdown(self) -> None:
        if self._owns_world:
            self.world.leave()

    def abort(self) -> None:
        self.world.leave(failed=True)

    # ---- Sums

    def allreduce(self, tensors: list[Tensor], options: Any) -> Work:
        work = Work(self, tensors)
        for tensor in tensors:
            if tensor.is_sparse:
                self._add_sparse(tensor, _reduction(options, tensor))
            else:
                op = _reduction(options, tensor)
                work.begin(self._members.all_reduce, work.memory(tensor), op)
        return work

    allreduce_coalesced = allreduce_sparse = allreduce

    def _add_sparse(self, tensor: Tensor, op: Reduction) -> None:
        """Each rank gets every other's entries. Their number is not known before, so this waits."""
        if op != "sum":
            raise ArgumentError("sparse tensors can only be summed")
        own = tensor.coalesce()
        counts = torch.empty(self._members.size, dtype=torch.int64)
        self.all_gather_single(counts, torch.tensor([own._nnz()])).wait()
        indices = [own.indices().new_empty(own.sparse_dim(), count) for count in counts.tolist()]
        values = [
            own.values().new_empty(count, *own.values().shape[1:]) for count in counts.tolist()
        ]
        for work in [
            self.allgather([indices], [own.indices()]),
            self.allgather([values], [own.values()]),
        ]:
            work.wait()
        whole = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), own.shape, check_invariants=False
        )
        tensor.copy_(whole.coalesce())

    def reduce(self, tensors: list[Tensor], options: Any) -> Work:
        work, root = Work(self, tensors), options.rootRank
        op = _reduction(options, tensors[0])
        return work.begin(
            self._members.reduce,
            work.memory(tensors[0], taken=root == self._members.rank),
            root,
            op,
        )

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any
    ) -> Work:
        work = Work(self, outputs)
        for output, parts in zip(outputs, inputs, strict=True):
            op = _reduction(options, output)
            if len({part.numel() for part in parts}) == 1:
                work.begin(
                    self._members.reduce_scatter,
                    work.memory(*parts, taken=False),
                    work.memory(output, given=False),
                    op,
                )
                continue
            output.detach().copy_(parts[self._members.rank])
            for root, part in enumerate(parts):
                own = root == self._members.rank
                work.begin(
                    self._members.reduce, work.memory(output if own else part, taken=own), root, op
                )
        return work

    def reduce_scatter_single(self, output: Tensor, data: Tensor, options: Any) -> Work:
        return self.reduce_scatter([output], [[data]], options)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], options: Any
    ) -> Work:
        return self.reduce_scatter(outputs, [[each] for each in inputs], options)

    # ---- Copies

    def broadcast(self, tensors: list[Tensor], options: Any) -> Work:
        work, own = Work(self, tensors), options.rootRank == self._members.rank
        return work.begin(
            self._members.broadcast,
            work.memory(tensors[0], given=own, taken=not own),
            options.rootRank,
        )

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], _options: Any = None
    ) -> Work:
        work = Work(self, [part for parts in outputs for part in parts])
        for parts, data in zip(outputs, inputs, strict=True):
            if len({part.numel() for part in parts}) == 1:
                work.begin(
                    self._members.all_gather,
                    work.memory(data, taken=False),
                    work.memory(*parts, given=False),
                )
                continue
            parts[self._members.rank].detach().copy_(data)
            for root, part in enumerate(parts):
                own = root == self._members.rank
                work.begin(
                    self._members.broadcast, work.memory(part, given=own, taken=not own), root
                )
        return work

    def allgather_coalesced(
        self, by_rank: list[list[Tensor]], inputs: list[Tensor], _options: Any
    ) -> Work:
        return self.allgather([list(parts) for parts in zip(*by_rank, strict=True)], inputs)

    def all_gather_single(self, output: Tensor, data: Tensor, _options: Any = None) -> Work:
        return self.allgather([[output]], [data])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], _options: Any
    ) -> Work:
        return self.allgather([[each] for each in outputs], inputs)

    def _deal(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        out_parts: Sequence[int],
        in_parts: Sequence[int],
    ) -> Work:
        """An all-to-all, with the elements from and for each rank."""
        work = Work(self, outputs)
        given, taken = work.memory(*inputs, taken=False), work.memory(*outputs, given=False)
        _, width = elements_of(inputs[0].dtype)
        return work.begin(
            self._members.all_to_all,
            given,
            taken,
            [n * width for n in in_parts],
            [n * width for n in out_parts],
        )

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], _options: Any) -> Work:
        return self._deal(
            outputs, inputs, [it.numel() for it in outputs], [it.numel() for it in inputs]
        )

    def all_to_all_single(
        self, output: Tensor, data: Tensor, out_rows: list[int], in_rows: list[int], _options: Any
    ) -> Work:
        size = self._members.size

        def parts(tensor: Tensor, rows: list[int]) -> list[int]:
            return [
                count * tensor.shape[1:].numel() for count in rows or [len(tensor) // size] * size
            ]

        if output.data_ptr() == data.data_ptr():
            data = data.clone()
        return self._deal([output], [data], parts(output, out_rows), parts(data, in_rows))

    def _only(self, root: int, tensor: Tensor) -> list[int]:
        return [tensor.numel() * (rank == root) for rank in range(self._members.size)]

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Work:
        data, root = inputs[0], options.rootRank
        parts = (
            outputs[0] if root == self._members.rank else [data.new_empty(0)] * self._members.size
        )
        return self._deal(parts, inputs, [it.numel() for it in parts], self._only(root, data))

    def gather_single(self, output: Tensor, data: Tensor, options: Any) -> Work:
        root, size = options.rootRank, self._members.size
        output = output if root == self._members.rank else data.new_empty(0)
        return self._deal([output], [data], [output.numel() // size] * size, self._only(root, data))

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any) -> Work:
        output, root = outputs[0], options.rootRank
        parts = (
            inputs[0] if root == self._members.rank else [output.new_empty(0)] * self._members.size
        )
        return self._deal(outputs, parts, self._only(root, output), [it.numel() for it in parts])

    def send(self, tensors: list[Tensor], to: int, tag: int) -> Work:
        work = Work(self, tensors)
        work.source = to
        return work.begin(self._members.send, work.memory(tensors[0], taken=False), to, tag)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> Work:
        work = Work(self, tensors)
        work.source = source
        return work.begin(self._members.receive, work.memory(tensors[0], given=False), source, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        if self._members.size != 2:
            raise ArgumentError("like NCCL, psd receives only from a rank that is named; give src")
        return self.recv(tensors, 1 - self._members.rank, tag)

    def barrier(self, _options: Any = None) -> Work:
        """As Gloo's, it ends only after the group's earlier collectives."""
        work = Work(self)
        work.earlier = [
            it for it in self.world.unfinished.copy() if it._group is self and it.source < 0
        ]
        return work.begin(self._members.barrier)

    def monitored_barrier(self, options: Any, _wait_all_ranks: bool) -> None:
        self.barrier().wait(options.timeout)


def _create(options: Any, _backend_options: object) -> Backend:
    listed, rank, size = options.global_ranks_in_group, options.group_rank, options.group_size
    whole = next((world for world in World.open if world.is_default), None)
    if listed and whole:
        members = whole.ranks.subgroup(listed, zlib.crc32(options.group_id.encode()))
        return Backend(whole, members, options.timeout, owns_world=False)
    world = World(options.store, rank, size, shares_store=not OwnStore.made, listed=listed)
    group = Backend(world, world.ranks, options.timeout, owns_world=True)
    group.barrier().wait()
    return group


def register() -> None:
    """The package's entry point, which torch.distributed calls when it first meets the name."""
    dist.Backend.register_backend("psd", _create, extended_api=True, devices=["cpu", "cuda"])
    _psrun.prepare()

"""Data by the tokens, so that it follows the workers as they come and go."""

import collections
import functools
import operator
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from libworker._errors import ArgumentError, OrderError
from libworker._handle import logger
from libworker.torch._member import Slice
from libworker.torch._wrappers import Wrapper


@functools.lru_cache(maxsize=4)
def _order(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # RandomState, unlike Generator, gives the same numbers in every version of NumPy.
    return np.random.RandomState([seed, epoch]).permutation(size)


class Sampler:
    """The `batch_sampler` of a torch DataLoader. One pass lasts until the job's epoch is over.

    Every worker needs the same data set and `seed`. A step's samples come as one batch, or in
    batches of `batch_size` for gradient accumulation.

    A loader with processes asks ahead of the tokens, and gets a forecast. When workers come or go,
    the batches that it holds already may repeat or skip samples. libworker's DataLoader is exact.
    """

    def __init__(
        self,
        dataset: Any,
        optimizer: Wrapper,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if not isinstance(optimizer, Wrapper):
            raise TypeError("the optimizer must be a DistributedOptimizer or a LocalOptimizer")
        self._wrapper, member = optimizer, optimizer._member  # it leaves when nothing holds it
        if member._samples is None:
            raise ArgumentError("the tokens have no batch size; wrap the optimizer with samples=N")
        self._member, self._size = member, len(dataset)
        self._step_samples = member._samples
        self._batch = self._step_samples if batch_size is None else operator.index(batch_size)
        self._seed = operator.index(seed) % 2**32 if shuffle else None
        if self._size == 0:
            raise ArgumentError("the data set is empty")
        if self._batch < 1 or self._step_samples % self._batch:
            raise ArgumentError(
                f"batch_size={batch_size} must divide the optimizer's samples={self._step_samples}"
            )
        member._epoch_samples = self._size
        member._order = zlib.crc32(f"{self._size} {self._seed}".encode()) % 2**31 + 1

    @property
    def position(self) -> int:
        """The samples that the whole job has taken before this step."""
        current = self._member._slice(0)
        return current.position if current else self._member.stats.job_samples

    @property
    def epoch(self) -> int:
        """The job's, from 0."""
        return self.position // self._size

    def __len__(self) -> int:
        """About the batches of an epoch, with the workers that are there now."""
        job_batch = self._member.token.step_samples // self._member._steps_per_token
        return -(-self._size // max(job_batch, 1)) * (self._step_samples // self._batch)

    def __iter__(self) -> Iterator[list[int]]:
        member, epoch = self._member, self.epoch
        given: collections.deque[Slice] = collections.deque()  # and not yet stepped on
        steps, warned = member._steps_taken, False
        while True:
            for _ in range(min(member._steps_taken - steps, len(given))):
                given.popleft()
            steps = member._steps_taken
            if given and given[0] != member._slice(0) and not warned:
                logger.warning("the workers changed, so batches loaded ahead may repeat samples")
                warned = True
            ahead = member._slice(len(given))
            if ahead is None and len(given) > 1 and member._is_async:
                raise OrderError(
                    "in async mode a loader cannot ask this far ahead of step(); "
                    "use libworker.torch.DataLoader, or num_workers=0"
                )
            if ahead is None or ahead.position // self._size != epoch:
                return
            given.append(ahead)
            yield from self._batches(ahead)

    def _batches(self, data: Slice) -> list[list[int]]:
        epochs, indices = np.divmod(np.arange(data.first, data.first + data.samples), self._size)
        if self._seed is not None:
            for epoch in range(epochs[0], epochs[-1] + 1):
                within = epochs == epoch
                indices[within] = _order(self._size, self._seed, epoch)[indices[within]]
        # A short step has as many batches as any other, since loops count them.
        count = self._step_samples // self._batch
        parts = np.array_split(np.resize(indices, max(len(indices), count)), count)
        return [part.tolist() for part in parts]


class _Requests:
    """The endless sampler of the inner loader: it asks for the batches that are likely next."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.made: collections.deque[list[int]] = collections.deque()
        self.aim()

    def aim(self, batches_taken: int = 0) -> None:
        """Goes on from this batch of the step in progress."""
        self._step, self._batch = self._sampler._member._steps_taken, batches_taken

    def __iter__(self) -> Iterator[list[int]]:
        member = self._sampler._member
        while True:
            if self._step < member._steps_taken:
                self.aim()
            data = member._slice(self._step - member._steps_taken)
            batches = self._sampler._batches(data) if data else []
            self.made.append(batches[self._batch] if batches else [0])  # or any filler
            if batches:
                self._batch += 1
                if self._batch >= len(batches):
                    self._step, self._batch = self._step + 1, 0
            yield self.made[-1]


class DataLoader:
    """Loads what the tokens name. One pass lasts until the job's epoch is over.

    It loads ahead by the tokens' forecast, and drops what a change of workers has made void.
    The arguments of Sampler apply, and the rest go to torch's DataLoader. The loader's processes
    stay from one epoch to the next.
    """

    def __init__(
        self,
        dataset: Any,
        optimizer: Wrapper,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        **options: Any,
    ) -> None:
        for name in {"sampler", "batch_sampler", "drop_last", "in_order"} & options.keys():
            raise ArgumentError(f"the tokens choose the samples and their order; leave out {name}")
        self.dataset = dataset
        self.sampler = Sampler(
            dataset, optimizer, batch_size=batch_size, shuffle=shuffle, seed=seed
        )
        self._requests = _Requests(self.sampler)
        self._loader = torch.utils.data.DataLoader(dataset, batch_sampler=self._requests, **options)
        self._loaded: Iterator[Any] | None = None

    @property
    def position(self) -> int:
        return self.sampler.position

    @property
    def epoch(self) -> int:
        return self.sampler.epoch

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        member, epoch = self.sampler._member, self.epoch
        while (data := member._slice(0)) and self.epoch == epoch:
            steps, batches = member._steps_taken, self.sampler._batches(data)
            for taken, indices in enumerate(batches):
                if member._steps_taken != steps:
                    raise OrderError(
                        f"step() came after {taken} of the {len(batches)} batches of a step; "
                        "the optimizer's samples must be what lies between two calls of step()"
                    )
                yield self._load(indices, taken)
            if member._steps_taken == steps and not member.done:
                raise OrderError(
                    "the loop wants another batch, and has not called step() on this token's; "
                    "to accumulate, give the loader a batch_size below the optimizer's samples"
                )

    def _load(self, indices: list[int], taken: int) -> Any:
        requests = self._requests
        if self._loaded is None:
            requests.made.clear()
            requests.aim(taken)
            self._loaded = iter(self._loader)
        try:
            while True:
                if indices not in requests.made:
                    requests.aim(taken)
                batch = next(self._loaded)
                if requests.made.popleft() == indices:
                    return batch
        except BaseException:
            self._loaded = None  # nobody knows which request it has used up
            raise

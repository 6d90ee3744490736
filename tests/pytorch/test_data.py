"""The sampler and the loader: every sample once an epoch, whoever is there."""

import collections
import threading

import pytest
import torch

import libworker
from harness import DEADLINE_S, in_threads, wait_until
from harness.psctl import status
from libworker.torch import DataLoader, DistributedOptimizer, LocalOptimizer, Sampler

# The loaders fork beside the library's threads, as they do in every user's program.
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")

DATA = range(101)


def join(servers=None, every=None, **options):
    model = torch.nn.Linear(1, 1)
    inner = torch.optim.SGD(model.parameters())
    if every:
        return LocalOptimizer(model, inner, servers, every=every, **options)
    return DistributedOptimizer(model, inner, servers, **options)


def plain_loader(dataset, optimizer, num_workers=0, **options):
    sampler = Sampler(dataset, optimizer, **options)
    return torch.utils.data.DataLoader(dataset, batch_sampler=sampler, num_workers=num_workers)


def read_epochs(optimizer, loader, epochs, parts=1):
    seen = []
    with optimizer:
        for _ in range(epochs):
            seen.append([])
            for count, indices in enumerate(loader, 1):
                seen[-1] += indices.tolist()
                if count % parts == 0:
                    optimizer.step()
        assert optimizer.done
    return seen


@pytest.mark.parametrize(
    ("make", "forks", "options"),
    [
        (plain_loader, 0, {}),
        (plain_loader, 2, {}),
        (plain_loader, 2, {"update": "shards"}),
        (plain_loader, 0, {"mode": "async"}),
        (plain_loader, 1, {"every": 4}),
        (DataLoader, 2, {}),
        (DataLoader, 2, {"mode": "async"}),
        (DataLoader, 1, {"every": 4}),
    ],
)
def test_each_sample_counts_once_an_epoch(processes, make, forks, options):
    job = {"servers": processes.shards(1).servers, "workers": 3, "total_samples": 303, **options}

    def work(samples):
        optimizer = join(samples=samples, **job)
        return read_epochs(optimizer, make(DATA, optimizer, num_workers=forks), 3), optimizer.rank

    results = in_threads(*(lambda samples=samples: work(samples) for samples in (2, 3, 7)))
    seen = [[index for epoch in epochs for index in epoch] for epochs, _ in results]
    if not options:  # the last step has 3 samples, and fillers for the workers that they miss
        left = 3
        for own, samples, _ in sorted(
            zip(seen, (2, 3, 7), results, strict=True), key=lambda it: it[2][1]
        ):
            if left <= 0:
                own.pop()
            left -= samples
    assert collections.Counter(index for own in seen for index in own) == dict.fromkeys(DATA, 3)


def test_epochs_are_shuffled_by_the_seed_alone():
    def read(**options):
        optimizer = join(samples=10, total_samples=200)
        return read_epochs(optimizer, DataLoader(range(100), optimizer, **options), 2)

    first, second = read(seed=5)
    assert sorted(first) == sorted(second) == list(range(100)) != first != second
    assert read(seed=5) == [first, second] != read(seed=6)
    assert read(shuffle=False) == [list(range(100))] * 2


@pytest.mark.parametrize("make", [plain_loader, DataLoader])
def test_a_step_in_parts(make):
    optimizer = join(samples=12, total_samples=101)
    loader = make(DATA, optimizer, batch_size=4, num_workers=1)
    assert len(loader) == 27
    assert sorted(read_epochs(optimizer, loader, 1, parts=3)[0]) == list(DATA)
    assert optimizer.stats.job_steps == 9


def test_what_was_loaded_ahead_follows_a_join_and_a_leave(processes):
    servers = processes.shards(1).servers
    job = {"servers": servers, "samples": 4, "total_samples": 400}
    begun = threading.Event()

    def stay():
        seen, worlds = [], set()
        with join(**job) as optimizer:
            for indices in DataLoader(range(400), optimizer, num_workers=2):
                if optimizer.token.step == 5:
                    begun.set()
                    wait_until(lambda: len(status(processes, servers)["workers"]) == 2, "a join")
                seen += indices.tolist()
                worlds.add(optimizer.world)
                optimizer.step()
        assert worlds == {1, 2}
        return seen

    def visit():
        assert begun.wait(DEADLINE_S)
        seen = []
        with join(**job) as optimizer:
            for indices in DataLoader(range(400), optimizer, num_workers=1):
                seen += indices.tolist()
                optimizer.step()
                if len(seen) == 40:
                    return seen
        return None

    stayed, visited = in_threads(stay, visit)
    assert sorted(stayed + visited) == list(range(400))


class Brittle:
    def __init__(self):
        self.broken = True

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index == 5 and self.broken:
            raise OSError("a bad file")
        return index


def test_a_loader_goes_on_after_an_error_of_its_data_set():
    seen = []
    with join(samples=4, total_samples=20) as optimizer:
        loader = DataLoader(Brittle(), optimizer, shuffle=False)
        while not optimizer.done:
            try:
                for indices in loader:
                    seen += indices.tolist()
                    optimizer.step()
            except OSError:
                loader.dataset.broken = False
    assert seen == list(range(20))


def test_wrong_uses_are_explained():
    with join() as optimizer, pytest.raises(ValueError, match="samples=N"):
        Sampler(DATA, optimizer)
    with join(samples=8) as optimizer:
        with pytest.raises(ValueError, match="batch_size=3 must divide"):
            Sampler(DATA, optimizer, batch_size=3)
        with pytest.raises(ValueError, match="empty"):
            Sampler([], optimizer)
        with pytest.raises(ValueError, match="leave out drop_last"):
            DataLoader(DATA, optimizer, drop_last=True)
        with pytest.raises(libworker.OrderError, match="has not called step"):
            list(DataLoader(DATA, optimizer))
        with pytest.raises(libworker.OrderError, match="after 1 of the 2 batches"):
            read_epochs(optimizer, DataLoader(DATA, optimizer, batch_size=4), 1)
    optimizer = join(samples=8, mode="async")
    with pytest.raises(libworker.OrderError, match=r"use libworker\.torch\.DataLoader"):
        read_epochs(optimizer, plain_loader(DATA, optimizer, num_workers=2), 1)

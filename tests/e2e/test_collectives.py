"""libworker.Ranks over NumPy arrays. tests/pytorch compares the same calls with Gloo's."""

import sys

import numpy as np
import pytest

import libworker
from harness import in_threads


def on_ranks(servers, size, work, **options):
    def be(rank):
        with libworker.Ranks(servers, rank=rank, size=size, **options) as ranks:
            return work(ranks)

    return in_threads(*(lambda rank=rank: be(rank) for rank in range(size)))


def test_each_call(processes):
    def work(ranks):
        own, rank = np.arange(3, dtype=np.int16) + 10 * ranks.rank, ranks.rank
        total, part, gathered, dealt, told, left = (
            np.zeros(n, np.int16) for n in (3, 1, 9, 3, 3, 3)
        )
        told[:] = own
        calls = [
            ranks.all_reduce(own, "sum", total),
            ranks.reduce_scatter(own, part, "max"),
            ranks.all_gather(own, gathered),
            ranks.all_to_all(own, dealt),
            ranks.broadcast(told, 2),
            ranks.send(own[::-1], (rank + 1) % 3, tag=4),
            ranks.receive(left, (rank - 1) % 3, tag=4),
            ranks.barrier(),
        ]
        for call in reversed(calls):
            call.wait()
        if rank != 1:
            ranks.subgroup([2, 0]).reduce(own, 1, "product").wait()
        return [each.tolist() for each in (total, part, gathered, dealt, told, left, own)]

    assert on_ranks(processes.shards(2).servers, 3, work)[0] == [
        [30, 33, 36],
        [20],
        [0, 1, 2, 10, 11, 12, 20, 21, 22],
        [0, 10, 20],
        [20, 21, 22],
        [22, 21, 20],
        [0, 21, 44],
    ]


def test_sums_depend_on_neither_the_shards_nor_the_transport(processes):
    data = np.random.default_rng(0).standard_normal((4, 700_001), np.float32)

    def work(ranks):
        ranks.all_reduce(own := data[ranks.rank].copy()).wait()
        return own

    for count, transport in [(1, "auto"), (3, "tcp")]:
        for total in on_ranks(processes.shards(count).servers, 4, work, transport=transport):
            np.testing.assert_array_equal(total, data[0] + data[1] + data[2] + data[3])


def test_two_worlds_share_a_job_and_a_training_job_follows_them(processes):
    servers = processes.shards(1).servers
    ranks = {
        (world, rank): libworker.Ranks(servers, rank=rank, size=2, world=world)
        for world in (1, 2)
        for rank in (0, 1)
    }
    data = {key: np.full(1, key[0], np.float64) for key in ranks}
    for call in [ranks[key].all_reduce(data[key]) for key in ranks]:
        call.wait()
    assert [each.item() for each in data.values()] == [2, 2, 4, 4]
    for each in ranks.values():
        each.close()
    with libworker.Worker(servers, steps=1) as worker:
        worker.declare("x", shape=[1])
        worker.join()
        assert [token.step for token in worker.tokens()] == [0]


def test_wrong_arguments_harm_nothing():
    with pytest.raises(libworker.ArgumentError, match="need shards"):
        libworker.Ranks(rank=0, size=2)
    with pytest.raises(libworker.ArgumentError, match="no rank 1 among 1"):
        libworker.Ranks(rank=1, size=1)
    with libworker.Ranks(rank=0, size=1) as ranks:
        data = np.ones(4)
        for call, sentence in [
            (lambda: ranks.all_reduce(data[::2]), "C-contiguous"),
            (lambda: ranks.all_reduce(data, "xor"), "needs integers"),
            (lambda: ranks.all_reduce(data, "total"), "op must be"),
            (lambda: ranks.all_reduce([1.0]), "takes NumPy arrays"),
            (lambda: ranks.all_gather(data, np.ones(5)), "sizes as 1 to 1"),
            (lambda: ranks.all_to_all(data, np.ones(4), [3]), "do not split"),
            (lambda: ranks.broadcast(data, 1), "no rank 1"),
            (lambda: ranks.send(data, 0), "cannot send to itself"),
            (lambda: ranks.subgroup([0, 0]), "each once"),
        ]:
            with pytest.raises((TypeError, ValueError), match=sentence):
                call()
        ranks.all_gather(data, out := np.zeros(4)).wait()
        assert out.tolist() == [1] * 4


RANK = """
import os, sys, libworker
rank = int(os.environ["PSD_RANK"])
if rank == 2 and sys.argv[1] == "fails":
    sys.exit(3)
with libworker.Ranks(rank=rank, size=3) as ranks:
    ranks.barrier().wait()
    pair = ranks.subgroup([0, 1]) if rank < 2 else None
    for _ in range(10_000 if pair else 0):
        pair.barrier().wait()
"""


def test_psrun_ends_ranks_that_wait_for_one_that_never_came(processes):
    command = ("psrun", "--workers", 3, sys.executable, "-c", RANK)
    assert "rank 2" in processes.run(*command, "fails", expect=None).stderr.splitlines()[-1]
    assert processes.started[-1].status
    processes.run(*command, "leaves early")

"""The int8 wire: its bytes, its error feedback, and what stays exact."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import libworker
from harness import in_threads
from harness.counting import join

SHAPES = [(300, 1031), (), (7,), (129,)]


def lopsided(shape):
    """One number of each block sets its scale, and the others are far below half a unit."""
    numbers = np.full(shape, 2**-10, np.float32)
    numbers.reshape(-1)[::128] = 1
    return numbers


def pull_all(worker):
    return np.concatenate([worker.pull(number).ravel() for number in range(len(SHAPES))])


def push_all(worker):
    for number, shape in enumerate(SHAPES):
        worker.push(number, lopsided(shape))


UNIT = np.concatenate([lopsided(shape).ravel() for shape in SHAPES])


@pytest.mark.parametrize(("mode", "bytes_in"), [("sync", 1), ("async", 2)])
def test_nothing_is_rounded_away_for_good(processes, mode, bytes_in):
    servers, steps = processes.shards(2, "--threads", 2).servers, 200
    with join(servers, SHAPES, wire="int8", transport="tcp", mode=mode, steps=steps) as worker:
        start = worker.stats
        for token in worker.tokens():
            seen, end = pull_all(worker), worker.stats
            rounding = 2**-8 * (mode == "async")
            np.testing.assert_allclose(seen, -token.step * UNIT, rtol=rounding, atol=1.1 / 127)
            push_all(worker)
        np.testing.assert_allclose(pull_all(worker), -steps * UNIT, atol=0.55 / 127)
    assert 1 < (end.bytes_sent - start.bytes_sent) / (steps - 1) / UNIT.size < 1.03
    received = (end.bytes_received - start.bytes_received) / (steps - 1) / UNIT.size
    assert 1 < received / bytes_in < 1.03


def test_late_and_nearby_workers_see_the_same_bits(processes):
    servers = processes.shards(2).servers
    options = {"wire": "int8", "steps": 30}

    def train(worker, seed, until=30):
        dice, seen = np.random.default_rng(seed), {}
        for token in worker.tokens():
            seen[token.step] = pull_all(worker)
            for number, shape in enumerate(SHAPES):
                worker.push(number, dice.standard_normal(shape, np.float32))
            if token.step == until:
                return seen
        return seen | {30: pull_all(worker)}

    with join(servers, SHAPES, transport="tcp", **options) as first:
        train(first, 0, until=5)
        with (
            join(servers, SHAPES, transport="tcp", **options) as second,
            join(servers, SHAPES, **options) as third,
        ):
            assert third.stats.shared_shards == 2
            all_seen = in_threads(
                *(lambda it=it: train(it, id(it)) for it in (first, second, third))
            )
    for seen in all_seen[1:]:
        assert len(seen) > 20
        assert all(seen[step].tobytes() == all_seen[0][step].tobytes() for step in seen)


def test_an_export_has_the_exact_values(processes, tmp_path):
    servers, file = processes.shards(1).servers, tmp_path / "model.safetensors"
    gradient = np.random.default_rng(0).standard_normal(1000, np.float32)
    with join(servers, [gradient.shape], wire="int8") as worker:  # shared memory rounds no gradient
        worker.next_step()
        worker.push(0, gradient)
        worker.next_step()
        assert 0 < np.abs(worker.pull(0) + gradient).max() < 0.02
        export = processes.start("psctl", "--ps", servers, "export", file)
        while export.status is None:
            worker.next_step()
        export.wait()
    (exported,) = load_file(file).values()
    assert np.array_equal(exported, -gradient)


def test_the_largest_floats_stay_finite(processes):
    largest = np.finfo(np.float32).max
    with join(processes.shards(1).servers, [(3,)], wire="int8", transport="tcp") as worker:
        for sign in (1, -1, -1, 1, 1):
            worker.next_step()
            assert np.isfinite(worker.pull(0)).all()
            worker.push(0, np.array([sign * largest, 1, 0], np.float32))
        worker.next_step()
        assert worker.pull(0)[0] == pytest.approx(-largest, rel=1e-3)


def among_ranks(processes, work, size=3):
    servers = processes.shards(2, "--threads", 2).servers

    def run(rank):
        transport = "tcp" if rank else "auto"
        options = {"rank": rank, "size": size, "wire": "int8", "transport": transport}
        with libworker.Ranks(servers, **options) as ranks:
            return work(ranks)

    return in_threads(*(lambda rank=rank: run(rank) for rank in range(size)))


@pytest.mark.parametrize("kind", ["all_reduce", "reduce_scatter"])
def test_sums_of_one_buffer_lose_nothing_over_time(processes, kind):
    unit, steps = lopsided(3 * 128 * 700), 100

    def work(ranks):
        data = unit * (ranks.rank + 1)
        out = np.empty(unit.size // (1 if kind == "all_reduce" else 3), np.float32)
        total = np.zeros(out.size)
        for _ in range(steps):
            getattr(ranks, kind)(data, out=out).wait()
            total += out
        return total

    totals = among_ranks(processes, work)
    assert all(np.array_equal(totals[0], total) for total in totals)
    # The first sum keeps no errors, and the last one's are still to come.
    np.testing.assert_allclose(totals[0], 6 * steps * unit[: totals[0].size], atol=2 * 6 / 127)


def test_other_numbers_in_the_same_buffer_come_to_no_harm(processes):
    def work(ranks):
        dice, data = np.random.default_rng(0), np.empty(50_000, np.float32)
        for scale in (1e20, 1e20, 1e20, 1e-10, 0, np.inf, 1):
            data[:] = given = dice.uniform(-1, 1, data.size).astype(np.float32) * np.float32(scale)
            ranks.all_reduce(data, "mean").wait()
            np.testing.assert_allclose(data, given, atol=0.04 * min(scale, 1e20))
        small = np.array([1 / 3, 1e-9], np.float32)
        ranks.all_reduce(small).wait()
        assert small.tolist() == pytest.approx([2 / 3, 2e-9], rel=1e-7)

    among_ranks(processes, work, 2)

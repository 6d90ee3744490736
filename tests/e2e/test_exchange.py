"""The guarantees of sync and async mode, through libworker and real shards."""

import threading
from functools import partial

import numpy as np
import pytest

import libworker
from harness import BUILD, in_threads
from harness.counting import join

# Full chunks, a remainder, variables that share a frame, a scalar and an empty one.
SHAPES = [(3, 5), (4200, 1031), (), (0,), (7,), (64, 64), (33,)]


def pattern(shape):
    """Differs between neighbouring elements, and is exact in bf16."""
    return (np.arange(int(np.prod(shape)), dtype=np.float32) % 4 + 1).reshape(shape)


PATTERNS = [pattern(shape) for shape in SHAPES]


def push_patterns(worker, scale):
    for variable in reversed(range(len(SHAPES))):
        worker.push(variable, np.float32(scale) * PATTERNS[variable])


def assert_multiple(worker, scale):
    for variable, unit in enumerate(PATTERNS):
        assert np.array_equal(worker.pull(variable), np.float32(scale) * unit), variable


@pytest.mark.parametrize(
    ("shards", "threads", "transports", "wire"),
    [
        (1, 1, ("auto", "auto", "auto"), "fp32"),
        (2, 1, ("tcp", "tcp", "tcp"), "fp32"),
        (3, 2, ("tcp", "auto", "tcp"), "fp32"),
        (2, 3, ("tcp", "auto", "tcp"), "bf16"),
    ],
)
def test_sync_steps_see_every_gradient_once(processes, shards, threads, transports, wire):
    servers = processes.shards(shards, "--threads", threads).servers
    steps = 5

    def train(transport):
        with join(
            servers, SHAPES, workers=3, steps=steps, transport=transport, wire=wire
        ) as worker:
            assert worker.stats.shared_shards == (shards if transport == "auto" else 0)
            expected = 0
            for token in worker.tokens():
                assert_multiple(worker, expected)
                push_patterns(worker, token.step + 2 * token.rank)
                expected -= token.step + 2
            assert expected == -20
            assert_multiple(worker, expected)

    in_threads(*(lambda t=transport: train(t) for transport in transports))


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_async_applies_every_gradient_once(processes, transport):
    servers = processes.shards(2, "--threads", 2).servers
    steps = 24

    def train():
        with join(
            servers, SHAPES, mode="async", workers=3, steps=steps, transport=transport
        ) as worker:
            tokens = []
            for token in worker.tokens():
                push_patterns(worker, token.step + 1)
                tokens.append((token.step, token.first_sample))
            assert_multiple(worker, -steps * (steps + 1) // 2)
            return tokens

    tokens = sorted(token for share in in_threads(train, train, train) for token in share)
    assert tokens == [(step, step) for step in range(steps)]


def test_a_fast_worker_never_counts_twice(processes):
    servers = processes.shards(2).servers
    fast_pushed = threading.Semaphore(0)

    def train(gradient):
        with join(servers, [(1,)], workers=2, steps=20) as worker:
            for _ in worker.tokens():
                if gradient == 3:
                    assert fast_pushed.acquire(timeout=100)
                worker.push(0, np.full(1, gradient, np.float32))
                if gradient == 1:
                    fast_pushed.release()
            return worker.pull(0)[0]

    assert in_threads(lambda: train(1), lambda: train(3)) == [-40, -40]


def test_the_mean_is_weighted_by_samples(processes):
    servers = processes.shards(1).servers
    with (
        join(servers, [(1,)], workers=2, samples=1) as light,
        join(servers, [(1,)], workers=2, samples=3) as heavy,
    ):
        slices = [(t.first_sample, t.samples) for t in (light.next_step(), heavy.next_step())]
        assert slices == [(0, 1), (1, 3)]
        light.push(0, np.float32([8]))
        heavy.push(0, np.float32([4]))
        light.next_step(), heavy.next_step()
        assert light.pull(0) == heavy.pull(0) == -5
        light.set_samples(5)
        light.push(0, np.float32([8]))
        heavy.push(0, np.float32([0]))
        light.next_step(), heavy.next_step()
        assert light.pull(0) == -10


def test_a_variable_without_a_gradient_keeps_its_value_and_state(processes):
    servers = processes.shards(2).servers
    one = np.ones(1, np.float32)

    def train():
        optimizer = libworker.SGD(lr=1, momentum=0.5)
        with join(servers, [(1,), (1,)], optimizer=optimizer, workers=2, steps=4) as worker:
            for token in worker.tokens():
                if token.rank == 0 or token.step % 2 == 0:
                    worker.push(0, one)
                if token.step in (0, 3):
                    worker.push(1, one)
            return worker.pull(0)[0], worker.pull(1)[0]

    assert in_threads(train, train) == [(-(1 + 1.5 + 1.75 + 1.875), -(1 + 1.5))] * 2


@pytest.mark.parametrize("wire", ["fp32", "bf16", "int8"])
def test_averaged_and_frozen_variables(processes, wire):
    servers = processes.shards(2).servers
    odd = np.float32(1 + 2**-20)  # not a bf16

    def train(seed):
        optimizer = libworker.SGD(lr=1, weight_decay=0.5)
        options = {"workers": 2, "steps": 2, "wire": wire, "transport": "tcp"}
        with libworker.Worker(servers, optimizer=optimizer, timeout=100, **options) as worker:
            mean = worker.declare("mean", shape=(3,), kind="averaged")
            frozen = worker.declare("frozen", np.full(5, seed * odd, np.float32), kind="frozen")
            trained = worker.declare("trained", np.full(3, odd, np.float32))
            worker.join()
            for token in worker.tokens():
                worker.push(mean, np.full(3, odd * (1 + 2 * token.rank), np.float32))
                with pytest.raises(libworker.ArgumentError, match="'frozen' is frozen"):
                    worker.push(frozen, np.zeros(5, np.float32))
            return worker.pull(mean)[0], worker.pull(frozen)[0], worker.pull(trained)[0]

    first, second = in_threads(lambda: train(1), lambda: train(2))
    assert first == second
    assert first in ((2 * odd, odd, odd), (2 * odd, 2 * odd, odd))


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_each_sample_is_given_out_once(processes, mode):
    servers = processes.shards(2).servers

    def train():
        samples = []
        with join(servers, [(1,)], mode=mode, workers=4, samples=8, total_samples=202) as worker:
            for token in worker.tokens():
                samples += range(token.first_sample, token.first_sample + token.samples)
                worker.push(0, np.ones(1, np.float32))
            assert worker.stats.job_samples == 202
        return samples

    assert sorted(s for share in in_threads(*[train] * 4) for s in share) == list(range(202))


def test_deterministic_jobs_add_in_rank_order(processes):
    gradients = np.random.default_rng(1).standard_normal((3, 4, 300_000)).astype(np.float32)
    expected = np.zeros(300_000, np.float32)
    for a, b, c, d in gradients:
        expected -= (a + b + c + d) / np.float32(4)

    def train(servers, transport):
        options = {"workers": 4, "steps": 3, "deterministic": True, "transport": transport}
        with join(servers, [(300_000,)], **options) as worker:
            for token in worker.tokens():
                worker.push(0, gradients[token.step, token.rank])
            assert np.array_equal(worker.pull(0), expected)

    for count in (1, 3):
        servers = processes.shards(count).servers
        in_threads(*(lambda s=servers, t=t: train(s, t) for t in ("tcp", "auto") * 2))


def test_max_staleness_holds_the_fast_worker(processes):
    servers = processes.shards(1).servers
    options = {"mode": "async", "workers": 2, "max_staleness": 3}
    with join(servers, [(1,)], **options) as fast, join(servers, [(1,)], **options) as slow:
        slow.next_step()
        for _ in range(3):
            fast.next_step()
            fast.push(0, np.ones(1, np.float32))
        fast.timeout = 0.3
        with pytest.raises(TimeoutError):
            fast.next_step()
        fast.timeout = 100
        slow.push(0, np.ones(1, np.float32))
        assert fast.next_step() is not None


def test_the_embedded_shard_serves_its_owner_and_guests():
    with (
        join(None, [(2,)], workers=2) as owner,
        join(owner.embedded_address, [(2,)], workers=2, transport="tcp") as guest,
    ):
        for worker, gradient in ((owner, 1), (guest, 3)):
            worker.next_step()
            worker.push(0, np.full(2, gradient, np.float32))
        for worker in (owner, guest):
            assert worker.next_step().step == 1
            assert worker.pull(0).tolist() == [-2, -2]


def test_an_observer_follows_without_being_waited_for(processes):
    servers = processes.shards(2).servers
    with (
        join(servers, SHAPES, steps=3, wire="bf16") as worker,
        join(servers, SHAPES, observer=True) as observer,
    ):
        for token in worker.tokens():
            assert token.world == 1
            push_patterns(worker, 1)
        assert all(token.step <= 3 for token in observer.tokens())
        assert_multiple(observer, -3)


def test_the_c_example_fits_its_line(processes):
    for servers in ((), (processes.shards(2).servers,)):
        assert processes.run(BUILD / "libworker/fit", *servers).stdout == "y = 3.000 x -1.000\n"


@pytest.mark.parametrize("wire", ["bf16", "int8"])
def test_a_deterministic_rounded_job_has_the_same_bits_on_every_transport(processes, wire):
    def train(rank, servers, transport):
        dice = np.random.default_rng(rank)
        options = {"wire": wire, "deterministic": True, "steps": 4, "workers": 2}
        with join(servers, shapes, transport=transport, **options) as worker:
            for _ in worker.tokens():
                for variable, shape in enumerate(shapes):
                    worker.push(variable, dice.standard_normal(shape, np.float32))
            return b"".join(worker.pull(variable).tobytes() for variable in range(len(shapes)))

    shapes, results = [(5,), (100, 300), (7,)], set()
    for count, transports in [(1, ["tcp", "tcp"]), (2, ["auto", "auto"]), (2, ["tcp", "auto"])]:
        servers = processes.shards(count).servers
        results |= {*in_threads(*(partial(train, r, servers, t) for r, t in enumerate(transports)))}
    assert len(results) == 1

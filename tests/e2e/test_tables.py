"""Tables through libworker.Worker, against a plain model in NumPy."""

import collections
import functools
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import libworker
from harness import DEADLINE_S, in_threads

KEYS = np.unique([0, 1, -1, 2**63 - 1, -(2**63), 2**32, 2**32 + 1, *range(-2000, 2000, 100)])
WIDTH = 5


def joined(servers=None, table=(), **options):
    worker = libworker.Worker(servers, timeout=DEADLINE_S, **options)
    usual = {"width": WIDTH, "optimizer": libworker.SGD(lr=1), "init_scale": 0}
    worker.declare_table("t", **{**usual, **dict(table)})
    worker.join()
    return worker


def ones(*shape):
    return np.ones((*shape, WIDTH), np.float32)


def batch(step, rank):
    random = np.random.default_rng([step, rank])
    return random.choice(KEYS, (4, 6)), random.normal(size=(4, 6, WIDTH)).astype(np.float32)


def firsts(worker, keys):
    return worker.peek_rows(0, keys)[:, 0].tolist()


def rowwise_adagrad(row, state, gradient):
    state["sum"] += np.mean(gradient**2)
    return row - 0.1 * gradient / (np.sqrt(state["sum"]) + 1e-10)


def ftrl(row, state, gradient):
    """FTRL-Proximal, with a penalty of 0.3 * abs(row) + 0.5 * row**2."""
    before, state["n"] = state["n"], state["n"] + gradient**2
    state["z"] += gradient - (np.sqrt(state["n"]) - np.sqrt(before)) / 0.1 * row
    shrunk = np.sign(state["z"]) * np.maximum(np.abs(state["z"]) - 0.3, 0)
    return -shrunk / ((1 + np.sqrt(state["n"])) / 0.1 + 2 * 0.5)


@pytest.mark.parametrize("transport", ["tcp", "auto"])
@pytest.mark.parametrize(
    ("optimizer", "rule"),
    [
        (libworker.SGD(lr=0.1), lambda row, _, gradient: row - 0.1 * gradient),
        (libworker.RowwiseAdagrad(lr=0.1), rowwise_adagrad),
        (libworker.FTRL(lr=0.1, l1=0.3, weight_decay=0.5), ftrl),
    ],
    ids=["sgd", "rowwise", "ftrl"],
)
def test_a_row_moves_by_the_weighted_mean_of_two_workers(processes, transport, optimizer, rule):
    servers, weights = processes.shards(2).servers, [1, 3]

    def train(rank):
        options = {"workers": 2, "steps": 8, "samples": weights[rank], "transport": transport}
        with joined(servers, {"optimizer": optimizer}, **options) as worker:
            for token in worker.tokens():
                keys, gradients = batch(token.step, rank)
                assert worker.pull_rows(0, keys).shape == (4, 6, WIDTH)
                worker.push_rows(0, keys[:1], gradients[:1])
                worker.push_rows(0, keys[1:], gradients[1:])
            return worker.pull_rows(0, KEYS)

    rows = {key: np.zeros(WIDTH) for key in KEYS}
    states = {key: collections.defaultdict(float) for key in KEYS}
    for step in range(8):
        means = collections.defaultdict(float)
        for rank, weight in enumerate(weights):
            keys, gradients = batch(step, rank)
            for key, gradient in zip(keys.flat, gradients.reshape(-1, WIDTH), strict=True):
                means[key] += gradient.astype(float) * weight / 4
        rows.update({key: rule(rows[key], states[key], mean) for key, mean in means.items()})
    first, second = in_threads(lambda: train(0), lambda: train(1))
    assert np.array_equal(first, second)
    np.testing.assert_allclose(first, list(rows.values()), atol=2e-6)


def test_a_new_row_depends_only_on_the_seed_the_name_and_the_key(processes):
    def rows(servers, seed):
        with joined(servers, {"init_scale": 0.5, "seed": seed}) as worker:
            worker.next_step()
            peeked = worker.peek_rows(0, KEYS)
            assert np.array_equal(worker.pull_rows(0, KEYS[::-1])[::-1], peeked)
            return peeked

    alone = rows(None, 2**64 - 1)
    assert 0.45 < np.abs(alone).max() <= 0.5 and len(np.unique(alone)) == alone.size
    assert np.array_equal(rows(processes.shards(3).servers, 2**64 - 1), alone)
    assert not np.isin(rows(None, 1), alone).any()


def test_keys_of_any_integer_type_shape_and_order_are_taken():
    with joined() as worker:
        worker.next_step()
        worker.set_rows(0, [-1, 7, 7], np.float32([1, 9, 2])[:, None] * ones(3))
        for keys in (np.int8([-1, 7]), np.uint64([2**64 - 1, 7]), np.array([7, 0, -1])[::-2]):
            assert firsts(worker, keys) == [1, 2]
        assert worker.pull_rows(0, np.int64(7)).tolist() == [2] * WIDTH
        assert worker.pull_rows(0, []).shape == (0, WIDTH)
        out = ones(2, 1)
        assert worker.pull_rows(0, [[7], [8]], out) is out
        assert out[:, 0, 0].tolist() == [2, 0]


def test_bags_are_weighted_sums():
    with joined() as worker:
        worker.next_step()
        worker.set_rows(0, [1, 2], np.float32([1, 10])[:, None] * ones(2))
        keys, offsets, weights = [1, 2, 2, 1], [0, 3, 3], np.float32([1, 2, 3, 4])
        assert worker.pull_bags(0, keys, offsets)[:, 0].tolist() == [21, 0, 1]
        assert worker.pull_bags(0, keys, offsets, weights=weights)[:, 0].tolist() == [51, 0, 4]
        assert worker.pull_bags(0, [[1, 1], [1, 2]])[:, 0].tolist() == [2, 11]
        gradients = np.float32([1, 100, 2])[:, None] * ones(3)
        worker.push_bags(0, keys, offsets, gradients, weights=weights)
        worker.next_step()
        assert firsts(worker, [1, 2]) == [1 - 9, 10 - 5]


@pytest.mark.parametrize("options", [{}, {"transport": "tcp"}, {"wire": "bf16"}], ids=str)
def test_prefetching_changes_no_bit(processes, options):
    servers = processes.shards(2).servers

    def train(ahead):
        job = {"job": str(ahead), "workers": 2, "steps": 12, "deterministic": True, **options}
        table, seen = {"optimizer": libworker.Adagrad(lr=0.1), "init_scale": 1}, []
        with joined(servers, table, **job) as worker:
            for token in worker.tokens():
                keys, gradients = batch(token.step, token.rank)
                if ahead is not None:  # in step 5 for keys that never come
                    worker.prefetch_rows(
                        0, batch(token.step + ahead, token.rank)[0] + (token.step == 5), ahead
                    )
                seen.append(worker.pull_rows(0, keys))
                worker.push_rows(0, keys, gradients + seen[-1])
        return np.array(seen).tobytes()

    plain, now, early = (
        set(in_threads(*[functools.partial(train, ahead)] * 2)) for ahead in (None, 0, 1)
    )
    assert plain == now == early


def test_in_async_mode_each_gradient_counts_once(processes):
    servers = processes.shards(2).servers

    def train(rank):
        with joined(servers, mode="async", workers=2, steps=60) as worker:
            steps = 0
            for _ in worker.tokens():
                worker.prefetch_rows(0, [rank, -5])
                worker.pull_rows(0, [rank, -5])
                worker.push_rows(0, [rank, -5], ones(2))
                steps += 1
            return steps, firsts(worker, [rank, -5])

    for steps, rows in in_threads(lambda: train(0), lambda: train(1)):
        assert rows == [-steps, -60]


def test_the_bf16_wire_rounds_what_travels_and_not_what_is_kept(processes):
    with joined(processes.shards(2).servers, wire="bf16", transport="tcp", steps=5) as worker:
        seen = []
        for token in worker.tokens():
            seen.append(worker.pull_rows(0, [3])[0, 0])
            worker.push_rows(0, [3], ones(1) * (2**-11 if token.step else 1))
        assert seen == [0, -1, -1, -1, -1]
        assert firsts(worker, [3]) == [-1 - 2**-9]


def test_a_row_is_admitted_by_its_third_gradient():
    with joined(table={"admit_after": 3}) as worker:
        seen = []
        for _ in range(5):
            worker.next_step()
            seen.append(worker.pull_rows(0, [9, 9])[0, 0])
            worker.push_rows(0, [9, 9], ones(2))
        assert seen == [0, 0, 0, -2, -4]


def test_a_row_without_gradients_goes_by_age():
    with joined(table={"max_age": 3}) as worker:
        seen = []
        for step in range(6):
            worker.next_step()
            seen.append(worker.pull_rows(0, [1, 2])[:, 0].tolist())
            keys = [2] if step else [1, 2]
            worker.push_rows(0, keys, ones(len(keys)))
        assert seen == [[0, 0], [-1, -1], [-1, -2], [-1, -3], [0, -4], [0, -5]]


def test_beyond_max_rows_the_least_used_go(processes):
    with joined(processes.shards(2).servers, {"max_rows": 1000}, steps=20) as worker:
        for token in worker.tokens():
            keys = np.r_[-50:0, 500 * token.step : 500 * (token.step + 1)]
            worker.push_rows(0, keys, ones(550))
        assert firsts(worker, np.r_[-50:0]) == [-20] * 50
        assert 500 < np.count_nonzero(firsts(worker, np.r_[:10000])) <= 950


def test_a_full_shard_refuses_new_rows_and_keeps_the_others(processes):
    servers = processes.shards(1, "--max-memory", "64M", "--checkpoint-dir", "none").servers
    gradients = np.ones((4000, 256), np.float32)
    with joined(servers, {"width": 256}) as worker:

        def fill():
            for token in worker.tokens():
                keys = np.arange(4000) + 4000 * token.step
                worker.pull_rows(0, keys)
                worker.push_rows(0, keys, gradients)
                assert token.step < 40

        with pytest.raises(libworker.FullError, match="--max-memory") as full:
            fill()
        assert np.array_equal(full.value.rows, 0 * gradients)
        worker.push_rows(0, np.arange(4000), gradients)
        worker.next_step()
        assert firsts(worker, np.arange(8000)) == [-2] * 4000 + [-1] * 4000


def test_a_loop_that_never_pulls_hears_of_refused_rows_even_in_its_last_step(processes, caplog):
    shards = processes.shards(1, "--max-memory", "20M", "--checkpoint-dir", "none")
    with joined(shards.servers, {"width": 256}, steps=1) as worker:
        for _ in worker.tokens():
            worker.push_rows(0, np.arange(4000), np.ones((4000, 256), np.float32))
    assert caplog.text.count(f"{shards.servers} is full: it refuses new rows") == 1
    shards[0].wait_for("this shard is full")


def test_each_table_has_a_group_among_those_of_the_variables():
    with libworker.Worker(timeout=DEADLINE_S, steps=1) as worker:
        table = worker.declare_table("t", WIDTH, init_scale=0)
        variable = worker.declare("v", shape=[2])
        worker.set_group(variable, worker.add_optimizer(libworker.Adam()))
        worker.join()
        for _ in worker.tokens():
            worker.set_learning_rate(4, worker.table_group(table))
            worker.push_rows(table, [1], ones(1))
        assert firsts(worker, [1]) == [-4]
        assert set(worker.get_state(variable).arrays) == {"exp_avg", "exp_avg_sq"}


def test_an_observer_reads_while_the_job_trains(processes):
    servers = processes.shards(2).servers
    with joined(servers) as worker, joined(servers, observer=True) as observer:
        worker.next_step()
        for step in range(1, 4):
            worker.push_rows(0, KEYS, ones(len(KEYS)))
            worker.next_step()
            worker.pull_rows(0, KEYS)
            assert firsts(observer, KEYS) == [-step] * len(KEYS)
        with pytest.raises(libworker.OrderError, match="observer"):
            observer.push_rows(0, [1], ones(1))


def test_mistakes_are_named_and_leave_the_worker_unharmed():
    with libworker.Worker(timeout=DEADLINE_S) as worker:
        for options, sentence in [
            ({"width": 0}, "width from 1 to"),
            ({"width": 2, "optimizer": libworker.SGD(momentum=0.9)}, "SGD without momentum"),
            ({"width": 2, "max_age": -1}, "max_age must be from 0"),
            ({"width": 2, "optimizer": "adagrad"}, "RowwiseAdagrad or FTRL"),
        ]:
            with pytest.raises((TypeError, libworker.ArgumentError), match=sentence):
                worker.declare_table("t", **options)
        worker.declare_table("t", WIDTH, optimizer=libworker.SGD(lr=1), init_scale=0)
        with pytest.raises(libworker.OrderError, match="lw_join"):
            worker.pull_rows(0, [1])
        worker.join()
        worker.next_step()
        for call, sentence in [
            (lambda: worker.pull_rows(1, [1]), "no table 1"),
            (lambda: worker.pull_rows(0, np.ones(2)), "keys of table 't' must be integers"),
            (lambda: worker.pull_rows(0, [2**64]), "integers of up to 64 bits"),
            (lambda: worker.pull_rows(0, [1], ones(2)), r"shape \(1, 5\), not \(2, 5\)"),
            (lambda: worker.pull_rows(0, [1, 2], ones(4)[::2]), "C-contiguous"),
            (lambda: worker.push_rows(0, [1], np.ones((1, WIDTH))), "float32, not float64"),
            (lambda: worker.push_rows(0, [[1]], ones(1)), r"shape \(1, 1, 5\)"),
            (lambda: worker.set_rows(0, [1], ones(1) * np.nan), "not finite"),
            (lambda: worker.prefetch_rows(0, [1], 2), "0 or 1 steps"),
            (lambda: worker.pull_bags(0, [1, 2]), "and no offsets"),
            (lambda: worker.pull_bags(0, [1, 2], [0, 3]), "offsets must start at 0"),
            (lambda: worker.pull_bags(0, [1], [0], weights=ones()), "weights of table 't'"),
            (lambda: worker.push_bags(0, [1], [0], ones(2)), r"shape \(1, 5\)"),
        ]:
            with pytest.raises((TypeError, libworker.ArgumentError), match=sentence):
                call()
        worker.push_rows(0, [1], ones(1))
        worker.next_step()
        assert firsts(worker, [1]) == [-1]
        with pytest.raises(libworker.OrderError, match="step 0"):
            worker.set_rows(0, [1], ones(1))


@pytest.mark.parametrize(("steps", "finishes"), [(3, True), (0, True), (3, False), (9, False)])
def test_an_embedded_shard_leaves_its_rows_and_says_where(processes, caplog, steps, finishes):
    worker = joined(steps=steps)
    for _ in range(3):
        worker.next_step()
        worker.push_rows(0, [7], ones(1))
    worker.next_step()
    worker.peek_rows(0, [7])
    if finishes:
        worker.finish()
    worker.close()
    (folder,) = re.findall(r"may prune.*psctl export FILE --from (\S+)", caplog.text)
    processes.run("psctl", "export", "out", "--from", folder)
    saved = load_file(processes.folder / "out")
    assert (saved["t.keys"].tolist(), saved["t.rows"].tolist()) == ([7], [[-3] * WIDTH])


def test_an_embedded_shard_with_nowhere_to_save_says_so_before_training(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(libworker.Error, match="set XDG_STATE_HOME"):
        joined()

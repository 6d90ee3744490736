"""Workers that come, go, die, freeze and send what they should not."""

import logging
import signal

import numpy as np
import pytest

import libworker
from harness import counting, in_threads, psctl, wait_until
from harness.counting import count, join, push_ones, values


def count_until_world(worker, world):
    """Every step before that must count exactly once, whoever else took part."""
    for token in worker.tokens():
        assert values(worker) == {-token.step}
        push_ones(worker)
        if token.world == world:
            return token
    raise AssertionError("the job ended")


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_a_killed_worker_is_dropped_at_once(processes, transport):
    shards = processes.shards(2, "--timeout", 3600)
    with join(shards.servers, transport=transport) as survivor:
        victim = counting.start(processes, shards.servers, transport=transport)
        count_until_world(survivor, 2)
        victim.kill()
        count_until_world(survivor, 1)
        count_until_world(survivor, 1)
        assert survivor.stats.joins == 1
    shards[0].wait_for(rf"worker 2 \(.* pid {victim.pid}\) is evicted")


def test_a_frozen_worker_is_named_then_evicted_and_comes_back(processes, caplog):
    caplog.set_level(logging.INFO)
    # Only shard 1 loses patience, so shard 0 must hear of it from the other worker.
    patient = processes.start("psd", "--shard", "0/2", "--listen", "127.0.0.1:0", "--timeout", 3600)
    hasty = processes.start("psd", "--shard", "1/2", "--listen", "127.0.0.1:0", "--timeout", 8)
    servers = ",".join(shard.wait_for(r"listening on (\S+)")[1] for shard in (patient, hasty))
    with join(servers) as survivor:
        sleeper = counting.start(processes, servers)
        count_until_world(survivor, 2)
        sleeper.wait_for("world 2")  # or its return would be its first join
        sleeper.freeze()

        def awaited():
            workers = psctl.status(processes, servers)["workers"]
            return [w["id"] for w in workers if w["awaited"] and w["silent_seconds"] >= 1]

        _, names = in_threads(
            lambda: count_until_world(survivor, 1), lambda: wait_until(awaited, "a name")
        )
        assert names == [2]
        assert f"pid {sleeper.pid}), silent for" in caplog.text
        hasty.wait_for(r"waiting for worker 2 .* silent for")
        hasty.wait_for(r"worker 2 .* is evicted: it was silent for 8 s")
        patient.wait_for(r"worker 2 .* is evicted: another shard lost it")
        sleeper.thaw()
        count_until_world(survivor, 2)
        count_until_world(survivor, 2)
        sleeper.wait_for(r"back in the job at step \d+, as worker 3")
        assert survivor.stats.joins == 1


def test_a_step_longer_than_the_timeout_is_no_fault(processes):
    shards = processes.shards(2, "--timeout", 2)
    workers = [
        counting.start(processes, shards.servers, workers=2, steps=1, step_s=step_s)
        for step_s in (0, 4.5)
    ]
    for worker in workers:
        assert worker.wait().stdout == "step 0 world 2 join 1\ndone [-1.0]\n"
    assert "is evicted" not in shards[0].stderr + shards[1].stderr


def test_a_joiner_gets_the_current_values_and_the_next_roster(processes):
    servers = processes.shards(2).servers
    with join(servers) as first:
        count(first, 3)
        assert first.next_step().step == 3
        with join(servers, fill=99) as second:
            assert values(second) == {-3}
            push_ones(first)
            tokens = [first.next_step(), second.next_step()]
            assert [(t.step, t.rank, t.world) for t in tokens] == [(4, 0, 2), (4, 1, 2)]
            assert values(second) == {-4}


def test_an_unused_slice_is_given_out_again(processes):
    servers = processes.shards(1).servers
    with join(servers, workers=2, samples=10) as stays:
        with join(servers, workers=2, samples=10) as leaves:
            assert (stays.next_step().first_sample, leaves.next_step().first_sample) == (0, 10)
        push_ones(stays)
        firsts = []
        for _ in range(2):
            firsts.append(stays.next_step().first_sample)
            push_ones(stays)
        assert firsts == [10, 20]


def test_a_backup_worker_is_dropped_and_told_of_the_end(processes):
    shards = processes.shards(2, "--exit-when-done")
    options = {"workers": 2, "aggregate": 1, "steps": 5}
    with join(shards.servers, **options) as fast, join(shards.servers, **options) as slow:
        slow.next_step()
        assert values(slow) == {0}
        count(fast, 5)
        assert fast.next_step() is None
        shards[0].wait_for("has ended")  # until then the queue still gives out the last step
        push_ones(slow)
        assert slow.next_step() is None
        assert values(fast) == values(slow) == {-5}
        assert slow.stats.late_steps == 1
    for shard in shards:
        shard.wait()


def test_two_go_on_when_two_of_four_finish_early(processes):
    servers = processes.shards(2).servers

    def train(tokens):
        with join(servers, workers=4, aggregate=3, steps=30) as worker:
            for _ in range(tokens):
                if worker.next_step() is None:
                    return values(worker)
                push_ones(worker)
        return None

    results = in_threads(*(lambda n=n: train(n) for n in (2, 3, 99, 99)))
    assert results == [None, None, {-30}, {-30}]


@pytest.mark.parametrize("transport", ["tcp", "auto"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_is_an_abstention(processes, caplog, transport, poison):
    servers = processes.shards(1).servers
    options = {"shapes": [(3,)], "workers": 2, "transport": transport}
    with join(servers, **options) as bad, join(servers, **options) as good:
        bad.next_step(), good.next_step()
        bad.push(0, np.float32([4, poison, 4]))
        good.push(0, np.float32([2, 2, 2]))
        bad.next_step(), good.next_step()
        assert values(bad, 1) == values(good, 1) == {-2}
        assert (bad.stats.rejected_steps, good.stats.rejected_steps) == (1, 0)
        assert psctl.status(processes, servers)["non_finite_steps"] == 1
    assert "the gradient of 'v0' in step 0 is not finite" in caplog.text


def test_the_longest_serving_worker_sets_the_rate(processes):
    shards = processes.shards(1)
    with join(shards.servers, workers=2) as old, join(shards.servers, workers=2) as new:
        old.set_learning_rate(0.5)
        for worker in (new, old):
            count(worker, 1)
        old.next_step()
        assert values(old) == {-0.5}
    shards[0].wait_for(r"has learning rate .* the older worker's is used")


def test_a_worker_cut_off_from_one_shard_leaves_both_and_returns(processes, network):
    near, far, home, island = network.hosts(4)
    shards = processes.shards(2, "--timeout", 2, hosts=[near, far])
    steady = counting.start(processes, shards.servers, home, workers=2)
    cut = counting.start(processes, shards.servers, island, workers=2)
    steady.wait_for("world 2")
    island.shell(f"ip route add blackhole {far.address}")
    steady.wait_for("world 1")
    cut.wait_for(r"lost shard \d at .*; joining again")
    island.shell(f"ip route del blackhole {far.address}")
    cut.wait_for("world 2 join [2-9]")
    processes.run("psctl", "stop", "--ps", shards.servers, host=home)
    ends = [worker.wait().stdout.splitlines()[-1] for worker in (steady, cut)]
    steps = int(shards[0].wait_for(r"ended after (\d+) steps")[1])
    assert ends == [f"done [{-steps:.1f}]"] * 2


def test_a_worker_that_stops_reading_stalls_nobody_in_async_mode(processes):
    shards = processes.shards(1, "--timeout", 3600)
    options = {"shapes": [(4_000_000,)], "mode": "async", "transport": "tcp"}
    stuck = counting.start(processes, shards.servers, step_s=0, **options)
    stuck.wait_for("step", count=3)
    stuck.freeze()
    with join(shards.servers, **options) as worker:
        sizes = []
        for _ in range(12):
            worker.next_step()
            push_ones(worker, 1)
            sizes.append(shards[0].memory_bytes("RssAnon"))
        assert sizes[-1] - sizes[2] < 3 << 20
    stuck.thaw()
    processes.run("psctl", "stop", "--ps", shards.servers)
    steps = int(shards[0].wait_for(r"ended after (\d+) steps")[1])
    assert stuck.wait().stdout.splitlines()[-1] == f"done [{-steps:.1f}]"


def test_a_gradient_written_while_a_shard_is_lost_stays_as_written(processes):
    shards = processes.shards(1, "--timeout", 3600)
    with join(shards.servers, [(3,), (4_000_000,)]) as worker:
        worker.next_step()
        worker.wait(0), worker.wait(1)
        shards[0].freeze()
        worker.push(0, np.ones(3, np.float32))  # stays in flight, so the arenas must move
        one_a_page, sweeps = worker.gradient(1)[::1024], 0
        shards[0].send(signal.SIGKILL)
        while not worker.stale:  # which waits for the move, so it is seldom asked
            for _ in range(500):
                one_a_page += 1
            sweeps += 500
        assert set(one_a_page) == {sweeps}
        shards.restart(0)
        worker.next_step()
        worker.wait(1)
        assert set(one_a_page) == {sweeps}


def test_nothing_of_a_broken_step_counts_from_where_it_broke(processes):
    shapes = [(7,), (2_000_000,), (5,)]
    shards = processes.shards(2)
    with join(shards.servers, shapes) as worker:
        worker.next_step()
        for variable in (2, 1, 0):
            gradient = np.ones(shapes[variable], np.float32)
            gradient[-1] = np.nan if variable == 1 else 1
            worker.push(variable, gradient)
        worker.next_step()
        assert [set(np.unique(worker.pull(v))) for v in range(3)] == [{0}, {0}, {-1}]
        worker.drop_step()
        push_ones(worker)
        count(worker, 1)
        worker.next_step()
        assert [set(np.unique(worker.pull(v))) for v in range(3)] == [{-1}, {-1}, {-2}]
        assert worker.stats.rejected_steps == 2
        assert psctl.status(processes, shards.servers)["non_finite_steps"] == 2


@pytest.mark.parametrize(("steps", "broken"), [(0, 50), (30, 10)])
def test_a_worker_that_stays_broken_ends_with_an_error(processes, steps, broken):
    def run():
        for token in worker.tokens():
            if token.step not in (9, 19):
                worker.push(0, np.full(5, np.inf, np.float32))
            else:
                push_ones(worker)

    shards = processes.shards(1)
    worker = join(shards.servers, steps=steps)
    with pytest.raises(
        libworker.BrokenError, match=f"last {broken} steps.*lower the learning rate"
    ):
        run()
    wait_until(lambda: not psctl.status(processes, shards.servers)["workers"], "it to leave")


def test_a_loop_of_its_own_length_cannot_finish_broken(processes):
    worker = join(processes.shards(1).servers)
    for _ in range(10):
        worker.next_step()
        worker.drop_step()
    with pytest.raises(libworker.BrokenError, match="last 10 steps"):
        worker.finish()

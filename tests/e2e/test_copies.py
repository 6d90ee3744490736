"""Sets with copies, in real processes: take-overs, moves and partitions."""

import contextlib
import json
import shutil
import signal
import threading

import numpy as np
import pytest

import libworker
from harness import Processes, counting, digesting, in_threads, psctl, tallying, wait_until
from harness.sets import COPIES, add_shard, await_repair

HASTY = (*COPIES, "--timeout", 2)


@pytest.fixture(scope="module")
def quiet_digest(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("quiet")) as processes:
        shards = processes.shards(1, "--checkpoint-dir", "none")
        return digesting.Job(processes, shards.servers).finish()


@pytest.mark.parametrize(("first", "transport"), [(0, "auto"), (1, "tcp"), (2, "auto")])
def test_two_shards_in_turn_are_killed_and_no_bit_changes(
    processes, quiet_digest, first, transport
):
    shards = processes.shards(3, *COPIES, "--checkpoint-dir", "c{shard}")
    job = digesting.Job(processes, shards.servers, transport=transport)
    alive = [0, 1, 2]
    for victim in (first, (first + 1) % 3):
        shards[victim].kill()
        shutil.rmtree(processes.folder / f"c{victim}")
        alive.remove(victim)
        job.goes_on()
        await_repair(processes, [shards.addresses[index] for index in alive])
    assert job.finish() == quiet_digest
    assert all(worker.stderr.count("no step is lost") == 2 for worker in job.workers)


def test_a_frozen_shard_is_replaced_and_then_joins_again(processes, quiet_digest):
    shards = processes.shards(3, *HASTY)
    job = digesting.Job(processes, shards.servers)
    shards[0].freeze()
    job.workers[0].wait_for("has taken over shard 0")
    job.goes_on()
    shards[0].thaw()
    shards[0].wait_for("the set has gone on without this shard")
    await_repair(processes, shards.addresses[::-1])
    assert job.finish() == quiet_digest


def test_a_set_grows_and_shrinks_to_none_of_its_first_shards(processes, quiet_digest):
    shards = processes.shards(2, *COPIES)
    job = digesting.Job(processes, shards.servers)
    added = [add_shard(processes, sponsor, "--threads", 2)[1] for sponsor in shards.addresses]
    await_repair(processes, shards.addresses + added)
    for shard in shards:
        shard.send(signal.SIGTERM)
    assert all("this shard is drained" in shard.wait().stderr for shard in shards)
    await_repair(processes, added)
    assert job.finish() == quiet_digest
    assert not any("is evicted" in shard.stderr for shard in shards)


def test_a_worker_that_knows_one_member_finds_the_job(processes):
    shards = processes.shards(3, *COPIES)
    first = tallying.start(processes, shards.servers)
    first.wait_for("^step 2 ")
    shards[0].kill()
    with tallying.join(shards.addresses[2]) as second:
        step = second.next_step().step
        assert (second.peek_rows(0, tallying.KEYS) == tallying.rows_at(step)).all()


def test_a_part_that_loses_both_copies_comes_back_from_a_checkpoint(processes):
    shards = processes.shards(3, *COPIES, "--checkpoint-dir", "c{shard}")
    worker = tallying.start(processes, shards.servers)
    worker.wait_for("^step 2 ")
    saved = processes.run("psctl", "checkpoint", "--ps", shards.servers).wait_for(r"step (\d+)")
    for index in (0, 1):
        shards[index].freeze()
    for index in (0, 1):
        shards[index].kill()
    shutil.rmtree(processes.folder / "c0")
    for index in (0, 1):
        shards.restart(index)
    rolled = worker.wait_for(r"rolls back to the checkpoint of step (\d+)")
    assert int(rolled[1]) >= int(saved[1])
    assert tallying.step_of(tallying.export(processes, "--ps", shards.servers)) >= int(saved[1])


def test_of_two_halves_one_goes_on_and_the_other_says_why_not(processes, network):
    hosts = network.pair()
    shards = processes.shards(2, *HASTY, hosts=hosts)
    workers = [counting.start(processes, shards.servers, host=host, workers=2) for host in hosts]
    for worker in workers:
        worker.wait_for("^step 2 ")
    hosts[0].cut()
    workers[0].wait_for(r"^step \d+ world 1 ", count=3)
    shards[1].wait_for(f"no majority.*psctl drain --lost {shards.addresses[0]}")
    workers[1].wait_for("no majority")
    assert " world 1 " not in workers[1].stdout
    hosts[0].mend()
    await_repair(processes, shards.addresses, hosts[0])
    workers[1].wait_for("back in the job")


def test_a_worker_beside_a_copy_takes_its_values_from_there(processes, network):
    hosts, steps, size = network.pair(), 20, 1 << 20
    shards = processes.shards(2, *COPIES, "--checkpoint-dir", "none", hosts=hosts)
    options = {"shapes": [(size,)], "workers": 2, "steps": steps, "step_s": 0}
    workers = [counting.start(processes, shards.servers, host=host, **options) for host in hosts]
    for worker in workers:
        worker.wait()
    # Half of the gradients and half of the sums, where the values too would make it three halves.
    assert all(host.sent_bytes() < 1.2 * steps * size * 4 for host in hosts)


@pytest.mark.parametrize("copies", [1, 2])
def test_the_checkpoint_of_an_ended_job_outlives_the_shards_that_wrote_it(processes, copies):
    shards = processes.shards(3, "--copies", copies, "--checkpoint-dir", "c{shard}")
    tallying.tally_to(shards.servers, 4)
    for index in (0, 1):
        processes.run("psctl", "drain", shards.addresses[index])
        shards[index].wait()
    assert tallying.step_of(tallying.export(processes, "--from", "c2")) == 4


RECOPIED = "checkpoint files are on a second disk again"


@pytest.mark.parametrize("first", [0, 1, 2])
def test_the_checkpoint_of_an_ended_job_outlives_two_disks_in_turn(processes, first):
    shards = processes.shards(3, *COPIES, "--checkpoint-dir", "c{shard}")
    tallying.tally_to(shards.servers, 4)
    shards[first].kill()
    for index in {0, 1, 2} - {first}:
        shards[index].wait_for(RECOPIED)
    for index in {0, 1, 2} - {first}:
        assert tallying.step_of(tallying.export(processes, "--from", f"c{index}")) == 4


def train_large(servers, steps, **options):
    """Its files take long enough to meet each other. Returns the first step."""
    gradient = np.ones(8_000_000, np.float32)
    with libworker.Worker(servers, timeout=100, steps=steps, **options) as worker:
        worker.declare("v", shape=gradient.shape)
        worker.join()
        seen = []
        for token in worker.tokens():
            worker.push(0, gradient)
            seen.append(token.step)
        return seen[0]


def test_holders_of_one_file_do_not_hinder_each_other(processes):
    shards = processes.shards(5, *COPIES, "--checkpoint-dir", "c{shard}")
    train_large(shards.servers, 2)
    shards[4].kill()
    for index in range(4):
        shards[index].wait_for(RECOPIED)
    assert not any("cannot write" in shard.stderr for shard in shards)


def test_a_file_on_its_way_does_not_bring_back_a_run_that_was_set_aside(processes):
    shards = processes.shards(1, *COPIES, "--checkpoint-dir", "c0")
    train_large(shards.servers, 3)
    add_shard(processes, shards.servers, "--checkpoint-dir", "c1")
    wait_until(lambda: any(processes.folder.glob("c1/step-*3*")), "a file", pause_s=0.001)
    assert train_large(shards.servers, 2, restart=True) == 0
    assert train_large(shards.servers, 3) == 2


def test_a_member_with_an_earlier_run_does_not_spread_it(processes):
    earlier = processes.shards(1, "--checkpoint-dir", "stale")
    tallying.tally_to(earlier.servers, 9)
    earlier[0].kill()
    shards = processes.shards(2, *COPIES, "--checkpoint-dir", "c{shard}")
    tallying.tally_to(shards.servers, 4)
    stale, _ = add_shard(processes, shards.addresses[0], "--checkpoint-dir", "stale")
    stale.wait_for("one of a set of 3")
    shards[1].kill()
    stale.wait_for("has another run of that job")
    assert tallying.step_of(tallying.export(processes, "--from", "c0")) == 4


def test_a_file_that_is_gone_holds_up_no_other(processes):
    shards = processes.shards(1, *COPIES, "--checkpoint-dir", "c0")
    for steps in (2, 4):
        tallying.tally_to(shards.servers, steps)
    for newest in processes.folder.glob("c0/step-000000004*.safetensors"):
        newest.unlink()
    add_shard(processes, shards.servers, "--checkpoint-dir", "c1")
    wait_until(lambda: any(processes.folder.glob("c1/step-000000002*.safetensors")), "the older")
    failure = "psd: (.*)a checkpoint .* could not be passed on.*trying again later"
    assert [shards[0].wait_for(failure, count)[1] for count in (1, 2)] == ["", "warning: "]


def test_a_shard_that_was_alone_gives_its_checkpoint_to_the_first_that_joins(processes):
    shards = processes.shards(1, *COPIES, "--checkpoint-dir", "c0")
    tallying.tally_to(shards.servers, 4)
    add_shard(processes, shards.servers, "--checkpoint-dir", "c1")
    shards[0].wait_for(RECOPIED)
    assert tallying.step_of(tallying.export(processes, "--from", "c1")) == 4


@pytest.mark.parametrize("copies", [1, 2])
def test_a_set_that_has_grown_resumes_with_the_same_commands(processes, copies):
    flags = ("--copies", copies, "--threads", 1, "--checkpoint-dir")
    shards = processes.shards(2, *flags, "c{shard}")

    def add_three():
        return [add_shard(processes, shards.addresses[0], *flags, f"c{n}") for n in (2, 3, 4)]

    worker = tallying.start(processes, shards.servers)
    worker.wait_for("^step 2 ")
    added = add_three()
    shards[0].wait_for("has joined the set", count=3)
    added[2][0].wait_for("worker 1 .* joined")
    saved = processes.run("psctl", "checkpoint", "--ps", shards.servers).wait_for(r"step (\d+)")
    everything = [worker, *shards, *(shard for shard, _ in added)]
    for process in everything:
        process.freeze()
    for process in everything:
        process.kill()
    for index in (0, 1):
        shards.restart(index)
    for shard, _ in add_three():
        shard.wait_for("its shards have not met yet")
    with tallying.join(shards.servers) as resumed:
        assert resumed.next_step().step >= int(saved[1])


def test_a_shard_is_not_drained_or_let_in_at_the_cost_of_a_checkpoint(processes):
    shards = processes.shards(2, "--checkpoint-dir", "c{shard}")
    tallying.tally_to(shards.servers, 4)
    added, _ = add_shard(processes, shards.addresses[0])
    added.wait_for("give it a --checkpoint-dir like the others")
    shutil.rmtree(processes.folder / "c1")
    (processes.folder / "c1").touch()
    refused = processes.run("psctl", "drain", shards.addresses[0], expect=1)
    assert "could not be passed on" in refused.stderr
    assert shards[0].status is None


def test_a_set_without_the_memory_for_a_move_copies_its_parts_where_they_are(processes):
    shards = processes.shards(3, *COPIES, "--max-memory", "22M", "--checkpoint-dir", "none")
    worker = counting.start(processes, shards.servers, shapes=[(1_500_000,)])
    worker.wait_for("^step 2 ")
    shards[0].kill()
    shards[1].wait_for("no room for another")

    def has_all_copies():
        status = processes.run("psctl", "status", "--json", "--ps", shards.addresses[1]).stdout
        return json.loads(status)["set"]["jobs"][0]["single_parts"] == 0

    wait_until(has_all_copies, "the copies", pause_s=0.05)
    worker.wait_for("^step ", count=worker.stdout.count("\n") + 3)
    shards[1].kill()
    worker.wait_for("no step is lost", count=3)
    worker.wait_for("^step ", count=worker.stdout.count("\n") + 3)
    assert " join 2" not in worker.stdout


def test_copies_give_way_before_a_row_is_refused(processes):
    shards = processes.shards(3, *COPIES, "--max-memory", "28M", "--checkpoint-dir", "none")
    keys, at = np.arange(44_000) * 7919, 0
    with libworker.Worker(shards.servers, optimizer=libworker.SGD(lr=1), timeout=100) as worker:
        worker.declare_table("t", 64, optimizer=libworker.SGD(lr=1), init_scale=0)
        worker.join()

        def push(count):
            nonlocal at
            worker.next_step()
            new = keys[at : at + count]
            worker.push_rows(0, new, np.ones((len(new), 64), np.float32))
            at += len(new)
            return "does not fit" in shards[0].stderr

        for _ in range(4):
            push(8000)
        shards[2].kill()
        wait_until(lambda: push(50), "a move to fail")
        for _ in range(40):
            push(200)
        worker.next_step()
        assert (worker.peek_rows(0, keys[:at]) == -1).all()


@pytest.mark.parametrize("pusher", ["default", "other"])
def test_a_copy_gives_way_to_one_large_step_of_any_job(processes, pusher):
    """Of 9 MB or so for rows, a part takes 3 and a copy as much. Then 5 more come at once."""
    shards = processes.shards(2, *COPIES, "--max-memory", "28M", "--checkpoint-dir", "none")
    keys = np.arange(48_000) * 7919

    def join(job):
        worker = libworker.Worker(shards.servers, job=job, timeout=100)
        worker.declare_table("t", 64, optimizer=libworker.SGD(lr=1), init_scale=0)
        worker.join()
        worker.next_step()
        return stack.enter_context(worker)

    def push(worker, some):
        worker.push_rows(0, some, np.ones((len(some), 64), np.float32))
        worker.next_step()
        assert (worker.peek_rows(0, some) == -1).all()

    with contextlib.ExitStack() as stack:
        first = join("default")
        second = first if pusher == "default" else join(pusher)
        push(first, keys[:18_000])
        await_repair(processes, shards.addresses)
        push(second, keys[18_000:])
        wait_until(
            lambda: any("does not fit" in shard.stderr for shard in shards), "a copy to give way"
        )
        assert (first.peek_rows(0, keys[:18_000]) == -1).all()


def test_so_does_the_copy_of_a_job_without_tables(processes):
    """It leaves 53 MB for rows with its copy, and 77 without. They take 66."""
    shards = processes.shards(2, *COPIES, "--max-memory", "120M", "--checkpoint-dir", "none")
    dense = counting.start(processes, shards.servers, shapes=[(2_000_000,)])
    dense.wait_for("^step 2 ")
    await_repair(processes, shards.addresses)
    with libworker.Worker(shards.servers, job="rows", timeout=100) as worker:
        worker.declare_table("t", 64, optimizer=libworker.SGD(lr=1), init_scale=0)
        worker.join()
        for keys in np.arange(480_000).reshape(48, -1):
            worker.next_step()
            worker.pull_rows(0, keys)
            worker.push_rows(0, keys[:1], np.ones((1, 64), np.float32))
        shards[0].wait_for("a copy does not fit beside its tables' rows")
    dense.wait_for("^step ", count=dense.stdout.count("\n") + 3)


def test_rows_on_disk_are_taken_over_and_copied_again(processes):
    flags = ("--max-memory", "40M", "--table-dir", "cold", "--checkpoint-dir", "none")
    shards = processes.shards(3, *COPIES, *flags)
    keys = np.arange(600_000)
    expected = keys.astype(np.float32)
    with libworker.Worker(shards.servers, optimizer=libworker.SGD(lr=1), timeout=100) as worker:
        worker.declare_table("t", 32, optimizer=libworker.SGD(lr=1), init_scale=0)
        worker.join()
        random = np.random.default_rng(0)

        def train():
            while not shall_stop.is_set():
                worker.next_step()
                some = np.unique(random.choice(keys, 100))
                worker.push_rows(0, some, np.ones((len(some), 32), np.float32))
                expected[some] -= 1

        for some in keys.reshape(60, -1):
            worker.next_step()
            worker.push_rows(0, some, -np.repeat(expected[some, None], 32, 1))
        assert psctl.status(processes, shards.servers)["tables"][0]["cold_rows"] > 0
        shall_stop = threading.Event()

        def lose_two():
            try:
                for victim in (0, 1):
                    shards[victim].kill()
                    await_repair(processes, shards.addresses[victim + 1 :])
            finally:
                shall_stop.set()

        in_threads(train, lose_two)
        worker.next_step()
        np.testing.assert_array_equal(worker.peek_rows(0, keys)[:, 7], expected)


def test_a_shard_exits_cleanly_while_it_passes_its_files_on(processes):
    shards = processes.shards(3, *HASTY, "--checkpoint-dir", "c{shard}", "--checkpoint-steps", 1)
    tallying.tally_to(shards.servers, 4)
    for shard in shards:
        shard.send(signal.SIGTERM)
    assert not any("warning" in shard.wait().stderr for shard in shards)
    assert tallying.step_of(tallying.export(processes, "--from", "c0", "c1", "c2")) == 4

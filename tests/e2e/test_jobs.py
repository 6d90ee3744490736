"""How jobs start and end, and shards that lose them without a checkpoint."""

import logging

import pytest

import libworker
from harness import counting, free_port, psctl
from harness.counting import count, join, push_ones, values


def test_workers_may_start_first_and_say_what_they_wait_for(processes):
    addresses = [f"localhost:{free_port()}" for _ in range(2)]
    worker = counting.start(processes, ", ".join(reversed(addresses)), steps=3)
    for index, address in enumerate(addresses):
        worker.wait_for(f"waiting for {address}: connection refused")
        listen = address.replace("localhost", "127.0.0.1")
        processes.start("psd", "--shard", f"{index}/2", "--listen", listen)
        if index == 0:
            worker.wait_for(rf"waiting for {addresses[1]} \(\d+ s\): connection refused")
    assert worker.wait().stdout.endswith("done [-3.0]\n")


def test_each_address_of_a_name_is_tried(processes):
    # ":port" stands for ::1, and then 127.0.0.1.
    port = processes.shards(1).servers.rpartition(":")[2]
    with join(f":{port}", transport="tcp") as worker:
        count(worker, 1)


def test_the_first_step_is_held_and_explained(processes):
    shards = processes.shards(1)
    first = counting.start(processes, shards.servers, workers=2, steps=2)
    first.wait_for(r"waits for 1 more worker to join \(1 of 2\)")
    assert psctl.status(processes, shards.servers)["workers_missing"] == 1
    counting.start(processes, shards.servers, workers=2).wait()
    assert first.wait().stdout == "step 0 world 2 join 1\nstep 1 world 2 join 1\ndone [-2.0]\n"


def test_a_fresh_worker_starts_a_new_job_after_the_end(processes, caplog):
    caplog.set_level(logging.INFO)
    servers = processes.shards(2).servers
    with join(servers) as worker:
        count(worker, 2)
    with join(servers, [(9,)], fill=7) as worker:
        assert worker.next_step().step == 0
        assert values(worker, 1) == {7}
    assert caplog.text.count("starting a new job on 2 shards") == 2


def test_a_job_outlives_its_workers_until_restart(processes):
    servers = processes.shards(2).servers
    worker = join(servers, samples=4)
    count(worker, 3)
    worker.close()
    with pytest.raises(libworker.RefusedError, match="--restart"):
        join(servers, [(9,)])
    worker = join(servers, fill=99, samples=4)
    token = worker.next_step()
    assert (token.step, token.first_sample, values(worker)) == (3, 12, {-3})
    joiner = join(servers, restart=True)
    assert values(joiner) == {-3}
    joiner.close(), worker.close()
    with join(servers, [(9,)], fill=7, restart=True) as worker:
        assert (worker.next_step().step, values(worker, 1)) == (0, {7})


def test_a_worker_that_returns_after_the_end_is_told_so(processes):
    servers = processes.shards(2, "--timeout", 1.5).servers
    sleeper = counting.start(processes, servers)
    sleeper.wait_for("^step 2 ")
    sleeper.freeze()
    with join(servers) as worker:
        count(worker, 4)
    sleeper.thaw()
    assert sleeper.wait().stdout.endswith("stale\n")
    assert "while this worker was away" in sleeper.stderr


def test_exit_when_done_tells_an_end_from_desertion(processes):
    shards = processes.shards(2, "--exit-when-done", "--timeout", 1.5)
    with join(shards.servers) as worker:
        count(worker, 2)
    for shard in shards:
        shard.wait(0)
    for index in range(2):
        shards[index] = processes.start(
            *shards[index].command[:3],
            "--listen",
            shards.addresses[index],
            "--exit-when-done",
            "--timeout",
            1.5,
        )
    victim = counting.start(processes, shards.servers)
    victim.wait_for("^step 2 ")
    victim.kill()
    for shard in shards:
        assert "no worker has come back in 3 s" in shard.wait(1).stderr


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_a_live_worker_seeds_a_shard_that_comes_back_empty(processes, lost, transport):
    shards = processes.shards(2, "--checkpoint-dir", "none")
    optimizer = libworker.SGD(lr=1, momentum=1e-30)
    with join(
        shards.servers, fill=100, samples=2, optimizer=optimizer, transport=transport
    ) as worker:
        count(worker, 5)
        worker.next_step()
        assert values(worker) == {95}
        address = worker.value(1).ctypes.data
        shards.restart(lost)
        while (token := worker.next_step()).joins == 1:
            pass
        assert token.step >= 5
        assert token.first_sample >= 10
        assert (values(worker), worker.value(1).ctypes.data) == ({95}, address)
        push_ones(worker)
        worker.next_step()
        assert values(worker) == {94}
    shards[lost].wait_for("seeds this shard's values; .* its optimizer state restarts")


def test_a_fresh_worker_never_seeds_a_trained_job(processes):
    shards = processes.shards(2, "--timeout", 3)
    veteran = counting.start(processes, shards.servers, steps=10**6)
    veteran.wait_for("^step 5 ")
    veteran.freeze()
    shards.restart(1)
    fresh = counting.start(processes, shards.servers, fill=1000)
    fresh.wait_for(r"a worker of the job to return: shard 1 at \S+ has lost its values")
    veteran.thaw()
    fresh.wait_for("world 2")
    processes.run("psctl", "stop", "--ps", shards.servers)
    final = fresh.wait().stdout.splitlines()[-1]
    assert final == veteran.wait().stdout.splitlines()[-1]
    assert final.startswith("done [-")
    assert " 9" not in final


def test_a_frozen_shard_is_named_and_the_job_goes_on_when_it_wakes(processes):
    shards = processes.shards(2, "--timeout", 1.5)
    worker = counting.start(processes, shards.servers)
    worker.wait_for("^step 3 ")
    shards[1].freeze()
    worker.wait_for(rf"lost shard 1 at {shards.addresses[1]}: no answer in 1.5 s")
    shards[1].thaw()
    worker.wait_for("join 2")
    processes.run("psctl", "stop", "--ps", shards.servers)
    assert worker.wait().stdout.splitlines()[-1].startswith("done [-")

"""An ended job's values stay on the shards until they are stored."""

import resource

import pytest

import libworker
from harness import psctl
from harness.counting import count, join, values
from harness.psctl import exported

NONE = ("--checkpoint-dir", "none")
NAMED = ("--checkpoint-dir", "c{shard}")


def limit_files(shard, size_bytes):
    resource.prlimit(shard.pid, resource.RLIMIT_FSIZE, (size_bytes, resource.RLIM_INFINITY))


def run_to_the_end(shards, **options):
    worker = join(shards.servers, steps=3, **options)
    count(worker, 3)
    assert worker.next_step() is None
    return worker


def await_keeping(shards):
    for shard in shards:
        shard.wait_for("waiting for the final values to be stored")


def test_values_that_a_worker_failed_to_store_wait_for_an_export(processes, caplog):
    shards = processes.shards(2, *NONE, "--exit-when-done", "--timeout", 1)
    run_to_the_end(shards, will_store=True).close()
    assert f"psctl export FILE --ps {shards.servers}" in caplog.text
    await_keeping(shards)
    assert psctl.status(processes, shards.servers)["state"] == "ended, and not stored"
    with pytest.raises(libworker.RefusedError, match=r"not stored yet.*psctl export"):
        join(shards.servers)
    processes.run("psctl", "export", "no/folder", "--ps", shards.servers, expect=1)
    stop = processes.run("psctl", "stop", "--ps", shards.servers, expect=1)
    assert "psctl export FILE" in stop.stderr
    assert exported(processes, "--ps", shards.servers) == {-3}
    for shard in shards:
        shard.wait()


@pytest.mark.parametrize("early", [False, True])
def test_a_worker_that_has_stored_them_frees_them_even_from_a_full_disk(processes, early):
    shards = processes.shards(2, "--exit-when-done")
    limit_files(shards[1], 20_000)
    with join(shards.servers, steps=0 if early else 3, will_store=True) as worker:
        count(worker, 3)
        assert early or worker.next_step() is None
        worker.finish()
        assert not worker.stats.unstored
    for shard in shards:
        shard.wait()


def test_only_restart_or_a_signal_discards_them(processes):
    shards = processes.shards(2, *NONE, "--timeout", 1)
    run_to_the_end(shards, will_store=True).close()
    await_keeping(shards)
    run_to_the_end(shards, will_store=True, restart=True).close()
    for shard in shards:
        shard.wait_for("has ended", 2)
        assert "discarding the final values" in shard.stop(1).stderr


def test_a_failed_last_checkpoint_fails_the_worker_and_can_be_made_up_for(processes):
    shards = processes.shards(2, *NAMED, "--exit-when-done")
    limit_files(shards[1], 20_000)
    worker = run_to_the_end(shards)
    with pytest.raises(libworker.UnstoredError, match=f"psctl export FILE --ps {shards.servers}"):
        worker.finish()
    assert values(worker) == {-3}
    again = processes.run("psctl", "checkpoint", "--ps", shards.servers, expect=1)
    assert f"failed on {shards.addresses[1]}" in again.stderr
    limit_files(shards[1], resource.RLIM_INFINITY)
    assert "step 3 is whole" in processes.run("psctl", "checkpoint", "--ps", shards.servers).stdout
    for shard in shards:
        shard.wait()
    assert exported(processes, "--from", "c0", "c1") == {-3}


def test_a_failed_default_checkpoint_lets_a_script_go_on_to_its_own_saving(processes, caplog):
    shards = processes.shards(2)
    limit_files(shards[0], 20_000)
    worker = run_to_the_end(shards)
    worker.finish()
    assert worker.stats.unstored
    assert "The shards keep the final values" in caplog.text
    assert exported(processes, "--ps", shards.servers) == {-3}
    with join(shards.servers) as fresh:
        assert fresh.next_step().step == 0


def test_stop_keeps_a_deserted_job_that_it_cannot_write(processes):
    shards = processes.shards(2, *NAMED, "--timeout", 1)
    limit_files(shards[1], 20_000)
    worker = join(shards.servers)
    count(worker, 3)
    worker.next_step()
    values(worker)
    worker.close()
    assert "to be stored" in processes.run("psctl", "stop", "--ps", shards.servers, expect=1).stderr
    assert exported(processes, "--ps", shards.servers) == {-3}
    assert [shard.wait(None).status for shard in shards] == [0, 1]


def test_a_deserted_shard_exits_only_once_it_has_written_the_job(processes):
    shards = processes.shards(1, *NAMED, "--timeout", 0.4, "--exit-when-done")
    limit_files(shards[0], 20_000)
    worker = join(shards.servers)
    count(worker, 3)
    worker.next_step()
    values(worker)
    worker.close()
    shards[0].wait_for("the checkpoint of step 3 failed", 2)
    limit_files(shards[0], resource.RLIM_INFINITY)
    shards[0].wait(1)
    assert exported(processes, "--from", "c0") == {-3}


@pytest.mark.parametrize("shard_count", [1, 2])
def test_a_last_checkpoint_that_works_later_makes_room_for_the_next_job(processes, shard_count):
    shards = processes.shards(shard_count, "--timeout", 0.5)
    limit_files(shards[-1], 20_000)
    run_to_the_end(shards).finish()
    await_keeping(shards)
    limit_files(shards[-1], resource.RLIM_INFINITY)
    shards[-1].wait_for("wrote the checkpoint of step 3")
    run_to_the_end(shards).finish()


def test_restart_works_after_a_stop_that_could_not_store(processes):
    shards = processes.shards(1, *NONE, "--timeout", 1)
    run_to_the_end(shards, will_store=True).close()
    processes.run("psctl", "stop", "--ps", shards.servers, expect=1)
    assert values(run_to_the_end(shards, restart=True)) == {-3}

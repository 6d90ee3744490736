"""Jobs that share shards: what one of them does or suffers changes nothing for the others."""

import contextlib
import json
import shutil
import signal
import sys

import pytest
from safetensors import safe_open

import libworker
from harness import ROOT, counting, psctl, wait_until
from harness.counting import count, finish_step, join, values

KILLED, FROZEN = 2, 5
SLOW_STEP = 20
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # or the signal may go to one of NumPy's


def fit(processes, servers, number, *held_step):
    command = (sys.executable, "-m", "harness.fitting", servers, number, *held_step)
    return processes.start(*command, env=ONE_THREAD)


def digest(run):
    return run.wait().wait_for(r"^digest (\w+)")[1]


def test_eight_jobs_give_their_own_bits_while_one_is_killed_and_one_frozen(processes):
    alone = []
    for number in range(8):
        shards = processes.shards(2, "--exit-when-done")
        if number == KILLED:
            run = fit(processes, shards.servers, number, SLOW_STEP)
            run.wait_for("held")
            run.kill()
            shards[0].wait_for("is evicted", 2)
        alone.append(digest(fit(processes, shards.servers, number)))
    assert len(set(alone)) == 8

    shards = processes.shards(2, "--threads", 2, "--timeout", 100)
    runs = [fit(processes, shards.servers, number, SLOW_STEP) for number in range(8)]
    for run in runs:
        run.wait_for("held")
    runs[FROZEN].freeze()
    for run in runs:
        if run is not runs[KILLED]:
            run.send(signal.SIGUSR1)
    runs[KILLED].kill()
    others = [number for number in range(8) if number not in (KILLED, FROZEN)]
    assert [digest(runs[number]) for number in others] == [alone[number] for number in others]

    shards[0].wait_for("is evicted", 2)
    runs[FROZEN].thaw()
    assert digest(runs[FROZEN]) == alone[FROZEN]
    assert digest(fit(processes, shards.servers, KILLED)) == alone[KILLED]
    evictions = [
        line for shard in shards for line in shard.stderr.splitlines() if "is evicted" in line
    ]
    assert all(f"[job {KILLED}] " in line for line in evictions)


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_a_job_that_floods_starves_no_other(processes, transport):
    shards = processes.shards(1, "--threads", 1, "--timeout", 4, "--checkpoint-dir", "none")
    flood = {"job": "flood", "mode": "async", "step_s": 0, "shapes": [[8 << 20]]}
    for _ in range(2):
        counting.start(processes, shards.servers, transport=transport, **flood).wait_for("^step")
    with join(shards.servers, transport=transport) as worker:
        count(worker, 200)
        assert (worker.next_step().joins, values(worker)) == (1, {-200})
    assert "is evicted" not in shards[0].stderr


def test_each_job_rolls_back_to_its_own_checkpoint(processes):
    shards = processes.shards(2, "--checkpoint-dir", "saved")
    momentum = libworker.SGD(lr=1, momentum=0.5)
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(join(shards.servers, job=name, optimizer=momentum))
            for name in ("default", "a", "b")
        }
        for steps, (name, worker) in enumerate(workers.items(), 1):
            count(worker, steps)
            asking = processes.start("psctl", "checkpoint", "--job", name, "--ps", shards.servers)
            wait_until(lambda: count(worker, 1) or asking.status is not None, "it")  # noqa: B023
            asking.wait()
        saved = {
            name: psctl.exported(processes, "--job", name, "--from", "saved") for name in workers
        }
        for worker in workers.values():
            count(worker, 3)
        shards.restart(1)
        for name, worker in workers.items():
            wait_until(lambda: worker.next_step().joins == 2, "a recovery")  # noqa: B023
            assert values(worker) == saved[name]


def test_a_job_that_cannot_be_stored_holds_up_no_other(processes, tmp_path):
    shards = processes.shards(2, "--checkpoint-dir", "saved")
    (tmp_path / "saved/jobs").mkdir()
    (tmp_path / "saved/jobs/bad").touch()
    with contextlib.closing(join(shards.servers, job="bad", steps=2)) as worker:
        count(worker, 2)
        assert worker.next_step() is None
        with pytest.raises(libworker.UnstoredError):
            worker.finish()
    with join(shards.servers, job="good", steps=3) as worker:
        count(worker, 3)
        assert worker.next_step() is None
    assert psctl.exported(processes, "--job", "good", "--from", "saved") == {-3}
    assert psctl.exported(processes, "--job", "bad", "--ps", shards.servers) == {-2}


def test_jobs_share_max_memory(processes):
    shards = processes.shards(1, "--max-memory", "100M", "--checkpoint-dir", "none")
    shapes = [(8 << 20,)]
    with join(shards.servers, shapes, job="first") as first:
        refusal = r"other jobs hold \d+\.\d of its 100.0 MiB; stop one"
        with pytest.raises(libworker.RefusedError, match=refusal):
            join(shards.servers, shapes, job="second")
        with join(shards.servers, job="small") as small:
            count(small, 1)
        first.next_step()
        counting.push_ones(first, 1)
        assert (first.next_step().joins, values(first, 1)) == (1, {-1})
    with join(shards.servers, shapes, job="second") as second:
        assert second.next_step().step == 0


def test_a_released_folder_is_the_default_job_and_takes_others(processes, tmp_path):
    shutil.copytree(ROOT / "tests/e2e/checkpoint-format-1", tmp_path / "saved")
    shards = processes.shards(2, "--checkpoint-dir", "saved")
    with join(shards.servers, job="new", steps=2, restart=True) as worker:
        count(worker, 2)
        assert worker.next_step() is None
    listing = processes.run("psctl", "jobs", "--json", "--ps", shards.servers).stdout
    assert [job["name"] for job in json.loads(listing)["jobs"]] == ["default", "new"]
    for name, step in (("default", "3"), ("new", "2")):
        processes.run("psctl", "export", "out", "--job", name, "--from", "saved")
        with safe_open(tmp_path / "out", "numpy") as exported:
            assert exported.metadata()["step"] == step


def test_a_signal_checkpoints_every_job(processes):
    shards = processes.shards(2, "--checkpoint-dir", "saved")
    for steps, name in enumerate(("default", "a", "b"), 2):
        with contextlib.closing(join(shards.servers, job=name)) as worker:
            count(worker, steps)
            finish_step(worker)
    for shard in shards:
        shard.stop()
    for steps, name in enumerate(("default", "a", "b"), 2):
        assert psctl.exported(processes, "--job", name, "--from", "saved") == {-steps}


def test_exit_when_done_waits_for_the_last_job(processes):
    (shard,) = shards = processes.shards(1, "--exit-when-done")
    with join(shards.servers, job="long") as long:
        with join(shards.servers) as short:
            count(short, 1)
        shard.wait_for("staying for the other jobs")
        count(long, 3)
        assert (long.next_step().joins, values(long)) == (1, {-3})
    shard.wait()


def test_a_deserted_job_that_then_finishes_is_no_failure(processes):
    flags = ("--exit-when-done", "--timeout", 0.5, "--checkpoint-dir", "saved")
    (shard,) = shards = processes.shards(1, *flags)
    with join(shards.servers, job="long"):
        with contextlib.closing(join(shards.servers, job="short")) as deserter:
            count(deserter, 1)
        shard.wait_for("staying for the other jobs")
        with join(shards.servers, job="short") as worker:
            count(worker, 1)
        shard.wait_for("staying for the other jobs", 2)
    shard.wait()

"""The state folder: what its checkpoints recover, what they leave alone, and what is pruned."""

import logging
import re
import shlex
import stat
from pathlib import Path

import numpy as np
import pytest

import libworker
from harness import counting, program, wait_until
from harness.counting import SHAPES, count, join, push_ones, values
from harness.psctl import exported

ADAM = libworker.Adam(lr=0.5)


def train(shards, steps, at_step=lambda step: None, **options):
    """Gradients that depend on the step and the value, so that any lost state shows."""
    seen = []
    with join(shards.servers, fill=1, steps=steps, **options) as worker:
        for token in worker.tokens():
            seen.append(token.step)
            for variable in range(len(SHAPES)):
                worker.push(variable, np.sin(worker.pull(variable) * (token.step + 1)))
            if len(seen) == token.step + 1:
                at_step(token.step)
        return seen, [worker.pull(variable).tobytes() for variable in range(len(SHAPES))]


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"optimizer": ADAM}, ()),
        ({"optimizer": ADAM}, ("--checkpoint-steps", 2)),
        ({"optimizer": ADAM}, ("--checkpoint-dir", "named")),
        ({"wire": "bf16"}, ()),
        ({"deterministic": True}, ()),
    ],
)
def test_a_restarted_shard_changes_no_bit(processes, options, flags):
    _, quiet = train(processes.shards(2), 12, **options)
    shards = processes.shards(2, *flags)
    seen, stormy = train(shards, 12, lambda step: step == 7 and shards.restart(1), **options)
    assert len(seen) > 12
    assert stormy == quiet


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_plain_sgd_goes_on_from_the_workers_values(processes, mode):
    shards = processes.shards(2, "--checkpoint-steps", 4)
    with join(shards.servers, mode=mode) as worker:
        count(worker, 6)
        for shard in shards:
            shard.wait_for("wrote the checkpoint")
        worker.next_step()
        assert values(worker) == {-6}
        shards.restart(0)
        while (token := worker.next_step()).joins == 1:
            pass
        assert token.step >= 6
        assert values(worker) == {-6}


def test_a_fresh_worker_starts_anew_and_is_told_how_to_resume(processes, state_folder, caplog):
    shards = processes.shards(2)
    worker = join(shards.servers, steps=20)
    count(worker, 5)
    counting.finish_step(worker)
    worker.close()
    for shard in shards:
        shard.stop()
    assert stat.S_IMODE(state_folder.stat().st_mode) == 0o700

    shards = processes.shards(2)
    with join(shards.servers, [(3,)], steps=1) as other_model:
        other_model.next_step()
    assert "resume" not in caplog.text
    with join(shards.servers, steps=20) as fresh:
        assert (fresh.next_step().step, values(fresh)) == (0, {0})
    advice = re.search(r"step 5, and is not resumed.* (--checkpoint-dir \S+)", caplog.text)

    shards = processes.shards(2, *shlex.split(advice[1]))
    with join(shards.servers, steps=20) as resumed:
        assert (resumed.next_step().step, values(resumed)) == (5, {-5})


def test_a_returning_worker_comes_before_a_fresh_one(processes):
    shards = processes.shards(1)
    with join(shards.servers, optimizer=ADAM) as veteran:
        count(veteran, 3)
        shards.restart(0)
        fresh = libworker.Worker(shards.servers, timeout=0.1)
        fresh.declare("other", shape=(3,))
        with pytest.raises(TimeoutError):
            fresh.join()
        while veteran.next_step().joins == 1:
            pass
        fresh.timeout = None
        with pytest.raises(libworker.RefusedError, match="differs from the job on the shards"):
            fresh.join()


def test_an_ended_job_is_exported_from_its_files(processes, state_folder):
    shards = processes.shards(2)
    for steps in (2, 7):
        with join(shards.servers, steps=steps) as worker:
            count(worker, steps)
        shards[0].wait_for("waiting for the next job", 1 if steps == 2 else 2)
        assert exported(processes, "--ps", shards.servers) == {-steps}
    assert "step 7 is whole" in processes.run("psctl", "checkpoint", "--ps", shards.servers).stdout
    assert exported(processes, "--from", state_folder) == {-7}

    shards.restart(0)  # now it cannot know which of the two is meant
    refusal = processes.run("psctl", "export", "out", "--ps", shards.servers, expect=1)
    assert exported(processes, *shlex.split(refusal.wait_for("--from .*")[0])) == {-7}


def test_none_writes_nothing(processes, state_folder):
    shards = processes.shards(1, "--checkpoint-dir", "none", "--exit-when-done")
    with join(shards.servers, steps=2, optimizer=ADAM) as worker:
        count(worker, 2)
    shards[0].wait()
    assert not state_folder.exists()
    assert not (processes.folder / "none").exists()


def test_a_state_folder_that_cannot_be_made_is_named(processes, tmp_path):
    (tmp_path / "file").touch()
    run = processes.run("psd", expect=1, env={"XDG_STATE_HOME": str(tmp_path / "file")})
    assert re.search("file.*Not a directory; give --checkpoint-dir", run.stderr)


def test_only_the_newest_jobs_stay_and_those_in_use(processes, state_folder):
    def run_job(shards):
        before = set(state_folder.glob("job-*"))
        with join(shards.servers, steps=1) as worker:
            count(worker, 1)
        (folder,) = set(state_folder.glob("job-*")) - before
        return folder

    shards = processes.shards(2)
    named = run_job(shards)
    processes.shards(1, "--checkpoint-dir", named)[0].stop()
    shards.restart(0)
    assert exported(processes, "--ps", shards.servers) == {-1}  # which must not undo that
    unsaved = join(shards.servers, steps=1, will_store=True)
    count(unsaved, 1)
    unsaved.next_step()
    unsaved.close()
    owed = Path(shards[0].wait_for(r"(\S+) is never pruned")[1])
    with join(processes.shards(1).servers, optimizer=ADAM) as running:
        count(running, 1)
        (in_use,) = set(state_folder.glob("job-*")) - {named, owed}
        folders = [run_job(shards) for _ in range(10)]
        left = set(state_folder.glob("job-*"))
    # The job before the newest may still have been held by the other shard.
    assert {named, owed, in_use, *folders[-6:]} <= left <= {named, owed, in_use, *folders[-7:]}
    logs = "".join(shard.stderr for shard in shards)
    assert all(f"pruned the checkpoints in {folder} " in logs for folder in folders[:-7])


@pytest.mark.parametrize("flags", [(), ("--checkpoint-dir", "named")])
def test_a_job_stays_ended_when_its_shards_restart(processes, flags):
    shards = processes.shards(2, "--timeout", 1, *flags)
    late = counting.start(processes, shards.servers)
    late.wait_for("^step 2 ")
    late.freeze()
    with join(shards.servers) as last:
        count(last, 3)
    for index, shard in enumerate(shards):
        shard.wait_for("waiting for the next job")
        shards.restart(index)
    late.thaw()
    assert late.wait().stdout.endswith("stale\n")
    assert "join 2" not in late.stdout


def failing_reads(folder, when):
    """A prefix under which those reads of the newest checkpoint give EIO."""
    newest = max(folder.glob("*.safetensors"))
    injection = f"inject=pread64:error=EIO:when={when}"
    return "strace", "-f", "-o", "/dev/null", "-P", newest, "-e", "pread64", "-e", injection


@pytest.fixture
def two_checkpoints(processes, tmp_path):
    shards = processes.shards(1, "--checkpoint-dir", "c", "--checkpoint-steps", 3)
    with join(shards.servers, steps=5) as worker:
        count(worker, 3)
        worker.next_step()
        shards[0].wait_for("wrote the checkpoint of step 3")
        push_ones(worker)
        count(worker, 1)
    shards[0].stop()
    assert len(list((tmp_path / "c").iterdir())) == 2
    return tmp_path / "c"


# The scan makes three reads. A load makes five, on another thread, which counts for itself.
@pytest.mark.parametrize("when", ["1", "3", "5", "4..15"])
def test_a_read_that_fails_is_not_damage(processes, two_checkpoints, when, caplog):
    caplog.set_level(logging.INFO)
    flags = ("--listen", "127.0.0.1:0", "--checkpoint-dir", two_checkpoints)
    words = (*failing_reads(two_checkpoints, when), program("psd"), *flags)
    shard = processes.start(*words, env={"UV_THREADPOOL_SIZE": "1"})
    with join(shard.wait_for(r"listening on (\S+)")[1], steps=9) as worker:
        assert (worker.next_step().step, values(worker)) == (5, {-5})
    assert "skipping" not in shard.stderr
    assert "--restart" not in caplog.text


def test_a_file_that_stays_unreadable_is_never_passed_over(processes, two_checkpoints):
    for when, words in [
        ("1+", (program("psd"), "--listen", "127.0.0.1:0", "--checkpoint-dir")),
        ("1+", (program("psctl"), "export", "out", "--from")),
        ("4+", (program("psctl"), "export", "out", "--from")),
    ]:
        run = processes.run(
            *failing_reads(two_checkpoints, when), *words, two_checkpoints, expect=1
        )
        assert re.search("step-0*5.*Input/output error; if it stays so, move it away", run.stderr)


def test_a_young_job_with_state_soon_has_a_checkpoint(processes):
    shards = processes.shards(1)
    with join(shards.servers, optimizer=ADAM) as worker:
        wait_until(lambda: count(worker, 1) or "wrote the checkpoint" in shards[0].stderr, "it", 60)


def test_what_was_set_in_step_0_outlives_a_rollback(processes):
    shards = processes.shards(2)
    with join(shards.servers, optimizer=libworker.SGD(lr=1, momentum=1e-30)) as worker:
        worker.next_step()
        for variable, shape in enumerate(SHAPES):
            worker.set_state(variable, value=np.full(shape, 50, np.float32))
        push_ones(worker)
        count(worker, 2)
        for shard in shards:
            shard.wait_for("wrote the checkpoint of step 1")
        shards.restart(0)
        while (token := worker.next_step()).joins == 1:
            pass
        assert values(worker) == {50 - token.step}


def test_an_unreadable_file_in_the_state_folder_holds_up_only_its_job(processes, state_folder):
    shards = processes.shards(1, "--checkpoint-steps", 3)
    with join(shards.servers, optimizer=ADAM, samples=2) as worker:
        count(worker, 4)
        shards[0].wait_for("wrote the checkpoint of step 3")
        shards[0].kill()
        (folder,) = state_folder.iterdir()
        words = (*failing_reads(folder, "1..3"), program("psd"), "--listen", shards.servers)
        shard = processes.start(*words, env={"UV_THREADPOOL_SIZE": "1"})
        shard.wait_for("Input/output error\n.*listening on")
        while (token := worker.next_step()).joins == 1:
            pass
        assert (token.step, token.first_sample) == (3, 6)


def test_sigterm_in_a_long_step_costs_none_before_it(processes):
    shards = processes.shards(2, "--timeout", 2, "--checkpoint-secs", 1000)
    with join(shards.servers, optimizer=libworker.SGD(lr=1, momentum=1e-30), samples=2) as worker:
        count(worker, 3)
        counting.finish_step(worker)
        shards[1].stop()
        shards.restart(1)
        token = worker.next_step()
        assert (token.step, token.first_sample, values(worker)) == (3, 6, {-3})

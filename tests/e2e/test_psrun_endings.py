"""How a job of psrun's ends: no result is thrown away, and no hung worker is waited for."""

import re
import signal

import pytest
from safetensors.numpy import load_file

from harness import launched, program

HANG = "print('hung'); time.sleep(1000)"
SLOW_EXIT = "import atexit; atexit.register(lambda: [time.sleep(3), print('evaluated')])"
TRAINER = ("--model", "lenet", "--cpus", 1, "--batch-size", 2, "--steps", 3)
UNSTORED = r"A signal to psrun discards them.*: psctl (export .*)$"


@pytest.fixture(autouse=True)
def nothing_is_left(processes, tmp_path):
    yield
    launched.wait_until_all_gone(tmp_path)


def spoil(folder):
    return f"os.rename({str(folder)!r}, {str(folder)!r} + '-gone'); Path({str(folder)!r}).touch()"


def start_with_a_failing_save(processes, tmp_path, *flags):
    """The folder for --save goes after it has been checked, and before the first step."""
    (tmp_path / "out").mkdir()
    script = """
        [ $PSD_RANK = 0 ] && exec "$@" --save out/model
        while [ -e out ]; do sleep 0.02; done
        exec "$@"
    """
    worker = ("sh", "-c", script, "-", program("worker"), *TRAINER)
    run = processes.start("psrun", "--workers", 2, "--shards", 2, *flags, *worker)
    run.wait_for("rank 0.* joined")
    (tmp_path / "out").rmdir()
    return run


def test_shards_stay_until_values_that_a_worker_failed_to_save_are_exported(processes, tmp_path):
    run = start_with_a_failing_save(processes, tmp_path, "--checkpoint-dir", "none")
    processes.run("psctl", *run.wait_for(UNSTORED)[1].split())
    run.wait(1)
    assert load_file(tmp_path / "model.safetensors")


def test_after_a_failed_save_the_log_has_a_command_that_outlasts_the_shards(processes, tmp_path):
    run = start_with_a_failing_save(processes, tmp_path).wait(1)
    source = re.findall(r"psctl export \S+ --from (/[^\s']+)", run.stderr)[-1]
    assert "step 3" in processes.run("psctl", "export", "rescued", "--from", source).stdout


def test_a_named_checkpoint_that_fails_holds_the_shards_until_a_signal(processes):
    plan = launched.command(at_step_3={"0": spoil("saved")})
    run = processes.start("psrun", "--checkpoint-dir", "saved", *plan)
    run.wait_for(UNSTORED)
    run.send(signal.SIGTERM)
    assert "discarding the final values" in run.wait(1).stderr


def test_a_default_checkpoint_that_fails_is_only_a_warning(processes, state_folder):
    run = processes.run("psrun", *launched.command(at_step_3={"0": spoil(state_folder)}))
    assert "psrun: warning: the last checkpoint of shard 0 failed" in run.stderr


def test_checkpoints_are_kept_unless_turned_off(processes, state_folder):
    processes.run("psrun", "--checkpoint-dir", "none", *launched.command())
    assert not list(state_folder.glob("*/*")) and not (processes.folder / "none").exists()
    processes.run("psrun", "--checkpoint-steps", 5, *launched.command())
    assert list(state_folder.glob("job-*/step-*10.*"))


def test_an_evicted_worker_that_hangs_is_ended_but_a_busy_one_is_not(processes):
    plan = launched.command(before={"0": SLOW_EXIT}, at_step_3={"1": HANG})
    run = processes.run(
        "psrun", "--workers", 2, "--timeout", 1, "--step-timeout", 1, *plan, expect=143
    )
    assert run.stdout.endswith("done [-10.0]\nevaluated\n")
    assert "ending rank 1, since the job has ended without it" in run.stderr


@pytest.mark.parametrize("hangs", ["before", "at_step_3"])
def test_psctl_stop_ends_a_job_whose_worker_hangs(processes, hangs):
    run = processes.start("psrun", "--timeout", 1, *launched.command(**{hangs: {"0": HANG}}))
    run.wait_for("hung")
    processes.run("psctl", "stop", *run.wait_for(r"--ps \S+")[0].split())
    assert "ending rank 0" in run.wait(143, 30).stderr
    assert run.stderr.count("is listening") == 1

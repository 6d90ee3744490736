"""A run of `worker` that exits 0 has its results where it was asked to put them, and no failure to
write them loses the model."""

import fcntl
import json
import re
import shlex
import shutil
import signal

import pytest
from safetensors.numpy import load_file

from harness.timeline import Timeline
from harness.training import assert_same_bits, small_fashion, start_job, start_worker

STEP_LINE = r"^\d+\timages/sec"
FULL = "/dev/full"  # opens as any file does, and then takes no byte


@pytest.fixture
def cnn(tmp_path):
    data = small_fashion(tmp_path / "data", train=64)
    return ("--cpus", 1, "--threads", 1, "--data", data, "--batch-size", 8, "--steps", 3)


@pytest.fixture
def expected(processes, cnn):
    return start_worker(processes, *cnn).values


def export_as_told(processes, worker):
    processes.run(
        *shlex.split(re.search(r"error: .*?(psctl export FILE [^\n;]*)", worker.stderr)[1])
    )
    return load_file(processes.folder / "FILE")


def block(folder):
    """Puts a file in its place, which stops root too."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.touch()


@pytest.mark.parametrize("flags", [(), ("--checkpoint-dir", "none")], ids=str)
def test_the_shards_keep_a_model_that_cannot_be_saved(processes, cnn, expected, flags):
    servers = processes.shards(2, *flags).servers
    worker = processes.run("worker", *cnn, "--ps", servers, "--save", FULL, expect=1)
    assert "--save: cannot write /dev/full: No space left" in worker.stderr
    assert_same_bits(export_as_told(processes, worker), expected)


@pytest.mark.parametrize("saves", [False, True])
def test_a_failed_last_checkpoint_fails_the_run(processes, tmp_path, cnn, expected, saves):
    servers = processes.shards(1, "--checkpoint-dir", "folder").servers
    block(tmp_path / "folder")
    outputs = ("--json", "run.json", *(("--save", "saved") if saves else ()))
    worker = processes.run("worker", *cnn, "--ps", servers, *outputs, expect=1)
    assert re.search("error: .*checkpoint", worker.stderr)
    assert "top1" in json.loads((tmp_path / "run.json").read_text())
    values = load_file(tmp_path / "saved") if saves else export_as_told(processes, worker)
    assert_same_bits(values, expected)


def test_a_failed_default_checkpoint_fails_only_a_run_that_saves_nothing(
    processes, state_folder, cnn, expected
):
    servers = processes.shards(1).servers
    block(state_folder)
    assert_same_bits(start_worker(processes, *cnn, "--ps", servers).values, expected)
    worker = processes.run("worker", *cnn, "--ps", servers, expect=1)
    assert_same_bits(export_as_told(processes, worker), expected)


@pytest.mark.parametrize("method", ["parameter_server", "replicated"])
def test_with_no_shards_it_goes_to_the_state_folder(processes, state_folder, cnn, method):
    flags = (*cnn, "--variable-update", method)
    worker = processes.run("worker", *flags, "--save", FULL, expect=1)
    path = re.search(r"The model is in (\S+) instead", worker.stderr)[1]
    assert path.startswith(f"{state_folder}/")
    assert_same_bits(load_file(path), start_worker(processes, *flags).values)


@pytest.mark.parametrize("mended", ["folder", "home", None])
def test_with_no_place_at_all_it_keeps_trying(processes, tmp_path, state_folder, cnn, mended):
    block(state_folder)
    (tmp_path / "out").mkdir()
    if mended == "folder":
        endless = ("--steps", 10**9, "--eval-every", 0, "--save", "out/model")
        worker = processes.start("worker", *cnn, *endless)
        worker.wait_for(STEP_LINE)
        (tmp_path / "out").rmdir()
        worker.send(signal.SIGTERM)
    else:
        worker = processes.start("worker", *cnn, "--save", FULL)
    worker.wait_for("waiting for a place to save the model")
    if mended == "folder":
        (tmp_path / "out").mkdir()
        worker.wait()
        assert "fc2.bias" in load_file(tmp_path / "out/model")
    elif mended == "home":
        state_folder.unlink()
        worker.wait(expect=1)
        assert "fc2.bias" in load_file(next(state_folder.iterdir()))
    else:
        assert "the model unsaved" in worker.stop(expect=1).stderr


def test_a_worker_that_missed_the_end_saves_nothing(processes, cnn):
    servers = processes.shards(1, "--timeout", 1).servers
    slow = ("--batch-size", 512)  # so that the job cannot end before it is frozen
    stays, away = start_job(processes, servers, (*cnn, "--steps", 60, "--eval-every", 0), (), slow)
    away.process.wait_for(STEP_LINE)
    away.process.freeze()
    stays.process.wait()
    away.process.thaw()
    assert "no final values for --save" in away.process.wait(expect=1).stderr
    assert not away.file.exists()


def test_lost_tensorboard_events_fail_the_run_and_nothing_else(processes, tmp_path, cnn):
    run = start_worker(processes, *cnn, "--steps", 10**9, "--eval-every", 0, "--logdir", "events")
    run.process.wait_for(STEP_LINE)
    shutil.rmtree(tmp_path / "events")
    assert "--logdir lacks events" in run.process.stop(expect=1).stderr
    assert run.file.exists() and run.stem.with_suffix(".json").exists()


def test_a_trace_whose_file_stays_locked_goes_beside_it(processes, tmp_path, cnn):
    with (tmp_path / "t.json").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        worker = processes.run("worker", *cnn, "--trace", "t.json", expect=1)
    assert "waiting for t.json (4 s)" in worker.stderr
    beside = re.search(r"keeps t.json locked, .* is in (\S+)", worker.stderr)[1]
    assert len(Timeline(tmp_path / beside).find("steps")) == 3

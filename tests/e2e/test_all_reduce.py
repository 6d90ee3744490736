"""`worker --variable-update distributed_all_reduce`: the workers hold the values and the optimizer,
and the shards add their gradients."""

import re
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import program
from harness.training import (
    assert_same_bits,
    assert_same_training,
    small_fashion,
    start_job,
    start_worker,
)

DEFERRED = "tests/trainer/worker/deferred_worker"
ALL_REDUCE = ("--variable-update", "distributed_all_reduce")
STEP_LINE = r"^\d+\timages/sec"
RESUMING = r"resuming the job from the checkpoint of step (\d+)"
ENDLESS = ("--steps", 10**9)


@pytest.fixture
def cnn(tmp_path):
    """It has batch norm. At a global batch of 32, the last step has 11 images."""
    data = small_fashion(tmp_path / "data", train=139)
    return ("--data", data, "--precision", "fp32", "--eval-every", 0, "--batch-size", 16)


@pytest.fixture
def worker(cnn):
    return (*cnn, *ALL_REDUCE, "--cpus", 1, "--batch-size", 4, "--optimizer", "adam")


def initial_values(processes, *flags):
    return start_worker(processes, *flags, "--cpus", 1, "--lr", 0, "--steps", 1).values


def export(processes, *source):
    processes.run("psctl", "export", "exported", *source)
    return load_file(processes.folder / "exported")


def assert_exported(exported, saved):
    """--save adds PyTorch's counters."""
    assert_same_bits(exported, {k: v for k, v in saved.items() if "num_batches" not in k})


def await_steps(process, tens=2):
    process.wait_for(STEP_LINE, count=len(re.findall(STEP_LINE, process.stdout, re.M)) + tens)


@pytest.mark.parametrize(
    "recipe",
    [
        "--model lenet --optimizer momentum --lr 0.02",
        "--optimizer nesterov --weight-decay 0.1 --weight-decay-on weights",
        "--optimizer adam --weight-decay 0.1",
    ],
)
def test_two_workers_match_parameter_server(processes, cnn, recipe):
    """The second has no samples in the last step, and still makes its update."""
    flags = (*cnn, *recipe.split())
    initial = initial_values(processes, *flags)
    flags += ("--cpus", 1, "--epochs", 1)
    servers = processes.shards(2).servers
    expected = start_job(processes, servers, (*flags, "--job", "other"), (), ())[0].values
    runs = start_job(processes, servers, (*flags, *ALL_REDUCE), (), ("--transport", "tcp"))
    assert_same_training(runs[0].values, expected, initial)
    assert_same_bits(runs[1].values, runs[0].values)
    for run in runs:
        assert run.results["steps"] == 5
        assert run.results["loss"] > 0
        assert "Variable update: distributed_all_reduce, 2 shards" in run.process.stdout


@pytest.mark.parametrize("peers", ["1", "0"])
def test_workers_may_differ_in_their_devices(processes, cnn, peers):
    """Copying devices have other buckets than CPU replicas. Batch norm would see other batches."""
    flags = (*cnn, "--model", "lenet", "--lr", 0.02)
    initial = initial_values(processes, *flags)
    flags += ("--epochs", 1)
    expected = start_worker(processes, *flags, "--cpus", 1, "--batch-size", 32).values
    flags += (*ALL_REDUCE, "--ps", processes.shards(2).servers, "--workers", 2, "--batch-size", 4)
    replicas = start_worker(processes, *flags, "--cpus", 5)
    copying = start_worker(
        processes, *flags, "--gpus", 3, worker=program(DEFERRED), env={"DEFERRED_PEERS": peers}
    )
    assert_same_training(copying.values, expected, initial)
    assert_same_bits(replicas.values, copying.values)
    assert "in steps: 0 bytes copied unpinned" in copying.process.stderr


def test_a_bf16_wire_rounds_gradients_and_no_statistics(processes, cnn):
    flags = (*cnn, *ALL_REDUCE, "--cpus", 1, "--model", "resnet56", "--batch-size", 2, "--steps", 1)
    flags += ("--transport", "tcp")
    servers = processes.shards(2).servers
    exact, rounded = (
        start_job(processes, servers, (*flags, "--wire", wire, "--job", wire), (), ())
        for wire in ("fp32", "bf16")
    )
    assert_same_bits(rounded[1].values, rounded[0].values)
    ours, theirs = rounded[0].values, exact[0].values
    differing = [name for name, value in theirs.items() if (ours[name] != value).any()]
    assert differing
    assert not [name for name in differing if "running" in name]
    for name in differing:
        assert np.abs(ours[name] - theirs[name]).max() < 0.02 * np.abs(theirs[name]).max()


def test_workers_die_join_and_return_and_all_end_with_the_same_bits(processes, worker):
    shards = processes.shards(2, "--checkpoint-dir", "c{shard}")
    flags = (*worker, *ENDLESS)
    stays, dies = start_job(processes, shards.servers, flags, (), ())
    await_steps(dies.process)
    dies.process.kill()
    await_steps(stays.process)
    flags += ("--ps", shards.servers)
    back = start_worker(processes, *flags)
    await_steps(back.process)
    late = start_worker(processes, *flags, "--cpus", 2, "--batch-size", 3)
    await_steps(late.process)
    shards.restart(1)
    for run in (stays, back, late):
        await_steps(run.process, tens=3)
    assert np.isfinite(export(processes, "--ps", shards.servers)["fc2.weight"]).all()
    processes.run("psctl", "stop", "--ps", shards.servers)
    assert_same_bits(back.values, stays.values)
    assert_same_bits(late.values, stays.values)
    assert_exported(export(processes, "--from", "c0", "--from", "c1"), stays.values)


@pytest.mark.parametrize("devices", ["--cpus 1", "--gpus 2 --train-only conv2,fc2"])
def test_a_resumed_job_has_the_bits_of_one_that_ran_through(processes, cnn, devices):
    """First from what a worker stores as it leaves, then from a periodic checkpoint."""
    flags = (*cnn, *ALL_REDUCE, *devices.split(), "--steps", 120, "--optimizer", "adam")
    flags += ("--deterministic", "--batch-size", 128)  # so that the job outlasts a checkpoint
    binary = program(DEFERRED)
    through = start_worker(processes, *flags, worker=binary)

    checkpoints = ("--checkpoint-dir", "c{shard}", "--checkpoint-steps", 7)
    shards = processes.shards(2, *checkpoints)
    first = start_worker(processes, *flags, "--ps", shards.servers, worker=binary)
    first.process.wait_for(STEP_LINE)
    first.process.send(signal.SIGINT)
    assert first.results["finished"] is False

    second = start_worker(processes, *flags, "--ps", shards.servers, worker=binary).process
    left_at = int(second.wait_for(RESUMING)[1])
    for shard in shards:
        shard.wait_for(rf"wrote the checkpoint of step (?!{left_at}$)")
    for process in (second, *shards):
        process.kill()

    shards = processes.shards(2, *checkpoints)
    third = start_worker(processes, *flags, "--ps", shards.servers, worker=binary)
    assert_same_bits(third.values, through.values)
    assert 0 < left_at < int(third.process.wait_for(RESUMING)[1]) < 120
    assert_exported(export(processes, "--ps", shards.servers), third.values)


def test_all_workers_stop_and_resume(processes, worker):
    servers = processes.shards(2).servers
    runs = start_job(processes, servers, (*worker, *ENDLESS), (), ())
    await_steps(runs[0].process, tens=4)
    for run in runs:
        run.process.send(signal.SIGTERM)
    steps = max(run.results["steps"] for run in runs)
    left = export(processes, "--ps", servers)

    other = processes.run("worker", *worker, "--ps", servers, "--weight-decay", 1, expect=1)
    assert re.search(r"optimizer is 'adam.* decay 1 on all' here.*--restart", other.stderr)

    runs = start_job(processes, servers, (*worker, "--steps", steps + 5, "--lr", 0), (), ())
    assert_same_bits(runs[1].values, runs[0].values)
    assert runs[0].results["timed_steps"] in (5, 6)  # a step may have been cut short
    assert (runs[0].values["fc1.weight"] == left["fc1.weight"]).all()


def test_a_signal_ends_a_wait_for_a_worker_that_hangs(processes, worker):
    """The one that leaves has calls under way."""
    servers = processes.shards(2).servers
    leaves, hangs = start_job(processes, servers, (*worker, *ENDLESS), (), ())
    await_steps(leaves.process)
    hangs.process.freeze()
    leaves.process.stop()
    hangs.process.thaw()
    await_steps(hangs.process)


def test_a_worker_whose_loss_is_not_finite_abstains(processes, tmp_path):
    """The weights call everything class 0, and give the one image of class 1 an infinite loss."""
    labels = small_fashion(tmp_path, train=20, classes=3) / "train-labels-idx1-ubyte"
    labels.write_bytes(labels.read_bytes()[:8] + bytes([2] * 10 + [1] + [2] * 9))
    (tmp_path / "labels.txt").write_text("0:a\n1:b\n2:c\n")
    flags = ("--data", tmp_path, "--model", "cnn", "--precision", "fp32", "--batch-size", 1)
    values = initial_values(processes, *flags)
    values["conv1.weight"][:] = values["fc2.weight"][:] = 0
    values["fc2.bias"][:] = [3e38, -3e38, 0]
    save_file(values, tmp_path / "wild")
    flags += (*ALL_REDUCE, "--cpus", 1, "--init-from", "wild", "--train-only", "fc2.bias")
    flags += ("--optimizer", "sgd", "--weight-decay", 0, "--lr", 1, "--lr-schedule", "constant")
    runs = start_job(processes, processes.shards(2).servers, (*flags, "--epochs", 1), (), ())
    assert sorted(run.results["rejected_steps"] for run in runs) == [0, 1]
    assert runs[0].values["fc2.bias"][2] == pytest.approx(10)
    assert_same_bits(runs[1].values, runs[0].values)


def test_a_mean_that_is_not_finite_changes_nothing(processes, cnn):
    """The loss is finite, and the gradient overflows on its way back through fc2."""
    values = initial_values(processes, *cnn)
    values["fc1.weight"][:], values["fc1.bias"][:] = 0, 1e-30
    values["fc2.weight"][:] = -3e38
    values["fc2.weight"][3] = 3e38
    save_file(values, processes.folder / "wild")
    flags = (*cnn, *ALL_REDUCE, "--cpus", 1, "--model", "cnn", "--init-from", "wild")
    flags += ("--batch-size", 1, "--steps", 2)
    for run in start_job(processes, processes.shards(2).servers, flags, (), ()):
        assert run.results["rejected_steps"] == 2
        assert "so no worker applies it" in run.process.stderr
        assert_same_bits(run.values, values)


def test_a_job_that_diverges_fails_everywhere_and_saves_nothing(processes, cnn):
    flags = (*cnn, *ALL_REDUCE, *ENDLESS, "--cpus", 1, "--model", "lenet", "--lr", 1e30)
    for run in start_job(processes, processes.shards(2).servers, flags, (), ()):
        assert "not been finite" in run.process.wait(expect=1).stderr
        assert not run.file.exists()


def test_a_model_that_cannot_be_saved_is_kept_at_home(processes, worker, state_folder):
    servers = processes.shards(1, "--checkpoint-dir", "c").servers
    (folder := processes.folder / "gone").mkdir()
    process = processes.start("worker", *worker, *ENDLESS, "--ps", servers, "--save", folder / "m")
    process.wait_for(STEP_LINE)
    folder.rmdir()
    processes.run("psctl", "stop", "--ps", servers)
    process.wait(expect=1)
    (kept,) = state_folder.glob("cnn-*.safetensors")
    assert str(kept) in process.stderr
    assert_exported(export(processes, "--from", "c"), load_file(kept))


def test_what_cannot_work_with_it_is_refused(processes, cnn, worker):
    servers = processes.shards(1).servers
    flags = (*worker, *ENDLESS, "--ps", servers)
    job = start_worker(processes, *flags).process
    job.wait_for(STEP_LINE)
    for words, status, advice in [
        ((*flags, "--mode", "async"), 2, "for async, use parameter_server"),
        ((*flags, "--aggregate", 1), 2, "drop --aggregate"),
        ((*flags, "--eval"), 2, "psctl export FILE"),
        ((*cnn, "--ps", servers, "--eval"), 1, "psctl export FILE"),
        ((*flags, "--variable-update", "parameter_server"), 1, "add " + " ".join(ALL_REDUCE)),
        ((*flags, "--optimizer", "adamw"), 1, "the optimizer is 'adamw"),
        ((*flags, "--train-only", "fc2"), 1, "--train-only is 'all but"),
    ]:
        assert advice in processes.run("worker", *words, expect=status).stderr
    await_steps(job)

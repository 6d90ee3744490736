"""Checkpoints of running jobs: writing, resuming, rolling back, exporting, and their faults."""

import re
import resource
import signal
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import libworker
from harness import counting, psctl, wait_until
from harness.counting import SHAPES, count, join, push_ones, values

FOLDERS = ("--checkpoint-dir", "c{shard}")


def stored_steps(folder):
    return sorted(int(re.search(r"step-(\d+)", f.name)[1]) for f in folder.glob("*.safetensors"))


def checkpoint(processes, shards, worker):
    """A checkpoint is named when a step opens, so the worker counts meanwhile."""
    asker = processes.start("psctl", "checkpoint", "--ps", shards.servers)
    while asker.status is None:
        count(worker, 1)
    return asker


def checkpoint_step(processes, shards, worker):
    return int(checkpoint(processes, shards, worker).wait().wait_for(r"step (\d+) is whole")[1])


def train_to(shards, steps, **options):
    with join(shards.servers, steps=steps, **options) as worker:
        for _ in worker.tokens():
            push_ones(worker)
        return values(worker)


def test_the_two_newest_stay_and_the_end_writes_one(processes, tmp_path):
    shards = processes.shards(2, *FOLDERS, "--checkpoint-steps", 5, "--exit-when-done")
    with join(shards.servers, steps=17) as worker:
        for token in worker.tokens():
            if token.step and token.step % 5 == 0:
                wait_until(
                    lambda t=token: (
                        psctl.status(processes, shards.servers)["checkpoint_step"] == t.step
                    ),
                    "the checkpoint",
                )
            push_ones(worker)
    for shard in shards:
        shard.wait()
    assert stored_steps(tmp_path / "c0") == stored_steps(tmp_path / "c1") == [15, 17]
    processes.run("psctl", "export", "model.safetensors", "--from", "c1", "c0")
    tensors = load_file(tmp_path / "model.safetensors")
    assert {name: t.shape for name, t in tensors.items()} == {
        f"v{i}": s for i, s in enumerate(SHAPES)
    }
    assert all((tensor == -17).all() for tensor in tensors.values())


def test_checkpoints_by_seconds(processes):
    shards = processes.shards(2, *FOLDERS, "--checkpoint-secs", 0.2, "--timeout", 3)
    counting.start(processes, shards.servers)
    shards[1].wait_for("wrote the checkpoint", count=2)


@pytest.mark.parametrize("lost", [0, 1])
def test_all_shards_roll_back_when_one_returns(processes, lost):
    shards = processes.shards(2, *FOLDERS)
    with join(shards.servers, samples=3) as worker:
        step = checkpoint_step(processes, shards, worker)
        count(worker, 4)
        shards.restart(lost)
        while (token := worker.next_step()).joins == 1:
            push_ones(worker)
        assert (token.step, token.first_sample, values(worker)) == (step, 3 * step, {-step})


@pytest.mark.parametrize(
    ("before", "after", "folder"),
    [(2, 2, "c{shard}"), (2, 3, "c{shard}"), (3, 1, "all"), (2, 2, "all")],
)
def test_resuming_gives_the_bits_of_a_job_that_ran_through(processes, before, after, folder):
    gradients = np.random.default_rng(0).standard_normal((8, *SHAPES[1])).astype(np.float32)

    def train(servers, steps, fill):
        with join(servers, fill=fill, optimizer=libworker.Adam(lr=0.1), steps=steps) as worker:
            for token in worker.tokens():
                worker.push(1, gradients[token.first_sample])
            return worker.pull(1)

    shards = processes.shards(before, "--checkpoint-dir", folder)
    train(shards.servers, 5, fill=1)
    for shard in shards:
        shard.kill()
    shards = processes.shards(after, "--checkpoint-dir", folder)
    assert np.array_equal(train(shards.servers, 8, fill=2), train(None, 8, fill=1))


def test_an_ended_job_continues_only_for_more_steps(processes):
    shards = processes.shards(2, *FOLDERS)
    assert train_to(shards, 4) == {-4}
    assert train_to(shards, 4, fill=50) == {-4}
    assert train_to(shards, 6, fill=50) == {-6}


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_running_an_ended_job_again_leaves_its_checkpoints_alone(processes, tmp_path, mode):
    shards = processes.shards(2, *FOLDERS)
    train_to(shards, 3, mode=mode)
    train_to(shards, 6, mode=mode)
    before = set(tmp_path.glob("c?/*"))
    for _ in range(2):
        assert train_to(shards, 6, mode=mode) == {-6}
    for shard in shards:
        shard.stop()
    assert set(tmp_path.glob("c?/*")) == before
    assert stored_steps(tmp_path / "c0") == [3, 6]


def test_export_leaves_out_names_with_a_dot_and_checkpoints_keep_them(processes, tmp_path):
    shards = processes.shards(2, *FOLDERS)
    names = ["a.weight", ".schedule", "b"]

    def declared(fill):
        worker = libworker.Worker(shards.servers, optimizer=libworker.SGD(lr=1), timeout=100)
        for number, (name, shape) in enumerate(zip(names, SHAPES, strict=True)):
            worker.declare(name, np.full(shape, fill * (number + 1), np.float32))
        worker.join()
        return worker

    worker = declared(10)
    count(worker, 1)
    worker.close()
    processes.run("psctl", "export", "live.safetensors", "--ps", shards.servers)
    for shard in shards:
        shard.stop()
    processes.run("psctl", "export", "stored.safetensors", "--from", "c0", "c1")
    for file in ("live.safetensors", "stored.safetensors"):
        tensors = load_file(tmp_path / file)
        assert {name: {*t} for name, t in tensors.items()} == {"a.weight": {9}, "b": {29}}
    shards.restart(0), shards.restart(1)
    with declared(0) as worker:
        assert values(worker) == {9, 19, 29}


@pytest.mark.parametrize("with_worker", [True, False])
def test_sigterm_writes_one_more(processes, tmp_path, with_worker):
    shards = processes.shards(2, *FOLDERS)
    if with_worker:
        counting.start(processes, shards.servers).wait_for("^step 3 ")
    else:
        worker = join(shards.servers)
        count(worker, 4)
        worker.close()
    for shard in shards:
        shard.send(signal.SIGTERM)
    for shard in shards:
        shard.wait()
    export = processes.run("psctl", "export", "m.safetensors", "--from", "c0", "c1")
    step = int(export.wait_for(r"values of step (\d+)")[1])
    assert step >= 4
    assert all((t == -step).all() for t in load_file(tmp_path / "m.safetensors").values())


PAIR = [(1000,), (1000,)]  # a chunk each, on shards 0 and 1
DIE_IN_MID_STEP = f"""
import os, sys
from harness import counting, wait_until
worker = counting.join(sys.argv[1], {PAIR}, mode=sys.argv[2], transport="tcp")
for _ in range(int(sys.argv[3])):
    worker.next_step()
    counting.push_ones(worker, 2)
worker.next_step()
counting.values(worker, 2)
before = worker.stats.bytes_received
counting.push_ones(worker, 1)
wait_until(lambda: worker.stats.bytes_received >= before + 4000, "shard 0's answer")
os._exit(0)
"""


@pytest.mark.parametrize(
    ("mode", "steps", "before", "after"), [("sync", 3, 3, 3), ("sync", 0, 2, 2), ("async", 3, 2, 3)]
)
def test_sigterm_after_a_death_in_mid_step(processes, tmp_path, mode, steps, before, after):
    """Only shard 0 hears of the last step. A third shard holds nothing, and hears of none."""
    shards = processes.shards(before, *FOLDERS)
    processes.run(sys.executable, "-c", DIE_IN_MID_STEP, shards.servers, mode, steps)
    for shard in shards:
        shard.wait_for("is evicted")
        shard.stop()
    assert [stored_steps(tmp_path / name) for name in ("c0", "c1")] == [[steps + 1], [steps]]
    processes.run("psctl", "export", "m.safetensors", "--from", *tmp_path.glob("c?"))
    exported = {name: {*t} for name, t in load_file(tmp_path / "m.safetensors").items()}
    assert exported == {"v0": {-steps - 1}, "v1": {-steps}}

    shards = processes.shards(after, *FOLDERS)
    assert resumed_values(shards, mode, steps + 2) == {-steps - 2, -steps - 1}
    for shard in shards:
        shard.stop()
    for newest in tmp_path.glob(f"c?/step-{steps + 2:09}.*"):
        newest.unlink()
    assert resumed_values(processes.shards(after, *FOLDERS), mode, steps + 1) == {
        -steps - 1,
        -steps,
    }


def resumed_values(shards, mode, steps):
    with join(shards.servers, PAIR, fill=9, mode=mode, steps=steps) as worker:
        for _ in worker.tokens():
            push_ones(worker, 2)
        return values(worker, 2)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_is_named_and_skipped(processes, tmp_path, damage):
    shards = processes.shards(2, *FOLDERS)
    train_to(shards, 3)
    train_to(shards, 6)
    (newest,) = (tmp_path / "c1").glob("step-*6.shard*")
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 4
    newest.write_bytes(content[:-9] if damage == "cut" else content)
    shards.restart(0), shards.restart(1)
    with join(shards.servers, steps=9) as worker:
        assert (worker.next_step().step, values(worker)) == (3, {-3})
    assert newest.name in shards[1].stderr


def test_a_full_disk_fails_loudly_and_loses_nothing(processes, tmp_path):
    shards = processes.shards(2, *FOLDERS)
    with join(shards.servers) as worker:
        step = checkpoint_step(processes, shards, worker)
        before = {f: f.read_bytes() for f in tmp_path.glob("c?/*")}
        unlimited = resource.prlimit(shards[1].pid, resource.RLIMIT_FSIZE)
        resource.prlimit(shards[1].pid, resource.RLIMIT_FSIZE, (20_000, unlimited[1]))
        assert "the checkpoint failed on" in checkpoint(processes, shards, worker).wait(1).stderr
        shards[1].wait_for("error: the checkpoint of step .* failed")
        wait_until(lambda: set(tmp_path.glob("c?/*")) == set(before), "the half checkpoint to go")
        assert all(file.read_bytes() == content for file, content in before.items())
        resource.prlimit(shards[1].pid, resource.RLIMIT_FSIZE, unlimited)
        assert checkpoint_step(processes, shards, worker) > step
        assert worker.stats.joins == 1


def test_another_model_is_refused_and_restart_moves_checkpoints_aside(processes, tmp_path):
    shards = processes.shards(2, *FOLDERS)
    train_to(shards, 3)
    before = {f: f.read_bytes() for f in tmp_path.glob("c?/*")}
    other = [(5,), (100, 301), (7,)]
    with pytest.raises(libworker.RefusedError, match="another model: variable 'v1' is 100x301"):
        join(shards.servers, other)
    assert {f: f.read_bytes() for f in tmp_path.glob("c?/*")} == before
    assert train_to(shards, 1, shapes=other, restart=True) == {-1}
    assert sorted(f.read_bytes() for f in tmp_path.glob("c?/*/*")) == sorted(before.values())


def test_a_checkpoint_that_lacks_a_part_is_refused_by_name(processes):
    train_to(processes.shards(3, *FOLDERS), 2)
    with pytest.raises(libworker.RefusedError, match="lacks a sound file of shard 2/3"):
        join(processes.shards(2, *FOLDERS).servers)


@pytest.mark.parametrize("running", [True, False])
def test_export_gives_one_step_of_a_live_job(processes, tmp_path, running):
    servers = processes.shards(3, "--threads", 2).servers
    if running:
        counting.start(processes, servers, step_s=0).wait_for("^step 3 ")
    else:
        worker = join(servers)
        count(worker, 3)
        worker.close()
    export = processes.run("psctl", "export", "live.safetensors", "--ps", servers)
    step = int(export.wait_for(r"step (\d+)")[1])
    assert step >= 3
    assert all((t == -step).all() for t in load_file(tmp_path / "live.safetensors").values())


def test_async_jobs_resume_too(processes):
    shards = processes.shards(2, *FOLDERS)
    assert train_to(shards, 7, mode="async") == {-7}
    shards.restart(0), shards.restart(1)
    assert train_to(shards, 12, mode="async") == {-12}

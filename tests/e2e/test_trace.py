"""--trace and libworker's timeline: what they hold, their clock, and their limits."""

import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import libworker
from harness import ROOT, free_port, program
from harness.timeline import Timeline
from harness.training import small_fashion
from libworker import _native

EMULATED = "tests/trainer/worker/emulated_worker"
CNN = ("--model", "cnn", "--batch-size", 4, "--threads", 1)
ENDLESS = ("--steps", 10**9)
RESNET20_BYTES = 4 * (269722 + 1376)  # parameters and batch-norm statistics


def names(slices):
    return [each.name for each in slices]


def total_us(slices):
    return sum(each.end_us - each.begin_us for each in slices)


def test_layers_of_each_replica_and_input_and_chores(processes, tmp_path):
    data = ("--data", small_fashion(tmp_path / "data"), "--save", "cnn.safetensors")
    processes.run("worker", *CNN, *data, "--cpus", 2, "--steps", 3, "--trace", "t.json")
    timeline = Timeline(tmp_path / "t.json")
    steps = timeline.find("steps")
    assert names(steps) == ["step 0", "step 1", "step 2"]
    for replica in range(2):
        forward, backward = (
            [
                each
                for each in timeline.find(f"cpu {replica}: {way}", r"conv\d|fc1")
                if steps[1].begin_us <= each.begin_us and each.end_us <= steps[1].end_us
            ]
            for way in ("forward", "backward")
        )
        assert names(forward) == ["conv1", "conv2", "fc1"]
        assert names(backward) == names(reversed(forward))
        assert forward[-1].end_us <= backward[0].begin_us
        assert timeline.find(f"cpu {replica}: input waits", "wait for input")
    assert timeline.find("cpu 0: gradients", "sum over devices")
    assert timeline.find("work.*", "update .*", process=r"shard 0 \(embedded\)")
    assert names(timeline.find("chores")) == ["save", "evaluate"]


def test_a_device_is_timed_by_its_own_clock(processes, tmp_path):
    """The host queues an emulated step in no time. Five steps also wrap the ring of events."""
    flags = ("--model", "resnet50", "--batch-size", 12, "--gpus", 2, "--steps", 5)
    processes.run(program(EMULATED), *flags, "--trace", "t.json", env={"EMULATED_STEP_MS": "100"})
    timeline = Timeline(tmp_path / "t.json")
    assert len(timeline.find("steps")) == 5
    for device in range(2):
        track = f"emulated compute {device}: "
        assert 0.99 * 500000 < total_us(timeline.find(track + "(forward|backward)")) < 10**7
        assert len(timeline.find(track + "backward", "layer1.0.conv1")) == 5
        assert len(timeline.find(track + "input copies", "images to device")) >= 5
        assert {"sum over devices", "update"} <= set(names(timeline.find(track + "gradients")))


def test_each_worker_of_a_process_has_its_tracks(processes, tmp_path):
    flags = ("--cpus", 2, "--mode", "async", "--steps", 20)
    processes.run("worker", *CNN, *flags, "--trace", "t.json")
    timeline = Timeline(tmp_path / "t.json")
    assert timeline.find("steps")
    assert timeline.find("#2 steps")
    assert sorted(each.args["step"] for each in timeline.find("(#2 )?steps")) == list(range(20))


# ---- Several hosts


def on_clock(ahead_s):
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    return ["unshare", *user, "--time", f"--monotonic={ahead_s}", "--fork", "--kill-child"]


def assert_causes_come_first(timeline, steps):
    """No shard has a gradient before it was pushed, and no worker a value before its update."""
    slack_us = 2 * sum(e["args"]["error_us"] for e in timeline.metadata("psd_shard")) + 10
    assert slack_us < 200000
    for shard in range(2):
        for step in steps:
            work = timeline.find("work.*", process=f"shard {shard}", step=step)
            assert sum(each.args["bytes"] for each in work) == pytest.approx(
                RESNET20_BYTES, rel=0.1
            )
            updated_us = min(each.end_us for each in work if each.name.startswith("update"))
            for worker in (1, 2):
                own = f"worker {worker}"
                push = timeline.find(f"push to shard {shard}.*", process=own, step=step)[0]
                pull = timeline.find(f"pull from shard {shard}.*", process=own, step=step + 1)[0]
                arrival = next(each for each in work if each.args["worker"] == worker)
                assert push.begin_us - slack_us <= arrival.begin_us
                assert updated_us - slack_us <= pull.begin_us


@pytest.mark.parametrize(
    "files", [("all.json", "all.json"), ("a.json", "b.json")], ids=["shared", "apart"]
)
def test_four_clocks_become_one(processes, tmp_path, files):
    if subprocess.run([*on_clock(1), "true"], check=False).returncode != 0:
        pytest.skip("this machine does not let us make time namespaces")
    shards_ahead_s, workers_ahead_s = (900000, 77), (3000, 5000000)
    listen = ("--listen", "127.0.0.1:0", "--threads", 2)
    shards = [
        processes.start(*on_clock(ahead_s), program("psd"), "--shard", f"{index}/2", *listen)
        for index, ahead_s in enumerate(shards_ahead_s)
    ]
    servers = ",".join(shard.wait_for(r"listening on (\S+:\d+)")[1] for shard in shards)
    job = ("--ps", servers, "--workers", 2, "--steps", 4, "--transport", "tcp")
    workers = [
        processes.start(
            *(*on_clock(ahead_s), program(EMULATED), *job, "--trace", file),
            *("--model", "resnet20", "--batch-size", 128, "--gpus", 1),
            env={"EMULATED_STEP_MS": str(step_ms)},
        )
        for ahead_s, file, step_ms in zip(workers_ahead_s, files, (100, 2500), strict=True)
    ]
    for worker in workers:
        worker.wait()
    if files[0] != "all.json":
        (merge,) = re.findall(r"^jq .*", (ROOT / "docs/tracing.md").read_text(), re.M)
        processes.run("sh", "-c", merge)
    timeline = Timeline(tmp_path / "all.json")

    expected_s = sorted(shard - worker for shard in shards_ahead_s for worker in workers_ahead_s)
    found = sorted(
        (e["args"]["ahead_us"], e["args"]["error_us"]) for e in timeline.metadata("psd_shard")
    )
    for ahead_s, (ahead_us, error_us) in zip(expected_s, found, strict=True):
        assert abs(ahead_us - ahead_s * 10**6) <= error_us + 1
    assert_causes_come_first(timeline, range(3))

    slow = max((1, 2), key=lambda n: total_us(timeline.find(".*backward", process=f"worker {n}")))
    (process,) = {name for name in timeline.processes.values() if name.startswith(f"worker {slow}")}
    waits = timeline.find("waits, lane 1", process="shard 1", step=2)
    assert names(waits) == [f"wait for {process}"]
    assert total_us(waits) > 100000
    fast = f"worker {3 - slow}"
    assert total_us(timeline.find("waits", "wait for conv1.weight", fast)) > 300000
    for way in ("push to", "pull from"):
        frames = timeline.find(f"{way} shard .*", process=fast, step=2)
        assert sum(each.args["bytes"] for each in frames) == RESNET20_BYTES
    assert timeline.find(".*: values", "copy to device", fast)
    assert timeline.find(".*: gradients", "copy to host", fast)


def test_the_file_of_another_job_is_replaced(processes, tmp_path):
    shards = processes.shards(1)
    (tmp_path / "t.json").write_text("not a trace")
    for steps in (3, 2):
        flags = ("--ps", shards.servers, "--steps", steps, "--trace", "t.json")
        processes.run("worker", *CNN, "--cpus", 1, *flags)
        assert len(Timeline(tmp_path / "t.json").find("steps")) == steps
    assert sorted(path.name for path in tmp_path.iterdir()) == ["logs", "t.json"]


# ---- Faults


def test_after_an_eviction_a_lost_shard_and_sigint(processes, tmp_path):
    shards = processes.shards(2, "--timeout", 1)
    flags = ("--ps", shards.servers, *ENDLESS, "--trace", "t.json")
    model = ("--model", "resnet20", "--batch-size", 128, "--gpus", 1)
    worker = processes.start(program(EMULATED), *model, *flags, env={"EMULATED_STEP_MS": "120"})

    def go_on():
        """Twenty steps of 13 ms, in which it fetches the shards' slices twice."""
        lines = worker.stdout.count("images/sec")
        worker.wait_for("images/sec", lines + 3)

    go_on()
    worker.freeze()
    shards[0].wait_for("is evicted")
    worker.thaw()
    go_on()
    shards.restart(0)
    go_on()
    losses = worker.stderr.count("lost shard")
    shards[1].kill()
    worker.wait_for("lost shard", losses + 1)
    worker.send(signal.SIGINT)
    worker.wait()
    timeline = Timeline(tmp_path / "t.json")
    joins = timeline.find("joins")
    assert len(joins) >= 3
    for process in ("shard 0", "shard 1"):
        work = timeline.find("work.*", process=process)
        assert joins[0].begin_us < work[0].begin_us
        assert (
            joins[1].end_us < work[-1].end_us <= max(each.end_us for each in timeline.find("steps"))
        )


def test_a_shard_beyond_the_list_answers_while_another_is_down(processes, tmp_path):
    stray = processes.start("psd", "--listen", "127.0.0.1:0", "--shard", "1023/1024")
    servers = stray.wait_for(r"listening on (\S+:\d+)")[1] + f",127.0.0.1:{free_port()}"
    worker = processes.start("worker", *CNN, "--ps", servers, "--trace", "t.json")
    worker.wait_for("connection refused")
    processes.start("psd", "--listen", servers.split(",")[1], "--shard", "0/1024")
    assert "shard 1/1024 is missing from the list" in worker.wait(expect=1).stderr
    assert "shard 1023" not in (tmp_path / "t.json").read_text()


def test_an_unwritable_path_fails_at_the_start(processes, tmp_path):
    for path, reason in (("no/such/t.json", "create its folder first"), (".", "Is a directory")):
        worker = processes.run("worker", "--ps", "127.0.0.1:1", "--trace", path, expect=1)
        assert re.fullmatch(rf".*--trace: cannot write {path}: .*{reason}\n", worker.stderr)
    with pytest.raises(FileNotFoundError, match="cannot write the trace"):
        libworker.Worker(trace=tmp_path / "no/such/t.json")


def test_a_full_disk_is_an_error_but_loses_no_result(processes, tmp_path):
    flags = ("--cpus", 1, "--steps", 2, "--json", "run.json", "--trace", "/dev/full")
    worker = processes.run("worker", *CNN, *flags, expect=1)
    assert "--trace: cannot write /dev/full: No space left on device" in worker.stderr
    assert json.loads((tmp_path / "run.json").read_text())["finished"]


# ---- Anyone's loop


def test_a_python_loop_with_any_names(tmp_path, monkeypatch):
    odd = 'a"b\\c </script> %s%n é 😀'
    monkeypatch.chdir(tmp_path)
    with libworker.Worker(steps=2, trace="t.json") as worker:
        monkeypatch.chdir(ROOT)
        variable = worker.declare(odd, shape=(3,))
        worker.join()
        for _ in worker.tokens():
            with worker.span("outer\n\x01"), worker.span(odd):
                worker.push(variable, worker.pull(variable))
            with worker.span("x" + "é" * 1000, track=odd):
                pass
    timeline = Timeline(tmp_path / "t.json")
    assert sorted(names(timeline.find("loop"))) == [odd, odd, "outer??", "outer??"]
    assert names(timeline.find("push to shard 0.*")) == [odd, odd]
    assert names(timeline.find("work.*")) == [f"update {odd}"] * 2
    assert names(timeline.find(re.escape(odd))) == ["x" + "é" * 159] * 2


def test_an_exception_that_ends_python_leaves_the_trace(processes, tmp_path):
    script = """if True:
        import libworker
        worker = libworker.Worker(trace="t.json")
        worker.declare("w", shape=(3,))
        worker.join()
        worker.next_step()
        with worker.span("doomed"):
            1 / 0"""
    processes.run(sys.executable, "-c", script, expect=1)
    timeline = Timeline(tmp_path / "t.json")
    assert names(timeline.find("steps|loop")) == ["step 0", "doomed"]


@pytest.fixture
def bare_trace(tmp_path):
    """add() for an lw_trace with no worker, and a function that closes it and gives the file."""
    library, path = _native.library(), tmp_path / "t.json"
    trace = library.lw_trace_open(bytes(path))

    def close():
        assert library.lw_trace_close(trace) == 0
        return path

    return lambda *slice_: library.lw_trace_add(trace, *slice_), close


def test_slices_that_overlap_in_part_get_rows(bare_trace):
    add, close = bare_trace
    random = np.random.default_rng(0)
    for begin_ns, length_ns in random.integers(0, (10**7, 20000), (3000, 2)).tolist():
        assert add(b"track", b"slice", begin_ns, begin_ns + length_ns) == 0
    broken = b"\xff \xc0\x80 \xed\xa0\x80 \xf4\x90\x80\x80 \xe2\x82"
    assert add(b"bytes", broken, 0, 1) == 0
    assert add(b"track", b"backwards", 2, 1) == add(None, b"", 0, 1) == _native.EINVAL
    timeline = Timeline(close())
    assert len(timeline.find(r"track( \(\d+\))?")) == 3000
    assert timeline.find(r"track \(3\)")
    assert names(timeline.find("bytes")) == ["? ?? ??? ???? ??"]


def test_a_worker_keeps_the_newest_slices(bare_trace):
    add, close = bare_trace
    kept, dropped = 2**19, 70000
    for number in range(kept + dropped):
        add(b"track", b"%d" % number if number < dropped else b"0", 1000 * number, 1000 * number)
    add(b"track", b"a new name", 10**9, 10**9)
    text = close().read_text()
    assert text.count('"ph":"X"') == kept
    assert re.search(r'"ts":(\d+)', text)[1] == str(dropped + 1)
    assert f", {dropped + 1} slices dropped" in text
    assert text.count('"name":"(too many names)"') == 1


def test_a_shard_keeps_the_newest_slices(processes, tmp_path):
    """The traced worker stands still, while another overfills the lane's journal."""
    shards = processes.shards(1, "--threads", 1, "--timeout", 1000)
    script = """if True:
        import libworker, signal, sys
        with libworker.Worker(sys.argv[1], mode="async", trace="t.json") as worker:
            worker.declare("w", shape=(1,))
            worker.join()
            worker.next_step()
            signal.raise_signal(signal.SIGSTOP)"""
    traced = processes.start(sys.executable, "-c", script, shards.servers)
    os.waitid(os.P_PID, traced.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    with libworker.Worker(shards.servers, mode="async") as worker:
        variable = worker.declare("w", shape=(1,))
        worker.join()
        gradient = worker.gradient(variable)
        for _ in range(17000):
            worker.next_step()
            worker.push(variable, gradient)
        assert worker.take_waits().shard_cpu_ns > 0
    traced.thaw()
    traced.wait()
    timeline = Timeline(tmp_path / "t.json")
    assert len(timeline.find("work")) == 16384
    assert timeline.metadata("psd_shard")[0]["args"]["dropped"] == 17000 - 16384
    assert timeline.find("work")[-1].args["step"] >= 16999

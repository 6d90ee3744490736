"""`worker` trains: alone, through shards, and while processes come and go."""

import os
import pty
import re
import signal
import socket
import subprocess

import pytest

from harness import ROOT, free_port, program
from harness.training import (
    assert_same_bits,
    assert_same_training,
    small_fashion,
    start_job,
    start_worker,
)

STEP_LINE = r"^(\d+)\timages/sec: (\d+\.\d) \+/- (\d+\.\d) \(jitter = (\d+\.\d)\)\t(\d+\.\d{3})$"
ENDLESS = ("--steps", 10**9, "--eval-every", 0)


@pytest.fixture
def cnn(tmp_path):
    return ("--cpus", 1, "--data", small_fashion(tmp_path / "data"), "--batch-size", 16)


def test_with_no_flags_it_benchmarks_resnet50(processes):
    worker = processes.start("worker", env={"CUDA_VISIBLE_DEVICES": ""})
    worker.wait_for(r"^Sync: +True")
    assert re.search(r"^Model: +resnet50, 25557032 parameters$", worker.stdout, re.M)
    assert re.search(r"^Dataset: +synthetic.*224x224x3, 1000 classes$", worker.stdout, re.M)
    assert re.search(r"^Mode: .* 110 steps \(10 untimed\)$", worker.stdout, re.M)
    assert re.search(r"^Devices: +1 CPU replica .*no GPU is used: \w", worker.stdout, re.M)


def test_the_log_of_a_benchmark(processes):
    run = start_worker(processes, "--cpus", 2, "--model", "cnn", "--batch-size", 2)
    results, log = run.results, run.process.stdout
    lines = re.findall(STEP_LINE, log, re.M)
    assert [int(line[0]) for line in lines] == [1, *range(10, 101, 10)]
    assert lines[0][2:4] == ("0.0", "0.0")
    assert "\nStep\tImg/sec\ttotal_loss\n1\t" in log
    assert re.search(r"^Batch size: +4 global, 2 per device$", log, re.M)
    assert re.findall(r"^total images/sec: (.*)$", log, re.M) == [
        f"{results['images_per_sec']:.2f}"
    ]
    assert (results["steps"], results["timed_steps"], results["device"]) == (110, 100, "cpu")
    assert results["images_per_sec"] == pytest.approx(400 / results["seconds"])
    assert float(lines[-1][1]) == pytest.approx(results["worker_images_per_sec"], abs=0.051)
    assert float(lines[-1][4]) == pytest.approx(results["loss"], abs=0.00051)
    assert "top1" not in results
    assert "\r" not in log + run.process.stderr


def test_a_terminal_gets_a_progress_line(cnn):
    ours, theirs = pty.openpty()
    command = [program("worker"), *map(str, (*cnn, *ENDLESS))]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as worker:
        os.close(theirs)
        try:
            seen = b""
            while not re.search(rb"0%, \d+:\d\d:\d\d left: step \d+.*\r\x1b\[K\d+\timages", seen):
                seen += os.read(ours, 4096)
        finally:
            worker.kill()
            os.close(ours)


@pytest.mark.parametrize(
    "flags", [(), ("--mode", "async"), ("--wire", "bf16"), ("--wire", "int8")], ids=str
)
def test_two_workers_learn_through_two_shards(processes, tmp_path, flags):
    data = small_fashion(tmp_path / "data", train=4000, test=1000)
    common = ("--cpus", 1, "--data", data, "--batch-size", 32, "--epochs", 2, "--transport", "tcp")
    runs = start_job(processes, processes.shards(2).servers, (*common, *flags), (), ())
    first, second = (run.results for run in runs)
    assert first["top1"] == second["top1"] > 0.75
    assert first["top5"] > 0.98
    assert first["steps"] == second["steps"] == (250 if "async" in flags else 125)
    assert_same_bits(runs[0].values, runs[1].values)
    logs = [run.process.stdout for run in runs]
    assert logs[0].endswith(f"\ntop-1: {100 * first['top1']:.1f}%\n")
    assert "2 shards (2 over TCP" in logs[0]
    assert len(re.findall(r"^epoch 1\.\d\d \(step \d+\): top-1", "".join(logs), re.M)) == 1
    if "async" not in flags:
        assert first["images_per_sec"] == pytest.approx(8000 / first["seconds"])
        assert "came or went" not in logs[0]


def test_any_number_of_shards_gives_the_same_bits(processes, cnn):
    flags = (*cnn, "--steps", 12, "--deterministic")
    embedded = start_worker(processes, *flags)
    alone = start_worker(processes, *flags, "--ps", processes.shards(3).servers)
    assert_same_bits(alone.values, embedded.values)

    jobs = [
        start_job(processes, processes.shards(count).servers, flags, (), ("--transport", "tcp"), ())
        for count in (1, 2, 3)
    ]
    for job in jobs[1:]:
        assert_same_bits(job[0].values, jobs[0][0].values)
    reseeded = start_worker(processes, *flags, "--seed", 1)
    assert reseeded.results["loss"] != embedded.results["loss"]


def test_two_workers_at_32_match_one_at_64(processes, tmp_path):
    flags = ("--cpus", 1, "--model", "lenet", "--data", small_fashion(tmp_path), "--epochs", 1)
    flags += ("--precision", "fp32")
    initial = start_worker(processes, *flags, "--lr", 0, "--epochs", 0.01)
    one = start_worker(processes, *flags, "--batch-size", 64)
    two = start_job(processes, processes.shards(2).servers, (*flags, "--batch-size", 32), (), ())
    assert_same_training(two[0].values, one.values, initial.values)


def test_workers_may_start_before_their_shards(processes, cnn):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    run = start_worker(processes, *cnn, "--steps", 3, "--ps", ", ".join(reversed(addresses)))
    run.process.wait_for(rf"{addresses[1]}.*(?i:refused)")
    for index in (1, 0):
        processes.start("psd", "--shard", f"{index}/2", "--listen", addresses[index])
    assert run.results["steps"] == 3


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=str)
def test_a_worker_goes_and_the_other_finishes(processes, cnn, number):
    slow = ("--batch-size", 512)  # so that the job cannot end before the signal
    stays, goes = start_job(processes, processes.shards(2).servers, (*cnn, "--steps", 60), (), slow)
    goes.process.wait_for(STEP_LINE)
    goes.process.send(number)
    assert (stays.results["steps"], stays.results["finished"]) == (60, True)
    assert "Workers came or went" in stays.process.stdout
    if number != signal.SIGKILL:
        assert goes.results["finished"] is False
        assert not goes.file.exists()


def test_a_backup_worker_that_is_in_mid_step_at_the_end_gets_the_final_values(processes, cnn):
    flags = (*cnn, "--steps", 100, "--aggregate", 1)
    fast, slow = start_job(processes, processes.shards(2).servers, flags, (), ("--batch-size", 512))
    assert_same_bits(slow.values, fast.values)
    assert slow.results["steps"] == 100
    assert slow.results["late_steps"] > 0


def test_memory_stays_flat(processes, cnn):
    worker = processes.start("worker", *cnn, *ENDLESS, "--batch-size", 1, "--threads", 1)
    worker.wait_for(r"^200\timages")
    before = worker.memory_bytes()
    worker.wait_for(r"^2200\timages")
    assert worker.memory_bytes() - before < 256 << 10


def test_a_signal_ends_a_wait_for_shards(processes, cnn):
    worker = processes.start("worker", *cnn, "--ps", f"127.0.0.1:{free_port()}")
    worker.wait_for("(?i:refused)")
    assert "stopping on request" in worker.stop().stderr


@pytest.mark.parametrize("flags", [(), ("--cpus", 3, "--mode", "async")], ids=str)
def test_a_signal_saves_a_job_that_has_no_shards_to_keep_it(processes, cnn, flags):
    run = start_worker(processes, *cnn, *ENDLESS, *flags)
    run.process.wait_for(STEP_LINE, count=2)
    run.process.send(signal.SIGTERM)
    run.process.stop()  # timeout(1) also sends it twice
    assert run.results["steps"] >= 10
    assert run.values["bn1.running_mean"].any()


def test_a_resumed_job_has_the_bits_of_one_that_ran_through(processes, cnn):
    flags = (*cnn, "--steps", 200, "--deterministic", "--optimizer", "adam", "--augment", "crop")
    flags += ("--batch-size", 128)  # so that the job outlasts a checkpoint
    through = start_worker(processes, *flags)

    checkpoints = ("--checkpoint-dir", "c{shard}", "--checkpoint-steps", 7)
    shards = processes.shards(2, *checkpoints)
    first = start_worker(processes, *flags, "--ps", shards.servers).process
    for shard in shards:
        shard.wait_for("wrote the checkpoint of step [1-9]")
    for process in (first, *shards):
        process.kill()

    shards = processes.shards(2, *checkpoints)
    second = start_worker(processes, *flags, "--ps", shards.servers)
    second.process.wait_for(r"^30\timages")
    shards.restart(1)  # and so a rollback under a live worker
    assert_same_bits(second.values, through.values)
    assert re.search("resuming the job from the checkpoint of step [1-9]", second.process.stderr)


def test_a_loss_that_stays_non_finite_fails_and_saves_nothing(processes, cnn):
    for steps in (6, 10**9):
        run = start_worker(processes, *cnn, "--model", "lenet", "--lr", 1e30, "--steps", steps)
        assert "not been finite" in run.process.wait(expect=1).stderr
        assert not run.file.exists()


def test_values_that_the_last_step_spoils_are_not_saved(processes, cnn):
    flags = ("--variable-update", "replicated", "--steps", 1, "--lr", 1e30, "--weight-decay", 1e30)
    run = start_worker(processes, *cnn, *flags)
    assert "is not finite, so training has diverged" in run.process.wait(expect=1).stderr
    assert not run.file.exists()


def test_strangers_are_refused_and_the_job_goes_on(processes, cnn, tmp_path):
    shards = processes.shards(2)
    flags = (*cnn, *ENDLESS, "--ps", shards.servers)
    start = start_worker(processes, *cnn, "--steps", 1)
    job = start_worker(processes, *flags).process
    job.wait_for(STEP_LINE)
    start.process.wait()
    for other, complaint in [
        (("--model", "lenet"), r"conv1\.weight"),
        (("--seed", 1), "seed 1"),
        (("--augment", "flip"), "--augment is 'flip' here and 'none' there"),
        (("--label-smoothing", 0.1), "--label-smoothing is '0.1' here and '0' there"),
        (("--lr", 0.04), "--lr is '0.04' here and '0.04 for 128 images, scaled to the batch'"),
        (("--lr-schedule", "step:1,2"), "--lr-schedule is 'step:1,2:0.1' here and 'linear' there"),
        (("--lr-warmup-epochs", 5), "--lr-warmup-epochs is '5' here and '5, or 0.2 of the job"),
        (("--init-from", start.file), f"--init-from is '{start.file.name}' here and 'none' there"),
        (("--train-only", "fc2"), "frozen here and trained there"),
        (("--weight-decay-on", "weights"), "weight decay"),
        (
            ("--data", small_fashion(tmp_path / "other", train=500)),
            "500 images.*600 images|600 images.*500 images",
        ),
        (("--ps", shards.addresses[0]), "shard"),
        (("--ps", f"{shards.addresses[0]},{shards.addresses[0]}"), "shard|twice"),
    ]:
        refused = processes.run("worker", *flags, *other, expect=1)
        assert re.search(f"error: .*({complaint})", refused.stderr)
    host, port = shards.addresses[0].split(":")
    with socket.create_connection((host, int(port))) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
    job.wait_for(STEP_LINE, count=len(re.findall(STEP_LINE, job.stdout, re.M)) + 2)


def test_a_late_worker_may_differ_in_all_that_is_its_own(processes, cnn):
    flags = (*cnn, *ENDLESS, "--ps", processes.shards(1).servers, "--lr-schedule", "exponential")
    start_worker(processes, *flags).process.wait_for(STEP_LINE)
    own = ("--batch-size", 5, "--cpus", 2, "--variable-update", "distributed_replicated")
    same = ("--augment", "none", "--lr-schedule", "exponential:0.940", "--lr-warmup-epochs", 0)
    late = start_worker(processes, *flags, *own, *same, "--eval-every", 100).process
    assert late.wait_for(r"^Batch size: +(\d+) global")[1] == "26"


@pytest.mark.parametrize(
    ("flags", "status", "complaint"),
    [
        ("--gpus 4", 1, "cannot use the GPUs"),
        ("--batchsize 1", 2, "did you mean --batch-size"),
        ("--model resnet-50", 2, "did you mean resnet50"),
        ("--batch-size 0", 2, "--batch-size"),
        ("--gpu-ids 0,x", 2, "such as 0,2"),
        ("--steps 5 --epochs 1", 2, "give one"),
        ("--steps 5 --untimed-steps 5", 2, "greater than --untimed-steps"),
        ("--workers 2", 2, "needs --ps"),
        ("--data missing --job " + "x" * 81, 2, "--job: a job's name has 1 to 80 bytes"),
        ("--data missing --job a\x1bb", 2, "--job: the job's name 'a?b' has a control character"),
        ("--lr-schedule step:9,3", 2, "not a schedule"),
        ("--eval --data data", 2, "--init-from"),
        ("--model cnn --ps host", 1, "host"),
        ("--data missing", 1, "missing"),
        ("--data cut", 1, "train-images-idx3-ubyte"),
        ("--data data --model alexnet", 1, "--image-size"),
        ("--data data --train-only fc9", 1, "'fc9' matches no variable"),
        ("--data data --init-from data/t10k-labels-idx1-ubyte", 1, "t10k-labels"),
        ("--save missing/model", 1, "--save"),
        ("--save data", 1, "--save"),
        ("--json missing/results", 1, "--json"),
        ("--model cnn --logdir data/t10k-labels-idx1-ubyte/events", 1, "--logdir"),
    ],
)
def test_bad_input_gets_one_clear_line(processes, tmp_path, flags, status, complaint):
    small_fashion(tmp_path / "data")
    os.truncate(small_fashion(tmp_path / "cut") / "train-images-idx3-ubyte", 5000)
    worker = processes.run(
        "worker", *flags.split(), expect=status, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert worker.stdout == ""
    assert complaint in worker.stderr.splitlines()[0]
    assert len(worker.stderr.splitlines()) <= status  # wrong usage may add a pointer to --help


def demo(processes, tmp_path, *flags):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    environment = {
        "PSD_BUILD": str(program("worker").parents[1]),
        "FASHION_MNIST": str(small_fashion(tmp_path / "data")),
        "TMPDIR": str(scratch),
    }
    return processes.start(ROOT / "deploy/demo.sh", *flags, env=environment)


def assert_nothing_left(script, tmp_path):
    assert not list((tmp_path / "scratch").iterdir())
    members = subprocess.run(["pgrep", "-g", str(script.pid)], capture_output=True, check=False)
    assert members.stdout.split() == [str(script.pid).encode()]  # which is not yet reaped


@pytest.mark.parametrize(("flags", "status"), [((), 0), (("--model", "none"), 2)])
def test_the_demo_ends_cleanly(processes, tmp_path, flags, status):
    script = demo(processes, tmp_path, *flags).wait(expect=status)
    assert bool(re.search(r"\ntop-1: \d+\.\d%\n$", script.stdout)) == (status == 0)
    assert_nothing_left(script, tmp_path)


def test_the_demo_cleans_up_when_it_is_stopped(processes, tmp_path):
    script = demo(processes, tmp_path, *ENDLESS)
    script.wait_for(STEP_LINE)
    script.stop(expect=128 + signal.SIGTERM)
    assert_nothing_left(script, tmp_path)


def test_json_to_a_redirected_stdout_keeps_the_log(processes, cnn):
    output = processes.run("worker", *cnn, "--steps", 2, "--json", "/dev/stdout").stdout
    assert "total images/sec" in output
    assert '"steps": 2' in output

"""The closing sentence names the cause that was planted, on every worker.

Compute is emulated, so that a busy machine stretches it little, and each planted delay is many
times a fast worker's step.
"""

import json
import re

import pytest

from harness import program, wait_until
from harness.images import photograph
from harness.psctl import status
from harness.training import small_fashion, start_worker

EMULATED = "tests/trainer/worker/emulated_worker"
RESNET20 = ("--model", "resnet20", "--batch-size", 128)  # 1 MB, and 0.1 of EMULATED_STEP_MS
FAST_MS, SLOW_MS = 20, 300
SLOW_MBIT = 30  # 290 ms each way


def run_job(processes, shards, *flags, step_ms, hosts=None, own=None, steps=5):
    """A worker for each step time. Returns each one's results, with its pid."""
    together = ("--ps", shards.servers, "--workers", len(step_ms), "--gpus", 1, *flags)
    workers = [
        processes.start(
            *(program(EMULATED), *together, "--steps", steps, "--untimed-steps", 1),
            *("--json", f"{index}.json", *(own[index] if own else ())),
            host=hosts[index] if hosts else None,
            env={"EMULATED_STEP_MS": str(10 * milliseconds)},
        )
        for index, milliseconds in enumerate(step_ms)
    ]
    every = []
    for index, worker in enumerate(workers):
        log = worker.wait().stdout
        results = json.loads((processes.folder / f"{index}.json").read_text())
        assert re.findall(r"^bounded by .*", log, re.M) == [results["bound_sentence"]]
        every.append(results | {"pid": worker.pid})
    return every


def with_reno(hosts):
    """BBR's losses can stall one flow for most of so short a run."""
    for host in hosts:
        host.sysctl("ipv4.tcp_congestion_control", "reno")
    return hosts


def assert_bound(results, cause, pattern):
    sentence = results["bound_sentence"]
    assert results["bound"] == cause, sentence
    assert re.search(pattern, sentence), sentence
    assert results["bound_share"] > 0.4, sentence
    assert (results["bound_worker"] is None) == (cause != "worker")


def assert_blames(results, culprit, shards, advice="--aggregate"):
    number = shards[0].wait_for(rf"worker (\d+) \(\S+ pid {culprit['pid']}\) joined")[1]
    pattern = rf"^bounded by worker {number} \(\S+ pid {culprit['pid']}\): .*{advice}"
    assert_bound(results, "worker", pattern)
    assert results["bound_worker"] == int(number)


def test_with_nothing_planted_it_is_compute(processes):
    shards = processes.shards(2)
    for results in run_job(processes, shards, *RESNET20, "--transport", "tcp", step_ms=[300, 300]):
        share = f"{100 * results['bound_share']:.0f}%"
        assert_bound(results, "compute", rf"^bounded by emulated compute: .* {share} of the time; ")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (("--transport", "tcp"), "--aggregate"),
        (("--deterministic",), "--aggregate"),
        (("--mode", "async", "--max-staleness", 1), "--max-staleness"),
    ],
    ids=["sync", "deterministic", "async-bounded"],
)
def test_a_slow_worker_is_named(processes, flags, advice):
    shards = processes.shards(2, "--threads", 2)
    steps = 15 if "async" in flags else 5
    step_ms = [FAST_MS, 2 * FAST_MS, SLOW_MS]
    *others, slow = run_job(processes, shards, *RESNET20, *flags, step_ms=step_ms, steps=steps)
    for results in others:
        assert_blames(results, slow, shards, advice)
    assert_bound(slow, "compute", "other workers waited for it for .*smaller --batch-size")


def test_two_slow_workers_are_not_taken_for_the_link(processes):
    shards = processes.shards(1)
    step_ms = [FAST_MS, SLOW_MS, SLOW_MS]
    fast, *slow = run_job(
        processes, shards, *RESNET20, "--transport", "tcp", step_ms=step_ms, steps=4
    )
    assert_bound(fast, "worker", rf"pid ({slow[0]['pid']}|{slow[1]['pid']})\)")
    assert [each["bound"] for each in slow] == ["compute", "compute"]


@pytest.mark.parametrize(
    "flags", [("--mode", "async"), ("--aggregate", 1)], ids=["async", "backup"]
)
def test_a_slow_worker_that_nobody_waits_for_is_not_blamed(processes, flags):
    shards = processes.shards(2)
    fast, slow = run_job(processes, shards, *RESNET20, *flags, step_ms=[120, 300], steps=12)
    assert_bound(fast, "compute", "of the time; try more GPUs")
    late = "came too late to count" if "--aggregate" in flags else "of the time; try more GPUs"
    assert_bound(slow, "compute", late)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_slow_link_to_the_shard(processes, network, mode):
    server, *hosts = with_reno(network.hosts(3))
    server.shape(2 * SLOW_MBIT)
    shards = processes.shards(1, hosts=[server])
    flags, steps = (*RESNET20, "--mode", mode), 4 if mode == "sync" else 8
    for each in run_job(processes, shards, *flags, step_ms=[FAST_MS] * 2, hosts=hosts, steps=steps):
        assert_bound(each, "link", "^bounded by the link's rate: .*try --wire int8")
        rates = re.search(r"with ([\d.]+) Mbit/s out and ([\d.]+) in", each["bound_sentence"])
        assert all(1 < float(rate) < 2 * SLOW_MBIT for rate in rates.groups())


def test_a_slow_link_between_hosts_that_each_have_a_shard(processes, network):
    """Each shard always waits for the other host's worker, which is no fault of that one."""
    hosts = with_reno(network.pair(mbit=SLOW_MBIT))
    shards = processes.shards(2, hosts=hosts)
    for each in run_job(processes, shards, *RESNET20, step_ms=[FAST_MS] * 2, hosts=hosts, steps=4):
        assert_bound(each, "link", " in; try --wire int8")


def test_one_shard_with_a_full_link_beside_one_of_its_workers(processes, network):
    """Somebody's gradients always come last, and the worker on the shard's host waits for all."""
    hosts = with_reno(network.hosts(5, mbit=3 * SLOW_MBIT))
    shards = processes.shards(1, hosts=hosts[:1])
    for each in run_job(processes, shards, *RESNET20, step_ms=[FAST_MS] * 5, hosts=hosts, steps=9):
        assert_bound(each, "link", "try more shards .* up to 5|their closing lines")


def test_a_long_link(processes, network):
    near, far = with_reno(network.pair(round_trip_ms=180))
    shards = processes.shards(1, hosts=[far])
    flags = ("--model", "lenet", "--image-size", 8, "--wire", "int8")
    (results,) = run_job(processes, shards, *flags, step_ms=[1], hosts=[near], steps=12)
    assert_bound(results, "link", r"link's delay: .* trip of 1\d\d ms; try a larger --batch-size")
    assert results["bound_limit"] == "delay"


def test_one_worker_with_a_slow_link(processes, network):
    server, *hosts = with_reno(network.hosts(3))
    hosts[1].shape(SLOW_MBIT)
    shards = processes.shards(2, hosts=[server, server])
    fast, slow = run_job(processes, shards, *RESNET20, step_ms=[FAST_MS] * 2, hosts=hosts, steps=4)
    assert_blames(fast, slow, shards)
    assert_bound(slow, "link", "other workers waited for it .*its own link")


@pytest.fixture
def large_images(tmp_path):
    """A PNG is decoded whole, however small the model's input."""
    first = tmp_path / "photograph.png"
    photograph(400, 400, seed=0).save(first, compress_level=1)
    for number in range(20):
        path = tmp_path / f"data/{'ab'[number % 2]}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.hardlink_to(first)
    return ("--model", "lenet", "--image-size", 8, "--data", tmp_path / "data")


def test_slow_input(processes, large_images):
    shards = processes.shards(1)
    batches = [("--batch-size", 1), ("--batch-size", 20)]
    fast, slow = run_job(processes, shards, *large_images, step_ms=[1, 1], own=batches, steps=8)
    assert_bound(slow, "input", "waited for images for .* other workers waited for it")
    assert slow["bound_share"] == pytest.approx(slow["input_wait"])
    assert_blames(fast, slow, shards)


def test_a_shard_that_cannot_keep_up(processes):
    shards = processes.shards(1, "--threads", 1)
    flags = ("--model", "resnet18", "--batch-size", 1, "--optimizer", "adam")
    (results,) = run_job(processes, shards, *flags, step_ms=[0.1])
    assert_bound(results, "shards", r"busiest thread, on shard 0, ran for [1-9]\d*%")


def start_endless(processes, shards, *flags):
    job = ("--ps", shards.servers, "--gpus", 1, "--steps", 10**9, *RESNET20, *flags)
    return start_worker(processes, *job, worker=program(EMULATED), env={"EMULATED_STEP_MS": "50"})


def test_a_shard_that_was_lost(processes):
    shards = processes.shards(1, "--timeout", 1)
    run = start_endless(processes, shards, "--transport", "tcp")
    run.process.wait_for("images/sec")
    shards[0].freeze()
    run.process.wait_for("lost shard 0")
    lines = run.process.stdout.count("images/sec")
    shards[0].thaw()
    run.process.wait_for("images/sec", lines + 1)
    run.process.stop()
    assert_bound(run.results, "fault", "^bounded by lost shards: this worker joined again")


def test_a_wait_that_never_ended_is_not_put_on_the_link(processes):
    shards = processes.shards(1, "--timeout", 1000)
    run, stuck = (
        start_endless(processes, shards, "--transport", "tcp", "--workers", 2) for _ in range(2)
    )
    run.process.wait_for("images/sec")
    stuck.process.freeze()
    wait_until(
        lambda: any(w.get("awaited_seconds") for w in status(processes, shards.servers)["workers"]),
        "a long wait",
        pause_s=0.1,
    )
    run.process.stop()
    assert_bound(run.results, "fault", "^bounded by a stall: ")


def test_a_real_run_and_its_evaluation(processes, tmp_path):
    data = ("--cpus", 1, "--data", small_fashion(tmp_path / "data", test=200))
    trained = start_worker(
        processes, *data, "--model", "resnet20", "--batch-size", 100, "--steps", 3
    )
    assert_bound(trained.results, "compute", "^bounded by compute: .*try a GPU")
    evaluated = start_worker(processes, *data, "--eval", "--init-from", trained.file)
    assert_bound(evaluated.results, "compute", "^bounded by compute: .*try a GPU or more cores")
    assert evaluated.process.stdout.splitlines()[-1].startswith("top-1: ")

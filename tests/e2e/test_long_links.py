"""Links with a delay. These look at TCP's state and count trips; tests/bench has the times."""

import re

import pytest

from harness import counting, wait_until

SHAPES = [(250_000,)]
INITIAL_WINDOW = 10


def data_connection(host):
    """What `ss` says of the one that has carried most both ways, as numbers by name."""
    every = [
        {name: int(number) for name, number in re.findall(r"(\w+):(\d+)", line)}
        for line in host.shell("ss --tcp --info --numeric --no-header --oneline").splitlines()
    ]
    return max(every, key=lambda it: min(it.get("bytes_received", 0), it.get("bytes_sent", 0)))


@pytest.mark.parametrize("secret", ["", "none"])
def test_a_pause_keeps_the_congestion_window(processes, network, secret):
    """Linux would halve it again and again, on the worker and on the shard."""
    hosts = near, far = network.pair(round_trip_ms=40)
    for host in hosts:
        host.use_congestion_control("cubic")
        host.sysctl("ipv4.tcp_slow_start_after_idle", 1)
    shards = processes.shards(1, *(("--secret-file", secret) if secret else ()), hosts=[far])
    options = {"shapes": SHAPES, "step_s": 1.8, "secret_file": secret or None}
    worker = counting.start(processes, shards.servers, near, steps=3, **options)
    worker.wait_for("^step 1 ")
    wait_until(lambda: data_connection(far).get("bytes_acked", 0) > 2e6, "the first step's values")
    windows = []

    def pause_is_over():
        windows.append([data_connection(host)["cwnd"] for host in hosts])
        return "step 2 " in worker.stdout

    wait_until(pause_is_over, "the next step", pause_s=0.2)
    for each in zip(*windows, strict=True):
        assert min(each) > max(each[0] / 2, INITIAL_WINDOW)
    assert worker.wait().stdout.endswith("done [-3.0]\n")


@pytest.mark.parametrize(("elements", "paced"), [(10_000, False), (500_000, True)])
def test_only_large_steps_are_paced(processes, network, elements, paced):
    """Pacing would add a quarter of a round trip to a small one. Both end within a path's tick."""
    hosts = near, far = network.pair(round_trip_ms=10)
    for host in hosts:
        host.use_congestion_control("cubic")
    shards = processes.shards(1, hosts=[far])
    options = {"shapes": [(elements,)], "step_s": 0.2, "steps": 1000}
    worker = counting.start(processes, shards.servers, near, **options)
    worker.wait_for("^step 4 ")
    for host in hosts:
        assert bool(re.search(r"pacing_rate \S+/", host.shell("ss --tcp --info"))) == paced


@pytest.mark.parametrize("threads", [1, 4])
def test_connections_share_a_slow_link_in_small_turns(processes, network, monkeypatch, threads):
    """One that had given the kernel its usual 256 KiB could get that far ahead of the other."""
    monkeypatch.setenv("PSD_IO_THREADS", str(threads))
    near, far = network.pair()
    shards = processes.shards(2, hosts=[far, far])
    worker = counting.start(processes, shards.servers, near, shapes=[(400_000,)], steps=10**6)
    worker.wait_for("^step 5 ")  # fast enough for each connection to get a thread
    near.shape(30)
    worker.wait_for(f"^step {len(worker.stdout.splitlines()) + 3} ")
    unsent = []

    def has_ten_samples():
        unsent.extend(map(int, re.findall(r"notsent:(\d+)", near.shell("ss --tcp --info"))))
        return len(unsent) >= 10

    wait_until(has_ten_samples, "gradients in the kernel")
    assert max(unsent) < 128 * 1024


def test_far_workers_join_and_recover_together(processes, network):
    """They send ahead of the answers. The data connections are those that were dialled ahead."""
    near, far = network.pair(round_trip_ms=40)
    shards = processes.shards(2, "--threads", 2, hosts=[far, far])
    workers = [
        counting.start(processes, shards.servers, near, workers=3, steps=40) for _ in range(3)
    ]
    workers[0].wait_for("^step 2 world 3")
    dialled = re.search(r"TcpActiveOpens +(\d+)", near.shell("nstat -asz TcpActiveOpens"))
    assert int(dialled[1]) == 3 * 2 * (1 + 2)
    shards.restart(1)
    assert all("step 39 world 3 join 2" in worker.wait().stdout for worker in workers)
    (end,) = {worker.stdout.splitlines()[-1] for worker in workers}
    assert re.fullmatch(r"done \[(-(3[89]|40).0(, )?)+\]", end)  # the loss voids a step or two

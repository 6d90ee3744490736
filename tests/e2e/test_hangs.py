"""Waits that heartbeats alone would never end: a loop that hangs, and one dead connection."""

import contextlib
import ctypes
import os
import select
import socket
import threading
import time
from pathlib import Path

import pytest

from harness import counting, in_threads, psctl, wait_until
from harness.counting import count, join, push_ones, values

SOON = ("--timeout", 1, "--step-timeout", 0.5)


def pair(shards, **options):
    return in_threads(*2 * [lambda: join(shards.servers, workers=2, **options)])


def run_out(worker):
    for _ in worker.tokens():
        push_ones(worker)
    return values(worker)


@pytest.mark.parametrize(
    "options",
    [{}, {"deterministic": True}, {"mode": "async"}, {"mode": "async", "max_staleness": 1}],
)
@pytest.mark.parametrize("where", ["before its token", "before its pushes", "between them"])
def test_a_hung_loop_is_evicted_and_the_job_ends(processes, options, where):
    shards = processes.shards(2, *SOON)
    hung, sound = pair(shards, steps=6, **options)
    if where != "before its token":
        hung.next_step()
    if where == "between them":
        hung.push(2, hung.pull(2))  # zeros
    assert max(run_out(sound)) <= -4
    assert shards[0].stderr.count("is evicted: it kept the others waiting") == 1
    assert sound.stats.joins == 1
    sound.finish()
    assert hung.next_step() is None
    assert hung.stale


def test_an_evicted_loop_is_told_why_and_joins_again(processes, caplog):
    shards = processes.shards(2, *SOON)
    with join(shards.servers) as hung:
        count(hung, 2)
        hung.next_step()
        newcomer = counting.start(processes, shards.servers)
        newcomer.wait_for("world 1")
        assert hung.next_step().joins == 2
    assert "psd evicted this worker: it kept the others waiting" in caplog.text


def test_a_usual_step_may_be_longer_than_the_limit(processes):
    shards = processes.shards(1, "--timeout", 1, "--step-timeout", 0.8)
    fast, slow = pair(shards, steps=3)

    def dawdle():
        for token in slow.tokens():
            time.sleep(1.2 if token.step else 0.5)
            push_ones(slow)

    assert in_threads(lambda: run_out(fast), dawdle)[0] == {-3}
    assert "is evicted" not in shards[0].stderr


def test_psctl_evicts_by_id(processes):
    shards = processes.shards(2)
    with join(shards.servers) as hung:
        hung.next_step()
        other = counting.start(processes, shards.servers)
        shards[0].wait_for("worker 2 .* joined")
        missing = processes.run("psctl", "evict", 7, "--ps", shards.servers, expect=1)
        assert "no worker 7" in missing.stderr
        assert "not 'x'" in processes.run("psctl", "evict", "x", "--ps", ":1", expect=2).stderr
        evict = processes.run("psctl", "evict", 1, "--ps", shards.servers)
        assert f"pid {os.getpid()}" in evict.stdout
        other.wait_for("step 5 world 1")
        assert [w["id"] for w in psctl.status(processes, shards.servers)["workers"]] == [2]


@pytest.mark.parametrize("beside", [False, True])
def test_stop_ends_a_job_with_a_hung_loop(processes, beside):
    shards = processes.shards(2, "--timeout", 1, "--checkpoint-dir", "c")
    hung = join(shards.servers)
    count(hung, 3)
    other = counting.start(processes, shards.servers) if beside else None
    while hung.next_step().world < 1 + beside:
        push_ones(hung)
    assert "stopped 2 shards" in processes.run("psctl", "stop", "--ps", shards.servers).stdout
    for shard in shards:
        shard.wait()
    assert not other or "done [-" in other.wait().stdout
    assert hung.next_step() is None
    processes.run("psctl", "export", "out", "--from", "c")


def test_stop_reaches_a_worker_that_waits_for_a_dead_shard(processes):
    shards = processes.shards(2)
    worker = counting.start(processes, shards.servers)
    worker.wait_for("^step 2 ")
    shards[1].kill()
    worker.wait_for(f"waiting for {shards.addresses[1]}")
    assert "cannot reach" in processes.run("psctl", "stop", "--ps", shards.servers, expect=1).stderr
    assert worker.wait().stdout.endswith("stale\n")


class Firewall:
    """Passes connections on to a shard, until it forgets one and drops what comes."""

    def __init__(self, target):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.ends, self.forgotten = [], set()  # the near and far end of each, in turn
        self.target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self.open = True
        self.thread = threading.Thread(target=self.serve)
        self.thread.start()

    def serve(self):
        while self.open:
            live = [end for end in self.ends if end.fileno() >= 0]
            for end in select.select([self.listener, *live], [], [], 0.05)[0]:
                if end is self.listener:
                    self.ends += [end.accept()[0], socket.create_connection(self.target)]
                else:
                    self.forward(self.ends.index(end))

    def forward(self, index):
        data = b""
        with contextlib.suppress(OSError):
            data = self.ends[index].recv(1 << 20)
        if not data:
            self.ends[index].close()
        if index not in self.forgotten:
            with contextlib.suppress(OSError):
                far = self.ends[index ^ 1]
                far.sendall(data) if data else far.shutdown(socket.SHUT_WR)

    def close(self):
        self.open = False
        self.thread.join()
        for end in (self.listener, *self.ends):
            end.close()


@pytest.mark.parametrize("directions", [{2}, {3}, {2, 3}], ids=["up", "down", "both"])
def test_a_forgotten_data_connection_costs_one_timeout(processes, directions):
    shards = processes.shards(1, "--timeout", 0.6, "--threads", 1)
    with (
        contextlib.closing(Firewall(shards.servers)) as firewall,
        join(firewall.address, transport="tcp", steps=8) as worker,
    ):
        count(worker, 2)
        firewall.forgotten = directions
        assert max(run_out(worker)) <= -6
        assert worker.stats.joins == 2


@contextlib.contextmanager
def stalled_lane(shard):
    """Stops that one thread, as a pass over a huge model would."""
    tasks = Path(f"/proc/{shard.pid}/task").iterdir()
    (lane,) = (int(task.name) for task in tasks if (task / "comm").read_text() == "psd-lane\n")
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    seize, interrupt, detach, any_thread = 0x4206, 0x4207, 17, 0x40000000
    assert ptrace(seize, lane, None, None) == 0, os.strerror(ctypes.get_errno())
    ptrace(interrupt, lane, None, None)
    os.waitpid(lane, any_thread)
    yield
    ptrace(detach, lane, None, None)


def test_a_lane_that_is_long_busy_costs_no_worker(processes):
    shards = processes.shards(1, "--timeout", 1, "--threads", 1)
    worker = counting.start(processes, shards.servers, transport="tcp")
    worker.wait_for("^step 2 ")
    with stalled_lane(shards[0]):
        worker.wait_for("waits for one of its threads")
    steps = worker.stdout.count("step")
    wait_until(lambda: worker.stdout.count("step") > steps + 3, "more steps")
    assert "join 2" not in worker.stdout

"""Processes that a worker forks, as a DataLoader does, harm nothing."""

import os
import sys

import pytest

import libworker
from harness import wait_until
from harness.counting import count, join, values

# Takes a token, and forks a child that outlives it.
PARENT = """
import os, signal, sys
from harness.counting import join
worker = join(sys.argv[1] or None, transport=sys.argv[2])
worker.next_step()
address = worker.embedded_address
if os.fork() == 0:
    print("child", os.getpid(), address, flush=True)
signal.pause()
"""


def start_parent(processes, servers, transport):
    parent = processes.start(sys.executable, "-c", PARENT, servers, transport)
    return parent, parent.wait_for(r"child (\d+) (\S+)")


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_a_killed_worker_is_evicted_at_once_while_its_child_lives(processes, transport):
    shards = processes.shards(2, "--timeout", 3600)
    parent, child = start_parent(processes, shards.servers, transport)
    with join(shards.servers) as worker:
        parent.kill()
        count(worker, 2)
        worker.next_step()
        assert values(worker) == {-2}
    assert "is evicted" in shards[0].stderr
    os.kill(int(child[1]), 0)  # raises if the child is gone


def test_an_embedded_shard_ends_with_its_owner_while_a_child_lives(processes):
    parent, child = start_parent(processes, "", "auto")
    with join(child[2]) as guest:
        parent.kill()

        def is_cut_off():
            try:
                guest.get_state(0)
            except libworker.LostError:
                return True

        wait_until(is_cut_off, "the guest to lose the shard")
        guest.close()
    with open("/proc/net/unix") as sockets:
        assert child[2] not in sockets.read()
    os.kill(int(child[1]), 0)


# Each child scribbles on the buffers, trains a job of its own, and exits through every handler.
SCRIBBLER = """
import os, sys
from harness.counting import count, join, values
with join(sys.argv[1] or None, steps=3) as worker:
    for token in worker.tokens():
        worker.wait(1)
        value, gradient = worker.value(1), worker.gradient(1)
        gradient[...] = 1
        if os.fork() == 0:
            assert (value == -token.step).all() and (gradient == 1).all()
            gradient[...] = 100
            with join(None, fill=9) as own:
                count(own, 2)
                own.next_step()
                print(values(own), flush=True)
            sys.exit(0)
        assert os.wait()[1] == 0
        worker.push(1, gradient)
    print(worker.pull(1).min(), worker.pull(1).max(), worker.stats.joins)
"""


@pytest.mark.parametrize("embedded", [True, False])
def test_a_child_that_writes_trains_and_exits_changes_nothing(processes, embedded):
    servers = "" if embedded else processes.shards(2).servers
    lines = processes.run(sys.executable, "-c", SCRIBBLER, servers).stdout.splitlines()
    assert lines == [*3 * ["{7.0}"], "-3.0 -3.0 1"]


# Calls the C library itself, since the Python class has a check of its own.
CALLER = """
from libworker import _native
library = _native.library()
worker = library.lw_create(None)
for _ in range(1000):
    library.lw_keep_state(worker)
"""


def test_the_check_for_a_fork_costs_no_system_call(processes, tmp_path):
    processes.run("strace", "-e", "trace=getpid", "-o", "calls", sys.executable, "-c", CALLER)
    assert 0 < (tmp_path / "calls").read_text().count("getpid") < 100

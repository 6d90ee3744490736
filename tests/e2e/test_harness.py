"""Tests rely on these: a wrong exit fails, nothing is left running, and links are as asked."""

import os
import select
import sys

import pytest

from harness import Processes, wait_until

LISTEN = """
import socket, time
server = socket.create_server(("", 5000))
print("listening", flush=True)
time.sleep(600)
"""
CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], 5000), float(sys.argv[2]))"
TIME_CONNECTS = """
import socket, sys, timeit
connect = lambda: socket.create_connection((sys.argv[1], 5000))
print(1000 * min(timeit.repeat(connect, number=1, repeat=4)))
"""


def test_a_wrong_status_or_a_missing_line_fails(processes):
    process = processes.run("sh", "-c", "echo the reason >&2; exit 3", expect=3)
    with pytest.raises(AssertionError, match="the reason"):
        process.wait()
    with pytest.raises(AssertionError, match="exit status 3"):
        process.wait_for("reason", count=2)


def test_grandchildren_are_killed(tmp_path):
    with Processes(tmp_path) as processes:
        parent = processes.start("sh", "-c", "sleep 600 & echo $!")
        pidfd = os.pidfd_open(int(parent.wait().stdout))
    wait_until(lambda: select.select([pidfd], [], [], 0)[0], "the grandchild's end")
    os.close(pidfd)


@pytest.mark.parametrize("switched", [False, True])
def test_a_link_can_be_long(processes, network, switched):
    near, far = network.hosts(2, 100, 80) if switched else network.pair(100, 80)
    processes.start(sys.executable, "-c", LISTEN, host=far).wait_for("listening")
    timed = processes.run(sys.executable, "-c", TIME_CONNECTS, far.address, host=near)
    assert 80 <= float(timed.stdout) < 160


@pytest.mark.parametrize(("switched", "round_trip_ms"), [(False, 0), (True, 0), (True, 2)])
def test_a_link_can_be_cut_and_mended(processes, network, switched, round_trip_ms):
    near, far = network.hosts(2, 100, round_trip_ms) if switched else network.pair(100)
    processes.start(sys.executable, "-c", LISTEN, host=far).wait_for("listening")
    processes.run(sys.executable, "-c", CONNECT, far.address, 60, host=near)
    far.cut()
    lost = processes.run(sys.executable, "-c", CONNECT, far.address, 0.1, host=near, expect=1)
    assert "timed out" in lost.stderr
    far.mend()
    processes.run(sys.executable, "-c", CONNECT, far.address, 60, host=near)
    assert near.sent_bytes() > 0

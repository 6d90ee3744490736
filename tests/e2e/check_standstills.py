"""--metrics with a shard or a client that stands still. These take seconds, so run on request."""

import contextlib
import ctypes
import os
import time
from pathlib import Path

import pytest

from harness import wait_until
from harness.counting import count, finish_step, join
from harness.metrics import METRICS, Page, address_of, connect, page_with, request

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 17, 0x4206, 0x4207, 0x40000000


def test_a_shard_that_stood_still_blames_no_worker(processes):
    (shard,) = shards = processes.shards(1, *METRICS)
    with join(shards.servers, workers=2) as fast, join(shards.servers, workers=2) as slow:
        count(fast, 1)
        page_with(shard, lambda page: page.by_worker("steps_total")[1])
        began = time.monotonic()
        before = Page(shard).by_worker("waited_for_seconds_total")[2]
        shard.freeze()
        time.sleep(3.1)
        shard.thaw()
        count(slow, 1)
        finish_step(fast, slow)
        after = Page(shard).by_worker("waited_for_seconds_total")[2]
        assert after - before < time.monotonic() - began - 3


def test_health_fails_while_a_lane_hangs(processes):
    (shard,) = shards = processes.shards(1, *METRICS, "--timeout", 1)
    address, threads = address_of(shard), Path(f"/proc/{shard.pid}/task").iterdir()
    lane = next(int(path.name) for path in threads if "psd-lane" in (path / "comm").read_text())
    ptrace = ctypes.CDLL(None).ptrace
    with contextlib.closing(join(shards.servers)):
        if ptrace(PTRACE_SEIZE, lane, None, None) < 0:
            pytest.skip("this system does not let a process trace its child")
        try:
            ptrace(PTRACE_INTERRUPT, lane, None, None)
            os.waitpid(lane, WAIT_FOR_THREADS)
            assert request(address, "/metrics")[0].status == 503
            wait_until(lambda: request(address, "/healthz")[0].status == 503, "the probe to fail")
        finally:
            ptrace(PTRACE_DETACH, lane, None, None)
    wait_until(lambda: request(address, "/healthz")[0].status == 200, "the probe to pass")
    assert "psd_workers" in Page(shard)


def test_a_client_that_trickles_is_cut_off(processes):
    (shard,) = processes.shards(1, *METRICS)
    address, descriptors = address_of(shard), shard.descriptors()
    with connect(address) as client, pytest.raises(ConnectionError):  # noqa: PT012
        client.sendall(b"GET /metrics HTTP/1.1\r\n")
        for _ in range(300):
            client.sendall(b"A: b\r\n")
            time.sleep(0.1)
    assert request(address, "/healthz")[1] == "ok\n"
    wait_until(lambda: shard.descriptors() <= descriptors, "the connections to close")

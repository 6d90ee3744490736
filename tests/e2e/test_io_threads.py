"""A worker's I/O threads. tests/chaos runs them under ThreadSanitizer."""

import json

import pytest

import libworker
from harness import counting, traffic


@pytest.mark.parametrize("kind", traffic.KINDS)
def test_threads_share_the_bytes_in_the_clear_and_behind_tls(processes, network, monkeypatch, kind):
    monkeypatch.setenv("PSD_IO_THREADS", "8")
    hosts = network.pair()
    shards = processes.shards(2, "--threads", 2, hosts=hosts)
    for worker in traffic.run(processes, kind, shards.servers, hosts[0], transport="tcp"):
        reads = json.loads(worker.stdout)
        assert len(reads) == 4, "one for each data connection"
        assert min(reads) > sum(reads) / 20


def test_shared_memory_needs_only_one(processes, monkeypatch):
    monkeypatch.setenv("PSD_IO_THREADS", "8")
    for worker in traffic.run(processes, "values", processes.shards(2).servers, None):
        assert len(json.loads(worker.stdout)) == 1


def test_a_wrong_number_is_named(monkeypatch):
    monkeypatch.setenv("PSD_IO_THREADS", "0")
    with pytest.raises(libworker.Error, match="PSD_IO_THREADS takes a whole number from 1 to 64"):
        counting.join(None)

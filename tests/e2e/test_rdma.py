"""RDMA on a host without a device for it. tests/rdma has the rest."""

import re
import socket
import struct

import pytest

import libworker
from harness import ROOT, counting

VERSION = re.findall(r"PROTOCOL_VERSION (\d+)", (ROOT / "proto/message.h").read_text())[0]
HELLO = bytes([8, int(VERSION)])
ABSENT = "this host has no RDMA device|PSD_RDMA_DEVICE is 'absent'"


@pytest.fixture(autouse=True)
def no_device(monkeypatch):
    monkeypatch.setenv("PSD_RDMA_DEVICE", "absent")


def test_asking_for_it_fails_at_once_and_says_why(processes):
    servers = processes.shards().servers
    with pytest.raises(libworker.Error, match=f"cannot use RDMA: ({ABSENT})"):
        counting.join(servers, transport="rdma")
    trainer = ("worker", "--model", "lenet", "--ps", servers, "--transport", "rdma")
    processes.run(*trainer, expect=1).wait_for(ABSENT)


def test_a_shard_loads_the_library_only_for_a_client_that_asks(processes):
    (shard,) = shards = processes.shards(1, "--secret-file", "none")

    def has_verbs():
        with open(f"/proc/{shard.pid}/maps") as maps:
            return "libibverbs" in maps.read()

    def ask(header):
        host, port = shards.servers.split(":")
        with socket.create_connection((host, int(port))) as line:
            for number, body in ((1, HELLO), (120, header)):
                line.sendall(struct.pack("<3sBII", b"psd", number, len(body), 0) + body)
            return line.makefile("rb").read()

    with counting.join(shards.servers, transport="tcp", secret_file="none") as worker:
        counting.count(worker, 2)
        assert b"named no RDMA address" in ask(b"")
        assert not has_verbs()
        gid, mtu, tag = b"\x1a\x10" + bytes(16), b"\x28\x03", b"\x3a\x20" + bytes(32)
        assert b"on the shard's side: " in ask(gid + mtu + tag)
        assert has_verbs()
        counting.count(worker, 2)

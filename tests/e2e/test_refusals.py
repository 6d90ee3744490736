"""Bad input to psd, psctl and libworker: one clear line, and no harm to a running job."""

import os
import random
import re
import shutil
import socket
import struct

import numpy as np
import pytest

import libworker
from harness import in_threads, program, psctl, wait_until
from harness.counting import SHAPES, count, join, values


def connect(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), timeout=100)


def await_close(connection):
    with connection:
        try:
            while connection.recv(4096):
                pass
        except ConnectionResetError:
            pass


def assert_unharmed(worker, steps_so_far):
    count(worker, 1)
    worker.next_step()
    assert (values(worker), worker.stats.joins) == ({-steps_so_far - 1}, 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("psd --shard 2/2", "shards count from 0, so the last is 1/2"),
        ("psd --shard 1", "--shard takes I/N"),
        ("psd --listen 50000", "has no port"),
        ("psd --listen ::1:50000", r"as [::1]:50000"),
        ("psd --checkpoint-steps 5 --checkpoint-dir none", "contradicts --checkpoint-dir none"),
        ("psd --thread 2", "--threads"),
        ("psctl stats --ps :1", "status"),
        ("psctl status", "--ps"),
        ("psctl export --ps :1", "the file to write"),
        ("psctl status --ps :1,:1", "listed twice"),
    ],
)
def test_wrong_usage(processes, words, message):
    run = processes.run(*words.split(), expect=2)
    assert message in run.stderr
    assert run.stdout == ""


def test_a_port_in_use_is_named_and_a_stopped_psd_frees_it(processes):
    shards = processes.shards(1)
    with join(shards.servers, transport="tcp") as worker:
        second = processes.run("psd", "--listen", shards.servers, expect=1)
        assert f"cannot listen on {shards.servers}: address already in use" in second.stderr
        assert len(second.stderr.splitlines()) == 1
        assert_unharmed(worker, 0)
        shards[0].stop()
        processes.start("psd", "--listen", shards.servers).wait_for("listening on")


def test_missing_doubled_and_foreign_shards_are_named(processes):
    ours, theirs, trio = processes.shards(2), processes.shards(2), processes.shards(3)
    alias = ours.addresses[0].replace("127.0.0.1", "localhost")
    with join(ours.servers) as worker, join(theirs.servers):
        for servers, message in [
            ([ours.addresses[0]], "shard 1/2 is missing"),
            ([ours.addresses[0], alias], "shard 0/2 is listed twice"),
            ([ours.addresses[1], theirs.addresses[1]], "shard 1/2 is doubled"),
            ([ours.addresses[0], trio.addresses[1]], "different sets"),
            ([ours.addresses[0], theirs.addresses[1]], f"{theirs.addresses[1]} is foreign"),
        ]:
            with pytest.raises(libworker.RefusedError, match=message):
                join(",".join(servers))
        assert_unharmed(worker, 0)


def test_a_running_job_is_safe_from_a_list_with_an_idle_strangers_shard(processes):
    ours, idle = processes.shards(2, "--timeout", 1.5), processes.shards(2, "--timeout", 1.5)
    with join(ours.servers) as worker:
        for mixed in (
            [ours.addresses[0], idle.addresses[1]],
            [idle.addresses[0], ours.addresses[1]],
        ):
            with pytest.raises(libworker.RefusedError, match="is foreign: the job on"):
                join(",".join(mixed))
        assert_unharmed(worker, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shapes": [(5,), (300, 100), (7,)]}, "'v1' is 300x100 here and 100x300 there"),
        ({"shapes": SHAPES[:2]}, "'v2' is missing here"),
        ({"mode": "async"}, "the mode is 'async' here and 'sync' there"),
        ({"optimizer": libworker.Adam()}, "the optimizer is 'Adam' here and 'SGD' there"),
        ({"steps": 7}, "the length in steps is 7 here and 9 there"),
        ({"data": "other"}, "the data is 'other' here"),
        ({"wire": "bf16"}, "the wire format"),
    ],
)
def test_a_worker_that_differs_is_refused(processes, change, message):
    servers = processes.shards(2).servers
    with join(servers, steps=9) as worker:
        with pytest.raises(libworker.RefusedError, match=message):
            join(servers, **change)
        assert_unharmed(worker, 0)


def test_nonsense_closes_only_its_own_connection(processes):
    shards = processes.shards(1, "--secret-file", "none")
    hello = b"psd\x01" + struct.pack("<II", 2, 0) + b"\x08\x02"
    with join(shards.servers, transport="tcp", secret_file="none") as worker:
        for sent, reason in [
            (b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", "it speaks HTTP"),
            (random.Random(1).randbytes(5000), "it does not speak psd's protocol"),
            (b"psd\x01" + struct.pack("<II", 1 << 31, 0), "a header of 2147483648 bytes"),
            (hello[:-1] + b"\x01", "psd speaks protocol 2 and its client 1"),
            (
                hello + b"psd\x12" + struct.pack("<II", 0, 1 << 31),
                "Reset frame with 2147483648 bytes",
            ),
            (hello + b"psd\x04" + struct.pack("<II", 0, 0), "an unexpected Work frame"),
        ]:
            connection = connect(shards.servers)
            connection.sendall(sent)
            await_close(connection)
            shards[0].wait_for(f"closed the connection from 127.0.0.1:.*{reason}")
        assert_unharmed(worker, 0)


def test_a_job_too_large_is_refused_before_it_is_allocated(processes):
    shards = processes.shards(1, "--max-memory", "64M")
    with pytest.raises(libworker.RefusedError, match=r"needs 8192.0 MiB.*--max-memory"):
        join(shards.servers, [(1 << 30,)])
    assert shards[0].memory_bytes("VmPeak") < 1 << 30
    with join(shards.servers) as worker:
        assert_unharmed(worker, 0)


def test_running_out_of_descriptors_harms_no_job(processes):
    shard = processes.start(
        "prlimit",
        "--nofile=64:64",
        program("psd"),
        "--listen",
        "127.0.0.1:0",
        "--checkpoint-dir",
        "c",
    )
    address = shard.wait_for(r"listening on (\S+)")[1]
    with join(address) as worker:
        crowd = [connect(address) for _ in range(200)]
        await_close(crowd[0])
        assert psctl.status(processes, address)["state"] == "running"
        assert_unharmed(worker, 0)
    shard.wait_for("wrote the checkpoint of step 1")
    await_close(crowd[-1])  # the last stranger's time for a handshake runs out
    shard.wait_for("did not finish its handshake in 10 s")
    for connection in crowd:
        connection.close()


def test_workers_beyond_the_limit_of_open_files_are_refused_by_name(processes):
    flags = ("--listen", "127.0.0.1:0", "--threads", 1)
    shard = processes.start("prlimit", "--nofile=64:64", program("psd"), *flags)
    address = shard.wait_for(r"listening on (\S+)")[1]
    limit = r"limit of 64 open files leaves room for 12 workers; raise its ulimit -n"
    with pytest.raises(libworker.RefusedError, match=f"waits for 20 workers.*{limit}"):
        join(address, workers=20)

    def come():
        try:
            return join(address, workers=12, steps=3, transport="tcp")
        except libworker.RefusedError as refusal:
            return str(refusal)

    results = in_threads(*20 * [come])
    workers = [result for result in results if not isinstance(result, str)]
    assert len(workers) == 12
    assert all(re.search(limit, result) for result in results if isinstance(result, str))
    shard.wait_for(f"closed the connection .*{limit}")
    assert psctl.status(processes, address)["state"] == "running"
    in_threads(*(lambda worker=worker: count(worker, 3) for worker in workers))
    assert all(w.next_step() is None and values(w) == {-3} for w in workers)
    assert sum(worker.stats.joins for worker in workers) == 12


def test_live_workers_must_agree_on_their_settings(processes, caplog):
    def join_with(timeout=None, **settings):
        worker = libworker.Worker(shards.servers, timeout=timeout)
        worker.declare("x", shape=(1,))
        for name, value in settings.items():
            worker.declare_setting(name, value)
        worker.join()
        return worker

    shards = processes.shards(1)
    first = join_with(rate=0.1, augment="flip")
    for settings, message in [
        ({"rate": 0.2, "augment": "flip"}, "rate is '0.2' here and '0.1' there"),
        ({"rate": 0.1}, "augment is 'flip' there and unset here"),
        ({"rate": 0.1, "augment": "flip", "z": 1}, "z is '1' here and unset there"),
    ]:
        with pytest.raises(libworker.RefusedError, match=message):
            join_with(**settings)
    join_with(augment="flip", rate=0.1).close()
    processes.run("psctl", "evict", 1, "--ps", shards.servers)
    with pytest.raises(TimeoutError):  # the job is still the evicted worker's
        join_with(timeout=0.5, rate=0.2)
    assert first.next_step().joins == 2
    first.close()
    join_with(rate=0.2).finish()
    assert "goes on with this worker's settings: rate is '0.2' here" in caplog.text


def test_both_ends_must_hold_the_secret(processes, tmp_path):
    (tmp_path / "right").write_text("correct horse\n")
    (tmp_path / "windows").write_bytes(b"\xef\xbb\xbfcorrect horse\r\n")
    (tmp_path / "wrong").write_text("battery staple\n")
    guarded, open_ = (
        processes.shards(1, "--secret-file", "right").servers,
        processes.shards(1, "--secret-file", "none").servers,
    )
    with join(guarded, secret_file=tmp_path / "windows") as worker:
        for servers, secret, message in [
            (guarded, tmp_path / "wrong", "different secrets"),
            (guarded, None, "different secrets"),
            (open_, None, "only the client, not psd, has a secret"),
            (guarded, "none", "only psd, not its client, has a secret"),
            (open_, tmp_path / "right", "only the client, not psd, has a secret"),
        ]:
            with pytest.raises(libworker.RefusedError, match=message):
                join(servers, secret_file=secret)
        stop = processes.run("psctl", "stop", "--ps", guarded, expect=1)
        assert "different secrets" in stop.stderr
        assert psctl.status(processes, guarded, "--secret-file", "right")["state"] == "running"
        assert_unharmed(worker, 0)


def test_psd_warns_once_beyond_loopback_without_a_secret(processes, network):
    (host,) = network.hosts(1)
    for flags, warnings in [
        ((":0", "--secret-file", "none"), 1),
        ((":0",), 0),
        (("127.0.0.1:0", "--secret-file", "none"), 0),
    ]:
        shard = processes.start("psd", "--listen", *flags, host=host)
        shard.wait_for("listening on")
        assert shard.stderr.count("anyone who reaches this port") == warnings


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start psd as another user")
def test_shared_memory_is_not_open_to_another_user(processes):
    with open(program("psd"), "rb") as binary:  # the build may lie where others cannot look
        copy = f"/dev/shm/psd-test-{os.getpid()}"
        with open(copy, "wb") as out:
            shutil.copyfileobj(binary, out)
    try:
        os.chmod(copy, 0o755)
        nobody = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
        flags = ("--listen", "127.0.0.1:0", "--secret-file", "none", "--checkpoint-dir", "none")
        address = processes.start(*nobody, copy, *flags).wait_for(r"listening on (\S+)")[1]
    finally:
        os.unlink(copy)
    with join(address, secret_file="none") as worker:
        assert worker.stats.shared_shards == 0
        assert_unharmed(worker, 0)


def test_calls_out_of_order_are_errors_and_do_no_harm():
    with join(None) as worker:
        ones = np.ones(5, np.float32)
        with pytest.raises(libworker.OrderError, match="get a token from lw_next_step first"):
            worker.push(0, ones)
        with pytest.raises(libworker.OrderError, match="must come before lw_join"):
            worker.declare("late", shape=(1,))
        worker.next_step()
        worker.push(0, ones)
        with pytest.raises(libworker.OrderError, match="pull it after the next lw_next_step"):
            worker.pull(0)
        with pytest.raises(libworker.OrderError, match="pushed in this step already"):
            worker.push(0, ones)
        worker.next_step()
        assert values(worker, 1) == {-1}


def test_status_shows_the_job_and_survives_a_lost_shard(processes):
    shards = processes.shards(2)
    assert psctl.status(processes, shards.servers)["state"] == "no job"
    with join(shards.servers, steps=50) as worker:
        count(worker, 3)
        worker.next_step()
        status = psctl.status(processes, shards.servers)
        assert (status["state"], status["step"], status["steps"]) == ("running", 3, 50)
        assert [w["host"] for w in status["workers"]] == [
            f"{socket.gethostname()} pid {os.getpid()}"
        ]
        assert "Step: 3 of 50" in processes.run("psctl", "status", "--ps", shards.servers).stdout
        shards[1].kill()
        wait_until(lambda: worker.stale, "the worker to notice")
        status = psctl.status(processes, shards.servers, expect=1)
        assert [shard["state"] for shard in status["shards"]] == ["running", "unreachable"]

"""Names that come late, move, or are slow to look up. No question leaves the test's namespaces."""

import json
import signal
import sys
import time
from collections.abc import Iterator

import pytest

from harness import counting, program, wait_until
from harness.names import NameServer

SHARD = "shard.test:50000"


@pytest.fixture
def names(network, tmp_path) -> Iterator[NameServer]:
    with NameServer(network.hosts(1)[0], tmp_path / "etc") as server:
        yield server


def start_worker(processes, names, host, **options):
    words = (sys.executable, counting.__file__, SHARD, json.dumps(options))
    return processes.start(*names.wrap(*words), host=host)


def start_psctl(processes, names, host, verb="status", servers=SHARD):
    return processes.start(*names.wrap(program("psctl"), verb, "--ps", servers), host=host)


def start_shard(processes, host, *flags):
    shard = processes.start("psd", *flags, host=host)
    shard.wait_for("listening")
    return shard


def swallow_packets(host, *addresses):
    """With no neighbour entry, the sender would soon learn that nobody is there."""
    for address in addresses:
        host.shell(f"ip neighbour replace {address} lladdr 02:00:00:00:00:01 dev eth0")


def test_a_worker_follows_a_name_that_comes_late_and_then_moves(processes, network, names):
    client, old, new = network.hosts(3)
    flags = ("--timeout", 1, "--checkpoint-dir", "kept", "--checkpoint-steps", 5)
    shard = start_shard(processes, old, *flags)
    worker = start_worker(processes, names, client)
    worker.wait_for(f"waiting for {SHARD}: its name does not resolve")
    refused = start_psctl(processes, names, client).wait(1)
    assert "its name does not resolve" in refused.stdout + refused.stderr
    names.addresses["shard.test"] = [old.address]
    worker.wait_for("^step 1 ")
    start_psctl(processes, names, client, "checkpoint").wait()

    # The machine dies without a word, and for a while the name still leads to it.
    old.cut()
    swallow_packets(client, old.address)
    names.asked.clear()
    shard.kill()
    start_shard(processes, new, *flags)
    wait_until(lambda: names.asked, "the worker to get the old address again")
    names.addresses["shard.test"] = [new.address]
    worker.wait_for("the job rolls back to the checkpoint")
    worker.wait_for("join 2")
    start_psctl(processes, names, client, "stop").wait()
    last_step = int(worker.wait().stdout.splitlines()[-2].split()[1])
    assert f"done [-{last_step + 1}.0]" in worker.stdout


def test_slow_answers_and_dead_addresses_do_not_use_up_the_time_to_greet(processes, network, names):
    """Each takes more than the 5 s in which a shard must answer. They run side by side."""
    client, server = network.hosts(2)
    start_shard(processes, server)
    dead = ["10.77.0.201", "10.77.0.202"]
    swallow_packets(client, *dead)
    # The C library puts an address last if it must be reached from another subnet.
    client.shell("ip address add 10.78.0.1 dev eth0")
    client.shell(f"ip route add {server.address} dev eth0 src 10.78.0.1")
    server.shell("ip route add 10.78.0.1 dev eth0")
    names.addresses = {"shard.test": [server.address], "stale.test": [*dead, server.address]}
    start = time.monotonic()
    past_the_dead = start_psctl(processes, names, client, servers="stale.test:50000")
    wait_until(lambda: names.asked.count("stale.test") == 2, "both questions of psctl")
    names.answering.clear()
    worker = start_worker(processes, names, client, steps=3)
    psctl = start_psctl(processes, names, client)
    for each in (worker, psctl):
        each.wait_for(f"waiting for {SHARD}.*: its name is being looked up")
    assert past_the_dead.status is None or time.monotonic() - start > 7
    names.answering.set()
    assert "done [-3.0]" in worker.wait().stdout
    assert "no answer" not in worker.stderr
    psctl.wait()
    past_the_dead.wait()


def test_a_worker_leaves_while_its_lookup_hangs(processes, network, names):
    (client,) = network.hosts(1)
    names.answering.clear()
    worker = start_worker(processes, names, client)
    wait_until(lambda: names.asked, "a question")
    worker.send(signal.SIGINT)
    worker.wait(None, timeout_s=25)  # the C library waits for twice 30 s
    assert "KeyboardInterrupt" in worker.stderr


def test_psctl_looks_up_more_names_than_it_has_threads_for(processes, network, names):
    (client,) = network.hosts(1)
    names.addresses = {f"s{i}.test": ["127.0.0.1"] for i in range(70)}
    servers = ",".join(f"{name}:50000" for name in names.addresses)
    psctl = start_psctl(processes, names, client, servers=servers).wait(1)
    assert set(names.asked) == set(names.addresses)
    assert "connection refused" in psctl.stdout + psctl.stderr


def test_psd_waits_for_its_own_name(processes, network, names):
    here, elsewhere = network.hosts(2)
    listen = names.wrap(program("psd"), "--listen", SHARD)
    impatient = processes.run(*listen, "--timeout", 0.5, host=here, expect=1)
    assert f"cannot listen on {SHARD}: its name does not resolve; give" in impatient.stderr
    stopped, psd = (processes.start(*listen, "--timeout", 100, host=here) for _ in range(2))
    for each in (stopped, psd):
        each.wait_for(f"waiting to listen on {SHARD}: its name does not resolve")
    stopped.stop()
    names.addresses["shard.test"] = [elsewhere.address]
    psd.wait_for("its name leads to no address of this host")
    names.addresses["shard.test"] = [here.address]
    psd.wait_for(f"listening on {here.address}:50000")

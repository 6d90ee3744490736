"""RDMA on a real verbs stack. run.sh runs this as root in a guest, whose devices it changes.

Soft-RoCE works only in the first network namespace. So two devices lie there, at the ends of one
cable: the workers use one and the shards the other. TCP crosses the tests' usual hosts.
"""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from chaos import counting as storms
from chaos import test_sanitizers as sanitizers
from harness import ROOT, Process, Processes, counting, storm_worker, traffic, wait_until
from harness.storm import Mishap, plan

ENDS = {"near": 1, "far": 2}
TIMEOUT_S = 5  # an emulated processor is slow
LARGE = [(600_000,)]


def shell(script: str) -> str:
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE).stdout.decode()


def plug(end: str) -> None:
    shell(f"rdma link add {end} type rxe netdev {end}0")


def raise_cable() -> None:
    for end in ENDS:
        shell(f"ip link set {end}0 mtu 9000 up")
    for end, own in ENDS.items():
        shell(f"ip neighbour replace 10.78.0.{3 - own} lladdr 02:00:00:00:00:0{3 - own} dev {end}0")


def impair(how: str) -> None:
    for end in ENDS:
        shell(f"tc qdisc replace dev {end}0 root netem limit 100000 {how}")


def cable_bytes() -> int:
    return sum(int(Path(f"/sys/class/net/{end}0/statistics/tx_bytes").read_text()) for end in ENDS)


def queue_pairs() -> int:
    return shell("rdma resource show qp").count("type RC")


@pytest.fixture(autouse=True)
def cable(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    assert "tests/rdma/guest.sh" in Path("/proc/1/cmdline").read_text(), "use tests/rdma/run.sh"
    shell(
        "ip link add near0 address 02:00:00:00:00:01 type veth peer far0 address 02:00:00:00:00:02"
    )
    for end, number in ENDS.items():
        shell(f"ip address add 10.78.0.{number}/24 dev {end}0")
        shell(f"echo 1 >/proc/sys/net/ipv4/conf/{end}0/accept_local")
    raise_cable()
    for end in ENDS:
        plug(end)
    start = Processes.start

    def start_at_its_end(self: Processes, *words: object, env=None, **options) -> Process:
        device = "far" if words[0] == "psd" else "near"
        return start(self, *words, env={"PSD_RDMA_DEVICE": device, **(env or {})}, **options)

    monkeypatch.setattr(Processes, "start", start_at_its_end)
    yield
    shell("ip link delete near0")
    wait_until(lambda: not shell("rdma link"), "the devices to go")


@pytest.fixture
def job(processes, network):
    """Two shards on one host, and what starts a worker on another."""
    near, far = network.pair()
    shards = processes.shards(2, "--timeout", TIMEOUT_S, hosts=[far, far])

    def start(**options):
        options = {"transport": "rdma", "shapes": LARGE, "step_s": 0.5, **options}
        return counting.start(processes, shards.servers, near, **options)

    return shards, start


def finish(processes, network, shards, *workers):
    """Every value has counted each step once."""
    processes.run("psctl", "stop", "--ps", shards.servers, host=network._hosts[0])
    steps = int(shards[0].wait_for(r"ended after (\d+) steps")[1])
    for worker in workers:
        assert worker.wait().stdout.splitlines()[-1] == f"done [{-steps}.0]"


@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize("kind", traffic.KINDS)
def test_each_kind_of_traffic_is_exact_and_leaves_tcp(
    processes, network, monkeypatch, kind, threads
):
    monkeypatch.setenv("PSD_IO_THREADS", threads)
    near, far = network.pair()
    shards = processes.shards(2, "--threads", 2, hosts=[far, far])
    workers = traffic.run(processes, kind, shards.servers, near, transport="rdma")
    assert "go by RoCE, and are not encrypted" in workers[0].stderr
    assert cable_bytes() > 20e6
    seed_bytes = 4 * traffic.ELEMENTS if kind == "values" else 0
    assert near.sent_bytes() + far.sent_bytes() < seed_bytes + 500_000
    wait_until(lambda: queue_pairs() == 0, "the shards to free their queue pairs")


def test_nothing_is_loaded_unasked_and_transports_mix(processes, network, job):
    shards, start = job

    def has_verbs(process):
        return "libibverbs" in Path(f"/proc/{process.pid}/maps").read_text()

    usual = start(transport="auto")
    usual.wait_for("^step 3 ")
    assert not any(map(has_verbs, (usual, *shards)))
    asking = start()
    asking.wait_for("world 2", count=3)
    assert all(map(has_verbs, (asking, *shards))) and not has_verbs(usual)
    finish(processes, network, shards, usual, asking)


def test_a_shard_on_the_same_host_shares_memory(processes, network):
    near, far = network.pair()
    shards = processes.shards(2, hosts=[near, far])
    worker = counting.start(processes, shards.servers, near, transport="rdma")
    worker.wait_for("^step 3 ")
    assert queue_pairs() == 2


def test_a_wrong_secret_gets_no_queue_pair(processes, job):
    shards, start = job
    (processes.folder / "other").write_text("another secret, of a sufficient length")
    (processes.folder / "other").chmod(0o600)
    start(secret_file="other").wait(expect=1).wait_for("secret")
    assert "libibverbs" not in Path(f"/proc/{shards[0].pid}/maps").read_text()


def test_what_an_end_lacks_is_named(processes, network):
    near, far = network.pair()
    shard = processes.shards(hosts=[far])
    command = (sys.executable, counting.__file__, shard.servers, '{"transport": "rdma"}')

    def complaint(*prefix, **env):
        return processes.run(*prefix, *command, expect=1, host=near, env=env).stderr

    assert "PSD_RDMA_DEVICE is 'near:2', which is no active port" in complaint(
        PSD_RDMA_DEVICE="near:2"
    )
    assert re.search(
        "no RDMA to .*: cannot register .* set `ulimit -l unlimited`",
        complaint("prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"),
    )
    shell("rdma link delete far")
    assert "on the shard's side: PSD_RDMA_DEVICE is 'far', which" in complaint()
    plug("far")
    processes.run(*command[:-1], '{"transport": "rdma", "steps": 3}', host=near)


def test_killed_and_frozen_processes(processes, network, job):
    shards, start = job
    survivor, victim, sleeper = (start(workers=3) for _ in range(3))
    survivor.wait_for("world 3", count=3)
    victim.kill()
    survivor.wait_for("world 2", count=3)
    sleeper.freeze()
    survivor.wait_for("world 1", count=3)
    sleeper.thaw()
    sleeper.wait_for("world 2 join 2", count=3)
    shards.restart(1)
    survivor.wait_for("world 2 join 2", count=3)
    wait_until(lambda: queue_pairs() == 8, "only the live connections to be left")


def test_a_cut_of_rdma_alone_is_named_and_survived(processes, network, job):
    _, start = job
    worker = start()
    worker.wait_for("^step 3 ")
    impair("loss 100%")
    worker.wait_for("no RDMA to .*: .*; trying again")
    impair("")
    worker.wait_for("join 2", count=3)
    wait_until(lambda: queue_pairs() == 4, "only the live connections to be left")


def test_lost_and_late_packets_change_no_value(processes, network):
    near, far = network.pair()
    shards = processes.shards(2, hosts=[far, far])
    impair("loss 0.3% delay 1ms")
    traffic.run(processes, "values", shards.servers, near, transport="rdma")
    assert re.search("dropped [1-9]", shell("tc -s qdisc show dev near0"))


def test_a_port_that_goes_down_and_returns(processes, network, job):
    _, start = job
    worker = start()
    worker.wait_for("^step 3 ")
    shell("ip link set far0 down")
    worker.wait_for("no RDMA to .* no active port")
    raise_cable()
    worker.wait_for("join 2", count=3)


@pytest.mark.parametrize("named", [False, True])
def test_a_storm(processes, network, monkeypatch, named):
    """A dropped data connection is a mishap of TCP's. The cut above stands for it."""
    monkeypatch.setenv("PSD_TRANSPORT", "rdma")
    monkeypatch.setattr("harness.storm.TIMEOUT_S", TIMEOUT_S)
    monkeypatch.setattr(
        storms, "FLAGS", ("--checkpoint-steps", 10, "--step-timeout", 2 * TIMEOUT_S)
    )
    mishaps = [Mishap.FULL_DISK, Mishap.HANG, Mishap.ROLLBACK_UNREADABLE]
    bursts = plan(1 + named, signals=12, partitions=2, mishaps=mishaps)
    storm = storms.count_through(processes, network, bursts, named, storm_worker.MOMENTUM)
    print(storm.summary())
    assert cable_bytes() > 5e6


@pytest.mark.parametrize("sanitizer", sanitizers.SANITIZERS)
def test_under_a_sanitizer(processes, network, monkeypatch, sanitizer):
    monkeypatch.setenv("PSD_IO_THREADS", "3")
    processes.build = Path(f"{processes.build}-{sanitizer}")
    near, far = network.pair()
    with contextlib.contextmanager(sanitizers.watched)(processes, monkeypatch):
        shards = sanitizers.start_shards(processes, "--threads", 1, hosts=[far, far])
        sanitizers.harass(processes, shards, ("--transport", "rdma", "--elements", 100_000), near)
    assert cable_bytes() > 5e6


def test_the_check_for_hardware(processes, network):
    """Its figures here are those of an emulator, and mean nothing."""
    near, far = network.pair()
    shards = processes.shards(hosts=[far])
    for flags in ((), ("--ps", shards.servers)):
        command = (ROOT / "deploy/rdma-check", "--megabytes", 1, *flags)
        lines = processes.run(*command, host=near).stdout.splitlines()
        assert [line.split()[0] for line in lines if " exact " in line] == 2 * ["rdma"] + 2 * [
            "tcp"
        ]
    assert cable_bytes() > 60e6

"""The secret and encryption, between hosts that are network namespaces."""

import json
import os
import shlex
import shutil
import stat
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest

from harness import counting, program, wait_until, wiretap

NAME, NUMBER = "a_name_that_tells", 1234.5678

# Every element of its gradient is -NUMBER, and so every value becomes NUMBER.
TELLING_WORKER = f"""
import sys, time, numpy, libworker
options = dict(optimizer=libworker.SGD(lr=1), transport="tcp", secret_file=sys.argv[2] or None)
with libworker.Worker(sys.argv[1], **options) as worker:
    x = worker.declare("{NAME}", shape=(300_000,))
    worker.join()
    worker.next_step()
    worker.push(x, numpy.full(300_000, -{NUMBER}, numpy.float32))
    worker.next_step()
    assert (worker.pull(x) == numpy.float32({NUMBER})).all()
    print("pulled", flush=True)
    while True:  # no more pushes: a capture holds the very pages that sendfile sent
        time.sleep(0.05)
        worker.next_step()
"""


def home(tmp_path, name):
    return {"XDG_CONFIG_HOME": str(tmp_path / name)}


def secret_in(environment):
    return Path(environment["XDG_CONFIG_HOME"], "psd/secret")


def start_counting(processes, servers, host, env, **options):
    command = (sys.executable, counting.__file__, servers, json.dumps(options))
    return processes.start(*command, host=host, env=env)


def start_shard(processes, host, env, *flags):
    shard = processes.start("psd", "--listen", f"{host.address}:0", *flags, host=host, env=env)
    return shard, shard.wait_for(r"listening on (\S+:\d+)")[1]


# ---- Encryption


def what_a_capture_holds(processes, host, device, servers, secret=""):
    """Whether the name, a gradient and a value are seen, in a step and an export."""
    capture = wiretap.Capture(processes, host, device)
    worker = processes.start(sys.executable, "-c", TELLING_WORKER, servers, secret, host=host)
    worker.wait_for("^pulled$")
    flags = ("--secret-file", secret) if secret else ()
    processes.run("psctl", "export", "model.safetensors", "--ps", servers, *flags, host=host)
    worker.kill()
    packets = capture.stop()
    assert len(packets) > 3 * 4 * 300_000
    numbers = [np.full(2, number, np.float32).tobytes() for number in (-NUMBER, NUMBER)]
    return [telling in packets for telling in (NAME.encode(), *numbers)]


@pytest.mark.parametrize("secret", ["", "none"])
def test_a_capture_between_hosts_tells_nothing_unless_told_to(processes, network, secret):
    near, far = network.pair()
    shards = processes.shards(1, *(("--secret-file", secret) if secret else ()), hosts=[far])
    seen = what_a_capture_holds(processes, near, "eth0", shards.servers, secret)
    assert seen == [secret == "none"] * 3


@pytest.mark.parametrize("address", ["127.0.0.1", "own"])
def test_a_connection_within_a_host_pays_for_no_cipher(processes, network, address):
    (host,) = network.hosts(1)
    port = processes.start("psd", "--listen", ":0", host=host).wait_for(r"listening on \S+:(\d+)")
    servers = f"{host.address if address == 'own' else address}:{port[1]}"
    assert what_a_capture_holds(processes, host, "lo", servers) == [True] * 3


def test_a_tunnel_is_encrypted_though_both_ends_see_loopback(processes, network):
    near, far = network.pair()
    shard = processes.start("psd", "--listen", "127.0.0.1:0", host=far)
    address = shard.wait_for(r"listening on (\S+:\d+)")[1]
    address = wiretap.Relay(processes, far, far.address, address).address
    address = wiretap.Relay(processes, near, "127.0.0.1", address).address
    assert what_a_capture_holds(processes, near, "eth0", address) == [False] * 3


def test_a_tunnel_is_encrypted_though_both_ends_see_the_same_ports(processes, network):
    near, far = network.pair()
    address = "127.0.0.1:20000"
    processes.start("psd", "--listen", address, host=far).wait_for("listening on")
    wiretap.Tunnel(processes, near, far, address)
    assert what_a_capture_holds(processes, near, "eth0", address) == [False] * 3


# What psd finds in /proc, and whether it can then tell that a client is on its host.
SANDBOXES = {
    "as in the unit": ("mount -t proc -o hidepid=2 none /proc", True),
    "no boot id": ("mount -t tmpfs none /proc/sys/kernel/random", False),
    "another boot id": ("mount --bind boot_id /proc/sys/kernel/random/boot_id", False),
}


@pytest.mark.parametrize(("setup", "plain"), SANDBOXES.values(), ids=SANDBOXES)
def test_loopback_is_plain_only_if_the_host_is_known(processes, network, tmp_path, setup, plain):
    (host,) = network.hosts(1)
    (tmp_path / "boot_id").write_text(f"{uuid.uuid4()}\n")
    sandbox = ("unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", f'{setup}; exec "$@"')
    psd = ("unshare", "--map-user=1234", program("psd"), "--listen", "127.0.0.1:0")
    shard = processes.start(*sandbox, "-", *psd, host=host)
    address = shard.wait_for(r"listening on (\S+:\d+)")[1]
    assert what_a_capture_holds(processes, host, "lo", address) == [plain] * 3


# A worker's first connection is for control, and begins with 120 kB of initial values.
DAMAGES = {
    "control up": wiretap.Damage(0, "up", 123_000),
    "control down": wiretap.Damage(0, "down", 1500),
    "data up": wiretap.Damage(1, "up", 400_000),
    "data down": wiretap.Damage(1, "down", 400_000),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_changed_byte_ends_its_connection_and_reaches_no_value(processes, network, damage):
    near, far = network.pair()
    shards = processes.shards(1, "--threads", 1, hosts=[far])
    relay = wiretap.Relay(processes, near, near.address, shards.servers, damage)
    worker = counting.start(processes, relay.address, near, steps=200, transport="tcp", step_s=0)
    # As at any lost connection, a chunk may miss the step under way, and that of the next token.
    final = json.loads(worker.wait().stdout.rpartition("done ")[2])
    assert final and set(final) <= {-200, -199, -198}
    assert "changed a byte" in relay.process.stdout
    assert "were damaged on the way" in shards[0].stderr + worker.stderr
    assert "joining again" in worker.stderr


@pytest.mark.parametrize("offset", [0, 100, 200, 60_000], ids=["hello", "proof", "tls", "seed"])
def test_a_changed_byte_while_joining_costs_only_another_try(processes, network, offset):
    near, far = network.pair()
    shards = processes.shards(1, hosts=[far])
    damage = wiretap.Damage(0, "up", offset)
    relay = wiretap.Relay(processes, near, near.address, shards.servers, damage)
    worker = counting.start(processes, relay.address, near, steps=3, fill=10)
    assert worker.wait().stdout.endswith("done [7.0]\n")
    assert "changed a byte" in relay.process.stdout


def test_the_hosts_openssl_cnf_changes_nothing(processes, network, tmp_path):
    (tmp_path / "openssl.cnf").write_text(
        "openssl_conf = init\n[init]\nssl_conf = ssl\nproviders = providers\n"
        "[providers]\nnull = null\n[null]\nactivate = 1\n[ssl]\nsystem_default = old\n[old]\n"
        "MaxProtocol = TLSv1.2\nCiphersuites = TLS_AES_256_GCM_SHA384\nGroups = P-384\n"
        "CipherString = DEFAULT:@SECLEVEL=5\nVerifyMode = Require\n"
    )
    near, far = network.pair()
    env = {"OPENSSL_CONF": str(tmp_path / "openssl.cnf")}
    _, address = start_shard(processes, far, env)
    assert "no job" in processes.run("psctl", "status", "--ps", address, host=near, env=env).stdout


# ---- The user's secret


def test_shards_that_start_together_make_one_private_secret(processes, tmp_path):
    env = home(tmp_path, "new/config")
    shards = [
        processes.start("psd", "--shard", f"{index}/8", "--listen", "127.0.0.1:0", env=env)
        for index in range(8)
    ]
    servers = ",".join(shard.wait_for(r"listening on (\S+:\d+)")[1] for shard in shards)
    secret = secret_in(env)
    assert os.listdir(secret.parent) == ["secret"]
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    assert stat.S_IMODE(secret.parent.stat().st_mode) == 0o700
    assert len(bytes.fromhex(secret.read_text())) == 32
    processes.run("psctl", "status", "--ps", servers, env=env)
    assert not any("secret" in shard.stderr for shard in shards)


@pytest.mark.parametrize("has_own", [False, True])
def test_a_stranger_can_neither_export_nor_join_nor_stop(processes, network, tmp_path, has_own):
    near, far = network.pair()
    stranger = home(tmp_path, "stranger")
    if has_own:
        start_shard(processes, near, stranger)
    shards = processes.shards(1, hosts=[far])
    owner = counting.start(processes, shards.servers, far, step_s=0.02)
    owner.wait_for("^step 0 ")
    intruder = start_counting(processes, shards.servers, near, stranger)
    for command in (("export", "stolen.safetensors"), ("stop",), ("status",)):
        psctl = processes.run(
            "psctl", *command, "--ps", shards.servers, host=near, env=stranger, expect=1
        )
        assert f"scp -p {far.address}:" in psctl.stderr + psctl.stdout
    intruder.wait_for("scp -p")
    assert not intruder.stdout and not (tmp_path / "stolen.safetensors").exists()
    assert secret_in(stranger).exists() == has_own
    shards[0].wait_for(f"from {near.address}:\\d+: it does not hold this user's secret")
    owner.wait_for("^step ", len(owner.stdout.splitlines()) + 2)
    assert "world 2" not in owner.stdout


@pytest.mark.parametrize("newcomer", ["worker", "second shard"])
def test_a_host_with_another_home_goes_on_after_the_printed_copy(
    processes, network, tmp_path, newcomer
):
    first, second, third = hosts = network.hosts(3)
    apart = third if newcomer == "worker" else second
    homes = {host.address: tmp_path / ("apart" if host is apart else "shared") for host in hosts}
    envs = {at: {"HOME": str(folder), "XDG_CONFIG_HOME": ""} for at, folder in homes.items()}
    servers = ",".join(
        start_shard(processes, host, envs[host.address], "--shard", f"{index}/2")[1]
        for index, host in enumerate((first, second))
    )
    original = (tmp_path / "shared/.config/psd/secret").read_text()
    worker = start_counting(processes, servers, third, envs[third.address], steps=3)
    places = [word.rpartition(":") for word in shlex.split(worker.wait_for("scp -p (.*)")[1])]
    source, target = (homes[at or third.address] / path for at, _, path in places)
    shutil.copy(source, target)
    assert worker.wait().stdout.endswith("done [-3.0]\n")
    assert (tmp_path / "apart/.config/psd/secret").read_text() == original


@pytest.mark.parametrize("where", [0, 2], ids=["beside the first shard", "apart"])
def test_no_copy_is_advised_until_the_first_shard_answers(processes, network, tmp_path, where):
    hosts = network.hosts(3)
    homes = {host.address: tmp_path / host.address for host in hosts}
    envs = [{"HOME": str(folder), "XDG_CONFIG_HOME": ""} for folder in homes.values()]
    first, second = (f"{host.address}:20000" for host in hosts[:2])

    def start(index):
        flags = ("--shard", f"{index}/2", "--listen", ":20000")
        processes.start("psd", *flags, host=hosts[index], env=envs[index]).wait_for("listening on")

    def copy(pattern):
        """From a warning: the periodic lines, which count seconds, come too late."""
        command = worker.wait_for(rf"waiting for \S+: .* scp -p ({pattern})$")[1]
        places = [word.rpartition(":") for word in shlex.split(command)]
        shutil.copy(*(homes[at or hosts[where].address] / path for at, _, path in places))

    start(1)
    worker = start_counting(processes, f"{first},{second}", hosts[where], envs[where], steps=3)
    assert f"start {first} first" in worker.wait_for(f"waiting for {second}: .*secret.*")[0]
    start(0)
    if where != 0:
        copy(rf"{hosts[0].address}:\S+ \S+")
    copy(rf"\S+ {hosts[1].address}:\S+")
    assert worker.wait().stdout.endswith("done [-3.0]\n")
    assert where != 0 or f"scp -p {hosts[0].address}" not in worker.stderr


# ---- Closed descriptors

CLOSED = ("sh", "-c", 'exec "$@" <&- >&- 2>&-', "-")

PRINTING_WORKER = """
import contextlib, os, sys
from harness.counting import count, join, values
for number in range(3):
    with contextlib.suppress(OSError):
        os.close(number)
with join(sys.argv[1] or None) as worker:
    count(worker, 2)
    worker.next_step()
    assert values(worker) == {-2}
    for number in range(3):
        with contextlib.suppress(OSError):
            os.write(number, b"printed text" * 100)
    assert values(worker) == {-2}
"""


def test_programs_work_with_their_standard_descriptors_closed(processes, network, tmp_path):
    (host,) = network.hosts(1)
    env, address = home(tmp_path, "new"), "127.0.0.1:50000"
    shard = processes.start(*CLOSED, program("psd"), "--listen", address, host=host, env=env)
    status = ("psctl", "status", "--ps", address)
    wait_until(lambda: processes.run(*status, host=host, env=env, expect=None).status == 0, "psd")
    for servers in (address, ""):
        processes.run(sys.executable, "-c", PRINTING_WORKER, servers, host=host, env=env)
    # It acts, and its exit status says only whether it could print.
    stop = processes.run(
        *CLOSED, program("psctl"), "stop", "--ps", address, host=host, env=env, expect=None
    )
    assert stop.status in (0, 1)
    shard.wait()
    assert len(bytes.fromhex(secret_in(env).read_text())) == 32

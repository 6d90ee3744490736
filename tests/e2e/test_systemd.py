"""The unit in deploy/systemd, and what psd tells a service manager."""

import ctypes
import os
import re
import shlex
import socket
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness import DEADLINE_S, ROOT, counting, free_port, program

UNIT = ROOT / "deploy/systemd/psd@.service"
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 17, 0x4206, 0x4207, 0x40000000


def settings(key: str) -> list[str]:
    return re.findall(rf"^{key}=(.*)$", UNIT.read_text(), re.MULTILINE)


@pytest.fixture(params=["path", "abstract"])
def manager(request, tmp_path) -> Iterator[tuple[socket.socket, dict[str, str]]]:
    """The manager's end of NOTIFY_SOCKET, and the environment that leads to it."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as end:
        end.bind(str(tmp_path / "n") if request.param == "path" else "")
        end.settimeout(DEADLINE_S)
        yield end, {"NOTIFY_SOCKET": os.fsdecode(end.getsockname()).replace("\0", "@")}


def test_systemd_accepts_the_unit(processes, tmp_path):
    """It only warns of a setting that it does not know, so it must say nothing at all."""
    (tmp_path / "usr/bin").mkdir(parents=True)
    for name in ("psd", "sh"):
        (tmp_path / "usr/bin" / name).touch(0o755)
    units = tmp_path / "etc/systemd/system"
    units.mkdir(parents=True)
    for unit in UNIT.parent.glob("*.service"):
        (units / unit.name).write_text(unit.read_text())
    (units / "sysinit.target").write_text("[Unit]\nDefaultDependencies=no\n")
    analyze = ("systemd-analyze", f"--root={tmp_path}")
    verdict = processes.run(*analyze, "verify", "psd@main.service", "psd-secret.service")
    assert verdict.stdout + verdict.stderr == ""
    processes.run(*analyze, "security", "--offline=true", "--threshold=15", "psd@main.service")


def test_psd_says_when_it_is_ready_and_when_it_stops(processes, manager):
    end, env = manager
    port = free_port()
    others_watchdog = {"WATCHDOG_USEC": "1000", "WATCHDOG_PID": "1"}
    psd = processes.start("psd", "--listen", f"127.0.0.1:{port}", env=env | others_watchdog)
    assert end.recv(100) == b"READY=1"
    processes.run("psctl", "status", "--ps", f"127.0.0.1:{port}")
    psd.stop()
    assert end.recv(100) == b"STOPPING=1"


def test_a_shard_that_cannot_start_is_never_ready(processes, manager):
    end, env = manager
    processes.run(
        "psd", "--listen", "127.0.0.1:0", "--checkpoint-dir", "/dev/null/x", env=env, expect=1
    )
    end.setblocking(False)
    with pytest.raises(BlockingIOError):
        end.recv(100)


def test_a_manager_that_is_gone_is_named_and_psd_serves(processes, tmp_path):
    env = {"NOTIFY_SOCKET": str(tmp_path / "gone")}
    psd = processes.start("psd", "--listen", "127.0.0.1:0", env=env)
    processes.run("psctl", "status", "--ps", psd.wait_for(r"listening on (\S+)")[1])
    assert psd.stop().stderr.count("cannot notify the service manager") == 1


@pytest.mark.parametrize("manager", ["abstract"], indirect=True)
def test_one_stuck_thread_starves_the_watchdog(processes, manager):
    end, env = manager
    env |= {"WATCHDOG_USEC": "40000"}
    psd = processes.start("psd", "--listen", "127.0.0.1:0", "--threads", 2, env=env)
    assert [end.recv(100) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
    names = Path(f"/proc/{psd.pid}/task").glob("*/comm")
    lane = max(int(name.parent.name) for name in names if name.read_text() == "psd-lane\n")
    ptrace = ctypes.CDLL(None).ptrace
    assert ptrace(PTRACE_SEIZE, lane, None, None) == ptrace(PTRACE_INTERRUPT, lane, None, None) == 0
    os.waitpid(lane, WAIT_FOR_THREADS)
    try:
        end.settimeout(0.5)
        with pytest.raises(TimeoutError):
            [end.recv(100) for _ in range(1000)]  # more than the socket can have queued
    finally:
        ptrace(PTRACE_DETACH, lane, None, None)
    end.settimeout(DEADLINE_S)
    assert end.recv(100) == b"WATCHDOG=1"


def permitted_calls(processes) -> set[str]:
    listing = processes.run("systemd-analyze", "syscall-filter").stdout
    groups = {
        name: re.findall(r"^ +([@\w-]+)$", body, re.MULTILINE)
        for name, body in re.findall(r"^(@\S+)\n((?: .*\n)+)", listing, re.MULTILINE)
    }

    def expand(words: list[str]) -> set[str]:
        return {call for w in words for call in (expand(groups[w]) if w in groups else [w])}

    calls: set[str] = set()
    for line in settings("SystemCallFilter"):
        named = expand(line.lstrip("~").split())
        calls = calls - named if line.startswith("~") else calls | named
    return calls


def unit_environment(folder: Path) -> dict[str, str]:
    """What the unit and the example give psd@main, with the folders moved to `folder`."""
    lines = (UNIT.parent / "example.env").read_text().splitlines()
    words = [*shlex.split(" ".join(settings("Environment"))), *(w.lstrip("#") for w in lines)]
    pairs = (word.split("=", 1) for word in words if word.startswith("PSD_"))
    return {key: value.replace("%S", str(folder)).replace("%i", "main") for key, value in pairs}


@pytest.mark.parametrize("manager", ["path"], indirect=True)
def test_a_job_needs_nothing_that_the_unit_forbids(processes, network, manager, tmp_path):
    """The unit's own environment, under strace: a job by shared memory, resumed over TCP."""
    (host,) = network.hosts(1)
    end, env = manager
    env |= unit_environment(tmp_path)
    (tmp_path / "secret").write_text("only for this test")
    client = {"secret_file": str(tmp_path / "secret"), "step_s": 0}
    name, *flags = settings("ExecStart")[0].replace("${CREDENTIALS_DIRECTORY}", ".").split()
    trace = ("strace", "--follow-forks", "--output-append-mode", "--output=calls", program(name))
    for steps, transport in ((5, "auto"), (10, "tcp")):
        psd = processes.start(*trace, *flags, host=host, env=env)
        assert end.recv(100) == b"READY=1"
        worker = counting.start(
            processes, ":50000", host, steps=steps, transport=transport, **client
        )
        assert f"done [-{steps}.0]" in worker.wait().stdout
        processes.run("psctl", "stop", "--ps", ":50000", *flags, host=host)
        psd.wait()
    assert "resuming the job from the checkpoint of step 5" in worker.stderr
    assert list((tmp_path / "psd/main").glob("step-*10.*.safetensors"))

    log = (tmp_path / "calls").read_text()
    calls = set(re.findall(r"^\d+ +(\w+)\(", log, re.MULTILINE))
    assert {"fsync", "recvmsg"} <= calls <= permitted_calls(processes)
    families = set(re.findall(r" socket(?:pair)?\((\w+)", log))
    assert {"AF_UNIX"} < families <= set(settings("RestrictAddressFamilies")[0].split())
    assert not re.search(r"PROT_WRITE\|PROT_EXEC|mprotect\(.*PROT_EXEC", log)

"""The connections between psrun's tasks: who may join, and what counts as silence.

The variables are those that srun would set, so that each task can get a host, a home folder and an
output of its own.
"""

import os
import re
import select
import shutil
import time

import pytest

from harness import launched, program, wait_until

UNTIL_GO = "echo up $PSD_PS; until [ -e go ]; do sleep 0.05; done"
TIMEOUT_S = 2


@pytest.fixture(autouse=True)
def nothing_is_left(processes, tmp_path):
    yield
    launched.wait_until_all_gone(tmp_path)


def step(task, first_node, **more):
    return launched.slurm_task(task, 2, first_node) | more


def test_steps_that_want_the_same_port_do_not_mix(processes, network, tmp_path):
    [host] = network.hosts(1)
    nodes = "127.0.[0-1].[1,3-5],other[1-2]"
    tasks, servers = [], []
    for srun_port in "12":
        more = {"SLURM_SRUN_COMM_PORT": srun_port, "SLURM_PTY_PORT": "1", "SLURMD_NODENAME": ""}
        for task in (0, 1):
            env = step(task, nodes, **more)
            tasks.append(processes.start("psrun", "sh", "-c", UNTIL_GO, host=host, env=env))
        servers += [task.wait_for(r"up (127\S+)$")[1] for task in tasks[-2:]]
    assert servers[0] == servers[1] != servers[2] == servers[3]
    (tmp_path / "go").touch()
    for task in tasks:
        task.wait()


def test_a_task_joins_only_once_the_users_secret_is_copied(processes, network, tmp_path):
    """Until then it is as a stranger who has guessed all of the step's numbers."""
    hosts = network.pair()
    homes = [{"HOME": str(tmp_path / name), "XDG_CONFIG_HOME": ""} for name in ("first", "second")]
    tasks = [
        processes.start(
            "psrun", "sh", "-c", UNTIL_GO, host=host, env=step(i, hosts[0].address, **homes[i])
        )
        for i, host in enumerate(hosts)
    ]
    advice = tasks[1].wait_for(r"task 1 on node1 waits .* scp -p (\S+):(\S+) (\S+)$")
    assert advice[1] == hosts[0].address and "starting" not in tasks[0].stderr
    shutil.copy(tmp_path / "first" / advice[2], advice[3])
    servers = tasks[1].wait_for(r"up (\S+)")[1]
    processes.run("psctl", "status", "--ps", servers, host=hosts[1], env=homes[1])
    (tmp_path / "go").touch()
    for task in tasks:
        task.wait()


def test_both_ends_notice_a_host_that_vanishes(processes, network):
    hosts = network.pair()
    command = ("psrun", "--timeout", TIMEOUT_S, "sh", "-c", UNTIL_GO)
    tasks = [
        processes.start(*command, host=host, env=step(i, hosts[0].address))
        for i, host in enumerate(hosts)
    ]
    for task in tasks:
        task.wait_for("up ")
    hosts[1].cut()
    assert "task 1 on node1 is gone (silent for 2 s)" in tasks[0].wait(1, 30).stderr
    assert "has lost task 0 (silent for 2 s)" in tasks[1].wait(1, 30).stderr


def test_neither_a_standstill_nor_a_full_output_is_silence(processes, network, tmp_path):
    """In one job a pager holds task 0. Another is suspended, and its tasks wake one by one."""
    hosts = network.hosts(2)
    os.mkfifo(tmp_path / "pager")

    def start(host, task, script, output=""):
        line = f'exec "$0" --timeout {TIMEOUT_S} sh -c "$1" {output}'
        command = ("sh", "-c", line, program("psrun"), script)
        return processes.start(*command, host=host, env=step(task, "127.0.0.1"))

    with (tmp_path / "pager").open("r+b", buffering=0) as pager:
        held = [start(hosts[0], 0, "seq 100000", ">pager"), start(hosts[0], 1, UNTIL_GO)]
        suspended = [start(hosts[1], task, UNTIL_GO) for task in (0, 1)]
        wait_until(lambda: not select.select([], [pager], [], 0)[1], "a full pipe")
        for task in suspended:
            task.wait_for("up ")
        for task in suspended:
            task.freeze()
        time.sleep(TIMEOUT_S + 0.5)  # the length of the fault
        for task in suspended:
            task.thaw()
            time.sleep(0.1)
        (tmp_path / "go").touch()
        text = b""
        while not text.endswith(b"\n100000\n") and select.select([pager], [], [], 30)[0]:
            text += pager.read(1 << 16)
    for task in held:
        assert "silent" not in task.wait().stderr
    for task in suspended:  # their shards ran on
        assert "silent" not in re.sub(r"\[shard.*", "", task.wait().stderr)

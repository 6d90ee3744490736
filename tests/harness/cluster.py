"""Real schedulers on hosts of our own making: Open MPI through a stand-in for ssh, and Slurm.

A node is a host of a Network that also has its own name and /etc/hosts. As on Debian, its own name
means a loopback address to it. Everything that Slurm and munge keep lies in one folder.
"""

import os
import shlex
import shutil
import stat
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from harness.network import Host
from harness.processes import Process, Processes, wait_until

_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
LOCAL_MAJOR = 60  # Linux gives this device number to no driver


def lacking(*programs: str) -> str | None:
    """Why these cannot run on nodes here, if they cannot."""
    if os.geteuid() != 0:
        return "nodes with names of their own need root"
    missing = [name for name in programs if not shutil.which(name, path=_PATH)]
    return f"{', '.join(missing)} not installed; run deploy/setup.sh test" if missing else None


class Node:
    def __init__(self, processes: Processes, host: Host, name: str, hosts_file: Path) -> None:
        self.name, self.host = name, host
        script = f'hostname {name} && mount --bind "$0" /etc/hosts && echo up && exec sleep inf'
        holder = processes.start("unshare", "-um", "sh", "-c", script, hosts_file, host=host)
        holder.wait_for("^up$")
        self.enter = ["nsenter", f"--target={holder.pid}", "--net", "--uts", "--mount", "--wd=."]


def make_nodes(processes: Processes, hosts: Sequence[Host]) -> list[Node]:
    """Calls them node08, node09, node10 and so on."""
    names = [f"node{8 + index:02}" for index in range(len(hosts))]
    nodes = []
    for host, name in zip(hosts, names, strict=True):
        lines = [
            f"{'127.0.1.1' if other is host else other.address} {other_name}"
            for other, other_name in zip(hosts, names, strict=True)
        ]
        hosts_file = processes.folder / f"hosts-of-{name}"
        hosts_file.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        nodes.append(Node(processes, host, name, hosts_file))
    return nodes


def mpi_environment(folder: Path, nodes: Sequence[Node]) -> dict[str, str]:
    """With these variables, mpirun on one of the nodes reaches the others by name."""
    cases = "".join(f"{node.name}) set -- {shlex.join(node.enter)} ;;\n" for node in nodes)
    agent = folder / "enter-node"
    agent.write_text(
        f'#!/bin/sh\nnode=$1\nshift\ncommand="$*"\ncase $node in\n{cases}*) exit 255 ;;\nesac\n'
        'exec "$@" env -i PATH="$PATH" HOME="$HOME" XDG_CONFIG_HOME="$XDG_CONFIG_HOME" '
        'XDG_STATE_HOME="$XDG_STATE_HOME" sh -c "$command"\n'
    )
    agent.chmod(0o755)
    return {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_plm_rsh_agent": str(agent),
        "OMPI_MCA_oob_tcp_if_include": "eth0",
        "OMPI_MCA_odls_base_sigkill_timeout": "0",
        "OMPI_MCA_rtc_hwloc_vmhole": "none",
    }


class Slurm:
    """A controller on the first node, and slurmd on each. Run its commands after `enter`.

    A node's NodeName is `prefix` and its name. Its `gpus` are device files that lead nowhere.
    """

    def __init__(
        self, processes: Processes, nodes: Sequence[Node], prefix: str = "", gpus: int = 0
    ) -> None:
        self._prefix, self._gpus = prefix, gpus
        self._folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, for the names of sockets
        self._daemons = Processes(self._folder)
        self._slurmds: dict[Node, Process] = {}
        self.environment = {"SLURM_CONF": str(self._folder / "slurm.conf")}
        self.enter = nodes[0].enter
        try:
            self._start(processes, nodes)
        except BaseException as error:
            error.add_note("\n".join(daemon.report() for daemon in self._daemons.started))
            self.close()
            raise

    def _start(self, processes: Processes, nodes: Sequence[Node]) -> None:
        folder = self._folder
        (folder / "slurm.conf").write_text(self._configuration(nodes))
        for index in range(self._gpus):
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o600, os.makedev(LOCAL_MAJOR, index))
        if self._gpus:
            (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{self._gpus - 1}]\n")
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        files = ("socket", "key-file", "pid-file", "seed-file")
        flags = [f"--{flag}={folder}/{flag.partition('-')[0]}" for flag in files]
        self._daemon(nodes[0], "munged", "--foreground", "--force", *flags)
        wait_until((folder / "socket").exists, "munged")
        self._daemon(nodes[0], "slurmctld", "-D", "-i")
        wait_until(lambda: "Running as primary" in self._daemons.started[1].stderr, "slurmctld")
        for node in nodes:
            (folder / f"{self._prefix}{node.name}").mkdir()
            self._slurmds[node] = self._daemon(node, "slurmd", "-D", "-N", self._prefix + node.name)
        command = [*self.enter, "sinfo", "--noheader", "--Node", "--format=%t"]
        wait_until(
            lambda: (
                processes.run(*command, env=self.environment).stdout.split()
                == ["idle"] * len(nodes)
            ),
            "Slurm's nodes",
            pause_s=0.1,
        )

    def _daemon(self, node: Node, *command: str) -> Process:
        """Each has process ids of its own, so that whatever it starts ends with it."""
        alone = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        env = {**self.environment, "PATH": _PATH}
        return self._daemons.start(*node.enter, *alone, *command, env=env)

    def kill(self, node: Node) -> None:
        """Its slurmd, with all of its steps."""
        self._slurmds[node].close()

    def _configuration(self, nodes: Sequence[Node]) -> str:
        folder = self._folder
        gres = f" Gres=gpu:{self._gpus}" if self._gpus else ""
        lines = [
            "ClusterName=test",
            f"SlurmctldHost={nodes[0].name}({nodes[0].host.address})",
            f"AuthInfo=socket={folder}/socket",
            f"StateSaveLocation={folder}/state",
            f"SlurmctldPidFile={folder}/slurmctld.pid",
            f"SlurmdSpoolDir={folder}/%n",
            f"SlurmdPidFile={folder}/%n.pid",
            "SlurmUser=root",
            "MailProg=/bin/true",
            "ProctrackType=proctrack/linuxproc",
            "TaskPlugin=task/none",
            "MpiDefault=none",
            "SelectType=select/cons_tres",
            "SelectTypeParameters=CR_CPU",
            "SlurmdParameters=config_overrides",
            "SchedulerParameters=batch_sched_delay=0",
            "MessageTimeout=60",
            "GresTypes=gpu",
            *(
                f"NodeName={self._prefix}{node.name} NodeAddr={node.host.address} CPUs=8{gres}"
                for node in nodes
            ),
            "PartitionName=all Nodes=ALL Default=YES",
        ]
        return "\n".join([*lines, ""])

    def close(self) -> None:
        self._daemons.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

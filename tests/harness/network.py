"""Several hosts on one machine: network namespaces, joined by links that can be slow, long or cut.

The namespaces have no names and no way out. Each is held by a process that ends with its owner, so
not even a crash leaves one behind. Without root, they lie in a user namespace.
"""

import os
import shutil
import subprocess
from collections.abc import Sequence
from typing import Self

from harness.build import program

_AS_ROOT = os.geteuid() == 0


class NoNamespacesError(Exception):
    """This machine does not let us make network namespaces."""


class _Held:
    """What a process holds from when it says "ready" until its standard input closes."""

    def __init__(self, what: str, command: Sequence[str]) -> None:
        self._holder = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert self._holder.stdout
        if (line := self._holder.stdout.readline().strip()) != "ready":
            self.close()
            raise NoNamespacesError(f"cannot make {what}: {line}")
        self.pid = self._holder.pid

    def close(self) -> None:
        self._holder.kill()
        self._holder.communicate()


class _Namespace(_Held):
    def __init__(self, unshare: Sequence[str]) -> None:
        super().__init__("a network namespace", [*unshare, "sh", "-c", "echo ready && exec cat"])

    def wrap(self, command: Sequence[str]) -> list[str]:
        """The command that runs `command` in here, under the same process id."""
        user = [] if _AS_ROOT else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={self.pid}", *user, "--net", "--", *command]

    def shell(self, script: str) -> str:
        command = self.wrap(["sh", "-ec", f'PATH="$PATH:/usr/sbin:/sbin"; {script}'])
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(f"{script}: {done.stderr}")
        return done.stdout


class Host(_Namespace):
    """A machine with a loopback device and one link, eth0, at `address`."""

    def __init__(self, switch: _Namespace, number: int) -> None:
        super().__init__(switch.wrap(["unshare", "--net"]))
        self.address = f"10.77.0.{number}"
        self._far_end = (switch, f"port{number}")

    def shape(self, mbit: float, burst: str | None = None) -> None:
        """Limits the link in both directions. A burst below 64kb costs CPU for every packet."""
        burst = burst or ("2mb" if mbit > 2500 else "256kb" if mbit > 250 else "32kb")
        self._set_queues(f"tbf rate {mbit * 1000:.0f}kbit burst {burst} latency 10ms")

    def cut(self) -> None:
        """Drops every packet in both directions, and tells nobody."""
        self._set_queues("pfifo limit 0")

    def mend(self) -> None:
        """Ends a cut, and any shaping."""
        self._set_queues("pfifo limit 10000")

    def sysctl(self, name: str, value: object) -> None:
        """Sets net.NAME, for this host alone."""
        self.shell(f"echo {value} >/proc/sys/net/{name.replace('.', '/')}")

    def use_congestion_control(self, name: str) -> None:
        """Sets it on this host's routes, where it overrides what a socket asks for."""
        self.shell(
            f"ip route replace 10.77.0.0/24 dev eth0 congctl {name}; "
            f"ip route replace local {self.address} dev eth0 table local congctl {name}"
        )

    def sent_bytes(self) -> int:
        """What has left on eth0, with its headers."""
        return int(self.shell("cat /proc/net/dev").partition("eth0:")[2].split()[8])

    def _set_queues(self, discipline: str) -> None:
        for namespace, device in ((self, "eth0"), self._far_end):
            namespace.shell(f"tc qdisc replace dev {device} root {discipline}")

    def _bring_up(self) -> None:
        self.shell(
            f"ip address add {self.address}/24 dev eth0; ip link set eth0 up; ip link set lo up"
        )


class Network:
    """Makes hosts, and ends them all on close()."""

    def __init__(self) -> None:
        for tool in ("unshare", "nsenter", "ip"):
            if not shutil.which(tool):
                raise NoNamespacesError(f"{tool} is not installed")
        user = [] if _AS_ROOT else ["--user", "--map-root-user"]
        self._switch = _Namespace(["unshare", *user, "--net"])
        self._hosts: list[Host] = []
        self._delay_lines: list[_Held] = []
        self._switch.shell("ip link add name switch up type bridge")

    def hosts(self, count: int, mbit: float | None = None, round_trip_ms: float = 0) -> list[Host]:
        """More hosts on the network's one switch. The round trip is that between two of them."""
        hosts = [self._new_host() for _ in range(count)]
        for host in hosts:
            self._lay_cable(host, *host._far_end, round_trip_ms / 4)
            self._switch.shell(f"ip link set {host._far_end[1]} up master switch")
        return self._bring_up(hosts, mbit)

    def pair(self, mbit: float | None = None, round_trip_ms: float = 0) -> list[Host]:
        """Two hosts on one cable of their own, which costs less CPU than the switch."""
        left, right = self._new_host(), self._new_host()
        self._lay_cable(left, right, "eth0", round_trip_ms / 2)
        left._far_end, right._far_end = (right, "eth0"), (left, "eth0")
        return self._bring_up([left, right], mbit)

    def close(self) -> None:
        for held in (*self._delay_lines, *self._hosts, self._switch):
            held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_host(self) -> Host:
        self._hosts.append(Host(self._switch, len(self._hosts) + 1))
        return self._hosts[-1]

    def _lay_cable(self, host: Host, far: _Namespace, device: str, delay_ms: float) -> None:
        """From the host's eth0 to that device. The delay is that of each direction."""
        if not delay_ms:
            far.shell(f"ip link add name {device} type veth peer name eth0 netns {host.pid}")
            return
        line = [str(program("tests/chaos/delay_line")), "eth0", "far", f"{delay_ms * 1000:.0f}"]
        self._delay_lines.append(_Held("a delayed link", host.wrap(line)))
        host.shell(
            "ip link set eth0 txqueuelen 10000; "
            f"ip link set far txqueuelen 10000 netns {far.pid} name {device}"
        )

    @staticmethod
    def _bring_up(hosts: list[Host], mbit: float | None) -> list[Host]:
        for host in hosts:
            host._bring_up()
            if mbit:
                host.shape(mbit)
        return hosts

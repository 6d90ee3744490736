"""What lies between two hosts of a test: a capture, and a relay that may change a byte.

Each is this file, run as a program on one of those hosts.
"""

import asyncio
import contextlib
import itertools
import signal
import socket
import struct
import sys
from typing import NamedTuple

from harness.network import Host
from harness.processes import Processes

_EVERY_PROTOCOL = 3
_SOL_PACKET, _PACKET_STATISTICS = 263, 6
_SO_RCVBUFFORCE = 33
_PROGRAM = (sys.executable, "-m", "harness.wiretap")


class Capture:
    """Every packet on one device of the host, from now on."""

    def __init__(self, processes: Processes, host: Host, device: str) -> None:
        self._file = processes.folder / f"capture-{len(processes.started)}"
        self._process = processes.start(*_PROGRAM, "capture", device, self._file, host=host)
        self._process.wait_for("^capturing$")

    def stop(self) -> bytes:
        """The packets end to end. Fails if any was missed."""
        self._process.stop()
        return self._file.read_bytes()


class Damage(NamedTuple):
    """Changes the last byte of the read that reaches `offset`, which is in a record's body. A
    changed length would only show at the connection's deadline."""

    connection: int  # counted from 0
    direction: str  # "up" to the target, or "down"
    offset: int


class Relay:
    """Passes connections to `address`, a free port of the interface `own`, on to `target`."""

    def __init__(
        self, processes: Processes, host: Host, own: str, target: str, damage: Damage | None = None
    ) -> None:
        self.process = processes.start(*_PROGRAM, "relay", own, target, *(damage or ()), host=host)
        self.address = self.process.wait_for(r"^relaying from (\S+)$")[1]


class Tunnel:
    """Passes connections to `address` on `near` to that address on `far`, from the same source
    port, so that both ends see one pair of addresses. Between the hosts they use `far`'s eth0."""

    def __init__(self, processes: Processes, near: Host, far: Host, address: str) -> None:
        middle = f"{far.address}:{address.rpartition(':')[2]}"
        legs = {far: (middle, address, "127.0.0.1"), near: (address, middle, near.address)}
        for host, leg in legs.items():
            processes.start(*_PROGRAM, "tunnel", *leg, host=host).wait_for("^relaying")


def _capture(device: str, path: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap, open(path, "wb") as file:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 20)
        with contextlib.suppress(PermissionError):
            tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 64 << 20)
        tap.bind((device, _EVERY_PROTOCOL))
        tap.settimeout(0.02)
        print("capturing", flush=True)
        while True:
            try:
                file.write(tap.recv(1 << 18))
            except TimeoutError:
                if signal.SIGTERM in signal.sigpending():
                    break
        _, missed = struct.unpack("II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        if missed:
            sys.exit(f"missed {missed} packets; raise net.core.rmem_max")


async def _pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter, offset: int) -> None:
    with contextlib.closing(sink), contextlib.suppress(ConnectionError):
        while data := bytearray(await source.read(1 << 18)):
            if 0 <= offset < len(data):
                data[-1] ^= 1
                print("changed a byte", flush=True)
            offset -= len(data)
            sink.write(data)
            await sink.drain()


async def _relay(
    own: str, target: str, damage: Damage | None, port: int = 0, near_end: str = ""
) -> None:
    """With `near_end`, it dials from that interface and its client's port."""
    numbers = itertools.count()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        offsets = {"up": -1, "down": -1}
        if damage and damage.connection == next(numbers):
            offsets[damage.direction] = damage.offset
        source = (near_end, writer.get_extra_info("peername")[1]) if near_end else None
        far_reader, far_writer = await asyncio.open_connection(
            *target.rsplit(":", 1), local_addr=source
        )
        await asyncio.gather(
            _pump(reader, far_writer, offsets["up"]), _pump(far_reader, writer, offsets["down"])
        )

    server = await asyncio.start_server(serve, own, port)
    print(f"relaying from {own}:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["capture", device, path]:
            _capture(device, path)
        case ["tunnel", own, target, near_end]:
            host, port = own.split(":")
            asyncio.run(_relay(host, target, None, int(port), near_end))
        case ["relay", own, target, *rest]:
            asyncio.run(
                _relay(own, target, Damage(int(rest[0]), rest[1], int(rest[2])) if rest else None)
            )

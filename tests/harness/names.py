"""Names for the hosts of a Network: a name server that a test steers, and a view of /etc in which
a process asks that server and no other."""

import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from harness.network import Host

_HEADER_BYTES, _TYPE_A, _ANSWER_FLAGS, _NO_SUCH_NAME = 12, 1, 0x8580, 3

_HAND_OVER_PORT_53 = """
import socket
with socket.socket(type=socket.SOCK_DGRAM) as server:
    server.bind(("", 53))
    socket.send_fds(socket.socket(fileno=0), [b"."], [server.fileno()])
"""

# nscd would answer from outside the namespace.
_MOUNT_ETC = """
for file in hosts resolv.conf nsswitch.conf; do mount -n --bind "$0/$file" "/etc/$file"; done
[ ! -d /run/nscd ] || mount -n -t tmpfs none /run/nscd
exec "$@"
"""


class NameServer:
    """Answers from `addresses`, in their order. Answers are held back while `answering` is clear.
    `asked` lists the questions."""

    def __init__(self, host: Host, etc: Path, search: Sequence[str] = ()) -> None:
        self.addresses: dict[str, list[str]] = {}
        self.answering = threading.Event()
        self.answering.set()
        self.asked: list[str] = []
        self.etc = etc
        etc.mkdir()
        (etc / "hosts").write_text("127.0.0.1 localhost\n")
        (etc / "nsswitch.conf").write_text("hosts: files dns\n")
        (etc / "resolv.conf").write_text(
            f"nameserver {host.address}\nsearch {' '.join(search) or '.'}\noptions timeout:30\n"
        )
        near, far = socket.socketpair()
        with near, far:
            command = host.wrap([sys.executable, "-S", "-c", _HAND_OVER_PORT_53])
            subprocess.run(command, stdin=far.fileno(), check=True)
            self._socket = socket.socket(fileno=socket.recv_fds(near, 1, 1)[1][0])
        self._socket.settimeout(0.05)
        self._closing = threading.Event()
        self._threads = [threading.Thread(target=self._serve)]
        self._threads[0].start()

    def wrap(self, *words: object) -> list[object]:
        """The command that runs `words` with this server, under the same process id."""
        return ["unshare", "--mount", "sh", "-ec", _MOUNT_ETC, self.etc, *words]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self.answering.set()
        for thread in self._threads:
            thread.join()
        self._socket.close()

    def _serve(self) -> None:
        while not self._closing.is_set():
            try:
                query = self._socket.recvfrom(512)
            except TimeoutError:
                continue
            self._threads.append(threading.Thread(target=self._answer, args=query))
            self._threads[-1].start()

    def _answer(self, query: bytes, asker: tuple[str, int]) -> None:
        labels, at = [], _HEADER_BYTES
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        name, (kind,) = ".".join(labels), struct.unpack_from("!H", query, at + 1)
        known, held = self.addresses.get(name), not self.answering.is_set()
        self.asked.append(name)
        records = [
            struct.pack("!HHHIH", 0xC000 | _HEADER_BYTES, _TYPE_A, 1, 0, 4) + socket.inet_aton(each)
            for each in (known if known and kind == _TYPE_A else [])
        ]
        flags = _ANSWER_FLAGS | (0 if known else _NO_SUCH_NAME)
        header = query[:2] + struct.pack("!5H", flags, 1, len(records), 0, 0)
        if held:
            self.answering.wait()
        self._socket.sendto(header + query[_HEADER_BYTES : at + 5] + b"".join(records), asker)

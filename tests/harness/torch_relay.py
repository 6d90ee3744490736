"""A way to one shard that a test can silence or cut, for workers in its own process."""

import contextlib
import select
import socket
import threading
from typing import Self


class Relay:
    """Takes the place of the shard in `servers`, with transport="tcp"."""

    def __init__(self, shard: str) -> None:
        host, _, port = shard.rpartition(":")
        self._shard = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._peers: dict[socket.socket, tuple[socket.socket, str]] = {}
        self._lock = threading.Lock()
        self._swallowed: str | None = None
        self.bytes = {"up": 0, "down": 0}  # that came to the relay since swallow()
        self._open = True
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def swallow(self, direction: str | None) -> None:
        """Until cut(), nothing goes "up" to the shard, or "down" from it."""
        with self._lock:
            self._swallowed, self.bytes = direction, {"up": 0, "down": 0}

    def cut(self) -> None:
        """Closes every connection. New ones work."""
        with self._lock:
            self._swallowed = None
            for end in self._peers:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        while self._open:
            for end in select.select([self._listener, *self._peers], [], [], 0.02)[0]:
                if end is self._listener:
                    self._connect()
                elif end in self._peers:
                    self._pass_on(end)
        for end in (self._listener, *self._peers):
            end.close()

    def _connect(self) -> None:
        worker, shard = self._listener.accept()[0], socket.create_connection(self._shard)
        for end in (worker, shard):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._lock:
            self._peers |= {worker: (shard, "up"), shard: (worker, "down")}

    def _pass_on(self, end: socket.socket) -> None:
        other, direction = self._peers[end]
        with self._lock:
            with contextlib.suppress(OSError):
                if data := end.recv(1 << 16):
                    if direction != self._swallowed:
                        other.sendall(data)
                    self.bytes[direction] += len(data)
                    return
            for each in (end, other):
                del self._peers[each]
                each.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open = False
        self._thread.join()

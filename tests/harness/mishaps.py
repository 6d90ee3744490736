"""A disk that fills or fails its reads, and a connection that the network forgets."""

import contextlib
import errno
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.build import program
from harness.network import Host, _Namespace


class DiskHost(Host):
    """`host`, with a tmpfs at `mount_point` in a mount namespace that ends with its owner. `path`
    leads there from outside. psd needs `environment` for its reads to fail."""

    def __init__(self, host: Host, mount_point: Path, mib: int) -> None:
        mount_point.mkdir()
        mount = f'mount -t tmpfs -o size={mib}m tmpfs "$0" && exec "$@"'
        _Namespace.__init__(
            self, host.wrap(["unshare", "--mount", "sh", "-c", mount, str(mount_point)])
        )
        self.address, self._far_end = host.address, host._far_end
        self.mount_point = mount_point
        self.path = Path(f"/proc/{self.pid}/root{mount_point}")
        self._ballast = self.path / "ballast"
        self._script = mount_point.with_suffix(".reads")
        self.environment = {
            "LD_PRELOAD": str(program("tests/chaos/libfaulty_disk.so")),
            "FAULTY_DISK_SCRIPT": str(self._script),
        }

    def wrap(self, command: Sequence[str]) -> list[str]:
        return super().wrap(["nsenter", f"--target={self.pid}", "--mount", "--", *command])

    def fill(self) -> None:
        """Takes all the room that there is now."""
        with self._ballast.open("ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def make_room(self) -> None:
        self._ballast.unlink(missing_ok=True)

    def fail_reads(self, count: int, after: int) -> None:
        """Of the coming reads of checkpoint files, `count` fail with EIO."""
        self._script.write_text("x" * count + "." * after)

    def reads_to_fail(self) -> int:
        return self._script.read_text().count("x")

    def close(self) -> None:
        """Leaves its files at the mount point, for whoever looks into a failure."""
        self.make_room()
        with contextlib.suppress(shutil.Error):  # a shard may still be deleting some
            shutil.copytree(self.path, self.mount_point, dirs_exist_ok=True)
        super().close()


def client_ports(client: Host, server: Host) -> list[int]:
    """Of its connections to `server`, from the one that has received least."""
    listing = client.shell(f"ss -HOnti state established dst {server.address}")
    found = re.findall(rf"{re.escape(client.address)}:(\d+) .* bytes_received:(\d+)", listing)
    return [int(port) for port, _ in sorted(found, key=lambda pair: int(pair[1]))]


@contextlib.contextmanager
def forgotten(left: Host, left_port: int, right: Host, right_port: int) -> Iterator[None]:
    """Drops every packet of one connection, in both directions, and tells nobody."""
    rules = {
        left: f"to {right.address} ipproto tcp sport {left_port} dport {right_port} blackhole",
        right: f"to {left.address} ipproto tcp sport {right_port} dport {left_port} blackhole",
    }
    for host, rule in rules.items():
        host.shell(f"ip rule add {rule}")
    yield
    for host, rule in rules.items():
        host.shell(f"ip rule del {rule}")

"""psd's --metrics port, for tests that look at a job as Prometheus does."""

import http.client
import re
import socket
import subprocess
from collections.abc import Callable

from harness.processes import DEADLINE_S, Process, wait_until

METRICS = ("--metrics", "127.0.0.1:0")


def address_of(shard: Process) -> str:
    return shard.wait_for(r"/healthz on (\S+)")[1]


def connect(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), DEADLINE_S)


def request(address: str, path: str, method: str = "GET") -> tuple[http.client.HTTPResponse, str]:
    """The answer, and its body, which must be UTF-8."""
    connection = http.client.HTTPConnection(address, timeout=DEADLINE_S)
    try:
        connection.request(method, path)
        answer = connection.getresponse()
        return answer, answer.read().decode()
    finally:
        connection.close()


class Page(dict[str, float]):
    """One scrape: each series, with its labels as they were written, and its value."""

    def __init__(self, shard: Process) -> None:
        answer, self.text = request(address_of(shard), "/metrics")
        assert answer.status == 200, self.text
        lines = [line.rpartition(" ") for line in self.text.splitlines() if line[0] != "#"]
        super().__init__((series, float(value)) for series, _, value in lines)
        assert len(self) == len(lines), "a series is written twice"

    def by_worker(self, name: str, label: str = "") -> dict[int, float]:
        pattern = re.compile(rf'psd_worker_{name}{{worker="(\d+)".*{label}')
        return {int(m[1]): value for series, value in self.items() if (m := pattern.match(series))}


def page_with(shard: Process, condition: Callable[[Page], object]) -> Page:
    return wait_until(lambda: page if condition(page := Page(shard)) else None, "the metrics")


def check_with_promtool(page: Page) -> None:
    command = ["promtool", "check", "metrics"]
    check = subprocess.run(command, input=page.text, text=True, capture_output=True, check=False)
    assert (check.returncode, check.stdout + check.stderr) == (0, "")

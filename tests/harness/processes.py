"""Processes with their output kept, a deadline on every wait, and an end with their owner."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from pathlib import Path
from typing import Self, TypeVar

from harness.build import BUILD, program
from harness.network import Host

DEADLINE_S = 120.0  # only ever reached by a failure, so it allows for a very busy machine

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T | None],
    what: str,
    timeout_s: float = DEADLINE_S,
    pause_s: float = 0.001,
) -> T:
    """Returns the first true result of `condition`. A short pause between tries grows."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s:g} s for {what}")
        time.sleep(pause_s)
        pause_s = max(pause_s, min(1.5 * pause_s, 0.05))
    return result


def in_threads(*calls: Callable[[], T], timeout_s: float = DEADLINE_S) -> list[T]:
    """Runs the calls side by side. The first exception is raised without waiting for the rest."""

    def run(call: Callable[[], T], future: Future[T]) -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    futures: list[Future[T]] = [Future() for _ in calls]
    for call, future in zip(calls, futures, strict=True):
        threading.Thread(target=run, args=(call, future), daemon=True).start()
    done, waiting = wait(futures, timeout_s, FIRST_EXCEPTION)
    for future in done:
        future.result()
    if waiting:
        raise TimeoutError(f"waited {timeout_s:g} s for {len(waiting)} of {len(calls)} threads")
    return [future.result() for future in futures]


def free_port() -> int:
    """For an address that must be known before it is bound. Otherwise listen on port 0."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Process:
    """The leader of a process group. It is reaped only by close(), so its id stays its own."""

    def __init__(
        self, command: Sequence[str], stem: Path, env: Mapping[str, str], cwd: Path
    ) -> None:
        self.command = command
        self.name = stem.name
        self._stdout, self._stderr = Path(f"{stem}.out"), Path(f"{stem}.err")
        with self._stdout.open("wb") as out, self._stderr.open("wb") as err:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=env,
                cwd=cwd,
                process_group=0,
            )
        self.pid = self._child.pid

    @property
    def stdout(self) -> str:
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return self._stderr.read_text(errors="replace")

    @property
    def status(self) -> int | None:
        """None while it runs; minus the signal's number if one ended it."""
        if self._child.returncode is not None:
            return self._child.returncode
        end = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if end is None:
            return None
        return end.si_status if end.si_code == os.CLD_EXITED else -end.si_status

    def wait(self, expect: int | None = 0, timeout_s: float = DEADLINE_S) -> Self:
        """Waits for the exit, and checks its status unless `expect` is None."""
        wait_until(lambda: self.status is not None, f"{self.name} to exit", timeout_s)
        if expect is not None and self.status != expect:
            raise AssertionError(f"expected exit status {expect} of {self.report()}")
        return self

    def wait_for(
        self, pattern: str, count: int = 1, timeout_s: float = DEADLINE_S
    ) -> re.Match[str]:
        """The `count`th match in whole lines of stderr, then stdout. Fails early on an exit."""

        def search() -> re.Match[str] | None:
            ended = self.status is not None
            text = "".join(part[: part.rfind("\n") + 1] for part in (self.stderr, self.stdout))
            matches = list(re.finditer(pattern, text, re.MULTILINE))
            if ended and len(matches) < count:
                raise AssertionError(f"expected {pattern!r} from {self.report()}")
            return matches[count - 1] if len(matches) >= count else None

        return wait_until(search, f"{pattern!r} from {self.name}", timeout_s)

    def send(self, number: int) -> None:
        self._check_open()
        os.kill(self.pid, number)

    def stop(self, expect: int | None = 0) -> Self:
        self.send(signal.SIGTERM)
        return self.wait(expect)

    def kill(self) -> Self:
        self.send(signal.SIGKILL)
        return self.wait(None)

    def freeze(self) -> None:
        """Returns once every thread has stopped."""
        self.send(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self) -> None:
        self.send(signal.SIGCONT)

    def memory_bytes(self, field: str = "VmRSS") -> int:
        """A size from /proc/PID/status, such as VmHWM or RssAnon."""
        text = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(text.partition(f"{field}:")[2].split()[0])

    def descriptors(self) -> int:
        return len(list(Path(f"/proc/{self.pid}/fd").iterdir()))

    def cpu_s(self) -> float:
        """User and system time of all its threads."""
        return time.clock_gettime((~self.pid << 3) | 2)  # as clock_getcpuclockid() makes it

    def report(self, lines: int = 40) -> str:
        state = "running" if self.status is None else f"exit status {self.status}"
        tails = [*self.stdout.splitlines()[-lines:], *self.stderr.splitlines()[-lines:]]
        return "\n    ".join([f"{self.name} ({state}): {shlex.join(self.command)}", *tails])

    def close(self) -> None:
        """Kills it and all that it started."""
        if self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._child.wait()

    def _check_open(self) -> None:
        if self._child.returncode is not None:
            raise ProcessLookupError(f"{self.name} was closed")


class Processes:
    """Starts processes in `folder`, and kills what is left of them on close()."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.build = BUILD
        self.started: list[Process] = []
        self._lock = threading.Lock()
        self._logs = folder / "logs"
        self._logs.mkdir(parents=True, exist_ok=True)

    def start(
        self,
        *words: object,
        host: Host | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> Process:
        """Words pass through str(). Our four programs are those of `build`. `env` adds."""
        command = [str(word) for word in words]
        name = Path(command[0]).name
        if command[0] in ("psd", "psctl", "psrun", "worker"):
            command[0] = str(program(name, self.build))
        with self._lock:
            process = Process(
                host.wrap(command) if host else command,
                self._logs / f"{len(self.started)}-{name}",
                {**os.environ, **(env or {})},
                cwd or self.folder,
            )
            self.started.append(process)
        return process

    def run(
        self,
        *words: object,
        expect: int | None = 0,
        timeout_s: float = DEADLINE_S,
        host: Host | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> Process:
        """start(), then wait()."""
        return self.start(*words, host=host, env=env, cwd=cwd).wait(expect, timeout_s)

    def shards(self, count: int = 1, *flags: object, hosts: Sequence[Host] = ()) -> "Shards":
        """Starts psd `count` times on free ports. In a flag, {shard} stands for its number."""
        return Shards(self, count, flags, hosts)

    def close(self) -> None:
        for process in self.started:
            process.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Shards(list[Process]):
    """The psd processes of one job, all listening."""

    def __init__(
        self, owner: Processes, count: int, flags: Sequence[object], hosts: Sequence[Host]
    ) -> None:
        self._owner, self._flags, self._hosts = owner, flags, hosts
        self.addresses = [f"{hosts[i].address if hosts else '127.0.0.1'}:0" for i in range(count)]
        super().__init__(self._start(index) for index in range(count))
        self.addresses = [self._listening(shard) for shard in self]

    @property
    def servers(self) -> str:
        """The value of --ps."""
        return ",".join(self.addresses)

    def restart(self, index: int) -> Process:
        """Kills the shard if it still runs, and starts it again on the same port."""
        self[index].kill()
        self[index] = self._start(index)
        self._listening(self[index])
        return self[index]

    def _start(self, index: int) -> Process:
        return self._owner.start(
            *("psd", "--shard", f"{index}/{len(self.addresses)}"),
            *("--listen", self.addresses[index]),
            *(str(flag).replace("{shard}", str(index)) for flag in self._flags),
            host=self._hosts[index] if self._hosts else None,
        )

    @staticmethod
    def _listening(shard: Process) -> str:
        return shard.wait_for(r"listening on (\S+:\d+)")[1]

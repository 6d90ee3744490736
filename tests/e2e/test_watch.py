"""psctl status --watch: whom it marks, what it rides out, and what it does to a terminal."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios

from harness import counting, free_port, program, wait_until

ENTER, LEAVE, HOME = "\x1b[?1049h", "\x1b[?7h\x1b[?25h\x1b[?1049l", "\x1b[H"


def watch(processes, servers, *flags):
    return processes.start("psctl", "status", "--watch", "--ps", servers, *flags)


def frames(watcher):
    return [json.loads(line) for line in watcher.stdout.split("\n")[:-1]]


def next_frame(watcher, condition, what):
    """The first frame from now on that meets the condition."""
    seen = len(frames(watcher))
    return wait_until(lambda: next(filter(condition, frames(watcher)[seen:]), None), what)


def test_it_marks_only_a_worker_that_the_others_wait_for(processes):
    """The jobs run side by side, since a verdict takes seconds."""
    cases = {
        "sync": ({}, (0.02, 0.3)),
        "even": ({}, (0.3, 0.3)),
        "backup": ({"aggregate": 1}, (0.02, 0.3)),
        "async": ({"mode": "async"}, (0.02, 0.3)),
        "bounded": ({"mode": "async", "max_staleness": 2}, (0.02, 0.3)),
    }
    jobs = {}
    for name, (options, times) in cases.items():
        servers = processes.shards(1 + (name == "sync")).servers
        workers = [
            counting.start(processes, servers, workers=2, step_s=s, samples=10, **options)
            for s in times
        ]
        jobs[name] = servers, workers[1]
    for _, slow in jobs.values():
        slow.wait_for("^step ", 2)
    watchers = {name: watch(processes, servers, "--json") for name, (servers, _) in jobs.items()}
    text = watch(processes, jobs["sync"][0])

    def judge(name, right):
        """A busy machine makes real stragglers for a while, so the verdict may come late."""

        def holds(frame):
            mark = f" pid {jobs[name][1].pid}"
            fast, slow = sorted(frame["workers"], key=lambda w: w["host"].endswith(mark))
            marked = [w["id"] for w in (fast, slow) if w["straggler"]]
            return frame["stragglers"] == marked and right(frame, fast, slow)

        wait_until(lambda: any(map(holds, frames(watchers[name]))), f"the verdict on {name}", 60)

    def waits(frame, fast, slow):
        return (
            frame["stragglers"] == [slow["id"]]
            and slow["waited_for_share"] > 0.7
            and fast["step_seconds"] < 0.15 < 0.29 < slow["step_seconds"] < 0.45
            and 20 < slow["samples_per_second"] < 38
        )

    def goes_on(frame, fast, slow):
        return frame["stragglers"] == [] and frame["steps_per_second"] > 10

    judge("sync", waits)
    judge("bounded", waits)
    judge("even", lambda frame, *_: frame["stragglers"] == [])
    judge("backup", lambda f, fast, slow: goes_on(f, fast, slow) and slow["left_behind"])
    judge("async", lambda f, fast, slow: goes_on(f, fast, slow) and slow["staleness_updates"] > 3)
    text.wait_for(rf"^\* +\d+  \S+ pid {jobs['sync'][1].pid} .*  straggler$")
    assert "\x1b" not in text.stop().stdout
    assert text.stderr == ""


def test_it_rides_out_a_late_start_a_lost_shard_and_the_end(processes):
    address = f"127.0.0.1:{free_port()}"
    watcher = watch(processes, address, "--json")
    psd = ("psd", "--listen", address, "--exit-when-done")

    def state(name):
        return next_frame(watcher, lambda frame: frame["state"] == name, name)

    assert state("shard unreachable")["shards"][0]["error"] == "connection refused"
    shard = processes.start(*psd)
    state("no job")
    counting.start(processes, address)
    state("running")
    shard.kill()
    assert state("shard unreachable")["workers"] == []
    shard = processes.start(*psd)
    assert state("running")["generation"] == 2
    processes.run("psctl", "stop", "--ps", address)
    state("shard unreachable")
    watcher.stop()


def test_what_waiting_cannot_cure_is_an_error(processes, tmp_path):
    (tmp_path / "secret").write_text("a secret of some length")
    guarded = processes.shards(1, "--secret-file", "secret")
    assert "--secret-file" in watch(processes, guarded.servers).wait(1).stderr
    half = processes.shards(2).addresses[0]
    assert "shard 1/2 is missing" in watch(processes, half).wait(1).stderr
    run = processes.run("psctl", "stop", "--watch", "--ps", half, expect=2)
    assert "--watch belongs to status" in run.stderr


def test_it_ends_with_its_pipe(processes):
    line = f"{program('psctl')} status --watch --ps {processes.shards(1).servers} | head -n 1"
    run = processes.run("bash", "-o", "pipefail", "-c", line)
    assert run.stdout.endswith("State: no job\n")


class Terminal:
    def __init__(self, servers):
        self.master, self.slave = pty.openpty()
        self.output = b""
        self.child = subprocess.Popen(
            [program("psctl"), "status", "--watch", "--ps", servers],
            stdout=self.slave,
            env={"TERM": "xterm", "XDG_CONFIG_HOME": os.environ["XDG_CONFIG_HOME"]},
        )

    def resize(self, rows, columns):
        fcntl.ioctl(self.slave, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def read(self):
        while select.select([self.master], [], [], 0)[0]:
            self.output += os.read(self.master, 65536)
        return self.output.decode(errors="replace")

    def frame(self, pattern):
        """The lines of the first whole frame with this in it, without the codes that draw them."""
        drawn = wait_until(
            lambda: [f for f in self.read().split(HOME)[1:-1] if re.search(pattern, f)], pattern
        )
        return re.sub(r"\x1b\[(2K|J|7m|m)|\r", "", drawn[0]).split("\n")

    def close(self):
        self.child.kill()
        self.child.wait()
        os.close(self.master)
        os.close(self.slave)


def test_on_a_terminal_it_fits_keeps_names_harmless_and_cleans_up(processes, request):
    shards = processes.shards(1)
    name = b"\x1b]0;x\x07\xc2\x9b\xff" + "界".encode()
    counting.start_named(processes, shards.servers, name, step_s=0.05).wait_for("^step")
    for worker in [counting.start(processes, shards.servers, step_s=0.05) for _ in range(2)]:
        worker.wait_for("^step")
    terminal = Terminal(shards.servers)
    request.addfinalizer(terminal.close)
    terminal.resize(24, 120)
    lines = terminal.frame("3 workers")
    assert any("?]0;x???界 pid" in line for line in lines)
    assert all(line.isprintable() for line in lines)
    terminal.resize(9, 30)
    lines = terminal.frame("and 2 more")
    assert len(lines) == 9
    assert max(len(line) + line.count("界") for line in lines) == 30
    terminal.child.send_signal(signal.SIGINT)
    assert terminal.child.wait(60) == 0
    assert terminal.read().startswith(ENTER)
    assert terminal.read().endswith(LEAVE)

"""Storage that hangs. A lease makes the kernel hold up whoever else opens the file."""

import fcntl
import signal

from PIL import Image

from harness import wait_until


def test_a_read_that_hangs_names_its_file_and_then_goes_on(processes, tmp_path):
    for name in ("a/0.png", "b/0.png"):
        (tmp_path / "data" / name).parent.mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / "data" / name)
    flags = ("worker", "--data", "data", "--model", "cnn", "--batch-size", 2, "--threads", 1)
    training = processes.start(*flags, "--steps", 10**9, "--lr", 0)
    training.wait_for("images/sec")

    with (tmp_path / "data/b/0.png").open("r+b") as held:
        fcntl.fcntl(held, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored, unlike SIGIO

        def take_lease():
            try:
                return fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_WRLCK) == 0
            except BlockingIOError:  # the worker has it open just now
                return False

        wait_until(take_lease, "the lease")
        starting = processes.start(*flags, "--steps", 1)
        for worker in (training, starting):
            worker.wait_for(r"waiting for data/b/0.png \(4 s\).*: its storage is slow")
        steps = training.stdout.count("images/sec")
    training.wait_for("images/sec", steps + 1)
    assert "broken" not in training.stop().stderr + starting.wait().stderr

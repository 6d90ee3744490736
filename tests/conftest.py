"""The fixtures of every pytest test. A test that fails shows the end of each process's output."""

import ctypes
import gc
import os
import signal
import subprocess
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from harness import Network, NoNamespacesError, Processes

# A shell has its background jobs ignore Ctrl-C, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_PROCESSES = pytest.StashKey[Processes]()
_CLONE_NEWNET = 0x40000000


def pytest_configure(config: pytest.Config) -> None:
    """Gives each of pytest-xdist's runners a loopback device of its own. On a shared one, a test
    might be dealt the port of a shard that another has killed and is about to start again."""
    if not hasattr(config, "workerinput"):
        return
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET) != 0:
        reason = os.strerror(ctypes.get_errno())
        raise pytest.UsageError(f"cannot make a network namespace ({reason}); leave out -n")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def pytest_collection_finish() -> None:
    gc.freeze()  # or each collection of garbage would look through all of PyTorch


def pytest_sessionfinish() -> None:
    gc.unfreeze()


@pytest.fixture
def processes(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[Processes]:
    """Starts processes in tmp_path, and kills what is left of them after the test."""
    with Processes(tmp_path) as started:
        request.node.stash[_PROCESSES] = started
        yield started


@pytest.fixture(autouse=True)
def state_folder(monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    """Where this test's shards keep their checkpoints by default."""
    with tempfile.TemporaryDirectory(prefix="psd-state-", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("XDG_STATE_HOME", folder)
        yield Path(folder, "psd")


@pytest.fixture
def one_thread() -> Iterator[None]:
    """For PyTorch. A second one would mostly spin, on a core that other tests need."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def network() -> Iterator[Network]:
    try:
        made = Network()
    except NoNamespacesError as error:
        pytest.skip(str(error))
    with made:
        yield made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    # By the teardown, the folder with the output may be gone.
    if (
        report.failed
        and report.when != "teardown"
        and (started := item.stash.get(_PROCESSES, None))
    ):
        text = "\n".join(process.report() for process in started.started[-12:])
        report.sections.append(("processes", text))
    return report

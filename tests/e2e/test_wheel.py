"""The wheel that pip builds, in an empty environment. tests/packages has the slower proofs."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from harness import ROOT, Processes

PROGRAMS = ["psd", "psctl", "psrun"]
GLIBC = r"(libc|libm|libdl|librt|libpthread|ld-linux[\w-]*)\.so"

CLIENT = """
import sys, numpy, libworker
with libworker.Worker(sys.argv[1], optimizer=libworker.SGD(lr=0.5), steps=3) as worker:
    x = worker.declare("x", numpy.full(1, 10, numpy.float32))
    worker.join()
    for token in worker.tokens():
        worker.push(x, numpy.full(1, 2, numpy.float32))
    print(worker.pull(x)[0])
print(open("/proc/self/maps").read())
"""

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
BUILD_WHEEL = (*PIP, "wheel", "--no-build-isolation", "--no-deps", "--no-index", ROOT)
TOOLS = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with Processes(folder) as processes:
        # Optimizing would take most of the time, and changes nothing that is tested here.
        processes.run(*BUILD_WHEEL, env={**TOOLS, "CFLAGS": "-O0"}, timeout_s=280)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def venv(wheel):
    """Holds the wheel, and NumPy by a link."""
    folder = wheel.parent / "venv"
    with Processes(wheel.parent) as processes:
        processes.run(sys.executable, "-m", "venv", "--without-pip", folder)
        install = ("--python", folder / "bin/python", "install", "--no-deps", "--no-index", wheel)
        processes.run(*PIP, *install, env={"PYTHONPATH": ""})
    (packages,) = folder.glob("lib/*/site-packages")
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    return folder


def test_one_wheel_serves_every_python_and_has_the_whole_package(wheel):
    assert re.fullmatch(r"libworker-[\d.]+-py3-none-manylinux_.*\.whl", wheel.name)
    source = ROOT / "libworker/python"
    files = {str(x.relative_to(source)) for x in source.glob("libworker/**/*") if x.is_file()}
    expected = {name for name in files if "__pycache__" not in name} | {"libworker/libworker.so"}
    assert "libworker/py.typed" in expected
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
        (metadata,) = (archive.read(name).decode() for name in names if name.endswith("/METADATA"))
    assert {name for name in names if name.startswith("libworker/")} == expected
    assert sorted(Path(name).name for name in names if "/scripts/" in name) == sorted(PROGRAMS)
    assert re.findall(r"^Requires-Dist: (\w+)[^;\n]*$", metadata, re.MULTILINE) == ["numpy"]
    assert "Provides-Extra: torch" in metadata


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_needs_only_glibc(processes, venv, name):
    path = venv / "bin" / name
    assert processes.run("env", "-i", path, "--version").stdout.startswith(f"{name} ")
    needed = re.findall(r"NEEDED.*\[(.*)\]", processes.run("readelf", "-d", path).stdout)
    assert needed and all(re.match(GLIBC, library) for library in needed)


def test_a_job_runs_on_the_libraries_of_the_wheel(processes, venv):
    bare = ("env", "-i", f"HOME={processes.folder}")
    psd = processes.start(*bare, venv / "bin/psd", "--listen=127.0.0.1:0", "--exit-when-done")
    address = psd.wait_for(r"listening on (\S+:\d+)")[1]
    output = processes.run(*bare, venv / "bin/python", "-c", CLIENT, address).stdout
    psd.wait()
    assert output.startswith("7.0\n")
    loaded = set(re.findall(r"/\S*/lib(?:worker|uv|ssl|crypto|protobuf-c)\b[^/\s]*$", output, re.M))
    assert len(loaded) == 5 and all(path.startswith(str(venv)) for path in loaded)


def test_the_sweep_finds_psrun_and_that_finds_psd(processes, venv):
    script = ("/bin/sh", "-c", "echo total images/sec: 4$PSD_WORKERS")
    bare = ("env", "-i", f"HOME={processes.folder}")
    run = processes.run(*bare, venv / "bin/pssweep", "run", "out", "--", *script)
    assert "| samples/s | 41.00 |" in run.stdout


def test_missing_libraries_are_named_with_the_next_step(processes, tmp_path):
    (tmp_path / "pkgconfig").mkdir()
    present = (
        "jansson",
        "jemalloc",
        "libevent_core",
        "libevent_extra",
        "libprotobuf-c",
        "libxxhash",
        "lmdb",
    )
    for name in present:
        shutil.copy(
            processes.run("pkg-config", "--path", name).stdout.strip(), tmp_path / "pkgconfig"
        )
    environment = {**TOOLS, "PKG_CONFIG_LIBDIR": str(tmp_path / "pkgconfig")}
    failed = processes.run(*BUILD_WHEEL, env=environment, expect=1)
    assert (
        "sudo apt-get install libssl-dev libibverbs-dev libuv1-dev\n"
        in failed.stdout + failed.stderr
    )


def test_an_editable_install_is_refused_with_the_next_step(processes):
    install = ("install", "--no-build-isolation", "--no-deps", "--no-index", "--target", "here")
    failed = processes.run(*PIP, *install, "-e", ROOT, env=TOOLS, expect=1)
    assert "Leave out -e" in failed.stdout + failed.stderr

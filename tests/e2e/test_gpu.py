"""How worker finds its CUDA module, and what it says of a GPU that it cannot have.

With no driver worker never opens the module, so these tests put the CUDA toolkit's stub
library in the driver's place. CUDA recognises it, and refuses to start.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import BUILD, ROOT, program

MODULE = BUILD / "trainer/backend/cuda/psd-cuda.so"
ASK_FOR_A_GPU = ("--gpus", 1, "--model", "lenet", "--steps", 1)
STUB_MESSAGE = "stub and not a driver"


def build_option(name):
    options = json.loads((BUILD / "meson-info/intro-buildoptions.json").read_text())
    return next(option["value"] for option in options if option["name"] == name)


@pytest.fixture
def stub_driver(tmp_path):
    """The folder for LD_LIBRARY_PATH."""
    if not MODULE.exists():
        pytest.skip("this build has no CUDA back end")
    nvcc = build_option("nvcc") or shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    stub = Path(nvcc).resolve().parents[1] / "lib64/stubs/libcuda.so"
    if not stub.exists():
        pytest.skip("this CUDA toolkit has no stub of the driver")
    folder = tmp_path / "libraries"
    folder.mkdir()
    (folder / "libcuda.so.1").symlink_to(stub)
    return folder


def refusal(processes, worker, libraries):
    done = processes.run(worker, *ASK_FOR_A_GPU, env={"LD_LIBRARY_PATH": str(libraries)}, expect=1)
    assert len(done.stderr.splitlines()) == 1
    return done.stderr


def test_no_driver_is_an_error_for_who_asks_for_a_gpu(processes, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # hides the host's driver, if it has one
    wanted = "no NVIDIA driver is installed" if MODULE.exists() else "no CUDA back end"
    assert wanted in refusal(processes, "worker", tmp_path)


def test_worker_links_none_of_nvidias_libraries():
    libraries = subprocess.check_output(["ldd", program("worker")], text=True)
    assert "libc.so" in libraries
    assert "libcu" not in libraries


def test_the_module_is_found_in_the_build_folder(processes, stub_driver):
    assert STUB_MESSAGE in refusal(processes, "worker", stub_driver)


@pytest.mark.parametrize(("library", "name"), [("libcudnn", "cuDNN 9"), ("libcublas", "cuBLAS")])
def test_a_library_that_does_not_load_is_named(processes, stub_driver, library, name):
    needed = subprocess.check_output(["objdump", "-p", MODULE], text=True).split()
    (stub_driver / next(word for word in needed if word.startswith(library))).touch()
    message = refusal(processes, "worker", stub_driver)
    assert f"{name} cannot be loaded" in message
    assert "LD_LIBRARY_PATH" in message


def test_the_module_is_found_from_a_prefix_that_moved(processes, stub_driver, tmp_path):
    processes.run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", tmp_path / "root")
    prefix = tmp_path / "ein Präfix"
    (tmp_path / "root" / build_option("prefix").lstrip("/")).rename(prefix)
    link = tmp_path / "link"
    link.symlink_to(prefix / "bin/worker")
    assert STUB_MESSAGE in refusal(processes, link, stub_driver)

    next(prefix.rglob("psd-cuda.so")).unlink()
    assert "psd-cuda.so is missing" in refusal(processes, link, stub_driver)


def test_gpu_check_refuses_wrong_usage(processes):
    for words in (["--bundle"], ["--reprot", "x"]):
        assert "Usage:" in processes.run(ROOT / "deploy/gpu-check", *words, expect=2).stderr

"""The CPU back end with oneDNN 3, and with the OpenMP library that it shares with oneDNN."""

import os
import re
import sys

import pytest

from harness import BUILD, ROOT, program

CASES = "tests/trainer/engine/test_cpu"


def test_operation_cases_pass_with_onednn_3(processes):
    """On x86-64, Intel's wheels put it into this Python environment. PSD_ONEDNN names another."""
    prefix = os.environ.get("PSD_ONEDNN", sys.prefix)
    if prefix == sys.prefix and os.uname().machine != "x86_64":
        pytest.skip("this processor lacks x86_64")
    build = BUILD / "with-onednn-3"
    options = ["-Dtests=true", "-Dtrainer=enabled", "-Dcuda=disabled", "-Dwerror=true"]
    options += ["-Doptimization=1", f"-Donednn={prefix}"]
    again = ["--reconfigure"] if (build / "build.ninja").exists() else []
    processes.run("meson", "setup", *again, build, ROOT, *options, timeout_s=120)
    processes.run("ninja", "-C", build, CASES, timeout_s=240)
    assert "libdnnl.so.3" in processes.run("ldd", build / CASES).stdout
    processes.run(build / CASES, timeout_s=120)


@pytest.mark.parametrize(("environment", "spins"), [({}, 2000), ({"GOMP_SPINCOUNT": "77"}, 77)])
def test_idle_threads_soon_sleep_unless_the_user_says_otherwise(processes, environment, spins):
    command = [program("tests/trainer/engine/layer_times"), "--version"]
    shown = processes.run(*command, env=environment | {"OMP_DISPLAY_ENV": "verbose"}).stderr
    assert re.search(rf"GOMP_SPINCOUNT = '{spins}'", shown)

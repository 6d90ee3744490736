"""The last line of a test run, and which skips CI lets pass, from what cmocka and pytest print."""

import json
import sys
from pathlib import Path

import pytest

from harness import ROOT

SUMMARIZE = (sys.executable, ROOT / "tests/summarize.py")
CPU = Path("/proc/cpuinfo").read_text()
REASONS = {
    "needs a GPU": not Path("/dev/nvidiactl").exists(),
    "this processor lacks avx2": " avx2 " not in CPU,
    "this processor lacks avx9000": True,
    "only root can do this": False,
}

CMOCKA = r"""
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <cmocka.h>
static void passes(void **state) { print_message("this processor lacks avx9000\n"); }
static void skips(void **state) { print_message("%s\n", getenv("REASON")); skip(); }
int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(passes), cmocka_unit_test(skips)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
"""
PYTEST = """
import os, pytest
def test_passes(): pass
def test_skips(): pytest.skip(os.environ["REASON"])
"""


@pytest.mark.parametrize(("reason", "expected"), REASONS.items(), ids=list(REASONS))
def test_ci_lets_a_skip_pass_only_for_hardware_that_is_missing(
    processes, tmp_path, reason, expected
):
    env = {"REASON": reason, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    (tmp_path / "unit.c").write_text(CMOCKA)
    (tmp_path / "test_it.py").write_text(PYTEST)
    processes.run("cc", "unit.c", "-lcmocka")
    log = [
        {"name": "unit", "result": "OK", "stdout": processes.run("./a.out", env=env).stdout},
        {"name": "whole", "result": "SKIP", "stdout": f"{reason}\n"},
    ]
    (tmp_path / "testlog.json").write_text("\n".join(map(json.dumps, log)))
    processes.run(sys.executable, "-m", "pytest", "--junitxml=pytest.xml", "test_it.py", env=env)

    results = ("testlog.json", "pytest.xml")
    lenient = processes.run(*SUMMARIZE, *results).stdout
    assert lenient.count(f"({reason})") == 3
    assert lenient.endswith("2 passed, 0 failed, 3 skipped\n")
    strict = processes.run(*SUMMARIZE, "--strict-skips", *results, expect=0 if expected else 1)
    assert strict.stdout.count(f"an unexpected skip: {reason}") == (0 if expected else 3)

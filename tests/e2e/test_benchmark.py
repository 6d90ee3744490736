"""The benchmark still runs, and its check of the final values can fail. No speed is asserted."""

import re
import sys

import numpy as np
import pytest

from bench import tables_workload
from bench.models import Model, emulated_resnet50
from harness import ROOT, program


@pytest.mark.usefixtures("network")
def test_the_exchange_runs_beside_the_floor(processes):
    contenders = ["psd-tcp", "psd-bf16", "psd-shared", "floor-tcp", "floor-shared"]
    table = processes.run(
        *(sys.executable, "-m", "bench", "--models", "resnet20", "--rounds", 1, "--steps", 5),
        *("--only", ",".join(contenders)),
    ).stdout
    for row in [*contenders, "psd-tcp: speed over floor-tcp"]:
        assert re.search(rf"^\| {row} +\| \d", table, re.MULTILINE), table


@pytest.mark.usefixtures("network")
def test_the_tables_run_beside_redis(processes):
    script = "from bench import __main__, tables; tables.WIDTHS = [4]; __main__.main()"
    table = processes.run(
        *(sys.executable, "-c", script, "tables-tcp", "--rounds", 1, "--steps", 1),
        *("--only", "psd-torch,psd-numpy,redis"),
        timeout_s=280,
    ).stdout
    for row in ["psd-torch: speed over redis", "psd-numpy: speed over redis"]:
        assert re.search(rf"^\| {row} +\| \d", table, re.MULTILINE), table


def test_rows_that_were_not_trained_fail_the_benchmark():
    work = tables_workload.make(4, 1, "", "auto")
    idle = tables_workload.Contender(print, lambda _, used: np.zeros((len(used), 4)))
    with pytest.raises(SystemExit, match="the rows of table 0 are wrong"):
        tables_workload.check(work, idle)


def test_wrong_final_values_fail_the_benchmark(processes, tmp_path):
    model = Model.uniform(1, 10).write(tmp_path / "model.txt")
    lone = processes.run(
        program("tests/bench/bench_worker"), "--model", model, "--rank", 1, expect=1
    )
    assert "element 0 of variable 0 is -0.3125, and should be -0.15625" in lone.stderr


def test_emulated_compute_follows_the_multiplications_of_resnet50():
    times_ns = emulated_resnet50(300).times_ns
    assert sum(map(sum, times_ns.values())) == pytest.approx(300e6, abs=200)
    # torchvision gives 4.089 G for the whole; the first layer has 64 x 3 x 7 x 7 x 112 x 112.
    assert times_ns["conv1.weight"][0] == pytest.approx(100e6 * 118013952 / 4.089e9, rel=1e-3)


def test_the_code_of_the_sizing_page_gives_its_table():
    page = (ROOT / "docs/sizing.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    for workers in (8, 64, 256, 1000):
        sizes = [
            names["size"](workers, 102e6, 25, compute_s, **options)
            for compute_s in (0.3, 1)
            for options in ({}, {"bf16": True}, {"beside": True})
        ]
        cells = [" \N{MULTIPLICATION SIGN} ".join(map(str, size or ["none"])) for size in sizes]
        assert f"| {workers:,} | {' | '.join(cells)} |" in page

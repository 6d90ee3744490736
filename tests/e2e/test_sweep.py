"""pssweep: its arithmetic, resuming, failures and reports, through the real psrun.

Most cells run a shell script with a known speed: 10 x batch x workers, less 10 for each shard.
"""

import base64
import csv
import json
import os
import re
import shutil
import signal
import sys
from xml.etree import ElementTree

import pytest

from harness import launched, program, wait_until
from libworker.sweep import main

SCRIPT = """
batch=$2 shards=$(echo "$PSD_PS" | tr , '\\n' | wc -l)
[ "$PSD_RANK" = 0 ] || exit 0
echo "$PSD_WORKERS $shards $*" >>ran
[ -e "fail-$PSD_WORKERS" ] && echo "error: no <b>room</b>" && exit 3
[ -e "hang-$PSD_WORKERS" ] && touch hanging && exec tail -f /dev/null
echo "Devices: ${DEVICES:-1 CPU}"
echo "total images/sec: $(((10 * batch * PSD_WORKERS - 10 * shards) * ${FACTOR:-1}))"
"""
PROGRAM = ("--", "sh", "known.sh")


@pytest.fixture
def pssweep(tmp_path, monkeypatch, capsys, caplog):
    """Runs it in this process, without plots unless asked, and returns what it says."""
    (tmp_path / "known.sh").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{program('psrun').parent}:{os.environ['PATH']}")
    handler = signal.getsignal(signal.SIGTERM)

    def run(*words, expect=0, plots=False):
        caplog.clear()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["pssweep", *map(str, words)])
            if not plots:
                patch.setitem(sys.modules, "matplotlib", None)
            try:
                status = main()
            except SystemExit as end:
                status = end.code
        said = "".join(capsys.readouterr()) + caplog.text
        assert status == expect, said
        return said

    yield run
    signal.signal(signal.SIGTERM, handler)


def table(path):
    return list(csv.reader(path.read_text().splitlines()))


def ran(folder):
    return (folder / "ran").read_text().splitlines()


def test_cells_keep_no_checkpoints(pssweep, state_folder):
    pssweep("run", "out", "--steps", 1, "--", program("worker"), "--model", "lenet", "--cpus", 1)
    assert not list(state_folder.glob("*/*"))


def test_the_three_tables(pssweep, tmp_path):
    grid = ("--batch-sizes", "4, 8", "--workers", "1,2", "--shards", "1,2")
    said = pssweep("run", "out", *grid, *PROGRAM)
    assert "there will be no plots" in said
    assert "| batch 4, 2 shards | efficiency | 0.667 | 1.000 |" in said
    assert table(tmp_path / "out/by-workers.csv")[:4] == [
        ["settings", "figure", "1 worker", "2 workers"],
        ["batch 4, 1 shard", "samples/s", "30.00", "70.00"],
        ["batch 4, 1 shard", "speed-up", "1.00", "2.33"],
        ["batch 4, 1 shard", "efficiency", "1.000", "1.167"],
    ]
    by_batch, by_shards = (table(tmp_path / f"out/by-{x}.csv") for x in ("batch-size", "shards"))
    assert ["2 workers, 2 shards", "samples/s", "60.00", "140.00"] in by_batch
    assert ["batch 8, 1 worker", "samples/s", "70.00", "60.00"] in by_shards
    assert len(table(tmp_path / "out/results.csv")) == 1 + 8 and "emulated" not in said

    pssweep("run", "out", "--batch-sizes", 4, "--workers", "2,3", *PROGRAM)
    assert ran(tmp_path)[8:] == ["3 3 --batch-size 4"]
    assert table(tmp_path / "out/by-workers.csv")[3][1:] == ["efficiency", "1.000", "1.000"]
    assert len(table(tmp_path / "out/results.csv")) == 1 + 2
    assert not (tmp_path / "out/by-shards.csv").exists()


def test_a_failed_cell_is_recorded_and_tried_again(pssweep, tmp_path):
    command = ("run", "out", "--batch-sizes", 4, "--workers", "1,2,3", "--limit-secs", 100)
    (tmp_path / "fail-1").touch()
    said = pssweep(*command, *PROGRAM, expect=1)
    assert "| samples/s | failed | 60.00 | 90.00 |" in said and "| speed-up |  |  |  |" in said
    assert "exit status 3: no &lt;b&gt;room" in (tmp_path / "out/report.html").read_text()
    (tmp_path / "fail-1").unlink()
    assert "| speed-up | 1.00 | 2.00 | 3.00 |" in pssweep(*command, *PROGRAM)
    assert [line[0] for line in ran(tmp_path)] == ["1", "2", "3", "1"]

    assert "printed no line" in pssweep("run", "mute", "--", "true", expect=1)
    said = pssweep("run", "slow", "--limit-secs", 1, "--", "tail", "-f", "/dev/null", expect=1)
    assert "longer than --limit-secs 1" in said


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_it_resumes_after_a_signal(pssweep, processes, tmp_path, number):
    command = ("run", "out", "--batch-sizes", 4, "--workers", "1,2", *PROGRAM)
    (tmp_path / "hang-2").touch()
    first = processes.start(sys.executable, "-m", "libworker.sweep", *command)
    wait_until((tmp_path / "hanging").exists, "the second cell")
    assert "another pssweep is running" in pssweep(*command, expect=1)
    first.send(number)
    first.wait(143 if number == signal.SIGTERM else -9)
    wait_until(lambda: set(launched.running_in(tmp_path)) <= {os.getpid()}, "the cell's end")
    (tmp_path / "hang-2").unlink()
    assert "1 of 2 runs are done already" in pssweep(*command)
    assert [line[0] for line in ran(tmp_path)] == ["1", "2", "2"]


def test_results_of_another_setup_are_never_mixed_in(pssweep, tmp_path, monkeypatch):
    command = ("run", "out", "--batch-sizes", 4)
    pssweep(*command, *PROGRAM)
    stored = (results := tmp_path / "out/results.json").read_text()
    assert "its command was" in pssweep(*command, *PROGRAM, "--more", expect=1)
    assert "its steps was 0, and is now 5" in pssweep(*command, "--steps", 5, *PROGRAM, expect=1)
    with monkeypatch.context() as patch:
        patch.setenv("PSD_WIRE", "bf16")
        assert "PSD_WIRE" in pssweep(*command, *PROGRAM, expect=1)
    (tmp_path / "known.sh").write_text(SCRIPT + "\n")
    assert "known.sh has changed" in pssweep(*command, *PROGRAM, expect=1)
    assert results.read_text() == stored

    for text, message in [
        (stored[:-20], "is damaged"),
        ("[]", "is damaged"),
        (stored.replace("30.0", '"30"'), "is damaged"),
        (stored.replace("30.0", "NaN"), "is damaged"),
        (json.dumps({"format": 2}), "has format 2"),
    ]:
        results.write_text(text)
        assert message in pssweep(*command, *PROGRAM, expect=1)
        assert results.read_text() == text


def test_other_hosts_or_another_psd_make_another_sweep(pssweep, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    shutil.copy(program("psrun"), tmp_path / "bin")
    (psd := tmp_path / "bin/psd").write_text(f'#!/bin/sh\nexec {program("psd")} "$@"\n')
    psd.chmod(0o755)
    monkeypatch.setenv("PATH", f"{psd.parent}:{os.environ['PATH']}")
    (tmp_path / "launch").write_text('shift 3; exec "$@"')
    (hosts := tmp_path / "my hosts").write_text("a")
    launcher = ("--launcher", "sh launch {tasks} --hostfile 'my hosts'")
    command = ("run", "out", "--batch-sizes", 4, "--workers", 2, *launcher, *PROGRAM)
    assert "workers share its processors" in pssweep(*command)
    hosts.write_text("b")
    psd.write_text(psd.read_text() + "\n")
    assert "my hosts, psd has changed" in pssweep(*command, expect=1)


def test_a_comparison_keeps_text_as_text_and_labels_emulation(pssweep, tmp_path, monkeypatch):
    label = "=<i>$\\x$ | 机器"
    grid = ("--batch-sizes", 4, "--shards", 1)
    pssweep("run", "a", *grid, "--workers", "1,2", *PROGRAM)
    monkeypatch.setenv("FACTOR", "3")
    monkeypatch.setenv("DEVICES", "1 GPU (emulated)")
    pssweep("run", "b", *grid, "--workers", "2,4", "--label", label, *PROGRAM)
    assert "holds a sweep" in pssweep("compare", "a", "b", "--out", "a", expect=1)
    said = pssweep("compare", "a", "b/results.json", "--out", "both", plots=True)
    assert r"| =\<i\>\$\\x\$ \| 机器 | ratio to a, emulated compute |  | 3.00 |  |" in said
    rows = table(tmp_path / "both/by-workers.csv")[1:]
    assert all((row[1] == f"'{label}") == ("emulated compute" in row[2]) for row in rows)
    page = (tmp_path / "both/report.html").read_text()
    assert "<i>" not in page and "=&lt;i&gt;$" in page and "http" not in page
    [plot] = re.findall(r'src="data:image/svg\+xml;base64,(.*)"', page)
    texts = [text.strip() for text in ElementTree.fromstring(base64.b64decode(plot)).itertext()]
    assert f"batch 4, 1 shard: {label} (emulated compute)" in texts
    assert "Throughput by workers (partly emulated compute)" in texts


def test_it_reads_the_real_trainer_in_both_modes(pssweep, tmp_path):
    worker = (program("tests/trainer/worker/emulated_worker"), "--model", "lenet", "--gpus", 1)
    pssweep("run", "out", "--workers", 2, "--modes", "sync,async", "--steps", 5, "--", *worker)
    for row in csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines()):
        log = (tmp_path / f"out/logs/{row['mode']}-workers2-shards2-run1.log").read_text()
        assert f"total images/sec: {row['samples_per_s']}" in log and row["bounded_by"] in log
        assert (row["compute"], row["hosts"]) == ("emulated", "1") and row["bounded_by"]
        assert {"sync": "7 steps (2 untimed)", "async": "14 steps (4 untimed)"}[row["mode"]] in log


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        ("run x --wrokers 2 -- true", 2, "did you mean --workers?"),
        ("run x worker --model cnn", 2, "flags go after --"),
        ("run x --workers 1,,2 -- true", 2, "'' is no number from 1 to 4096"),
        ("run x --launcher ssh -- true", 2, "put {tasks} where"),
        ("run x --repeats 20000 -- true", 2, "the limit is 10000"),
        ("report x --label new", 2, "only run takes --label"),
        ("run x -- worker", 1, "pip does not install the trainer"),
        ("rnu x", 2, "did you mean run?"),
        ("run x -- no-such-program", 1, "cannot find the program"),
        ("report x", 1, "there is no x/results.json"),
    ],
)
def test_a_mistake_gets_one_sentence(pssweep, tmp_path, monkeypatch, words, status, text):
    monkeypatch.setenv("PATH", str(program("psrun").parent))
    assert text in pssweep(*words.split(), expect=status)
    assert not (tmp_path / "x").exists()

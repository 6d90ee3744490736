"""Tables in psctl, the log and the metrics, and their part of --max-memory."""

import json
import re

import numpy as np
import pytest

import libworker
from harness import ROOT, counting, psctl, tallying, wait_until
from harness.metrics import METRICS, Page, check_with_promtool
from harness.tallying import KEYS, ROWS, join

MIB = 1 << 20


def jobs(processes, shards):
    listing = processes.run("psctl", "jobs", "--json", "--ps", shards.servers).stdout
    return {job["name"]: job for job in json.loads(listing)["jobs"]}


def fill(worker):
    """Makes rows until a shard refuses some."""
    for first in range(0, 10**7, 10_000):
        try:
            worker.pull_rows(0, np.arange(first, first + 10_000))
        except libworker.FullError:
            return
    pytest.fail("no row was refused")


def test_psctl_and_the_log_show_tables_and_no_anchor(processes):
    shards = processes.shards(2, "--threads", 2)
    with join(shards.servers) as worker:
        tallying.tally(worker, 2)
        worker.next_step()
        worker.pull_rows(0, KEYS[:10])
        worker.peek_rows(0, KEYS)
        status = psctl.status(processes, shards.servers)
        text = processes.run("psctl", "status", "--ps", shards.servers).stdout
        listed = jobs(processes, shards)["default"]
        other = libworker.Worker(shards.servers, timeout=100)
        other.declare_table("tally", 16)
        with pytest.raises(libworker.RefusedError, match="variable 'steps' is missing here"):
            other.join()
        other.close()
        assert f"with {ROWS} rows" in processes.run("psctl", "jobs", "--ps", shards.servers).stdout
    (table,) = status["tables"]
    assert (status["step"], status["variables"], status["parameters"]) == (2, 1, 3)
    assert status["rows"] == listed["rows"] == sum(s["rows"] for s in status["shards"]) == ROWS
    assert {
        "name": "tally",
        "width": 16,
        "rows": ROWS,
        "created": ROWS,
        "refused": 0,
        "lookups": ROWS + 10,
        "updates": ROWS + ROWS // 100,
    }.items() <= table.items()
    assert listed["memory_bytes"] > table["memory_bytes"] > ROWS * 16 * 4
    assert f"3 parameters in 1 variables, {ROWS} rows in 1 table\n" in text
    assert re.search(rf"^tally +16 +{ROWS} +0 ", text, re.MULTILINE)
    shards[0].wait_for("starts in sync mode: 1 table, 1 variable, 3 parameters")


def test_the_metrics_have_each_table_whatever_its_name(processes):
    (shard,) = shards = processes.shards(1, *METRICS)
    names = ['a "b"\\', "x\n", "x\t", "é" * 124 + "1", "é" * 124 + "2"]
    with libworker.Worker(shards.servers, timeout=100) as worker:
        for name in names:
            worker.declare_table(name, 4)
        worker.join()
        worker.next_step()
        for table in range(len(names)):
            worker.pull_rows(table, np.arange(table + 1))
        page = Page(shard)
        assert len(psctl.status(processes, shards.servers)["tables"]) == len(names)
    check_with_promtool(page)
    assert page['psd_table_rows{table="a \\"b\\"\\\\"}'] == 1
    assert [v for k, v in page.items() if k.startswith("psd_table_rows")] == [1, 2, 3, 4, 5]
    assert (page["psd_job_parameters"], page["psd_job_size_bytes"]) == (0, 0)
    manual = (ROOT / "docs/monitoring.md").read_text()
    written = set(re.findall(r"^# TYPE (psd_table_\w+)", page.text, re.MULTILINE))
    assert written == set(re.findall(r"`(psd_table_\w+)`", manual))
    shard.wait_for("starts in sync mode: 5 tables$")


def test_rows_take_what_max_memory_leaves_and_give_it_back(processes):
    (shard,) = shards = processes.shards(1, "--max-memory", "48M", "--checkpoint-dir", "none")
    large = {"shapes": [(4 * MIB,)], "job": "dense"}
    with join(shards.servers) as worker:
        worker.next_step()
        fill(worker)
        assert 24 * MIB < jobs(processes, shards)["default"]["memory_bytes"] < 32 * MIB
        assert psctl.status(processes, shards.servers)["tables"][0]["refused"] > 0
        with pytest.raises(libworker.RefusedError, match="other jobs hold"):
            counting.join(shards.servers, **large)
    shard.wait_for("waiting for the next job")
    assert jobs(processes, shards)["default"]["memory_bytes"] == 0
    counting.join(shards.servers, **large).finish()


def test_rows_make_way_for_another_job_where_they_can_go_to_disk(processes):
    def start(count, memory, *flags):
        return processes.shards(count, "--checkpoint-dir", "c", "--max-memory", memory, *flags)

    shards = start(1, "48M", "--table-dir", "cold")
    keys = np.arange(600_000)
    with join(shards.servers) as worker:
        worker.next_step()
        for some in keys.reshape(60, -1):
            worker.set_rows(0, some, np.repeat(some.astype(np.float32)[:, None], 16, 1))
        assert psctl.status(processes, shards.servers)["tables"][0]["cold_rows"] > 0
        counting.join(shards.servers, [(3 * MIB,)], job="dense").finish()
        worker.push(0, np.ones(3, np.float32))
    shards[0].wait_for("psd: waiting for the next job")
    with pytest.raises(libworker.RefusedError, match="do not fit"):
        join(start(2, "24M").servers)
    with join(start(2, "24M", "--table-dir", "cold").servers) as worker:
        np.testing.assert_array_equal(worker.peek_rows(0, keys)[:, 7], keys)


def test_a_full_shard_has_room_for_its_own_checkpoint(processes):
    shards = processes.shards(1, "--max-memory", "48M", "--checkpoint-dir", "c")
    with join(shards.servers) as worker:
        worker.next_step()
        fill(worker)
        rows = psctl.status(processes, shards.servers)["rows"]
        worker.push(0, np.ones(3, np.float32))
    shards[0].wait_for("waiting for the next job")
    with join(shards.servers):
        assert psctl.status(processes, shards.servers)["rows"] == rows


def test_psrun_gives_its_shards_the_table_folder(processes, tmp_path):
    processes.run("psrun", "--table-dir", "cold", "true")
    assert (tmp_path / "cold").is_dir()


def test_training_goes_on_while_a_full_shard_sends_its_rows(processes):
    shards = processes.shards(1, "--max-memory", "112M", "--checkpoint-dir", "none")
    with libworker.Worker(shards.servers, timeout=100) as worker:
        worker.declare("dense", shape=(3 * MIB,))
        worker.declare_table("t", 16)
        worker.join()
        worker.next_step()
        fill(worker)
        asker = processes.start("psctl", "export", "out", "--ps", shards.servers)
        asker.wait_for("waiting for the next step's values")
        asker.freeze()
        counting.push_ones(worker, 1)
        for _ in range(5):
            worker.next_step()
            counting.push_ones(worker, 1)
        asker.thaw()
        assert "values of step 1 " in asker.wait().stdout


@pytest.mark.parametrize("before", [1, 2])
def test_a_checkpoint_that_does_not_fit_is_never_skipped(processes, before):
    shards = processes.shards(before, "--checkpoint-dir", "c", "--exit-when-done")
    tallying.tally_to(shards.servers, 3)
    for shard in shards:
        shard.wait()
    shards = processes.shards(1, "--checkpoint-dir", "c", "--max-memory", "17M")
    worker = tallying.start(processes, shards.servers, steps=5)
    shards[0].wait_for("do not fit; raise --max-memory")
    assert worker.stdout == ""
    worker.kill()
    shards[0].kill()
    tallying.tally_to(processes.shards(1, "--checkpoint-dir", "c").servers, 5)
    wait_until(lambda: list(processes.folder.glob("c/step-000000005.*.rows")), "the last file")


@pytest.mark.parametrize("ends", [False, True])
def test_a_full_shard_warns_once_even_if_no_pull_tells_the_worker(processes, ends):
    (shard,) = shards = processes.shards(1, "--max-memory", "24M")
    with libworker.Worker(shards.servers, steps=4 if ends else 0, timeout=100) as worker:
        worker.declare_table("t", 256)
        worker.join()
        worker.next_step()
        for step in range(4):
            worker.push_rows(0, np.arange(4000) + 4000 * step, np.ones((4000, 256), np.float32))
            worker.next_step()
        shard.wait_for("warning: this shard is full.*--max-memory")
    shard.wait_for("has ended")
    assert shard.stderr.count("this shard is full") == 1


def test_status_lines_up_any_names_and_counts_each_shards_rows(processes):
    shards = processes.shards(2)
    with libworker.Worker(shards.servers, timeout=100) as worker:
        for name in ["user", "café", "界界", "encoder.features.categorical.17"]:
            worker.declare_table(name, 4)
        worker.join()
        worker.next_step()
        worker.pull_rows(0, KEYS)
        text = processes.run("psctl", "status", "--ps", shards.servers).stdout
    _, tables, _, listed = (part.splitlines() for part in text.split("\n\n"))
    assert len({len(line) + line.count("界") for line in tables}) == 1
    assert len({len(line) for line in listed}) == 1
    assert sum(int(line.split()[-1]) for line in listed[1:]) == ROWS

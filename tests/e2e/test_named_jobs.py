"""Named jobs as their users meet them: in psctl, the metrics and psrun."""

import contextlib
import json
import re
import shlex
import signal
import sys

import pytest
from safetensors.numpy import load_file

import libworker
from harness import counting, launched, psctl, wait_until
from harness.counting import count, finish_step, join
from harness.metrics import METRICS, Page, check_with_promtool

ODD_NAMES = ("../x", "a/b", "-x", 'a"b\\c', "%s%n", "$(x)", "it's two", "é中", "\\" * 80)


def listed(processes, servers, expect=0):
    run = processes.run("psctl", "jobs", "--json", "--ps", servers, expect=expect)
    return {job["name"]: job for job in json.loads(run.stdout)["jobs"]}


def test_each_command_acts_on_its_own_job(processes):
    shards = processes.shards(2, "--checkpoint-dir", "checkpoints")
    ps = ("--ps", shards.servers)
    assert processes.run("psctl", "jobs", *ps).stdout == "no jobs\n"
    with join(shards.servers, job="short", steps=3) as worker:
        count(worker, 3)
        assert worker.next_step() is None
    workers = {
        name: counting.start(processes, shards.servers, job=name) for name in ("a", "default")
    }
    for worker in workers.values():
        worker.wait_for("^step 5 ")
    jobs = listed(processes, shards.servers)
    facts = {name: (job["state"], job["worker_count"]) for name, job in jobs.items()}
    assert facts == {"default": ("running", 1), "a": ("running", 1), "short": ("idle", 0)}
    table = processes.run("psctl", "jobs", *ps).stdout
    assert re.search(r"^a +running +\d+ ", table, re.MULTILINE) and "only" not in table
    assert re.search(r"^short +idle .* on disk ", table, re.MULTILINE)
    with pytest.raises(libworker.RefusedError, match="live workers, or name another with --job"):
        join(shards.servers, [(1,)], job="a")
    with pytest.raises(libworker.RefusedError, match="Name another job with --job"):
        join(shards.servers, [(1,)], job="short")
    status = psctl.status(processes, shards.servers, "--job", "a")
    assert (status["name"], status["job"]) == ("a", jobs["a"]["job"]) and status["step"] >= 5
    assert "Job: a, " in processes.run("psctl", "status", *ps, env={"PSD_JOB": "a"}).stdout
    processes.run("psctl", "checkpoint", "--job", "a", *ps)
    assert listed(processes, shards.servers)["default"]["checkpoint_step"] is None
    assert psctl.exported(processes, "--job", "short", *ps) == {-3}
    assert psctl.exported(processes, "--job", "short", "--from", "checkpoints") == {-3}

    stopped = processes.run("psctl", "stop", *ps).stdout
    assert stopped == "stopped the job default; 2 shards stay for other jobs\n"
    workers["default"].wait()
    assert "The shards run a; choose with --job" in processes.run("psctl", "status", *ps).stdout
    processes.start("psctl", "status", "--watch", *ps).wait_for("The shards run a; choose")
    assert "nothing was stopped" in processes.run("psctl", "stop", *ps, expect=1).stderr
    for command in (["status"], ["export", "out"], ["checkpoint"], ["evict", 1], ["stop"]):
        refusal = processes.run("psctl", *command, "--job", "b", *ps, expect=1).stderr
        assert "know no job b, only default, a, short; choose with --job" in refusal
    assert workers["a"].status is None
    for outcome in ("stopped the job a", "the job a was not running"):
        run = processes.run("psctl", "stop", "--job", "a", *ps)
        assert run.stdout == f"{outcome}; 2 shards stay\n"
    workers["a"].wait()
    assert processes.run("psctl", "stop", *ps).stdout == "stopped 2 shards\n"
    for shard in shards:
        shard.wait()


def test_a_job_that_only_some_shards_have_is_shown_so(processes):
    shards = processes.shards(2, "--checkpoint-dir", "none")
    with contextlib.closing(join(shards.servers, job="a")) as worker:
        count(worker, 2)
        finish_step(worker)
    shards[1].kill()
    assert listed(processes, shards.servers, expect=1)["a"]["state"] == "shard unreachable"
    shards.restart(1)
    assert "on only 1 of 2 shards" in processes.run("psctl", "jobs", "--ps", shards.servers).stdout
    job = listed(processes, shards.servers)["a"]
    assert [shard["state"] for shard in job["shards"]] == ["running", "idle"]


def test_a_name_stays_text(processes, tmp_path):
    (shard,) = shards = processes.shards(1, *METRICS, "--checkpoint-dir", "checkpoints")
    ps = ("--ps", shards.servers)
    with contextlib.ExitStack() as stack:
        for steps, name in enumerate(("default", *ODD_NAMES), 1):
            worker = stack.enter_context(join(shards.servers, job=name))
            count(worker, steps)
            finish_step(worker)
        assert listed(processes, shards.servers).keys() == {"default", *ODD_NAMES}
        page = Page(shard)
    check_with_promtool(page)
    assert page["psd_job_step"] == page["psd_joins_total"] == 1
    for steps, name in enumerate(ODD_NAMES, 2):
        label = f"psd_job={json.dumps(name, ensure_ascii=False)}"
        assert page[f"psd_job_step{{{label}}}"] == steps
        assert page.by_worker("steps_total", re.escape(label)) == {1: steps}
        assert f"[{name}] " in shard.stderr
        advice = processes.run("psctl", "evict", 9, f"--job={name}", *ps, expect=1).stderr
        command = re.search("psctl (status.*) lists", advice)[1]
        assert (
            json.loads(processes.run("psctl", *shlex.split(command), "--json", *ps).stdout)["name"]
            == name
        )
        assert psctl.exported(processes, f"--job={name}", "--from", "checkpoints") == {-steps}
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("name", ["a\nb", "x" * 81])
def test_a_name_that_will_not_do_is_refused(processes, name):
    for command in (
        ("psctl", "--job", name, "status", "--ps", ":1"),
        ("psrun", "--job", name, "true"),
    ):
        assert re.search("--job: .*job's name", processes.run(*command, expect=2).stderr)
    with pytest.raises(libworker.ArgumentError, match="job's name"):
        join(None, job=name)


# ---- psrun

TWO_JOBS = """
import os, sys, time
from harness.counting import join, push_ones
with join(None, job="g") as g, join(None, job="-d e") as d:
    while all([token := g.next_step(), d.next_step()]):
        push_ones(g)
        push_ones(d)
        time.sleep(0.005)
        if token.step == 3:
            print("under way")
            exec(sys.argv[1])
"""


@pytest.fixture
def launch(processes, tmp_path):
    def start(*arguments):
        run = processes.start("psrun", "--workers", 2, "--shards", 2, *arguments)
        return run, shlex.split(run.wait_for("watch it with: psctl status (.*)$")[1])

    yield start
    launched.wait_until_all_gone(tmp_path)


def test_psrun_gives_its_name_to_workers_and_psctl(processes, launch):
    run, flags = launch("--job=-a b", *launched.command(steps=0, step_s=0.005))
    run.wait_for("under way")
    status = json.loads(processes.run("psctl", "status", "--json", *flags).stdout)
    assert (status["name"], len(status["workers"])) == ("-a b", 2)
    processes.run("psctl", "stop", *flags)
    assert run.wait().stdout.count("done [") == 2


def test_psrun_checkpoints_each_job_of_its_program(processes, launch):
    run, _ = launch("--checkpoint-dir", "saved", sys.executable, "-c", TWO_JOBS, "")
    run.wait_for("under way")
    run.send(signal.SIGTERM)
    run.wait(128 + signal.SIGTERM)
    for name in ("g", "-d e"):
        assert f"[{name}] wrote the checkpoint" in run.stderr.partition("psd: SIGTERM")[0]
        assert max(psctl.exported(processes, f"--job={name}", "--from", "saved")) <= -3


def test_psrun_ends_a_worker_that_hangs_in_jobs_of_its_own(launch):
    hang = "time.sleep(1000 * int(os.environ['PSD_RANK']))"
    script = TWO_JOBS.replace('job="', 'steps=400, job="')
    flags = ("--timeout", 1, "--step-timeout", 1)
    run, _ = launch(*flags, sys.executable, "-c", script, hang)
    assert "ending rank 1, since" in run.wait(128 + signal.SIGTERM).stderr


def test_psrun_stays_until_each_job_is_stored(processes, launch, tmp_path):
    spoil = "os.environ['PSD_RANK'] == '0' and [os.rename('saved', 'gone'), open('saved', 'w')]"
    script = TWO_JOBS.replace('job="', 'steps=9, job="')
    run, _ = launch("--checkpoint-dir", "saved", sys.executable, "-c", script, spoil)
    for job in ("--job='-d e'", "--job g"):
        assert run.status is None
        processes.run(
            "psctl", *shlex.split(run.wait_for(f"psrun: .*: psctl (export .* {job} .*)$")[1])
        )
    wait_until(lambda: run.status is not None, "psrun's end")
    exports = [load_file(file) for file in tmp_path.glob("model-*.safetensors")]
    assert [tensors["v0"][0] for tensors in exports] == [-9, -9]

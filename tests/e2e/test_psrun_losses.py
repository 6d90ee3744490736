"""psrun when a host is lost for good. Each task has a host, and srun's variables."""

import os
import re
import signal
import sys

import pytest

from harness import launched, psctl, wait_until

TIMEOUT_S = 2
FOREVER = launched.command(steps=10**9, step_s=0.02)


@pytest.fixture(autouse=True)
def nothing_is_left(processes, tmp_path):
    yield
    launched.wait_until_all_gone(tmp_path)


class Step:
    def __init__(self, processes, network, count, *words):
        self.processes, self.hosts = processes, network.hosts(count)
        command = ("psrun", "--timeout", TIMEOUT_S, *words)
        self.tasks = {
            i: processes.start(*command, host=host, env=self._variables(i))
            for i, host in enumerate(self.hosts)
        }

    def _variables(self, task):
        disk = {"XDG_STATE_HOME": str(self.processes.folder / f"disk{task}")}
        return launched.slurm_task(task, len(self.hosts), self.hosts[0].address) | disk

    def lose(self, task, how):
        if how == "silent":
            self.hosts[task].cut()
        self.tasks.pop(task).close()

    def advice(self):
        """The host of the task that leads, and the shards as its log names them."""

        def find():
            for index, task in self.tasks.items():
                if found := re.search(r"watch it with: psctl status --ps (\S+)\n", task.stderr):
                    return self.hosts[index], found[1]
            return None

        return wait_until(find, "a leader's advice")

    def psctl(self, *words):
        host, servers = self.advice()
        return self.processes.run("psctl", *words, "--ps", servers, host=host)

    def wait_for_copies(self, members):
        launched.wait_for_copies(self.processes, *self.advice(), members)

    def finish(self, status):
        """Ends the job, and checks that every step has counted once."""
        self.psctl("stop")
        logs = "".join(task.wait(status).stderr for task in self.tasks.values())
        assert not re.search("stopping the job|from the checkpoint", logs)
        values = set(re.findall(r"done (.*)", "".join(t.stdout for t in self.tasks.values())))
        assert len(values) == 1 and re.fullmatch(r"\[-\d+\.0\]", *values)
        return logs


@pytest.mark.parametrize(("victim", "how"), [(0, "silent"), (1, "killed")])
def test_the_job_outlives_any_host(processes, network, victim, how):
    step = Step(processes, network, 3, *FOREVER)
    step.tasks[2].wait_for("under way")
    step.wait_for_copies(3)
    step.lose(victim, how)
    step.wait_for_copies(2)
    logs = step.finish(1)
    assert f"the job went on without task {victim} on node{victim}" in logs
    assert f"1 of 3 workers failed. The exit status is 1 because task {victim} on node" in logs


def test_the_lead_passes_twice_and_the_first_failure_with_it(processes, network):
    plan = launched.command(steps=10**9, step_s=0.02, at_step_3={"0": "os._exit(5)"})
    step = Step(processes, network, 3, *plan)
    step.tasks[0].wait_for("rank 0 on node0 exited with status 5")
    for victim in (0, 1):
        step.wait_for_copies(3 - victim)
        step.lose(victim, "killed")
        step.tasks[victim + 1].wait_for("all remaining tasks have turned")
    step.wait_for_copies(1)
    assert "2 of 3 workers failed. The exit status is 5 because rank 0" in step.finish(5)


@pytest.mark.parametrize(("count", "cut"), [(3, 0), (2, 1)])
def test_only_one_side_of_a_partition_goes_on(processes, network, count, cut):
    step = Step(processes, network, count, *FOREVER)
    step.wait_for_copies(count)
    step.hosts[cut].cut()
    alone = step.tasks.pop(cut).wait(1)
    assert re.search("have not taken over in 6 s|cannot reach task 1", alone.stderr)
    assert "done" not in alone.stdout
    step.finish(1)


def test_a_shard_that_is_started_again_rejoins(processes, network, tmp_path):
    step = Step(processes, network, 2, *FOREVER)
    step.wait_for_copies(2)
    os.kill(launched.shard_id(tmp_path, "0/2"), signal.SIGKILL)
    step.tasks[0].wait_for("it will be started again")
    step.tasks[0].wait_for("is listening", 2)
    step.wait_for_copies(2)
    step.lose(1, "killed")
    step.wait_for_copies(1)
    assert "because shard 0 on node0 was killed" in step.finish(137)


def test_a_signal_after_a_loss_leaves_a_whole_checkpoint(processes, network):
    step = Step(processes, network, 3, "--checkpoint-dir", "kept", *FOREVER)
    step.tasks[2].wait_for("under way")
    step.wait_for_copies(3)
    step.lose(0, "killed")
    step.wait_for_copies(2)
    reached = int(re.search(r'"step": (\d+)', step.psctl("status", "--json").stdout)[1])
    step.tasks[2].send(signal.SIGTERM)
    for task in step.tasks.values():
        assert "drain" not in task.wait(1).stderr
    values = psctl.exported(processes, "--from", "kept")
    lowest = -max(values)  # some chunks have one step more, if the workers died while they pushed
    assert lowest >= reached and values <= {-lowest, -lowest - 1}


STUBBORN_RANK = """
import contextlib, os, time, libworker
with contextlib.suppress(libworker.Error):
    ranks = libworker.Ranks(rank=int(os.environ["PSD_RANK"]), size=3)
    for call in range(10**9):
        ranks.barrier().wait()
        time.sleep(0.1)
        if call == 25:
            print("under way")
time.sleep(1000)
"""


def test_fixed_ranks_end_with_a_host(processes, network):
    step = Step(processes, network, 3, sys.executable, "-c", STUBBORN_RANK)
    step.tasks[0].wait_for("under way")
    step.lose(0, "killed")
    assert re.search("task 0 on node0 is gone .*; stopping the job", step.tasks[1].wait(1).stderr)
    step.tasks[2].wait(1)


@pytest.mark.parametrize(
    ("flags", "copies"),
    [((), True), (("--copies", 1), False), (("--workers", 1), False),
     (("--workers", 1, "--copies", 2), True)],
)  # fmt: skip
def test_copies_are_on_where_shards_sit_beside_workers(processes, network, flags, copies):
    step = Step(processes, network, 3, *flags, "true")
    assert ("on 3 hosts, with copies" in step.tasks[0].wait().stderr) == copies


def test_without_copies_the_job_outlives_a_first_host_that_has_no_shard(processes, network):
    step = Step(processes, network, 3, "--workers", 2, *FOREVER)
    step.tasks[1].wait_for("under way")
    step.lose(0, "killed")
    assert "because rank 0 on node0 is gone" in step.finish(1)


def test_psrun_follows_a_move_and_ends_its_set_without_a_warning(processes, network):
    step = Step(processes, network, 3, *FOREVER)
    step.wait_for_copies(3)
    host, servers = step.advice()
    processes.run("psctl", "drain", servers.split(",")[0], host=host)
    step.wait_for_copies(2)
    assert "warning" not in step.finish(0)

"""psrun on one machine: what it starts, what it prints, its status, and that nothing stays."""

import json
import os
import re
import select
import shutil
import signal
import sys

import pytest

import libworker
from harness import counting, launched, program, psctl, wait_until

FOREVER = launched.command(steps=10**9, step_s=0.005)
KILL_SELF = "os.kill(os.getpid(), 9)"


@pytest.fixture(autouse=True)
def nothing_is_left(processes, tmp_path):
    yield
    launched.wait_until_all_gone(tmp_path)


def test_trainer_runs_and_each_worker_keeps_its_results(processes, tmp_path):
    flags = ("--model", "lenet", "--cpus", 1, "--batch-size", 2, "--steps", 3)
    outputs = ("--json", "run.json", "--logdir", "events")
    run = processes.run("psrun", "--shards", 2, "--workers", 2, program("worker"), *flags, *outputs)
    assert len(re.findall(r"^total images/sec: [\d.]+$", run.stdout, re.M)) == 1
    assert re.search(r"^\[rank 1\] total images/sec: ", run.stdout, re.M)
    assert re.search(r"^\[shard 0\] .* \(\S+ pid \d+ rank 1\) joined", run.stderr, re.M)
    assert "warning" not in run.stderr
    for name in ("run.json", "run.1.json"):
        results = json.loads((tmp_path / name).read_text())
        assert (results["workers"], results["shards"], results["global_batch_size"]) == (2, 2, 4)
    assert len(list(tmp_path.glob("events/rank-1/events.*"))) == 1


def test_two_jobs_run_side_by_side_for_their_user_alone(processes, tmp_path):
    plan = launched.command(at_step_3={"0": launched.wait_for_file("go")})
    runs = [processes.start("psrun", "--workers", 2, "--shards", n, *plan) for n in (1, 3)]
    for run in runs:
        servers = run.wait_for(r"psctl status --ps (\S+)")[1]
        run.wait_for("world 2", 2)
        assert len(psctl.status(processes, servers)["workers"]) == 2
    stranger = {"XDG_CONFIG_HOME": str(tmp_path / "stranger")}
    refused = processes.run("psctl", "status", "--ps", servers, env=stranger, expect=1)
    assert "it needs a secret" in refused.stderr
    (tmp_path / "go").touch()
    for run in runs:
        assert run.wait().stdout.count("done [-10.0]") == 2


@pytest.mark.parametrize("secret", ["none", "given"])
def test_the_flag_names_the_secret_of_shards_and_workers(processes, tmp_path, secret):
    (tmp_path / "given").write_text("only for this test")
    script = (
        f"psctl status && psctl status --secret-file {secret} && ! PSD_SECRET_FILE= psctl status"
    )
    env = {"PATH": f"{program('psctl').parent}:{os.environ['PATH']}"}
    run = processes.run("psrun", "--secret-file", secret, "sh", "-c", script, env=env)
    assert run.stdout.count("State: ") >= 2


def test_a_user_without_a_home_gets_a_secret_for_the_job(processes):
    run = processes.run("psrun", *launched.command(), env={"XDG_CONFIG_HOME": "/dev/null/x"})
    assert "done [-10.0]" in run.stdout and "psctl status --secret-file /proc/" in run.stderr


def test_a_dead_worker_sets_the_status_but_the_job_finishes(processes):
    plan = launched.command(at_step_3={"0": KILL_SELF})
    run = processes.run("psrun", "--workers", 2, *plan, expect=137)
    assert "[rank 1] done [-10.0]" in run.stdout
    assert re.search(r"1 of 2 workers failed.* rank 0 on \S+ was killed by signal 9", run.stderr)


@pytest.mark.parametrize(("status", "expected"), [(7, 7), (0, 1)])
def test_nobody_waits_for_a_worker_that_ended_before_joining(processes, status, expected):
    script = f'[ "$PSD_RANK" = 1 ] && exit {status}; exec "$@"'
    run = processes.run("psrun", "--workers", 2, "sh", "-c", script, "-", *FOREVER, expect=expected)
    assert "the first step waits for 2 workers, but only 1 can still come" in run.stderr


def test_nobody_waits_for_workers_that_were_never_started(processes):
    run = processes.run("psrun", "--timeout", 1, *launched.command(workers=2), expect=1)
    assert "waits for 2 workers, but only 1" in run.stderr


def test_what_cannot_start_gets_one_error(processes, tmp_path):
    (tmp_path / "plain").touch()
    for words, status, text in [
        (["no-such-program"], 127, "cannot run no-such-program: No such file"),
        (["./plain"], 126, "cannot run ./plain: Permission denied; make it executable"),
        ([os.fsdecode(b"caf\xe9")], 127, "cannot run caf?"),
        (["--interface", "nope0", "true"], 1, "has no interface 'nope0'"),
        (["--secret-file", "plain", "true"], 1, "must hold 8 to"),
    ]:
        run = processes.run("psrun", "--workers", 3, *words, expect=status)
        assert text in run.stderr and run.stderr.count("error:") == 1
    assert "name the program" in processes.run("psrun", "--workers", 2, expect=2).stderr
    run = processes.run("psrun", "true", env={"PMI_SIZE": "2"}, expect=1)
    assert "not Open MPI's" in run.stderr


def test_no_worker_starts_if_a_shard_cannot(processes, tmp_path):
    (tmp_path / "plain").touch()
    flags = ("--shards", 2, "--checkpoint-dir", "plain/sub")
    run = processes.run("psrun", *flags, "touch", "started", expect=1)
    assert "a shard cannot start" in run.stderr and "Not a directory" in run.stderr
    assert not (tmp_path / "started").exists()


def test_psd_is_found_beside_psrun_and_then_on_the_path(processes, tmp_path):
    moved = shutil.copy(program("psrun"), tmp_path)
    run = processes.run(moved, "/bin/true", env={"PATH": "/nowhere"}, expect=127)
    assert "cannot run psd" in run.stderr
    processes.run(moved, "/bin/true", env={"PATH": str(program("psd").parent)})
    run = processes.run("psrun", "psctl", "status", env={"PATH": "/nowhere"})
    assert run.stdout.startswith("State: ")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_leaves_a_checkpoint_that_the_next_job_resumes(
    processes, tmp_path, number, status
):
    flags = ("--shards", 2, "--checkpoint-dir", "saved")
    plan = launched.command(at_step_3={"0": "push_to_one_shard(worker)"})
    run = processes.start("psrun", *flags, *plan)
    run.wait_for("held")
    run.send(number)
    run.wait(status)
    launched.wait_until_all_gone(tmp_path)
    again = processes.run("psrun", *flags, *launched.command(steps=10))
    assert "resumes from the checkpoint of step 4" in again.stderr
    assert again.stdout in ("done [-10.0, -9.0]\n", "done [-9.0]\n")  # step 3 was cut short


def test_a_reader_that_takes_nothing_does_not_hold_up_a_signal(processes, tmp_path):
    os.mkfifo(tmp_path / "pager")
    with (tmp_path / "pager").open("r+b", buffering=0) as pager:
        run = processes.start("sh", "-c", f"exec {program('psrun')} --workers 2 yes >pager 2>&1")
        wait_until(lambda: not select.select([], [pager], [], 0)[1], "a full pipe")
        run.stop(143)


def test_a_frozen_worker_does_not_outlast_the_others_but_a_busy_one_may(processes, tmp_path):
    busy = "until [ -e go ]; do sleep 0.05; done; echo saved"
    script = f"case $PSD_RANK in 0) {busy} ;; 1) kill -STOP $$ ;; esac"
    run = processes.start("psrun", "--workers", 3, "sh", "-c", script)
    run.wait_for("rank 1 is frozen")
    (tmp_path / "go").touch()
    assert run.wait(137).stdout == "saved\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGHUP])
def test_grandchildren_end_too(processes, number):
    script = "(trap '' TERM; echo up; exec tail -f /dev/null >/dev/null 2>&1) & wait"
    run = processes.start("psrun", "--workers", 2, "sh", "-c", script)
    run.wait_for("up$", 2)
    run.send(number)
    run.wait(-9 if number == signal.SIGKILL else 128 + number)


def test_a_second_signal_does_not_wait_for_a_stubborn_worker(processes):
    run = processes.start("psrun", "sh", "-c", "trap '' TERM; echo up; tail -f /dev/null")
    run.wait_for("up$")
    wait_until(lambda: run.send(signal.SIGTERM) or run.status, "psrun's end", pause_s=0.2)
    assert run.status == 143 and "a second signal" in run.stderr


def test_a_shard_that_dies_is_started_again(processes, tmp_path):
    plan = launched.command(at_step_3={"0": f"print('held'); {launched.wait_for_file('go')}"})
    run = processes.start("psrun", "--shards", 2, *plan)
    run.wait_for("held")
    os.kill(launched.shard_id(tmp_path, "1/2"), signal.SIGKILL)
    (tmp_path / "go").touch()
    assert "has ended after 10 steps" in run.wait(137).stderr and "done [" in run.stdout
    assert re.search(r"status is 137 because shard 1 on \S+ was killed", run.stderr)


def test_psctl_stop_ends_everything_in_good_order(processes):
    run = processes.start("psrun", *FOREVER)
    hint = run.wait_for(r"--ps \S+")[0]
    run.wait_for("under way")
    processes.run("psctl", "stop", *hint.split())
    assert "done [" in run.wait().stdout


def test_workers_share_processors_and_gpus(processes):
    names = "$PSD_RANK $PSD_LOCAL_RANK/$PSD_LOCAL_WORKERS $OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES"

    def seats(workers, **env):
        run = processes.run("psrun", "--workers", workers, "sh", "-c", f"echo {names}", env=env)
        return sorted(re.sub(r"\[rank \d\] ", "", run.stdout).splitlines())

    gpus = {"OMP_NUM_THREADS": "3", "CUDA_VISIBLE_DEVICES": "4,5,GPU-a,7,8"}
    assert seats(2, **gpus) == ["0 0/2 3 4,5", "1 1/2 3 GPU-a,7"]
    assert seats(1, **gpus) == ["0 0/1 3 4,5,GPU-a,7,8"]
    gpus["CUDA_VISIBLE_DEVICES"] = "0,1"
    assert seats(3, **gpus) == ["0 0/3 3 0", "1 1/3 3 1", "2 2/3 3 0"]
    two = sorted(os.sched_getaffinity(0))[:2]
    command = ("taskset", "-c", ",".join(map(str, two)), program("psrun"), "--workers", 2)
    run = processes.run(*command, "sh", "-c", "echo $PSD_WORKER_THREADS $OMP_NUM_THREADS")
    assert sorted(run.stdout.splitlines()) == ["1 1", "[rank 1] 1 1"]


def test_lines_stay_whole_and_none_is_lost(processes):
    script = (
        "import os\n"
        "for _ in range(500):\n"
        "    os.write(1, b'x' * 150); os.write(1, b'y' * 150 + b'\\n')\n"
        "os.write(1, b'unfinished')"
    )
    run = processes.run("psrun", "--workers", 3, sys.executable, "-S", "-c", script)
    lines = ["x" * 150 + "y" * 150] * 500 + ["unfinished"]
    tags = ("", "[rank 1] ", "[rank 2] ")
    assert sorted(run.stdout.splitlines()) == sorted(t + line for t in tags for line in lines)


def test_each_shard_of_a_host_serves_metrics_on_the_next_port(processes, network):
    [host] = network.hosts(1)
    script = (
        "import urllib.request as r\n"
        "for port in (9500, 9501):\n"
        "    print(r.build_opener(r.ProxyHandler({})).open(f'http://127.0.0.1:{port}/healthz').status)"
    )
    flags = ("--shards", 2, "--metrics", "127.0.0.1:9500")
    run = processes.run("psrun", *flags, sys.executable, "-c", script, host=host)
    assert run.stdout.split() == ["200", "200"]


def test_flags_come_from_variables(processes):
    kubernetes = {"PSD_PORT": "tcp://psd:50000", "PSD_SERVICE_HOST": "psd"}
    env = {"PSD_LISTEN": "127.0.0.1:0", "PSD_THREADS": "2", "PSD_SHARD": "9/9", **kubernetes}
    shard = processes.start("psd", "--shard", "0/1", env=env)
    env["PSD_PS"] = shard.wait_for(r"listening on (127\S+) with 2 threads")[1]
    env |= {"PSD_MODEL": "lenet", "PSD_EPOCHS": "5", "PSD_GPUS": "9", "PSD_JSON": "/dev/null"}
    env |= {"PSD_WORKER_THREADS": "1", "PSD_BATCH_SIZE": "2"}
    run = processes.run("worker", "--steps", 1, "--cpus", 1, env=env)
    assert "1 CPU replica of 1 thread," in run.stdout and "1 shard (" in run.stdout
    assert processes.run("psctl", "status", env=env).stdout.startswith("State: ")
    assert "--shard comes from PSD_SHARD" in processes.run("psd", env=env, expect=2).stderr
    shard.stop()


def test_libworker_takes_from_variables_only_what_is_left_unset(processes, monkeypatch):
    monkeypatch.setenv("PSD_WORKERS", "2")  # would hold an embedded shard's first step for ever
    with counting.join(None, steps=1) as worker:
        assert worker.embedded_address and worker.next_step().world == 1
    shards = processes.shards()
    monkeypatch.setenv("PSD_PS", "no port")
    with counting.join(shards.servers, steps=1, workers=1) as worker:
        assert worker.next_step().world == 1
    with pytest.raises(libworker.Error, match="the variable PSD_PS"):
        counting.join(None)
    monkeypatch.setenv("PSD_WORKERS", "two")
    with pytest.raises(libworker.Error, match=r"PSD_WORKERS takes a whole number .* 'two'"):
        counting.join(shards.servers)
    shards[0].stop()

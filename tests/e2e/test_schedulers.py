"""psrun under Debian's Open MPI and a real Slurm, on hosts that are namespaces."""

import os
import re
import signal
import sys

import pytest

from harness import ROOT, Network, Processes, cluster, launched, program, wait_until

FOREVER = launched.command(steps=10**9, step_s=0.005)
HOLD = f"print('held'); {launched.wait_for_file('go')}"
TRAINER = ("--model", "lenet", "--cpus", 1, "--batch-size", 2, "--steps", 3)


@pytest.fixture(autouse=True)
def nothing_is_left(processes, tmp_path):
    yield
    launched.wait_until_all_gone(tmp_path)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """node08 to node10. Each also has an interface that leads nowhere, as Docker's does."""
    if reason := cluster.lacking("mpirun", "srun", "slurmd", "slurmctld", "munged"):
        pytest.skip(reason)
    with Network() as network, Processes(tmp_path_factory.mktemp("nodes")) as processes:
        hosts = network.hosts(3)
        for host in hosts:
            host.shell(
                "ip link add name dead0 up type bridge;"
                "ip address add 172.17.0.1/16 dev dead0;"
                f"ip address add {host.address.replace('.77.', '.78.')}/24 dev eth0 label eth0:fast"
            )
        yield cluster.make_nodes(processes, hosts)


@pytest.fixture(scope="module")
def slurm(nodes, tmp_path_factory):
    with (
        Processes(tmp_path_factory.mktemp("slurm")) as processes,
        cluster.Slurm(processes, nodes) as started,
    ):
        yield started


@pytest.fixture(scope="module")
def gpu_slurm(nodes, tmp_path_factory):
    """Two more nodes, with four GPUs each, and NodeNames that only Slurm knows."""
    with Network() as network, Processes(tmp_path_factory.mktemp("gpus")) as processes:
        own = cluster.make_nodes(processes, network.hosts(2))
        with cluster.Slurm(processes, own, prefix="gpu-", gpus=4) as started:
            yield started


@pytest.fixture
def mpirun(processes, nodes, tmp_path):
    def start(hosts, *words, before=":"):
        """Each task first runs the shell's command `before`."""
        env = cluster.mpi_environment(tmp_path, nodes)
        exported = ("-x", "PYTHONPATH", "-x", "LIBWORKER_LIBRARY")
        task = ("sh", "-c", f'{before}; exec "$0" "$@"', program("psrun"), *words)
        command = ("mpirun", *exported, "--host", hosts, *task)
        return processes.start(*nodes[0].enter, *command, env=env)

    return start


@pytest.fixture
def srun(processes, slurm):
    def start(flags, *words):
        command = ("srun", *flags.split(), program("psrun"), *words)
        return processes.start(*slurm.enter, *command, env=slurm.environment)

    return start


def places(run):
    """For each worker in the order of hosts: its host, and those of the shards as it sees them."""
    found = re.findall(r"world \d+ on (\S+) with (\S+)", run.stdout)
    return sorted((host, re.sub(r":\d+", "", servers)) for host, servers in found)


def test_mpirun_trains_on_one_host(mpirun):
    run = mpirun("localhost:2", program("worker"), *TRAINER).wait()
    assert "starting 2 workers, with 1 shard, on 1 host" in run.stderr
    assert re.search(r"^Sync: +True, 2 workers$", run.stdout, re.M)


def test_mpirun_gives_each_host_one_shard(mpirun):
    run = mpirun("node08,node09:2,node10", *launched.command()).wait()
    assert run.stdout.count("world 4") == run.stdout.count("done [-10.0]") == 4
    assert "psctl status --ps " in run.stderr
    others = "10.77.0.2,10.77.0.3"
    assert places(run) == [
        ("node08", f"127.0.0.1,{others}"),
        *((name, f"node08,{others}") for name in ("node09", "node09", "node10")),
    ]


def test_mpirun_needs_no_shared_home(mpirun, tmp_path):
    homes = "export XDG_CONFIG_HOME=$PWD/home-$(hostname)"
    run = mpirun("node08,node09", *launched.command(), before=homes).wait()
    assert run.stdout.count("done [-10.0]") == 2
    assert "psctl status --secret-file /proc/" in run.stderr
    assert list(tmp_path.glob("home-*/psd/secret")) == [tmp_path / "home-node08/psd/secret"]


def test_under_mpirun_nobody_waits_for_a_task_that_never_starts_psrun(mpirun):
    stuck = "[ $OMPI_COMM_WORLD_RANK = 0 ] || exec tail -f /dev/null"
    run = mpirun("localhost:2", "--timeout", 0.3, "true", before=stuck).wait(1, 30)
    assert "not every task of mpirun has started psrun" in run.stderr


def test_mpirun_puts_shards_on_spare_hosts_and_the_chosen_interface(mpirun):
    flags = ("--workers", 1, "--shards", 3, "--interface", "eth0:fast")
    run = mpirun("node08,node09,node10", *flags, *launched.command()).wait()
    assert places(run) == [("node08", "10.78.0.2,10.78.0.3,10.78.0.2")]


def test_under_mpirun_a_shard_outlives_its_dead_worker(mpirun):
    plan = launched.command(steps=30, step_s=0.01, at_step_3={"1": "os._exit(5)"})
    run = mpirun("node08,node09", *plan).wait(5)
    assert "done [-30.0]" in run.stdout
    assert "because rank 1 on node09 exited with status 5" in run.stderr


def test_a_task_is_not_left_on_the_one_core_that_mpirun_binds_it_to(mpirun):
    run = mpirun("localhost", "nproc").wait()
    assert int(run.stdout) == len(os.sched_getaffinity(0))


def test_a_signal_to_mpirun_ends_every_host(mpirun):
    run = mpirun("node08,node09", *FOREVER)
    run.wait_for("under way", 2)
    run.send(signal.SIGTERM)
    assert run.wait(None).status != 0


@pytest.mark.usefixtures("nodes")
def test_srun_trains_on_a_slurm_of_one_node(processes, network):
    with cluster.Slurm(processes, cluster.make_nodes(processes, network.hosts(1))) as alone:
        command = ("srun", "--ntasks", 2, program("psrun"), program("worker"), *TRAINER)
        run = processes.run(*alone.enter, *command, env=alone.environment)
    assert "starting 2 workers, with 1 shard, on 1 host" in run.stderr
    assert re.search(r"^Sync: +True, 2 workers$", run.stdout, re.M)


def test_srun_runs_two_jobs_on_the_same_nodes(srun, tmp_path):
    """They start in turn, because slurmd now and then drops two launches that come at once."""
    plan = launched.command(at_step_3={"0": HOLD})
    runs = {}
    for tasks in (3, 4):
        runs[tasks] = srun(f"--nodes 3 --ntasks {tasks}", *plan)
        runs[tasks].wait_for("held")
    (tmp_path / "go").touch()
    for tasks, run in runs.items():
        assert run.wait().stdout.count("done [-10.0]") == tasks
        assert places(run)[-1] == ("node10", "node08,10.77.0.2,10.77.0.3")
        assert "warning" not in run.stderr


def srun_after(processes, slurm, flags, before, *words):
    """Each task first runs the shell's command `before`, with mounts of its own."""
    task = ("unshare", "--mount", "sh", "-ec", f'{before}; exec "$0" "$@"', program("psrun"))
    return processes.run(*slurm.enter, "srun", *flags.split(), *task, *words, env=slurm.environment)


@pytest.mark.parametrize("has_scontrol", [True, False])
def test_srun_needs_no_node_name_that_resolves(processes, gpu_slurm, has_scontrol):
    before = ":" if has_scontrol else "PATH=/nowhere"
    run = srun_after(processes, gpu_slurm, "--nodes 2 --ntasks 4", before, *launched.command())
    assert run.stdout.count("done [-10.0]") == 4
    assert places(run)[-1] == ("node09", "10.77.0.1,10.77.0.2")
    assert ("gpu-node08 does not resolve" in run.stderr) != has_scontrol


def show_gpus(processes, slurm, flags, confine=":"):
    """Each task finds a /dev with four GPUs, and then obeys their modes although it is root."""
    before = (
        "mount -t tmpfs none /dev; mknod /dev/null c 1 3; mknod /dev/urandom c 1 9;"
        f"for gpu in 0 1 2 3; do mknod /dev/nvidia$gpu c {cluster.LOCAL_MAJOR} $gpu; done;"
        f'{confine}; exec setpriv --bounding-set -dac_override --inh-caps -all "$0" "$@"'
    )
    show = ("sh", "-c", "echo $PSD_RANK has $CUDA_VISIBLE_DEVICES")
    run = srun_after(processes, slurm, f"--nodes 1 {flags}", before, *show)
    shares = [gpus for _, gpus in sorted(re.findall(r"(\d) has (\S+)", run.stdout))]
    return shares, "GPUs, but does not say which" in run.stderr


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ("--ntasks 2 --gpus 4", ["0,1", "2,3"]),
        ("--ntasks 2 --gpus 4 --gpu-bind=none", ["0,1", "2,3"]),
        ("--ntasks 2 --gpus-per-task 2 --gpu-bind=none", ["0,1", "2,3"]),
        ("--ntasks 2 --gpus-per-task 2", ["0,1", "2,3"]),
        ("--ntasks 4 --gpus 4 --gpu-bind=mask_gpu:0xC,0x3", ["2", "0", "3", "1"]),
    ],
)
def test_under_srun_workers_get_gpus_of_their_own(processes, gpu_slurm, flags, shares):
    assert show_gpus(processes, gpu_slurm, flags) == (shares, False)


def test_under_srun_a_task_counts_only_the_gpus_that_it_may_open(processes, gpu_slurm):
    """Modes stand in for a control group, under which each task numbers its GPUs from 0."""
    own = "chmod 0 /dev/nvidia[!$CUDA_VISIBLE_DEVICES]; CUDA_VISIBLE_DEVICES=0,1"
    flags = "--ntasks 2 --gpus 4 --gpu-bind=per_task:2"
    assert show_gpus(processes, gpu_slurm, flags, own) == (["0,1", "0,1"], False)
    flags = "--ntasks 2 --gpus 2 --gpu-bind=none"
    assert show_gpus(processes, gpu_slurm, flags, "chmod 0 /dev/nvidia[23]") == (["0", "1"], False)
    assert show_gpus(processes, gpu_slurm, flags) == (["0,1", "2,3"], True)


def test_under_srun_the_job_outlives_a_dead_worker(srun):
    plan = launched.command(at_step_3={"0": "os._exit(5)"})
    assert "[rank 1] done [-10.0]" in srun("--nodelist node[09-10]", *plan).wait(5).stdout


@pytest.mark.parametrize(
    ("shard", "text"), [("0/2", "has lost task 0"), ("1/2", "task 1 on node09")]
)
def test_under_srun_a_killed_psrun_ends_a_job_without_copies(srun, tmp_path, shard, text):
    run = srun("--nodelist node[08-09]", "--copies", 1, *FOREVER)
    run.wait_for("under way", 2)
    with open(f"/proc/{launched.shard_id(tmp_path, shard)}/stat") as stat:
        os.kill(int(stat.read().split()[3]), signal.SIGKILL)
    assert text in run.wait(137).stderr


def test_under_srun_a_task_that_never_comes_is_named(processes, slurm):
    for absent, text in ((1, "task 1 has not reached node08"), (0, "reach task 0 at node08:2")):
        script = f'[ "$SLURM_PROCID" = {absent} ] || exec "$0" --timeout 0.2 true'
        command = ("srun", "--nodelist", "node[08-09]", "sh", "-c", script, program("psrun"))
        assert text in processes.run(*slurm.enter, *command, env=slurm.environment, expect=1).stderr


def test_a_warning_from_slurm_reaches_a_worker_once_and_spares_the_shard(srun):
    """psrun is held meanwhile, or a second signal could merge with the first."""
    script = """
from signal import *
import os
pthread_sigmask(SIG_BLOCK, [SIGUSR1])
os.kill(os.getppid(), SIGSTOP)
os.system("scancel --signal USR1 $SLURM_JOB_ID.$SLURM_STEP_ID")
sigwait([SIGUSR1])
os.kill(os.getppid(), SIGCONT)
print("twice" if sigtimedwait([SIGUSR1], 0.3) else "once")
os.kill(os.getppid(), SIGUSR1)
sigwait([SIGUSR1])
"""
    assert srun("--ntasks 1", sys.executable, "-S", "-c", script).wait().stdout == "once\n"


@pytest.mark.parametrize("victim", [1, 2])
def test_the_sample_batch_job_outlives_a_node(processes, network, tmp_path, victim):
    """The controller is on node08, and the script on node09. Slurm would notice after minutes."""
    nodes = cluster.make_nodes(processes, network.hosts(4))
    plan = launched.command(at_step_3=dict.fromkeys("012", HOLD))
    with cluster.Slurm(processes, nodes) as slurm:
        env = {**slurm.environment, "PATH": f"{program('psrun').parent}:{os.environ['PATH']}"}

        def run(*words):
            return processes.run(*slurm.enter, *words, env=env).stdout

        sample = ROOT / "deploy/slurm/train.sbatch"
        run("sbatch", "--nodes=3", "--nodelist=node[09-11]", sample, "--timeout=2", *plan)
        log = tmp_path / "slurm-1.out"
        wait_until(lambda: log.exists() and log.read_text().count("held") == 3, "the job")
        nodes[victim].host.cut()
        slurm.kill(nodes[victim])
        run("scontrol", "update", f"nodename={nodes[victim].name}", "state=down", "reason=test")
        (tmp_path / "go").touch()
        wait_until(lambda: "Restarts=1" in run("scontrol", "show", "job"), "a requeue", pause_s=0.5)
    if victim > 1:
        assert log.read_text().count("done [-10.0]") == 2
        assert "the job went on without task 1 on node10" in log.read_text()


def test_the_sample_batch_job_keeps_a_checkpoint_when_it_is_cancelled(processes, slurm, tmp_path):
    env = {**slurm.environment, "PATH": f"{program('psrun').parent}:{os.environ['PATH']}"}
    sample = ROOT / "deploy/slurm/train.sbatch"
    slow_exit = "lambda *_: [print('signalled'), time.sleep(1), os._exit(0)]"
    plan = launched.command(
        before={"1": f"import signal; signal.signal(signal.SIGTERM, {slow_exit})"},
        at_step_3=dict.fromkeys("01", "push_to_one_shard(worker)"),
    )
    submitted = processes.run(*slurm.enter, "sbatch", "--parsable", sample, *plan, env=env)
    job = submitted.stdout.strip()
    log = tmp_path / f"slurm-{job}.out"
    wait_until(lambda: log.exists() and log.read_text().count("held") == 2, "the job")
    processes.run(*slurm.enter, "scancel", job, env=env)
    launched.wait_until_all_gone(tmp_path)
    assert "signalled" in log.read_text()
    run = processes.run("psctl", "export", "model", "--from", f"checkpoints/{job}")
    assert int(re.search(r"step (\d+)", run.stdout)[1]) >= 3


@pytest.mark.parametrize("launcher", ["mpirun --host node08,node09,node10", "srun --nodes 3"])
def test_a_sweep_runs_through_a_scheduler(processes, nodes, slurm, tmp_path, launcher):
    env = {**slurm.environment, **cluster.mpi_environment(tmp_path, nodes)}
    env["PATH"] = f"{program('psrun').parent}:{os.environ['PATH']}"
    no_plots = "import sys; sys.modules['matplotlib'] = None"
    pssweep = f"{no_plots}; from libworker.sweep import main; sys.exit(main())"
    grid = ("--workers", 2, "--shards", 1, "--apart", "--launcher", launcher)
    command = ("run", "out", *grid, "--", "sh", "-c", "echo total images/sec: $PSD_WORKERS")
    processes.run(*slurm.enter, sys.executable, "-c", pssweep, *command, env=env)
    assert "\nout,,,2,1,3,real,1,2.00," in (tmp_path / "out/results.csv").read_text()

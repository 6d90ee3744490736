"""The back end "psd" under its launchers, and when ranks disagree, die or dawdle."""

import datetime
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from harness import psctl, torch_ranks, wait_until

SCRIPT = """
import os, torch, torch.distributed as dist
dist.init_process_group("psd")
total = torch.full((300_000,), dist.get_rank() + 1.0)
dist.all_reduce(total)
line = f"rank {os.environ['RANK']} of {dist.get_world_size()}: {total.unique().item()}\\n"
os.write(1, line.encode())
"""


def failures(run):
    return dict(re.findall(r"rank (\d) failed: (.*)", run.stdout))


def test_under_torchrun(processes, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    run = processes.run(
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "script.py",
    )
    assert sorted(run.stdout.splitlines()) == ["rank 0 of 2: 3.0", "rank 1 of 2: 3.0"]


def test_under_psrun(processes):
    run = processes.run("psrun", "--workers", 2, "--", sys.executable, "-c", SCRIPT)
    assert sorted(run.stdout.splitlines()) == ["[rank 1] rank 1 of 2: 3.0", "rank 0 of 2: 3.0"]


def add_up(rank):
    dist.init_process_group("psd")
    total = torch.full((1_000_000,), rank + 1 + 2**-10)
    dist.all_reduce(total)
    print(total.unique().item())


def test_each_host_gets_a_shard_and_wire_halves_the_bytes(processes, network):
    hosts = network.hosts(2)
    env = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500", "PSD_WIRE": "bf16"}
    runs = [
        torch_ranks.start(processes, add_up, 3, env=env, only=only, host=host)
        for host, only in zip(hosts, ([0], [1, 2]), strict=True)
    ]
    assert [run.wait().stdout.split() for run in runs] == [["6.0"], ["6.0"] * 2]
    # Half of each rank's 2 MB goes to the other host, and as much comes back.
    assert all(3e6 < host.sent_bytes() < 3.6e6 for host in hosts)


def disagree(rank):
    odd_calls = [
        lambda: dist.all_reduce(torch.ones(11)),
        lambda: dist.all_reduce(torch.ones(10, dtype=torch.int32)),
        lambda: dist.all_reduce(torch.ones(10), dist.ReduceOp.MAX),
        lambda: dist.broadcast(torch.ones(10), 0),
        lambda: dist.recv(torch.ones(10), 0),
    ]
    for number, odd_call in enumerate(odd_calls):
        dist.init_process_group("psd")
        with pytest.raises(RuntimeError) as caught:
            odd_call() if rank == 1 else dist.all_reduce(torch.ones(10))
        Path(f"{number}-{rank}").write_text(str(caught.value))
        dist.destroy_process_group()


def test_ranks_that_disagree_all_fail_and_name_the_calls(processes, tmp_path):
    torch_ranks.start(processes, disagree, 3).wait()
    odd_calls = [
        "all_reduce #2 (sum of 11 float32)",
        "all_reduce #2 (sum of 10 int32)",
        "all_reduce #2 (maximum of 10 float32)",
        "broadcast #2 (10 float32) from rank 0",
        "receive (10 float32) from rank 0",
    ]
    for number, odd_call in enumerate(odd_calls):
        for rank in range(3):
            text = (tmp_path / f"{number}-{rank}").read_text()
            assert re.search(rf"rank 1 (\(.*?\) called|is in) {re.escape(odd_call)}", text)
            assert re.search(
                r"rank [02] (\(.*?\) called|is in) all_reduce #2 \(sum of 10 float32\)", text
            )


def die_in_training(rank, victim, how):
    dist.init_process_group("psd")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(500, 500))
    for step in range(10):
        loss = model(torch.ones(1, 500)).sum()
        if step == 5 and rank == victim:
            if how == "raises":
                raise ValueError("a fault in the loop")
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()


@pytest.mark.parametrize(("victim", "how"), [(2, "killed"), (0, "killed"), (0, "raises")])
def test_a_rank_that_dies_fails_the_others_by_name(processes, victim, how):
    run = torch_ranks.start(
        processes, die_in_training, 3, victim, how, imports=torch_ranks.TRAINING
    )
    told = failures(run.wait(7))
    for rank in {0, 1, 2} - {victim}:
        assert re.search(
            rf"rank {rank} cannot (finish all_reduce #\d+|make its next call).* rank {victim}\b",
            told[str(rank)],
        )


def dawdle(rank):
    dist.init_process_group("psd")
    if rank == 1:
        wait_until(Path("go").exists, "the test")
    dist.all_reduce(torch.ones(4))
    dist.destroy_process_group()


def test_status_and_log_say_who_is_in_which_call(processes, tmp_path):
    shards = processes.shards(1, "--exit-when-done")
    run = torch_ranks.start(processes, dawdle, 2, env={"PSD_PS": shards.servers})
    run.wait_for(
        r"waiting for all_reduce #2 \(sum of 4 float32\) .* waits for rank 1 \(.*\), whose last "
        r"call was barrier #1"
    )
    workers = psctl.status(processes, shards.servers)["workers"]
    assert {each["rank"]: (each["call"], each["in_call"]) for each in workers} == {
        0: ("all_reduce #2 (sum of 4 float32)", True),
        1: ("barrier #1", False),
    }
    assert (
        "rank 0  in all_reduce #2"
        in processes.run("psctl", "status", "--ps", shards.servers).stdout
    )
    (tmp_path / "go").touch()
    run.wait()
    shards[0].wait()


def test_a_frozen_rank_is_named_after_the_timeout(processes):
    shards = processes.shards(2, "--timeout", 1)
    told = failures(torch_ranks.start(processes, freeze, 2, env={"PSD_PS": shards.servers}).wait(3))
    assert re.search(
        r"rank 0 cannot finish barrier #3, since rank 1 \(.*\) is (evicted|lost)", told["0"]
    )


def freeze(rank):
    dist.init_process_group("psd")
    dist.all_gather_single(pids := torch.zeros(2, dtype=torch.int64), torch.tensor([os.getpid()]))
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        dist.barrier()
    finally:
        os.kill(int(pids[1]), signal.SIGCONT)


def time_out(rank):
    dist.init_process_group("psd")
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    if rank == 1:
        wait_until(Path("gone").exists, "rank 0")
        return
    try:
        with pytest.raises(RuntimeError, match="timeout of 2 s"):
            dist.barrier(group)
        start = time.monotonic()
        dist.destroy_process_group()
        assert time.monotonic() - start < 2
    finally:
        Path("gone").touch()


def test_a_timeout_is_a_runtime_error_and_is_not_waited_out_twice(processes):
    torch_ranks.start(processes, time_out, 2).wait()


def test_under_pytorchs_own_checks(processes):
    run = torch_ranks.start(processes, add_up, 2, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})
    assert run.wait().stdout.count(str(3 + 2**-9)) == 2

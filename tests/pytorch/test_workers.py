"""Several PyTorch workers: they match one process, and they come and go."""

import functools
import re
import signal
import threading
import warnings

import pytest
import torch

import libworker
from harness import in_threads, torch_jobs
from harness.torch_jobs import (
    assert_same,
    batch,
    make_model,
    make_optimizer,
    make_scheduler,
    train_step,
)
from libworker.torch import DistributedOptimizer, LocalOptimizer

LINE = re.compile(r"^step (\d+) world (\d+) join (\d+) (\w+) (\S+)\n", re.MULTILINE)


def steps_of(process):
    return {int(step): rest for step, *rest in LINE.findall(process.stdout)}


@pytest.mark.parametrize(
    ("recipe", "options"),
    [("sgd", {"forks": 2}), ("adamw", {"overlap": True, "transport": "tcp"})],
    ids=["sgd", "adamw"],
)
def test_two_processes_match_one_on_the_joined_batch(processes, tmp_path, recipe, options):
    job = {"servers": processes.shards(2).servers, "workers": 2, "steps": 50, "recipe": recipe}
    workers = [
        torch_jobs.start(processes, rows=rows, save=f"{rows[0]}.pt", **job, **options)
        for rows in ([0, 3], [3, 8])
    ]
    model = make_model()
    optimizer = make_optimizer(recipe, model)
    scheduler = make_scheduler(optimizer)
    for step in range(50):
        train_step(model, optimizer, batch(step))
        scheduler.step()

    for worker in workers:
        assert "Warning" not in worker.wait().stderr
    first, second = (torch.load(tmp_path / name) for name in ("0.pt", "3.pt"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, model.state_dict(), rtol=0, atol=2e-5)
    assert (first["4.weight"] - make_model()[4].weight).abs().max() > 0.01


def test_one_of_three_is_killed_and_returns_to_the_shards_values(processes):
    shards = processes.shards(2, "--timeout", 1000)  # so only a closed socket can evict
    job = {
        "servers": shards.servers,
        "workers": 3,
        "norm": True,
        "pause_s": 0.02,
        "update": "shards",
    }
    others = [torch_jobs.start(processes, seed=seed, **job) for seed in (0, 1)]
    victim = torch_jobs.start(processes, seed=2, forks=2, **job)
    victim.wait_for(r"^step 10 ")
    victim.kill()  # and its loader's processes live on
    others[0].wait_for(r"^step \d+ world 2 ", count=5)
    returned = torch_jobs.start(processes, seed=3, overlap=True, **job)
    returned.wait_for(r"^step ", count=5)
    returned.send(signal.SIGINT)
    assert "KeyboardInterrupt" in returned.wait(-signal.SIGINT).stderr

    own = steps_of(returned)
    for other in others:
        other.wait_for(rf"^step {max(own) + 5} world 2 ")
        seen = steps_of(other)
        assert list(seen) == list(range(len(seen)))
        assert {join for _, join, _, _ in seen.values()} == {"1"}
        assert own == {step: seen[step] for step in own}  # the same values, and the same rate
    assert min(own) > 15


def test_an_exception_in_the_loop_does_not_hold_the_others(processes):
    job = {"servers": processes.shards(1, "--timeout", 1000).servers, "workers": 2, "steps": 8}
    failing = torch_jobs.start(processes, fail_at=3, **job)
    model = make_model()
    with DistributedOptimizer(model, make_optimizer("sgd", model), **job) as optimizer:
        while not optimizer.done:
            train_step(model, optimizer, batch(0))
    assert (optimizer.stats.job_steps, optimizer.world) == (8, 1)
    failing.wait_for("RuntimeError: a fault in the loop")
    assert failing.status is None


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_workers_with_unequal_data_all_finish(processes, mode):
    servers = processes.shards(2).servers

    def work(batches):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        inner = torch.optim.SGD(model.parameters(), lr=1)
        optimizer = DistributedOptimizer(model, inner, servers, workers=3, mode=mode)
        for _ in range(batches):
            optimizer.zero_grad()
            model.weight.sum().backward()
            optimizer.step()
        optimizer.finish()
        return -model.weight.item()

    reached = in_threads(*(lambda batches=batches: work(batches) for batches in (0, 4, 11)))
    if mode == "sync":
        assert reached == [0, 4, 11]
    else:
        assert reached[1] >= 4 and 11 <= reached[2] <= 15


def test_batch_norm_statistics_on_the_shards_are_the_weighted_mean(processes):
    servers = processes.shards(2).servers

    def work(level, samples):
        model = torch.nn.BatchNorm1d(3, momentum=0.5)
        inner = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=1)
        with DistributedOptimizer(model, inner, servers, workers=2, update="shards") as optimizer:
            optimizer.set_samples(samples)
            model(torch.full((4, 3), level)).sum().backward()
            optimizer.step()
        return model

    first, second = in_threads(lambda: work(2.0, 1), lambda: work(10.0, 3))
    assert_same(first, second, 0)
    assert first.running_mean.tolist() == [0.5 * (2 * 1 + 10 * 3) / 4] * 3
    assert first.num_batches_tracked == 1


def test_which_buffers_the_shards_share(processes):
    servers = processes.shards(1).servers

    def work(rank, samples):
        model = torch.nn.Linear(1, 1)
        model.register_buffer("changed_by_one", torch.zeros(1))
        model.register_buffer("cache", torch.tensor([float(rank)]), persistent=False)
        model.register_buffer("mask", torch.tensor([rank, -torch.inf]))
        model.register_buffer("indices", torch.tensor([2**40 + rank]))
        model.register_buffer("num_batches_tracked", torch.tensor(0))
        inner = torch.optim.SGD(model.parameters())
        with DistributedOptimizer(
            model, inner, servers, workers=2, samples=samples, update="shards"
        ) as optimizer:
            model.changed_by_one += 5 * rank
            model.num_batches_tracked += 1 + rank
            optimizer.step()
        return [buffer[0].item() if buffer.ndim else buffer.item() for buffer in model.buffers()]

    first, second = in_threads(lambda: work(0, 1), lambda: work(1, 3))
    assert (first, second) == ([5, 0, 0, 2**40, 2], [5, 1, 1, 2**40 + 1, 2])


def test_a_backup_worker_that_stalls_holds_nobody_up(processes):
    job = {"servers": processes.shards(2).servers, "workers": 2, "aggregate": 1, "steps": 12}

    def join():
        model = make_model()
        model.register_buffer("constant", torch.ones(3))
        optimizer = DistributedOptimizer(model, make_optimizer("sgd", model), wire="bf16", **job)
        return model, optimizer, make_scheduler(optimizer)

    def train(model, optimizer, scheduler, steps):
        for step in range(steps):
            train_step(model, optimizer, batch(step))
            rate = optimizer.param_groups[0]["lr"]
            scheduler.step()
        return rate

    slow, fast = sorted(in_threads(join, join), key=lambda each: each[1].rank)
    with slow[1], fast[1]:
        train(*fast, 8)
        train(*slow, 1)  # too late; its next token is the fast one's
        step, rates = (
            slow[1].token.step,
            in_threads(lambda: train(*slow, 1), lambda: train(*fast, 1)),
        )
        assert step == 8 and rates[0] == rates[1]


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("every", [None, 2])
def test_weights_that_are_loaded_after_wrapping_start_the_job(processes, mode, every):
    job = {"servers": processes.shards(1).servers, "workers": 2, "mode": mode}
    wanted = make_model(seed=5)
    loaded = threading.Barrier(2)

    def work():
        model = make_model()
        model[0].requires_grad_(False)
        inner = torch.optim.SGD(model.parameters(), lr=0)
        wrap = functools.partial(LocalOptimizer, every=every) if every else DistributedOptimizer
        optimizer = wrap(model, inner, **job)
        model.load_state_dict(wanted.state_dict())
        loaded.wait()
        for step in range(2):
            train_step(model, optimizer, batch(step))
        optimizer.close()
        return wrap

    with warnings.catch_warnings(action="error"):
        wrap = in_threads(work, work)[0]
    later = make_model(seed=6)
    later[0].requires_grad_(False)
    wrap(later, torch.optim.SGD(later.parameters(), lr=0), job["servers"], mode=mode).finish()
    assert_same(later, wanted, 0)


def test_a_returning_script_that_loads_its_old_checkpoint_harms_nothing(processes):
    servers = processes.shards(1).servers
    model = make_model(norm=True)
    optimizer = DistributedOptimizer(
        model, make_optimizer("adamw", model), servers, update="shards"
    )
    train_step(model, optimizer, batch(0))
    old = optimizer.state_dict()
    train_step(model, optimizer, batch(1))
    current = optimizer.state_dict()
    optimizer.close()

    returned = make_model(seed=1, norm=True)
    with DistributedOptimizer(
        returned, make_optimizer("adamw", returned), servers, update="shards"
    ) as optimizer:
        assert_same(returned, model, 0)
        returned.load_state_dict(make_model(seed=2, norm=True).state_dict())
        optimizer.load_state_dict(old)
        with pytest.warns(UserWarning, match="the values on its shards stand"):
            train_step(returned, optimizer, batch(2))
        assert_same(returned, model, 0)
        torch.testing.assert_close(optimizer.state_dict()["state"], current["state"])


@pytest.mark.parametrize(
    "wrapper", [DistributedOptimizer, functools.partial(LocalOptimizer, every=1)]
)
def test_a_model_that_missed_the_end_is_not_saved_as_the_result(processes, wrapper):
    def stay():
        with wrapper(other, make_optimizer("sgd", other), servers=shards.servers) as optimizer:
            while not optimizer.done:
                train_step(other, optimizer, batch(0))

    shards, model, other = processes.shards(1), make_model(), make_model()
    with wrapper(model, make_optimizer("sgd", model), servers=shards.servers, steps=3) as away:
        processes.run("psctl", "evict", 1, "--ps", shards.servers)
        in_threads(stay)
        while not away.done:
            train_step(model, away, batch(0))
    with pytest.raises(libworker.LostError, match="psctl export"):
        model.state_dict()
    model.load_state_dict(other.state_dict())
    assert_same(model, other)
    assert model.state_dict().keys() == other.state_dict().keys()


def test_state_dict_rides_out_a_lost_shard(processes, tmp_path):
    shards = processes.shards(1, "--checkpoint-dir", tmp_path, "--checkpoint-steps", 4)
    model = make_model()
    with DistributedOptimizer(
        model, make_optimizer("adamw", model), shards.servers, update="shards"
    ) as optimizer:
        for step in range(6):
            train_step(model, optimizer, batch(step))
        shards[0].wait_for(r"checkpoint.* step 4\b")
        shards.restart(0)
        assert optimizer.state_dict()["state"][0]["step"] == optimizer.token.step == 4


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_what_a_script_loaded_outlives_a_rollback_to_step_0(processes, state_folder, mode):
    saved = make_model(seed=5)
    saved.register_buffer("constant", torch.ones(1))
    adamw = make_optimizer("adamw", saved)
    train_step(saved, adamw, batch(9))

    def resume(restart_at):
        shards, model, steps = processes.shards(2), make_model(), []
        model.register_buffer("constant", torch.zeros(1))
        job = {"servers": shards.servers, "steps": 6, "mode": mode, "update": "shards"}
        with DistributedOptimizer(model, make_optimizer("adamw", model), **job) as optimizer:
            model.load_state_dict(saved.state_dict())
            optimizer.load_state_dict(adamw.state_dict())
            while not optimizer.done:
                steps.append(optimizer.token.step)
                if len(steps) == restart_at:
                    shards[1].kill()  # as if before it had written what was loaded
                    for file in state_folder.glob("*/*.shard-1-*"):
                        if not file.name.startswith("step-000000000."):
                            file.unlink()
                    shards.restart(1)
                train_step(model, optimizer, batch(steps[-1]))
        assert steps.count(0) == 1 + bool(restart_at)
        return model

    assert_same(resume(4), resume(0), 0)

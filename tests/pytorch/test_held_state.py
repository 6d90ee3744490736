"""With the update on the workers, the shards have only what is uploaded, and lose nothing."""

import copy
import threading
import time
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import libworker
from harness import in_threads, psctl, wait_until
from harness.sets import add_shard
from harness.torch_jobs import (
    assert_same,
    batch,
    loss_of,
    make_model,
    make_optimizer,
    make_scheduler,
    train_step,
)
from libworker.torch import DataLoader, DistributedOptimizer, _cuda
from libworker.torch._lead import Lead


class StoppedError(Exception):
    pass


def train(servers, steps, seed=0, at_step=None, **options):
    """Every worker has the whole batch, so one or two train alike. Also returns its steps."""
    model, seen = make_model(seed, norm=True), []
    with DistributedOptimizer(
        model, make_optimizer("adamw", model), servers, steps=steps, **options
    ) as optimizer:
        scheduler = make_scheduler(optimizer)
        while not optimizer.done:
            (at_step or {}).pop(optimizer.token.step, lambda: None)()
            seen.append(optimizer.token.step)
            train_step(model, optimizer, batch(seen[-1]))
            scheduler.step()
    return model, seen


def exported(processes, *source):
    processes.run("psctl", "export", "model.safetensors", *source)
    return load_file(processes.folder / "model.safetensors")


def assert_holds(tensors, model):
    expected = {name: each.float() for name, each in model.state_dict().items()}
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


def stop():
    raise StoppedError


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_shard_that_restarts_costs_only_the_step_under_way(processes, monkeypatch, as_on_a_gpu):
    if as_on_a_gpu:  # where each call waits in a thread for its download
        run, event = _cuda.Line.run, mock.Mock(synchronize=lambda: time.sleep(0.01))
        monkeypatch.setattr(_cuda.Line, "run", lambda line, task, *_: run(line, task, [event]))
    shards = processes.shards(2, "--checkpoint-dir", "none")
    both = threading.Barrier(2, lambda: shards.restart(1))
    results = in_threads(
        *[lambda: train(shards.servers, 20, at_step={9: both.wait}, workers=2)] * 2
    )
    for model, seen in results:
        assert_same(model, train(None, 20)[0], 0)
        assert len(seen) <= 21


@pytest.mark.parametrize("shard_count", [2, 3])
def test_all_go_on_from_a_checkpoint_bit_for_bit(processes, shard_count):
    shards = processes.shards(2, "--checkpoint-dir", "saved", "--checkpoint-steps", 8)

    def crash():
        for shard in shards:
            shard.wait_for(r"checkpoint of step 8\b")
        for shard in shards:
            shard.kill()
        stop()

    with pytest.raises(StoppedError):
        train(shards.servers, 20, at_step={11: crash})
    assert_holds(exported(processes, "--from", "saved"), train(None, 8)[0])
    servers = processes.shards(shard_count, "--checkpoint-dir", "saved").servers
    expected = train(None, 20)[0]
    for seen_then in (list(range(8, 20)), []):  # the second time, the job is over
        for model, seen in in_threads(*[lambda: train(servers, 20, seed=1, workers=2)] * 2):
            assert_same(model, expected, 0)
            assert seen == seen_then
    assert_holds(exported(processes, "--from", "saved"), expected)


def test_a_worker_that_fails_leaves_the_job_on_the_shards(processes):
    servers = processes.shards(2, "--checkpoint-dir", "none").servers
    with pytest.raises(StoppedError):
        train(servers, 20, at_step={7: stop})
    assert_holds(exported(processes, "--ps", servers), train(None, 7)[0])
    model, seen = train(servers, 20, seed=1)
    assert_same(model, train(None, 20)[0], 0)
    assert seen[0] == 7


def test_psctl_exports_checkpoints_and_stops_a_running_job(processes):
    shards = processes.shards(2, "--checkpoint-dir", "saved")
    states = []

    def work():
        model = nn.Linear(300, 300)
        with DistributedOptimizer(
            model, torch.optim.SGD(model.parameters(), 1), shards.servers
        ) as optimizer:
            for each in model.parameters():
                each.data.zero_()
            while not optimizer.done:
                optimizer.zero_grad()
                (-model(torch.ones(300)).sum()).backward()
                optimizer.step()
                states.append(model.bias[0].item())

    def operate():
        wait_until(lambda: states, "a step")
        values = torch.cat(
            [each.flatten() for each in exported(processes, "--ps", shards.servers).values()]
        )
        assert len(values.unique()) == 1 and values[0] > 0
        processes.run("psctl", "checkpoint", "--ps", shards.servers)
        processes.run("psctl", "stop", "--ps", shards.servers)

    in_threads(work, operate)
    assert exported(processes, "--from", "saved")["weight"].unique().tolist() == [states[-1]]


def test_a_returning_script_that_loads_its_old_checkpoint_harms_nothing(processes, caplog):
    servers = processes.shards(1).servers
    with pytest.raises(StoppedError):
        train(servers, 9, at_step={4: stop})
    model = make_model(1, norm=True)
    with DistributedOptimizer(model, make_optimizer("adamw", model), servers) as optimizer:
        model.load_state_dict(make_model(2, norm=True).state_dict())
        optimizer.load_state_dict(make_optimizer("adamw", model).state_dict())
        scheduler = make_scheduler(optimizer)
        for step in range(4, 9):
            train_step(model, optimizer, batch(step))
            scheduler.step()
    assert_same(model, train(None, 9)[0], 0)
    assert "so its weights stand" in caplog.text and "so its optimizer state stands" in caplog.text


def make_adapted(seed):
    model = nn.Sequential(nn.Linear(1000, 1000, bias=False), nn.Linear(1000, 2))
    for number, each in enumerate(model.parameters()):
        nn.init.uniform_(each, generator=torch.Generator().manual_seed(number or seed))
    model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize(("seeds", "edits"), [((0, 0), False), ((0, 5), False), ((0, 0), True)])
def test_frozen_weights_that_all_have_cost_the_shards_nothing(processes, seeds, edits):
    servers = processes.shards(1).servers

    def work(seed, steps, workers=2):
        model = make_adapted(seed)
        optimizer = DistributedOptimizer(
            model,
            torch.optim.Adam(model[1].parameters()),
            servers,
            workers=workers,
            transport="tcp",
        )
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(1000)).sum().backward()
            optimizer.step()
            model[0].weight.mul_(0.5 if edits else 1)
        stats = optimizer.stats
        optimizer.close()
        return model, stats.bytes_sent + stats.bytes_received

    (first, moved), (second, _) = in_threads(*(lambda seed=seed: work(seed, 3) for seed in seeds))
    assert_same(first, second, 0)
    assert (moved < 200_000) == (seeds[0] == seeds[1])
    is_common = seeds[0] == seeds[1] and not edits
    (shard,) = psctl.status(processes, servers)["shards"]
    assert (shard["value_bytes"] < 200_000) == is_common
    assert ("0.weight" in exported(processes, "--ps", servers)) != is_common
    if is_common:
        with pytest.raises(libworker.RefusedError, match=r"'0\.weight' differs"):
            work(9, 0, 1)
    assert_same(work(0 if is_common else 9, 0, 1)[0], first, 0)


def test_a_tracked_average_and_exact_types_reach_a_later_worker(processes):
    servers = processes.shards(1).servers

    def work(steps):
        model = nn.ModuleList(
            [
                nn.Linear(2, 2).double(),
                nn.Linear(2, 2).bfloat16(),
                nn.Linear(2, 2, dtype=torch.complex64),
            ]
        )
        model.register_buffer("count", torch.tensor(2**40))
        optimizer = DistributedOptimizer(model, torch.optim.Adam(model.parameters(), 0.1), servers)
        average = torch.optim.swa_utils.AveragedModel(model[:2])
        optimizer.track(average)
        for _ in range(steps):
            optimizer.zero_grad()
            sum(
                layer(torch.ones(2, dtype=layer.weight.dtype)).abs().sum() for layer in model
            ).backward()
            optimizer.step()
            model.count += 1
            average.update_parameters(model[:2])
        (optimizer.close if steps else optimizer.finish)()
        return model.state_dict(), average.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(work(3), work(0), rtol=0, atol=0)


def pair(processes, make, loop):
    """Two workers on halves of a batch, and one process on the whole."""
    servers, model = processes.shards(1).servers, make_model()

    def work(rows):
        own = copy.deepcopy(model)
        with DistributedOptimizer(
            own, make(own.parameters()), servers, workers=2, samples=rows.stop - rows.start
        ) as optimizer:
            loop(own, optimizer, rows)
        return own

    first, second = in_threads(lambda: work(slice(0, 3)), lambda: work(slice(3, 8)))
    loop(model, make(model.parameters()), slice(0, 8))
    assert_same(first, second, 0)
    assert_same(first, model, 1e-4)


def test_a_line_search_takes_the_same_turns_everywhere(processes):
    def loop(model, optimizer, rows):
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, batch(0, rows))
            loss.backward()
            return loss

        optimizer.step(closure)

    pair(
        processes,
        lambda each: torch.optim.LBFGS(each, max_iter=3, line_search_fn="strong_wolfe"),
        loop,
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_that_share_a_layer(processes, reentrant):
    def loop(model, optimizer, rows):
        for step in range(3):
            optimizer.zero_grad()
            images, labels = batch(step, rows)
            images.requires_grad_()
            scores = sum(
                torch.utils.checkpoint.checkpoint(model, images * k, use_reentrant=reentrant)
                for k in (1, 2, 3)
            )
            nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()

    pair(processes, lambda each: torch.optim.SGD(each, 0.01), loop)


def test_sparse_gradients_stay_sparse(processes):
    servers = processes.shards(1).servers

    def work(keys, wrap=True):
        model = nn.Embedding.from_pretrained(torch.ones(6, 2), freeze=False, sparse=True)
        optimizer = torch.optim.SparseAdam(model.parameters(), 0.1)
        optimizer = (
            DistributedOptimizer(model, optimizer, servers, workers=2) if wrap else optimizer
        )
        for step in range(3):
            optimizer.zero_grad()
            model(torch.tensor(keys) + step).square().mean().backward()
            optimizer.step()
        return model

    for model in in_threads(lambda: work([0]), lambda: work([2])):
        assert_same(model, work([0, 2], wrap=False))


def test_a_filler_weighs_nothing(processes):
    servers = processes.shards(1).servers

    def work():
        model = nn.Linear(5, 1, bias=False)
        nn.init.zeros_(model.weight)
        with DistributedOptimizer(
            model,
            torch.optim.SGD(model.parameters(), 1),
            servers,
            workers=2,
            samples=2,
            total_samples=5,
        ) as optimizer:
            for rows in DataLoader(torch.eye(5), optimizer, shuffle=False):
                optimizer.zero_grad()
                (-model(rows).mean()).backward()
                optimizer.step()
            assert optimizer.done
        return model.weight.tolist()

    assert in_threads(work, work) == [[[0.25, 0.25, 0.25, 0.25, 1]]] * 2


def test_a_later_hook_sees_this_workers_gradient(processes):
    servers = processes.shards(1).servers

    def work(value):
        model, seen = nn.Linear(1, 1, bias=False), []
        with DistributedOptimizer(model, torch.optim.SGD(model.parameters()), servers, workers=2):
            model.weight.register_post_accumulate_grad_hook(lambda it: seen.append(it.grad.item()))
            model(torch.tensor([value])).backward()
            return [*seen, model.weight.grad.item()]

    assert in_threads(lambda: work(1.0), lambda: work(3.0)) == [[1, 2], [3, 2]]


def test_float32_gradients_of_bfloat16_weights(processes):
    servers = processes.shards(1).servers

    def work(value):
        model = nn.Linear(1, 1).bfloat16()
        model.weight.grad_dtype = torch.float32
        with DistributedOptimizer(model, torch.optim.SGD(model.parameters()), servers, workers=2):
            model(torch.tensor([value]).bfloat16()).backward()
            return model.weight.grad.item()

    assert in_threads(lambda: work(1.0), lambda: work(1024.0)) == [512.5] * 2


@pytest.mark.parametrize("order", [1, -1])
def test_a_void_step_passes_through_a_scaler_and_a_second_optimizer(processes, order):
    shards = processes.shards(2, "--checkpoint-dir", "none")
    both = threading.Barrier(2, lambda: shards.restart(1))

    def work(at_step, **options):
        model, scaler = make_model(), torch.amp.GradScaler("cpu", growth_interval=2)
        first, *rest = model.parameters()
        optimizer = DistributedOptimizer(model, torch.optim.Adam([first]), steps=6, **options)
        optimizers = [optimizer, torch.optim.Adam(rest)][::order]
        with optimizer:
            while not optimizer.done:
                at_step.pop(optimizer.token.step, lambda: None)()
                model.zero_grad()
                scaler.scale(loss_of(model, batch(optimizer.token.step))).backward()
                for each in optimizers:
                    scaler.step(each)
                scaler.update()
        return model

    # Deterministic, or the first to be back could end the job alone.
    job = {"servers": shards.servers, "workers": 2, "deterministic": True}
    for model in in_threads(*[lambda: work({3: both.wait}, **job)] * 2):
        assert_same(model, work({}), 0)


@pytest.mark.parametrize("late", [False, True])
def test_buffers_are_rank_0s_and_unequal_passes_are_explained(processes, monkeypatch, late):
    if late:  # the news comes between two calls of a pass
        send = Lead.send
        monkeypatch.setattr(Lead, "send", lambda *given: send(*given) or time.sleep(0.1))
    servers = processes.shards(1).servers

    def work():
        model = nn.Linear(1, 1)
        model.register_buffer("places", torch.zeros(3).expand(2, 3))
        model.register_buffer("count", torch.tensor(0))
        optimizer = DistributedOptimizer(
            model, torch.optim.SGD(model.parameters()), servers, workers=2
        )

        def step(passes):
            for _ in range(passes):
                model(torch.ones(1)).backward()
            optimizer.step()

        model.places[0] += 4 + optimizer.rank
        model.count += 7 + optimizer.rank
        step(1)
        assert (model.places.tolist(), model.count.item()) == ([[4] * 3] * 2, 7)
        with pytest.raises(libworker.CallError, match="as many backward passes"):
            [step(1 + optimizer.rank) for _ in range(2)]

    in_threads(work, work)


def test_a_move_costs_no_worker_a_step(processes):
    shards = processes.shards(2, "--copies", 2, "--threads", 1)
    added = []

    def join():
        added.append(add_shard(processes, shards.addresses[0])[0])

    def pause():
        """The move needs steps to go by, and must be over before the last."""
        if not (added and "goes on at step" in added[0].stderr):
            time.sleep(0.1)

    def work(rank):
        hooks = dict.fromkeys(range(3, 150), pause) | ({2: join} if rank == 0 else {})
        return train(shards.servers, 160, at_step=hooks, workers=2)

    (first, first_seen), (second, second_seen) = in_threads(lambda: work(0), lambda: work(1))
    assert "goes on at step" in added[0].stderr
    assert first_seen == second_seen == list(range(160))
    assert_same(first, second, tolerance=0)

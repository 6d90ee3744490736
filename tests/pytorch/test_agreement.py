"""A worker that would train something else than the job's live workers is refused by name."""

import pytest
import torch

import libworker
from harness import in_threads
from libworker.torch import DataLoader, DistributedOptimizer, LocalOptimizer


def wrap(servers, kind=torch.optim.SGD, arguments=(), prepare=None, **options):
    model = torch.nn.Linear(1, 1)
    inner = kind(model.parameters(), **{"lr": 0.5, **dict(arguments)})
    if prepare:
        prepare(inner)
    wrapper = LocalOptimizer if "every" in options else DistributedOptimizer
    return wrapper(model, inner, servers, **options)


@pytest.mark.parametrize(
    ("job", "other", "named"),
    [
        ({}, {"arguments": {"lr": 0.25}}, "lr is '0.25' here and '0.5' there"),
        ({}, {"arguments": {"momentum": 0.9}}, "the optimizer's momentum is '0.9' here"),
        ({"update": "shards"}, {"arguments": {"lr": 0.25}}, "lr is '0.25' here and '0.5' there"),
        ({"every": 2}, {"every": 3}, "every is '3' here and '2' there"),
        ({"every": 2, "fragments": 2}, {"every": 4, "fragments": 2}, "'4' here and '2' there"),
        ({"every": 2}, {"outer": libworker.SGD(lr=0.7)}, "outer's lr is '0.7' here"),
        ({"every": 2}, {"kind": torch.optim.Adagrad}, "the optimizer is 'Adagrad' here"),
        ({"every": 2}, {"arguments": {"momentum": 0.9}}, "the optimizer's momentum is '0.9' here"),
    ],
)
def test_another_setting_is_refused_until_no_worker_is_live(processes, job, other, named):
    servers = processes.shards(1).servers
    with wrap(servers, **job) as first:
        with pytest.raises(libworker.RefusedError, match=named):
            wrap(servers, **{**job, **other})
        first.step()
        first.close()
    wrap(servers, **{**job, **other}).finish()


@pytest.mark.parametrize("job", [{}, {"update": "shards"}, {"every": 2}], ids=str)
def test_workers_may_differ_in_their_batch_and_in_the_rate_that_they_resume_at(processes, job):
    job = {**job, "servers": processes.shards(1).servers, "workers": 2}

    def resume(inner):
        state = inner.state_dict()
        state["param_groups"][0]["lr"] = 0.125
        inner.load_state_dict(state)

    pair = in_threads(
        lambda: wrap(samples=2, **job),
        lambda: wrap(samples=3, prepare=resume, arguments={"foreach": True}, **job),
    )
    assert [optimizer.world for optimizer in pair] == [2, 2]
    for optimizer in pair:
        optimizer.close()


def test_a_worker_may_return_with_the_settings_that_its_loop_had_come_to(processes):
    job = {
        "servers": processes.shards(1).servers,
        "arguments": {"momentum": 0.9},
        "update": "shards",
    }
    first = wrap(**job)
    first.step()
    first.param_groups[0].update(momentum=0, weight_decay=0.25)
    saved = first.state_dict()
    first.close()
    with pytest.raises(libworker.RefusedError, match=r"weight decay is 0\.25 here and 0 there"):
        wrap(**job, prepare=lambda inner: inner.param_groups[0].update(weight_decay=0.25))
    with wrap(**job, prepare=lambda inner: inner.load_state_dict(saved)) as returned:
        weight = returned.param_groups[0]["params"][0]
        before, weight.grad = weight.item(), torch.zeros_like(weight)
        returned.step()
        assert weight.item() == pytest.approx(before * (1 - 0.5 * 0.25))


@pytest.mark.parametrize("update", ["worker", "shards"])
def test_a_fresh_adagrad_joins_without_a_warning_and_has_its_state(processes, caplog, update):
    job = {"servers": processes.shards(1).servers, "kind": torch.optim.Adagrad, "update": update}
    job["arguments"] = {"initial_accumulator_value": 3}
    first = wrap(**job)
    first.step()
    first.close()
    with wrap(**job) as second:
        assert [each["sum"].item() for each in second.state_dict()["state"].values()] == [3, 3]
    assert "state stands" not in caplog.text


@pytest.mark.parametrize(
    "other", [{"seed": 1}, {"shuffle": False}, {"dataset": range(99)}], ids=str
)
@pytest.mark.parametrize("update", ["worker", "shards"])
def test_another_order_of_the_data_is_refused(processes, other, update):
    job = {"servers": processes.shards(1).servers, "samples": 1, "steps": 6, "update": update}

    def work(stop_at=None, **options):
        with wrap(**job, **options) as optimizer:
            own = other if optimizer.rank == 1 or not options else {}
            try:
                for _ in DataLoader(**{"dataset": range(100), **own}, optimizer=optimizer):
                    if optimizer.token.step == stop_at:
                        optimizer.close()
                    else:
                        optimizer.step()
            except libworker.RefusedError as error:
                return "another seed" in str(error) and "refused"
        return "trained"

    assert sorted(in_threads(*[lambda: work(3, workers=2)] * 2)) == ["refused", "trained"]
    assert work() == "trained"  # with no live worker, the order may change


def test_a_job_goes_on_where_its_update_has_been_running(processes, caplog):
    servers = processes.shards(1).servers
    first = wrap(servers, update="shards")
    first.step()
    first.close()
    with pytest.raises(libworker.RefusedError, match="on the workers here and on the shards there"):
        wrap(servers, update="worker")
    with wrap(servers) as second:
        assert second.token.step == 1
    assert 'begun with update="shards"' in caplog.text

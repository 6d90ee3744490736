"""Memory and descriptors level off, however long a job runs and however often workers reconnect."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import libworker
from harness import SHAPES, in_threads, read_shapes, wait_until
from harness.counting import count, join, push_ones, values
from harness.metrics import METRICS, Page

SLACK_BYTES = 1 << 20


def own_memory_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


def own_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_memory_is_flat_over_thousands_of_steps(processes, mode, transport):
    shards = processes.shards(2)
    options = {"workers": 2, "mode": mode, "transport": transport}
    with join(shards.servers, **options) as first, join(shards.servers, **options) as second:

        def sizes_after(steps):
            for _ in range(steps):
                count(first, 1), count(second, 1)
            return [own_memory_bytes()] + [shard.memory_bytes("RssAnon") for shard in shards]

        for before, after in zip(sizes_after(200), sizes_after(2000), strict=True):
            assert after - before < SLACK_BYTES


def test_a_shard_holds_little_beyond_values_and_accumulator(processes):
    shards = processes.shards(2)
    shapes = list(read_shapes(SHAPES / "resnet50.txt").values())

    def train():
        with join(shards.servers, shapes, workers=2, transport="tcp") as worker:
            for _ in range(4):
                worker.next_step()
                for variable in range(len(shapes)):
                    worker.push(variable, worker.gradient(variable))
            return worker.arena_bytes

    model_bytes, _ = in_threads(train, train)
    for shard in shards:
        assert shard.memory_bytes("VmHWM") < 1.25 * model_bytes + (32 + 4 << 20)


def test_a_thousand_reconnections_leave_nothing_behind(processes):
    (shard,) = shards = processes.shards(1, *METRICS)

    def reconnect(times):
        for visit in range(times):
            worker = join(shards.servers, transport=("tcp", "auto")[visit % 2])
            count(worker, 1)
            worker.close()

    def page_of_one_worker():
        with contextlib.closing(join(shards.servers)):
            return Page(shard)

    reconnect(100)
    early = page_of_one_worker()
    size, theirs, ours = shard.memory_bytes("RssAnon"), shard.descriptors(), own_descriptors()
    reconnect(900)
    wait_until(lambda: shard.descriptors() <= theirs, "descriptors to close")
    assert own_descriptors() <= ours
    assert shard.memory_bytes("RssAnon") - size < 2 * SLACK_BYTES
    late = page_of_one_worker()
    assert (len(late), late["psd_joins_total"]) == (len(early), 1002)
    assert late["psd_gradient_bytes_total"] == 10 * early["psd_gradient_bytes_total"] > 0
    with join(shards.servers) as worker:
        assert values(worker) == {-1000}


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_checkpoints_and_exports_stay_within_max_memory(processes, tmp_path, mode):
    shards = processes.shards(1, "--max-memory", "140M", "--threads", 2)
    options = {"optimizer": libworker.SGD(lr=1, momentum=1e-30), "transport": "tcp", "mode": mode}
    with join(shards.servers, [(10_000_000,)], **options) as worker:
        for words in (("checkpoint",), ("export", "out")):
            asker = processes.start("psctl", *words, "--ps", shards.servers)
            while asker.status is None:
                worker.next_step()
                push_ones(worker, 1)
            step = int(asker.wait().wait_for(r"step (\d+)")[1])
    taken = np.unique(load_file(tmp_path / "out")["v0"])
    assert list(taken) == [-step] or mode == "async"
    assert shards[0].memory_bytes("VmHWM") < 140 << 20


def test_a_group_pays_for_no_other_groups_state(processes):
    """40 MB of values and as much for the accumulator fit. With two moments of all, they do not."""
    (shard,) = shards = processes.shards(1, "--max-memory", "110M")

    def train(adam_on):
        with libworker.Worker(shards.servers, steps=2, transport="tcp") as worker:
            worker.declare("large", shape=[10_000_000])
            worker.declare("small", shape=[1000])
            worker.set_group(adam_on, worker.add_optimizer(libworker.Adam()))
            worker.join()
            for _ in worker.tokens():
                push_ones(worker, 2)

    with pytest.raises(libworker.RefusedError, match=r"needs 152\.\d MiB"):
        train(0)
    train(1)
    assert shard.memory_bytes("VmHWM") < 110 << 20

"""The back end "psd" beside Gloo, in the same processes. No rank imports libworker by itself."""

import copy
import functools
import random
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel

from harness import torch_ranks

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
LENGTHS = [0, 1, 3, 7, 1000, 1025, 4099, 70001]
LARGE = 1_500_001


def numbers(generator, dtype, *shape):
    """Small whole ones, which every order adds alike."""
    return torch.randint(
        0 if dtype in (torch.uint8, torch.bool) else -3,
        2 if dtype == torch.bool else 4,
        shape,
        generator=generator,
    ).to(dtype)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def make_case(kind, seed, rank, size, group, as_given):
    """Makes the call, and returns what it has written."""
    choices = random.Random(seed)
    complexes = [torch.complex64] * (kind not in ("gather", "scatter"))  # which Gloo refuses there
    dtype = choices.choice([*FLOATS, *INTEGERS, torch.bool, *complexes])
    length = LARGE if seed % 16 == 15 else choices.choice(LENGTHS)
    ops = [ReduceOp.SUM]
    if not dtype.is_complex:
        ops += [ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    ops += [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR] * (dtype in INTEGERS)
    op, root = choices.choice(ops), choices.randrange(size)
    counts = [[choices.choice([0, 1, length]) for _ in range(size)] for _ in range(size)]
    lay = as_given if choices.random() < 0.3 else lambda tensor: tensor
    generator = torch.Generator().manual_seed(1000 * seed + rank)

    def new(count=length):
        return lay(numbers(generator, dtype, count))

    data, out, parts, whole = new(), new(), [new() for _ in range(size)], new(size * length)
    if kind == "all_reduce":
        dist.all_reduce(data, op, group)
    elif kind == "reduce":
        dist.reduce(data, op=op, group=group, group_dst=root)
        return [data] * (rank == root)
    elif kind == "broadcast":
        dist.broadcast(data, group=group, group_src=root)
    elif kind == "all_gather":
        dist.all_gather(parts, data, group)
    elif kind == "all_gather_single":
        dist.all_gather_single(whole, data, group)
    elif kind == "reduce_scatter":
        dist.reduce_scatter(out, parts, op, group)
        return [out]
    elif kind == "reduce_scatter_single":
        dist.reduce_scatter_single(out, whole, op, group)
        return [out]
    elif kind == "all_to_all_single":
        sent, received = counts[rank], [each[rank] for each in counts]
        out = new(sum(received))
        dist.all_to_all_single(out, new(sum(sent)), received, sent, group)
    elif kind == "all_to_all":
        dist.all_to_all(parts, [new() for _ in range(size)], group)
    elif kind == "gather":
        dist.gather(data, parts if rank == root else None, group=group, group_dst=root)
    elif kind == "scatter":
        dist.scatter(out, parts if rank == root else None, group=group, group_src=root)
    else:
        sending = dist.isend(data, group=group, group_dst=(rank + 1) % size, tag=seed)
        dist.recv(out, group=group, group_src=(rank - 1) % size, tag=seed)
        sending.wait()
    return [data, out, whole, *parts]


KINDS = [
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "all_gather_single",
    "reduce_scatter",
    "reduce_scatter_single",
    "all_to_all_single",
    "all_to_all",
    "gather",
    "scatter",
    "send",
]


def both_groups(ranks):
    return dist.new_group(ranks), dist.new_group(ranks, backend="gloo")


def compare_case(kind, seed, ranks, rank, groups):
    """Gloo takes a strided tensor for a dense one, or refuses it."""
    case = functools.partial(make_case, kind, seed, ranks.index(rank), len(ranks))
    ours, theirs = case(groups[0], strided), case(groups[1], torch.clone)
    torch.testing.assert_close(
        ours, theirs, rtol=0, atol=0, msg=lambda text: f"{kind}, seed {seed}: {text}"
    )


def random_cases(rank, first_seed):
    dist.init_process_group("psd")
    for ranks, kinds, count in [([0, 1, 2], KINDS, 10), ([0, 2], KINDS, 4), ([1], KINDS[:-1], 4)]:
        groups = both_groups(ranks)
        for number, kind in enumerate(kinds * (rank in ranks)):
            for seed in range(first_seed, first_seed + count):
                compare_case(kind, 160 * number + seed, ranks, rank, groups)
    dist.destroy_process_group()


@pytest.mark.parametrize("shards", [0, 2])
def test_random_cases_agree_with_gloo(processes, shards):
    env = (
        {"PSD_PS": processes.shards(shards, "--threads", 2).servers, "PSD_TRANSPORT": "tcp"}
        if shards
        else {}
    )
    torch_ranks.start(processes, random_cases, 3, 16 * shards, env=env).wait(timeout_s=200)


def other_calls(rank):
    assert "libworker.torch" not in sys.modules
    dist.init_process_group("psd")
    assert dist.get_backend() == "psd"

    special = torch.tensor(
        [[float("inf"), 1, float("inf"), 1], [1, float("nan"), -float("inf"), 2], [1, 1, 1, 3]]
    )[rank]
    for dtype in FLOATS:
        dist.all_reduce(mean := special.to(dtype, copy=True), ReduceOp.AVG)
        expected = torch.tensor([float("inf"), float("nan"), float("nan"), 2], dtype=dtype)
        torch.testing.assert_close(mean, expected, equal_nan=True)

    tensors = [torch.full((50_000 * (i % 3) + 1,), float(i + rank)) for i in range(300)]
    works = [dist.all_reduce(each, async_op=True) for each in tensors]
    assert works[7].get_future().wait()[0] is not None
    dist.barrier()
    assert all(work.is_completed() for work in works)
    assert [set(each.unique().tolist()) for each in tensors] == [{3 * i + 3} for i in range(300)]

    with torch.inference_mode():
        work = dist.all_reduce(scores := strided(torch.ones(2)), async_op=True)
    work.get_future().wait()
    assert scores.tolist() == [3, 3]

    things = [None] * 3
    dist.all_gather_object(things, {"rank": "x" * rank})
    assert things == [{"rank": ""}, {"rank": "x"}, {"rank": "xx"}]

    uneven = [torch.zeros(size) for size in (2, 0, 5)]
    dist.all_gather(uneven, torch.full_like(uneven[rank], rank + 1))
    assert [each.tolist() for each in uneven] == [[1, 1], [], [3] * 5]

    sparse = torch.eye(4)[[rank, 3]].T.contiguous().to_sparse(1)
    dist.all_reduce(sparse)
    assert sparse.to_dense().tolist() == [[1, 0], [1, 0], [1, 0], [0, 3]]

    left = torch.zeros(1)
    ring = [
        dist.P2POp(dist.isend, torch.tensor([rank + 1.0]), (rank + 1) % 3),
        dist.P2POp(dist.irecv, left, (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert left.item() == (rank - 1) % 3 + 1

    total = torch.distributed._functional_collectives.all_reduce(
        torch.ones(2), "sum", dist.group.WORLD
    )
    assert (total + 0).tolist() == [3, 3]

    dist.destroy_process_group()
    dist.init_process_group("psd")
    dist.all_reduce(left)
    assert left.item() == 6


def test_other_calls(processes):
    torch_ranks.start(processes, other_calls, 3).wait()


class Net(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.words = nn.Embedding(20, 16, sparse=sparse)
        self.body = nn.Sequential(
            nn.Linear(16, 300), nn.LayerNorm(300), nn.Tanh(), nn.Linear(300, 300)
        )
        self.norm, self.rare, self.head = (
            nn.BatchNorm1d(300),
            nn.Linear(300, 300),
            nn.Linear(300, 1),
        )

    def forward(self, words, rare=True):
        x = self.norm(self.body(self.words(words.to(self.head.weight.device))))
        return self.head(self.rare(x) if rare else x).square().mean()


def words(step, rank):
    return torch.randint(20, (8,), generator=torch.Generator().manual_seed(10 * step + rank))


def train_with_ddp(model, group, rank):
    wrapped = DistributedDataParallel(
        model, process_group=group, find_unused_parameters=True, bucket_cap_mb=0.2
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for step in range(0, 20, 2):
        optimizer.zero_grad()
        with wrapped.no_sync():
            wrapped(words(step, rank), rare=False).backward()
        wrapped(words(step + 1, rank), rare=rank == step % 4).backward()
        optimizer.step()
    return model.state_dict()


def train_with_fsdp(model, group, rank):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group, "cpu")
    for part in (model.body, model.rare, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    with pytest.raises(ValueError, match="is a DTensor"):
        sys.modules["libworker.torch"].DistributedOptimizer(model, optimizer)
    for step in range(10):
        optimizer.zero_grad()
        model(words(step, rank)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return {name: each.full_tensor() for name, each in model.named_parameters()}


def train_both_ways(rank):
    dist.init_process_group("psd")
    for ranks in ([0, 1, 2], [1, 2]):
        groups = both_groups(ranks)
        for train, sparse in [
            (train_with_ddp, False),
            (train_with_ddp, True),
            (train_with_fsdp, False),
        ] * (rank in ranks):
            torch.manual_seed(rank * (train is train_with_ddp))
            model = Net(sparse)
            ours, theirs = (train(copy.deepcopy(model), group, rank) for group in groups)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
            assert (ours["head.weight"] - model.head.weight).abs().max() > 1e-2
    dist.destroy_process_group()


def test_ddp_and_fsdp_end_with_gloos_weights(processes):
    torch_ranks.start(
        processes, train_both_ways, 3, imports=[*torch_ranks.TRAINING, "torch.distributed.fsdp"]
    ).wait(timeout_s=200)


def on_one_gpu(rank):
    """Both ranks share it, which NCCL would refuse."""
    dist.init_process_group("psd")
    groups = both_groups([0, 1])
    torch.manual_seed(0)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(Net()).cuda()
    ours, theirs = (train_with_ddp(copy.deepcopy(model), group, rank) for group in groups)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    dist.destroy_process_group()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_ddp_with_sync_batch_norm_on_a_gpu(processes):
    torch_ranks.start(processes, on_one_gpu, 2).wait()


def wait_in_a_callback(rank):
    """As PowerSGD's hook does. Rank 1 comes only once the callback is in place."""

    def add_again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    dist.init_process_group("psd")
    side = dist.new_group()
    if rank == 1:
        dist.barrier(side)
    total = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(add_again)
    if rank == 0:
        dist.barrier(side)
    assert total.wait().item() == 4


def test_a_callback_may_wait_for_a_call_of_its_own(processes):
    torch_ranks.start(processes, wait_in_a_callback, 2).wait()


def overlapping_groups(rank):
    dist.init_process_group("gloo")
    for ranks in ([0, 1], [1, 2], [0, 1, 2]):
        group = dist.new_group(ranks, backend="psd")
        if rank in ranks:
            dist.all_reduce(total := torch.tensor(rank), group=group)
            assert total == sum(ranks)


def test_groups_that_overlap_under_another_back_end(processes):
    torch_ranks.start(processes, overlapping_groups, 3).wait()

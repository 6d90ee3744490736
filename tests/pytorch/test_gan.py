"""A GAN: two wrappers in one loop, each in a job of its own."""

import copy

import pytest
import torch
from torch import nn

from harness import in_threads
from harness.torch_jobs import assert_same
from libworker.torch import DistributedOptimizer

STEPS = 6


def make_models():
    torch.manual_seed(0)
    generator = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
    critic = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
    return generator, critic


def train(models, rows=slice(None), **options):
    """The usual loop, in which the generator's backward also runs through the critic."""
    generator, critic = models
    for_generator = torch.optim.Adam(generator.parameters(), lr=0.01, betas=(0.5, 0.999))
    for_critic = torch.optim.SGD(critic.parameters(), lr=0.1, momentum=0.5)
    if options:
        for_generator = DistributedOptimizer(generator, for_generator, job="generator", **options)
        for_critic = DistributedOptimizer(critic, for_critic, job="critic", **options)
    for step in range(STEPS):
        data = torch.randn(8, 7, generator=torch.Generator().manual_seed(step))[rows]
        real, fake = data[:, :3] + 2, generator(data[:, 3:])
        for_critic.zero_grad()
        nn.functional.softplus(-critic(real)).mean().backward()
        nn.functional.softplus(critic(fake.detach())).mean().backward()
        for_critic.step()
        for_generator.zero_grad()
        nn.functional.softplus(-critic(fake)).mean().backward()
        for_generator.step()
    if options:
        assert for_generator.token.step == for_critic.token.step == STEPS
        for_generator.finish()
        for_critic.finish()
    return nn.ModuleList(models)


@pytest.mark.parametrize("shards", [0, 2], ids=["embedded", "two shards"])
@pytest.mark.parametrize("update", ["worker", "shards"])
def test_a_gan_trains_as_in_one_process(processes, shards, update):
    servers = processes.shards(shards).servers if shards else None
    parts = [slice(0, 4), slice(4, 8)] if shards else [slice(None)]
    models = make_models()

    def work(rows):
        return lambda: train(
            copy.deepcopy(models), rows, servers=servers, workers=len(parts), update=update
        )

    results = in_threads(*map(work, parts))
    expected = train(models)
    for result in results:
        assert_same(result, expected)

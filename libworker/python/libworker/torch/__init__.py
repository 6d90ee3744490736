"""PyTorch's training loop on psd.

optimizer = libworker.torch.DistributedOptimizer(model, optimizer, servers="host0:50000", workers=2)
for x, y in loader:
    optimizer.zero_grad()
    loss_fn(model(x), y).backward()
    optimizer.step()
optimizer.finish()
"""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("libworker.torch needs PyTorch; run: pip install torch", name="torch")

from libworker.torch._data import DataLoader, Sampler
from libworker.torch._distributed import DistributedOptimizer
from libworker.torch._local import LocalOptimizer

__all__ = ["DataLoader", "DistributedOptimizer", "LocalOptimizer", "Sampler"]

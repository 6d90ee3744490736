"""The optimizers that shards run, with the arguments, defaults and arithmetic of torch.optim."""

from dataclasses import dataclass

from libworker._errors import ArgumentError
from libworker._native import OptimizerStruct


@dataclass(frozen=True)
class SGD:
    lr: float = 1e-3
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True)
class RMSProp:
    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0


@dataclass(frozen=True)
class Adam:
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0


@dataclass(frozen=True)
class AdamW(Adam):
    weight_decay: float = 1e-2


Optimizer = SGD | RMSProp | Adam | AdamW


def state_names(optimizer: Optimizer) -> tuple[str, ...]:
    """PyTorch's names of the optimizer's arrays, in the order of lw_get_state()."""
    if isinstance(optimizer, Adam):
        return ("exp_avg", "exp_avg_sq")
    momentum = ("momentum_buffer",) if optimizer.momentum else ()
    return ("square_avg", *momentum) if isinstance(optimizer, RMSProp) else momentum


def to_struct(optimizer: Optimizer) -> OptimizerStruct:
    """What an optimizer lacks keeps LW_OPTIONS_INIT's value, so a C worker's job is the same."""
    struct = OptimizerStruct(alpha=0.99, beta1=0.9, beta2=0.999, epsilon=1e-8)
    if isinstance(optimizer, SGD):
        struct.kind = 0
        struct.momentum, struct.nesterov = optimizer.momentum, bool(optimizer.nesterov)
    elif isinstance(optimizer, RMSProp):
        struct.kind = 1
        struct.momentum, struct.alpha = optimizer.momentum, optimizer.alpha
        struct.epsilon = optimizer.eps
    elif isinstance(optimizer, Adam):
        struct.kind = 3 if isinstance(optimizer, AdamW) else 2
        struct.beta1, struct.beta2 = optimizer.betas
        struct.epsilon = optimizer.eps
    else:
        raise TypeError(f"optimizer must be libworker's SGD, RMSProp, Adam or AdamW: {optimizer!r}")
    if -1 in (optimizer.lr, optimizer.weight_decay):  # which C takes for LW_DEFAULT
        raise ArgumentError(f"the learning rate and weight decay must not be negative: {optimizer}")
    struct.learning_rate, struct.weight_decay = optimizer.lr, optimizer.weight_decay
    return struct

"""A deterministic job of two workers in one process, whose every bit depends on every step.

As a program it takes the shards and the job's number, and prints a digest of the final values.
Given a step too, it says "held" there, before either worker pushes, and goes on at SIGUSR1.
"""

import hashlib
import signal
import sys
import threading

import numpy as np

import libworker
from harness import DEADLINE_S, in_threads

STEPS = 40
OPTIMIZERS = (
    libworker.Adam(lr=0.01),
    libworker.SGD(lr=0.1, momentum=0.9),
    libworker.RMSProp(lr=0.01),
    libworker.SGD(lr=0.1),
)


def train(servers: str, number: int, held_step: int, hold: threading.Barrier) -> str:
    initial = np.random.default_rng(number).normal(size=(2, 9000 + 7000 * number)).astype("f")
    with libworker.Worker(
        servers,
        job=f"job {number}" if number else None,
        optimizer=OPTIMIZERS[number % len(OPTIMIZERS)],
        wire="bf16" if number % 3 == 1 else "fp32",
        transport="tcp" if number % 2 else "auto",
        deterministic=True,
        workers=2,
        steps=STEPS,
        timeout=DEADLINE_S,
    ) as worker:
        variables = [worker.declare(f"v{i}", row) for i, row in enumerate(initial)]
        worker.join()
        for token in worker.tokens():
            values = [worker.pull(variable) for variable in variables]
            if token.step == held_step:
                hold.wait()
            targets = np.random.default_rng([number, token.first_sample]).normal(size=initial.shape)
            for variable, value, target in zip(variables, values, targets, strict=True):
                worker.push(variable, (value - target).astype("f"))
        return hashlib.sha256(b"".join(worker.pull(v).tobytes() for v in variables)).hexdigest()


def await_signal() -> None:
    print("held", flush=True)
    signal.sigwait([signal.SIGUSR1])


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    servers, number, held_step = sys.argv[1], int(sys.argv[2]), int([*sys.argv, "-1"][3])
    hold = threading.Barrier(2, await_signal)
    (digest,) = set(in_threads(*[lambda: train(servers, number, held_step, hold)] * 2))
    print("digest", digest)


if __name__ == "__main__":
    main()

"""Fits a linear model with NumPy.

python fit.py                            # alone, with an embedded shard
python fit.py host0:50000,host1:50000    # as one of any number of workers
"""

import logging
import sys

import numpy as np

import libworker

SAMPLES = 10_000
TRUTH = np.array([2, -3, 0.5], np.float32)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    inputs = np.random.default_rng(0).standard_normal((SAMPLES, len(TRUTH)), np.float32)
    targets = inputs @ TRUTH

    servers = sys.argv[1] if len(sys.argv) > 1 else None
    sgd = libworker.SGD(lr=0.1, momentum=0.5)
    with libworker.Worker(servers, optimizer=sgd, steps=200, samples=32) as worker:
        weight = worker.declare("weight", shape=TRUTH.shape)
        worker.join()
        for token in worker.tokens():
            rows = np.arange(token.first_sample, token.first_sample + token.samples) % SAMPLES
            errors = inputs[rows] @ worker.pull(weight) - targets[rows]
            gradient = 2 * inputs[rows].T @ errors / token.samples
            worker.push(weight, gradient.astype(np.float32))
        print("weight:", *(f"{number:.3f}" for number in worker.pull(weight)))


if __name__ == "__main__":
    main()

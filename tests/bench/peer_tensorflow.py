"""One process of the exchange workload on TensorFlow's gRPC servers and SyncReplicasOptimizer.

Ranks past the workers' are the parameter servers. No process exits, since the others need its
server. Gradients and pulled values are variables on the worker, or TensorFlow would fold the former
and prune the latter. gRPC listens on every interface, so run this in a network namespace.
"""

import math
import signal
import time
from argparse import Namespace
from typing import Any

import tensorflow.compat.v1 as tf

from bench import workload
from harness import read_shapes


def declare(job: Namespace, shapes: list[tuple[int, ...]], shards: int) -> tuple[Any, Any, Any]:
    """The shared values, each on the server that holds least; gradients; this worker's copies."""
    loads = [0] * shards
    values, gradients, copies = list[Any](), list[Any](), list[Any]()
    local = [tf.GraphKeys.LOCAL_VARIABLES]
    for variable, shape in enumerate(shapes):
        shard = loads.index(min(loads))
        loads[shard] += math.prod(shape)
        with tf.device(f"/job:ps/task:{shard}"):
            values.append(tf.Variable(tf.zeros(shape), name=f"value{variable}"))
        for kind, made in (("gradient", gradients), ("copy", copies)):
            name = f"{kind}{variable}_{job.rank}"
            made.append(tf.Variable(tf.zeros(shape), name=name, collections=local))
    return values, gradients, copies


def work(job: Namespace, target: str, shards: int, config: Any) -> None:
    shapes = list(read_shapes(job.model).values())
    with tf.device(f"/job:worker/task:{job.rank}"):
        values, gradients, copies = declare(job, shapes, shards)
        with tf.device("/job:ps/task:0"):
            global_step = tf.train.create_global_step()
        optimizer = tf.train.SyncReplicasOptimizer(
            tf.train.GradientDescentOptimizer(workload.RATE), job.workers
        )
        pairs = [(g.value(), v) for g, v in zip(gradients, values, strict=True)]
        push = optimizer.apply_gradients(pairs[::-1], global_step)
        with tf.control_dependencies([push]):
            step = tf.group([c.assign(v.read_value()) for c, v in zip(copies, values, strict=True)])
        missing = tf.report_uninitialized_variables(tf.global_variables())

    session = tf.Session(target, config=config)
    if job.rank == 0:
        session.run(tf.global_variables_initializer())
    while session.run(missing).size:
        time.sleep(0.1)
    session.run(tf.local_variables_initializer())
    for variable, gradient in enumerate(gradients):
        gradient.load(workload.gradient(shapes[variable], variable, job.rank), session)
    session.run(optimizer.chief_init_op if job.rank == 0 else optimizer.local_step_init_op)
    if job.rank == 0:  # and no initial tokens, with which a fast worker would count twice
        optimizer.get_chief_queue_runner().create_threads(session, daemon=True, start=True)

    ends_ns = []
    for _ in range(job.steps):
        session.run(step)
        ends_ns.append(time.monotonic_ns())
    for variable, value in enumerate(session.run(copies)):
        workload.check(value, variable, job.workers, job.steps)
    workload.report(ends_ns)
    signal.pause()


def main() -> None:
    job = workload.arguments()
    tf.disable_v2_behavior()
    addresses = job.meet.split(",")
    cluster = {"worker": addresses[: job.workers], "ps": addresses[job.workers :]}
    if job.rank >= job.workers:
        tf.train.Server(cluster, "ps", job.rank - job.workers).join()
    config = tf.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{job.rank}"])
    server = tf.train.Server(cluster, "worker", job.rank, config=config)
    work(job, server.target, len(cluster["ps"]), config)


if __name__ == "__main__":
    main()

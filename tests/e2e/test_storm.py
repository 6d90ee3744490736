"""A short storm of random faults. tests/chaos/run.sh is the long one."""

import numpy as np
from safetensors.numpy import load_file

from harness import counting
from harness.storm import Storm, plan

SIGNALS = 20


def test_a_job_counts_on_through_random_faults(processes, network, tmp_path):
    def start_worker(servers, host):
        return counting.start(processes, servers, host, workers=2, transport="tcp")

    storm = Storm(processes, network, start_worker, checkpoint_steps=10)
    bursts = plan(seed=1, signals=SIGNALS, partitions=1)
    storm.blow(bursts)
    storm.stop_job()
    steps = storm.finish(tmp_path / "final.safetensors")

    tensors = load_file(tmp_path / "final.safetensors").values()
    values = sorted({float(x) for tensor in tensors for x in np.unique(tensor)})
    ends = {worker.stdout.splitlines()[-1] for worker in storm.workers}
    assert ends - {"stale"} == {f"done {values}"}
    # No step counts twice. A chunk misses one only if a burst took both workers from it.
    assert all(v.is_integer() and 0 <= steps + v <= len(bursts) for v in values), (steps, values)
    assert storm.tally["checkpoints exported"] > 0

"""The sweep behind docs/scaling.svg: pssweep, through mpirun, over hosts with shaped links.

COMPUTE IS EMULATED: each worker's one device takes a K80's time for ResNet-50 and computes nothing.
The launcher, the shards, libworker and the bytes on the links are real. It needs root.

    PYTHONPATH=tests python tests/bench/scaling.py FOLDER
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Network, Processes, cluster, program


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="for pssweep, which resumes in it")
    parser.add_argument("--gbit", type=float, default=1, help="the limit of each host's link")
    parser.add_argument("--batch-sizes", default="128")
    parser.add_argument("--workers", default="1,2,4,8")
    parser.add_argument("--shards", default="workers,1")
    parser.add_argument("--steps", default="4", help="timed")
    arguments = parser.parse_args()
    if reason := cluster.lacking("mpirun"):
        parser.error(reason)

    with (
        tempfile.TemporaryDirectory() as folder,
        Network() as network,
        Processes(Path(folder)) as processes,
    ):
        count = max(map(int, arguments.workers.split(",")))
        nodes = cluster.make_nodes(processes, network.hosts(count, mbit=1000 * arguments.gbit))
        hostfile = Path(folder, "hostfile")
        hostfile.write_text("".join(f"{node.name} slots=1\n" for node in nodes))
        environment = {
            **os.environ,
            **cluster.mpi_environment(Path(folder), nodes),
            "OMPI_MCA_orte_default_hostfile": str(hostfile),
            "PATH": f"{program('psrun').parent}:{os.environ['PATH']}",
            "PSD_LINK_GBIT": f"{arguments.gbit:g}",  # so that a folder holds one speed of link
        }
        command = [
            *(*nodes[0].enter, sys.executable, "-m", "libworker.sweep", "run", arguments.folder),
            *("--label", f"ResNet-50, one emulated K80 a host, {arguments.gbit:g} Gbit/s links"),
            *("--launcher", "mpirun", "--workers", arguments.workers, "--shards", arguments.shards),
            *("--batch-sizes", arguments.batch_sizes, "--steps", arguments.steps, "--"),
            str(program("tests/trainer/worker/emulated_worker")),
            *("--model", "resnet50", "--gpus", "1", "--optimizer", "sgd"),
        ]
        return subprocess.run(command, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())

"""Fashion-MNIST on three hosts, of which one and then another is lost for good, with its disk."""

import json
import re
import shutil
from collections.abc import Sequence

from chaos.training import EPOCHS, JOB_DEADLINE_S, unpack
from harness import Network, Process, Processes
from harness.sets import COPIES, await_repair

HOSTS = 3
LOSS_STEPS = (200, 500)  # of 625 in a quiet run, and more with fewer workers
TOLERANCE = 0.5


def await_step(worker: Process, step: int) -> None:
    worker.wait_for(rf"^{step}\s+images/sec", timeout_s=JOB_DEADLINE_S)


def train(processes: Processes, name: str, victims: Sequence[int]) -> float:
    """The first victim falls silent, as in a power cut. The ports of the second close."""
    folder = processes.folder
    model = ("worker", "--model", "cnn", "--data", folder / "data", "--threads", 1, "--cpus", 1)
    recipe = ("--batch-size", 64, "--epochs", EPOCHS, "--workers", HOSTS, "--eval-every", 0)
    with Network() as network:
        hosts = network.hosts(HOSTS)
        disk = ("--checkpoint-dir", f"{name}-{{shard}}")
        shards = processes.shards(HOSTS, *COPIES, *disk, "--timeout", 5, hosts=hosts)
        job = (*model, *recipe, "--ps", shards.servers, "--save", folder / name)
        workers = [processes.start(*job, host=host) for host in hosts]
        alive = list(range(HOSTS))
        (survivor, *_) = (index for index in alive if index not in victims)
        for victim, step in zip(victims, LOSS_STEPS, strict=False):
            await_step(workers[survivor], step)
            if len(alive) == HOSTS:
                hosts[victim].cut()
            shards[victim].kill()
            workers[victim].kill()
            shutil.rmtree(folder / f"{name}-{victim}")
            alive.remove(victim)
            await_repair(processes, [shards.addresses[i] for i in alive], hosts[survivor])
        for index in alive:
            log = workers[index].wait(timeout_s=JOB_DEADLINE_S).stderr
            assert not re.search("rolls back|seeds it", log), "the job went back"
            assert log.count("no step is lost") >= len(victims), "no copy took over"
            shards[index].kill()
    processes.run(*model, "--eval", "--init-from", folder / name, "--json", folder / "top1.json")
    return 100 * float(json.loads((folder / "top1.json").read_text())["top1"])


def run(processes: Processes) -> None:
    unpack(processes.folder / "data")
    quiet = train(processes, "quiet", [])
    print(f"top-1 of a quiet run: {quiet:.2f}%", flush=True)
    worst = 0.0
    for first in range(HOSTS):
        second = (first + 1) % HOSTS
        top1 = train(processes, f"without-{first}", [first, second])
        print(f"top-1 without host {first}, and then {second}: {top1:.2f}%", flush=True)
        worst = max(worst, abs(top1 - quiet))
    assert worst <= TOLERANCE, "top-1 differs by more than half a point"

"""Defaults follow a container's limits. Each test shows its process made-up files of cgroups."""

import os
import re

import pytest

from harness import FASHION_MNIST, counting, program

MIB = 1 << 20
SHOW = (
    'mount -n --bind "$0/self" /proc/$$/cgroup; mount -n --bind "$0/fs" /sys/fs/cgroup; exec "$@"'
)


def version2(limit, used, cached, quota_us):
    """The limits are those of an enclosing group."""
    return {
        "self": "0::/pod/container\n",
        "fs/pod/container/memory.max": "max\n",
        "fs/pod/container/cpu.max": "max 100000\n",
        "fs/pod/memory.max": limit,
        "fs/pod/memory.current": used,
        "fs/pod/memory.stat": f"anon 5\ninactive_file {cached // 2}\nactive_file {cached // 2}\n",
        "fs/pod/cpu.max": f"{quota_us or 'max'} 100000\n",
    }


def version1(limit, used, cached, quota_us):
    """As under Docker, the group itself is mounted, and not the folders of its path."""
    return {
        "self": "5:cpuset:/other\n4:memory:/docker/a\n3:cpuacct,cpu:/docker/a\n0::/\n",
        "fs/memory/memory.limit_in_bytes": limit,
        "fs/memory/memory.usage_in_bytes": used,
        "fs/memory/memory.stat": f"inactive_file 4096\ntotal_inactive_file {cached}\n",
        "fs/cpu/cpu.cfs_quota_us": quota_us or -1,
        "fs/cpu/cpu.cfs_period_us": 100000,
        "fs/cpu/other/cpu.cfs_quota_us": 1000,
        "fs/cpu/other/cpu.cfs_period_us": 100000,
    }


@pytest.fixture(params=[version1, version2])
def confined(request, processes, network, tmp_path):
    (host,) = network.hosts(1)

    def start(name, *flags, limit=1 << 40, used=0, cached=0, quota_us=None):
        for path, text in request.param(limit, used, cached, quota_us).items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(str(text))
        words = ("unshare", "--mount", "sh", "-ec", SHOW, tmp_path, program(name), *flags)
        return processes.start(*words, host=host)

    start.host = host
    return start


def test_the_advice_on_the_batch_size_fits_what_is_left(confined):
    job = ("worker", "--model", "lenet", "--cpus", 1, "--batch-size", 1024, "--steps", 1)
    worker = confined(*job, limit=500 * MIB, used=450 * MIB, cached=50 * MIB).wait(1)
    assert re.search(r"has 100 MiB free: --batch-size \d+ fits", worker.stderr)


def test_data_that_would_not_fit_is_not_unpacked(confined):
    worker = confined("worker", "--data", FASHION_MNIST, "--steps", 1, limit=64 * MIB).wait(1)
    assert "too many to keep in memory" in worker.stderr


@pytest.mark.parametrize(("quota_us", "cores"), [(30000, 1), (110000, 2), (None, 1024)])
def test_threads_follow_the_quota(confined, quota_us, cores):
    job = ("worker", "--model", "lenet", "--cpus", 1, "--batch-size", 1, "--steps", 1)
    threads = min(cores, len(os.sched_getaffinity(0)))
    assert f"replica of {threads} thread" in confined(*job, quota_us=quota_us).wait().stdout


def test_psd_refuses_a_job_beyond_its_limit(confined, processes):
    confined("psd", limit=10 * MIB).wait_for("listening")
    worker = counting.start(processes, ":50000", confined.host, shapes=[[3 * MIB]]).wait(1)
    assert "--max-memory" in worker.stderr

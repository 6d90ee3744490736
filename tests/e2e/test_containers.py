"""deploy/containers and deploy/kubernetes: their validators, and a job from their very commands.

harness/containers.py stands in for the engine. The few rules of Compose and Kubernetes that the
files rely on are written out here.
"""

import contextlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from harness import ROOT, wait_until
from harness.containers import DOCKERFILE, Container, Engine, instructions
from harness.names import NameServer
from harness.network import Host
from harness.processes import Process

CONTAINERS, KUBERNETES = ROOT / "deploy/containers", ROOT / "deploy/kubernetes"
KUSTOMIZATION = yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())
TOOLS = Path(sys.executable).parent
DOMAIN = "default.svc.cluster.local"
STEP_LINE = r"^\d+\timages/sec"


@pytest.fixture
def names(network, tmp_path) -> Iterator[NameServer]:
    with NameServer(network.hosts(1)[0], tmp_path / "etc", search=[DOMAIN]) as server:
        yield server


@pytest.fixture
def engine(processes, names, tmp_path_factory) -> Engine:
    if os.geteuid() != 0:
        pytest.skip("only root can run a container as another user")
    return Engine(processes, names, tmp_path_factory.getbasetemp() / "images")


def make_volume(path: Path, owner: str, mode: int) -> Path:
    if not path.exists():
        path.mkdir()
        os.chown(path, *map(int, owner.split(":")))
        path.chmod(mode)
    return path


def checkpoint_steps(engine, shard: Container, host) -> list[int]:
    """By psctl, as `exec` runs it in a shard's container."""
    psctl = replace(shard, command=["psctl"], args=["status", "--json"])
    status = json.loads(engine.start(psctl, host).wait().stdout)
    return [each["checkpoint_step"] for each in status["shards"]]


def test_hadolint_accepts_the_dockerfile(processes):
    processes.run(TOOLS / "hadolint", DOCKERFILE)


@pytest.mark.parametrize(("target", "status"), [("psd", 0), ("worker-cpu", 143)])
def test_signals_end_a_process_1_that_is_stuck(network, engine, tmp_path, target, status):
    """The kernel drops a signal that process 1 does not handle. This secret never comes."""
    secret = make_volume(tmp_path / "slow", "0:0", 0o755) / "secret"
    os.mkfifo(secret, 0o644)
    env = {"PSD_SECRET_FILE": "/slow/secret", "PSD_PS": ":1", "PSD_MODEL": "lenet"}
    container = Container(target, env=env, mounts=[(secret.parent, "/slow", True)])
    stuck = engine.start(container, *network.hosts(1))

    def ended() -> bool:
        with contextlib.suppress(ProcessLookupError, ValueError):  # it has just ended
            engine.terminate(stuck)
        return stuck.status is not None

    with secret.open("w"):  # returns once it reads
        wait_until(ended, "its end", pause_s=0.2)
    assert stuck.status == status


def test_the_psd_image_needs_no_flag_and_has_a_secret(network, engine, tmp_path):
    mounts = [
        (make_volume(tmp_path / str(i), Engine.owner("psd", place), 0o755), place, False)
        for i, place in enumerate(dict(instructions("psd"))["VOLUME"].split())
    ]
    (host,) = network.hosts(1)
    engine.start(Container("psd", mounts=mounts), host).wait_for("is listening")
    status = Container("worker-cpu", ["psctl", "status", "--ps", ":50000"], mounts=mounts)
    engine.start(status, host).wait()
    empty = [(make_volume(tmp_path / "empty", "65532:65532", 0o755), "/etc/psd", False)]
    assert "it needs a secret" in engine.start(replace(status, mounts=empty), host).wait(1).stderr


# ---- Compose


def compose_services(processes, *files: str):
    flags = [f"--file={CONTAINERS / file}" for file in files]
    return yaml.safe_load(processes.run("docker-compose", *flags, "config").stdout)["services"]


def compose_container(service, folder: Path) -> Container:
    """A new volume gets the owner of the folder that it covers."""
    target, mounts = service["build"]["target"], []
    for volume in service["volumes"]:
        if isinstance(volume, str):  # as Compose 1 prints it
            source, place, access = volume.split(":")
        else:
            source, place = volume["source"], volume["target"]
            access = "ro" if volume.get("read_only") else "rw"
        made = make_volume(folder / source, Engine.owner(target, place), 0o755)
        mounts.append((made, place, access == "ro"))
    settings = (service.get(key) for key in ("entrypoint", "command"))
    command, args = (words or () for words in settings)
    env, user = service.get("environment", {}), service.get("user", "")
    return Container(target, command, args, env, user, mounts)


def test_the_gpu_file_makes_the_cuda_image_ask_for_gpus(processes):
    worker = compose_services(processes, "compose.yaml", "compose.gpu.yaml")["worker"]
    assert worker["build"]["target"] == "worker"
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert int(worker["environment"]["PSD_WORKERS"]) == worker["deploy"]["replicas"]


def test_compose_runs_a_job_that_survives_down_and_up(processes, network, names, engine, tmp_path):
    services = compose_services(processes, "compose.yaml")
    containers = {name: compose_container(service, tmp_path) for name, service in services.items()}

    def start(name):
        (host,) = network.hosts(1)
        names.addresses[name] = [host.address]
        return engine.start(containers[name], host)

    def up():
        workers = [start("worker") for _ in range(services["worker"]["deploy"]["replicas"])]
        workers[0].wait_for("waiting for")
        shards = [start(name) for name in services if name.startswith("shard")]
        for shard in shards:
            shard.wait_for("is listening")
        return workers, shards

    workers, shards = up()
    secret = (tmp_path / "secret/secret").read_text()
    assert (tmp_path / "secret/secret").stat().st_mode & 0o077 == 0
    workers[0].wait_for(STEP_LINE, count=2)
    for container in (*workers, *shards):
        engine.terminate(container)
    for container in (*workers, *shards):
        container.wait()
    assert not any("anyone who reaches" in shard.stderr for shard in shards)

    workers, shards = up()
    assert (tmp_path / "secret/secret").read_text() == secret
    logs = "".join(worker.wait().stderr for worker in workers)
    assert int(re.findall(r"resuming the job from the checkpoint of step (\d+)", logs)[0]) >= 9
    assert all("True, 2 workers" in worker.stdout for worker in workers)
    assert checkpoint_steps(engine, containers["shard1"], *network.hosts(1)) == [200, 200]


# ---- Kubernetes


class Pod(NamedTuple):
    process: Process
    container: Container
    host: Host


class Cluster:
    def __init__(self, network, names, engine, folder: Path) -> None:
        self.network, self.names, self.engine, self.folder = network, names, engine, folder
        texts = ((KUBERNETES / file).read_text() for file in KUSTOMIZATION["resources"])
        self.objects = {each["kind"]: each for text in texts for each in yaml.safe_load_all(text)}

    def start_shard(self, ordinal: int) -> Pod:
        """At a new address."""
        owner, service = self.objects["StatefulSet"], self.objects["Service"]
        template, name = owner["spec"]["template"], f"{owner['metadata']['name']}-{ordinal}"
        assert service["spec"]["clusterIP"] == "None"
        assert service["metadata"]["name"] == owner["spec"]["serviceName"]
        assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
        guarded = self.objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
        assert guarded == template["metadata"]["labels"]
        fields = {"metadata.name": name}
        claims = [claim["metadata"]["name"] for claim in owner["spec"]["volumeClaimTemplates"]]
        container = self._container(template["spec"], fields, {c: f"{c}-{name}" for c in claims})
        container.env["PSD_TIMEOUT"] = "3"  # for which a new set waits
        (host,) = self.network.hosts(1)
        common, known = f"{service['metadata']['name']}.{DOMAIN}", self.names.addresses
        known[f"{name}.{common}"] = [host.address]
        known[common] = [each[0] for pod, each in known.items() if pod.endswith(f".{common}")]
        return Pod(self.engine.start(container, host), container, host)

    def worker(self) -> Container:
        return self._container(self.objects["Job"]["spec"]["template"]["spec"], {}, {})

    def start_worker(self, *flags: str):
        container = self.worker()
        container = replace(container, args=[*container.args, *flags])
        return self.engine.start(container, self.network.hosts(1)[0])

    def passes(self, processes, pod: Pod, probe: str) -> bool:
        (container,) = self.objects["StatefulSet"]["spec"]["template"]["spec"]["containers"]
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        get = container[f"{probe}Probe"]["httpGet"]
        url = f"http://{pod.host.address}:{ports[get['port']]}{get['path']}"
        code = f"import urllib.request as u; u.build_opener(u.ProxyHandler({{}})).open({url!r})"
        command = (sys.executable, "-S", "-c", code)
        return processes.run(*command, host=pod.host, expect=None).status == 0

    def wait_until_ready(self, processes, *pods: Pod) -> None:
        wait_until(
            lambda: all(self.passes(processes, p, "readiness") for p in pods),
            "readiness",
            pause_s=0.2,
        )

    def _container(self, pod, fields: dict[str, str], claims: dict[str, str]) -> Container:
        """Volumes are root's, and open to the pod's fsGroup."""
        (spec,), security = pod["containers"], pod["securityContext"]
        config = self.objects["ConfigMap"]
        assert spec["envFrom"] == [{"configMapRef": {"name": config["metadata"]["name"]}}]
        env = dict(config["data"])

        def expand(text: str) -> str:
            return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", text)

        for variable in spec["env"]:
            source = variable.get("valueFrom")
            value = fields[source["fieldRef"]["fieldPath"]] if source else expand(variable["value"])
            env[variable["name"]] = value
        owner = f"0:{security.get('fsGroup', 0)}"
        volumes = {
            key: make_volume(self.folder / name, owner, 0o2770) for key, name in claims.items()
        }
        for each in pod["volumes"]:
            volumes[each["name"]] = (
                make_volume(Path(tempfile.mkdtemp(dir=self.folder)) / "empty", owner, 0o2777)
                if "emptyDir" in each
                else self._secret(each["secret"], owner)
            )
        return Container(
            {"psd": "psd", "psd-worker": "worker"}[spec["image"]],
            [expand(word) for word in spec.get("command", ())],
            [expand(word) for word in spec.get("args", ())],
            env,
            f"{security['runAsUser']}:{security['runAsGroup']}",
            [(volumes[m["name"]], m["mountPath"], "readOnly" in m) for m in spec["volumeMounts"]],
        )

    def _secret(self, volume, owner: str) -> Path:
        (generator,) = KUSTOMIZATION["secretGenerator"]
        assert generator["name"] == volume["secretName"]
        folder = make_volume(self.folder / f"secret-{owner}-{volume['defaultMode']}", owner, 0o2755)
        for file in (folder / key for key in generator["files"]):
            if not file.exists():
                file.write_text("only for this test")
                file.chmod(volume["defaultMode"])
        return folder


def test_gpu_workers_can_write_the_drivers_cache(processes, network, names, engine, tmp_path):
    service = compose_services(processes, "compose.yaml", "compose.gpu.yaml")["worker"]
    write = ["sh", "-c", ': >"${CUDA_CACHE_PATH:?}/index"']
    pod = Cluster(network, names, engine, tmp_path).worker()
    for container in (compose_container(service, tmp_path), pod):
        engine.start(replace(container, command=write, args=()), *network.hosts(1)).wait()
    assert (tmp_path / "cuda-cache/index").exists()


@pytest.mark.parametrize("version", ["1.29", "1.37"])
def test_the_manifests_fit_the_schema(processes, version):
    files = [KUBERNETES / file for file in KUSTOMIZATION["resources"]]
    verdict = processes.run(TOOLS / "kubernetes-validate", "--strict", "-k", version, *files)
    assert (verdict.stdout + verdict.stderr).count(" passed for resource ") == 6


def test_the_manifests_scale_and_roll_under_a_job(processes, network, names, engine, tmp_path):
    cluster = Cluster(network, names, engine, tmp_path)
    job, endless = cluster.objects["Job"]["spec"], "--steps=1000000"
    ordinals = range(cluster.objects["StatefulSet"]["spec"]["replicas"])
    workers = [cluster.start_worker(endless) for _ in range(job["parallelism"])]
    workers[0].wait_for("its name does not resolve")

    def status():
        psctl = replace(pods[0].container, command=["psctl"], args=["status", "--json"])
        return json.loads(engine.start(psctl, pods[0].host).wait().stdout)

    def delete(pod):
        engine.terminate(pod.process)
        pod.process.wait().wait_for("this shard is drained")

    # A shard is alive by itself, and ready once it has met the others.
    pods = [cluster.start_shard(0)]
    pods[0].process.wait_for("is listening")
    probes = [
        cluster.passes(processes, pods[0], each) for each in ("startup", "liveness", "readiness")
    ]
    assert probes == [True, True, False]
    pods += [cluster.start_shard(ordinal) for ordinal in ordinals[1:]]
    cluster.wait_until_ready(processes, *pods)
    assert not any("anyone who reaches" in pod.process.stderr for pod in pods)
    workers[0].wait_for(STEP_LINE, count=2)

    # The ends of a rolling update, one more replica and one less, and a pod that crashes.
    for ordinal in (ordinals[-1], 0):
        delete(pods[ordinal])
        pods[ordinal] = cluster.start_shard(ordinal)
        cluster.wait_until_ready(processes, pods[ordinal])
    further = cluster.start_shard(len(pods))
    further.process.wait_for("goes on at step")
    delete(further)
    cluster.wait_until_ready(processes, *pods)
    pods[0].process.close()
    pods[0] = cluster.start_shard(0)
    pods[0].process.wait_for("goes on at step")
    assert len(status()["set"]["members"]) == len(pods)

    # A worker's pod is replaced.
    engine.terminate(workers[0])
    ignored = [r for r in job["podFailurePolicy"]["rules"] if r["action"] == "Ignore"]
    assert workers[0].wait(None).status in ignored[-1]["onExitCodes"]["values"]
    workers[0] = cluster.start_worker(endless)
    workers[0].wait_for(STEP_LINE)
    assert not any("the checkpoint of step" in worker.stderr for worker in workers)

    # All pods are deleted at once. One that starts after the end does not train again.
    reached = status()["step"]
    everything = [*workers, *(pod.process for pod in pods)]
    for process in everything:
        engine.terminate(process)
    for process in everything:
        process.wait(None)
    pods = [cluster.start_shard(ordinal) for ordinal in ordinals]
    late = cluster.start_worker(f"--steps={reached}").wait()
    assert not re.search(STEP_LINE, late.stdout, re.MULTILINE)
    assert int(late.wait_for(r"the checkpoint of step (\d+)")[1]) >= reached

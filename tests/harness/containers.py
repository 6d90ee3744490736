"""What an engine does to start a container, without one. It needs root.

A container is process 1 of its own namespace, on a Host, in a read-only root that holds only its
image and its volumes, with its user and its environment and no other. An image has this build's
programs, gathered by the Dockerfile's own script, and the Dockerfile's user and entry point.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.build import ROOT, program
from harness.names import NameServer
from harness.network import Host
from harness.processes import Process, Processes

DOCKERFILE = ROOT / "deploy/containers/Dockerfile"


@dataclass
class Container:
    """What a manifest says. `command` and `user` replace the image's, where they are set."""

    target: str
    command: Sequence[str] = ()
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    user: str = ""
    mounts: Sequence[tuple[Path, str, bool]] = ()  # from, to, and whether it is read-only


def instructions(target: str) -> list[tuple[str, str]]:
    """Those of a stage, after those of the stages that it starts from."""
    text = DOCKERFILE.read_text().replace("\\\n", " ")
    stages = re.findall(r"^FROM (\S+) AS (\S+)\n(.*?)(?=^FROM |\Z)", text, re.MULTILINE | re.DOTALL)
    for base, name, body in stages:
        if name == target:
            return instructions(base) + re.findall(r"^([A-Z]+) (.*)", body, re.MULTILINE)
    return []


class Engine:
    def __init__(self, processes: Processes, names: NameServer, images: Path) -> None:
        self._processes, self._names, self._images = processes, names, images

    def start(self, container: Container, host: Host) -> Process:
        image = dict(instructions(container.target))
        variables = [words for name, words in instructions(container.target) if name == "ENV"]
        root = self._image(container.target)
        mounts = [(file, f"/etc/{file.name}", True) for file in self._names.etc.glob("[hr]*")]
        mounts += [(Path(device), device, False) for device in ("/dev/null", "/dev/urandom")]
        script = [f"mount -n --bind -o ro {root} {root}", f"mount -n -t proc none {root}/proc"]
        for source, place, read_only in [*mounts, *container.mounts]:
            inside = root / place.lstrip("/")
            inside.parent.mkdir(parents=True, exist_ok=True)
            inside.mkdir(exist_ok=True) if source.is_dir() else inside.touch()
            script.append(f"mount -n --bind -o {'ro' if read_only else 'rw'} {source} {inside}")
        user, _, group = (container.user or image["USER"]).partition(":")
        return self._processes.start(
            *("unshare", "--mount", "--pid", "--fork", "--kill-child"),
            *("sh", "-ec", "\n".join([*script, 'exec "$@"']), "sh"),
            *("env", "-i", "PATH=/usr/local/bin", *shlex.split(" ".join(variables))),
            *(f"{key}={value}" for key, value in container.env.items()),
            *(shutil.which("unshare"), f"--root={root}", f"--setuid={user}"),
            *(f"--setgid={group or 0}", "--"),
            *(container.command or json.loads(image["ENTRYPOINT"])),
            *container.args,
            host=host,
        )

    @staticmethod
    def terminate(container: Process) -> None:
        """SIGTERM, for process 1 alone."""
        first = Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text()
        os.kill(int(first), signal.SIGTERM)

    @staticmethod
    def owner(target: str, folder: str) -> str:
        """Of a folder of the image, as user:group."""
        copies = "\n".join(words for name, words in instructions(target) if name == "COPY")
        chown = re.search(rf"--chown=(\S+) .* {folder}$", copies, re.MULTILINE)
        return chown[1] if chown else "0:0"

    def _image(self, target: str) -> Path:
        """Of Debian, a worker's image gets only what the manifests use."""
        root = self._images / ("psd" if target == "psd" else "worker")
        if root.exists():
            return root
        tools = [] if target == "psd" else ["/bin/sh"]
        gather = [DOCKERFILE.with_name("gather.sh"), root, program(root.name), program("psctl")]
        subprocess.run([*map(str, gather), *tools], check=True, umask=0o022)
        if tools:
            shutil.copy(program("libworker/libworker.so.0"), root / "lib")
        (root / "proc").mkdir()
        return root

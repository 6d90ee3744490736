"""Where things are. PSD_BUILD names the build folder if it is not build/."""

import atexit
import os
import shutil
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("PSD_BUILD", ROOT / "build")).resolve()
SHAPES = ROOT / "tests/shapes"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

_PROGRAMS = {
    "psd": "psd/psd",
    "psctl": "psd/psctl",
    "psrun": "psd/psrun",
    "worker": "trainer/worker",
}

# For this process and its children, the Python package is the checkout's and uses this build.
os.environ["LIBWORKER_LIBRARY"] = str(BUILD / "libworker/libworker.so")
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "libworker/python"), str(ROOT / "tests")])

# deploy/setup.sh has fetched the pretrained models.
_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HUB_CACHE", str(_cache / "psd/models"))
os.environ["HF_HUB_OFFLINE"] = "1"

# The secret and the default checkpoints stay out of the real home folder. Children share these.
if "PSD_TEST_HOME" not in os.environ:
    _home = os.environ["PSD_TEST_HOME"] = tempfile.mkdtemp(prefix="psd-home-")
    atexit.register(shutil.rmtree, _home, ignore_errors=True)
    os.environ["XDG_CONFIG_HOME"] = f"{_home}/config"
    os.environ["XDG_STATE_HOME"] = f"{_home}/state"


def _declare_entry_points(folder: Path) -> None:
    """As installing the package does."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [
        f"[{group}]\n" + "".join(f"{key} = {at}\n" for key, at in each.items())
        for group, each in groups.items()
    ]
    (folder / "libworker-0.dist-info").mkdir(parents=True)
    (folder / "libworker-0.dist-info/METADATA").write_text("Name: libworker\nVersion: 0\n")
    (folder / "libworker-0.dist-info/entry_points.txt").write_text("".join(lines))


_installed = Path(os.environ["PSD_TEST_HOME"], "installed")
if not _installed.exists():
    _declare_entry_points(_installed)
os.environ["PYTHONPATH"] += f"{os.pathsep}{_installed}"


def program(name: str, build: Path = BUILD) -> Path:
    """psd, psctl, psrun, worker, or any path inside the build."""
    path = build / _PROGRAMS.get(name, name)
    if not path.exists():
        raise FileNotFoundError(f"{path} is not built; run tests/run.sh, or set PSD_BUILD")
    return path


def read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """A list such as those in SHAPES: a name and a shape like 16x3x3x3 on each line."""
    lines = (line.split() for line in path.read_text().splitlines())
    return {name: tuple(map(int, shape.split("x"))) for name, shape in lines}

"""The build backend that pip calls: meson-python, and then two steps on the wheel that it makes.

The package reaches its library through ctypes, so the wheel is tagged for every Python 3. Then
auditwheel copies in the shared libraries that it needs, under names of their own, and tags it with
the oldest glibc that can load it.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import mesonpy

build_sdist = mesonpy.build_sdist
get_requires_for_build_sdist = mesonpy.get_requires_for_build_sdist
get_requires_for_build_wheel = mesonpy.get_requires_for_build_wheel


def _run_module(name: str, *arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", name, *arguments], check=False).returncode != 0:
        sys.exit(
            f"{name} failed; see above. Without build isolation, first install all that "
            "[build-system] of pyproject.toml requires"
        )


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    with tempfile.TemporaryDirectory(dir=wheel_directory) as scratch:
        built = Path(scratch, mesonpy.build_wheel(scratch, config_settings, metadata_directory))
        _run_module("wheel", "tags", "--remove", "--python-tag=py3", "--abi-tag=none", built)
        (tagged,) = Path(scratch).glob("*.whl")
        _run_module("auditwheel", "repair", "--wheel-dir", Path(scratch, "repaired"), tagged)
        (repaired,) = Path(scratch, "repaired").glob("*.whl")
        return repaired.replace(Path(wheel_directory, repaired.name)).name


def build_editable(*_: object, **__: object) -> NoReturn:
    sys.exit(
        "an editable install would lack the library and the programs. Leave out -e, or put "
        "libworker/python on PYTHONPATH as docs/install.md shows"
    )

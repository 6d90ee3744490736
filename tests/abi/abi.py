#!/usr/bin/env python3
"""Compares libworker.h with the recorded ABI, or records it anew. Needs libabigail's tools.

The subject is a library with the real version script and an empty body for each function of the
header, so the dump holds nothing private and does not depend on how libworker was built. New
functions, types and constants are compatible, and so are members past the old end of a struct
that starts with its own size. Any other change is not.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

LIBWORKER = Path(__file__).resolve().parents[2] / "libworker"
RECORDED = LIBWORKER / "libworker.abi"


def stand_in(header: str) -> str:
    """The header with bodies. Functions take no enum and no macro, so each gets a variable."""
    source = re.sub(r"^(LW_API [^;]*);", r"\1 {}", header, flags=re.MULTILINE)
    for name in re.findall(r"^enum (lw_\w+) \{", header, re.MULTILINE):
        source += f"LW_API enum {name} {name}_values;\n"
    for name in re.findall(r"^#define (LW_\w+) \(?-?[\d.]+", header, re.MULTILINE):
        kind = f"enum {name.lower()} {{ {name}_THOUSANDTHS = (long)({name} * 1000) }}"
        source += f"LW_API {kind} {name.lower()}_value;\n"
    return source


def dump(header: Path, version_script: Path, folder: Path) -> Path:
    (folder / "libworker.c").write_text(stand_in(header.read_text()))
    build = ["cc", "-w", "-g", "-shared", "-fPIC", f"-Wl,--version-script={version_script}"]
    subprocess.run([*build, "libworker.c", "-o", "libworker.so"], cwd=folder, check=True)
    omit = ["architecture", "corpus-path", "comp-dir-path", "show-locs", "elf-needed"]
    flags = [*(f"--no-{what}" for what in omit), "--short-locs", "--type-id-style", "hash"]
    subprocess.run(["abidw", *flags, "--out-file", "new", "libworker.so"], cwd=folder, check=True)
    return folder / "new"


def cut_appended_members(path: Path) -> None:
    """Cuts each sized struct to its recorded size. A member in its old padding stays, and fails.

    libabigail's own rule for this, has_data_member_inserted_at, hides the struct's other changes.
    """
    sizes_bits = {
        struct.get("name"): int(struct.attrib["size-in-bits"])
        for struct in ElementTree.parse(RECORDED).iter("class-decl")
        if struct.find("data-member[1]/var-decl[@name='size']") is not None
    }
    tree = ElementTree.parse(path)
    for struct in tree.iter("class-decl"):
        size_bits = sizes_bits.get(struct.get("name"))
        for member in struct.findall("data-member"):
            if size_bits and int(member.attrib["layout-offset-in-bits"]) >= size_bits:
                struct.remove(member)
                struct.set("size-in-bits", str(size_bits))
    # libabigail knows its format by these first bytes and their quotes.
    path.write_text(ElementTree.tostring(tree.getroot(), encoding="unicode").replace('"', "'"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["check", "renew"])
    parser.add_argument("--header", type=Path, default=LIBWORKER / "libworker.h")
    parser.add_argument("--version-script", type=Path, default=LIBWORKER / "libworker.map")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        new = dump(arguments.header, arguments.version_script.resolve(), Path(folder))
        if arguments.action == "renew":
            RECORDED.write_bytes(new.read_bytes())
            return 0
        cut_appended_members(new)
        compare = [
            "abidiff",
            "--no-default-suppression",
            "--no-added-syms",
            str(RECORDED),
            str(new),
        ]
        if subprocess.run(compare, check=False).returncode == 0:
            return 0
    print(
        "libworker.h breaks programs that were built against libworker.abi. Undo the change, or "
        "raise the soversion in libworker/meson.build and run: tests/abi/abi.py renew",
        file=sys.stderr,
    )
    return 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except FileNotFoundError as error:
        sys.exit(f"{error}; deploy/setup.sh test installs the tools")

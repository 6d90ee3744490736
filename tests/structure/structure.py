#!/usr/bin/env python3
"""Checks the shape of the shipped C: no cycle between files, and each layer uses only those below.

A file uses another if it includes it, or if its object needs a symbol of the other's. x.c and x.h
count as one. Sources that the build does not compile are judged by their includes alone.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# What each part may use beside itself. A file belongs to the longest name that it starts with.
PROTO = ("proto/base/", "proto/")
CORE_OF_PSD = (
    *("psd/shard/", "psd/set/", "psd/job/", "psd/lane/"),
    *("psd/store/", "psd/optimizer/", "psd/table/"),
)
LAYERS = {
    "proto/base/": (),
    "proto/": ("proto/base/",),
    "proto/net/": PROTO,
    "psd/optimizer/": PROTO,
    "psd/table/": (*PROTO, "psd/optimizer/"),
    "psd/store/": (*PROTO, "psd/optimizer/", "psd/table/"),
    "psd/lane/": (*PROTO, "psd/optimizer/", "psd/table/"),
    "psd/job/": (*PROTO, "psd/optimizer/", "psd/table/", "psd/lane/", "psd/store/"),
    "psd/set/": (*PROTO, "psd/job/"),
    "psd/shard/": (*PROTO, *CORE_OF_PSD),
    "psd/": (*PROTO, "proto/net/", *CORE_OF_PSD),
    "libworker/libworker.": (),
    "libworker/core/": (*PROTO, "libworker/libworker."),
    "libworker/": (
        *(*PROTO, "proto/net/", *CORE_OF_PSD),
        *("psd/", "libworker/core/", "libworker/libworker."),
    ),
    "trainer/": ("proto/base/", "libworker/libworker."),
}
CORES = ("psd/shard/", "psd/set/", "psd/job/", "psd/lane/", "libworker/core/")

# All that a core may call outside the project: what only computes, allocates or locks.
PURE = re.compile(
    r"""(__)?(mem(cpy|move|set|cmp|chr)|str(n?len|n?cmp|n?cpy|n?dup|r?chr|str|c?spn|error)|stpcpy
             |v?(sn|as)printf|qsort(_r)?|bsearch|(m|c|re|aligned_)alloc|reallocarray|free
             |(sqrt|pow|exp|log|log2|ceil|floor|l{0,2}round|fmin|fmax|ldexp)f?)(_chk)?
        |pthread_mutex_\w+|protobuf_c_\w+
        |__(assert_fail|stack_chk_fail|errno_location|tls_get_addr|popcount\w+|u?(div|mod)ti3)
        |__(asan|ubsan|tsan|aarch64)_\w+|__cpu_model|_GLOBAL_OFFSET_TABLE_|abort""",
    re.VERBOSE,
)
INCLUDE = re.compile(r'^\s*#\s*include\s*["<](.+?)[">]', re.MULTILINE)

Uses = dict[str, dict[str, set[str]]]  # for a file, each file that it uses, and by what


def unit(path: Path) -> str:
    return f"{path.with_suffix('')}.[ch]"


def layer(name: str) -> str:
    return max((part for part in LAYERS if name.startswith(part)), key=len, default="")


def may_use(user: str, used: str) -> bool:
    return layer(used) in (layer(user), *LAYERS[layer(user)])


def includes(root: Path) -> Iterator[tuple[str, str, str]]:
    for top in sorted({part.partition("/")[0] for part in LAYERS}):
        for path in (root / top).rglob("*"):
            if path.suffix not in (".c", ".h", ".cu"):
                continue
            for name in INCLUDE.findall(path.read_text()):
                places = (folder / name for folder in (path.parent, root, root / "libworker"))
                if found := next((place for place in places if place.is_file()), None):
                    header = found.resolve().relative_to(root)
                    yield unit(path.relative_to(root)), unit(header), f"#include {header.name}"


def symbols(root: Path, build: Path) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
    """For each symbol the files that define it, and for each file the symbols that it needs."""
    objects = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["directory"], entry["file"]).resolve()
        home = build if source.is_relative_to(build) else root  # protoc writes into the build
        name = unit(source.relative_to(home))
        if layer(name) and not entry["output"].startswith("tests/"):
            objects[entry["output"]] = name
    command = ["nm", "--extern-only", "--portability", "--print-file-name", *objects]
    listing = subprocess.run(command, cwd=build, capture_output=True, text=True, check=True)
    definers, needs = defaultdict(set), defaultdict(set)
    for line in listing.stdout.splitlines():
        output, _, rest = line.partition(": ")
        symbol, kind = rest.split()[:2]
        if kind in "Uwv":
            needs[objects[output]].add(symbol)
        else:
            definers[symbol].add(objects[output])
    return definers, needs


def definer(user: str, symbol: str, candidates: set[str]) -> str:
    """Two programs may each have a function of one name. The nearest is the one that is linked."""
    if symbol.startswith("lw_") and not user.startswith("libworker/"):
        return unit(Path("libworker/libworker.h"))
    return max(
        sorted(candidates), key=lambda c: (may_use(user, c), len(os.path.commonpath([user, c])))
    )


def reachable(uses: Uses, start: str) -> dict[str, str]:
    """Each file that `start` leads to, nearest first, with the one before it on a shortest way."""
    before: dict[str, str] = {}
    queue = [start]
    for user in queue:
        fresh = sorted(uses[user].keys() - before.keys())
        before.update(dict.fromkeys(fresh, user))
        queue += fresh
    return before


def describe(uses: Uses, user: str, used: str) -> str:
    return f"{user} -> {used}: {', '.join(sorted(uses[user][used]))}"


def cycles(uses: Uses) -> Iterator[str]:
    """For each knot of files, the shortest cycle through each of them."""
    reach = {name: reachable(uses, name) for name in sorted(uses)}
    knots = {
        tuple(sorted(other for other in reach[name] if name in reach.get(other, ())))
        for name in reach
    }
    for knot in sorted(knots - {()}):
        edges: list[tuple[str, str]] = []
        for name in knot:
            way = [reach[name][name], name]
            while way[0] != name:
                way.insert(0, reach[name][way[0]])
            edges += itertools.pairwise(way)
        lines = [describe(uses, *edge) for edge in dict.fromkeys(edges)]
        yield "\n    ".join([f"a cycle of {len(knot)} files:", *lines])


def findings(root: Path, build: Path) -> list[str]:
    root, build = root.resolve(), build.resolve()
    definers, needs = symbols(root, build)
    edges = list(includes(root))
    impure = []
    for user, wanted in sorted(needs.items()):
        edges += [(user, definer(user, s, definers[s]), s) for s in wanted & definers.keys()]
        calls = sorted(s for s in wanted - definers.keys() if not PURE.fullmatch(s))
        if calls and layer(user) in CORES:
            impure.append(f"a core calls what is not known to be pure: {user}: {', '.join(calls)}")
    uses: Uses = defaultdict(lambda: defaultdict(set))
    for user, used, reason in edges:
        if user != used:
            uses[user][used].add(reason)
    upwards = [
        f"{layer(user)} may not use {layer(used) or used}: {describe(uses, user, used)}"
        for user in sorted(uses)
        for used in sorted(uses[user])
        if not may_use(user, used)
    ]
    return [*cycles(uses), *upwards, *impure]


def main() -> int:
    root = Path(__file__).resolve().parents[2]
    parser = argparse.ArgumentParser(description=__doc__)
    default = os.environ.get("PSD_BUILD", root / "build")
    parser.add_argument("build", nargs="?", type=Path, default=default, help="a finished build")
    build = parser.parse_args().build
    try:
        found = findings(root, build)
    except (FileNotFoundError, subprocess.CalledProcessError):
        sys.exit(f"cannot read the objects of {build}; finish that build, or name another")
    print("\n".join(found) or "no cycles, and the layers hold")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())

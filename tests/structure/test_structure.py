"""The shipped C against the rules of structure.py, and that check against tiny trees."""

import json
import subprocess

import pytest

from harness import BUILD, ROOT
from structure.structure import findings

SOUND = {
    "proto/base/log.h": "void say(void);",
    "proto/base/log.c": '#include "log.h"\nvoid say(void) {}',
    "psd/lane/lane.h": "void add(char *sum);",
    "psd/lane/lane.c": '#include "lane.h"\nvoid add(char *sum) { say(); free(sum); }',
    "psd/job/job.h": '#include "psd/lane/lane.h"',
    "psd/job/job.c": '#include "job.h"\nvoid step(void) { add(0); }',
    "psd/server.c": "void serve(void) { step(); close(0); }",
    "libworker/libworker.h": "void lw_join(void);",
    "libworker/api.c": "void lw_join(void) { serve(); }",
    "trainer/train.c": "#include <libworker.h>\nvoid train(void) { lw_join(); step(); }",
    "trainer/step.c": "void step(void) { say(); }",
}

BROKEN = {
    "a cycle of includes": (
        {
            "psd/job/queue.h": '#pragma once\n#include "job.h"',
            "psd/job/job.h": '#include "queue.h"',
        },
        "a cycle of 2 files:",
        "psd/job/job.[ch] -> psd/job/queue.[ch]: #include queue.h",
    ),
    "a cycle of calls": (
        {
            "psd/job/a.c": "void a(void) { b(); }",
            "psd/job/b.c": "void b(void) { c(); }",
            "psd/job/c.c": "void c(void) { a(); step(); }",
        },
        "a cycle of 3 files:",
        "psd/job/c.[ch] -> psd/job/a.[ch]: a",
    ),
    "a call one way, and an include back": (
        {
            "psd/job/a.c": "void a(void) { step(); }",
            "psd/job/a.h": "",
            "psd/job/job.h": '#include "a.h"',
        },
        "a cycle of 2 files:",
        "psd/job/a.[ch] -> psd/job/job.[ch]: step",
    ),
    "a call upwards": (
        {"psd/lane/slot.c": "void slot(void) { serve(); }"},
        "psd/lane/ may not use psd/:",
        "psd/lane/slot.[ch] -> psd/server.[ch]: serve",
    ),
    "an include upwards": (
        {"proto/wire.h": '#include "../psd/lane/lane.h"'},
        "proto/ may not use psd/lane/:",
        "#include lane.h",
    ),
    "a trainer that goes around the library": (
        {"trainer/sly.c": "void sly(void) { serve(); }"},
        "trainer/ may not use psd/:",
        ": serve",
    ),
    "a core with a clock and a socket": (
        {"libworker/core/client.c": "void tick(void) { clock_gettime(0, 0); uv_write(); }"},
        "libworker/core/client.[ch]",
        ": clock_gettime, uv_write",
    ),
}


def check(root, files):
    sources = [name for name in files if name.endswith(".c")]
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    build = root / "build"
    build.mkdir()
    entries = [
        {
            "directory": str(build),
            "file": f"../{name}",
            "output": f"{name.rpartition('/')[2][:-2]}.o",
        }
        for name in sources
    ]
    (build / "compile_commands.json").write_text(json.dumps(entries))
    flags = ("-c", "-w", "-std=gnu89", "-fno-builtin", "-I..", "-I../libworker")
    subprocess.run(["cc", *flags, *(entry["file"] for entry in entries)], cwd=build, check=True)
    return findings(root, build)


def test_the_shipped_code_has_no_cycle_and_keeps_to_its_layers():
    if found := findings(ROOT, BUILD):
        pytest.fail("\n".join(found), pytrace=False)


def test_a_sound_tree_passes(tmp_path):
    assert check(tmp_path, SOUND) == []


@pytest.mark.parametrize(("change", "what", "why"), BROKEN.values(), ids=BROKEN)
def test_a_broken_rule_is_named_with_its_cause(tmp_path, change, what, why):
    (finding,) = check(tmp_path, SOUND | change)
    assert what in finding and why in finding

"""Adds up meson's testlog.json files and pytest's JUnit files into the last line of a test run."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

Case = tuple[str, str]  # its outcome and its name

CMOCKA_OUTCOMES = {"OK": "passed", "FAILED": "failed", "SKIPPED": "skipped"}
CMOCKA_CASE = re.compile(r"^\[ +(OK|FAILED|SKIPPED) +\] (\S+)$", re.MULTILINE)
MESON_OUTCOMES = {"OK": "passed", "EXPECTEDFAIL": "passed", "SKIP": "skipped"}


def meson_cases(path: Path) -> Iterator[Case]:
    """A cmocka program counts once for each of its cases."""
    for line in path.read_text().splitlines():
        test = json.loads(line)
        outcome = MESON_OUTCOMES.get(test["result"], "failed")
        found = dict.fromkeys(CMOCKA_CASE.findall(test["stdout"]))
        cases = [(CMOCKA_OUTCOMES[word], f"{test['name']}: {name}") for word, name in found]
        yield from cases
        if not cases or (outcome == "failed" and all(case[0] != "failed" for case in cases)):
            yield outcome, test["name"]


def pytest_cases(path: Path) -> Iterator[Case]:
    for case in ElementTree.parse(path).iter("testcase"):
        tags = {child.tag for child in case}
        name = f"{case.get('classname')}.{case.get('name')}"
        if tags & {"failure", "error"}:
            yield "failed", name
        else:
            yield "skipped" if "skipped" in tags else "passed", name


def main() -> int:
    cases: list[Case] = []
    for path in map(Path, sys.argv[1:]):
        read = meson_cases if path.suffix == ".json" else pytest_cases
        found = list(read(path)) if path.exists() else []
        cases += found or [("failed", f"{path} holds no results")]
    for outcome, name in sorted(set(cases), reverse=True):
        if outcome != "passed":
            print(f"{outcome}: {name}")
    count = Counter(outcome for outcome, _ in cases)
    print(f"{count['passed']} passed, {count['failed']} failed, {count['skipped']} skipped")
    return 1 if count["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())

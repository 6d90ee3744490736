"""Adds up meson's testlog.json files and pytest's JUnit files into the last line of a test run."""

import argparse
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

CMOCKA_OUTCOMES = {"OK": "passed", "FAILED": "failed", "SKIPPED": "skipped"}
CMOCKA_CASE = re.compile(r"^\[ RUN +\] (\S+)\n(.*?)^\[ +(OK|FAILED|SKIPPED) +\] \1$", re.M | re.S)
MESON_OUTCOMES = {"OK": "passed", "EXPECTEDFAIL": "passed", "SKIP": "skipped"}


class Case(NamedTuple):
    outcome: str
    name: str
    reason: str = ""  # of a skip: the last line that the case printed, or pytest's message


def case(outcome: str, name: str, output: str) -> Case:
    return Case(outcome, name, output.strip().rpartition("\n")[2] if outcome == "skipped" else "")


def meson_cases(path: Path) -> Iterator[Case]:
    """A cmocka program counts once for each of its cases."""
    for line in path.read_text().splitlines():
        test = json.loads(line)
        outcome = MESON_OUTCOMES.get(test["result"], "failed")
        cases = [
            case(CMOCKA_OUTCOMES[word], f"{test['name']}: {name}", output)
            for name, output, word in CMOCKA_CASE.findall(test["stdout"])
        ]
        yield from cases
        if not cases or (outcome != "passed" and all(c.outcome != outcome for c in cases)):
            yield case(outcome, test["name"], test["stdout"])


def pytest_cases(path: Path) -> Iterator[Case]:
    for test in ElementTree.parse(path).iter("testcase"):
        name = f"{test.get('classname')}.{test.get('name')}"
        if {child.tag for child in test} & {"failure", "error"}:
            yield Case("failed", name)
        elif (skip := test.find("skipped")) is not None:
            yield case("skipped", name, skip.get("message", ""))
        else:
            yield Case("passed", name)


def is_expected(reason: str) -> bool:
    """Whether a skip is for want of hardware, and the kernel too says that there is none."""
    if reason == "needs a GPU":
        return not any(Path("/dev").glob("nvidia[0-9]*"))
    if lacked := re.fullmatch(r"this processor lacks (avx\w*|x86_64)", reason):
        features = [os.uname().machine, *Path("/proc/cpuinfo").read_text().split()]
        return not any(feature.startswith(lacked[1]) for feature in features)
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument(
        "--strict-skips", action="store_true", help="fail a skip that is not for want of hardware"
    )
    arguments = parser.parse_args()
    cases: list[Case] = []
    for path in arguments.results:
        read = meson_cases if path.suffix == ".json" else pytest_cases
        found = list(read(path)) if path.exists() else []
        cases += found or [Case("failed", f"{path} holds no results")]
    for index, (outcome, name, reason) in enumerate(cases):
        if arguments.strict_skips and outcome == "skipped" and not is_expected(reason):
            cases[index] = Case("failed", name, f"an unexpected skip: {reason}")
    for outcome, name, reason in sorted(set(cases), reverse=True):
        if outcome != "passed":
            print(f"{outcome}: {name}" + (f" ({reason})" if reason else ""))
    count = Counter(outcome for outcome, _, _ in cases)
    print(f"{count['passed']} passed, {count['failed']} failed, {count['skipped']} skipped")
    return 1 if count["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())

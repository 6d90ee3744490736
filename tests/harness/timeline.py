"""Reads a file that --trace wrote, and checks what every viewer needs of it."""

import collections
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Slice:
    process: str
    track: str
    name: str
    begin_us: int
    end_us: int
    args: dict[str, int]


class Timeline:
    def __init__(self, path: Path) -> None:
        self.events: list[dict[str, Any]] = json.loads(path.read_bytes().decode())["traceEvents"]
        self.processes = {e["pid"]: e["args"]["name"] for e in self.metadata("process_name")}
        tracks = {(e["pid"], e["tid"]): e["args"]["name"] for e in self.metadata("thread_name")}
        rows: dict[tuple[int, int], list[Slice]] = collections.defaultdict(list)
        for event in self.events:
            if event["ph"] == "X":
                row = event["pid"], event["tid"]
                names = self.processes[row[0]], tracks[row], event["name"]
                end_us = event["ts"] + event["dur"]
                rows[row].append(Slice(*names, event["ts"], end_us, event.get("args", {})))
        self.slices = [each for row in rows.values() for each in _nested(row)]

    def metadata(self, name: str) -> list[dict[str, Any]]:
        return [event for event in self.events if event["ph"] == "M" and event["name"] == name]

    def find(self, track: str, name: str = ".*", process: str = "", **args: int) -> list[Slice]:
        """Patterns for a whole track and name, and the start of a process; in the order of time."""
        found = (
            each
            for each in self.slices
            if re.fullmatch(track, each.track)
            and re.fullmatch(name, each.name, re.DOTALL)
            and re.match(process, each.process)
            and args.items() <= each.args.items()
        )
        return sorted(found, key=lambda each: each.begin_us)


def _nested(row: list[Slice]) -> list[Slice]:
    row.sort(key=lambda each: (each.begin_us, -each.end_us))
    open_ends: list[int] = []
    for each in row:
        while open_ends and open_ends[-1] <= each.begin_us:
            open_ends.pop()
        assert 0 <= each.begin_us <= each.end_us, each
        assert not open_ends or each.end_us <= open_ends[-1], f"{each} overlaps another in part"
        open_ends.append(each.end_us)
    return row

"""Reads what a program prints for --help, in the layout of proto/base/flags.c."""

import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Item:
    """A flag or a command."""

    name: str
    value: str  # such as FILE, DIR... or sync|async. Empty if it takes none
    text: str
    choices: list[str] = field(default_factory=list)

    @property
    def takes(self) -> str:
        """What to offer for its value: "words", "files", "folders", "nothing", or "" for none."""
        kinds = {"": "", "FILE": "files", "PATH": "files", "DIR": "folders"}
        return "words" if self.choices else kinds.get(self.value.removesuffix("..."), "nothing")

    @property
    def repeats(self) -> bool:
        return self.value.endswith("...")


@dataclass
class Section:
    heading: str  # empty for a paragraph of the summary
    lines: list[str]
    items: list[Item]


@dataclass
class Page:
    name: str
    usage: str
    sections: list[Section]

    @property
    def flags(self) -> list[Item]:
        return [item for part in self.sections for item in part.items if item.name[0] == "-"]

    @property
    def commands(self) -> list[Item]:
        return [item for part in self.sections for item in part.items if item.name[0] != "-"]

    @property
    def runs_a_program(self) -> bool:
        return "PROGRAM" in self.usage


def _output(program: Path, flag: str) -> str:
    environment = {name: text for name, text in os.environ.items() if not name.startswith("PSD_")}
    return subprocess.check_output([program.resolve(), flag], env=environment, text=True)


def _items(lines: list[str]) -> list[Item]:
    items: list[Item] = []
    for line in lines:
        if row := re.fullmatch(r"  (\S+)(?: (\S+))?(?:  +(.*))?", line):
            name, value, text = row.groups("")
            items.append(Item(name, value, text, value.split("|") if "|" in value else []))
        elif items and line.startswith("    "):
            items[-1].text = f"{items[-1].text} {line.strip()}".strip()
        else:
            raise ValueError(f"this line of --help is neither a flag nor a command: {line!r}")
    return items


def _section(paragraph: str) -> Section:
    first, *rest = paragraph.splitlines()
    if not first.endswith(":") or not rest or not rest[0].startswith("  "):
        return Section("", [first, *rest], [])
    has_items = first == "Commands:" or re.match(r"  --[\w-]+( \S+)?(  |$)", rest[0])
    return Section(first[:-1], [line[2:] for line in rest], _items(rest) if has_items else [])


def read(program: Path) -> Page:
    usage, *paragraphs = _output(program, "--help").split("\n\n")
    _, name, words = usage.split(" ", 2)
    page = Page(name, words, [_section(paragraph) for paragraph in paragraphs])

    # The choices of --model are the first column of --list-models.
    flags = {flag.name: flag for flag in page.flags}
    for flag in flags.values():
        if (lister := f"--list-{flag.name[2:]}s") in flags:
            flag.choices = [row.split()[0] for row in _output(program, lister).splitlines()[1:]]
    return page

"""Writes the man page and completions of a program, or the man page of libworker.h, for meson.

Usage: generate.py PROGRAM|HEADER FOLDER VERSION PAGE...
"""

import sys
from pathlib import Path

import completion
import help_page
import roff


def generate(source: Path, version: str, pages: list[str]) -> dict[str, str]:
    if source.suffix == ".h":
        return {"libworker.3": roff.library_page(source.read_text("utf-8"), version, pages)}
    page = help_page.read(source)
    return {
        f"{page.name}.1": roff.program_page(page, version, pages),
        f"{page.name}.bash": completion.bash(page),
        f"_{page.name}": completion.zsh(page),
        f"{page.name}.fish": completion.fish(page),
    }


if __name__ == "__main__":
    for name, text in generate(Path(sys.argv[1]), sys.argv[3], sys.argv[4:]).items():
        Path(sys.argv[2], name).write_text(text, "utf-8")

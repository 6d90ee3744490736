"""Man pages: a program's from its --help, and the library's from its header."""

import os
import re
import textwrap
import time

from help_page import Item, Page, Section

EXIT_STATUS = "0 for success, 1 for a failure, and 2 for wrong usage."


def _escape(line: str) -> str:
    for plain, escaped in (("\\", r"\e"), ("-", r"\-"), ("'", r"\(aq"), ("`", r"\(ga")):
        line = line.replace(plain, escaped)
    return rf"\&{line}" if line.startswith(".") else line


def _prose(text: str) -> list[str]:
    lines = textwrap.wrap(
        " ".join(text.split()), 64, break_on_hyphens=False, break_long_words=False
    )
    return [re.sub(r"\\-\\-(\w|\\-)+|\blw_\w+(?=\()", r"\\fB\g<0>\\fR", _escape(x)) for x in lines]


def _verbatim(lines: list[str]) -> list[str]:
    return [".EX", *map(_escape, lines), ".EE"]


def _item(item: Item) -> list[str]:
    value = rf" \fI{_escape(item.value)}\fR".replace("|", r"|\:") if item.value else ""
    listed = item.choices and "|" not in item.value
    choices = f". One of: {', '.join(item.choices)}" if listed else ""
    return [".TP", rf"\fB{_escape(item.name)}\fR{value}", *_prose(item.text + choices)]


def _body(section: Section) -> list[str]:
    if section.items:
        return [line for item in section.items for line in _item(item)]
    if section.heading == "Examples" or any("  " in line for line in section.lines):
        return _verbatim(section.lines)
    return _prose(" ".join(section.lines))


def _page(title: str, purpose: str, version: str, body: list[str], pages: list[str]) -> str:
    """`title` and `pages` are file names, such as psd.1."""
    name, number = title.split(".")
    now = int(os.environ.get("SOURCE_DATE_EPOCH") or time.time())
    date = time.strftime("%Y-%m-%d", time.gmtime(now))
    others = sorted(page.split(".")[::-1] for page in pages if page != title)
    lines = [
        f'.TH {name.upper()} {number} {date} "psd {version}" "psd manual"',
        *(".nr HY 0", ".nh", ".ad l", ".SH NAME", rf"{name} \- {_escape(purpose)}"),
        *body,
        ".SH SEE ALSO",
        ",\n".join(f".BR {other} ({section})" for section, other in others),
    ]
    # A heading begins a paragraph by itself.
    return re.sub(r"^(\.S[HS] .*\n)\.PP\n", r"\1", "\n".join(lines) + "\n", flags=re.MULTILINE)


def program_page(page: Page, version: str, pages: list[str]) -> str:
    body = [".SH SYNOPSIS", f".B {page.name}", _escape(page.usage), ".SH DESCRIPTION"]
    for section in page.sections:
        if section.items and section.items[0] in page.flags:
            body += [".SH OPTIONS"] if section.items[0] is page.flags[0] else []
            body += [f".SS {section.heading}"] if section.heading != "Flags" else []
        elif section.heading:
            body += [f".SH {section.heading.upper()}"]
        else:
            body += [".PP"]
        body += _body(section)
    if not page.runs_a_program:
        body += [".SH EXIT STATUS", EXIT_STATUS]
    sentence = re.split(r"[.:](?: |$)", " ".join(page.sections[0].lines))[0]
    return _page(f"{page.name}.1", sentence[0].lower() + sentence[1:], version, body, pages)


def _comment(text: str) -> list[str]:
    """The paragraphs of a C comment. Indented ones stay as they are."""
    lines = []
    for paragraph in re.sub(r"^ \* ?", "", text, flags=re.MULTILINE).split("\n\n"):
        indented = paragraph.startswith("  ")
        lines += [".PP", *(_verbatim(paragraph.splitlines()) if indented else _prose(paragraph))]
    return lines


def library_page(header: str, version: str, pages: list[str]) -> str:
    top = re.match(r"/\* libworker: (.*?)\.\n \*\n(.*?) \*/", header, re.DOTALL)
    if not top:
        raise ValueError("the header must begin with a comment like 'libworker: its purpose.'")
    usage = ["#include <libworker.h>", "cc program.c $(pkg-config --cflags --libs libworker)"]
    body = [".SH SYNOPSIS", *_verbatim(usage), ".SH DESCRIPTION", *_comment(top[2])]

    comment = r"/\* ((?:(?!\*/).)*) \*/\n"
    body += [".SH FUNCTIONS"]
    for text, group in re.findall(rf"^(?:{comment})?((?:LW_API [^;]*;\n)+)", header, re.S | re.M):
        for declaration in group.replace("LW_API ", "").split(";")[:-1]:
            body += [".PP", rf"\fB{_escape(' '.join(declaration.split()))};\fR"]
        body += [".RS", *_comment(text)[1:], ".RE"] if text else []

    body += [".SH TYPES AND CONSTANTS"]
    braces = r"(?:typedef struct|enum) \w+ \{.*?^\}[^;]*;"
    types = rf"^(?:{comment})?({braces}|typedef [^{{;]*;|#define LW_\w+ \([^\n]*)"
    for text, definition in re.findall(types, header, re.S | re.M):
        body += [*(_comment(text) if text else []), ".PP", *_verbatim(definition.splitlines())]
    return _page("libworker.3", top[1], version, body, pages)

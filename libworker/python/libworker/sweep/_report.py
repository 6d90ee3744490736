"""The files of a report, on one sweep or on several side by side."""

import base64
import html
import importlib.util
import shlex
from collections.abc import Sequence
from pathlib import Path

from libworker.sweep import _tables
from libworker.sweep._figures import AXES, EMULATED, counted, describe, points_of, series_along
from libworker.sweep._run import log_name
from libworker.sweep._store import Sweep, write_file
from libworker.sweep._tables import Table

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em;
       color: #1a1a1a; background: white; overflow-wrap: break-word }
h2 { margin-top: 1.8em } img { width: 100% } .wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .25em .8em; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
.n { text-align: right; white-space: nowrap }
"""


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def _facts(sweep: Sweep) -> dict[str, str]:
    setup, points = sweep.setup, points_of(sweep)
    runs = [run for point in points for run in point.good]
    facts = {
        "command": shlex.join(setup.command),
        "launcher": shlex.join(setup.launcher) or f"psrun alone, on {setup.machine}",
        "hosts": ", ".join(map(str, sorted({run.hosts for run in runs} - {0}))),
        "shards": "in tasks of their own" if setup.apart else "beside the workers",
        "variables": shlex.join(f"{name}={value}" for name, value in setup.environment.items()),
        "timed steps": f"{setup.steps} for each worker" if setup.steps else "",
        "runs": f"the median of {sweep.grid.repeats}" if sweep.grid.repeats > 1 else "1 a cell",
        "baseline": counted(min(sweep.grid.workers), "worker"),
        "cells with a result": f"{sum(bool(point.good) for point in points)} of {len(points)}",
    }
    for name in ("Model", "Dataset", "Devices"):
        lines = (run.header[name] for run in runs if name in run.header)
        values = dict.fromkeys(line.partition("; no GPU is used")[0] for line in lines)
        facts[name.lower()] = " / ".join(values)
    return facts


def _closing_tables(sweeps: Sequence[Sweep]) -> list[Table]:
    facts = [_facts(sweep) for sweep in sweeps]
    rows = [[name, *(one[name] for one in facts)] for name in facts[0]]
    heads = ["", *(sweep.label for sweep in sweeps)]
    setup = Table("What was run", heads, [row for row in rows if any(row[1:])], len(heads))
    failures = {
        (sweep.label, describe(run.job), run.failure, log_name(run.job, run.repeat))
        for sweep in sweeps
        for point in points_of(sweep)
        for run in point.failed
    }
    failed = Table("Failed runs", ["sweep", "cell", "why", "log"], sorted(map(list, failures)), 4)
    return [failed, setup] if failures else [setup]


def _preface(sweeps: Sequence[Sweep]) -> list[str]:
    lines = [
        "Throughput is that of the whole job. Speed-up counts from the best cell with the fewest "
        "workers and the same mode and batch size. Efficiency is speed-up over the factor by "
        "which the workers grew."
    ]
    if any(point.emulated for sweep in sweeps for point in points_of(sweep)):
        lines.append(f"With {EMULATED}, a device takes a real one's time and computes nothing.")
    runs = (run for sweep in sweeps for point in points_of(sweep) for run in point.good)
    if any(0 < run.hosts < run.job.workers for run in runs):
        lines.append("On one machine, workers share its processors and GPUs.")
    if any(sweep.setup.command != sweeps[0].setup.command for sweep in sweeps):
        lines.append("These sweeps ran different commands.")
    return lines


def write(sweeps: Sequence[Sweep], folder: Path) -> str:
    """Returns the Markdown."""
    title = _tables.plain(" against ".join(sweep.label for sweep in sweeps))
    preface = " ".join(_preface(sweeps))
    markdown = [f"# {_tables.escape_markdown(title)}\n", f"{preface}\n"]
    page = [
        "<!doctype html><html lang=en><meta charset=utf-8>",
        '<meta name=viewport content="width=device-width, initial-scale=1">',
        f"<title>{html.escape(title)}</title><style>{_STYLE}</style>",
        f"<h1>{html.escape(title)}</h1><p>{html.escape(preface)}</p>",
    ]

    def add(table: Table, svg: str = "") -> None:
        markdown.append(_tables.as_markdown(table))
        page.append(f"<h2>{html.escape(table.title)}</h2>")
        if svg:
            source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
            page.append(f'<img alt="A plot of the table below" src="{source}">')
        page.append(_tables.as_html(table))

    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / "results.csv", _tables.as_csv(_tables.every_cell(sweeps)))
    for axis, name in AXES.items():
        stem, svg = folder / f"by-{name.replace(' ', '-')}", ""
        for suffix in (".csv", ".svg"):  # of an earlier grid
            stem.with_suffix(suffix).unlink(missing_ok=True)
        if not (series := series_along(axis, sweeps)):
            continue
        table = _tables.pivot(axis, series, sweeps)
        write_file(stem.with_suffix(".csv"), _tables.as_csv(table))
        if can_plot():
            from libworker.sweep._plots import plot

            write_file(stem.with_suffix(".svg"), svg := plot(axis, series, sweeps))
        add(table, svg)
    for table in _closing_tables(sweeps):
        add(table)
    write_file(folder / "report.html", "\n".join([*page, "</html>", ""]))
    write_file(folder / "report.md", text := "\n".join(markdown))
    return text

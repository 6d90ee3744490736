"""Tables, and their forms as Markdown, CSV and HTML. Every text in them stays text."""

import csv
import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from libworker.sweep._figures import EMULATED, Point, Series, points_of, title_of
from libworker.sweep._store import Sweep


@dataclass
class Table:
    title: str
    heads: list[str]
    rows: list[list[str]]
    text_columns: int  # the rest hold numbers


def _number(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def _rate(point: Point | None) -> str:
    if point and point.failed and not point.good:
        return "failed"
    return _number(point.samples_per_s if point else None, 2)


def _ratio(point: Point | None, first: Point | None) -> str:
    if point and first and point.samples_per_s and first.samples_per_s:
        return _number(point.samples_per_s / first.samples_per_s, 2)
    return ""


def pivot(axis: str, series: Sequence[Series], sweeps: Sequence[Sweep]) -> Table:
    """A column for each value of the axis. Later sweeps are also set against the first."""
    values = sorted({value for one in series for value in one.points})
    firsts = {one.settings: one for one in series if one.sweep is sweeps[0]}
    rows = []
    for one in series:
        points = [one.points.get(value) for value in values]
        figures = [("samples/s", one.emulated, [_rate(point) for point in points])]
        if axis == "workers":
            figures += [
                ("speed-up", one.emulated, [_number(x.speed_up if x else None, 2) for x in points]),
                (
                    "efficiency",
                    one.emulated,
                    [_number(x.efficiency if x else None, 3) for x in points],
                ),
            ]
        if (first := firsts.get(one.settings, one)) is not one:
            ratios = [_ratio(one.points.get(value), first.points.get(value)) for value in values]
            figures.append(
                (f"ratio to {first.sweep.label}", one.emulated or first.emulated, ratios)
            )
        names = [one.settings, one.sweep.label] if len(sweeps) > 1 else [one.settings]
        for name, emulated, numbers in figures:
            rows.append([*names, f"{name}, {EMULATED}" if emulated else name, *numbers])
    heads = ["settings", "sweep", "figure"] if len(sweeps) > 1 else ["settings", "figure"]
    noun = {"batch_size": "batch {}", "workers": "{} worker{}", "shards": "{} shard{}"}[axis]
    columns = [noun.format(value, "s" * (value != 1)) for value in values]
    return Table(title_of(axis, series), heads + columns, rows, len(heads))


def every_cell(sweeps: Sequence[Sweep]) -> Table:
    heads = "sweep mode batch_size workers shards hosts compute runs samples_per_s lowest highest"
    rows = []
    for sweep in sweeps:
        for point in {point.cell.job: point for point in points_of(sweep)}.values():
            job, rates = point.cell.job, [run.samples_per_s for run in point.good]
            hosts = max((run.hosts for run in point.good), default=0)
            compute = "" if not point.good else "emulated" if point.emulated else "real"
            settings = (job.mode, job.batch_size, job.workers, job.shards, hosts, compute)
            speeds = (point.samples_per_s, min(rates, default=None), max(rates, default=None))
            rows.append(
                [
                    sweep.label,
                    *(str(value or "") for value in settings),
                    str(len(rates)),
                    *(_number(speed, 2) for speed in speeds),
                    _number(point.speed_up, 2),
                    _number(point.efficiency, 3),
                    point.good[0].bounded_by if point.good else "",
                    point.failed[0].failure if point.failed else "",
                ]
            )
    return Table(
        "Every cell", [*heads.split(), "speed_up", "efficiency", "bounded_by", "failure"], rows, 2
    )


def plain(text: str) -> str:
    """On one line, without control characters or bytes that were no UTF-8."""
    return "".join(x if x.isprintable() else " " if x.isspace() else "?" for x in text)


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", plain(text))


def as_markdown(table: Table) -> str:
    numbers = len(table.heads) - table.text_columns
    lines = [f"| {' | '.join(map(escape_markdown, row))} |" for row in (table.heads, *table.rows)]
    lines.insert(1, f"|{'---|' * table.text_columns}{'---:|' * numbers}")
    return "\n".join([f"## {escape_markdown(table.title)}", "", *lines, ""])


def as_csv(table: Table) -> str:
    """A spreadsheet would run a field that starts like a formula."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [re.sub(r"^(?=\s*[=+\-@])", "'", plain(field)) for field in row]
        for row in (table.heads, *table.rows)
    )
    return text.getvalue()


def as_html(table: Table) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        kinds = ("" if index < table.text_columns else " class=n" for index in range(len(row)))
        fields = zip(kinds, (html.escape(plain(text)) for text in row), strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{text}</{tag}>' for kind, text in fields)}</tr>"

    rows = [line("th", table.heads), *(line("td", row) for row in table.rows)]
    return "\n".join(["<div class=wide><table>", *rows, "</table></div>"])

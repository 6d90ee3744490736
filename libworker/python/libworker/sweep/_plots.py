"""The plots, as SVG. Only this module needs matplotlib."""

import io
import math
import warnings
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator, PercentFormatter

from libworker.sweep._figures import AXES, EMULATED, Series, title_of
from libworker.sweep._store import Sweep
from libworker.sweep._tables import plain

_MARKERS = "osD^v"
_DASHES = ("-", "--", "-.")
_LABEL_LETTERS = 40


def _draw(
    axes: Axes, series: Sequence[Series], sweeps: Sequence[Sweep], figure: str
) -> list[Line2D]:
    """Equal settings have one colour, and each sweep its own dashes. A failure leaves a gap."""
    settings = list(dict.fromkeys(one.settings for one in series))
    lines = []
    for one in series:
        values, kind = sorted(one.points), settings.index(one.settings)
        sweep = [sweep is one.sweep for sweep in sweeps].index(True)
        lines += axes.plot(
            values,
            [getattr(one.points[value], figure) or math.nan for value in values],
            color=f"C{kind % 10}",
            marker=_MARKERS[(kind + kind // 10) % len(_MARKERS)],
            markerfacecolor="white" if sweep else None,
            linestyle=_DASHES[sweep % len(_DASHES)],
        )
    return lines


def _draw_ideal(axes: Axes, series: Sequence[Series]) -> list[Line2D]:
    ideals = {
        round(point.samples_per_s / point.efficiency / workers, 6)
        for one in series
        for workers, point in one.points.items()
        if point.samples_per_s and point.efficiency
    }
    ends = sorted({workers for one in series for workers in one.points})
    if not ideals or max(ideals) > 1.05 * min(ideals):
        return []
    return list(axes.plot(ends, [max(ideals) * x for x in ends], ":", color="grey", zorder=1))


def _name(one: Series, compared: bool) -> str:
    label = plain(one.sweep.label)
    label = label if len(label) <= _LABEL_LETTERS else f"{label[:_LABEL_LETTERS]}..."
    return one.settings + (f": {label}{f' ({EMULATED})' * one.emulated}" if compared else "")


def _figure(axis: str, series: Sequence[Series], sweeps: Sequence[Sweep]) -> Figure:
    compared = len(sweeps) > 1
    figure = Figure(figsize=(9, 3.7 + 0.11 * len(series)), layout="constrained")
    title = title_of(axis, series)
    figure.suptitle(title if compared else f"{plain(sweeps[0].label)}\n{title}", wrap=True)
    panels = list(figure.subplots(1, 2 if axis == "workers" else 1, squeeze=False)[0])
    lines = _draw(panels[0], series, sweeps, "samples_per_s")
    names = [_name(one, compared) for one in series]
    panels[0].set_ylabel("samples/s")
    if axis == "workers":
        ideal = _draw_ideal(panels[0], series)
        lines, names = lines + ideal, names + ["linear"] * len(ideal)
        _draw(panels[1], series, sweeps, "efficiency")
        panels[1].axhline(1, linestyle=":", color="grey", zorder=1)
        panels[1].set_ylabel("efficiency")
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    values = sorted({value for one in series for value in one.points})
    for panel in panels:
        if values[-1] > 16 * values[0] > 0:
            panel.set_xscale("log")
            panel.xaxis.set_minor_locator(NullLocator())
        panel.set_xticks(values, [str(value) for value in values])
        panel.set_xlabel(AXES[axis])
        panel.set_ylim(0, 1.05 * panel.get_ylim()[1])
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    columns = 3 if max(map(len, names)) < 28 else 2 if max(map(len, names)) < 48 else 1
    figure.legend(lines, names, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def plot(axis: str, series: Sequence[Series], sweeps: Sequence[Sweep]) -> str:
    style = {
        "svg.fonttype": "none",
        "svg.hashsalt": "pssweep",
        "text.parse_math": False,
        "text.usetex": False,
    }
    text = io.StringIO()
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the reader's fonts draw the text
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        _figure(axis, series, sweeps).savefig(text, format="svg", metadata=unsigned)
    return text.getvalue()

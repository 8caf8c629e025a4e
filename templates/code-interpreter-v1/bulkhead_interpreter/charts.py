"""Reads the data of a matplotlib figure back, in the shapes of E2B's `Chart` classes."""

import re
from collections.abc import Iterable
from typing import Any

import matplotlib.category
import matplotlib.dates
import numpy
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch, Wedge

from .results import MAX_VALUES

Chart = dict[str, Any]

# As in "Time (s)" and "Time [s]".
UNIT = re.compile(r"[(\[]([^()\[\]]+)[)\]]\s*$")


def describe(figure: Figure) -> Chart | None:
    charts = [describe_axes(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) > 1:
        return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
    return charts[0] if charts else None


def describe_axes(axes: Axes) -> Chart:
    chart: Chart = {"type": "unknown", "title": axes.get_title() or None, "elements": []}
    if axes.name != "rectilinear":
        return chart
    for name, label in ("x", axes.get_xlabel()), ("y", axes.get_ylabel()):
        unit = UNIT.search(label)
        chart |= {f"{name}_label": label or None, f"{name}_unit": unit[1] if unit else None}
    # A rule, as from axhline, is not in the data's coordinates. An empty line is there for the legend.
    lines = [line for line in axes.lines if line.get_transform() == axes.transData and len(line.get_xydata())]
    marks = [each for each in axes.collections if isinstance(each, PathCollection)]

    if wedges := [patch for patch in axes.patches if isinstance(patch, Wedge)]:
        slices = [{"label": w.get_label(), "angle": round(abs(w.theta2 - w.theta1), 4), "radius": w.r} for w in wedges]
        return chart | {"type": "pie", "elements": slices}
    if groups := [each for each in axes.containers if isinstance(each, BarContainer)]:
        return chart | {"type": "bar", "elements": bars(axes, groups)}
    if found := boxes(axes, lines):
        return chart | {"type": "box_and_whisker", "elements": found}
    if marks:
        return chart | points("scatter", axes, [(each, each.get_offsets()) for each in marks])
    if lines:
        kind = "scatter" if all(line.get_linestyle() == "None" for line in lines) else "line"
        return chart | points(kind, axes, [(line, line.get_xydata()) for line in lines])
    return chart


def label_of(series: Artist | BarContainer, number: int) -> str:
    label = str(series.get_label() or "_")
    return f"Series {number + 1}" if label.startswith("_") else label


def scale_of(axis: Axis) -> str:
    converter = axis.get_converter()
    if isinstance(converter, matplotlib.category.StrCategoryConverter):
        return "categorical"
    # matplotlib's classes for dates share no base.
    if type(converter).__module__ == "matplotlib.dates" or isinstance(converter, matplotlib.dates.DateConverter):
        return "datetime"
    return axis.get_scale()


def values(axis: Axis, positions: Iterable[float]) -> list[Any]:
    """Turns positions on an axis back into dates, names or numbers."""
    numbers = [float(position) for position in positions]
    scale = scale_of(axis)
    if scale == "categorical":
        names = {float(position): name for name, position in axis.get_units()._mapping.items()}
        return [names.get(number, number) for number in numbers]
    if scale != "datetime":
        return numbers
    if frequency := getattr(axis, "freq", None):  # pandas counts periods, not days
        import pandas

        return [pandas.Period(ordinal=round(number), freq=frequency).start_time for number in numbers]
    return [matplotlib.dates.num2date(number) if numpy.isfinite(number) else None for number in numbers]


def points(kind: str, axes: Axes, series: list[tuple[Artist, Any]]) -> Chart:
    if sum(numpy.size(xy) for _, xy in series) > MAX_VALUES:
        raise OverflowError
    chart: Chart = {"type": kind, "elements": []}
    for number, (artist, xy) in enumerate(series):
        xs, ys = numpy.ma.filled(xy, numpy.nan).T
        pairs = list(zip(values(axes.xaxis, xs), values(axes.yaxis, ys)))
        chart["elements"].append({"label": label_of(artist, number), "points": pairs})
    for name, axis in ("x", axes.xaxis), ("y", axes.yaxis):
        chart[f"{name}_scale"] = scale_of(axis)
        chart[f"{name}_ticks"] = values(axis, axis.get_ticklocs())
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
    return chart


def names_at(axis: Axis, positions: list[float]) -> list[str]:
    """Names bars or boxes after their nearest ticks if those were set for them, and else after their positions."""
    ticks = numpy.asarray(axis.get_ticklocs())
    labels = [label.get_text() for label in axis.get_ticklabels()]
    if len(labels) == len(ticks) > 0 and (scale_of(axis) == "categorical" or not axis.isDefault_majloc) and scale_of(axis) != "datetime":
        return [labels[numpy.abs(ticks - position).argmin()] for position in positions]
    return [f"{value:g}" if isinstance(value, float) else value.isoformat() for value in values(axis, positions)]


def bars(axes: Axes, groups: list[BarContainer]) -> list[Chart]:
    found = []
    for number, group in enumerate(groups):
        is_upright = group.orientation != "horizontal"
        middles = [bar.get_center()[0 if is_upright else 1] for bar in group]
        for bar, name in zip(group, names_at(axes.xaxis if is_upright else axes.yaxis, middles)):
            found.append({"label": name, "group": label_of(group, number), "value": bar.get_height() if is_upright else bar.get_width()})
    return found


def boxes(axes: Axes, lines: list[Line2D]) -> list[Chart]:
    """A box plot leaves only outlines and lines, so this looks for a rectangle with a whisker at each end."""
    outlines = [patch.get_path().vertices for patch in axes.patches if isinstance(patch, PathPatch)]
    outlines += [line.get_xydata() for line in lines]
    strokes = [line.get_xydata() for line in lines if line.get_linestyle() != "None" and len(line.get_xydata()) == 2]
    dots = [line.get_xydata() for line in lines if line.get_linestyle() == "None"]
    found = []
    for outline in outlines:
        if len(outline) not in (5, 6) or (outline[0] != outline[4]).any():
            continue
        # The first edge runs across the axis of the values.
        along = 1 if outline[0][1] == outline[1][1] else 0
        across = 1 - along
        left, right = outline[0][across], outline[1][across]
        low, high = outline[:5, along].min(), outline[:5, along].max()
        middle = (left + right) / 2
        whiskers = [stroke[:, along] for stroke in strokes if numpy.allclose(stroke[:, across], middle)]
        medians = [stroke[0, along] for stroke in strokes if numpy.allclose(stroke[:, across], [left, right])]
        if len(whiskers) != 2 or not medians:
            continue
        found.append({
            "label": names_at(axes.yaxis if across else axes.xaxis, [middle])[0],
            "min": numpy.min(whiskers),
            "first_quartile": low,
            "median": medians[0],
            "third_quartile": high,
            "max": numpy.max(whiskers),
            "outliers": [value for each in dots if numpy.allclose(each[:, across], middle) for value in each[:, along]],
        })
    return found

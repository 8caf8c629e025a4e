"""The forms of a result that E2B's SDKs expect and IPython lacks."""

import datetime
import functools
import math
import os
import sys
from typing import Any

import numpy
import PIL.Image
import PIL.ImageShow
from IPython.core.formatters import DisplayFormatter
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from .events import CHART, TABLE

# A table, a chart or a list with more values than this is sent in its other forms alone.
MAX_VALUES = 1_000_000


class Plain:
    """Turns values into JSON's, up to MAX_VALUES of them. What JSON has no type for becomes text."""

    def __init__(self) -> None:
        self._left = MAX_VALUES

    def __call__(self, value: Any) -> Any:
        if isinstance(value, numpy.ndarray | numpy.generic):
            if value.size > self._left:
                raise OverflowError
            value = (value.astype("datetime64[us]") if value.dtype.kind == "M" else value).tolist()
        if isinstance(value, dict | list | tuple):
            self._left -= len(value)
            if self._left < 0:
                raise OverflowError
            if isinstance(value, dict):
                return {str(key): self(item) for key, item in value.items()}
            return [self(item) for item in value]
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if value is None or isinstance(value, str) or isinstance(value, int) and value.bit_length() < 1024:
            return value
        if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
            return None
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        return str(value)


def is_a(value: object, module: str, name: str) -> bool:
    """Is isinstance, without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def more_forms(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"text/plain": str.__str__(value)}
    if type(value) in (dict, list):
        return {"application/json": Plain()(value)}
    if is_a(value, "pandas", "DataFrame") and value.size <= MAX_VALUES:
        return {TABLE: {str(name): Plain()(column.tolist()) for name, column in value.items()}}
    if is_a(value, "matplotlib.figure", "Figure"):
        from . import charts  # it imports matplotlib

        return {CHART: Plain()(charts.describe(value))}
    return {}


class Formatter(DisplayFormatter):
    def format(self, obj: Any, include: Any = None, exclude: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        forms, metadata = super().format(obj, include, exclude)
        if forms and not include and not exclude:
            try:
                forms |= more_forms(obj)
            except Exception:  # too large, or of a shape that we do not know; IPython's forms still stand
                pass
        return forms, metadata


def show_saved_images(shell: InteractiveShell) -> None:
    """An image that a cell itself saves under a name is a result too."""
    original = PIL.Image.Image.save

    @functools.wraps(original)
    def save(image: PIL.Image.Image, fp: Any, *args: Any, **kwargs: Any) -> None:
        original(image, fp, *args, **kwargs)
        if isinstance(fp, str | os.PathLike) and sys._getframe(1).f_globals is shell.user_global_ns:
            display(image)

    PIL.Image.Image.save = save  # type: ignore[method-assign, assignment]


def install(shell: InteractiveShell) -> None:
    shell.display_formatter = Formatter(parent=shell)
    shell.configurables.append(shell.display_formatter)
    PIL.ImageShow.register(PIL.ImageShow.IPythonViewer, order=0)
    show_saved_images(shell)

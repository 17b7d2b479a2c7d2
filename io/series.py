"""Time series: a table of times in seconds, and values."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcpar.io import table
from hpcpar.io.errors import InputError

_SECONDS = {"min": 60, "minutes": 60, "h": 3600, "hr": 3600, "hours": 3600, "d": 86400, "days": 86400}


class Series(NamedTuple):
    """Values that are linear between their times, and zero before and after."""

    times: NDArray[np.float64]
    values: NDArray[np.float64]

    def at(self, time: float) -> float:
        """The value at one time."""
        return float(np.interp(time, self.times, self.values, 0, 0))

    def integral(self, start: float, stop: float) -> float:
        """The exact integral between two times."""
        start, stop = max(start, self.times[0]), min(stop, self.times[-1])
        if stop <= start:
            return 0.0
        within = self.times[np.searchsorted(self.times, start, "right") : np.searchsorted(self.times, stop)]
        knots = np.concatenate([[start], within, [stop]])
        return float(np.dot(np.diff(knots), np.interp((knots[1:] + knots[:-1]) / 2, self.times, self.values)))


def read(path: Path, column: int | str | None = None) -> Series:
    """The column headed "time", or else the first; and the one with this heading or number (from 1).

    By default that is the only other. Rows without a value are passed over. A time may stand twice, for a jump.
    """
    found = table.open(path)
    clock = next((n for n, name in enumerate(found.names) if re.match(r"time\b", name)), 0)
    if column is None and found.columns > 2:
        raise InputError(f"{path} has {found.columns} columns; choose one, as in {{ file = ..., column = 2 }}")
    if isinstance(column, str) and column.lower() in found.names:
        column = found.names.index(column.lower()) + 1
    column = 2 - clock if column is None else column
    if isinstance(column, str) or not 1 <= column <= found.columns or column == clock + 1:
        headings = f", headed {', '.join(found.names)}" if any(found.names) else ""
        raise InputError(f"{path} has no column {column!r} of values: it has {found.columns} columns{headings}")
    rows = found.read()[:, [clock, column - 1]]
    times, values = rows[np.isfinite(rows).all(axis=1)].T
    if len(times) < 2:
        raise InputError(f"{path} needs at least two rows of a time and a value")
    if (np.diff(times) <= 0).all():
        times, values = times[::-1], values[::-1]
    if len(back := np.flatnonzero(np.diff(times) < 0)):
        raise InputError(f"{path}: its times must be in order, but {times[back[0] + 1]:g} follows {times[back[0]]:g}")
    unit = re.split(r"[^a-z]+", found.names[clock].strip(")] "))[-1]
    return Series(times * _SECONDS.get(unit, 1), np.ascontiguousarray(values))

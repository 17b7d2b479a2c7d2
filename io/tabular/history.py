"""A CSV file that grows by a row for each time, and can be cut back to an earlier time."""

from __future__ import annotations

import csv
import io
import math
import os
from pathlib import Path
from typing import Any

from hpcpar.core.errors import InputError


class History:
    """Its columns are the time, under the name `first`, and then `names`. One process writes it."""

    def __init__(self, path: Path, names: list[str], first: str = "time") -> None:
        self.path = path
        self._heading = _csv_line([first, *names])
        self._last_time = math.inf

    def open(self) -> None:
        """Make the file, or check that the one there has these columns."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as file:
            file.seek(0)
            found = file.readline(len(self._heading))
            if not self._heading.startswith(found):
                columns = self._heading.decode().strip()
                raise InputError(f"{self.path} exists, and is no table of {columns}; remove it, or choose another name")
            file.write(self._heading[len(found) :])

    def append(self, time: float, numbers: list[Any]) -> None:
        """Drop the rows at or after `time`, and a last one that a kill has cut short; then add this one."""
        with self.path.open("r+b") as file:
            if time <= self._last_time:
                file.truncate(self._end_of_rows_before(file, time))
            self._last_time = math.inf  # until the row is whole
            file.seek(0, os.SEEK_END)
            file.write(_csv_line([time, *numbers]))
            file.flush()
            os.fsync(file.fileno())
        self._last_time = time

    def _end_of_rows_before(self, file: Any, time: float) -> int:
        end = len(file.readline())
        for number, line in enumerate(file, 2):
            try:
                if not line.endswith(b"\n") or float(line.partition(b",")[0]) >= time:
                    break
            except ValueError:
                raise InputError(f"{self.path}, line {number}: this is no row that a series wrote") from None
            end += len(line)
        return end


def _csv_line(cells: list[Any]) -> bytes:
    csv.writer(line := io.StringIO(), lineterminator="\n").writerow(cells)
    return line.getvalue().encode()

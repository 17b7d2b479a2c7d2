"""Text files."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from hpcpar.io.errors import InputError

LONGEST_LINE = 10_000
"""In a header or a table."""


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A UTF-8 file with any line ends; `InputError` if it cannot be read."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def with_exponents(text: str) -> str:
    """The text with Fortran's 1.0D+02 as 1.0e+02."""
    return re.sub(r"(?<=[\d.])[dD](?=[-+]?\d)", "e", text) if "d" in text or "D" in text else text


def is_number(word: str) -> bool:
    """Whether `float` takes the word."""
    try:
        float(word)
    except ValueError:
        return False
    return True


def as_text(cell: str) -> str:
    """Text that a spreadsheet will not take for a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell

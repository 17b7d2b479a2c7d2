"""Text files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from hpcpar.io.errors import InputError


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A UTF-8 file with any line ends; `InputError` if it cannot be read."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def is_number(word: str) -> bool:
    """Whether `float` takes the word."""
    try:
        float(word)
    except ValueError:
        return False
    return True

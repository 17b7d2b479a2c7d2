"""The frame of a solver's picture."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hpcpar.io.together import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextlib.contextmanager
def figure(path: Path, size: tuple[float, float] = (8, 4.5)) -> Iterator[Figure]:
    """A Matplotlib figure of so many inches, which takes the place of `path` if the block succeeds. On one rank."""
    from matplotlib.figure import Figure

    yield (made := Figure(size, layout="constrained"))
    with replacing(path) as partial:
        made.savefig(partial, dpi=110)

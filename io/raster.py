"""What every reader of gridded data returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Raster:
    """Values at the points (y[j], x[i]), not yet read."""

    path: Path
    x: NDArray[np.float64]
    """Ascending, as is `y`."""
    y: NDArray[np.float64]
    spacing: tuple[float, float]
    """Along x and y."""
    read: Callable[[slice, slice], NDArray[np.float64]]
    """The values in a window of (rows, columns), with NaN where there are none."""

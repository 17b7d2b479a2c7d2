"""Choose, by timing a kernel's own first launches, whether it prefetches.

Prefetching gains on some processors and costs a sixth on others, and that varies with the kernel and its arrays.
It changes no result, and trying both ways costs a fraction of a few launches. So nothing is stored.
"""

from __future__ import annotations

import math

LEAST_CELLS = 1 << 16
"""Of a launch that is timed. A smaller one does not prefetch."""
_TRIALS = 9
"""The first may load the kernel, or touch new pages, and does not count."""


class Trial:
    """For one compiled kernel, and launches of about one size.

    Attributes:
        prefetches: what the next launch is to do.
        is_over: whether that is the faster way, and stays.
    """

    def __init__(self) -> None:
        self.prefetches = True
        self.is_over = False
        self._count = 0
        self._least = {False: math.inf, True: math.inf}

    def record(self, seconds_per_cell: float) -> None:
        """The time of a launch. Each way gets two in a row, since a time loop swaps its arrays at every step."""
        if self._count:
            self._least[self.prefetches] = min(self._least[self.prefetches], seconds_per_cell)
        self._count += 1
        self.is_over = self._count == _TRIALS
        self.prefetches = self._least[True] < self._least[False] if self.is_over else (self._count - 1) % 4 > 1

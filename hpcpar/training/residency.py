"""When a fully sharded stage is gathered, and when it is released. Plain data: no MPI.

A forward pass and an input gradient need a stage's whole values. A weight gradient needs its whole gradients instead.
Either stays whole until its next use if at most one other stage comes between. So a run of microbatches gathers once
and reduce-scatters once, as in breadth-first pipelining (Lamy-Poirier, 2023) and ZeroPP (Tang et al., 2024).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

VALUES, GRADIENTS = "values", "gradients"


class Use(NamedTuple):
    """What one action needs."""

    stage: int
    of: str
    """`VALUES` or `GRADIENTS`."""


class Turn(NamedTuple):
    """What is done around one use."""

    use: Use
    prefetch: int | None
    """The stage whose values are needed next. They are gathered meanwhile, unless they are whole."""
    release: bool
    """Whether the values are dropped afterwards, or the gradients reduce-scattered."""


def turns(uses: Sequence[Use]) -> list[Turn]:
    """A turn for each use."""
    result = []
    next_values = None
    others_before: dict[Use, set[int]] = {}
    """For each later use that is near: the other stages that come before it."""
    for use in reversed(uses):
        result.append(Turn(use, next_values, use not in others_before))
        for later, others in list(others_before.items()):
            others |= {use.stage} - {later.stage}
            if len(others) > 1:
                del others_before[later]
        others_before[use] = set()
        if use.of == VALUES:
            next_values = use.stage
    return result[::-1]

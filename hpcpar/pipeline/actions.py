"""What a schedule is. Plain data: no MPI."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

KINDS = "F", "B", "W", "BW"


class Action(NamedTuple):
    """One stage's work on one microbatch.

    `kind` is "F", the forward pass; "B", the gradient of the inputs; "W", that of the weights; or "BW", both at once.
    """

    kind: str
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind} of microbatch {self.microbatch} in stage {self.stage}"


Schedule: TypeAlias = Sequence[Sequence[Action]]
"""Each rank's actions, in order. A stage lives on the rank that has its actions."""


def homes_of(schedule: Schedule) -> list[int]:
    """Each stage's rank."""
    homes = {stage: rank for rank, actions in enumerate(schedule) for _, stage, _ in actions}
    return [homes[stage] for stage in sorted(homes)]


def microbatches_of(schedule: Schedule) -> int:
    """Their number."""
    return 1 + max((microbatch for actions in schedule for _, _, microbatch in actions), default=-1)

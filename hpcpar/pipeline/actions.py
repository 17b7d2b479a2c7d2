"""What a schedule is. Plain data: no MPI."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from hpcpar.training.residency import GRADIENTS, VALUES, Use

KINDS = "F", "B", "W", "BW"


class Action(NamedTuple):
    """One stage's work on one microbatch.

    Attributes:
        kind: "F", the forward pass; "B", the input gradient (dgrad); "W", the weight gradient (wgrad); or "BW", both.
        stage, microbatch: their numbers, from 0.
    """

    kind: str
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind} of microbatch {self.microbatch} in stage {self.stage}"


Schedule: TypeAlias = Sequence[Sequence[Action]]
"""Each rank's actions, in order. A stage lives on the rank that has its actions."""


def stage_ranks(schedule: Schedule) -> list[int]:
    """Each stage's rank."""
    rank_of = {stage: rank for rank, actions in enumerate(schedule) for _, stage, _ in actions}
    return [rank_of[stage] for stage in sorted(rank_of)]


def microbatches_of(schedule: Schedule) -> int:
    """The number of microbatches in a schedule."""
    return 1 + max((microbatch for actions in schedule for _, _, microbatch in actions), default=-1)


def is_recomputed(forward: Action, following: Action | None) -> bool:
    """Whether activation checkpointing drops what a forward pass saves: not if its backward pass is `following`."""
    return following is not None and following[1:] != forward[1:]


def split_backward(actions: Sequence[Action]) -> list[Action]:
    """With B and then W in place of each BW. Under full sharding, values and gradients are then whole in turns."""
    return [action._replace(kind=kind) for action in actions for kind in action.kind]


def uses_of(actions: Sequence[Action]) -> list[Use]:
    """What each of these F, B and W needs of a fully sharded stage."""
    return [Use(action.stage, GRADIENTS if action.kind == "W" else VALUES) for action in actions]

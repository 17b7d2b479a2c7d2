"""The memory that a rank's actions take. Plain data: no MPI."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hpcpar.pipeline.actions import Action, is_recomputed, split_backward, uses_of
from hpcpar.training.residency import GRADIENTS, VALUES, Use, turns


class StageMemory(NamedTuple):
    """One stage's bytes for one microbatch.

    Attributes:
        inputs: what it keeps in place of `saved` when it recomputes.
        saved: what it keeps from F to B.
        deferred: what it keeps from B to W.
        temporary: the most that an action takes besides.
        values, gradients: its whole parameters, which count only if they are sharded.
    """

    inputs: float
    saved: float
    deferred: float
    temporary: float
    values: float = 0
    gradients: float = 0


def peak_memory(
    actions: Sequence[Action], stages: Mapping[int, StageMemory], *, recompute: bool = False, sharded: bool = False
) -> float:
    """The most bytes that one rank's `actions` hold at once, beyond the parameters that it keeps. Not collective.

    `stages` are by number. `recompute` and `sharded` say whether the `Pipeline` recomputes, and has a `sharding`.
    """
    actions = split_backward(actions) if sharded else actions
    held: dict[tuple[int, int], float] = {}
    total = peak = 0.0
    whole = _whole_parameters(actions, stages) if sharded else [0.0] * len(actions)
    for action, following, parameters in zip(actions, [*actions[1:], None], whole, strict=True):
        stage = stages[action.stage]
        total -= held.pop(action[1:], 0)
        during = {"F": stage.saved, "B": max(stage.saved, stage.deferred), "W": stage.deferred, "BW": stage.saved}
        peak = max(peak, total + during[action.kind] + stage.temporary + parameters)
        after_forward = stage.inputs if recompute and is_recomputed(action, following) else stage.saved
        held[action[1:]] = {"F": after_forward, "B": stage.deferred}.get(action.kind, 0)
        total += held[action[1:]]
    return peak


def _whole_parameters(actions: Sequence[Action], stages: Mapping[int, StageMemory]) -> list[float]:
    """The bytes that are gathered, or not yet reduce-scattered, during each action."""
    whole: set[Use] = set()
    reducing = 0.0
    result = []
    for use, prefetch, release in turns(uses_of(actions)):
        if use.of == GRADIENTS and use not in whole:
            reducing = 0
        whole |= {use} if prefetch is None else {use, Use(prefetch, VALUES)}
        result.append(reducing + sum(getattr(stages[stage], of) for stage, of in whole))
        if release:
            whole.remove(use)
            reducing = stages[use.stage].gradients if use.of == GRADIENTS else reducing
    return result

"""Check a schedule, and simulate its timing. Plain data: no MPI."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

from hpcpar.core.errors import InputError
from hpcpar.pipeline.actions import KINDS, Action, Schedule, microbatches_of, stage_ranks


class Timeline(NamedTuple):
    """A simulated step. The lists have an entry for each rank."""

    makespan: float
    idle: list[float]
    """The pipeline bubble: the makespan less the rank's work."""
    gaps: list[float]
    """The part of that between its first action and its last, which "zero bubble" refers to."""
    peak_activations: list[float]
    """Held from F to W, in units of one microbatch through all of the rank's stages."""
    spans: list[list[tuple[Action, float, float]]]
    """Each action's start and end."""


def check(schedule: Schedule) -> None:
    """Raise `InputError` if the `schedule` has an action that is missing, repeated or out of order, or a deadlock.

    Not collective.
    """
    simulate(schedule)


def _check_actions(schedule: Schedule) -> None:
    kinds: dict[tuple[int, int], list[str]] = {}
    rank_of: dict[int, int] = {}
    for rank, actions in enumerate(schedule):
        if not actions:
            raise InputError(f"rank {rank} of the schedule has no actions")
        for action in actions:
            well_formed = isinstance(action, tuple | list) and len(action) == 3 and action[0] in KINDS
            if not (well_formed and all(isinstance(n, numbers.Integral) and n >= 0 for n in action[1:])):
                raise InputError(f"rank {rank} has {action!r}; an action is ({'|'.join(KINDS)}, stage, microbatch)")
            if rank_of.setdefault(action[1], rank) != rank:
                raise InputError(f"stage {action[1]} is on both rank {rank_of[action[1]]} and rank {rank}")
            kinds.setdefault((action[1], action[2]), []).append(action[0])
    if not rank_of:
        raise InputError("the schedule has no ranks")
    microbatches = microbatches_of(schedule)
    for stage, n in ((stage, n) for stage in range(max(rank_of) + 1) for n in range(microbatches)):
        if (found := kinds.get((stage, n), [])) not in (["F", "BW"], ["F", "B", "W"]):
            parts = "".join(found)
            missing = [k for k in "FBW" if k not in parts]
            twice = [k for k in "FBW" if parts.count(k) > 1]
            fault = f"lacks {missing[0]}" if missing else f"repeats {twice[0]}" if twice else "has the wrong order"
            raise InputError(
                f"microbatch {n} in stage {stage} {fault}: it has {', '.join(found) or 'nothing'}, "
                "and needs F, B, W or F, BW"
            )


def simulate(
    schedule: Schedule,
    costs: Sequence[float] = (1, 1, 1),
    message: float = 0,
    *,
    stage_costs: Sequence[Sequence[float]] | None = None,
) -> Timeline:
    """The `Timeline` of a step in which each action starts as soon as it can. Not collective.

    Args:
        schedule: each rank's actions. It is checked as by `check`.
        costs: the times of F, B and W, for one microbatch through all of a rank's stages.
        message: the time that activations or gradients take to another rank, during which both can work.
        stage_costs: in place of `costs`, where stages differ: the times of F, B and W in each.

    The bubble of 1F1B on p ranks is (p - 1) (F + B + W):

    >>> from hpcpar.pipeline import make_schedule
    >>> timeline = simulate(make_schedule("1f1b", ranks=4, microbatches=8))
    >>> timeline.makespan, timeline.idle[0]
    (33.0, 9.0)
    """
    for given in stage_costs or [costs]:
        if len(given) != 3 or not all(0 <= cost < 1e100 for cost in (*given, message)):
            raise InputError(
                f"the costs of F, B and W, and of a message, must be finite and not negative: {given}, {message}"
            )
    _check_actions(schedule)
    rank_of = stage_ranks(schedule)
    chunks = [len({stage for _, stage, _ in actions}) for actions in schedule]
    if stage_costs is None:
        stage_costs = [[cost / chunks[rank] for cost in costs] for rank in rank_of]
    elif len(stage_costs) != len(rank_of):
        raise InputError(f"the schedule has {len(rank_of)} stages, and there are costs for {len(stage_costs)}")
    durations = [dict(zip(KINDS, (f, b, w, b + w), strict=True)) for f, b, w in stage_costs]
    spans: list[list[tuple[Action, float, float]]] = [[] for _ in schedule]
    ends: dict[Action, float] = {}
    waiting: dict[Action, int] = {}
    runnable = list(range(len(schedule)))
    while runnable:
        rank = runnable.pop()
        done = spans[rank]
        while len(done) < len(schedule[rank]):
            kind, stage, n = action = Action(*schedule[rank][len(done)])
            start = done[-1][2] if done else 0.0
            dependency = Action(kind[0], stage + (-1 if kind == "F" else 1), n)
            if kind != "W" and 0 <= dependency.stage < len(rank_of):
                if dependency not in ends:
                    waiting[dependency] = rank
                    break
                start = max(start, ends[dependency] + message * (rank_of[dependency.stage] != rank))
            end = start + durations[stage][kind]
            key = Action(kind[0], stage, n)  # a BW counts as its B
            ends[key] = end
            done.append((action, start, end))
            if key in waiting:
                runnable.append(waiting.pop(key))
    if waiting:
        stuck = sorted((rank, dependency) for dependency, rank in waiting.items())[:4]
        places = (
            f"rank {r} waits at {Action(*schedule[r][len(spans[r])])} for {dependency}" for r, dependency in stuck
        )
        raise InputError(f"the schedule deadlocks: {'; '.join(places)}")

    makespan = max(done[-1][2] for done in spans)
    work = [math.fsum(end - start for _, start, end in done) for done in spans]
    held = [max(itertools.accumulate((a.kind == "F") - ("W" in a.kind) for a, _, _ in done)) for done in spans]
    gaps = [math.fsum(later[1] - earlier[2] for earlier, later in itertools.pairwise(done)) for done in spans]
    peaks = [most / count for most, count in zip(held, chunks, strict=True)]
    return Timeline(makespan, [max(makespan - busy, 0) for busy in work], gaps, peaks, spans)

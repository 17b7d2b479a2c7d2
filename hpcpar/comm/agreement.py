"""Check a collective call's arguments so that all ranks fail together, or none does."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from hpcpar.comm import reductions
from hpcpar.comm.referee import name_ranks
from hpcpar.io.errors import InputError

if TYPE_CHECKING:
    from hpcpar.comm.world import World

T = TypeVar("T")


class Refusal(NamedTuple):
    """Stands for an argument that an adapter found wrong on this rank, so that the call it wraps tells all ranks."""

    reason: str


def agreed(world: World, what: str, check: Callable[[], tuple[T, dict[str, Any]]]) -> T:
    """The first of what `check` returns, if it raises no `InputError` on any rank and its settings are the same on all.

    Otherwise every rank raises the same one. One small message, when all is well. Collective.
    """
    try:
        (result, settings), complaint = check(), None
    except InputError as error:
        if world.size == 1:
            raise
        settings, complaint = {}, str(error)
    if world.size == 1:
        return result
    digest = int.from_bytes(hashlib.sha256(repr((what, settings)).encode()).digest()[:7])
    if reductions.all_equal(world.comm, -1 if complaint else digest) and not complaint:
        return result
    complaints = world.comm.allgather(complaint)
    if first := next(filter(None, complaints), None):
        ranks = [rank for rank, theirs in enumerate(complaints) if theirs == first]
        raise InputError(first if len(ranks) == world.size else f"on {name_ranks(ranks)}, {first}")
    world._agree("program", {"call": what})
    world._agree(what, settings)
    return result

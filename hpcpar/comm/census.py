"""Explain a wait that will not end, from what every rank says it is doing. Plain data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from hpcpar.comm.referee import Wait, name_ranks

_MOST_STACKS = 6


class Answer(NamedTuple):
    """One rank's account of itself."""

    host: str
    wait: Wait | None
    calls: Mapping[Hashable, int]
    stack: str


def explain(complaint: str, wait: Wait, answers: Mapping[int, Answer], size: int) -> str:
    """The complaint, the ranks that are waited for with their hosts, and the distinct stacks, theirs first."""
    awaited = {rank: why for rank, answer in answers.items() if (why := _why_awaited(wait, rank, answer))}
    by_reason: dict[tuple[str, str], list[int]] = {}
    for rank, why in awaited.items():
        by_reason.setdefault((answers[rank].host, why), []).append(rank)
    lines = [complaint]
    lines += [
        f"  waited for: {name_ranks(ranks)} on {host}, {why}" for (host, why), ranks in list(by_reason.items())[:20]
    ]
    if silent := set(range(size)) - set(answers):
        lines.append(f"  no answer from {name_ranks(silent)}: stopped, or in compiled code that holds Python's lock")
    elif not awaited:
        lines.append("  every rank has reached this call; look at the network or the file system")
    by_stack: dict[str, list[int]] = {}
    for rank in sorted(answers, key=lambda rank: (rank not in awaited, answers[rank].wait is not None, rank)):
        by_stack.setdefault(answers[rank].stack, []).append(rank)
    for stack, ranks in list(by_stack.items())[:_MOST_STACKS]:
        lines += [f"stack of {name_ranks(ranks)}:", stack.rstrip()]
    return "\n".join(lines)


def _why_awaited(wait: Wait, rank: int, answer: Answer) -> str | None:
    theirs = answer.wait
    if theirs and theirs[1:3] == wait[1:3] and (wait.number or not wait.peers):
        return f"which called {theirs.operation} instead" if theirs.operation != wait.operation else None
    behind = answer.calls.get(wait.group, wait.number) < wait.number if wait.number else rank in (wait.peers or [rank])
    if not behind:
        return None
    return f"which waits in {theirs.operation}" if theirs else "which has not come to it"

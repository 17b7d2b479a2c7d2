"""Training data as rows of tokens, which stay on the ranks that tokenized them until a step needs them.

All ranks' tokens, end to end, are one stream. A row is a window of a plain text's stream, or some whole examples.
Neither depends on the number of ranks, so a run resumes on any.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import hpcpar as hp
from hpcpar.io.parallel import digests
from hpcpar.solvers.llm import text
from hpcpar.solvers.llm.layers import IGNORED

_HASHED_AT_ONCE = 1 << 20


class Batch(NamedTuple):
    """One replica's rows of a step, as (rows, length - 1); and how many tokens count in the loss on all replicas."""

    ids: Any
    targets: Any
    documents: Any
    predicted: int


class Corpus:
    """Rows of `length` tokens, from each rank's `ids`. Making it is collective.

    Examples come with whether each token is `counted` in the loss, and with their `lengths`. They are packed in their
    order, or with a `seed` in a random one: a row takes examples until the next does not fit, and is then padded.
    """

    def __init__(
        self, world: hp.World, ids: text.Ids, length: int, seed: int | None, counted: Any = None, lengths: Any = None
    ) -> None:
        self._world = world
        self._ids = ids
        self._counted = counted
        self._length = length
        self._seed = seed
        self._first = world.exscan(len(ids))
        self.tokens = int(world.sum(len(ids)))
        self.rows = self.tokens // length
        self._lengths = None if lengths is None else np.concatenate(world.allgather(lengths))
        if self._lengths is not None:
            order = text.order(len(self._lengths), seed, 0)
            self._starts = (np.cumsum(self._lengths, dtype=np.int64) - self._lengths)[order]
            self._lengths = self._lengths[order]
            self._row_starts = _pack(self._lengths, length)
            self.rows = len(self._row_starts) - 1

    @property
    def examples(self) -> int | None:
        """Their number; None for a plain text."""
        return None if self._lengths is None else len(self._lengths)

    def digest(self) -> str:
        """Tells this stream from others. Collective."""
        total = 0
        for start in range(0, len(self._ids), _HASHED_AT_ONCE):
            columns = [a[start : start + _HASHED_AT_ONCE] for a in (self._ids, self._counted) if a is not None]
            total += digests.of_rows(self._first + start + np.arange(len(columns[0])), *columns)
        return f"{sum(self._world.allgather(total)) % 2**64:016x}"

    def rows_of(self, step: int, batch: int) -> list[int]:
        """The rows of a step. They start again when they run out. If they are fewer than a `batch`, it takes all."""
        batch = min(batch, self.rows)
        places = (divmod(n, self.rows) for n in range(step * batch, (step + 1) * batch))
        return [int(text.order(self.rows, self._seed, epoch)[n]) for epoch, n in places]

    def all_rows(self, batch: int) -> Iterator[range]:
        """Each row once."""
        return (range(start, min(start + batch, self.rows)) for start in range(0, self.rows, batch))

    def _runs(self, row: int) -> Iterator[tuple[int, int, int]]:
        """The column, the place in the stream and the length of each of a row's examples."""
        if self._lengths is None:
            return iter([(0, row * self._length, self._length)])
        span = slice(*self._row_starts[row : row + 2])
        lengths = self._lengths[span].tolist()
        return zip(itertools.accumulate(lengths, initial=0), self._starts[span].tolist(), lengths, strict=False)

    def batch(self, rows: Sequence[int], replica: hp.World, leaders: Sequence[int]) -> Batch:
        """This rank's `replica`'s share of the `rows`. `leaders` has each replica's first rank. Collective."""
        shares = np.array_split(np.asarray(rows, int), len(leaders))
        sent = [np.zeros((3, 0), np.int64)]
        for leader, share in zip(leaders, shares, strict=True):
            for n, row in enumerate(share.tolist()):
                for column, start, length in self._runs(row):
                    if (lo := max(start, self._first)) < (hi := min(start + length, self._first + len(self._ids))):
                        places = np.arange(lo, hi)
                        slots = n * self._length + column + places - start
                        sent.append(np.stack([np.full(hi - lo, leader), slots, places - self._first]))
        destinations, slots, own = np.concatenate(sent, axis=1)
        counted = slots % self._length > 0 if self._counted is None else self._counted[own]
        predicted = int(self._world.sum(int(counted.sum())))
        slots, ids, counted = replica.broadcast(self._world.shuffle(destinations, slots, self._ids[own], counted))
        mine = shares[leaders.index(replica.broadcast(self._world.rank))]
        filled = functools.partial(_filled, (len(mine), self._length), slots)
        targets = filled(np.where(counted, ids, IGNORED), IGNORED)
        return Batch(filled(ids, 0)[:, :-1], targets[:, 1:], self._documents(mine.tolist()), predicted)

    def _documents(self, rows: list[int]) -> Any:
        """Each token's example within its row, and -1 for padding."""
        if self._lengths is None:
            return None
        documents = np.full((len(rows), self._length), -1)
        for n, row in enumerate(rows):
            for number, (column, _, length) in enumerate(self._runs(row)):
                documents[n, column : column + length] = number
        return documents[:, :-1]


def _filled(shape: tuple[int, int], slots: Any, values: Any, padding: int) -> Any:
    array = np.full(shape, padding, np.int64)
    array.flat[slots] = values
    return array


def _pack(lengths: Any, length: int) -> list[int]:
    """The first example of each row, and then their number."""
    before = np.append(0, np.cumsum(lengths, dtype=np.int64))
    starts = [0]
    while starts[-1] < len(lengths):
        starts.append(int(np.searchsorted(before, before[starts[-1]] + length, "right")) - 1)
    return starts

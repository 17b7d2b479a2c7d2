"""What the attention kernels of either device take and give.

Arrays are (batch, heads, tokens, dim), with any strides. The queries and the keys are the two *sides*. Each side comes
with its `token_info`, int64 of shape (1 + batch, tokens): the positions, then each batch row's document ids.

For grouped-query attention (GQA) the kernels treat the query heads that share a key head as one list of rows, token by
token, so that a tile of keys is read once for all of them.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

from hpcpar.core.arrays import Array
from hpcpar.core.errors import InputError

FAR = 1 << 61
"""Beyond any position, and any distance between two."""


class Scoring(NamedTuple):
    """The mask and the softmax scale.

    A query attends to the keys of its document that lie from `min_distance` to `max_distance` positions before it.
    """

    min_distance: int
    max_distance: int
    scale: float

    @property
    def by_position(self) -> bool:
        """Whether positions matter."""
        return self.min_distance > -FAR


class SoftmaxState(NamedTuple):
    """The online softmax so far, for each split of the keys: (splits, batch, heads, tokens, ...)."""

    weighted_sum: Array
    """The sum over keys of exp(score - row_max) * value."""
    row_max: Array
    """The greatest score; at first the lowest finite number, so that no difference is NaN."""
    row_sum: Array
    """The sum of exp(score - row_max)."""


class Kernels(Protocol):
    """Each pass adds to its last arguments, which are of the accumulator type and contiguous along the last axis."""

    def num_splits(self, q: Array, k: Array) -> int:
        """Into how many splits to cut the keys (Flash-Decoding), where the queries alone leave the device idle."""

    def decode(
        self, scoring: Scoring, queries: tuple[Array, ...], keys: tuple[Array, ...]
    ) -> tuple[Array, Array] | None:
        """What `forward` and `finish` give, by a shorter way for a few queries; or None if there is none for these."""

    def forward(
        self, scoring: Scoring, queries: tuple[Array, ...], keys: tuple[Array, ...], state: SoftmaxState
    ) -> None:
        """`queries` are (token_info, q), and `keys` are (token_info, k, v)."""

    def finish(self, q: Array, state: SoftmaxState) -> tuple[Array, Array]:
        """The output over all splits, and its lse in float64. It overwrites the state."""

    def delta(self, q: Array, dout: Array, out: Array) -> Array:
        """A new array: the sum of dout * out over dim, computed in float64, in the accumulator type of `q`."""

    def backward(
        self, scoring: Scoring, queries: tuple[Array, ...], keys: tuple[Array, ...], dq: Array, dk: Array, dv: Array
    ) -> None:
        """`queries` are (token_info, q, dout, lse, delta)."""


def accumulator_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which arrays of `dtype` are accumulated."""
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def check_dim(device: str, dim: int) -> None:
    """Refuse heads too wide for a GPU, which keeps each row's results in registers."""
    if device == "gpu" and dim > 256:
        raise InputError(f"on a GPU a head's dim can be 256 at most, not {dim}")

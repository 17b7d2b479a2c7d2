"""A matrix that stays in bfloat16, for decoding on a CPU.

A token reads each weight once, so decoding runs at the speed of memory. A bfloat16 is the upper half of the float32 of
the same value. So widening it in a register costs one instruction, halves the traffic, and changes no weight.
"""

from __future__ import annotations

from typing import Any

import numpy as np

import hpcpar as hp
from hpcpar.solvers.llm.kernels import Array

_PANEL = 64
"""The outputs whose weights lie together, and whose sums fit the registers."""
_MOST_TOKENS = 24
"""With more, widening the whole matrix for BLAS takes less time."""


def _lower(word: Any) -> Any:
    return np.uint32(word << 16).view(np.float32)


def _upper(word: Any) -> Any:
    return np.uint32(word & 0xFFFF0000).view(np.float32)


@hp.kernel(fma=True)
def multiply(panel: int, y: Array, x: Array, words: Array) -> None:
    """One panel's outputs, for each token."""
    sums = hp.local_array(_PANEL, np.float32)
    for token in range(len(x)):
        for j in range(_PANEL):
            sums[j] = 0
        for pair in range(words.shape[1]):
            even = x[token, pair, 0]
            odd = x[token, pair, 1]
            for j in range(_PANEL):
                word = words[panel, pair, j]
                sums[j] = _upper(word) * odd + (_lower(word) * even + sums[j])
        for j in range(_PANEL):
            y[token, panel, j] = sums[j]


@hp.kernel
def widen(panel: int, transposed: Array, words: Array) -> None:
    """One panel in float32."""
    for pair in range(words.shape[1]):
        for j in range(_PANEL):
            transposed[pair, 0, panel, j] = _lower(words[panel, pair, j])
        for j in range(_PANEL):
            transposed[pair, 1, panel, j] = _upper(words[panel, pair, j])


class Packed:
    """A `weight` of (outputs, inputs) as (panels, inputs / 2, `_PANEL`) words, each with two inputs' weights."""

    def __init__(self, world: hp.World, weight: Any) -> None:
        self._world = world
        self._outputs, self._inputs = weight.shape
        self._words = world.zeros((-(-len(weight) // _PANEL), self._inputs // 2, _PANEL), np.uint32)
        for panel, words in enumerate(self._words):
            rows = weight[panel * _PANEL : (panel + 1) * _PANEL]
            words.transpose()[: len(rows)] = rows.view(np.uint32)

    @staticmethod
    def suits(world: hp.World, weight: Any) -> bool:
        """Whether a weight, in NumPy and in the type of its file, can be packed."""
        is_matrix = weight.ndim == 2 and weight.size > 0 and weight.shape[1] % 2 == 0
        return bool(world.device == "cpu" and is_matrix and weight.dtype.name == "bfloat16")

    def __len__(self) -> int:
        return int(self._outputs)

    def project(self, x: Array) -> Array:
        """x times the transposed weight."""
        panels, pairs, _ = self._words.shape
        if len(x) > _MOST_TOKENS:
            transposed = np.empty((pairs, 2, panels, _PANEL), np.float32)
            self._world.apply(widen, panels, transposed, self._words, cost=10 * pairs)
            return x @ transposed.reshape(self._inputs, -1)[:, : self._outputs]
        y = np.empty((len(x), panels, _PANEL), np.float32)
        in_pairs = np.ascontiguousarray(x).reshape(len(x), pairs, 2)
        self._world.apply(multiply, panels, y, in_pairs, self._words, cost=5 * pairs * len(x))
        return np.ascontiguousarray(y.reshape(len(x), panels * _PANEL)[:, : self._outputs])

    def take(self, ids: Any, axis: int = 0) -> Array:
        """Some rows of the weight, as `ndarray.take` gives them."""
        halves = np.ascontiguousarray(self._words[ids // _PANEL, :, ids % _PANEL]).view(np.uint16)
        return (halves.astype(np.uint32) << 16).view(np.float32)

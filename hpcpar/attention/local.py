"""Attention within one rank, and the merging of partial results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from hpcpar.attention.problem import Options, Problem, Side, make_backward_problem, make_problem
from hpcpar.core.arrays import Array
from hpcpar.core.errors import InputError
from hpcpar.device.attention import Scoring, SoftmaxState, accumulator_dtype, kernels

if TYPE_CHECKING:
    from hpcpar.comm.world import World

Partial = tuple[Array, Array]
"""An output and its lse. Between the library's own steps they are of the accumulator type and of float64."""


class OnlineSoftmax:
    """Accumulates some queries' attention over blocks of keys. `like` has the shapes of such a block."""

    def __init__(self, world: World, scoring: Scoring, queries: Side, like: Side) -> None:
        self._kernels = kernels(world._backend)
        self._rule = scoring
        self._queries = queries
        q = queries[1]
        _, k, v = like
        rows = (self._kernels.num_splits(q, k) if q.size else 1, *q.shape[:3])
        accumulator = accumulator_dtype(q.dtype)
        lowest = world.xp.full(rows, np.finfo(accumulator).min, accumulator)
        self._state = SoftmaxState(
            world.zeros((*rows, v.shape[3]), accumulator), lowest, world.zeros(rows, accumulator)
        )

    def update(self, keys: Side) -> None:
        """Attend to one more block of keys."""
        if self._queries[1].size and keys[1].size:
            self._kernels.forward(self._rule, self._queries, keys, self._state)

    def result(self) -> Partial:
        """The (out, lse) over all blocks so far. No `update` may follow."""
        return self._kernels.finish(self._queries[1], self._state)


def merge(*partials: Sequence[Array]) -> Partial:
    """The (out, lse) over all keys, from those of the same queries over disjoint sets of keys. Not collective.

    With lse = log(sum of exp(lse_i)), out is the sum of exp(lse_i - lse) out_i. Sets may be empty, even all.

    Args:
        partials: pairs (out, lse), of shapes (..., dim) and (...), all alike.
    """
    pairs = (partial if isinstance(partial, Sequence) else [partial] for partial in partials)
    shapes: list[Any] = [tuple(getattr(array, "shape", None) for array in pair) for pair in pairs]
    if len(set(shapes)) != 1 or len(shapes[0]) != 2 or None in shapes[0] or shapes[0][0][:-1] != shapes[0][1]:
        raise InputError(f"merge takes pairs (out, lse) of the shapes (..., dim) and (...), all alike, not {shapes}")
    outs, lses = zip(*partials, strict=True)
    max_lse = np.maximum(functools.reduce(np.maximum, lses), np.finfo(lses[0].dtype).min)
    weights = [np.exp(lse - max_lse) for lse in lses]
    total = sum(weights)
    accumulator = accumulator_dtype(outs[0].dtype)
    factors = [(weight / np.maximum(total, 1)).astype(accumulator)[..., None] for weight in weights]
    out: Array = sum(factor * out.astype(accumulator, copy=False) for factor, out in zip(factors, outs, strict=True))
    with np.errstate(divide="ignore"):
        return out.astype(outs[0].dtype, copy=False), max_lse + np.log(total)


def attend(world: World, problem: Problem) -> Partial:
    """One rank's queries over its own keys."""
    if problem.queries[1].size and (partial := kernels(world._backend).decode(*problem)):
        return partial
    softmax = OnlineSoftmax(world, problem.scoring, problem.queries, problem.keys)
    softmax.update(problem.keys)
    return softmax.result()


def zero_gradients(world: World, problem: Problem) -> tuple[Array, ...]:
    """Zeros for dq, dk and dv."""
    arrays = problem.queries[1], *problem.keys[1:]
    return tuple(world.zeros(array.shape, accumulator_dtype(array.dtype)) for array in arrays)


def add_gradients(world: World, problem: Problem, dq: Array, dk: Array, dv: Array) -> None:
    """Add the gradients from these queries and keys."""
    if dq.size and dk.size:
        kernels(world._backend).backward(*problem, dq, dk, dv)


def to_output_dtypes(partial: Partial, q: Array) -> Partial:
    """In the types that users get: q's, and its accumulator type."""
    return partial[0].astype(q.dtype, copy=False), partial[1].astype(accumulator_dtype(q.dtype), copy=False)


def local_attention(world: World, q: Array, k: Array, v: Array, **options: Unpack[Options]) -> Partial:
    """The attention of these queries over these keys alone: the FlashAttention kernel. Not collective.

    Args:
        world: gives the device.
        q: (batch, heads, queries, dim).
        k, v: (batch, key heads, keys, dim) and (batch, key heads, keys, value dim).
        options: the mask and the scale, as `help(hpcpar.attention)` lists them.
            Without `positions`, the keys are a whole sequence and the queries are its last tokens.

    Returns:
        (out, lse), of shapes (batch, heads, queries, value dim) and (batch, heads, queries).
    """
    return to_output_dtypes(attend(world, make_problem(world, q, k, v, True, **options)[0]), q)


def local_attention_backward(
    world: World, dout: Array, q: Array, k: Array, v: Array, out: Array, lse: Array, **options: Unpack[Options]
) -> tuple[Array, ...]:
    """The gradients of `local_attention`. Not collective.

    With a merged `out` and `lse`, dq is the part that these keys give.

    Args:
        dout: the gradient of `out`, with its shape and type.
        out, lse: what `local_attention` returned.
        world, q, k, v, options: as they were given to it.

    Returns:
        (dq, dk, dv), with the shapes and type of q, k and v.
    """
    problem, _ = make_backward_problem(world, dout, q, k, v, out, lse, True, **options)
    gradients = zero_gradients(world, problem)
    add_gradients(world, problem, *gradients)
    return tuple(gradient.astype(q.dtype, copy=False) for gradient in gradients)

"""Tensor parallelism (Shoeybi et al., 2019), with sequence parallelism (Korthikanti et al., 2022).

A weight (outputs, inputs) that is sharded along its outputs is *column-parallel*: it needs all tokens, and gives this
rank's features. One that is sharded along its inputs is *row-parallel*: it takes those features, and gives one term of
a sum over ranks. Between such pairs, as in the norms, each rank keeps only its share of the tokens. So

    y = reduce_scatter(row_parallel(f(column_parallel(all_gather(x)))))

and in the backward pass each of the two collectives is the other's adjoint.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcpar.comm import tree
from hpcpar.core.arrays import Array
from hpcpar.core.errors import InputError
from hpcpar.training import collectives
from hpcpar.training.plan import Bucket, Piece

if TYPE_CHECKING:
    from hpcpar.comm.world import World

_MIN_LOGIT = -50
"""Below the largest. Smaller probabilities would lead to subnormal numbers, which are slow."""


class TensorParallel:
    """The collectives on activations of shape (tokens, features). Making it is not collective.

    Args:
        world: the ranks that split the weights. With one rank, nothing is copied.
        tokens: their number over all these ranks, which need not divide evenly.

    Attributes:
        own: the slice of the tokens that this rank keeps.

    >>> import hpcpar as hp, numpy as np
    >>> world = hp.init("cpu")
    >>> parallel = TensorParallel(world, tokens=5)
    >>> total = parallel.all_gather(parallel.reduce_scatter(np.ones((5, 2))))
    >>> total.shape, bool((total == world.size).all())
    ((5, 2), True)
    """

    def __init__(self, world: World, tokens: int) -> None:
        self._world = world
        self._tokens = tokens
        self.own = Piece("", tokens).of(world.rank, world.size)

    def all_gather(self, x: Array) -> Array:
        """All tokens, from this rank's `x`. Collective."""
        self._check(x, self.own.stop - self.own.start)
        if self._world.size == 1:
            return x
        whole = self._world.xp.empty((self._tokens, x.shape[1]), x.dtype)
        whole[self.own] = x
        self._run(collectives.all_gather, whole)
        return whole

    def reduce_scatter(self, term: Array) -> Array:
        """This rank's tokens of the sum of all ranks' `term`, which has all tokens and is overwritten. Collective."""
        self._check(term, self._tokens)
        if self._world.size == 1:
            return term
        term = self._world.xp.ascontiguousarray(term)
        self._run(collectives.reduce_scatter, term)
        return term[self.own].copy()

    def _check(self, x: Array, tokens: int) -> None:
        if x.ndim != 2 or len(x) != tokens:
            raise InputError(f"rank {self._world.rank} must give ({tokens} tokens, features), not {x.shape}")

    def _run(self, collective: Callable[..., collectives.Collective], whole: Array) -> None:
        ranks = list(range(self._world.size))
        bucket = Bucket(ranks, ranks, [Piece("activations", whole.size, row=whole.shape[1])])
        for transfer in collective(self._world, bucket, {"activations": whole.reshape(-1)}):
            transfer.post().wait()


def cross_entropy(world: World, logits: Array, targets: Any, first: int = 0) -> tuple[Array, Callable[[Any], Array]]:
    """The vocabulary-parallel loss: three numbers travel for each token, and no logits. Collective.

    Args:
        world: the ranks that split the vocabulary.
        logits: (tokens, this rank's words), which are at least one. They are overwritten.
        targets: (tokens,), each token's word in the whole vocabulary, in NumPy.
        first: this rank's first word.

    Returns:
        Each token's loss, on every rank; and a function, for one call, from the gradient of the sum of the losses
        to that of this rank's logits.
    """
    xp = world.xp
    (own,) = np.nonzero((first <= targets) & (targets < first + logits.shape[1]))
    rows = xp.arange(len(own)) if len(own) == len(targets) else xp.asarray(own)
    words = xp.asarray(targets[own] - first)
    row_max = logits.max(axis=1)
    target_logits = logits[rows, words]
    xp.maximum(xp.subtract(logits, row_max[:, None], out=logits), _MIN_LOGIT, out=logits)
    totals = xp.exp(logits, out=logits).sum(axis=1)
    if world.size > 1:
        own_terms = xp.zeros_like(row_max)
        own_terms[rows] = target_logits
        own_max = row_max
        row_max, totals, target_logits = tree.reduce(world, "Loss", (own_max, totals, own_terms), _merge)
        logits *= xp.exp(xp.maximum(own_max - row_max, _MIN_LOGIT / 2))[:, None]

    def backward(dloss: Any) -> Array:
        logits[rows, words] -= totals[rows] if world.size > 1 else totals
        return xp.multiply(logits, (dloss / totals)[:, None], out=logits)

    return row_max - target_logits + xp.log(totals), backward


def _merge(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
    """The (largest logit, sum of exp(logit - largest), target's logit) of two parts of the vocabulary."""
    largest = np.maximum(a[0], b[0])
    return largest, a[1] * np.exp(a[0] - largest) + b[1] * np.exp(b[0] - largest), a[2] + b[2]

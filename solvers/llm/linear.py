"""The operations that have parameters: a linear layer, a bias, RMSNorm and the embedding.

Each returns its result and its backward function, which maps the result's gradient to the argument's (dgrad). That
function does not touch the parameters' gradients (wgrad): it appends calls to a deferred list, so that a zero-bubble
schedule can run them later. Parameters are looked up at each use, because full sharding gathers them anew.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

import hpcpar as hp
from hpcpar.solvers.llm import kernels
from hpcpar.solvers.llm.kernels import Array
from hpcpar.solvers.llm.packed import Packed
from hpcpar.solvers.llm.placements import lora_names

Backward: TypeAlias = Callable[[Array], Array]

_ELEMENTS_AT_ONCE = 1 << 22
"""Of a weight gradient's product, which bounds the temporary array that is added to a gradient."""


class Operations:
    """On these parameters' `values`. Those with `gradients` are trained. Products are of the type `precision`."""

    def __init__(
        self,
        world: hp.World,
        values: Mapping[str, Array],
        gradients: Mapping[str, Array],
        deferred: list[Callable[[], None]],
        precision: str,
        lora_scale: float,
    ) -> None:
        self._world = world
        self._values = values
        self._gradients = gradients
        self._deferred = deferred
        self._dtype = np.dtype(precision)
        self._lora_scale = lora_scale

    def narrow(self, x: Array) -> Array:
        """In the type of products."""
        return x.astype(self._dtype, copy=False)

    def _product(self, a: Array, b: Array) -> Array:
        return (self.narrow(a) @ self.narrow(b)).astype(np.float32, copy=False)

    def _defer_sum(self, name: str, term: Callable[[], Array]) -> None:
        """Find a small gradient now, which frees what it is made from, and add it later."""

        def add(found: Array) -> None:
            total = self._gradients[name]
            total += found

        if name in self._gradients:
            self._deferred.append(functools.partial(add, term()))

    def _add_weight_gradient(self, name: str, x: Array, dy: Array) -> None:
        gradient = self._gradients[name]
        step = -(-_ELEMENTS_AT_ONCE // max(x.shape[1], 1))
        for rows in (slice(start, start + step) for start in range(0, len(gradient), step)):
            target = gradient[rows]
            target += self._product(dy[:, rows].transpose(), x)

    def _multiply(self, name: str, x: Array) -> tuple[Array, Backward]:
        weight = self._values[name]
        y = weight.project(x) if isinstance(weight, Packed) else self._product(x, weight.transpose())
        saved = x if name in self._gradients else None

        def backward(dy: Array) -> Array:
            dy = self.narrow(dy)
            if saved is not None:
                self._deferred.append(functools.partial(self._add_weight_gradient, name, saved, dy))
            return self._product(dy, self._values[name])

        return y, backward

    def linear(self, name: str, x: Array) -> tuple[Array, Backward]:
        """x times the transposed weight, with its adapter if it has one, and without its bias."""
        y, weight_backward = self._multiply(name, x)
        a, b = lora_names(name)
        if a not in self._values:
            return y, weight_backward
        low_rank, a_backward = self._multiply(a, x)
        adapted, b_backward = self._multiply(b, self._lora_scale * low_rank)
        y += adapted

        def backward(dy: Array) -> Array:
            dx = weight_backward(dy)
            dx += a_backward(self._lora_scale * b_backward(dy))
            return dx

        return y, backward

    def add_bias(self, name: str, y: Array) -> Backward:
        """In place, if there is such a bias."""
        if name in self._values:
            y += self._values[name]

        def backward(dy: Array) -> Array:
            self._defer_sum(name, lambda: dy.sum(axis=0))
            return dy

        return backward

    def rms_norm(self, name: str, x: Array, epsilon: float) -> tuple[Array, Backward]:
        """Of each row."""
        world = self._world
        width = x.shape[1]
        scale = (kernels.row_dots(world, x, x) / width + epsilon) ** -0.5
        normalized = x * scale

        def backward(dy: Array) -> Array:
            self._defer_sum(name, lambda: kernels.column_dots(world, dy, normalized))
            dx = dy * self._values[name]
            dx -= normalized * (kernels.row_dots(world, dx, normalized) / width)
            dx *= scale
            return dx

        return normalized * self._values[name], backward

    def embed(self, name: str, rows: Any, padding: int) -> tuple[Array, Callable[[Array], None]]:
        """These `rows` of a table, or zeros for those outside it. The row `padding` gets no gradient, as in torch."""
        xp = self._world.xp
        table = self._values[name]
        is_inside = (rows >= 0) & (rows < len(table))
        x = table.take(xp.asarray(rows * is_inside), axis=0)
        if not is_inside.all():
            x *= xp.asarray(is_inside[:, None])
        counted = np.where(is_inside & (rows != padding), rows, -1)

        def backward(dy: Array) -> None:
            if name in self._gradients:
                add = kernels.add_to_embeddings
                self._deferred.append(lambda: add(self._world, self._gradients[name], counted, dy, -1))

        return x, backward

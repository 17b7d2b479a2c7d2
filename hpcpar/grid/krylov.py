"""`hp.cg`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hpcpar.comm.library import mpi
from hpcpar.comm.world import World
from hpcpar.grid.field import Field
from hpcpar.io.errors import RunError

Operator = Callable[[Any, Any], Any]


class Convergence(NamedTuple):
    """How an iterative solve ended."""

    converged: bool
    iterations: int
    residual: float
    """Relative to the right-hand side."""


def cg(
    world: World,
    multiply: Operator,
    b: Any,
    x: Any,
    *,
    precondition: Operator | None = None,
    rtol: float = 1e-8,
    atol: float = 0.0,
    max_iterations: int = 10_000,
) -> Convergence:
    """Solve A x = b in place, from the guess in `x`, by preconditioned conjugate gradients. Collective.

    `multiply(out, v)` sets `out` to A v, and `precondition(out, v)` to about A^-1 v; both are symmetric (or Hermitian)
    and positive definite. Vectors are Fields, which give the same bits on any number of ranks, or arrays of this rank's
    own unknowns. It stops once sqrt(r . precondition(r)) is below `atol`, or `rtol` times its value for r = b.
    """
    if isinstance(x, Field):
        r, p, q = (x.grid.field(x.dtype, x.components) for _ in range(3))
    else:
        r, p, q = (world.xp.zeros_like(x) for _ in range(3))
    xs, bs, rs, ps, qs = (v.owned if isinstance(v, Field) else v for v in (x, b, r, p, q))

    def dot(u: Any, v: Any) -> float:
        if isinstance(u, Field):
            return float(u.dot(v).real)
        total = np.array([world.xp.vdot(u, v).item().real])
        world.comm.Allreduce(mpi().IN_PLACE, total)
        return float(total[0])

    def preconditioned(v: Any) -> float:
        """Leaves the result in q."""
        if precondition:
            precondition(q, v)
        else:
            qs[...] = v.owned if isinstance(v, Field) else v
        return dot(v, q)

    if (whole := preconditioned(b)) == 0:
        xs[...] = 0
        return Convergence(True, 0, 0.0)
    multiply(q, x)
    rs[...] = bs - qs
    size, iteration, goal = preconditioned(r), 0, max(rtol**2 * whole, atol**2)
    ps[...] = qs
    while not 0 <= size <= goal and iteration < max_iterations:
        multiply(q, p)
        if not (size > 0 and (curvature := dot(p, q)) > 0):
            raise RunError("conjugate gradients met a matrix or a preconditioner that is not positive definite")
        xs += (size / curvature) * ps
        rs -= (size / curvature) * qs
        before, size, iteration = size, preconditioned(r), iteration + 1
        ps *= size / before
        ps += qs
    return Convergence(size <= goal, iteration, math.sqrt(abs(size / whole)))

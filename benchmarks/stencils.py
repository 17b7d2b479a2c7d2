"""Stencils on the grid, as a user writes them."""

import itertools
from typing import Any

import numpy as np
from harness import Rows, best, noise, ours, peer

import hpcpar as hp

SIDE, STEPS, DEPTH = 256, 20, 4
WEIGHTS = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)


@hp.kernel
def diffuse(i: int, j: int, k: int, v: Any, u: Any, r: float) -> None:
    around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k] + u[i, j, k - 1] + u[i, j, k + 1]
    v[i, j, k] = u[i, j, k] + r * (around - 6.0 * u[i, j, k])


def shell(p: Any, i: int, j: int, k: int, d: int) -> float:
    return (p[i - d, j, k] + p[i + d, j, k]) + (p[i, j - d, k] + p[i, j + d, k]) + (p[i, j, k - d] + p[i, j, k + d])


@hp.kernel(fma=True)
def leapfrog(i: int, j: int, k: int, other: Any, p: Any, courant: Any) -> None:
    laplacian = 3 * WEIGHTS[0] * p[i, j, k]
    for d in range(1, 5):
        laplacian += WEIGHTS[d] * shell(p, i, j, k, d)
    other[i, j, k] = 2 * p[i, j, k] - other[i, j, k] + courant[i, j, k] * laplacian


@hp.kernel(fma=True)
def scale(i: int, j: int, k: int, v: Any, u: Any) -> None:
    v[i, j, k] = 0.999 * u[i, j, k]


@hp.kernel(fma=True)
def blend(i: int, j: int, k: int, v: Any, u: Any, c: Any) -> None:
    v[i, j, k] = u[i, j, k] - c[i, j, k] * v[i, j, k]


def time_stencil(world: hp.World, name: str, side: int = SIDE) -> dict[str, float]:
    """A step, and a kernel that only reads and writes the same fields."""
    grid = hp.Grid(world, (side,) * 3, halo=1 if name == "heat" else 4, corners=False)
    u, v, courant = noise(grid, np.float32), noise(grid, np.float32), grid.field(np.float32)
    courant.data = 0.1
    kernel, given, stream = (
        (diffuse, 0.1, (scale, v, u)) if name == "heat" else (leapfrog, courant, (blend, v, u, courant))
    )

    def step() -> None:
        grid.apply(kernel, v, u, given, exchange=[u])
        u.swap(v)

    return best(world, {"step": step, "stream": lambda: grid.apply(*stream)}, STEPS, 5)


def time_blocked(world: hp.World, depth: int = DEPTH) -> dict[str, float]:
    """A step of heat, when one sweep takes several behind a deeper halo. It is periodic, so it also fills that."""
    grid = hp.Grid(world, (SIDE,) * 3, halo=depth, periodic=True)
    u, v, check = noise(grid, np.float32), grid.field(np.float32), grid.field(np.float32)
    between = [grid.scratch(np.float32) for _ in range(depth - 1)]

    def sweep() -> None:
        grid.exchange(u)
        pairs = itertools.pairwise([u, *between, v])
        grid.fuse(*((diffuse, (new, old, 0.1), depth - n) for n, (old, new) in enumerate(pairs, 1)))
        u.swap(v)

    check.owned = u.owned
    sweep()
    for _ in range(depth):
        grid.apply(diffuse, v, check, 0.1, exchange=[check])
        check.swap(v)
    np.testing.assert_array_equal(u.owned, check.owned)
    return {"step": best(world, {"sweep": sweep}, STEPS // depth, 5)["sweep"] / depth}


def _race(name: str, work: str) -> Rows:
    runs = [
        (ours(1, time_stencil, name), peer("devito_stencils.py", name, SIDE, STEPS), ours(2, time_stencil, name))
        for _ in range(2)
    ]
    one, devito, two = ({key: min(run[key] for run in kind) for key in kind[0]} for kind in zip(*runs, strict=True))

    def rate(run: dict[str, float], key: str = "step") -> str:
        return f"{SIDE**3 / run[key] / 1e6:,.0f} M points/s"

    def row(work: str, run: dict[str, float]) -> tuple[str, ...]:
        ratio = f"{devito['seconds'] / run['step']:.2f}x"
        return (
            work,
            rate(run),
            f"Devito: {rate(devito, 'seconds')}",
            ratio,
            f"{one['stream'] / run['step']:.0%} of memory",
        )

    yield row(f"{work}, {SIDE}^3 float32, one core", one)
    if name == "heat":
        yield row(
            f"the same, {DEPTH} steps in a sweep", min((ours(1, time_blocked) for _ in runs), key=lambda r: r["step"])
        )
    stream, step = (f"{one[key] / two[key] / 2:.0%} efficiency" for key in ("stream", "step"))
    yield (
        f"{work}, 2 ranks",
        rate(two),
        f"its memory traffic alone: {stream}",
        step,
        f"{two['stream'] / two['step']:.0%} of memory",
    )


BENCHMARKS = {"heat": lambda: _race("heat", "heat"), "acoustic": lambda: _race("acoustic", "8th-order acoustic")}

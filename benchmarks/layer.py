"""The decomposition layer: a stencil, the halo exchange, exact sums and memory."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from harness import best, ours, peak_megabytes, peer

import hpcpar as hp

Rows = Iterator[tuple[str, str, str, str]]


@hp.kernel
def diffuse(i: int, j: int, k: int, v: Any, u: Any, r: float) -> None:
    around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k] + u[i, j, k - 1] + u[i, j, k + 1]
    v[i, j, k] = u[i, j, k] + r * (around - 6.0 * u[i, j, k])


@hp.kernel
def scale(i: int, j: int, k: int, v: Any, u: Any) -> None:
    v[i, j, k] = 0.999 * u[i, j, k]


def noise(grid: hp.Grid, dtype: type) -> hp.Field:
    field, rng = grid.field(dtype), np.random.default_rng(grid.world.rank)
    for plane in field.data:
        plane[...] = 1 + rng.random(plane.shape)
    return field


def time_heat(world: hp.World) -> dict[str, float]:
    grid = hp.Grid(world, (256, 256, 256))
    u, v = noise(grid, np.float32), noise(grid, np.float32)

    def step() -> None:
        grid.apply(diffuse, v, u, 0.1, exchange=[u])
        u.swap(v)

    return best(world, {"step": step, "stream": lambda: grid.apply(scale, v, u)}, 20, 5)


def heat() -> Rows:
    runs = [(ours(1, time_heat), peer("devito_heat.py", 256, 20), ours(2, time_heat)) for _ in range(3)]
    one, devito, two = ({key: min(run[key] for run in kind) for key in kind[0]} for kind in zip(*runs, strict=True))

    def rate(seconds: float) -> str:
        return f"{256**3 / seconds / 1e6:,.0f} M points/s"

    ratio = devito["seconds"] / one["step"]
    yield "heat, 256^3 float32, one core", rate(one["step"]), f"Devito: {rate(devito['seconds'])}", f"{ratio:.2f}x"
    limit = f"scaling an array: {one['stream'] / two['stream'] / 2:.0%} efficiency"
    yield "heat, 2 ranks", rate(two["step"]), limit, f"{one['step'] / two['step'] / 2:.0%} efficiency"


def _by_hand(grid: hp.Grid, array: np.ndarray, persistent: bool) -> Callable[[], None]:
    """The textbook exchange: subarray types, one axis after the other, which carries the corners along."""
    from mpi4py import MPI

    cart = MPI.COMM_WORLD.Create_cart(grid.ranks, periods=[True] * 3)

    def plane(axis: int, index: int) -> list[Any]:
        sizes = [1 if a == axis else n for a, n in enumerate(array.shape)]
        starts = [index * (a == axis) for a in range(3)]
        return [array, 1, MPI.DOUBLE.Create_subarray(array.shape, sizes, starts).Commit()]

    shifts, rounds = [], []
    for axis, n in enumerate(array.shape):
        below, above = cart.Shift(axis, 1)
        pair = [
            (plane(axis, 1), below, 0, plane(axis, n - 1), above, 0),
            (plane(axis, n - 2), above, 1, plane(axis, 0), below, 1),
        ]
        shifts += pair
        rounds.append([cart.Recv_init(*shift[3:]) for shift in pair] + [cart.Send_init(*shift[:3]) for shift in pair])

    def exchange() -> None:
        if persistent:
            for requests in rounds:
                MPI.Prequest.Startall(requests)
                MPI.Request.Waitall(requests)
        else:
            for shift in shifts:
                cart.Sendrecv(*shift)

    return exchange


def time_halo(world: hp.World, n: int) -> dict[str, float]:
    grid = hp.Grid(world, (n, n, n), periodic=True)
    u = noise(grid, np.float64)
    theirs = u.data.copy()
    works = {"ours": lambda: grid.exchange(u), "blocking": _by_hand(grid, theirs, False)}
    times = best(world, works | {"persistent": _by_hand(grid, theirs, True)}, 100)
    if not np.array_equal(u.data, theirs):
        raise hp.RunError("the two exchanges disagree")
    return times


def halo() -> Rows:
    for n in (64, 256):
        times = ours(2, time_halo, n)
        mine, theirs = times["ours"] * 1e6, min(times["blocking"], times["persistent"]) * 1e6
        yield (
            f"halo exchange, {n}^3 float64, 2 ranks",
            f"{mine:.0f} us",
            f"mpi4py by hand: {theirs:.0f} us",
            f"{theirs / mine:.2f}x",
        )


def time_sum(world: hp.World, dtype: str, decades: int) -> dict[str, float]:
    u, rng = hp.Grid(world, (256, 256, 256)).field(dtype), np.random.default_rng(0)
    u.owned = rng.standard_normal(u.shape) * 10.0 ** rng.uniform(-decades / 2, decades / 2, u.shape)
    plain = np.ascontiguousarray(u.owned)
    return best(world, {"exact": u.sum, "plain": plain.sum}, 3)


def sums() -> Rows:
    for dtype, decades in [("float32", 0), ("float64", 0), ("float64", 200)]:
        exact, plain = (seconds * 1e3 for seconds in ours(1, time_sum, dtype, decades).values())
        work = f"exact sum, 256^3 {dtype}" + f", spread over {decades} decades" * bool(decades)
        yield work, f"{exact:.1f} ms", f"NumPy's plain sum: {plain:.1f} ms", f"{exact / plain:.1f}x its time"


def weigh_heat(world: hp.World, folder: str) -> float:
    peaks = []
    for n in (16, 384):
        grid = hp.Grid(world, (n, n, n), periodic=True)
        u, v = noise(grid, np.float64), grid.field()
        for a, b in itertools.permutations((u, v)):
            grid.apply(diffuse, a, b, 0.1, exchange=[b])
        u.sum()
        u.save(f"{folder}/{n}.h5", "u")
        v.load(f"{folder}/{n}.h5", "u")
        peaks.append(peak_megabytes(world))
    return peaks[1] - peaks[0]


def memory() -> Rows:
    for ranks in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            used, blocks = ours(ranks, weigh_heat, folder), 2 * 8 * 384**3 / ranks / 2**20
        work = f"memory a rank, two 384^3 fields with save and load, {ranks} rank{'s' * (ranks > 1)}"
        yield work, f"{used:.0f} MB", f"its two blocks: {blocks:.0f} MB", f"{used / blocks:.2f}x"


BENCHMARKS = {"heat": heat, "halo": halo, "sums": sums, "memory": memory}

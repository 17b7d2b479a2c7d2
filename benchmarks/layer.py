"""The decomposition layer: the halo exchange, exact sums and memory."""

import itertools
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import Rows, best, noise, ours, peak_megabytes
from stencils import diffuse

import hpcpar as hp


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


BENCHMARKS = {"halo": halo, "sums": sums, "memory": memory}

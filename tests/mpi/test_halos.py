import itertools
import tracemalloc

import numpy as np
import pytest

import hpcpar as hp
from hpcpar.comm import transport
from hpcpar.grid import overlap
from reference import field_of, mirrors, noise

pytestmark = pytest.mark.mpi

GRIDS = [
    {"shape": (23,), "periodic": True, "halo": 3},
    {"shape": (23,), "halo": 2},
    {"shape": (15, 16), "periodic": True, "halo": 2},
    {"shape": (15, 16), "periodic": (False, True), "corners": False},
    {"shape": (16, 9), "periodic": True, "ranks": (0, 1)},
    {"shape": (1, 29), "periodic": True, "halo": 3},
    {"shape": (8, 7, 9), "periodic": (True, False, True)},
    {"shape": (3, 2, 30), "periodic": True, "halo": 4},
    {"shape": (9, 8), "halo": 0},
    {"shape": (2,), "periodic": True},  # these leave ranks idle
    {"shape": (5, 3), "periodic": (True, False), "halo": 2},
]


@pytest.mark.parametrize("settings", GRIDS, ids=str)
def test_exchange_fills_exactly_the_halo(world, settings):
    grid = hp.Grid(world, **settings)
    kinds = [((), np.float64), ((3,), np.float32), ((2, 2), np.complex128), ((), np.int16)]
    index, filled = mirrors(grid)
    fields = [grid.field(dtype, components) for components, dtype in kinds]
    for seed in range(2):  # the second round reuses the plan
        wholes = [noise(field.shape, field.dtype, seed) for field in fields]
        for field, whole in zip(fields, wholes, strict=True):
            field.data = 77
            field.owned = whole[(..., *grid.slices)]
        grid.exchange(*fields, fields[0])
        for field, whole in zip(fields, wholes, strict=True):
            np.testing.assert_array_equal(field.data, np.where(filled, whole[(..., *index)], 77))


@pytest.mark.parametrize("settings", GRIDS, ids=str)
def test_accumulate_is_the_adjoint(world, settings):
    grid = hp.Grid(world, **settings)
    x, y = grid.field(np.float64, 2), grid.field(np.float64, 2)
    x0, y0 = np.random.default_rng(world.rank).integers(-99, 99, (2, *x.data.shape))
    x.data, y.data = x0, y0
    grid.exchange(x)
    grid.accumulate(y)
    assert world.sum(np.vdot(x.data, y0)) == world.sum(np.vdot(x0, y.data))

    index, filled = mirrors(grid)
    expected = np.zeros(grid.shape)
    np.add.at(expected, index, y0[1] * filled)
    np.testing.assert_array_equal(y.owned[1], world.comm.allreduce(expected)[grid.slices])


def test_exchange_allocates_nothing_after_the_first(world):
    grid = hp.Grid(world, (64, 64, 64), periodic=True)
    u, v = grid.field(), grid.field()
    for tracing in (False, True):
        if tracing:
            tracemalloc.start()
        for _ in range(6):
            grid.exchange(u)
            u.swap(v)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * 64 * 8 / 2  # half of one face


def test_many_short_lived_fields(world):
    grid = hp.Grid(world, 40, periodic=True)
    index, _ = mirrors(grid)
    held = []
    for n in range(80):
        held.append(field := field_of(grid, whole := noise(40, seed=n)))
        grid.exchange(field)
        np.testing.assert_array_equal(field.data, whole[index])
        if (n + world.rank) % 7 == 0:
            held.pop()


@hp.kernel
def box_filter(i, j, k, v, u):
    v[i, j, k] = u[i - 2, j - 1, k + 2] + u[i + 2, j + 2, k - 2] * 3 - u[i, j - 2, k] + u[i + 1, j, k]


@pytest.mark.parametrize("shape", [(14, 5, 6), (90, 80, 70)])
@pytest.mark.parametrize("ranks", [None, (1, 1, 0)])
@pytest.mark.parametrize("polls", [0, 2, 100])
def test_overlapped_apply(world, shape, ranks, polls, monkeypatch):
    """The messages are not seen to arrive in so many polls."""
    asked = itertools.cycle(range(polls + 1))
    poll = transport.Transfer.poll
    monkeypatch.setattr(transport.Transfer, "poll", lambda self: next(asked) == polls and poll(self))
    monkeypatch.setattr(overlap, "_CELLS_BETWEEN_POLLS", 1 << 13)
    monkeypatch.setattr(overlap, "_SECONDS_FOR_A_ROWS_END", 1 if polls == 2 else 0)
    shape = shape if ranks is None else shape[::-1]
    grid = hp.Grid(world, shape, periodic=True, halo=2, ranks=ranks)
    u, v = field_of(grid, whole := noise(shape)), grid.field()
    for _ in range(3):
        grid.apply(box_filter, v, u, exchange=[u])
        u.swap(v)
        a, b, c, d = (np.roll(whole, by, (0, 1, 2)) for by in [(2, 1, -2), (-2, -2, 2), (0, 2, 0), (-1, 0, 0)])
        whole = a + b * 3 - c + d
    np.testing.assert_array_equal(u.owned, whole[grid.slices])


def test_boundaries_continue_a_plane(world):
    grid = hp.Grid(world, (15, 14), extent=[(1, 4), (-1, 1)], halo=2)
    u = grid.field()
    x, y = grid.coords()
    u.owned = 2 * x - 3 * y
    grid.exchange(u)
    grid.boundary(u, 0, "low", "dirichlet", lambda x, y: 2 * x - 3 * y)
    grid.boundary(u, 0, "high", "neumann", 2)
    grid.boundary(u, 1, 0, "Neumann", 3)
    grid.boundary(u, 1, 1, "dirichlet", lambda x, y: 2 * x - 3 * y)
    i, j = np.indices(u.data.shape) + np.reshape(grid.offset, (2, 1, 1)) + 0.5
    expected = 2 * (1 + i * 0.2) - 3 * (-1 + j / 7)
    np.testing.assert_allclose(u.data, expected, atol=1e-13)

    u.data[:, -2:] = 0
    grid.exchange(u)
    grid.boundary(u, 1, "high", "dirichlet", 2 * x - 3)
    np.testing.assert_allclose(u.data[2:-2], expected[2:-2], atol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_redistribute_between_pencils(world, dtype):
    whole = noise((2, 9, 8, 10), dtype)
    field = field_of(hp.Grid(world, (9, 8, 10)), whole)
    for ranks, halo in [((1, 0, 0), 0), ((0, 1, 0), 1), ((0, 0, 1), 0), ((1, 1, 0), 1)]:
        grid = hp.Grid(world, (9, 8, 10), ranks=ranks, halo=halo)
        field = field.redistribute(grid)
        assert all(grid.ranks[axis] == 1 for axis in range(3) if ranks[axis])
        np.testing.assert_array_equal(field.owned, whole[(..., *grid.slices)])


def test_gather_and_scatter(world):
    grid = hp.Grid(world, (11, 13), halo=1)
    whole, field = noise((3, 11, 13), np.int32), grid.field(np.int32, 3)
    field.scatter(whole if world.rank == 0 else None)
    np.testing.assert_array_equal(field.owned, whole[(..., *grid.slices)])
    np.testing.assert_equal(field.gather(), whole if world.rank == 0 else None)
    with pytest.raises(hp.InputError, match="shape"):
        field.scatter(whole[0])
    with pytest.raises(hp.InputError, match="do not fit int32"):
        field.scatter(whole + np.int64(2**40))


def test_ranks_that_disagree_are_told(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    with pytest.raises(
        hp.InputError, match=rf"disagree on the grid's shape: \(20, 20\) on rank.*21\) on rank {world.size - 1}"
    ):
        hp.Grid(world, (20, 20 + (world.rank == world.size - 1)))


def test_inside_a_host_code(world):
    from mpi4py import MPI

    host = MPI.COMM_WORLD.Split(world.rank % 2)
    inner = hp.init("cpu", comm=host)
    assert hp.init("cpu", comm=host) is inner
    assert (inner.rank, inner.size) == (host.rank, host.size)
    stray = host.irecv()  # the host's own messages never meet ours

    grid = hp.Grid(inner, 12, periodic=True)
    array = np.zeros(grid.slices[0].stop - grid.slices[0].start + 2)
    array[1:-1] = np.arange(12)[grid.slices]
    grid.exchange(grid.wrap(array))
    np.testing.assert_array_equal(array, (np.arange(len(array)) + grid.offset[0]) % 12)
    host.send("host", host.rank)
    assert stray.wait() == "host"
    with pytest.raises(hp.InputError, match="shape"):
        grid.wrap(array[1:])


def test_balanced_blocks(world):
    work = np.zeros((140, 90))
    work[:70, 10:30] = 1
    even = hp.Grid(world, work.shape)
    grid = even.balanced(field_of(even, work))
    assert world.max(work[grid.slices].sum()) <= 1.1 * work.sum() / world.size
    np.testing.assert_array_equal(field_of(even, work).redistribute(grid).owned, work[grid.slices])


@hp.kernel
def visit(i, j, count):
    count[i, j] += 1


def test_near_covers_the_mask_once(world):
    grid = hp.Grid(world, (901, 875))  # large, as all cells near another rank are taken too
    mask, count = noise(grid.shape) > 4, grid.field(np.int32)
    grid.apply(visit, count, where=grid.near(mask[grid.slices]))
    for i, j in np.argwhere(mask):
        mask[max(i - 8, 0) : i + 9, max(j - 8, 0) : j + 9] = True
    assert (count.owned[mask[grid.slices]] == 1).all()
    assert mask.sum() <= count.sum() < mask.size * 0.6
    assert count.max() == 1


@pytest.mark.parametrize("cell", [(0, 0), (450, 431), (900, 7)])
def test_near_takes_a_vector_for_each_axis(world, cell):
    grid = hp.Grid(world, (901, 875))
    rows, columns = (abs(np.arange(n)[owned] - at) for n, owned, at in zip(grid.shape, grid.slices, cell, strict=True))
    count = grid.field(np.int32)
    grid.apply(visit, count, where=grid.near((rows == 0, columns == 0)))
    assert (count.owned[np.ix_(rows <= 8, columns <= 8)] == 1).all()
    assert world.size > 1 or count.sum() <= 24**2
    with pytest.raises(hp.InputError, match="vectors along the axes"):
        grid.near((rows == 0,))

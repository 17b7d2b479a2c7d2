import math

import numpy as np
import pytest

import hpcpar as hp
from reference import field_of, noise

pytestmark = pytest.mark.mpi


@pytest.fixture(scope="module")
def grid(world):
    return hp.Grid(world, (45, 67))


@pytest.mark.parametrize(("dtype", "decades"), [(np.float64, 0), (np.float64, 140), (np.float32, 17)])
def test_sum_and_dot_equal_fsum(grid, dtype, decades):
    scales = 10.0 ** np.random.default_rng(1).uniform(-decades, decades, (2, 2, *grid.shape))
    a, b = (noise(scales.shape) * scales).astype(dtype)
    u, v = field_of(grid, a), field_of(grid, b)
    grid.exchange(u, v)  # halos must not count
    assert u.sum() == math.fsum(a.flat)
    assert u.dot(v) == math.fsum((a.astype(float) * b).flat)
    assert (u.min(), u.max()) == (a.min(), a.max())
    assert type(u.sum()) is type(u.max()) is float


def test_complex(grid):
    a, b = noise((2, *grid.shape), np.complex128)
    u, v = field_of(grid, a), field_of(grid, b)
    assert u.sum() == complex(math.fsum(a.real.flat), math.fsum(a.imag.flat))
    real = math.fsum(np.ravel([a.real * b.real, a.imag * b.imag]))
    assert u.dot(v) == complex(real, math.fsum(np.ravel([a.real * b.imag, -a.imag * b.real])))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.bool_])
def test_integers_do_not_overflow(grid, dtype):
    a, b = noise((2, *grid.shape), dtype)
    u, v = field_of(grid, a), field_of(grid, b)
    assert u.sum() == a.astype(object).sum()
    assert u.dot(v) == (a.astype(object) * b.astype(object)).sum()
    assert (u.min(), u.max()) == (int(a.min()), int(a.max()))


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        (math.nan, 1, [math.nan] * 3),
        (1, math.nan, [math.nan] * 3),
        (1, math.inf, [math.inf, 0, math.inf]),
        (-math.inf, 1, [-math.inf, -math.inf, 1]),
        (-math.inf, math.inf, [math.nan, -math.inf, math.inf]),
        (1.7e308, 1.7e308, [math.inf, 0, 1.7e308]),
    ],
)
def test_special_values(grid, first, last, expected):
    whole = np.zeros(grid.shape)
    whole[0, 0], whole[-1, -1] = first, last
    u = field_of(grid, whole)
    np.testing.assert_equal([u.sum(), u.min(), u.max()], expected)


def test_world_reductions(world):
    values = [1e16, 1.0, -1e16, 0.1, 3.0, -2.5, 1e-9][: world.size]
    assert world.sum(values[world.rank]) == math.fsum(values)
    assert (world.min(values[world.rank]), world.max(values[world.rank])) == (min(values), max(values))
    assert world.sum(0.5 if world.rank else 0) == 0.5 * (world.size - 1)
    assert world.sum(1j) == world.size * 1j
    assert world.max(2**60 + world.rank) == 2**60 + world.size - 1
    assert world.broadcast({"from": world.rank}, world.size - 1) == {"from": world.size - 1}
    mine = np.array([world.rank, -world.rank, math.nan if world.rank == world.size - 1 else 0.0])
    np.testing.assert_equal(world.max(mine), [world.size - 1, 0, math.nan])
    np.testing.assert_equal(world.min(mine), [0, 1 - world.size, math.nan])
    np.testing.assert_equal(world.sum(np.array([1, world.rank])), [world.size, sum(range(world.size))])


def test_split_and_mesh(world):
    half = world.split(world.rank % 2)
    assert half.sum(world.rank) == sum(range(world.rank % 2, world.size, 2))
    assert world.split("ab"[world.rank % 2]) is half
    inner = 2 if world.size % 2 == 0 else 1
    mesh = world.mesh(data=-1, model=inner)
    assert (mesh.data.rank, mesh["model"].rank) == divmod(world.rank, inner)
    assert (mesh.data.size, mesh.model.size) == (world.size // inner, inner)
    with pytest.raises(hp.InputError, match="multiply"):
        world.mesh(data=world.size + 1)


def test_ranks_in_different_reductions_are_told(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    with pytest.raises(RuntimeError, match="different collective calls: sum and max"):
        (world.sum if world.rank else world.max)(1.0)
    assert world.sum(np.array([200], np.uint8)) == [200 * world.size]


def test_shuffle(world):
    def rows(rank):
        random = np.random.default_rng(rank)
        n = 0 if rank == 1 else 20 + rank
        return random.integers(world.size, size=n), random.normal(size=(n, 2, 3)), random.random(n) < 0.5

    everyone = [np.concatenate(parts) for parts in zip(*map(rows, range(world.size)), strict=True)]
    np.testing.assert_equal(world.shuffle(*rows(world.rank)), [a[everyone[0] == world.rank] for a in everyone[1:]])
    with pytest.raises(hp.InputError, match="one destination"):
        world.shuffle(np.array([world.size if world.rank == 0 else 0]), np.zeros(1))

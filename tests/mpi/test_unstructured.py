import numpy as np
import pytest

import hpcpar as hp
from reference import field_of, noise

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize(("shape", "dtype"), [((), np.int64), ((2, 3), np.float64)])
def test_forward_and_reverse(world, shape, dtype):
    """Ids are scattered over all 64 bits. Ghosts repeat and may be a rank's own; rank 1 has nothing at all."""
    rng, ids = np.random.default_rng(0), noise(60, np.int64)
    owners = rng.choice([rank for rank in range(world.size) if rank != 1], 60)
    wanted = [rng.integers(0, 60, 0 if rank == 1 else 25) for rank in range(world.size)]
    whole, mine = rng.integers(-99, 99, (60, *shape)).astype(dtype), np.flatnonzero(owners == world.rank)
    exchange = hp.Exchange(world, ids[mine], ids[wanted[world.rank]])
    for factor in (1, 2):
        values = factor * np.concatenate([whole[mine], 0 * whole[wanted[world.rank]]])
        exchange.forward(values)
        np.testing.assert_equal(values[len(mine) :], factor * whole[wanted[world.rank]])
    exchange.reverse(values)
    copies = 1 + np.bincount(np.concatenate(wanted), minlength=60)
    np.testing.assert_equal(values[: len(mine)].T, 2 * whole[mine].T * copies[mine])


def test_wrong_ids_are_one_error_on_all_ranks(world):
    with pytest.raises(hp.InputError, match="the ghost -5, which no rank owns"):
        hp.Exchange(world, [world.rank], [-5] * (world.rank == world.size - 1))
    with pytest.raises(hp.InputError, match="the id 0 is owned twice"):
        hp.Exchange(world, [world.rank] + [0] * (world.rank == world.size - 1), [])
    with pytest.raises(hp.InputError, match="a row of integers"):
        hp.Exchange(world, [0.5] if world.rank == 0 else [], [])


def test_conjugate_gradients_on_arrays(world):
    root, scales = noise((12, 12), np.complex128), 10.0 ** np.arange(-3, 3, 0.5)
    matrix, b = scales[:, None] * (root @ root.conj().T + 20 * np.eye(12)) * scales, noise(12, np.complex128, 1)
    mine = np.array_split(np.arange(12), world.size)[world.rank]

    def multiply(out, v):
        out[...] = matrix[mine] @ np.concatenate(world.comm.allgather(v))

    def jacobi(out, v):
        out[...] = v / matrix.diagonal()[mine]

    x = np.zeros(len(mine), complex)
    assert not hp.cg(world, multiply, b[mine], x.copy(), max_iterations=14).converged
    assert hp.cg(world, multiply, b[mine], x, precondition=jacobi, rtol=1e-12, max_iterations=14).converged
    np.testing.assert_allclose(x, np.linalg.solve(matrix, b)[mine], rtol=1e-9)
    matrix *= -1
    with pytest.raises(hp.RunError, match="not positive definite"):
        hp.cg(world, multiply, b[mine], 0 * x)


def test_conjugate_gradients_on_fields(world):
    grid, diagonal = hp.Grid(world, (9, 8)), 1.0 + np.arange(72).reshape(9, 8) % 3
    x, b = grid.field(), field_of(grid, noise(grid.shape))

    def multiply(out, v):
        out.owned = diagonal[grid.slices] * v.owned

    assert hp.cg(world, multiply, b, x)[:2] == (True, 3)  # a round for each distinct eigenvalue
    np.testing.assert_allclose(x.owned, b.owned / diagonal[grid.slices])

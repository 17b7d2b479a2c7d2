"""Poisson's equation on the unit square, by conjugate gradients: mpiexec -n 4 python poisson.py"""

import hpcpar as hp


@hp.kernel
def minus_laplacian(i, j, out, u, per_h2):
    out[i, j] = per_h2 * (4 * u[i, j] - u[i - 1, j] - u[i + 1, j] - u[i, j - 1] - u[i, j + 1])


def multiply(out, u):
    for axis in (0, 1):
        for side in ("low", "high"):
            grid.boundary(u, axis, side, "dirichlet", 0)
    grid.apply(minus_laplacian, out, u, grid.spacing[0] ** -2, exchange=[u])


world = hp.init()
grid = hp.Grid(world, (128, 128), corners=False)
f, u = grid.field(), grid.field()
f.owned = 1

result = hp.cg(world, multiply, f, u, rtol=1e-10)
world.print(f"{result.iterations} iterations; the peak is {u.max():.5f}")  # the series solution has 0.07367

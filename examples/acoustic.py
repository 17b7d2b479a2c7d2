"""A sound pulse meets a faster layer: mpiexec -n 4 python acoustic.py

The wave equation p_tt = c^2 (p_xx + p_yy), to eighth order in space and second in time, in a 2 km square that is
periodic along x. The surface at y = 0 is free and the floor is rigid. Writes the last pressure into acoustic/.
"""

import hpcpar as hp

WEIGHTS = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)  # of the second derivative, from the center outward


def laplacian(p, i, j):
    total = 2 * WEIGHTS[0] * p[i, j]
    for d in range(1, 5):
        total += WEIGHTS[d] * (p[i - d, j] + p[i + d, j] + p[i, j - d] + p[i, j + d])
    return total


@hp.kernel
def leapfrog(i, j, other, p, courant):
    """`other` holds the step before, and is given the step after."""
    other[i, j] = 2 * p[i, j] - other[i, j] + courant[i, j] ** 2 * laplacian(p, i, j)


world = hp.init()
grid = hp.Grid(world, (200, 200), extent=[(0, 2000), (0, 2000)], periodic=(True, False), halo=4, corners=False)
p, other, courant = grid.field(), grid.field(), grid.field()
x, y = grid.coords()
dt = 1e-3
courant.owned = world.xp.where(y < 1200, 1500.0, 3000.0) * dt / grid.spacing[0]
p.owned = other.owned = world.xp.exp(-((x - 1000) ** 2 + (y - 600) ** 2) / 50**2)

run = hp.Run(world, "acoustic", state={"p": p, "before": other}, case={"dt": dt})
for _ in run.steps(600, checkpoint_every="5min"):
    grid.boundary(p, 1, "low", "dirichlet", 0)
    grid.boundary(p, 1, "high", "neumann", 0)
    grid.apply(leapfrog, other, p, courant, exchange=[p])
    p.swap(other)
p.save("acoustic/pressure.h5", "pressure")
world.print(f"norm {p.dot(p) ** 0.5!r}")

"""The heat equation in a periodic cube: mpiexec -n 4 python heat.py"""

import numpy as np

import hpcpar as hp


@hp.kernel
def diffuse(i, j, k, v, u, r):
    around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k] + u[i, j, k - 1] + u[i, j, k + 1]
    v[i, j, k] = u[i, j, k] + r * (around - 6.0 * u[i, j, k])


world = hp.init()
grid = hp.Grid(world, (64, 64, 64), periodic=True)
u, v = grid.field(np.float32), grid.field(np.float32)
x, y, z = grid.coords()
u.owned = world.xp.exp(-100 * ((x - 0.5) ** 2 + (y - 0.5) ** 2 + (z - 0.5) ** 2))

for _ in hp.Run(world, "heat", state={"u": u}).steps(200, checkpoint_every=50):  # resumes by itself
    grid.apply(diffuse, v, u, 0.1, exchange=[u])
    u.swap(v)
world.print(f"total {u.sum()!r}, peak {u.max()!r}")

"""A stencil in Devito. Arguments: heat or acoustic, cells a side, steps. Prints its best seconds a step as JSON."""

import json
import sys

import numpy as np
from devito import Eq, Function, Grid, Operator, TimeFunction

n, steps = map(int, sys.argv[2:])
grid = Grid(shape=(n, n, n), extent=(n - 1.0,) * 3, dtype=np.float32)
if sys.argv[1] == "heat":
    u = TimeFunction(name="u", grid=grid, space_order=2)
    update = u + 0.1 * u.laplace
else:
    u, courant = TimeFunction(name="u", grid=grid, space_order=8, time_order=2), Function(name="c", grid=grid)
    courant.data[:] = 0.1
    update = 2 * u - u.backward + courant * u.laplace
u.data[:] = 1 + np.random.default_rng(0).random((n, n, n), np.float32)
operator = Operator(Eq(u.forward, update), subs=grid.spacing_map)
runs = [sum(section.time for section in operator.apply(time_m=0, time_M=steps - 1).values()) for _ in range(6)]
print(json.dumps({"seconds": min(runs[1:]) / steps}))

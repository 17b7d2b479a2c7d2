"""The 7-point heat stencil in Devito. Arguments: cells a side, steps. Prints its best seconds a step as JSON."""

import json
import sys

import numpy as np
from devito import Eq, Grid, Operator, TimeFunction

n, steps = map(int, sys.argv[1:])
grid = Grid(shape=(n, n, n), extent=(n - 1.0,) * 3, dtype=np.float32)
u = TimeFunction(name="u", grid=grid, space_order=2)
u.data[0] = 1 + np.random.default_rng(0).random((n, n, n), np.float32)
operator = Operator(Eq(u.forward, u + 0.1 * u.laplace), subs=grid.spacing_map)
runs = [sum(section.time for section in operator.apply(time_M=steps - 1).values()) for _ in range(6)]
print(json.dumps({"seconds": min(runs[1:]) / steps}))

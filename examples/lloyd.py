"""Lloyd's relaxation moves each point to its cell's centroid: mpiexec -n 4 python lloyd.py"""

import numpy as np

import hpcpar as hp
from hpcpar.solvers.voronoi import tessellate

COUNT = 1000
world, box = hp.init(), hp.Box(periodic=True)
first, stop = (COUNT * rank // world.size for rank in (world.rank, world.rank + 1))
points = np.random.default_rng(0).random((COUNT, 3))[first:stop]

run = hp.Run(world, "lloyd", state={"points": hp.Shard(points, start=(first, 0), shape=(COUNT, 3))})
for step in run.steps(21):  # resumes by itself
    cells = tessellate(points, box, world)
    points[...] = cells.centroid
    if step % 5 == 0:
        spread = np.sqrt(world.sum(np.sum((cells.volume * COUNT - 1) ** 2)) / COUNT)
        world.print(f"step {step}: the volumes spread by {spread:.6f} of their mean")

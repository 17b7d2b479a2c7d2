"""Small sets of points, for `hpcpar warm`."""

from pathlib import Path

import numpy as np

import hpcpar as hp
from hpcpar.solvers.voronoi.files import tessellate_file


def run(world: hp.World, folder: Path) -> None:
    """Random points, and a lattice with rounded coordinates, which needs exact arithmetic. On one rank."""
    lattice = np.indices((4, 4, 4)).reshape(3, -1).transpose()
    face_centered = (lattice[lattice.sum(axis=1) % 2 == 0] + 0.3) * 0.9
    box = hp.Box([(0, 3.6)] * 3, periodic=True)
    for name, points in {"random": 3.6 * np.random.default_rng(0).random((100, 3)), "lattice": face_centered}.items():
        np.savetxt(folder / "points.txt", points, header="x y z", comments="")
        for indices in (False, True):
            tessellate_file(folder / "points.txt", folder / f"{name}-{indices}", world, box=box, indices=indices)

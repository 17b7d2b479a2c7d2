"""A small case, for `hpcpar warm`."""

from pathlib import Path

import h5py
import numpy as np

import hpcpar as hp
from hpcpar.solvers.flux.evolution import evolve


def run(world: hp.World, folder: Path) -> None:
    """A dipole with flows and diffusion, on one rank."""
    theta = np.linspace(0, np.pi, 18)
    with h5py.File(folder / "start.h5", "w") as file:
        file.update(Data=np.cos(theta)[:, None] * np.ones(36), dim1=np.linspace(0, 2 * np.pi, 36), dim2=theta)
    (folder / "case.toml").write_text('map = "start.h5"\nhours = 1\ndiffusivity = 25\n')
    evolve(folder / "case.toml", folder / "out", world)

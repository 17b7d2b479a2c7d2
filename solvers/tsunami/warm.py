"""A small case of each usual kind, for `hpcpar warm`."""

from pathlib import Path

import numpy as np

import hpcpar as hp
from hpcpar.io.gridded import esri
from hpcpar.solvers.tsunami.simulation import simulate

_COMMON = 'bed = { file = "bed.asc", coordinates = "meters" }\ntime.end = 1\ngauge = [{ name = "a", x = 55, y = 55 }]\n'
_FAULT = (
    '{ x = 55, y = 55, depth_km = 1, reference = "top center", strike = 0, dip = 45, rake = 90, slip = 1, '
    "length_km = 1, width_km = 1 }"
)
_CASES = {
    "walls": 'boundary = { west = "wall", east = "wall", south = "wall", north = "wall" }',
    "open": f'fault = [{_FAULT}]\nnest = [{{ name = "inner", x = [100, 200], y = [50, 150], ratio = 3 }}]',
    "flood": 'rain.mm_per_hour = 10\ninflow = [{ x = 55, y = 55, discharge = 1 }, { side = "east", discharge = 1 }]',
}


def run(world: hp.World, folder: Path) -> None:
    """On one rank, in float64."""
    esri.write(folder / "bed.asc", np.linspace(-5, 1, 600).reshape(20, 30), (0, 0), 10)
    for name, keys in _CASES.items():
        (folder / "case.toml").write_text(_COMMON + keys)
        simulate(folder / "case.toml", folder / name, world)

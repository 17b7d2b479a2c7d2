"""Run under mpiexec: groups of every size must give one rank's cells, bit for bit. Arguments: seeds."""

import dataclasses
import sys

import numpy as np
import pytest

import hpcpar as hp
from hpcpar.solvers.voronoi import tessellate
from point_sets import hard_cases, lattice, plummer, uniform

everyone = hp.init("cpu", threads=1)
# Each rank is in the group of all, and then in one of each pair of groups that makes up all.
groups = [everyone.split(everyone.rank < size) for size in range(everyone.size // 2 + 1)]
alone = everyone.split(everyone.rank)


def compare(name, world, points, box, radii=None, **options):
    whole = tessellate(points, box, alone, radii=radii, polygons=True, **options)
    cuts = np.r_[
        0, np.sort(np.random.default_rng(world.size).integers(len(points) + 1, size=world.size - 1)), len(points)
    ]
    mine = slice(*cuts[world.rank : world.rank + 2])
    part = tessellate(points[mine], box, world, radii=None if radii is None else radii[mine], polygons=True, **options)
    faces, vertices = (
        slice(*offsets[[mine.start, mine.stop]]) for offsets in (whole.face_offsets, whole.vertex_offsets)
    )
    corners = slice(*whole.corner_offsets[[faces.start, faces.stop]])
    spans = {"neighbor": faces, "image": faces, "face_area": faces, "vertices": vertices, "corners": corners}
    for field in dataclasses.fields(whole)[1:-1]:
        found, expected = getattr(part, field.name), getattr(whole, field.name)
        if field.name.endswith("offsets"):
            found, expected = np.diff(found), np.diff(expected)
        span = faces if field.name == "corner_offsets" else spans.get(field.name, mine)
        assert found.tobytes() == expected[span].tobytes(), f"{name}: {field.name} on {world.size} ranks"
    assert part.first_row == mine.start
    return part.statistics


for seed in map(int, sys.argv[1:]):
    cases = hard_cases(seed) | {
        "uniform": {"points": uniform(3000, seed), "box": hp.Box(periodic=(True, True, False))},
        "bcc": {"points": lattice("bcc", 8), "box": hp.Box(periodic=True)},
    }
    for number, (name, case) in enumerate(cases.items()):
        for world in groups if len(case["points"]) > 200 else [groups[(number + seed) % len(groups)]]:
            compare(name, world, **case)

# The outer cells are as wide as the box, and yet a rank fetches not many more ghosts than among even points.
even = tessellate(uniform(40_000)[everyone.rank :: everyone.size], hp.Box(periodic=True), everyone).statistics
assert compare("a cluster", everyone, plummer(40_000), hp.Box(periodic=True))["ghosts"] < 2 * even["ghosts"], even

twins = uniform(5, everyone.rank)
if everyone.rank in (1, everyone.size - 1):
    twins[2] = 0.25, 0.5, 0.5 + everyone.rank
with pytest.raises(hp.InputError, match=rf"duplicate.*row 7 \(id 102\) and row {5 * everyone.size - 3} "):
    tessellate(twins, hp.Box(periodic=True), everyone, ids=100 * everyone.rank + np.arange(5))
everyone.print("alike")

"""Voronoi and radical cells in rational arithmetic, by the plainest method, and checks that any tessellation meets."""

import itertools
import math
from fractions import Fraction

import numpy as np

HOME = (0, 0, 0)


def rational(values):
    return np.vectorize(Fraction, otypes=[object])(np.asarray(values, float))


def cross(a, b):
    return a[[1, 2, 0]] * b[[2, 0, 1]] - a[[2, 0, 1]] * b[[1, 2, 0]]


def walls(box, planes):
    """Each as (key, n, d), which keeps n . x <= d."""
    edges = rational(box.vectors)
    for axis in np.flatnonzero(np.logical_not(box.periodic)).tolist():
        n = cross(edges[axis - 2], edges[axis - 1])
        n = n if n @ edges[axis] > 0 else -n
        yield (-1 - 2 * axis, *HOME), -n, -n @ rational(box.origin)
        yield (-2 - 2 * axis, *HOME), n, n @ rational(box.opposite)
    for number, plane in enumerate(planes):
        yield (-7 - number, *HOME), rational(plane[:3]), Fraction(plane[3])


def clip(vertices, key, n, d):
    """A vertex is its place and the set of planes through it; two that share two planes span an edge."""
    over = [n @ x - d for x, _ in vertices]
    if min(over) >= 0:
        return []
    if max(over) <= 0:
        return vertices
    kept = [(x, on | {key} if s == 0 else on) for (x, on), s in zip(vertices, over, strict=True) if s <= 0]
    for ((a, on_a), s), ((b, on_b), t) in itertools.permutations(zip(vertices, over, strict=True), 2):
        if len(on_a & on_b) > 1 and s < 0 < t:
            kept.append((a + (b - a) * (s / (s - t)), on_a & on_b | {key}))
    return kept


def measure(vertices):
    """The volume, the centroid, and each face's area."""
    areas, volume, moment = {}, 0, 0
    for key in set().union(*(on for _, on in vertices)):
        face, total = [vertex for vertex in vertices if key in vertex[1]], 0
        for (a, on_a), (b, on_b) in itertools.combinations(face[1:], 2):
            if len(on_a & on_b) > 1:
                normal = cross(a - face[0][0], b - face[0][0])
                part = abs(normal @ (face[0][0] - vertices[0][0])) / 6
                total += math.hypot(*normal) / 2
                volume, moment = volume + part, moment + part * (a + b + face[0][0] + vertices[0][0]) / 4
        if total:
            areas[key] = total
    return float(volume), (moment / volume).astype(float) if volume else np.full(3, np.nan), areas


def exact_cell(row, points, box, radii=None, planes=(), periods=2):
    """`measure` of one cell, and its number of vertices. A face's key is (neighbor, *image)."""
    radii = np.zeros(len(points)) if radii is None else radii
    p, weight, far = rational(points[row]), Fraction(radii[row]) ** 2, Fraction(2 * np.abs(box.vectors).sum())
    vertices = [(p + np.array(s) * far, set(enumerate(s))) for s in itertools.product((-1, 1), repeat=3)]
    for wall in walls(box, planes):
        vertices = vertices and clip(vertices, *wall)
    images = np.array(list(itertools.product(*(range(-periods * w, periods * w + 1) for w in box.periodic))))
    distances = np.linalg.norm(points[:, None] + images @ box.vectors - points[row], axis=2)
    found, places = {}, np.array([x - p for x, _ in vertices], float)
    for other, image in zip(*np.unravel_index(np.argsort(distances, axis=None), distances.shape), strict=True):
        if not vertices:
            break
        key, way = (int(other), *images[image].tolist()), points[other] + images[image] @ box.vectors - points[row]
        rough = 2 * places @ way - way @ way - radii[row] ** 2 + radii[other] ** 2
        if key == (row, *HOME) or rough.max() < -1e-9 * float(far) ** 2:
            continue
        q = rational(points[other]) + images[image].astype(object) @ rational(box.vectors)
        n, d = 2 * (q - p), q @ q - p @ p + weight - Fraction(radii[other]) ** 2
        # Where several points give one plane, the face is the farthest one's: the others' cells have no thickness.
        first = found.setdefault((*(n / max(abs(n))), d / max(abs(n))), [])
        first.append(key)
        vertices = clip(vertices, key, n, d)
        places = np.array([x - p for x, _ in vertices], float)
    volume, centroid, areas = measure(vertices)
    last = {keys[0]: keys[-1] for keys in found.values()}
    return volume, centroid, {last.get(key, key): area for key, area in areas.items()}, len(vertices)


def faces_of(cells, row):
    faces = slice(*cells.face_offsets[row : row + 2])
    return dict(
        zip(map(tuple, np.c_[cells.neighbor[faces], cells.image[faces]].tolist()), cells.face_area[faces], strict=True)
    )


def check_exactly(cells, box, rows, radii=None, planes=(), periods=2):
    for row in rows:
        volume, centroid, areas, vertices = exact_cell(row, cells.position, box, radii, planes, periods)
        found = faces_of(cells, row)
        assert list(found) == sorted(areas), row
        np.testing.assert_allclose(list(found.values()), [areas[key] for key in found], rtol=1e-8)
        np.testing.assert_allclose(cells.volume[row], volume, rtol=1e-9)
        np.testing.assert_allclose(cells.centroid[row], centroid, atol=1e-9 * cells.reach[row], rtol=1e-14)
        assert not len(cells.vertices) or np.diff(cells.vertex_offsets)[row] == vertices


def check_tiling(cells, volume):
    """The volumes sum to the whole, and each face has its match in the neighbor."""
    np.testing.assert_allclose(math.fsum(cells.volume), volume, rtol=1e-11)
    owner, inner = np.repeat(np.arange(len(cells.volume)), np.diff(cells.face_offsets)), cells.neighbor >= 0
    here, there = np.c_[owner, cells.neighbor, cells.image][inner], np.c_[cells.neighbor, owner, -cells.image][inner]
    order = np.lexsort(there.T[::-1])
    np.testing.assert_array_equal(here, there[order])
    np.testing.assert_allclose(cells.face_area[inner], cells.face_area[inner][order], rtol=1e-8)
    assert (cells.face_area > 0).all()

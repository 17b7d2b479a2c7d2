"""A small case of each usual kind, for `hpcpar warm`. Each runs on one rank."""

import contextlib
import itertools
import sqlite3
from pathlib import Path

import numpy as np

import hpcpar as hp
from hpcpar.io.sfm import bal
from hpcpar.solvers.bundle import Settings, adjust_model
from hpcpar.solvers.bundle.cameras import Values
from hpcpar.solvers.bundle.mapper import map_database

_FOCAL = 1000.0
_SIZE = 1000
_MIDDLE = _SIZE / 2
_CENTERS = np.array([(-2.0, 0, 0), (0, 1, 0.5), (2, 0, 0), (0, -1, -0.5)])
"""Of cameras that all look along z."""
_CAMERAS = {
    "SIMPLE_RADIAL": (_FOCAL, _MIDDLE, _MIDDLE, 0),
    "PINHOLE": (_FOCAL, _FOCAL, _MIDDLE, _MIDDLE),
    "OPENCV": (_FOCAL, _FOCAL, _MIDDLE, _MIDDLE, 0, 0, 0, 0),
}
"""COLMAP's usual models. RADIAL has the kernels of BAL's."""
_SCHEMA = """
CREATE TABLE cameras (camera_id INTEGER PRIMARY KEY, model, width, height, params, prior_focal_length);
CREATE TABLE images (image_id INTEGER PRIMARY KEY, name, camera_id);
CREATE TABLE keypoints (image_id INTEGER PRIMARY KEY, rows, cols, data);
CREATE TABLE two_view_geometries (pair_id INTEGER PRIMARY KEY, rows, cols, data, config, F, E, H);
"""
_SIMPLE_RADIAL = 2
_UNCALIBRATED = 3
_MOST_IMAGES = 2**31 - 1
"""COLMAP's numbers for a camera model and for a pair with a fundamental matrix, and the base of a pair's id."""


def _scene() -> tuple[Values, Values]:
    """The (p, 3) points, and their (c, p, 2) pixels from the principal point. All cameras see all points."""
    rng = np.random.default_rng(0)
    points = rng.uniform((-2, -2, 9), (2, 2, 14), (60, 3))
    inside = points - _CENTERS[:, None]
    return points, rng.normal(_FOCAL * inside[..., :2] / inside[..., 2:], 0.3)


def _write_bal(world: hp.World, path: Path) -> None:
    """BAL's cameras look along -z, so the scene is mirrored. One point starts in a camera's plane."""
    points, pixels = _scene()
    points[0, 2] = _CENTERS[0, 2]
    mirror = np.array([1, 1, -1])
    cameras = np.array([(0, 0, 0, *-center * mirror, _FOCAL, 0, 0) for center in _CENTERS])
    image, point = np.indices(pixels.shape[:2]).reshape(2, -1)
    bal.write(world, path, bal.Share(cameras, points * mirror, image, point, pixels.reshape(-1, 2)))


def _line(*values: object) -> str:
    return " ".join(map(str, values)) + "\n"


def _write_model(folder: Path, camera_model: str) -> None:
    """In COLMAP's text format."""
    points, pixels = _scene()
    folder.mkdir()
    (folder / "cameras.txt").write_text(_line(1, camera_model, _SIZE, _SIZE, *_CAMERAS[camera_model]))
    with (folder / "images.txt").open("w") as file:
        for image, (center, keypoints) in enumerate(zip(_CENTERS, pixels + _MIDDLE, strict=True), 1):
            file.write(_line(image, 1, 0, 0, 0, *-center, 1, f"{image}.png"))
            file.write(_line(*(f"{u} {v} {point}" for point, (u, v) in enumerate(keypoints, 1))))
    with (folder / "points3D.txt").open("w") as file:
        for row, position in enumerate(points):
            track = (f"{image + 1} {row}" for image in range(len(_CENTERS)))
            file.write(_line(row + 1, *position, 0, 0, 0, 0, *track))


def _write_database(path: Path) -> None:
    """With a focal length that is only guessed, and a fundamental matrix for each pair."""
    points, pixels = _scene()
    to_rays = np.linalg.inv(np.array([[_FOCAL, 0, _MIDDLE], [0, _FOCAL, _MIDDLE], [0, 0, 1]]))
    matches = np.arange(len(points), dtype="<u4").repeat(2).tobytes()
    parameters = np.array(_CAMERAS["SIMPLE_RADIAL"], "<f8").tobytes()
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript(_SCHEMA)
        database.execute("INSERT INTO cameras VALUES (1, ?, ?, ?, ?, 0)", (_SIMPLE_RADIAL, _SIZE, _SIZE, parameters))
        for image, keypoints in enumerate((pixels + _MIDDLE).astype("<f4"), 1):
            database.execute("INSERT INTO images VALUES (?, ?, 1)", (image, f"{image}.png"))
            database.execute("INSERT INTO keypoints VALUES (?, ?, 2, ?)", (image, len(points), keypoints.tobytes()))
        for (first, a), (second, b) in itertools.combinations(enumerate(_CENTERS, 1), 2):
            fundamental = to_rays.T @ np.cross(np.eye(3), a - b) @ to_rays
            row = first * _MOST_IMAGES + second, len(points), matches, _UNCALIBRATED, fundamental.tobytes()
            database.execute("INSERT INTO two_view_geometries VALUES (?, ?, 2, ?, ?, ?, NULL, NULL)", row)


def adjust(world: hp.World, folder: Path) -> None:
    """BAL's cameras and COLMAP's usual ones under `l2`; BAL's and SIMPLE_RADIAL also under a robust loss, by PCG."""
    _write_bal(world, folder / "BAL")
    for name in _CAMERAS:
        _write_model(folder / name, name)
    for name in ("BAL", *_CAMERAS):
        adjust_model(folder / name, folder / f"{name}-l2", Settings(max_iterations=2), world=world)
    for name in ("BAL", "SIMPLE_RADIAL"):
        settings = Settings(loss="huber", method="sparse", max_iterations=2)
        adjust_model(folder / name, folder / f"{name}-huber", settings, world=world)


def reconstruct(world: hp.World, folder: Path) -> None:
    """With a SIMPLE_RADIAL camera, which is COLMAP's default."""
    _write_database(folder / "database.db")
    map_database(folder / "database.db", folder / "model", world=world)

"""The mathematics, against finite differences, SciPy and the statistics of noise."""

import itertools

import numpy as np
import pycolmap
import pytest
from scipy.optimize import approx_fprime, least_squares
from scipy.spatial.transform import Rotation

import hpcpar as hp
from aerial import Block, aerial, noise_floor, residuals
from hpcpar.solvers.bundle import (
    Settings,
    adjust,
    assembly,
    bearings,
    marquardt,
    observation,
    projection,
    quaternions,
    rays,
    reduced,
    segments,
)
from hpcpar.solvers.bundle.cameras import MODELS, Cameras, Unknowns, lens_table, poses_of
from scenes import LENSES

METHODS = ["dense", "sparse", "matrix-free"]
RHO = {
    "l2": lambda s: s,
    "huber": lambda s: np.where(s > 4, 4 * np.sqrt(s) - 4, s),
    "cauchy": lambda s: 4 * np.log1p(s / 4),
}
"""Ceres's losses, at the scale 2."""


def differences(function, size, step=1e-6):
    return np.column_stack([(function(h) - function(-h)) / (2 * step) for h in step * np.eye(size)])


def after(block, found):
    return block._replace(cameras=found.cameras, points=found.points)


def row_of(model):
    """The kernels' row for a camera of this model at the origin."""
    return np.concatenate([np.eye(3).ravel(), np.zeros(3), lens_table([0], [model], [LENSES[model]])[0]])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("angle", "off_axis"), [(0, 0), (1e-9, 1e-5), (0.3, 1), (np.pi, 1)])
def test_projections_and_jacobians(model, angle, off_axis):
    """Of a camera in a rig, by its frame, its sensor, its lens and the point."""
    turns = Rotation.from_rotvec(angle * np.array([[0.6, 0, 0.8], [0, 0.8, -0.6]]))
    frame, sensor = poses_of(turns, [[1, 2, 3], [0.3, -0.2, 0.1]])
    lenses = lens_table([0], [model], [LENSES[model]])
    cameras = Cameras(frame[None], sensor[None], lenses, *np.zeros((3, 1), int))
    inside, pose, image = np.array([0.9 * off_axis, -0.7 * off_axis, 2]), cameras.poses()[0], np.arange(1)
    point, free = pose[:, :3].T @ (inside - pose[:, 3]), np.isin(np.arange(lenses.shape[1]), MODELS[model][1])
    unknowns = Unknowns(cameras, *np.ones((2, 1), bool), free[None])
    width, jacobian = unknowns.width, np.zeros((2, projection.MAX_WIDTH))

    def theirs(step):
        moved = unknowns.moved(cameras, step[3:].reshape(2, width) * unknowns.free)
        camera = pycolmap.Camera(model=model, width=1024, height=768, params=moved.lenses[0, MODELS[model][1]])
        return camera.img_from_cam(moved.poses()[0] @ [*point + step[:3], 1])

    pixel, scene = np.array([500.0, 400.0]), observation.Scene(None, None, projection.Loss(0, 1), True)
    *miss, g0, g1 = observation.linearize(jacobian, width, cameras.table(image)[0], point, pixel, scene)
    _, columns, blocks = unknowns.block_jacobian(cameras, image)
    assert list(columns) == [0, 1]
    np.testing.assert_allclose(pixel + miss, theirs(np.zeros(3 + 2 * width)), rtol=1e-12)
    assert observation.residual(cameras.table(image)[0], point, pixel, scene)[0] == pytest.approx(np.dot(miss, miss))
    ours = np.hstack([[g0, g1], *jacobian[:, :width] @ blocks])
    np.testing.assert_allclose(ours, differences(theirs, 3 + 2 * width), atol=1e-5)


def test_rays_are_those_of_pycolmap(world):
    directions = np.random.default_rng(0).uniform([-0.3, -0.3, 1], [0.3, 0.3, 1], (20, 3))
    cameras = [pycolmap.Camera(model=model, width=1024, height=768, params=lens) for model, lens in LENSES.items()]
    pixels = np.vstack([camera.img_from_cam(directions) for camera in cameras])
    lenses = lens_table(range(18), list(LENSES), list(LENSES.values()))
    found = rays.unproject(world, pixels, np.arange(18).repeat(20), lenses, list(LENSES))
    np.testing.assert_allclose(found / found[:, 2:], np.tile(directions, (18, 1)), atol=1e-8)


def test_a_panoramas_residual_does_not_jump_at_its_seam():
    scene = observation.Scene(None, None, projection.Loss(0, 1), True)
    square, depth = observation.residual(row_of("EQUIRECTANGULAR"), (1e-9, 0, -2), (1.5, 384), scene)
    assert (square, depth) == pytest.approx((1.5**2, 2))


@pytest.mark.parametrize("point", [(0.3, -0.2, 2), (1, 2, 0), (0.5, 0.1, -3)])
def test_the_gradient_of_global_positioning(point):
    ray, row, loss = np.array([2, 3, 6]) / 7, row_of("PINHOLE"), projection.Loss(2, 0.5)

    def cost(step):
        direction = (point + step) / np.linalg.norm(point + step)
        return 0.125 * np.log1p(4 * np.square(direction - ray).sum())

    r0, r1, g0, g1 = bearings.linearize(np.zeros((2, 6)), row, point, bearings.stereographic(ray[None])[0], loss)
    np.testing.assert_allclose(r0 * np.array(g0) + r1 * np.array(g1), differences(cost, 3)[0], atol=1e-9)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("loss", RHO)
def test_a_step_is_that_of_global_levenberg_marquardt(world, monkeypatch, method, loss):
    monkeypatch.setattr(reduced, "_FORCING", 1e-10)
    block = aerial(2, 25)
    block.camera_index[1] = block.camera_index[0]  # one image sees a point twice
    block.pixels[1] = block.pixels[0] + 0.5

    def moved(step):
        cameras, points = step[:36].reshape(4, 9), step[36:].reshape(25, 3)
        turn = Rotation.from_rotvec(cameras[:, :3] * [1, -1, -1])
        turns = (turn * Rotation.from_rotvec(block.cameras[:, :3])).as_rotvec()
        rest = block.cameras[:, 3:] + cameras[:, 3:]
        rest[:, :3] = turn.apply(rest[:, :3])
        return block._replace(cameras=np.hstack([turns, rest]), points=block.points + points)

    squares = (residuals(block) ** 2).sum(axis=1)
    weights = np.sqrt(approx_fprime(squares, RHO[loss], 1e-7 * squares).diagonal()).repeat(2)
    jacobian = weights[:, None] * differences(lambda step: residuals(moved(step)).ravel(), 111)
    normal = jacobian.T @ jacobian
    diagonal = normal.diagonal().copy()
    diagonal[5:36:9] += 1e-4 * (diagonal[3:36:9] + diagonal[4:36:9])
    normal += marquardt.INITIAL_DAMPING * np.diag(diagonal)
    expected = moved(np.linalg.solve(normal, -jacobian.T @ (weights * residuals(block).ravel())))

    found = adjust(*block, Settings(loss=loss, loss_scale=2, method=method, max_iterations=1, tolerance=0), world=world)
    assert found.summary["initial_cost"] == pytest.approx(RHO[loss](squares).sum() / 2, rel=1e-12)
    np.testing.assert_allclose(found.points, expected.points, atol=1e-5)
    np.testing.assert_allclose(found.cameras, expected.cameras, atol=1e-3)


@pytest.mark.parametrize("loss", ["l2", "huber"])
def test_batches_give_the_steps_of_a_thread_for_each_image(world, monkeypatch, loss):
    """With observations made twice, an unseen point, and blocks of S that have fewer pairs than a batch, or many."""
    block = aerial(4, 500)
    chosen = np.r_[: len(block.pixels), 3:50]
    pixels = np.random.default_rng(0).normal(block.pixels[chosen], 0.1)
    points = np.vstack([block.points, [0, 0, 0]])
    block = Block(block.cameras, points, block.camera_index[chosen], block.point_index[chosen], pixels)
    settings = Settings(loss=loss, max_iterations=4, fix_points=[range(5)])
    batched = adjust(*block, settings, world=world)
    monkeypatch.setattr(assembly, "_MOST_LISTED_PAIRS", 0)
    monkeypatch.setattr(assembly, "_SHORT_LIST", 0)
    monkeypatch.setattr(assembly, "sum_batches", None)
    plain = adjust(*block, settings, world=world)
    np.testing.assert_allclose(batched.points, plain.points, atol=1e-7)
    np.testing.assert_allclose(batched.cameras, plain.cameras, atol=1e-6)


def test_quaternions_are_those_of_scipy():
    axes = np.vstack([np.eye(3), Rotation.random(20, 0).apply([1, 0, 0])])
    vectors = np.vstack([angle * axes for angle in (0, 1e-200, 1e-9, 0.3, 3, np.pi - 1e-9, 4, 40)])
    theirs = Rotation.from_rotvec(vectors)
    ours = quaternions.from_rotation_vectors(vectors)
    np.testing.assert_allclose(ours, theirs.as_quat()[:, [3, 0, 1, 2]], atol=1e-14)
    np.testing.assert_allclose(quaternions.to_matrices(-7 * ours), theirs.as_matrix(), atol=1e-14)
    canonical = quaternions.from_matrices(theirs.as_matrix())
    np.testing.assert_allclose(canonical, theirs.as_quat(canonical=True)[:, [3, 0, 1, 2]], atol=1e-14)
    np.testing.assert_allclose(quaternions.to_rotation_vectors(canonical), theirs.as_rotvec(), atol=1e-14)


@pytest.mark.parametrize("method", METHODS)
def test_an_aerial_block_reaches_the_noise_floor(world, method):
    block = aerial(6, 4000)
    found = adjust(*block, Settings(method=method), world=world)
    lengths = np.linalg.norm(residuals(after(block, found)), axis=1)
    assert found.summary["converged"]
    assert found.summary["final_cost"] == pytest.approx((lengths**2).sum() / 2, rel=1e-9)
    assert found.summary["final_cost"] == pytest.approx(noise_floor(36, 4000, len(lengths)), rel=0.03)
    np.testing.assert_allclose(found.errors, np.bincount(block.point_index, lengths) / np.bincount(block.point_index))


def test_threads_change_no_bit(world):
    worlds = world, hp.init("cpu", threads=3)
    np.testing.assert_equal(*(adjust(*aerial(4, 2000), Settings(method="sparse"), world=w)[:2] for w in worlds))


@pytest.mark.parametrize("lengths", [[], [0], [1, 2], [3, 0, 128, 129, 0, 9000, 1]])
def test_segmented_sums_of_any_length(world, lengths):
    starts = np.cumsum([0, *lengths])
    terms = np.random.default_rng(0).integers(-99, 99, (starts[-1], 3)).astype(float)
    sums = np.full((len(lengths), 3), np.nan)
    segments.SegmentedSum(world, starts, 2, 3).apply(segments.add_parts, 3, sums, terms)
    assert sums.tolist() == [terms[first:end].sum(axis=0).tolist() for first, end in itertools.pairwise(starts)]


def test_the_method_goes_by_size(world, monkeypatch):
    def method():
        return adjust(*aerial(4, 200), Settings(max_iterations=0), world=world).summary["method"]

    assert method() == "dense"
    monkeypatch.setattr(reduced, "LARGEST_DENSE", 100)
    assert method() == "sparse"
    monkeypatch.setattr(reduced, "MOST_PAIRS", 1)
    assert method() == "matrix-free"


@pytest.mark.parametrize("method", METHODS)
def test_what_is_fixed_stays_and_the_rest_agrees_with_scipy(world, method):
    block = aerial(2, 20)
    fixed = {"fix_cameras": [1], "fix_intrinsics": range(1, 4), "fix_points": [2, range(5, 8)]}
    found = adjust(*block, Settings(**fixed, method=method, tolerance=1e-12), world=world)
    free = np.ones((4, 9), bool), np.ones((20, 3), bool)
    free[0][1, :6] = free[0][1:, 6:] = free[1][[2, 5, 6, 7]] = False
    free, start = np.concatenate(free, axis=None), np.concatenate(block[:2], axis=None)
    np.testing.assert_equal(np.concatenate(found[:2], axis=None)[~free], start[~free])

    def misses(values):
        start[free] = values
        return residuals(Block(start[:36].reshape(4, 9), start[36:].reshape(20, 3), *block[2:])).ravel()

    least = least_squares(misses, start[free], method="lm", x_scale="jac").cost
    assert found.summary["final_cost"] == pytest.approx(least, rel=1e-5)


def test_everything_fixed(world):
    block = aerial(2, 20)
    found = adjust(*block, Settings(fix_cameras="all", fix_intrinsics="all", fix_points="all"), world=world)
    np.testing.assert_equal(found[:2], block[:2])
    assert found.summary["converged"]


@pytest.mark.parametrize("method", METHODS)
def test_weak_parts_are_reported_and_do_no_harm(world, method):
    """Two copies of a block that share nothing, an idle camera, and points seen never, once and from behind."""
    block = aerial(3, 300)
    alone = adjust(*block, world=world).summary["final_cost"]
    idle, extra = block.cameras[:1], [[0, 0, 0], [1, 2, 3], [0, 0, 900]]
    odd = Block(
        np.vstack([block.cameras, idle, block.cameras]),
        np.vstack([block.points, block.points, extra]),
        np.concatenate([block.camera_index, block.camera_index + 10, [0, 0]]),
        np.concatenate([block.point_index, block.point_index + 300, [601, 602]]),
        np.vstack([block.pixels, block.pixels, [[5, 5], [7, 7]]]),
    )
    found = adjust(*odd, Settings(method=method), world=world)
    expected = {"parts": 2, "images_unused": 1, "points_unseen": 1, "points_seen_once": 2, "observations_behind": 1}
    assert {key: found.summary[key] for key in expected} == expected
    assert found.summary["final_cost"] == pytest.approx(2 * alone, rel=1e-4)
    np.testing.assert_equal((found.cameras[9], found.points[600], found.errors[600]), (idle[0], extra[0], -1))


def test_map_coordinates_far_from_the_origin(world):
    block, shift = aerial(3, 300), np.array([5e5, 5e6, 0])
    cameras = block.cameras.copy()
    cameras[:, 3:6] -= Rotation.from_rotvec(cameras[:, :3]).apply(shift)
    near, far = (adjust(*b, world=world).summary for b in (block, Block(cameras, block.points + shift, *block[2:])))
    assert far["final_cost"] == pytest.approx(near["final_cost"], rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cameras": np.zeros((4, 8))}, "cameras"),
        ({"points": np.full((20, 3), np.nan)}, r"points\[0"),
        ({"camera_index": np.arange(3)}, "camera_index must hold"),
        ({"points": np.ones((19, 3))}, r"point_index\[\d+\] is 19, outside 0 to 18"),
        ({"settings": Settings(fix_points=[20])}, "cannot fix point 20"),
    ],
)
def test_bad_arrays(world, change, message):
    with pytest.raises(hp.InputError, match=message):
        adjust(**aerial(2, 20)._asdict() | change, world=world)

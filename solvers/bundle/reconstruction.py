"""From a COLMAP model to a problem, and back.

COLMAP stores an observation twice: a point's track names an image and a keypoint's index, and that keypoint has the
pixel and names the point. A rank's points and keypoints are unrelated runs of their files, so the elements of its
tracks travel to the ranks that hold their keypoints, where the two must agree.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import hpcpar as hp
from hpcpar.io.sfm.colmap import Model
from hpcpar.io.sfm.colmap_records import CAMERA, Pose
from hpcpar.solvers.bundle import quaternions
from hpcpar.solvers.bundle.camera_shares import AnyCameras, CameraShare
from hpcpar.solvers.bundle.cameras import MODELS, Cameras, Flags, Indices, Values, lens_table, poses_of_quaternions
from hpcpar.solvers.bundle.problem import Problem
from hpcpar.solvers.bundle.runs import Runs, joined
from hpcpar.solvers.bundle.solve import Solution


def _matrices(poses: Sequence[Any]) -> Values:
    if not poses:
        return np.zeros((0, 3, 4))
    values = np.array(poses)
    return poses_of_quaternions(values[:, :4], values[:, 4:])


def _updated_poses(poses: Sequence[Any], before: Values, after: Values) -> list[Pose]:
    """A pose that has not moved keeps its very bits."""
    if not poses:
        return []
    values = np.hstack([quaternions.from_matrices(after[:, :, :3]), after[:, :, 3]])
    return list(map(tuple, np.where((before == after).all(axis=(1, 2))[:, None], poses, values).tolist()))


def _sensors_from_rigs(model: Model) -> dict[tuple[int, int], Pose]:
    """The pose of each camera that is not its rig's reference, by the rig's id and its own."""
    return {(r.id, s.id): s.pose for r in model.rigs or () for s in r.sensors[1:] if s.kind == CAMERA and s.pose}


def numbers_of(ids: Any, wanted: Any) -> Indices:
    """The place among `ids` of each id that is `wanted`, or -1. Not collective."""
    if not len(ids):
        return np.full(len(wanted), -1)
    order = np.argsort(ids, kind="stable")
    found = order[np.searchsorted(ids[order], wanted).clip(max=len(ids) - 1)]
    return np.where(ids[found] == wanted, found, -1)


def _all_rows(world: hp.World, model: Model, rows: list[Any], width: int) -> Any:
    """The columns of integers that all ranks have from their records of a `model`. Collective if it is sharded."""
    values = np.array(rows, np.uint64).reshape(-1, width)
    return (joined(world, values) if model.sharded else values).T


def _rig_structure(world: hp.World, model: Model, image_ids: Any, camera_ids: Any) -> tuple[Indices, Indices]:
    """The frame and the sensor of each image. Collective if the `model` is sharded."""
    frames, rigs = model.frames or [], model.rigs or []
    (rig_of_frame,) = _all_rows(world, model, [frame.rig for frame in frames], 1)
    first = world.exscan(len(frames)) if model.sharded else 0
    mentions = [(id_, first + n) for n, frame in enumerate(frames) for kind, _, id_ in frame.data if kind == CAMERA]
    mentioned, frame_of = _all_rows(world, model, mentions, 2)
    mention = numbers_of(mentioned, image_ids)
    for id_ in image_ids[mention < 0][:1]:
        raise hp.InputError(f"{model.file('frames')}: no frame holds image {id_}")
    ids, counts = np.unique(mentioned, return_counts=True)
    for id_ in np.intersect1d(ids[counts > 1], image_ids)[:1]:
        raise hp.InputError(f"{model.file('frames')}: image {id_} is there twice")
    frame_of = frame_of[mention].astype(np.int64)

    (posed,) = _all_rows(world, model, [rig << 32 | camera for rig, camera in _sensors_from_rigs(model)], 1)
    (references,) = _all_rows(
        world, model, [r.id << 32 | s.id for r in rigs for s in r.sensors[:1] if s.kind == CAMERA], 1
    )
    keys = rig_of_frame[frame_of] << np.uint64(32) | camera_ids
    sensor_of = np.where(np.isin(keys, references), -1, numbers_of(posed, keys))
    for n in np.flatnonzero((sensor_of < 0) & ~np.isin(keys, references))[:1]:
        rig = rig_of_frame[frame_of[n]]
        raise hp.InputError(f"{model.file('rigs')}: image {image_ids[n]} needs camera {camera_ids[n]} in rig {rig}")
    return frame_of, sensor_of


def cameras_of(world: hp.World, model: Model) -> tuple[AnyCameras, list[str], Indices, Indices]:
    """A `model`'s cameras, sharded if it is; and all lenses' models, images' ids and lenses' ids. Collective."""
    names = list(MODELS)
    with world.together(f"read {model.file('cameras')}"):
        lenses = lens_table(*([getattr(c, field) for c in model.cameras] for field in ("id", "model", "parameters")))
    lens_ids, model_numbers = _all_rows(world, model, [(c.id, names.index(c.model)) for c in model.cameras], 2)
    image_ids, camera_ids = _all_rows(world, model, [(image.id, image.camera) for image in model.images], 2)
    lens_of = numbers_of(lens_ids, camera_ids)
    for n in np.flatnonzero(lens_of < 0)[:1]:
        raise hp.InputError(f"{model.file('images')}: image {image_ids[n]} has the unknown camera {camera_ids[n]}")
    if model.frames is None:
        poses = [image.pose for image in model.images]
        frame_of, sensor_of = np.arange(len(image_ids)), np.full(len(image_ids), -1)
    else:  # the poses among the images are then only a copy
        poses = [frame.pose for frame in model.frames]
        frame_of, sensor_of = _rig_structure(world, model, image_ids, camera_ids)
    sensors = _matrices(list(_sensors_from_rigs(model).values()))
    cameras = Cameras(_matrices(poses), sensors, lenses, frame_of, sensor_of, lens_of)
    models = [names[number] for number in model_numbers.tolist()]
    shared = CameraShare.of_runs(world, cameras) if model.sharded else cameras
    return shared, models, image_ids.astype(np.int64), lens_ids.astype(np.int64)


def _observations(world: hp.World, model: Model, image_ids: Indices) -> tuple[Any, Indices, Values]:
    """The image, the point and the pixel of each of this rank's matched keypoints, in their order. Collective."""
    points = model.points
    name = model.file("points3D")
    order = np.argsort(image_ids)
    (ids,) = world.shuffle(points["id"] % world.size, points["id"])
    point_of = np.repeat(np.arange(len(points)), points["length"].astype(np.int64))
    with world.together(f"read {name}"):
        ids.sort()
        for id_ in ids[1:][ids[1:] == ids[:-1]][:1]:
            raise hp.InputError(f"{name}: point {id_} is there twice")
        for n in np.flatnonzero(~np.isin(model.tracks[:, 0], image_ids))[:1]:
            raise hp.InputError(f"{name}: point {points['id'][point_of[n]]} has the unknown image {model.tracks[n, 0]}")
    image = order[np.searchsorted(image_ids[order], model.tracks[:, 0])].astype(np.uint32)
    first_image = world.exscan(len(model.keypoint_counts))
    first_point = world.exscan(len(points))
    holder_of_image = np.zeros(len(image_ids), np.int64)
    holder_of_image[first_image : first_image + len(model.keypoint_counts)] = world.rank
    holders = world.sum(holder_of_image).astype(np.uint32)[image]
    image, index, point, ids = world.shuffle(
        holders, image, model.tracks[:, 1], first_point + point_of, points["id"][point_of]
    )
    del point_of, holders
    starts = np.append(0, np.cumsum(model.keypoint_counts))
    point_ids = model.keypoints["point"]
    with world.together(f"read {name}"):

        def refuse(wrong: Any, why: str) -> None:
            for n in np.flatnonzero(wrong)[:1]:
                raise hp.InputError(
                    f"{name}: point {ids[n]} has keypoint {index[n]} of image {image_ids[image[n]]}{why}"
                )

        refuse(index >= model.keypoint_counts[image - first_image], ", which has fewer")
        at = starts[image - first_image] + index
        refuse(point_ids[at] != ids, ", which belongs to another point or none")
        uses = np.bincount(at, minlength=len(point_ids))
        refuse((uses > 1)[at], " twice")
        for n in np.flatnonzero((uses == 0) & (point_ids != -1))[:1]:
            which = np.searchsorted(starts, n, side="right") - 1
            raise hp.InputError(
                f"{name} lacks point {point_ids[n]}, or its keypoint {n - starts[which]} of image "
                f"{image_ids[first_image + which]}; is the file cut short?"
            )
    point_of_keypoint = np.empty(len(point_ids), np.int64)
    point_of_keypoint[at] = point
    is_matched = uses > 0
    images = first_image + np.arange(len(model.keypoint_counts), dtype=np.uint32)
    image = np.repeat(images, model.keypoint_counts)[is_matched]
    return image, point_of_keypoint[is_matched], np.compress(is_matched, model.keypoints["pixel"], axis=0)


def problem_of(world: hp.World, model: Model) -> Problem:
    """The solver's form of this rank's share of a `model`, whose files must agree with each other. Collective."""
    cameras, models, image_ids, lens_ids = cameras_of(world, model)
    points = np.ascontiguousarray(model.points["xyz"])
    first = world.exscan(len(model.images)) if model.sharded else 0
    names = {" ".join(image.name.split()): n for n, image in enumerate(model.images, first)}
    observations = _observations(world, model, image_ids)
    return Problem(cameras, models, image_ids, lens_ids, points, model.points["id"], *observations, image_names=names)


def adjusted(model: Model, problem: Problem, solution: Solution) -> Model:
    """The `model` with the `solution` of its `problem`, and all else as it was. Collective if it is sharded."""
    points = model.points.copy()
    points["xyz"] = solution.points
    points["error"] = solution.errors
    return with_cameras(model._replace(points=points), problem.cameras, solution.cameras)


def with_cameras(model: Model, before: AnyCameras, after: AnyCameras) -> Model:
    """The `model`, whose cameras were `before`, with those `after`. Collective if it is sharded."""
    first = after.world.exscan(len(model.images)) if isinstance(after, CameraShare) else 0
    cameras = [
        camera._replace(parameters=tuple(lens[MODELS[camera.model][1]].tolist()))
        for camera, lens in zip(model.cameras, after.lenses, strict=True)
    ]
    stored = [image.pose for image in model.images]
    poses = _updated_poses(stored, _matrices(stored), after.select(first + np.arange(len(stored))).poses())
    images = [image._replace(pose=pose) for image, pose in zip(model.images, poses, strict=True)]
    model = model._replace(cameras=cameras, images=images)
    if model.frames is None or model.rigs is None:
        return model
    poses = _updated_poses([frame.pose for frame in model.frames], before.frames, after.frames)
    sensor_poses = _sensors_from_rigs(model)
    sensor_poses = dict(
        zip(sensor_poses, _updated_poses(list(sensor_poses.values()), before.sensors, after.sensors), strict=True)
    )
    rigs = [
        r._replace(
            sensors=[s._replace(pose=sensor_poses.get((r.id, s.id))) if s.kind == CAMERA else s for s in r.sensors]
        )
        for r in model.rigs
    ]
    return model._replace(
        rigs=rigs, frames=[f._replace(pose=pose) for f, pose in zip(model.frames, poses, strict=True)]
    )


def pruned(world: hp.World, model: Model, problem: Problem, kept: Flags) -> Model:
    """The `model` with only the `kept` observations of its `problem`, and no point that lost them all. Collective."""
    dropped = np.flatnonzero(model.keypoints["point"] != -1)[~kept]
    keypoints = model.keypoints.copy()
    keypoints["point"][dropped] = -1
    starts = np.cumsum(model.keypoint_counts) - model.keypoint_counts
    image = problem.image[~kept]
    index = dropped - starts[image - world.exscan(len(starts))]
    elements = np.column_stack([problem.image_ids[image], index]).astype(np.uint32)
    point, elements = Runs(world, len(model.points)).send(problem.point[~kept], elements)

    tracks = model.tracks[
        ~np.isin(np.ascontiguousarray(model.tracks).view(np.uint64), elements.view(np.uint64)).ravel()
    ]
    points = model.points.copy()
    lost = np.bincount(point, minlength=len(points)).astype(np.uint64)
    points["length"] -= lost
    return model._replace(keypoints=keypoints, points=points[(points["length"] > 0) | (lost == 0)], tracks=tracks)

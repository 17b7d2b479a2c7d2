"""A BAL problem in pycolmap. Prints the cost and the seconds after each iteration, as JSON."""

import json
import sys
from pathlib import Path

import numpy as np
import pyceres
import pycolmap

numbers = np.array(Path(sys.argv[1]).read_text().split(), float)
images, points, observations = numbers[:3].astype(int)
seen, cameras, xyz = np.split(numbers[3:], [4 * observations, 4 * observations + 9 * images])
seen, flip = seen.reshape(-1, 4), np.diag([1.0, -1.0, -1.0])  # BAL's cameras look along -z, with y up

model, tracks = pycolmap.Reconstruction(), [pycolmap.Track() for _ in range(points)]
for n, row in enumerate(cameras.reshape(-1, 9)):
    lens = [row[6], 0, 0, *row[7:]]
    model.add_camera_with_trivial_rig(pycolmap.Camera(camera_id=n, model="RADIAL", width=9, height=9, params=lens))
    mine = seen[seen[:, 0] == n]
    pose = pycolmap.Rigid3d(pycolmap.Rotation3d(flip @ pycolmap.Rotation3d(row[:3]).matrix()), flip @ row[3:6])
    image = pycolmap.Image(name=str(n), keypoints=mine[:, 2:] * [1, -1], camera_id=n, image_id=n)
    model.add_image_with_trivial_frame(image, pose)
    for index, point in enumerate(mine[:, 1].astype(int)):
        tracks[point].add_element(n, index)
for position, track in zip(xyz.reshape(-1, 3), tracks, strict=True):
    model.add_point3D(position, track)

config, options = pycolmap.BundleAdjustmentConfig(), pycolmap.BundleAdjustmentOptions()
for n in range(images):
    config.add_image(n)
config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
options.ceres.solver_options.num_threads = 1
adjuster = pycolmap.create_default_ceres_bundle_adjuster(options, config, model)
theirs, settings, history = options.ceres.create_solver_options(config, adjuster.problem), pyceres.SolverOptions(), []
settings.linear_solver_type = getattr(pyceres.LinearSolverType, theirs.linear_solver_type.name)
settings.function_tolerance, settings.num_threads = theirs.function_tolerance, 1


class Note(pyceres.IterationCallback):
    def __call__(self, row: pyceres.IterationSummary) -> pyceres.CallbackReturnType:
        history.append({"cost": row.cost, "seconds": row.cumulative_time_in_seconds})
        return pyceres.CallbackReturnType.SOLVER_CONTINUE


settings.max_num_iterations, settings.callbacks = 15, [note := Note()]
pyceres.solve(settings, adjuster.problem, pyceres.SolverSummary())
print(json.dumps(history))

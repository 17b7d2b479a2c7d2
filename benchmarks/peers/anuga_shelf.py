"""The shelf case in ANUGA. Prints its seconds, and the surface at (38.05, 25.05) km, as JSON."""

import json
import time

import anuga
import numpy as np


def bed(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    x, y = x / 1000, y / 1000
    return -100 + 110 * np.clip((x - 30) / 20, 0, 1) + 120 * np.exp(-((x - 15) ** 2 + (y - 15) ** 2) / 16)


def stage(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.maximum(bed(x, y), 2 * np.exp(-((x / 1000 - 38) ** 2 + (y / 1000 - 25) ** 2) / 16))


domain = anuga.rectangular_cross_domain(250, 250, len1=50_000.0, len2=50_000.0)
domain.set_flow_algorithm("DE_ader2")
domain.set_store(False)
domain.set_quantity("elevation", bed, location="centroids")
domain.set_quantity("stage", stage, location="centroids")
domain.set_quantity("friction", 0.025)
domain.set_boundary(dict.fromkeys(("left", "right", "top", "bottom"), anuga.Reflective_boundary(domain)))
domain.set_compute_mode("unified")
steps = domain.evolve(yieldstep=60.0, finaltime=60.0)
next(steps)  # the first yield is at t = 0, after its set-up
begun = time.perf_counter()
for _ in steps:
    pass
seconds = time.perf_counter() - begun
nearest = np.argmin(np.hypot(*(domain.centroid_coordinates - (38_050, 25_050)).T))
print(json.dumps({"seconds": seconds, "surface": float(domain.quantities["stage"].centroid_values[nearest])}))

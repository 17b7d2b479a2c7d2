"""Voronoi neighbors and face areas in mdapy (voro++), in the periodic unit box. Argument: a .npy file of points."""

import json
import os
import sys
import time

os.environ["MDAPY_NUM_THREADS"] = "1"

import numpy as np
import polars as pl
from mdapy.box import Box
from mdapy.voronoi import Voronoi

points = np.load(sys.argv[1])
side = (len(points) / 0.08) ** (1 / 3)  # the density of a metal in angstroms, which mdapy's blocks are sized for
voronoi = Voronoi(Box(np.eye(3) * side), pl.DataFrame(dict(zip("xyz", points.T * side, strict=True))))
begun = time.perf_counter()
counts = voronoi.get_neighbor()[3]
print(json.dumps({"seconds": time.perf_counter() - begun, "faces": int(counts.sum())}))

"""One anneal by dwave-samplers that lasts about so long. Arguments: a Gset file, seconds, and the number of seeds."""

import json
import sys

import dimod
import numpy as np
from dwave.samplers import SimulatedAnnealingSampler

i, j, w = np.loadtxt(sys.argv[1], skiprows=1, dtype=int).T
model = dimod.BQM.from_numpy_vectors(np.zeros(max(i.max(), j.max())), (i - 1, j - 1, w), 0, "SPIN")


def anneal(sweeps, seed):
    found = SimulatedAnnealingSampler().sample(model, num_sweeps=sweeps, seed=seed)
    return (w.sum() - found.first.energy) / 2, found.info["timing"]["sampling_ns"] / 1e9


sweeps = int(2000 * float(sys.argv[2]) / anneal(2000, 0)[1])
cuts, seconds = np.array([anneal(sweeps, seed) for seed in range(int(sys.argv[3]))]).T
print(json.dumps({"cut": np.median(cuts), "rate": sweeps * model.num_variables / np.median(seconds)}))

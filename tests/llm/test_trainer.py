"""`Trainer`, as programs written against release 0.1.0 use it."""

import numpy as np

import llamas
from hpcpar.solvers.llm import Settings
from hpcpar.solvers.llm.config import Config
from hpcpar.solvers.llm.training import Trainer


def test_the_tensors_are_the_whole_parameters(world, tmp_path):
    config = Config.read(llamas.write_model(tmp_path, "llama"))
    weights = config.weights(tmp_path)
    tensors = Trainer(world, config, weights, Settings(steps=1, batch=2, length=9)).tensors()
    assert tensors.keys() == weights.shapes.keys()
    for name, value in tensors.items():
        np.testing.assert_array_equal(value, weights.read(name))

"""The small cases of `hpcpar warm`."""

import subprocess
import sys

SCRIPT = """
import sys
from pathlib import Path

import hpcpar as hp
from hpcpar.cli.figures import no_pictures
from hpcpar.core import clock
from hpcpar.solvers.bundle import Settings, adjust_model, warm
from hpcpar.solvers.bundle.mapper import map_database

folder, *inputs = map(Path, sys.argv[1:])
world = hp.init("cpu")
with no_pictures():
    warm.adjust(world, folder)
    warm.reconstruct(world, folder)
    before = clock.seconds["compile"]
    for path in inputs:
        if path.suffix == ".db":
            map_database(path, folder / path.name)
        else:
            adjust_model(path, folder / path.name, Settings(max_iterations=3))
print(before > 0, clock.seconds["compile"] - before)
"""


def test_the_public_data_need_no_other_kernel(data, tmp_path):
    """In a process of its own, where each kernel's first use counts as compiling, even if it is in the cache."""
    inputs = "bundle/problem-49-7776-pre.txt.bz2", "bundle/sceaux_bin", "sfm/fountain-P11.db"
    command = [sys.executable, "-c", SCRIPT, tmp_path, *(data / name for name in inputs)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-2:] == ["True", "0.0"]

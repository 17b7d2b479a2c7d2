import sys

import pytest

import hpcpar as hp
from hpcpar.comm.library import is_cuda_aware
from launching import LIBRARIES, ROOT, run

PARTS = ["halos", "reductions", "files", "kernels", "ghosts", "tsunami", "bundle"]
STAND_IN = {"NUMBA_ENABLE_CUDASIM": "1", "PYTHONPATH": f"{ROOT}/tests/gpu/standin:{ROOT}/tests:{ROOT}/validation"}


def compare(ranks, folder, parts, **options):
    assert run(ranks, sys.executable, ROOT / "tests/gpu/compare.py", folder, *parts, **options).stdout.split() == parts


def test_in_the_simulator(tmp_path):
    compare(2, tmp_path, PARTS, env=STAND_IN)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("route", ["direct", "staged"])
def test_both_routes_over_real_mpi(tmp_path, library, route):
    compare(3, tmp_path, ["halos", "kernels", "ghosts"], library=library, env=STAND_IN | {"HPCPAR_ROUTE": route})


def test_the_route_follows_the_sites_variables(monkeypatch):
    assert not is_cuda_aware()[0]
    monkeypatch.setenv("MPICH_GPU_SUPPORT_ENABLED", "1")
    assert is_cuda_aware() == (True, "MPICH_GPU_SUPPORT_ENABLED=1")


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_on_a_real_gpu(tmp_path, ranks):
    if hp.init().device != "gpu":
        pytest.skip("no GPU")
    compare(ranks, tmp_path, PARTS, env={"PYTHONPATH": f"{ROOT}/tests:{ROOT}/validation"})

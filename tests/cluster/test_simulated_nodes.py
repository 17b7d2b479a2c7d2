"""Every solver and example on several simulated nodes, without file locks or fallocate, against one plain rank."""

import json
import re

import h5py
import numpy as np
import pytest

import small_inputs
from cases import gauges, hump, rough, write_case
from launching import BARE, HPCPAR, ROOT, commands, run, script

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("nodes")]

NODES = {
    "alternating": (4, {"MPIR_CVAR_NUM_CLIQUES": "2"}),
    "in blocks": (4, {"MPIR_CVAR_NUM_CLIQUES": "2", "MPIR_CVAR_CLIQUES_BY_BLOCK": "1"}),
    "one rank each": (3, {"MPIR_CVAR_NOLOCAL": "1"}),
}
THREE_NODES = NODES["one rank each"][1]
SOLVERS = small_inputs.COMMANDS | {
    "tsunami": "tsunami wave/case.toml",
    "maxcut": "maxcut graph.txt --sweeps 3 --replicas 256",
    "train": "train model text.txt --steps 2 --batch 12 --length 6",
}


def datasets(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: found.update({name: item[...]} if isinstance(item, h5py.Dataset) else {}))
    assert found
    return found


def solve_all(ranks, inputs, out, **options):
    lines = [(inputs, f"{words} --device cpu --out {out / name}") for name, words in SOLVERS.items()]
    assert commands(ranks, lines, inputs, timeout=600, **options) == [{"status": 0, "message": ""}] * len(lines)
    return {name: json.loads((out / name / "summary.json").read_text()) for name in SOLVERS}


@pytest.fixture(scope="module")
def alone(world, tmp_path_factory):
    small_inputs.write(world, inputs := tmp_path_factory.mktemp("inputs"))
    write_case(inputs / "wave", (40, 30), 1.0, rough, hump, 2.0)
    return inputs, solve_all(1, inputs, inputs / "alone")


@pytest.mark.parametrize("nodes", NODES)
def test_the_solvers(alone, tmp_path, nodes):
    inputs, expected = alone
    ranks, env = NODES[nodes]
    found = solve_all(ranks, inputs, tmp_path, before=BARE, env=env)
    for file in ("tsunami/result.nc", "flux/map.h5", "voronoi/cells.h5"):
        np.testing.assert_equal(datasets(tmp_path / file), datasets(inputs / "alone" / file))
    assert (tmp_path / "maxcut/partition.txt").read_text() == (inputs / "alone/maxcut/partition.txt").read_text()
    assert found["generate"]["tokens"] == expected["generate"]["tokens"]
    assert found["train"]["losses"] == pytest.approx(expected["train"]["losses"], abs=1e-4)
    assert found["bundle"]["rms_pixels"] == pytest.approx(expected["bundle"]["rms_pixels"], rel=1e-9)
    assert found["sfm"]["rms_pixels"] == pytest.approx(expected["sfm"]["rms_pixels"], rel=1e-3)


def test_the_nodes_are_simulated(tmp_path):
    text = """
        from mpi4py import MPI
        nodes = MPI.COMM_WORLD.allgather(MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).bcast(MPI.COMM_WORLD.rank))
        MPI.COMM_WORLD.rank or print(*nodes)
    """
    found = [run(ranks, *script(tmp_path, text), env=env).stdout for ranks, env in NODES.values()]
    assert found == ["0 1 0 1\n", "0 0 2 2\n", "0 1 2\n"]


def test_blocks_that_are_numbered_by_node(tmp_path):
    """Two nodes of four ranks each take a square of blocks, where rank order would give each a row."""
    text = """
        world = hp.init("cpu")
        results = []
        for ranks in world, world.split(world.rank):
            grid = hp.Grid(ranks, (40, 64), periodic=True)
            f, u = grid.random(1), grid.field()
            hp.Poisson(grid, shift=1.0, method="multigrid").solve(f, u)
            fft = hp.FFT(grid)
            results.append([u.gather(), fft.backward(fft.forward(f)).gather()])
            if ranks is world:
                assert (grid.ranks, grid.layout.node) == ((2, 4), (2, 2))
        if world.rank == 0:
            np.testing.assert_array_equal(results[0][0], results[1][0])
            np.testing.assert_allclose(results[0][1], results[1][1], atol=1e-14)
    """
    run(8, *script(tmp_path, text), env=NODES["in blocks"][1])


def test_the_demo(tmp_path):
    run(1, HPCPAR, "demo", "--device", "cpu", "--out", tmp_path / "1", timeout=600)
    job = run(3, *BARE, HPCPAR, "demo", "--device", "cpu", "--out", tmp_path / "3", env=THREE_NODES, timeout=600)
    np.testing.assert_equal(datasets(tmp_path / "3/result.nc"), datasets(tmp_path / "1/result.nc"))
    assert (tmp_path / "3/gauges.csv").read_text() == (tmp_path / "1/gauges.csv").read_text()
    assert "100%" in job.stderr
    assert "\x1b" not in job.stderr
    rows = gauges(tmp_path / "3")
    crests = rows[np.argmax(rows[:, 1:], axis=0), 0] / 60
    assert 25 < crests[1] < 45 < crests[2] < 95  # Neah Bay, then Port Angeles
    assert (rows[:, 1:].max(axis=0) > 0.3).all()


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """The folder where they ran on three nodes, that where they ran on one rank, and what each printed."""
    names = ["heat", "acoustic", "poisson", "lennard_jones", "lloyd", "tsunami/flood"]
    text = f"""
        import runpy
        for name in {names}:
            runpy.run_path(f"{ROOT}/examples/{{name}}.py")
            hp.init().print("---")
    """
    one, three = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("three")
    env = {"CUDA_VISIBLE_DEVICES": ""}
    printed = run(1, *script(one, text), cwd=one, env=env, timeout=600).stdout
    assert run(3, *BARE, *script(three, text), cwd=three, env=env | THREE_NODES, timeout=600).stdout == printed
    return three, one, dict(zip(names, printed.split("---"), strict=False))


def test_the_examples_have_the_bits_of_one_rank(examples):
    three, one, _ = examples
    for file in ("heat/checkpoints/step-0000000200.h5", "lloyd/checkpoints/step-0000000021.h5"):
        np.testing.assert_equal(datasets(three / file), datasets(one / file))
    for file in ("acoustic/pressure.h5", "flood/result.nc"):
        np.testing.assert_equal(datasets(three / file), datasets(one / file))
    melts = [datasets(folder / "melt/checkpoints/step-0000000100.h5") for folder in (three, one)]
    np.testing.assert_equal(*(melt["state/atoms/positions"][np.argsort(melt["state/atoms/ids"])] for melt in melts))


def test_heat(examples):
    assert len((ROOT / "examples/heat.py").read_text().splitlines()) <= 25
    total, peak = map(float, re.findall(r"\d+\.\d+", examples[2]["heat"]))
    spread = 1 + 400 * 200 * 0.1 / 64**2  # a Gaussian stays one
    assert total == pytest.approx((np.pi / 100) ** 1.5 * 64**3, rel=1e-5)
    assert peak == pytest.approx(spread**-1.5 * np.exp(-300 / 128**2 / spread), rel=0.01)


def test_acoustic(examples):
    at_source_depth = datasets(examples[0] / "acoustic/pressure.h5")["pressure"][100:, 60]
    assert 10 * np.argmax(at_source_depth) == pytest.approx(1500 * 0.6, abs=30)


def test_poisson(examples):
    m, n = np.meshgrid(*[np.arange(1, 200, 2)] * 2)
    series = (16 / np.pi**4 * np.sin(m * np.pi / 2) * np.sin(n * np.pi / 2) / (m * n * (m * m + n * n))).sum()
    assert float(examples[2]["poisson"].split()[-1]) == pytest.approx(series, abs=2e-5)


def test_flood(examples):
    remain = float(examples[2]["tsunami/flood"].split()[0])
    area = 403 * 344 * (6_371_000 * np.radians(1 / 1200)) ** 2 * np.cos(np.radians(36.59))
    fallen = (area * (750 + 2500 + 500) / 60 / 1000 + 200 * 3600) / 1e6
    assert 0.9 * fallen < remain < fallen
    assert (examples[0] / "flood/animation.gif").read_bytes().startswith(b"GIF")

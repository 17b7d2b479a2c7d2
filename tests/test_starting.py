"""`--no-picture`, `hpcpar warm`, and what a later run need not load."""

import json

import pytest

import small_inputs
from launching import HPCPAR, commands, run, script


@pytest.fixture(scope="module")
def inputs(world, tmp_path_factory):
    small_inputs.write(world, folder := tmp_path_factory.mktemp("inputs"))
    return folder


@pytest.mark.slow
def test_no_command_draws_when_asked_not_to(inputs, tmp_path):
    """The same command without the option then draws from the finished run."""

    def pictures_after(option):
        lines = [(inputs, f"{words} --out {tmp_path / name} {option}") for name, words in small_inputs.COMMANDS.items()]
        assert {end["status"] for end in commands(1, lines, inputs)} == {0}
        return {path.parent.name for path in tmp_path.glob("*/*.png")}

    assert pictures_after("--no-picture") == set()
    assert pictures_after("") == set(small_inputs.COMMANDS) - {"generate"}
    assert pictures_after("--no-picture --overwrite") == set()


@pytest.mark.slow
def test_a_first_run_says_that_it_compiles_unless_it_was_warmed(inputs, tmp_path):
    def said(cache):
        words = *small_inputs.COMMANDS["flux"].split(), "--out", tmp_path / "out", "--overwrite"
        return run(2, HPCPAR, *words, cwd=inputs, env={"HPCPAR_CACHE": str(tmp_path / cache)}).stderr

    assert said("cold").count("compiling kernels") == 1
    run(0, HPCPAR, "warm", "flux", env={"HPCPAR_CACHE": str(tmp_path / "warm")})
    assert "compiling" not in said("warm")


@pytest.mark.slow
def test_after_warming_on_one_rank_no_command_compiles_on_three(inputs, tmp_path):
    env = {"HPCPAR_CACHE": str(cache := tmp_path / "cache")}
    lines = run(0, HPCPAR, "warm", env=env, timeout=1800).stdout.splitlines()
    solvers = ["bundle", "flood, tsunami", "flux", "generate, train", "maxcut", "sfm", "voronoi"]
    assert [line.split(":")[0] for line in lines[:-1]] == solvers
    warmed = set(cache.iterdir())

    (tmp_path / "sources.toml").write_text(f"""
        bed = {{ file = "{inputs}/tsunami/bed.asc", coordinates = "meters" }}
        time.end = 1
        inflow = [{{ x = 100, y = 100, radius = 20, discharge = 2.5 }}, {{ side = "north", discharge = 2.5 }}]
        [[fault]]
        x = 150
        y = 100
        depth_km = 2
        reference = "centroid"
        strike = 10
        dip = 20
        rake = 80
        slip = 0.5
        length_km = 2
        width_km = 1
    """)
    for n, words in enumerate((*small_inputs.COMMANDS.values(), f"flood {tmp_path}/sources.toml")):
        run(3, HPCPAR, *words.split(), "--no-picture", "--out", tmp_path / str(n), cwd=inputs, env=env)
        assert set(cache.iterdir()) == warmed, words


def test_warming_an_unknown_solver():
    assert "there are bundle, flood, flux" in run(0, HPCPAR, "warm", "tsunamis", status=2).stderr


def test_a_later_run_loads_neither_matplotlib_nor_the_compilers_tables(inputs, tmp_path):
    text = f"""
        import json
        from hpcpar import cli
        from hpcpar.solvers.tsunami import simulate
        with cli.no_pictures():
            simulate("tsunami/case.toml", "{tmp_path}/out", overwrite=True)
        print(json.dumps([name for name in ("matplotlib", "numba.np.linalg", "scipy.linalg") if name in sys.modules]))
    """
    outputs = [run(0, *script(tmp_path, text), cwd=inputs).stdout for _ in range(2)]
    assert json.loads(outputs[1]) == []

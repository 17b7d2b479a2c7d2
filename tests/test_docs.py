"""The manual's snippets run."""

import re
import sys
import tomllib
from importlib.metadata import entry_points

import h5py
import numpy as np
import pytest
import scipy.ndimage

import hpcpar as hp
from hpcpar import attention, cli, pipeline, training
from launching import BARE, HPCPAR, ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_tutorial(tmp_path):
    """Its code is the example's, which runs as a command, resumes on other ranks, and agrees with NumPy."""
    source = (ROOT / "examples/patterns/patterns.py").read_text()
    assert [text for text in snippets(ROOT / "docs/tutorial.md", "py") if text not in source] == []
    (points := tmp_path / "patterns-1.0.dist-info").mkdir()
    (points / "METADATA").write_text("Name: patterns\nVersion: 1.0\n")
    project = tomllib.loads((ROOT / "examples/patterns/pyproject.toml").read_text())["project"]
    (points / "entry_points.txt").write_text(
        f"[hpcpar.commands]\npatterns = {project['entry-points']['hpcpar.commands']['patterns']}\n"
    )
    found = []
    for ranks, steps in (1, 1), (3, 30):
        (tmp_path / "case.toml").write_text(f"feed = 0.04\nkill = 0.06\ncells = 50\nsteps = {steps}")
        env = {"PYTHONPATH": f"{tmp_path}:{ROOT}/examples/patterns", "MPIR_CVAR_NOLOCAL": "1"}
        job = run(ranks, *BARE, HPCPAR, "patterns", "case.toml", "--out", "out", cwd=tmp_path, env=env)
        with h5py.File(tmp_path / "out/result.h5") as file:
            found.append((file["u"][...], file["v"][...]))
    assert "resuming out at step 1" in job.stderr
    u, v = found[0]
    for _ in range(29):
        spread_u, spread_v = (scipy.ndimage.laplace(q, mode="wrap") for q in (u, v))
        u, v = u + 0.2 * spread_u - u * v * v + 0.04 * (1 - u), v + 0.1 * spread_v + u * v * v - 0.1 * v
    np.testing.assert_allclose(found[1], (u, v), atol=1e-13)


@pytest.mark.slow
def test_the_scaling_script(tmp_path):
    run(3, sys.executable, ROOT / "jobscripts/scaling.py", "--side", 8, cwd=tmp_path)
    rows = np.loadtxt(tmp_path / "scaling/scaling.csv", delimiter=",", skiprows=1)
    assert rows[:, 0].tolist() == [1, 2, 3]
    assert (rows > 0).all()
    assert (tmp_path / "scaling/scaling.png").exists()


@pytest.mark.parametrize("point", entry_points(group="hpcpar.commands"), ids=lambda point: point.name)
def test_help_shows_an_example(point):
    assert re.search(rf"Example: .*hpcpar {point.name}\b", run(0, HPCPAR, point.name, "--help").stdout)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "python")], ids=lambda page: page.name)
@pytest.mark.slow
def test_python_snippets(page, tmp_path):
    """A page's snippets are one program."""
    (tmp_path / "page.py").write_text("\n".join(snippets(page, "python")))
    run(3, sys.executable, "page.py", cwd=tmp_path)


def test_case_snippets(tmp_path):
    from hpcpar.io import case
    from hpcpar.solvers.tsunami.case import Case

    texts = snippets(ROOT / "docs/tsunami.md", "toml")
    assert texts
    for page in "nests", "floods":
        texts += [f'bed.file = "bed.tif"\ntime.end = 1\n{text}' for text in snippets(ROOT / f"docs/{page}.md", "toml")]
    for text in texts:
        (tmp_path / "case.toml").write_text(text)
        assert case.read(tmp_path / "case.toml", Case).time.end > 0


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_reference_names_everything_public():
    text = (ROOT / "docs/api.md").read_text()
    classes = [value for name in hp.__all__ if isinstance(value := getattr(hp, name), type)]
    members = [name for cls in classes for name in vars(cls) if not name.startswith("_")]
    members += attention.__all__ + pipeline.__all__ + training.__all__ + cli.__all__
    assert [name for name in [*hp.__all__, *members] if not re.search(rf"[`.]{name}\b", text)] == []

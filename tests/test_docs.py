"""The examples and the manual's snippets run."""

import re
import sys

import h5py
import numpy as np
import pytest

import hpcpar as hp
from hpcpar import attention, pipeline, training
from launching import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def example(name, ranks, folder):
    folder.mkdir()
    return run(ranks, sys.executable, ROOT / "examples" / name, cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""}).stdout


def test_heat(tmp_path):
    assert len((ROOT / "examples/heat.py").read_text().splitlines()) <= 25
    output = example("heat.py", 1, tmp_path / "1")
    assert example("heat.py", 3, tmp_path / "3") == output
    total, peak = map(float, re.findall(r"\d+\.\d+", output))
    spread = 1 + 400 * 200 * 0.1 / 64**2  # a Gaussian stays one
    assert total == pytest.approx((np.pi / 100) ** 1.5 * 64**3, rel=1e-5)
    assert peak == pytest.approx(spread**-1.5 * np.exp(-300 / 128**2 / spread), rel=0.01)


def test_acoustic(tmp_path):
    assert example("acoustic.py", 1, tmp_path / "1") == example("acoustic.py", 4, tmp_path / "4")
    with h5py.File(tmp_path / "4/acoustic/pressure.h5") as file:
        at_source_depth = file["pressure"][100:, 60]
    assert 10 * np.argmax(at_source_depth) == pytest.approx(1500 * 0.6, abs=30)


def test_poisson(tmp_path):
    output = example("poisson.py", 1, tmp_path / "1")
    assert example("poisson.py", 2, tmp_path / "2") == output
    m, n = np.meshgrid(*[np.arange(1, 200, 2)] * 2)
    series = (16 / np.pi**4 * np.sin(m * np.pi / 2) * np.sin(n * np.pi / 2) / (m * n * (m * m + n * n))).sum()
    assert float(output.split()[-1]) == pytest.approx(series, abs=2e-5)


def test_flood(tmp_path):
    remain = float(example("tsunami/flood.py", 2, tmp_path / "2").split()[0])
    area = 403 * 344 * (6_371_000 * np.radians(1 / 1200)) ** 2 * np.cos(np.radians(36.59))
    fallen = (area * (750 + 2500 + 500) / 60 / 1000 + 200 * 3600) / 1e6
    assert 0.9 * fallen < remain < fallen
    assert (tmp_path / "2/flood/animation.gif").read_bytes().startswith(b"GIF")


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "python")], ids=lambda page: page.name)
def test_python_snippets(page, tmp_path):
    """A page's snippets are one program."""
    (tmp_path / "page.py").write_text("\n".join(snippets(page, "python")))
    run(3, sys.executable, "page.py", cwd=tmp_path)


def test_case_snippets(tmp_path):
    from hpcpar.io import case
    from hpcpar.solvers.tsunami.case import Case

    texts = snippets(ROOT / "docs/tsunami.md", "toml")
    assert texts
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
    members += attention.__all__ + pipeline.__all__ + training.__all__
    assert [name for name in [*hp.__all__, *members] if not re.search(rf"[`.]{name}\b", text)] == []

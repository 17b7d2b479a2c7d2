"""The overview: of one frame, a slice and the distribution of volumes; of a trajectory, its statistics."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

import hpcpar as hp
from hpcpar import cli
from hpcpar.core import clock
from hpcpar.solvers.voronoi import section, space
from hpcpar.solvers.voronoi.cells import Cells
from hpcpar.solvers.voronoi.section import Reals, Section

_PIXELS = 700
_BINS = 61
_STYLE: Any = {"font.size": 11}


@clock.span("file", "draw")
def draw(world: hp.World, path: Path, cells: Cells, box: hp.Box, radii: Any, planes: Reals, title: str) -> None:
    """Write the picture of all ranks' `cells` to `path`. `radii` are (n,) or None, and `planes` (m, 4). Collective."""
    if not cli.draws(path):
        return
    size = "area" if box.ndim == 2 else "volume"
    if box.ndim == 2:
        box = space.with_depth(box, 1e-6 * np.abs(box.vectors).max())
        cells = dataclasses.replace(cells, position=np.pad(cells.position, ((0, 0), (0, 1))))
    volumes = cells.volume[cells.volume > 0]
    least, most = world.min(volumes.min(initial=np.inf)), world.max(volumes.max(initial=0))
    if most < least * 1.001:  # a lattice
        least, most = least / 1.1, most * 1.1
    edges = (np.geomspace if most > 20 * least else np.linspace)(least, most, _BINS + 1)
    counts = world.sum(np.histogram(volumes, edges)[0])
    cut = section.cut(world, cells, box, radii)
    empty = world.sum(len(cells.volume) - len(volumes))
    with world.together(f"write {path}"):
        if world.rank == 0:
            import matplotlib

            title = f"{title}: {counts.sum() + empty:,} cells" + f", {empty:,} of them empty" * (empty > 0)
            with matplotlib.rc_context(_STYLE), cli.figure(path, (11, 5.8), dpi=130) as figure:
                _fill(figure, cut, box, planes, edges, counts, title, size)


def _fill(
    figure: Any, cut: Section, box: hp.Box, planes: Reals, edges: Reals, counts: Any, title: str, size: str
) -> None:
    from matplotlib import colormaps, colors, ticker

    wide = edges[-1] > 20 * edges[0]
    palette = colormaps["viridis"]
    scale = (colors.LogNorm if wide else colors.Normalize)(edges[0], edges[-1])
    labels = section.rasterize(cut, box, planes, _PIXELS)
    image = np.r_[palette(scale(cut.sites[:, 4])), [(1, 1, 1, 1)]][labels]
    border = (np.diff(labels, axis=0, prepend=labels[:1]) != 0) | (np.diff(labels, axis=1, prepend=labels[:, :1]) != 0)
    image[border, :3] = 0.45 * image[border, :3] + 0.55

    figure.suptitle(title, parse_math=False)
    left, right = figure.subplots(1, 2, width_ratios=(5, 4))
    left.imshow(image, origin="lower", extent=cut.window.T.ravel(), aspect="auto", interpolation="hanning")
    left.set_box_aspect(labels.shape[0] / labels.shape[1])
    names = [
        "xyz"[direction.argmax()] if direction.max() > 1 - 1e-12 else f"along {direction.round(2).tolist()}"
        for direction in cut.frame
    ]
    left.set(xlabel=names[0], ylabel=names[1], title=f"slice at {names[2]} = {cut.level:.6g}" * (size == "volume"))
    right.bar(edges[:-1], counts, np.diff(edges), align="edge", color=palette(scale((edges[:-1] + edges[1:]) / 2)))
    right.set(xscale="log" if wide else "linear", xlabel=size, ylabel="cells", title=f"{size}s, in the cells' colors")
    right.spines[["top", "right"]].set_visible(False)
    right.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    if not wide:
        right.locator_params("x", nbins=5)
        right.ticklabel_format(axis="x", scilimits=(-2, 4))


@clock.span("file", "draw")
def draw_history(world: hp.World, path: Path, table: list[dict[str, Any]], title: str, size: str) -> None:
    """Write the picture of the rows of frames.csv to `path`. `size` is what a cell's volume is called. Collective."""
    if not cli.draws(path):
        return
    with world.together(f"write {path}"):
        if world.rank == 0:
            columns = {name: np.array([row[name] for row in table], float) for name in table[0]}
            has_analysis = "mean_q6" in columns
            with cli.figure(path, (11, 7 if has_analysis else 4), dpi=130) as figure:
                figure.suptitle(f"{Path(title).name}: {len(table):,} frames", parse_math=False)
                _plot_history(figure.subplots(1 + has_analysis, 2, sharex=True).ravel(), columns, size)


def _plot_history(axes: Any, columns: dict[str, Reals], size: str) -> None:
    time = "timestep" if np.all(np.diff(columns["timestep"]) > 0) and columns["timestep"][0] >= 0 else "frame"
    columns = columns | {"spread": columns["volume_sd"] / columns["mean_volume"]}
    panels = {f"mean {size}": ["mean_volume"], f"standard deviation over the mean {size}": ["spread"]}
    if "mean_q6" in columns:
        panels |= {"mean order parameters": ["mean_q4", "mean_q6"]}
        panels |= {"share of the commonest indices": [name for name in columns if name.startswith("<")]}
    for panel, (title, names) in zip(axes, panels.items(), strict=True):
        for name in names:
            panel.plot(
                columns[time], columns[name], marker="." * (len(columns[time]) < 50), label=name.removeprefix("mean_")
            )
        panel.set(title=title)
        panel.ticklabel_format(axis="y", useOffset=False)
        panel.spines[["top", "right"]].set_visible(False)
        if len(names) > 1 or names[0].startswith("<"):
            panel.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    for panel in axes[-2:]:
        panel.set(xlabel="time step" if time == "timestep" else "frame")

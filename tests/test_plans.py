"""Layouts and plans, without MPI."""

import itertools
import math
import re

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import hpcpar as hp
from hpcpar.comm.cores import fair_share
from hpcpar.grid.layout import decompose
from hpcpar.grid.plans import halo_plan


def cells(box):
    return math.prod(hi - lo for lo, hi in box)


@given(st.lists(st.integers(1, 14), min_size=1, max_size=3), st.integers(1, 24), st.integers(0, 3), st.booleans())
def test_blocks_tile_the_grid_with_the_least_surface(shape, size, halo, periodic):
    def surface(blocks):
        """Pairs of neighboring cells on different ranks, counted one by one."""
        owner = np.ravel_multi_index(
            np.ix_(*(np.arange(n) * p // n for n, p in zip(shape, blocks, strict=True))), blocks
        )
        ends = (lambda axis: {"append": owner.take([0], axis)}) if periodic else (lambda axis: {})
        return sum(np.count_nonzero(np.diff(owner, axis=axis, **ends(axis))) for axis in range(len(shape)))

    allowed = [[p for p in range(1, n + 1) if p == 1 or n // p >= halo] for n in shape]
    options = [blocks for blocks in itertools.product(*allowed) if math.prod(blocks) == size]
    if not options:
        with pytest.raises(hp.InputError, match="too thin") as refusal:
            decompose(shape, size, halo, [periodic] * len(shape))
        advised = int(re.search(r"(\d+) ranks? would work", str(refusal.value))[1])
        assert advised == max(n for n in map(math.prod, itertools.product(*allowed)) if n < size)
        return
    layout = decompose(shape, size, halo, [periodic] * len(shape))
    assert surface(layout.ranks) == min(map(surface, options))
    covered = np.zeros(shape, int)
    for rank in range(size):
        covered[tuple(slice(*span) for span in layout.box(rank))] += 1
    assert (covered == 1).all()
    assert all(np.ptp(np.diff(cuts)) <= 1 for cuts in layout.cuts)


@given(st.integers(0, 9999), st.tuples(st.booleans(), st.booleans(), st.booleans()), st.booleans())
def test_ten_thousand_ranks_agree_on_their_messages(rank, periodic, corners):
    layout = decompose((1001, 777, 1300), 10_000, 2, periodic)
    plan = halo_plan(layout, rank, 2, periodic, corners)
    assume(plan.sends)
    assert len(plan.sends) <= (26 if corners else 6)
    for peer, boxes in plan.sends.items():
        expected = halo_plan(layout, peer, 2, periodic, corners).receives[rank]
        assert list(map(cells, boxes)) == list(map(cells, expected))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shape": (4, 0)}, "at least one cell"),
        ({"shape": (2, 2, 2, 2)}, "1 to 3 axes"),
        ({"shape": (4.5, 4)}, "integer"),
        ({"shape": (4, 4), "periodic": [True]}, "periodic needs one entry"),
        ({"shape": (4, 4), "extent": [(0, 1), (1, 1)]}, "lo < hi"),
        ({"shape": (4, 4), "halo": -1}, "halo"),
        ({"shape": (4, 4), "ranks": (2, 1)}, "does not multiply"),
    ],
)
def test_bad_grids(world, settings, message):
    with pytest.raises(hp.InputError, match=message):
        hp.Grid(world, **settings)


def test_fair_share_of_cores():
    node, socket = frozenset(range(16)), frozenset(range(8))
    assert fair_share(node, [node] * 3, {}) == 5
    assert fair_share(node, [node] * 32, {}) == 1
    assert fair_share(socket, [socket, socket, node - socket], {}) == 4
    assert fair_share(node, [node], {"SLURM_CPUS_PER_TASK": "2"}) == 2
    assert fair_share(node, [node] * 4, {"OMP_NUM_THREADS": "7"}) == 7

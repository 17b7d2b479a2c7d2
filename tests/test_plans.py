"""Layouts and plans, without MPI."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import hpcpar as hp
from hpcpar.comm import reports
from hpcpar.comm.resources import fair_share
from hpcpar.core.plans import halo_plan, redistribution_plan, staged_plans
from hpcpar.grid.decomposition import decompose
from hpcpar.io.parallel.arrays import file_layout
from hpcpar.particles import neighbors
from reference import random_layout


def index(box):
    return tuple(slice(*span) for span in box)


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
    size_used = max(n for n in map(math.prod, itertools.product(*allowed)) if n <= size)
    options = [blocks for blocks in itertools.product(*allowed) if math.prod(blocks) == size_used]
    layout = decompose(shape, size, halo, [periodic] * len(shape))
    assert surface(layout.ranks) == min(map(surface, options))
    covered = np.zeros(shape, int)
    for rank in range(size):
        assert len(layout.blocks_of(rank)) == (rank < size_used)
        for block in layout.blocks_of(rank):
            covered[index(layout.box(block))] += 1
    assert (covered == 1).all()
    assert all(np.ptp(np.diff(cuts)) <= 1 for cuts in layout.cuts)


@given(st.integers(0, 9999), st.tuples(st.booleans(), st.booleans(), st.booleans()), st.booleans())
def test_ten_thousand_ranks_agree_on_their_messages(rank, periodic, corners):
    layout = decompose((1001, 777, 1300), 10_000, 2, periodic)
    plan = halo_plan(layout, rank, 2, periodic, corners)
    assume(plan.sends)
    assert len(plan.sends) <= (26 if corners else 6)
    for peer, parts in plan.sends.items():
        expected = halo_plan(layout, peer, 2, periodic, corners).receives[rank]
        assert [cells(part.box) for part in parts] == [cells(part.box) for part in expected]


def play(plans, targets, sources):
    """Run each rank's plan, on lists of its blocks."""
    for rank, plan in enumerate(plans):
        pairs = [(to, rank, of) for to, of in plan.copies]
        for peer, parts in plan.receives.items():
            pairs += [(to, peer, of) for to, of in zip(parts, plans[peer].sends[rank], strict=True)]
        assert all(rank in plans[peer].receives for peer in plan.sends)
        for to, peer, of in pairs:
            targets[rank][to.block][index(to.box)] = sources[peer][of.block][index(of.box)]


SHAPES = st.lists(st.integers(1, 7), min_size=1, max_size=3)


@given(SHAPES, st.integers(1, 5), st.integers(0, 3), st.booleans(), st.booleans(), st.integers(0, 99))
def test_halos_of_any_boxes_and_owners(shape, size, halo, periodic, corners, seed):
    layout = random_layout(shape, size, seed)
    whole = np.arange(1, math.prod(shape) + 1).reshape(shape)
    padded = np.pad(whole, halo, "wrap" if periodic else "constant")
    boxes = [[layout.box(block) for block in layout.blocks_of(rank)] for rank in range(size)]
    arrays = [[np.pad(whole[index(box)], halo) for box in mine] for mine in boxes]
    play([halo_plan(layout, rank, halo, (periodic,) * len(shape), corners) for rank in range(size)], arrays, arrays)
    for box, array in zip(itertools.chain(*boxes), itertools.chain(*arrays), strict=True):
        outside = sum(np.ix_(*(np.pad(np.zeros(hi - lo, int), halo, constant_values=1) for lo, hi in box)))
        expected = padded[index((lo, hi + 2 * halo) for lo, hi in box)] * (corners | (outside <= 1))
        np.testing.assert_array_equal(array, expected)


@given(SHAPES, st.integers(1, 5), st.integers(0, 99))
def test_redistribution_between_any_layouts(shape, size, seed):
    whole, old, new = (
        np.arange(math.prod(shape)).reshape(shape),
        *(random_layout(shape, size, seed + n) for n in (0, 1)),
    )
    sources = [[np.pad(whole[index(old.box(b))], 1) for b in old.blocks_of(rank)] for rank in range(size)]
    expected = [[whole[index(new.box(b))] for b in new.blocks_of(rank)] for rank in range(size)]
    targets = [[0 * array for array in mine] for mine in expected]
    play([redistribution_plan(old, 1, new, 0, rank) for rank in range(size)], targets, sources)
    np.testing.assert_equal(targets, expected)


@given(SHAPES, st.integers(1, 9), st.integers(1, 3), st.booleans())
def test_coarse_and_fine_layouts_nest(shape, size, ratio, cartesian):
    layout = decompose(shape, size, 1, [False] * len(shape)) if cartesian else random_layout(shape, size, 0)
    coarse, fine = layout.coarsened(ratio), layout.refined(ratio)
    of_coarse, of_fine = (np.array(list(np.ndindex(other.shape))) for other in (coarse, fine))
    assert coarse.owners_of(of_coarse).min() >= 0
    np.testing.assert_equal(coarse.owners_of(of_coarse), layout.owners_of(of_coarse * ratio))
    np.testing.assert_equal(fine.owners_of(of_fine), layout.owners_of(of_fine // ratio))


def test_a_ranks_plans_do_not_grow_with_the_job():
    """With a block of 128^3 for each rank. A file's runs cross the grid, so their senders are a plane of ranks."""
    found = {}
    for side in (10, 22):
        size, shape = side**3, (128 * side,) * 3
        tracemalloc.start()
        layout = decompose(shape, size, 1, (True,) * 3)
        peers = len(halo_plan(layout, size // 2, 1, (True,) * 3, True).sends)
        found[size] = peers, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rounds = staged_plans(layout, file_layout(shape, 8, size), size // 2)
        assert max(len(plan.receives) for plan in rounds) <= side**2
    assert found[1000][0] == found[10_648][0] == 26
    assert found[10_648][1] < 1.5 * found[1000][1]


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100, 10_000])
def test_reports_reach_rank_0_through_a_tree(size):
    below = [reports.children(rank, size) for rank in range(size)]
    assert max(map(len, below)) <= 4
    assert all(reports.parent(child) == rank for rank, children in enumerate(below) for child in children)
    assert reports.subtree_size(0, size) == size == 1 + sum(reports.subtree_size(child, size) for child in below[0])
    assert reports.depth(size) <= math.log(size, 4) + 1


@pytest.mark.parametrize("size", [2, 3, 7, 10_000])
def test_the_search_for_neighbors_takes_a_logarithm_of_messages(size):
    links = [list(neighbors.levels(rank, size)) for rank in range(size)]
    assert max(map(len, links)) == math.ceil(math.log2(size))
    sent = {(rank, n, level.partner) for rank, own in enumerate(links) for n, level in enumerate(own)}
    due = {(other, n, rank) for rank, own in enumerate(links) for n, level in enumerate(own) for other in level[1]}
    assert sent == due
    assert max(len(level.partners_of) for own in links for level in own) <= 2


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
        ({"shape": (4,), "layout": hp.Layout([5], [[(0, 5)]], [0])}, "not of the grid's shape"),
        ({"shape": (4,), "layout": hp.Layout([4], [[(0, 2)], [(2, 4)]], [0, 0])}, "one block or none"),
        ({"shape": (4,), "layout": hp.Layout([4], [[(0, 2)], [(2, 4)]], [0, 1])}, "do not cover"),
        ({"shape": (4,), "layout": hp.Layout([4], [[(0, 4)], [(2, 4)]], [0, 1])}, "overlaps"),
    ],
)
def test_bad_grids(world, settings, message):
    with pytest.raises(hp.InputError, match=message):
        hp.Grid(world, **settings)


@given(st.lists(st.integers(4, 20), min_size=1, max_size=3), st.sampled_from([8, 12, 16, 18, 36]), st.integers(2, 9))
def test_each_node_has_a_box_of_blocks(shape, size, per_node):
    layout = decompose(shape, size, 1, [True] * len(shape), per_node=per_node)
    owners = np.full(shape, -1)
    for rank in range(len(layout)):
        assert layout.rank(layout.place(rank)) == rank
        owners[index(layout.box(rank))] = rank
    np.testing.assert_array_equal(layout.owners_of(np.argwhere(owners >= 0)), owners.ravel())
    assert [block for block, _ in layout.overlaps([(0, n) for n in shape])] == list(range(len(layout)))
    assert layout.refined(2).coarsened(2) == layout
    nodes = owners // math.gcd(per_node, len(layout))
    for node in np.unique(nodes):
        held = np.argwhere(nodes == node)
        assert len(held) == (np.ptp(held, axis=0) + 1).prod()


def test_most_neighbors_are_on_the_node():
    layout = decompose((4096,) * 3, 4096, 1, [True] * 3, per_node=64)
    plans = {rank: halo_plan(layout, rank, 1, (True,) * 3, False) for rank in range(640, 704)}
    assert sum(peer not in plans for plan in plans.values() for peer in plan.sends) == 6 * 4 * 4


def test_fair_share_of_cores():
    node, socket = frozenset(range(16)), frozenset(range(8))
    assert fair_share(node, [node] * 3, {}) == 5
    assert fair_share(node, [node] * 32, {}) == 1
    assert fair_share(socket, [socket, socket, node - socket], {}) == 4
    assert fair_share(node, [node], {"SLURM_CPUS_PER_TASK": "2"}) == 2
    assert fair_share(node, [node] * 4, {"OMP_NUM_THREADS": "7"}) == 7

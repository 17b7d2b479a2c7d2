import itertools

import numpy as np
import pytest

import hpcpar as hp

SLANTED = hp.Box.triclinic((1, 2, 3), [(1, 0, 0), (0.4, 0.9, 0), (-0.3, 0.2, 0.5)], (True, False, True))


def particles(world, count, box):
    """All points, and the Particles of which the last rank gives them all."""
    points = box.origin + np.random.default_rng(count).random((count, 3)) ** 2 @ box.vectors
    mine = points[: count * (world.rank == world.size - 1)]
    return points, hp.Particles(world, box, mine, {"tag": mine[:, :2].astype(np.float32)})


def test_balance_and_migrate(world):
    points, swarm = particles(world, 2000, hp.Box(periodic=True))
    weights = 1 + 9 * (points[:, 0] > 0.5)
    swarm.balance(weights[swarm.ids])
    assert weights[swarm.ids].sum() == pytest.approx(weights.sum() / world.size, abs=20)
    owners = np.argmax(world.sum(np.eye(world.size)[world.rank] * np.isin(np.arange(2000), swarm.ids)[:, None]), axis=1)

    swarm.positions = points[1999 - swarm.ids] + (0, 0, 2)  # each takes another's place, two periods away
    swarm.migrate()
    np.testing.assert_equal(np.sort(1999 - swarm.ids), np.flatnonzero(owners == world.rank))
    np.testing.assert_allclose(swarm.positions, points[1999 - swarm.ids], atol=1e-15)
    np.testing.assert_equal(swarm.arrays["tag"], points[swarm.ids, :2].astype(np.float32))


@pytest.mark.parametrize(("count", "box"), [(60, SLANTED), (60, hp.Box(periodic=True)), (2, SLANTED), (0, SLANTED)])
def test_ghosts_against_all_pairs(world, count, box):
    points, swarm = particles(world, count, box)
    swarm.balance()
    radii = np.where(swarm.ids == 1, 0.8, swarm.ids / 300)
    ghosts, expected = swarm.ghosts(radii), []
    for image in itertools.product(*(range(-3 * wraps, 3 * wraps + 1) for wraps in box.periodic)):
        near = (np.linalg.norm((points + image @ box.vectors)[:, None] - swarm.positions, axis=2) <= radii).any(axis=1)
        expected += [[row, *image] for row in np.flatnonzero(near) if any(image) or row not in swarm.ids]
    assert sorted(np.c_[ghosts.ids, ghosts.images].tolist()) == sorted(expected)
    np.testing.assert_allclose(ghosts.positions, points[ghosts.ids] + ghosts.images @ box.vectors, atol=1e-14)
    np.testing.assert_equal(ghosts.arrays["tag"], points[ghosts.ids, :2].astype(np.float32))


def test_a_run_restores_them_on_any_ranks(world, folder):
    points, swarm = particles(world, 5, SLANTED)
    swarm.balance()
    hp.Run(world, folder, state={"swarm": swarm}).finish()
    if (some := world.split(world.rank < 2)) and world.rank < 2:
        _, back = particles(some, 0, SLANTED)
        hp.Run(some, folder, state={"swarm": back}).close()
        back.migrate()
        assert sorted(itertools.chain(*some.comm.allgather(back.ids))) == list(range(5))
        np.testing.assert_equal(
            [back.positions, back.arrays["tag"]], [points[back.ids], points[back.ids, :2].astype("f4")]
        )


def test_one_ranks_mistake_is_raised_on_all(world):
    _, swarm = particles(world, 3, SLANTED)
    swarm.positions[2:] = np.nan
    with pytest.raises(hp.InputError, match="point 2 is not finite"):
        swarm.migrate()

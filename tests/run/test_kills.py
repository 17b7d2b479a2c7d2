"""HPCPAR_KILLS=200 makes this the long test that docs/checkpoints.md reports."""

import contextlib
import filecmp
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import xarray

from launching import LIBRARIES, finish, run, start

CHAOS = Path(__file__).with_name("chaos.py")


def ranks_of(pid):
    children = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a checkpoint's thread may just have ended
            children += map(int, (task / "children").read_text().split())
    return [rank for child in children for rank in ranks_of(child)] if children else [pid]


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(tmp_path):
    rng, kills, mid_write, ranks = random.Random(7), int(os.environ.get("HPCPAR_KILLS", 6)), 0, 0
    folder = tmp_path / "killed/checkpoints"
    for kill in range(kills):
        ranks = rng.choice([n for n in (1, 2, 3, 4, 5) if n != ranks])
        job = start(ranks, sys.executable, CHAOS, folder.parent, 10**6, 5, library=LIBRARIES[kill % 4 == 3])
        assert job.stdout.readline().startswith("step"), finish(job, None).stderr
        victims = ranks_of(job.pid)
        time.sleep(rng.uniform(0, 0.15))
        for victim in victims if rng.random() < 0.5 else [rng.choice(victims)]:
            os.kill(victim, signal.SIGKILL)
        ended = finish(job, None, timeout=30)
        assert ended.returncode != 0
        assert "damaged" not in ended.stderr
        mid_write += any(folder.glob(".*.partial"))
    steps = int(max(folder.glob("step-*.h5")).stem[5:]) + 20
    resumed = run(3, sys.executable, CHAOS, folder.parent, steps, 50)
    clean = run(1, sys.executable, CHAOS, tmp_path / "clean", steps, 10**6)
    print(f"{kills} kills, {mid_write} of them in mid-write, over {steps} steps")
    assert "resuming" in resumed.stderr
    assert mid_write
    assert resumed.stdout.split()[-1] == clean.stdout.split()[-1]
    assert not any(folder.glob(".*.partial"))
    for name in "fields.nc", "history.csv":
        assert filecmp.cmp(folder.with_name(name), tmp_path / "clean" / name, shallow=False)
    with xarray.open_dataset(folder.with_name("fields.nc")) as series:
        assert series["u"].dims == ("time", "x", "y")
        assert series["time"].values.tolist() == list(range(0, steps, 4))

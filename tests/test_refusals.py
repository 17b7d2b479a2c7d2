"""Every command refuses a bad file with status 2 and one message, on 2 ranks with 4 GiB of address space each."""

import os
import shutil

import pytest

import small_inputs
from launching import HPCPAR, run

FILES = [
    ("tsunami", "tsunami/case.toml"),
    ("tsunami", "tsunami/bed.asc"),
    ("bundle", "block.txt"),
    ("voronoi", "points.txt"),
    ("flux", "flux/case.toml"),
    ("flux", "flux/start.h5"),
    ("maxcut", "graph.txt"),
    ("train", "text.txt"),
    ("train", "model/config.json"),
    ("generate", "model/model.safetensors"),
    ("generate", "model/tokenizer.json"),
]
DAMAGES = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 3),
    "oversized": lambda path: os.truncate(path, 1 << 40),  # which takes no room on the disk
}


@pytest.fixture(scope="module")
def inputs(world, tmp_path_factory):
    small_inputs.write(world, folder := tmp_path_factory.mktemp("inputs"))
    return folder


def capped(command, folder, status):
    words = small_inputs.COMMANDS[command].split()
    return run(2, "prlimit", f"--as={4 << 30}", HPCPAR, *words, "--out", "out", cwd=folder, status=status, timeout=120)


@pytest.mark.parametrize("command", small_inputs.COMMANDS)
def test_sound_input_runs_under_the_cap(inputs, tmp_path, command):
    capped(command, folder := shutil.copytree(inputs, tmp_path / "copy"), 0)
    assert (folder / "out/summary.json").exists()


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("command", "file"), FILES)
def test_a_damaged_file(inputs, tmp_path, command, file, damage):
    DAMAGES[damage](path := shutil.copytree(inputs, tmp_path / "copy") / file)
    try:
        job = capped(command, tmp_path / "copy", 2)
    finally:
        path.unlink(missing_ok=True)
    (message,) = job.stderr.splitlines()
    assert path.name in message
    assert not (tmp_path / "copy/out/summary.json").exists()

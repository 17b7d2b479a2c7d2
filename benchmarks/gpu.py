"""Run the `gpu` tests, then measure one GPU against each target, and print the table for docs/gpu.md.

With --rehearse, small cases run on the CPU, to try this script where there is no GPU.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from harness import HERE, answer, best
from shallow_water import time_shelf_cell
from stencils import diffuse

import hpcpar as hp
from aerial import aerial
from hpcpar import attention
from hpcpar.device.regions import Region
from hpcpar.solvers import bundle, voronoi
from point_sets import uniform

DEADLINE = time.monotonic() + 590


def heat(world: hp.World, small: bool) -> str:
    grid = hp.Grid(world, (64 if small else 1024,) * 3)
    u, v = grid.field(np.float32), grid.field(np.float32)
    works = {"step": lambda: grid.apply(diffuse, v, u, 0.1), "copy": lambda: world.xp.copyto(v.data, u.data)}
    seconds = best(world, works, 10)
    return f"{seconds['copy'] / u.data.size / (seconds['step'] / u.owned.size):.0%} of the copy bandwidth"


def _packing(world: hp.World, n: int) -> float:
    u = hp.Grid(world, (n, n, n)).field().data
    faces = [tuple((at, at + 1) if a == axis else (1, n + 1) for a in range(3)) for axis in range(3) for at in (1, n)]
    mine, theirs = world.zeros((2, len(faces) * n * n))
    u[...] = world.xp.arange(u.size).reshape(u.shape)
    regions = [Region.of(u.shape, face) for face in faces]
    move = world._backend.mover([(region.packed(f * n * n), region) for f, region in enumerate(regions)])
    views = [u[tuple(slice(*span) for span in face)] for face in faces]
    pairs = [(part.reshape(view.shape), view) for part, view in zip(theirs.reshape(len(faces), -1), views, strict=True)]
    seconds = best(world, {"ours": lambda: move(mine, u), "slices": lambda: [world.xp.copyto(*p) for p in pairs]}, 20)
    np.testing.assert_array_equal(world.to_host(mine), world.to_host(theirs))
    return seconds["slices"] / seconds["ours"]


def packing(world: hp.World, small: bool) -> str:
    return ", ".join(f"{_packing(world, n):.2f}x at {n}^3" for n in ((16, 32) if small else (32, 64, 128, 256, 512)))


def shallow_water(world: hp.World, small: bool) -> str:
    seconds = time_shelf_cell(world, 100 if small else 3000, 'numerics.precision = "float32"')
    return f"{1e-9 / seconds:.3g} G cell-steps/s"


def cells(world: hp.World, small: bool) -> str:
    for count in 2000, 5000 if small else 4_000_000:  # the first compiles
        points, begun = uniform(count), time.perf_counter()
        voronoi.tessellate(points, hp.Box(periodic=True), world)
    return f"{count / (time.perf_counter() - begun) / 1e6:.3g} M cells/s"


def first_iteration(world: hp.World, small: bool) -> float:
    block = aerial(4, 500) if small else aerial(100, 2_010_000)
    return bundle.adjust(*block, bundle.Settings(max_iterations=1), world=world).summary["solve_seconds"]


def attend(world: hp.World, small: bool) -> str:
    import ml_dtypes
    import torch

    noise = np.random.default_rng(0).standard_normal((4, 1, 16, 256 if small else 8192, 128), np.float32)
    kind = np.float32 if small else ml_dtypes.bfloat16  # which a CPU does not take
    q, k, v, dout = world.xp.asarray(noise.astype(kind).view(np.uint16)).view(kind)
    *tensors, gradient = (
        torch.tensor(x, dtype=torch.bfloat16, device="cpu" if small else "cuda", requires_grad=True) for x in noise
    )

    def mine() -> None:
        out, lse = attention.local_attention(world, q, k, v, causal=True)
        attention.local_attention_backward(world, dout, q, k, v, out, lse, causal=True)

    def theirs() -> None:
        out = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)
        torch.autograd.grad(out, tensors, gradient)[0].flatten()[0].item()  # which waits for its stream

    seconds = best(world, {"mine": mine, "theirs": theirs}, 1)
    return f"{seconds['theirs'] / seconds['mine']:.2f}x"


def _on(device: str, function: Callable[..., Any], small: bool) -> Any:
    words = [HERE / "harness.py", Path(__file__).stem, function.__name__, f"[{int(small)}]", device]
    return answer([sys.executable, *words], min(DEADLINE - time.monotonic(), 180))


def main(small: bool) -> int:
    """Returns the number of failures."""
    device, failures = "cpu" if small else "gpu", 0

    def tests() -> str:
        words = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", HERE.parent / "tests/gpu"]
        job = subprocess.run(words, capture_output=True, text=True, timeout=300)
        if job.returncode:
            sys.exit(job.stdout)
        return job.stdout.splitlines()[-1]

    def adjustment() -> str:
        with ThreadPoolExecutor() as pool:
            core, gpu = pool.map(lambda where: _on(where, first_iteration, small), ("cpu", device))
        return f"{core / gpu:.1f}x"

    rows = {
        "the `gpu` tests, on 1 to 3 ranks | all pass": tests,
        "heat stencil, 1024^3 float32 | 70% of the copy bandwidth": lambda: _on(device, heat, small),
        "halo packing, beside slice copies | over 1x at every size": lambda: _on(device, packing, small),
        "shallow water, 3000^2 float32 | 3 G cell-steps/s": lambda: _on(device, shallow_water, small),
        "Voronoi, 4 M uniform points | 20 M cells/s": lambda: _on(device, cells, small),
        "bundle adjustment, an iteration on 10 M observations | 30x one core": adjustment,
        "causal attention, 16 x 8192 x 128 bfloat16, both passes | 0.5x torch's SDPA": lambda: _on(
            device, attend, small
        ),
    }
    print(f"| work | target | {'a rehearsal: small cases on the CPU' if small else 'measured'} |\n|---|---|---|")
    for title, measure in rows.items():
        try:
            found = measure()
        except (SystemExit, subprocess.TimeoutExpired) as error:  # the other rows are still wanted
            print(error, file=sys.stderr)
            found, failures = "failed", failures + 1
        print(f"| {title} | {found} |", flush=True)
    return failures


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--rehearse"]):
        sys.exit(__doc__)
    sys.exit(main(small=bool(sys.argv[1:])))

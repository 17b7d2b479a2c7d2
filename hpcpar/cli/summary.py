"""`summary.json`."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import hpcpar as hp
from hpcpar.io.together import replacing, together


def write_summary(world: hp.World, out: Path, solve_seconds: float, **keys: Any) -> dict[str, Any]:
    """Write the keys that all commands share, then the solver's own, and return them. Collective."""
    summary = {"version": hp.__version__, "ranks": world.size, "threads": world.threads, "device": world.device}
    summary |= {"solve_seconds": world.max(solve_seconds), **keys}
    with together(world.comm, f"write {out / 'summary.json'}"):
        if world.rank == 0:
            with replacing(out / "summary.json") as partial:
                partial.write_text(json.dumps(summary, indent=2) + "\n")
    return summary


def earlier_summary(
    world: hp.World, out: Path, files: Iterable[str], *, trust: bool, **expected: Any
) -> dict[str, Any] | None:
    """The summary of a run that is already finished, which is announced. Collective.

    That takes `trust`, that the folder holds this case; the `files`; and a summary with the `expected` keys.
    Any other summary is removed, so that one is only ever seen beside the results that it describes.
    """
    summary, path = None, out / "summary.json"
    with together(world.comm, f"use {out}"):
        if world.rank == 0:
            with contextlib.suppress(FileNotFoundError, ValueError):
                found = json.loads(path.read_bytes())
                if (
                    trust
                    and all((out / f).exists() for f in files)
                    and all(found.get(k) == v for k, v in expected.items())
                ):
                    summary = found
            if summary:
                print(f"hpcpar: {out} is already finished; --overwrite runs it again", file=sys.stderr, flush=True)
            else:
                path.unlink(missing_ok=True)
    return world.broadcast(summary)

"""`summary.json`, and a command's last line."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterable, Mapping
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
            out.mkdir(parents=True, exist_ok=True)
            with replacing(out / "summary.json") as partial:
                partial.write_text(json.dumps(summary, indent=2) + "\n")
    return summary


def conclude(world: hp.World, out: Path, summary: Mapping[str, Any], what: str, see: str = "overview.png") -> None:
    """Say `what` was done, a format over the summary's keys; or for an ensemble, `RunError` if members have failed."""
    if failed := summary.get("failed"):
        raise hp.RunError(f"{len(failed)} of {summary['members']} members failed; see {out / 'members.csv'}")
    done = ("{members} members" if "members" in summary else what).format_map(summary)
    world.print(f"{done} in {summary['solve_seconds']:.3g} s; see {out / see}")


def earlier_summary(
    world: hp.World, out: Path, files: Iterable[str], *, trust: bool, keep: bool = False, **expected: Any
) -> dict[str, Any] | None:
    """The summary of a run that is already finished, which is announced. Collective.

    That takes `trust`, that the folder holds this case; the `files`; and a summary with the `expected` keys.
    Any other summary is removed, unless `keep`, so that one is only ever seen beside the results that it describes.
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
            elif not keep:
                path.unlink(missing_ok=True)
    return world.broadcast(summary)

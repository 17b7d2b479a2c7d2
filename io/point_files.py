"""Sets of points in any format that hpcpar reads."""

from __future__ import annotations

import itertools
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

import h5py
import numpy as np

from hpcpar.io import clock, extxyz, gadget, lammps, table
from hpcpar.io.columns import Columns, filled, mixed_ids
from hpcpar.io.errors import InputError
from hpcpar.io.points import Points, Share, of_columns
from hpcpar.io.text import is_number, lines_of, open_text
from hpcpar.io.together import together

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_HEADINGS = {"id": r"(atom|particle|point)?[ _]?id", "radius": "r|radius|radii"} | {a: f"{a}|pos_?{a}" for a in "xyz"}
_UNNAMED = {3: ("x", "y", "z"), 4: ("id", "x", "y", "z"), 5: ("id", "x", "y", "z", "radius")}


@clock.span("file", "read points")
def read(comm: Intracomm, path: Path, *, particle_type: int | None = None, frame: int | None = None) -> Points:
    """This rank's share of a file's rows, rank 0's first. The format is told from the contents. Collective."""
    with together(comm, f"read {path}"):
        points = read_share(path, Share(comm.rank, comm.size), particle_type, frame)
    ids = points.ids
    huge, negative, more = np.any(comm.allgather([ids.max(initial=0) >= 2**63, (ids < 0).any(), points.more_frames]), 0)
    if huge and negative:
        raise mixed_ids(path)
    return points._replace(ids=ids.astype(np.uint64 if huge else np.int64, copy=False), more_frames=bool(more))


def read_share(path: Path, share: Share, kind: int | None = None, frame: int | None = None) -> Points:
    """As `read`, for one share alone."""
    found = _format(path)
    if kind is not None and found not in ("lammps", "snapshot"):
        raise InputError(f"{path} has no particle types; LAMMPS dumps and snapshots do")
    if frame and found not in ("lammps", "xyz"):
        raise InputError(f"{path} has no frames; LAMMPS dumps and XYZ files do")
    if found == "lammps":
        return lammps.read(path, share, frame or 0, kind)
    if found == "xyz":
        return extxyz.read(path, share, frame or 0)
    if found == "snapshot":
        return gadget.read(path, share, kind or 0)
    return _array(path, share) if found == "npy" else _text(path, share)


def _format(path: Path) -> str:
    with open_text(path, math.inf) as file:
        magic = file.buffer.peek(6)[:6]  # type: ignore[attr-defined]
    if magic == b"\x93NUMPY":
        return "npy"
    if h5py.is_hdf5(path):
        return "snapshot"
    if magic.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd")):
        raise InputError(f"{path} is compressed, or an archive; unpack it first")
    with open_text(path) as file:
        head = [text for _, text in itertools.islice(lines_of(file), 20)]
    if any(map(lammps.is_item, head)):
        return "lammps"
    first = next(filled(enumerate(head)), None)
    if first and extxyz.is_count(first[1]):
        comment, row = [*head[first[0] + 1 :], "", ""][:2]
        species = len(row.split()) > 3 and not is_number(row.split()[0]) and is_number(row.split()[1])
        if species or re.search(r"(?i)(lattice|properties)\s*=", comment) or path.suffix.lower().endswith("xyz"):
            return "xyz"
    return "text"


def _array(path: Path, share: Share) -> Points:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is truncated, or no array of numbers: {error}") from error
    if array.shape[1:] != (3,) or array.dtype.kind not in "fiu":
        raise InputError(f"{path} holds {array.dtype} of the shape {array.shape}, not (n, 3) real numbers")
    rows = share.of(len(array))
    return Points(np.arange(rows.start, rows.stop), np.array(array[rows.start : rows.stop], np.float64, order="C"))


def _text(path: Path, share: Share) -> Points:
    found = table.open(path)
    names = [re.split(r"\s*[(\[]", name)[0] for name in found.names]  # without their units
    places = {k: n for k, like in _HEADINGS.items() for n, name in enumerate(names) if re.fullmatch(like, name)}
    if not {"x", "y", "z"} <= set(places):
        if len(named := {"x", "y", "z"} & set(places)) == 2:
            raise InputError(f"{path} has the columns {' and '.join(sorted(named))}, but not all of x, y and z")
        if found.columns not in _UNNAMED:
            raise InputError(f"{path} has {found.columns} columns; give id x y z [radius], or name them in a header")
        places = {name: place for place, name in enumerate(_UNNAMED[found.columns])}
    elif "diameter" in names:
        places.setdefault("diameter", names.index("diameter"))
    count, commas = 0, False
    with open_text(path) as file:
        for _, text in filled(itertools.islice(lines_of(file), found.first_line - 1, None)):
            count, commas = count + 1, commas or "," in text.partition("#")[0]
    if commas and found.separator != "," and share.part == 0:
        for _ in found.chunks():  # which refuses commas that could be decimal or for thousands
            pass
    with open_text(path) as file:
        rows = filled(itertools.islice(lines_of(file), found.first_line - 1, None))
        columns = Columns(path, found.columns + found.remarks, places, found.separator).read(
            rows, share.of(count), count
        )
    return of_columns(columns)

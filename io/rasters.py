"""Gridded data in any format that hpcpar reads."""

from __future__ import annotations

from pathlib import Path

from hpcpar.io import esri, geotiff, netcdf, xyz
from hpcpar.io.errors import InputError
from hpcpar.io.raster import Raster


def open(path: Path, variable: str | None = None) -> Raster:
    """The grid in a file, whose format is told from its first bytes. `variable` chooses within NetCDF."""
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if magic in (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF"):
        return netcdf.open(path, variable)
    if magic in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        return geotiff.open(path)
    return esri.open(path) if esri.has_header(path) else xyz.open(path)

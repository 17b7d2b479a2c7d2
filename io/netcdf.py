"""NetCDF-4, which is HDF5 whose datasets have dimension scales."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

Attributes = Mapping[str, Any]


def describe(
    file: h5py.File,
    axes: Mapping[str, tuple[NDArray[Any], Attributes]],
    variables: Mapping[str, Attributes],
    attributes: Attributes,
) -> None:
    """Make an HDF5 file NetCDF-4: add coordinates, attach the last of them to each variable, and set attributes."""
    for name, (values, about) in axes.items():
        file.create_dataset(name, data=values).make_scale(name)
        _annotate(file[name], about)
    for name, about in variables.items():
        for dimension, axis in zip(file[name].dims, list(axes)[len(axes) - file[name].ndim :], strict=True):
            dimension.attach_scale(file[axis])
        _annotate(file[name], about)
    _annotate(file, attributes)


def _annotate(item: Any, attributes: Attributes) -> None:
    for name, value in attributes.items():
        if isinstance(value, str):  # fixed-length text is NetCDF's `char`, which every tool reads
            item.attrs[name] = np.bytes_(value.encode())
        else:
            item.attrs[name] = np.atleast_1d(value).astype(
                item.dtype if name == "_FillValue" else np.asarray(value).dtype
            )

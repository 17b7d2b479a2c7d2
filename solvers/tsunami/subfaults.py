"""Tables of subfaults."""

from __future__ import annotations

import re

import pydantic

import hpcpar as hp
from hpcpar.io import table
from hpcpar.solvers.tsunami.case import Fault, Subfaults

MOST = 100_000

_NAMES = {"lon": "longitude", "long": "longitude", "lat": "latitude", "time": "rupture_time", "rupture": "rupture_time"}
_IN_KM = ("depth", "length", "width")
_METERS = {"km": 1000, "m": 1, "cm": 0.01}


def read(given: Subfaults) -> list[Fault]:
    """A fault for each row. The headings are a `[[fault]]`'s keys, or such as "Depth (km)"; others are ignored."""
    found, columns = table.open(given.file), {}
    for number, heading in enumerate(found.names):
        name, *rest = re.findall("[a-z]+", heading) or [""]
        name, unit = _NAMES.get(name, name), next((word for word in rest if word in _METERS), None)
        if name in _IN_KM and unit is None:
            raise hp.InputError(f"{given.file}: the heading {heading!r} needs a unit, such as {name}_km or {name}_m")
        key = f"{name}_km" if name in _IN_KM else name
        if key in columns:
            raise hp.InputError(f"{given.file} has two columns for {key}")
        if key in Fault.model_fields and key != "reference":
            columns[key] = number, _METERS[unit or "m"] / (1000 if name in _IN_KM else 1)
    rows = found.read()
    if len(rows) > MOST:
        raise hp.InputError(f"{given.file} has more than {MOST:,} subfaults")
    faults = []
    for count, row in enumerate(rows.tolist(), 1):
        try:
            faults.append(
                Fault(reference=given.reference, **{key: row[n] * scale for key, (n, scale) in columns.items()})
            )
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            what = "no column has this heading" if problem["type"] == "missing" else problem["msg"]
            raise hp.InputError(
                f"{given.file}, subfault {count}: {''.join(map(str, problem['loc']))}: {what}"
            ) from None
    return faults

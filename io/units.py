"""Units of length, as files name them."""

_METERS = {"km": 1e3, "kilometer": 1e3, "kilometre": 1e3, "cm": 1e-2, "mm": 1e-3}
_METERS |= {"ft": 0.3048, "foot": 0.3048, "feet": 0.3048, "us survey foot": 1200 / 3937, "fathom": 1.8288}


def meters_in(unit: str | None) -> float:
    """The meters in a unit; 1 for any that is not known to be another length."""
    return _METERS.get((unit or "").strip().lower().removesuffix("s"), 1.0)

"""The keys of a tsunami case file. Lengths are in meters and times in seconds."""

from __future__ import annotations

from typing import Annotated, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, PositiveFloat

from hpcpar.io.case import AnyCase, File, Section

SideKind = Annotated[Literal["open", "wall"], AnyCase]


class Bed(Section):
    file: File
    positive: Annotated[Literal["up", "down"], AnyCase] = "up"
    coordinates: Annotated[Literal["meters"], AnyCase] = "meters"


class Initial(Section):
    surface: File | None = None
    sea_level: float | None = None


class Boundary(Section):
    west: SideKind = "open"
    east: SideKind = "open"
    south: SideKind = "open"
    north: SideKind = "open"


class Physics(Section):
    manning: NonNegativeFloat = 0.025
    dry_depth: Annotated[float, pydantic.Field(ge=1e-12)] | None = None
    gravity: PositiveFloat = 9.81


class Numerics(Section):
    precision: Annotated[Literal["float64", "float32"], AnyCase] = "float64"


class Time(Section):
    end: NonNegativeFloat


class Gauge(Section):
    name: str
    x: float
    y: float


class Output(Section):
    gauge_interval: PositiveFloat | None = None
    arrival_threshold: PositiveFloat | None = None


class Case(Section):
    title: str = ""
    bed: Bed
    time: Time
    initial: Initial = Initial()
    boundary: Boundary = Boundary()
    physics: Physics = Physics()
    numerics: Numerics = Numerics()
    gauge: tuple[Gauge, ...] = ()
    output: Output = Output()

    @pydantic.model_validator(mode="after")
    def _distinct_gauges(self) -> Self:
        seen = {"time", ""}
        for gauge in self.gauge:
            if gauge.name in seen:
                raise ValueError(f"the gauge name {gauge.name!r} is empty or taken; each heads a column of gauges.csv")
            seen.add(gauge.name)
        return self

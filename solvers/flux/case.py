"""The keys of a flux case file. Fields are in gauss, and times in hours."""

from __future__ import annotations

from typing import Annotated, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from hpcpar.io.case import File, Section

MOST_EVENTS = 100_000


class FlowMaps(Section):
    theta: File
    phi: File


class Observation(Section):
    hours: NonNegativeFloat
    map: File
    weight: Annotated[float, Field(ge=0, le=1)] | None = None
    weights: File | None = None


class Emergence(Section):
    flux_per_hour: Annotated[float, Field(ge=0, le=1e30)]
    lifetime: PositiveFloat = 1.0


class Case(Section):
    map: File
    hours: NonNegativeFloat
    diffusivity: Annotated[float, Field(ge=0, le=1e5)] = 0.0
    flows: bool = True
    flow_maps: FlowMaps | None = None
    attenuation: NonNegativeFloat = 0.0
    source: File | None = None
    assimilate: tuple[Observation, ...] = ()
    emergence: Emergence | None = None
    seed: NonNegativeInt = 0
    history_interval: PositiveFloat = 6.0
    max_step: Annotated[float, Field(ge=1e-4)] | None = None

    @pydantic.model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.hours / self.history_interval > MOST_EVENTS:
            raise ValueError(f"the history would have more than {MOST_EVENTS:,} rows; raise history_interval")
        if self.emergence and self.hours / self.emergence.lifetime > 1000 * MOST_EVENTS:
            raise ValueError(f"emergence.lifetime asks for more than {1000 * MOST_EVENTS:,} steps")
        return self

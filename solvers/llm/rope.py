"""The rotary position embedding (RoPE), and the scalings that lengthen a model's context.

Pair i of a head turns by `position * theta^(-2 i / dim)`. Each scaling divides some of these frequencies by `factor`:

    linear    all of them
    llama3    those with few periods in the original context, with a ramp in the number of periods
    yarn      the same with a ramp in i, and larger scores (Peng et al., 2023)
"""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from numpy.typing import NDArray

Count = Annotated[int, pydantic.Field(ge=1, le=1 << 24)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]

_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}
"""What each type must state. transformers has no defaults for these."""
_OF_YARN = "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"


class Rope(pydantic.BaseModel, extra="allow"):
    """A config's `rope_parameters`, or its `rope_scaling`."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] = pydantic.Field(
        "default", validation_alias=pydantic.AliasChoices("rope_type", "type")
    )
    rope_theta: Positive | None = None
    partial_rotary_factor: Literal[1] = 1
    factor: Positive = 1
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    attention_factor: Positive | None = None
    beta_fast: pydantic.NonNegativeFloat | None = None
    beta_slow: pydantic.NonNegativeFloat | None = None
    mscale: pydantic.NonNegativeFloat | None = None
    mscale_all_dim: pydantic.NonNegativeFloat | None = None
    truncate: bool = True
    original_max_position_embeddings: Count | None = None
    full_attention: None = None
    sliding_attention: None = None
    """These two would give each type of layer its own."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _prefer_rope_type(cls, given: Any) -> Any:
        """`type` is its older name, and many files have both."""
        if isinstance(given, dict) and "rope_type" in given:
            return {key: value for key, value in given.items() if key != "type"}
        return given

    @pydantic.model_validator(mode="after")
    def _check_scaling(self) -> Self:
        for key in _REQUIRED[self.rope_type]:
            if key not in self.model_fields_set:
                raise ValueError(f"{self.rope_type} scaling needs {key}")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self

    @property
    def scaling(self) -> dict[str, Any]:
        """The keys that its type reads."""
        of_yarn = _OF_YARN if self.rope_type == "yarn" else ()
        return self.model_dump(include={"rope_type", *_REQUIRED[self.rope_type], *of_yarn})

    @property
    def ignored(self) -> dict[str, Any]:
        """The keys that are given, and that its type does not read."""
        unread = self.model_fields_set.intersection(_OF_YARN) - self.scaling.keys()
        return (self.model_extra or {}) | {key: getattr(self, key) for key in sorted(unread)}

    def frequencies(self, theta: float, dim: int, trained_length: int) -> NDArray[np.float32]:
        """(dim / 2,). They are rounded to float32, as in the models' training."""
        unscaled: Any = theta ** -(np.arange(0, dim, 2) / dim)
        unscaled_share: Any = float(self.rope_type == "default")
        if self.rope_type == "llama3":
            periods = trained_length * unscaled / (2 * math.pi)
            unscaled_share = np.interp(periods, (self.low_freq_factor, self.high_freq_factor), (0, 1))
        elif self.rope_type == "yarn":
            first, last = (
                dim / 2 * math.log(trained_length / (2 * math.pi * periods), theta)  # the pair with so many periods
                for periods in (self.beta_fast or 32, self.beta_slow or 1)
            )
            first = max(math.floor(first) if self.truncate else first, 0)
            last = min(math.ceil(last) if self.truncate else last, dim - 1)
            unscaled_share = 1 - np.clip((np.arange(dim // 2) - first) / (last - first or 1e-3), 0, 1)
        return np.asarray(unscaled * (unscaled_share + (1 - unscaled_share) / self.factor), np.float32)

    @property
    def amplitude(self) -> float:
        """The factor of both the queries and the keys."""
        if self.rope_type != "yarn":
            return 1.0
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return self.attention_factor or 1 + growth

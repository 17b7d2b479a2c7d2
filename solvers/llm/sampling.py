"""Choose the next token from its logits."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

import hpcpar as hp


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The softmax at a `temperature`, cut to the likeliest tokens that have `top_p` together (Holtzman et al., 2020).

    At a temperature of 0 it is greedy.
    """

    temperature: float
    top_p: float

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and 0 < self.top_p <= 1):
            raise hp.InputError("--temperature must be finite and not negative, and --top-p above 0 and at most 1")

    def probabilities(self, logits: Any) -> Any:
        """Of each word, from its logit."""
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        if self.top_p < 1:
            # Words that are this unlikely have less than 1 - top_p together, so they need not be sorted.
            candidates = np.flatnonzero(weights >= (1 - self.top_p) * weights.sum() / len(weights))
            ordered = candidates[np.argsort(-weights[candidates], kind="stable")]
            kept = ordered[: np.searchsorted(np.cumsum(weights[ordered]), self.top_p * weights.sum()) + 1]
            weights = np.bincount(kept, weights[kept], len(weights))
        return weights / weights.sum()

    def choose(self, world: hp.World, logits: Any, generators: list[np.random.Generator]) -> list[int]:
        """A token for each row of `logits`, each from its own generator. Rank 0 decides. Collective."""
        chosen = []
        with world.together("sample"):
            if world.rank == 0 and self.temperature == 0:
                chosen = logits.argmax(axis=1).tolist()
            elif world.rank == 0:
                for row, generator in zip(world.to_host(logits), generators, strict=True):
                    if not np.isfinite(row.max()):
                        raise hp.RunError("the model's logits are not finite")
                    chosen.append(int(generator.choice(len(row), p=self.probabilities(row))))
        return world.broadcast(chosen)

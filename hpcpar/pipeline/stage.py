"""What the executor needs of a stage."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from hpcpar.core.arrays import Array
from hpcpar.training import Parameter

Arrays: TypeAlias = Sequence[Array]
Finished: TypeAlias = Callable[[str], None]


class Stage(ABC):
    """Consecutive layers of a model. Define `parameters` and the three abstract methods. The executor calls them.

    Arrays are the world's, of any shapes, and a gradient may be None. Nothing here is collective,
    unless you make it so.
    """

    parameters: Mapping[str, Parameter]
    """By names that are unique in the whole model.

    Under full sharding they are this rank's shards, and the executor replaces the mapping for each call: with whole
    values for `forward` and `input_gradient`, and with whole gradients for `weight_gradient`. So keep none of them.
    """

    @abstractmethod
    def forward(self, inputs: Arrays, microbatch: Any) -> tuple[Arrays, Any]:
        """The forward pass of one microbatch.

        Args:
            inputs: the previous stage's outputs, which must be left as they are. The first stage has none.
            microbatch: the item that `Pipeline.step` was given.

        Returns:
            The outputs, of which the last stage has one, the loss; and whatever the other methods need as `saved`.
        """

    @abstractmethod
    def input_gradient(self, saved: Any, gradients: Arrays) -> Arrays:
        """The inputs' gradients from the outputs' `gradients`. It stores in `saved` what `weight_gradient` needs."""

    @abstractmethod
    def weight_gradient(self, saved: Any) -> None:
        """Add to the parameters' gradients, from what `forward` and `input_gradient` have `saved`."""

    def backward(self, saved: Any, gradients: Arrays, finished: Finished) -> Arrays:
        """Both gradients at once, from `saved`. It may call `finished` with the name of each parameter that is done."""
        result = self.input_gradient(saved, gradients)
        self.weight_gradient(saved)
        return result

    def clear(self) -> None:
        """Set the parameters' gradients to zero."""
        for parameter in self.parameters.values():
            if parameter.gradient is not None:
                parameter.gradient[...] = 0

    def replay(self) -> contextlib.AbstractContextManager[None]:
        """A context, for later, in which `forward` draws the random numbers that it would draw now."""
        return contextlib.nullcontext()

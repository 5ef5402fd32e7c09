"""Random tensors for a chunk of simulated trials."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpac.seeds import Seed


class Noise(Protocol):
    """Where a protection gets its randomness."""

    def normal_like(self, tensor: Tensor) -> Tensor:
        """Fresh standard normal values, in the shape of `tensor`."""


class TrialStreams:
    """One stream per trial, so that a trial's draws depend neither on its chunk nor on the device."""

    def __init__(self, seed: Seed, trials: Iterable[int], device: torch.device) -> None:
        self.device = device
        self._generators = [seed.child(trial).generator() for trial in trials]

    def _draw(self, draw: Callable[[np.random.Generator], NDArray[Any]]) -> Tensor:
        return torch.from_numpy(np.stack([draw(each) for each in self._generators])).to(self.device)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal values, as [trial, *shape]."""
        return self._draw(lambda each: each.standard_normal(shape, dtype=np.float32))

    def normal_like(self, tensor: Tensor) -> Tensor:
        return self.normal(*tensor.shape[1:])

    def permutation(self, count: int) -> Tensor:
        """The numbers below `count` in random order, as [trial, count]."""
        return self._draw(lambda each: each.permutation(count))

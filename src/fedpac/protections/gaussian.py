"""Per-record clipping with Gaussian noise."""

import math
from dataclasses import dataclass

from fedpac import checks
from fedpac.models.factors import Parameters
from fedpac.protections import accounting
from fedpac.protections.base import GaussianLikelihood, Protection
from fedpac.randomness import Noise

# Past these, squared gradients leave the range of float32, and an attack could fail for that reason alone.
CLIP_RANGE = (1e-9, 1e9)
LARGEST_MULTIPLIER = 1e6


@dataclass(frozen=True)
class Gaussian(Protection):
    """Clip each record's gradient, sum, add noise of deviation clip × multiplier, divide by the count."""

    name = "gaussian"

    clip: float
    multiplier: float

    def __post_init__(self) -> None:
        checks.within("gaussian's clip", self.clip, *CLIP_RANGE)
        checks.within("gaussian's multiplier", self.multiplier, 0, LARGEST_MULTIPLIER)

    @property
    def record_clip(self) -> float:
        return self.clip

    def distort(self, update: Parameters, samples: int, noise: Noise) -> Parameters:
        deviation = self.likelihood(samples).deviation
        return tuple(layer.add(noise.normal_like(layer), alpha=deviation) for layer in update)

    def likelihood(self, samples: int) -> GaussianLikelihood:
        return GaussianLikelihood(self.clip * self.multiplier / samples)

    def epsilon(self, rounds: int, delta: float) -> float | None:
        if self.multiplier == 0:
            return None
        return accounting.gdp_epsilon(math.sqrt(rounds) / self.multiplier, delta)


def multiplier_for(epsilon: float, rounds: int, delta: float) -> float:
    """The least multiplier whose run stays within (ε, δ)."""
    return math.sqrt(rounds) / accounting.gdp_mu(epsilon, delta)

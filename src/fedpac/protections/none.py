"""No protection: the server sees the mean gradient."""

from dataclasses import dataclass

from fedpac.models.factors import Parameters
from fedpac.protections.base import GaussianLikelihood, Protection
from fedpac.randomness import Noise


@dataclass(frozen=True)
class Unprotected(Protection):
    name = "none"

    @property
    def record_clip(self) -> None:
        return None

    def distort(self, update: Parameters, samples: int, noise: Noise) -> Parameters:
        return update

    def likelihood(self, samples: int) -> GaussianLikelihood:
        return GaussianLikelihood(0.0)

    def epsilon(self, rounds: int, delta: float) -> None:
        return None

"""The facts that every protection owns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar

from fedpac.models.factors import Parameters
from fedpac.randomness import Noise


@dataclass(frozen=True)
class GaussianLikelihood:
    """Each uploaded value is the clean one plus independent noise of this deviation, which may be 0."""

    deviation: float


@dataclass(frozen=True)
class Protection(ABC):
    """A mechanism as plain data. Its fields are the keyword arguments of its SPEC."""

    name: ClassVar[str]

    @property
    def spec(self) -> str:
        """The text that parses back to exactly this protection."""
        arguments = (f"{each.name}={getattr(self, each.name)!r}".removesuffix(".0") for each in fields(self))
        return f"{self.name}:{','.join(arguments)}".removesuffix(":")

    @property
    @abstractmethod
    def record_clip(self) -> float | None:
        """The L2 norm that each record's gradient is clipped to, which is the sensitivity of their sum."""

    @abstractmethod
    def distort(self, update: Parameters, samples: int, noise: Noise) -> Parameters:
        """Add δ of Eq. 8 to an update that was divided by the planned count `samples`."""

    @abstractmethod
    def likelihood(self, samples: int) -> GaussianLikelihood:
        """How an attacker who knows this protection should judge a candidate update."""

    @abstractmethod
    def epsilon(self, rounds: int, delta: float) -> float | None:
        """The whole run's ε for zeroing one record, or None where there is no guarantee."""

    def upload_bytes(self, parameter_count: int) -> int:
        """The size of one upload, in float32 unless the protection packs it."""
        return 4 * parameter_count

"""All that a threat model grants an attack."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from fedpac.attacks.observation import Observation
from fedpac.attacks.prior import Prior
from fedpac.models.factors import Factors, Parameters
from fedpac.training.client import Client, Update

SIGNAL_RECORDS = 64


@dataclass(frozen=True, eq=False)
class View:
    client: Client
    weights: Parameters  # [trial, round, ...]
    observation: Observation
    labels: Tensor  # [trial, 1, record], sorted
    prior: Prior
    blind: Tensor  # [trial, 1, feature, record]
    start: Tensor  # The blind guess, jittered where equal guesses in one sum could never part.

    def replay(self, records: Tensor) -> Update:
        """The update that these records would have made in each round."""
        return self.client.update(self.weights, records, self.labels)

    def replay_shared(self, records: Tensor, labels: Tensor) -> Factors:
        """Each record's share of the update, for records [1, 1, feature, record] that all trials try."""
        return self.client.update(self.weights, records.expand(len(self.labels), -1, -1, -1), labels).shares

    @cached_property
    def signal(self) -> Tensor:
        """The squared norm of a typical record's share, as [trial, round, 1, 1].

        Assumed noise is set relative to it, so a clip or a count that only rescales changes nothing.
        """
        features, labels = self.prior.population
        typical = self.replay_shared(features[..., :SIGNAL_RECORDS], labels[..., :SIGNAL_RECORDS]).squared_norms.mean(
            3, keepdim=True
        )
        # A round in which the model has nothing left to learn must not get an infinite weight.
        return typical.maximum(1e-6 * typical[:, :1]).clamp_min(1e-28)

    @property
    def noise_variance(self) -> float:
        return self.client.protection.likelihood(self.client.samples).deviation ** 2

    def precision(self, doubt: float) -> Tensor:
        """One over the assumed variance of each uploaded value: the true noise, plus a share `doubt` of
        a record's signal for what the candidate cannot be expected to explain yet."""
        return 1 / (self.noise_variance + doubt**2 * self.signal)

"""What training and the attacks need of a classifier."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from fedpac.models.factors import Factors, Parameters
from fedpac.models.layout import Layout
from fedpac.randomness import TrialStreams


class Backpropagation(Protocol):
    """Each record's cross-entropy gradient, and what it takes to differentiate that once more."""

    @property
    def gradients(self) -> Factors: ...

    def pull_back(self, slope: Factors, softness: float = 0.0) -> Tensor:
        """Turn a slope with respect to `gradients` into one with respect to the records.

        A ReLU's mask is a step, whose true slope of zero hides which way would flip it. With `softness`
        above zero it gets the slope of a sigmoid whose width is that share of the unit's usual range.
        `slope` is overwritten.
        """

    def record_slope(self) -> Tensor:
        """Of each record's loss with respect to its features, summed over the views if they share the records."""


class Network(ABC):
    """Features are [trial, view, feature, record] and labels [trial, view, record]. Views may share the features."""

    @property
    @abstractmethod
    def spec(self) -> str: ...

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @property
    @abstractmethod
    def features(self) -> int: ...

    @property
    @abstractmethod
    def record_floats(self) -> int:
        """About how many numbers a pass over one record in one view makes, beyond the record itself."""

    @property
    def starts_linear(self) -> bool:
        """Whether the first block is a linear layer with a bias, on the raw features."""
        return False

    @property
    def is_dense(self) -> bool:
        """Whether it is linear layers and ReLUs alone, and so cheap enough to train on a whole pool at every step."""
        return False

    @property
    def fingerprint(self) -> str | None:
        """Pins a user's model, which its spec alone does not."""
        return None

    @property
    def notes(self) -> tuple[str, ...]:
        """Whatever FedPAC does with a user's model that the model by itself would not."""
        return ()

    @property
    def parameter_count(self) -> int:
        return sum(block.size for block in self.layout.blocks)

    @abstractmethod
    def initial(self, streams: TrialStreams) -> Parameters:
        """The weights that each trial starts from."""

    def holding(self, features: Tensor) -> "Network":
        """The same network, with the work done ahead that every step on this very tensor shares. It must not change."""
        return self

    @abstractmethod
    def logits(self, weights: Parameters, features: Tensor) -> Tensor:
        """As [trial, view, class, record]."""

    @abstractmethod
    def backpropagate(self, weights: Parameters, features: Tensor, labels: Tensor) -> Backpropagation: ...

    def losses(self, weights: Parameters, features: Tensor, labels: Tensor) -> Tensor:
        """Each record's cross-entropy, as [trial, view, record]."""
        logits = self.logits(weights, features)
        return logits.logsumexp(2) - logits.gather(2, labels[:, :, None].expand_as(logits[:, :, :1]))[:, :, 0]

    def state(self, weights: Parameters) -> dict[str, Tensor]:
        """The first trial's model as a `state_dict` on the CPU."""
        return self.layout.named(weights)

    def weights_of(self, state: Mapping[str, Tensor]) -> Parameters:
        """The inverse. The tensors may have a leading trial axis, and those that are not trained are passed over."""
        return self.layout.pack(state)

"""The one client update (Eq. 7 and 8), which the simulator runs and the attacker inverts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedpac.models.dense import Backpropagation, DenseNetwork
from fedpac.models.factors import Factors, Parameters, dot, summed_like, total
from fedpac.protections.base import Protection
from fedpac.randomness import Noise


@dataclass(frozen=True, eq=False)
class Update:
    """A client's update before any noise, record by record."""

    shares: Factors  # Each record's gradient, clipped and divided by the planned count.
    _raw: Backpropagation
    _scale: Tensor
    _clip: float | None

    def pull_back(self, slope: Factors, softness: float = 0.0) -> Tensor:
        """Turn a slope with respect to `shares` into one with respect to the records. Overwrites `slope`."""
        raw = self._raw.gradients
        if self._clip is None:
            return self._raw.pull_back(slope.scaled(self._scale), softness)
        # A clipped record's scale falls as its norm grows, which cancels the slope along the gradient.
        along = total(dot(ours, theirs) for ours, theirs in zip(raw.errors, slope.errors, strict=True))
        norms = raw.squared_norms
        shrink = torch.where(norms > self._clip**2, -along * self._scale / norms, 0.0)
        for (error, given), (error_slope, given_slope), (error_norm, given_norm) in zip(
            raw.layers, slope.layers, raw.layer_norms, strict=True
        ):
            error_slope.mul_(self._scale).addcmul_(error, shrink * given_norm)
            given_slope.addcmul_(given, summed_like(shrink * error_norm, given))
        return self._raw.pull_back(slope, softness)


@dataclass(frozen=True)
class Client:
    """The recipe that a site follows, all of it known to the attacker."""

    network: DenseNetwork
    protection: Protection
    samples: int  # The planned count m. Dividing by the real count would give that count away.

    def update(self, weights: Parameters, features: Tensor, labels: Tensor) -> Update:
        """`features` is [trial, view, feature, record] and `labels` is [trial, view, record]."""
        raw = self.network.backpropagate(weights, features, labels)
        clip = self.protection.record_clip
        if clip is None:
            scale = features.new_tensor(1 / self.samples)
        else:
            scale = raw.gradients.squared_norms.rsqrt().mul_(clip).clamp_max_(1).div_(self.samples)
        return Update(raw.gradients.scaled(scale), raw, scale, clip)

    def upload(self, weights: Parameters, features: Tensor, labels: Tensor, noise: Noise) -> Parameters:
        """What the server receives: g̃ of Eq. 8."""
        clean = self.update(weights, features, labels).shares.summed()
        return self.protection.distort(clean, self.samples, noise)

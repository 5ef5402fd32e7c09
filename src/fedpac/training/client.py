"""The one client update (Eq. 7 and 8), which the simulator runs and the attacker inverts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedpac.models.dense import Backpropagation, DenseNetwork
from fedpac.models.factors import Factors, Parameters, dot, summed_like, total
from fedpac.protections.base import RecordClip, Schedule, Upload
from fedpac.protections.chain import Chain
from fedpac.randomness import Noise


@dataclass(frozen=True, eq=False)
class Hand:
    """A client's records, and which of them each local step uses."""

    features: Tensor  # [trial, view, feature, record]
    labels: Tensor  # [trial, view, record]
    used: Tensor | None = None  # [trial, view, step, record], as 0 or 1. None where every step uses all.


@dataclass(frozen=True, eq=False)
class Update:
    """A step's gradient before any noise, record by record."""

    shares: Factors  # Each record's gradient, clipped and divided by the planned count.
    _raw: Backpropagation
    _scale: Tensor
    _clip: RecordClip | None

    def pull_back(self, slope: Factors, softness: float = 0.0) -> Tensor:
        """Turn a slope with respect to `shares` into one with respect to the records. Overwrites `slope`."""
        raw = self._raw.gradients
        if self._clip is None:
            return self._raw.pull_back(slope.scaled(self._scale), softness)
        # A clipped record's scale falls as its norm grows, which cancels the slope along the gradient.
        along = total(dot(ours, theirs) for ours, theirs in zip(raw.errors, slope.errors, strict=True))
        is_l2 = self._clip.order == 2
        norms, parts = (raw.squared_norms, raw.layer_norms) if is_l2 else (raw.l1_norms, raw.layer_l1_norms)
        shrink = torch.where(norms > self._clip.norm**self._clip.order, -along * self._scale / norms, 0.0)
        for (error, given), (error_slope, given_slope), (error_norm, given_norm) in zip(
            raw.layers, slope.layers, parts, strict=True
        ):
            error_slope.mul_(self._scale).addcmul_(error if is_l2 else error.sign(), shrink * given_norm)
            given_slope.addcmul_(given if is_l2 else given.sign(), summed_like(shrink * error_norm, given))
        return self._raw.pull_back(slope, softness)


@dataclass(frozen=True, eq=False)
class Walk:
    """A round's local steps."""

    path: list[Parameters]  # The weights that each step starts from.
    gradients: list[Parameters]  # Each step's, before any noise.
    moved: Parameters  # The sum of the steps as they were taken: the change of the weights over the rate.

    @property
    def clean(self) -> Parameters:
        return tuple(total(layer) for layer in zip(*self.gradients, strict=True))


@dataclass(frozen=True)
class Client:
    """The recipe that a site follows, all of it known to the attacker."""

    network: DenseNetwork
    protection: Chain
    schedule: Schedule

    @property
    def samples(self) -> int:
        return self.schedule.samples

    @property
    def deviation(self) -> float:
        """Of the noise on each uploaded value."""
        return self.protection.deviation(self.schedule, self.network.parameter_count)

    def update(self, weights: Parameters, features: Tensor, labels: Tensor, used: Tensor | None = None) -> Update:
        """One step. `features` is [trial, view, feature, record], `labels` [trial, view, record] and `used`
        [trial, view, 1, record]."""
        raw = self.network.backpropagate(weights, features, labels)
        clip, divisor = self.protection.record_clip, self.schedule.divisor
        if clip is None:
            scale = features.new_tensor(1 / divisor)
        else:
            inverse = raw.gradients.squared_norms.rsqrt() if clip.order == 2 else raw.gradients.l1_norms.reciprocal()
            scale = inverse.mul_(clip.norm).clamp_max_(1).div_(divisor)
        scale = scale if used is None else scale * used
        return Update(raw.gradients.scaled(scale), raw, scale, clip)

    def walk(
        self, start: Parameters, hand: Hand, rate: Tensor | float, disturb: Callable[[Parameters], Parameters]
    ) -> Walk:
        """Take the local steps, each along its gradient as `disturb` leaves it."""
        path, gradients = [start], []
        moved: Parameters = ()
        for step in range(self.schedule.local_steps):
            if step:
                path.append(tuple(layer - rate * each for layer, each in zip(start, moved, strict=True)))
            used = None if hand.used is None else hand.used[:, :, step, None]
            gradients.append(self.update(path[-1], hand.features, hand.labels, used).shares.summed())
            taken = disturb(gradients[-1])
            moved = tuple(map(torch.add, moved, taken)) if step else taken
        return Walk(path, gradients, moved)

    def sample(self, features: Tensor, labels: Tensor, noise: Noise) -> Hand:
        """Draw a round's Poisson minibatches."""
        rate = self.schedule.sampling_rate
        shape = (labels.shape[1], self.schedule.local_steps, labels.shape[2])
        return Hand(features, labels, noise.bernoulli(rate, *shape) if rate < 1 else None)

    def upload(self, weights: Parameters, hand: Hand, rate: Tensor | float, noise: Noise) -> tuple[Upload, Walk]:
        """What leaves the client, g̃ of Eq. 8, and the steps behind it."""
        protection, schedule = self.protection, self.schedule
        walk = self.walk(weights, hand, rate, lambda gradient: protection.disturb_step(gradient, schedule, noise))
        return protection.send(walk.moved, schedule, noise), walk

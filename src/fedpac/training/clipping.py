"""Clip each person's gradient, and differentiate that. Without `--group`, a person is one record.

A person's gradient is the weighted sum of their rows', which lie side by side on the record axis.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedpac.models.factors import Factors, dot, summed_like, total
from fedpac.protections.base import RecordClip

_CANCELLATION = 1e-6  # Of the rows' own squared norms: what float32 can lose when they cancel.


@dataclass(frozen=True, eq=False)
class Clipping:
    raw: Factors
    clip: RecordClip
    rows: int
    weights: Tensor | None  # [trial, view, 1, record]

    def _per_person(self, values: Tensor) -> Tensor:
        """Each person's sum, on each of their rows."""
        if self.rows == 1:
            return values
        return torch.unflatten(values, 3, (-1, self.rows)).sum(4).repeat_interleave(self.rows, 3)

    def _blocks(self, tensor: Tensor) -> Tensor:
        """As [trial, view, person, width, row]."""
        return torch.unflatten(tensor, 3, (-1, self.rows)).transpose(2, 3)

    def _weighted(self, values: Tensor) -> Tensor:
        return values if self.rows == 1 or self.weights is None else values * self.weights

    @cached_property
    def _grams(self) -> list[tuple[Tensor, Tensor]]:
        """Per layer, of each person's weighted errors and of their inputs."""
        layers = ((self._blocks(self._weighted(error)), self._blocks(given)) for error, given in self.raw.layers)
        return [(error.mT @ error, given.mT @ given) for error, given in layers]

    @cached_property
    def _norms(self) -> Tensor:
        """To the power of the clip's order. In L1, the sum of the rows' norms stands in, which is no less."""
        if self.clip.order == 1:
            return self._per_person(self._weighted(self.raw.l1_norms))
        if self.rows == 1:
            return self.raw.squared_norms
        pairs = total(errors * inputs for errors, inputs in self._grams)
        squared = pairs.sum((3, 4)).clamp_min(0) + _CANCELLATION * pairs.diagonal(dim1=3, dim2=4).sum(3)
        return squared[:, :, None].repeat_interleave(self.rows, 3)

    def factor(self) -> Tensor:
        """What each record's gradient is multiplied by."""
        inverse = self._norms.rsqrt() if self.clip.order == 2 else self._norms.reciprocal()
        return inverse.mul_(self.clip.norm).clamp_max_(1)

    def pull_back(self, slope: Factors, scale: Tensor) -> None:
        """Turn a slope with respect to the gradients times `scale` into one with respect to the raw ones, in place.

        A clipped person's scale falls as their norm grows, which cancels the slope along their gradient.
        """
        raw, norms = self.raw, self._norms
        along = total(dot(ours, theirs) for ours, theirs in zip(raw.errors, slope.errors, strict=True))
        is_clipped = norms > self.clip.norm**self.clip.order
        shrink = torch.where(is_clipped, self._per_person(along.mul_(scale)).div_(norms).neg_(), 0.0)
        for layer, ((error, given), (error_slope, given_slope)) in enumerate(
            zip(raw.layers, slope.layers, strict=True)
        ):
            error_slope.mul_(scale)
            if self.clip.order == 2 and self.rows > 1:
                errors, inputs = self._grams[layer]
                mixed = (self._blocks(self._weighted(error)) @ inputs).transpose(2, 3).flatten(3)
                error_slope.addcmul_(mixed, self._weighted(shrink))
                errors = summed_like(errors * self._blocks(shrink), given)
                given_slope.add_((self._blocks(given) @ errors).transpose(2, 3).flatten(3))
                continue
            is_l2, pull = self.clip.order == 2, self._weighted(shrink)
            error_norm, given_norm = (raw.layer_norms if is_l2 else raw.layer_l1_norms)[layer]
            error_slope.addcmul_(error if is_l2 else error.sign(), pull * given_norm)
            given_slope.addcmul_(given if is_l2 else given.sign(), summed_like(pull * error_norm, given))

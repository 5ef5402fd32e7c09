"""One observation per record, written out in full.

`Remainders` answers the same questions and is far smaller, but its algebra needs one step a round
and a likelihood that is Gaussian.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedpac.attacks.observation import Loss, Uploads
from fedpac.models.factors import Factors, Parameters, summed_like, total


def _turned(tensor: Tensor, views: int, rounds: int) -> Tensor:
    """From [trial, round × step, width, record] to [trial, round × record, width, step]."""
    return torch.unflatten(tensor.expand(-1, views, -1, -1), 1, (rounds, -1)).transpose(2, 4).flatten(1, 2)


def _turned_back(tensor: Tensor, rounds: int) -> Tensor:
    return torch.unflatten(tensor, 1, (rounds, -1)).transpose(2, 4).flatten(1, 2).contiguous()


def _steps_as_records(shares: Factors, rounds: int) -> Factors:
    """A record's steps add up as an upload's records do, so each record of each round becomes a view."""
    views = shares.errors[0].shape[1]
    return Factors(*(tuple(_turned(each, views, rounds) for each in part) for part in (shares.errors, shares.inputs)))


def by_record(shares: Factors, rounds: int) -> Parameters:
    """Each record's share of each round's upload, as [trial, round, record, out, in + 1]."""
    layers = _steps_as_records(shares, rounds).layers
    sums = (error * given.mT if error.shape[3] == 1 else error @ given.mT for error, given in layers)
    return tuple(each.unflatten(1, (rounds, -1)) for each in sums)


@dataclass(frozen=True, eq=False)
class WrittenOut:
    values: Parameters  # [trial, round, record, out, in + 1]

    @property
    def _rounds(self) -> int:
        return self.values[0].shape[1]

    @cached_property
    def _as_views(self) -> Uploads:
        return Uploads(tuple(layer.flatten(1, 2) for layer in self.values))

    def _per_record(self, tensor: Tensor) -> Tensor:
        return tensor.view(len(tensor), self._rounds, 1, -1)

    @property
    def squared_norms(self) -> Tensor:
        return self._per_record(self._as_views.squared_norms)

    def slope(self, candidate: Factors, loss: Loss) -> Factors:
        def of_views(own: Tensor, cross: Tensor) -> tuple[Tensor, Tensor]:
            alpha, beta = loss(each := self._per_record(own), self._per_record(cross))
            return alpha.expand_as(each).reshape(own.shape), beta.expand_as(each).reshape(own.shape)

        slope = self._as_views.slope(_steps_as_records(candidate, self._rounds), of_views)
        inputs = zip(slope.inputs, candidate.inputs, strict=True)
        return Factors(
            tuple(_turned_back(each, self._rounds) for each in slope.errors),
            tuple(summed_like(_turned_back(each, self._rounds), given) for each, given in inputs),
        )

    def fit(self, candidate: Factors) -> Tensor:
        pairs = zip(self.values, by_record(candidate, self._rounds), strict=True)
        return total(seen.sub(ours, alpha=0.5).mul_(ours).sum((3, 4)) for seen, ours in pairs)[:, :, None]

    def fit_pairs(self, records: slice, candidates: Factors, used: Tensor | None) -> Tensor:
        rounds, values = self._rounds, [layer[:, :, records] for layer in self.values]
        by_step = _steps_as_records(candidates, rounds)
        trials, _, count = values[0].shape[:3]
        steps = by_step.errors[0].shape[3]
        uses = values[0].new_ones(trials, rounds * steps, 1, count) if used is None else used[..., records]
        uses = uses[:, :, 0].unflatten(1, (rounds, steps)).mT  # [trial, round, record, step]
        grams = total((error.mT @ error).mul_(given.mT @ given) for error, given in by_step.layers)
        both = (uses[..., None] * uses[..., None, :]).flatten(3)
        fit: Tensor = (both @ grams.flatten(2).unflatten(1, (rounds, -1)).mT).mul_(-0.5)
        for layer, (errors, inputs) in zip(values, candidates.layers, strict=True):
            for step in range(steps):
                if step == 0 or inputs.shape[1] > 1:
                    seen = (layer.flatten(2, 3) @ inputs[:, step::steps]).unflatten(2, (count, -1))
                fit.addcmul_((seen * errors[:, step::steps, None]).sum(3), uses[..., step, None])
        return fit

    def first_layer_bias(self) -> Tensor:
        return self.values[0][..., -1].mT

    def first_layer_rows(self, weights: Tensor) -> Tensor:
        return torch.einsum("trkoi,trok->tik", self.values[0], weights)[:, None]

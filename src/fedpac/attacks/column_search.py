"""Search discrete columns among the values that they can take.

A descent treats a 0/1 column as a small Gaussian around its mean, and so misses the rare 1 that a patient
would most want hidden. Trying the other value outright finds it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedpac.attacks.descent import Descent
from fedpac.attacks.levels import Levels
from fedpac.attacks.view import View
from fedpac.models.factors import dot, over_steps

_SWEEPS = 3
_MOST_MOVES = 24  # Per record and sweep, the most promising first.
_DOUBT = 0.02


class _Search:
    """Each record is searched by itself. A state is each column's level: [trial, 1, feature, record]."""

    def __init__(self, view: View, levels: Levels, rough: Tensor) -> None:
        self._levels, self._rough = levels, rough
        self._view, self._remainders = view.each_alone(rough)
        self._precision = self._view.precision(_DOUBT)
        self.log_shares = levels.log_shares[view.labels].mT  # [trial, 1, level, record]

    def records(self, state: Tensor) -> Tensor:
        """The other columns stay where the descent left them."""
        return self._levels.values[state].where(state >= 0, self._rough)

    def log_posterior(self, state: Tensor) -> Tensor:
        fit = self._remainders.fit(self._view.replay(self.records(state)).shares) * self._precision
        prior = self.log_shares.gather(2, state.clamp_min(0)) * (state >= 0)
        return fit.sum(1, keepdim=True) + prior.sum(2, keepdim=True)

    def _promise(self, state: Tensor) -> Tensor:
        """What moving to each level would gain, by the slope and the first layer's curvature."""
        columns, records = self._levels.columns, self.records(state)
        update = self._view.replay(records)
        errors = over_steps(update.shares.errors[0], self._view.rounds)
        curvature = (dot(errors, errors) * self._precision).sum(1, keepdim=True)
        slope = self._remainders.slope(update.shares, lambda own, cross: (self._precision, self._precision))
        step = self._levels.values[:, None] - records[:, :, columns]
        gain = -step * (update.pull_back(slope)[:, :, columns] + curvature * step / 2)
        gain += self.log_shares - self.log_shares.gather(2, state[:, :, columns])
        return gain.masked_fill_(step == 0, -torch.inf)

    def climb(self, state: Tensor) -> tuple[Tensor, Tensor]:
        best = self.log_posterior(state)
        moves = min(_MOST_MOVES, len(self._levels.columns) - len(self._levels.columns.unique()))
        for _ in range(_SWEEPS):
            for level in self._promise(state).topk(moves, 2).indices.split(1, 2):
                tried = state.scatter(2, self._levels.columns[level], level)
                found = self.log_posterior(tried)
                state, best = tried.where(found > best, state), best.maximum(found)
        return state, best


@dataclass(frozen=True)
class ColumnSearch:
    descent: Descent

    def __call__(self, view: View) -> Tensor:
        """Climb from the descent's nearest levels and from the class's commonest, and keep the likelier."""
        rough, levels = self.descent(view), view.prior.levels
        if levels is None or not rough.isfinite().all():
            return rough
        search, width = _Search(view, levels, rough), rough.shape[2]
        nearness = -(levels.values[:, None] - rough[:, :, levels.columns]).abs()
        (near, near_fit), (common, common_fit) = (
            search.climb(levels.best(merits, width)) for merits in (nearness, search.log_shares)
        )
        rebuilt = search.records(near.where(near_fit >= common_fit, common))
        return rebuilt.where((near_fit + common_fit).isfinite(), torch.nan)  # So that a breakdown is reported.

"""What an attacker knows of a one-hot group of features: that it is one column, with exactly one value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_LEAST_CHANCE = 1e-4

Group: TypeAlias = tuple[slice, NDArray[np.float64]]
"""A column's features, and their bases. In each record one of them lies 1 over its base, and the rest on theirs."""


@dataclass(frozen=True, eq=False)
class Categories:
    features: Tensor  # [member]
    bases: Tensor  # [member, 1]
    membership: Tensor  # [group, member], as 0 or 1

    @classmethod
    def of(cls, groups: Sequence[Group], device: torch.device) -> "Categories | None":
        if not groups:
            return None
        features = np.concatenate([np.arange(span.start, span.stop) for span, _ in groups])
        bases = np.concatenate([bases for _, bases in groups]).astype(np.float32)[:, None]
        membership = np.repeat(np.eye(len(groups), dtype=np.float32), [len(bases) for _, bases in groups], 1)
        return cls(*(torch.from_numpy(each).to(device) for each in (features, bases, membership)))

    def confine(self, records: Tensor) -> Tensor:
        """Move each group of records [trial, 1, feature, record] to the nearest mixture of its values, in place.

        The mixtures are a convex set that holds the truth, so this never moves a record away from it. Rounding to
        the likeliest value would, whenever that one is wrong. This is Michelot's projection on the simplex.
        """
        lifted = records[:, :, self.features] - self.bases
        active = torch.ones_like(lifted)
        while True:
            excess = (self.membership @ (lifted * active) - 1) / (self.membership @ active).clamp_min(1)
            chances = lifted - self.membership.T @ excess
            kept = active * (chances >= 0)
            if kept.equal(active):
                return records.index_copy_(2, self.features, (chances * active).add_(self.bases))
            active = kept

    def posterior(self, before: Tensor, linear: Tensor, curvature: Tensor) -> Tensor:
        """Each value's chance [trial, view, member, record], where it was that of the mixtures `before`
        [trial, view, feature, record], after a log-likelihood of linear·x − curvature·‖x‖²/2."""
        prior = (before[:, :, self.features] - self.bases).clamp_min(_LEAST_CHANCE)
        gains = linear[:, :, self.features] - curvature * self.bases
        groups = self.membership.argmax(0)[:, None].expand_as(gains)
        tops = gains.new_zeros(*gains.shape[:2], len(self.membership), gains.shape[3])
        tops.scatter_reduce_(2, groups, gains, "amax", include_self=False)
        weights = prior * (gains - tops.gather(2, groups)).exp()
        return weights / (self.membership.T @ (self.membership @ weights))

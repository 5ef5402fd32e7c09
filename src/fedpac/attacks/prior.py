"""What an attacker knows before any upload: the auxiliary records, and a Gaussian for each class."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpac.attacks.categories import Categories, Group
from fedpac.attacks.cells import Cells
from fedpac.attacks.levels import Levels
from fedpac.data.split import Records
from fedpac.seeds import Seed

_POOLED_SHARE = 0.15  # Of each class's covariance, taken from the other classes.
_RIDGE = 0.01  # Of the mean variance, added in every direction.
_MOST_RECORDS = 512  # Per class as candidates, and overall as a sample of the population.
_SMOOTHED_RECORDS = 128
_BANDWIDTH = 0.5
_DENSE_SHARE = 0.4  # Of a class's variance, left within its cells.


def geometric_medians(points: Tensor, weights: Tensor, iterations: int, scatter: Tensor | float = 0.0) -> Tensor:
    """Weiszfeld's iteration: for each row of `weights` [..., point], the point [..., feature] that has
    the least weighted distance to `points` [point, feature]. Each may stand for a cloud, whose mean
    squared radius is its `scatter`."""
    pull = weights
    for _ in range(iterations):
        centres = pull @ points / pull.sum(-1, keepdim=True)
        pull = weights / (torch.cdist(centres, points).square() + scatter).clamp_min(1e-12).sqrt()
    return pull @ points / pull.sum(-1, keepdim=True)


def class_spans(labels: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
    """For labels [trial, 1, record], yield each class, the span of records that holds it in any trial,
    and which of those have it [trial, 1, 1, record]. Sorted labels keep the spans short."""
    for label in labels.unique().tolist():
        has = labels[:, :, None] == label
        where = has.any(0).flatten().nonzero()
        span = slice(int(where[0]), int(where[-1]) + 1)
        yield label, span, has[..., span]


@dataclass(frozen=True, eq=False)
class Prior:
    records: tuple[Tensor, ...]  # per class [record, feature]
    cells: tuple[Cells, ...]  # per class
    smoothed: tuple[Cells, ...]  # per class, draws from a kernel density around those records
    medians: Tensor  # [class, feature]
    precisions: Tensor  # [class, feature, feature]
    spread: float  # The root mean variance of a feature within a class.
    box: Tensor | None  # [2, feature]: the least and the greatest value that a feature can have.
    levels: Levels | None  # None where no column is discrete.
    categories: Categories | None  # None where no column is one-hot.
    population: tuple[Tensor, Tensor]  # Features [1, 1, feature, record] and labels [1, 1, record].

    @classmethod
    def fit(
        cls, auxiliary: Records, limits: NDArray[np.float32] | None, one_hot: Sequence[Group], device: torch.device
    ) -> "Prior":
        features, labels = torch.from_numpy(auxiliary.features), torch.from_numpy(auxiliary.labels)
        box = None if limits is None else torch.from_numpy(limits)
        groups = [features[labels == label].double() for label in range(int(labels.max()) + 1)]
        centred = [group - group.mean(0) for group in groups]
        own = torch.stack([each.T @ each / max(len(each) - 1, 1) for each in centred])
        variance = float(own.mean(0).diagonal().mean()) or 1.0
        covariances = own.lerp(own.mean(0), _POOLED_SHARE)
        covariances.diagonal(dim1=1, dim2=2).add_(_RIDGE * variance)
        roots = torch.linalg.cholesky(covariances)
        smoothed = [_smooth(group, root, box) for group, root in zip(groups, roots, strict=True)]
        medians = torch.cat([geometric_medians(each, each.new_ones(1, len(each)), 50) for each in groups])
        return cls(
            records=tuple(group[:_MOST_RECORDS].to(device, torch.float32) for group in groups),
            cells=tuple(Cells.fit(group, device) for group in groups),
            smoothed=tuple(Cells.fit(draws, device) for draws in smoothed),
            medians=medians.to(device, torch.float32),
            precisions=torch.cholesky_inverse(roots).to(device, torch.float32).contiguous(),
            spread=variance**0.5,
            box=None if box is None else box.to(device),
            levels=Levels.fit(auxiliary, one_hot, device),
            categories=Categories.of(one_hot, device),
            population=(
                features[:_MOST_RECORDS].T[None, None].to(device),
                labels[:_MOST_RECORDS][None, None].to(device),
            ),
        )

    @property
    def is_large(self) -> bool:
        """Whether some class has more records than an attack can replay."""
        return any(each.is_summary for each in self.cells)

    @property
    def is_dense(self) -> bool:
        """Whether in every class the auxiliary records are so many that a new one has near neighbours among them."""
        return all(each.is_summary and each.unexplained < _DENSE_SHARE for each in self.cells)

    def medians_for(self, labels: Tensor) -> Tensor:
        """Each record's class median, as [trial, 1, feature, record]."""
        return self.medians[labels].mT.contiguous()

    def slope(self, offsets: Tensor, labels: Tensor) -> Tensor:
        """The slope of the negative log prior, for records that lie `offsets` away from its centres."""
        rows = offsets.mT @ self.precisions.flatten(0, 1).T  # [trial, 1, record, class × feature]
        own = labels[..., None, None].expand(-1, -1, -1, 1, offsets.shape[2])
        return rows.view(*labels.shape, *self.precisions.shape[:2]).gather(3, own).squeeze(3).mT

    def confine(self, records: Tensor) -> Tensor:
        """Move records [trial, 1, feature, record] into the box, or among mixtures of categories, in place."""
        if self.categories:
            return self.categories.confine(records)
        return records if self.box is None else records.clamp_(self.box[0, :, None], self.box[1, :, None])


def _smooth(records: Tensor, root: Tensor, box: Tensor | None) -> Tensor:
    """Jitter the records along the class's covariance, and shrink them so that the covariance stays."""
    draws = Seed(0).child("smoothing").generator().standard_normal((_SMOOTHED_RECORDS, len(root)))
    mean = records.mean(0)
    centres = records[np.arange(_SMOOTHED_RECORDS) % len(records)] - mean
    smoothed: Tensor = mean + (1 - _BANDWIDTH**2) ** 0.5 * centres + _BANDWIDTH * torch.from_numpy(draws) @ root.T
    return smoothed if box is None else smoothed.clamp(box[0], box[1])

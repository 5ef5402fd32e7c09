"""Guesses made from the labels and the auxiliary records, with no upload. Leakage is measured from here."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedpac.attacks.prior import Prior


def _repeated(points: Tensor, count: int) -> Tensor:
    return points[np.arange(count) % len(points)]


def _medians(records: Tensor, median: Tensor, count: int) -> Tensor:
    return median.expand(count, -1)


def _records(records: Tensor, median: Tensor, count: int) -> Tensor:
    return _repeated(records, count)


def _k_means(records: Tensor, median: Tensor, count: int) -> Tensor:
    """Lloyd's iteration from the first records, which the split has put in random order."""
    if count == 1:
        return median[None]
    centres = records[:count]
    for _ in range(10):
        nearest = torch.cdist(records, centres).argmin(1)
        members = torch.nn.functional.one_hot(nearest, len(centres)).T.to(records.dtype)
        sizes = members.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, members @ records / sizes.clamp_min(1), centres)
    return _repeated(centres, count)


CLASS_MEDIANS = "class medians"
KINDS: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    CLASS_MEDIANS: _medians,
    "k-means": _k_means,
    "auxiliary records": _records,
}


class BlindGuess:
    def __init__(self, prior: Prior, kind: str) -> None:
        self.kind = kind
        self._prior = prior
        self._known: dict[tuple[int, int], Tensor] = {}

    def _for_class(self, label: int, count: int) -> Tensor:
        if (label, count) not in self._known:
            guess = KINDS[self.kind](self._prior.records[label], self._prior.medians[label], count)
            self._known[label, count] = guess
        return self._known[label, count]

    def __call__(self, labels: Tensor) -> Tensor:
        """Map sorted labels [trial, 1, record] to a guess [trial, 1, feature, record]."""
        guesses = []
        for row in labels[:, 0].cpu().numpy():
            counts = zip(*np.unique(row, return_counts=True), strict=True)
            guesses.append(torch.cat([self._for_class(int(label), int(count)) for label, count in counts]))
        return torch.stack(guesses).mT[:, None].contiguous()

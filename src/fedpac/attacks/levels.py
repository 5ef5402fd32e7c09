"""The prior for columns that take only a few values, such as diagnosis flags."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedpac.data.split import Records

_MOST_LEVELS = 8
_RECORDS_PER_LEVEL = 3  # With fewer, any column looks discrete.
_LEAST_VARIANCE_SHARE = 0.05  # Under this, as with an image's nearly blank border, searching cannot pay.


@dataclass(frozen=True, eq=False)
class Levels:
    """Every value that a discrete column takes among the auxiliary records, in one flat list."""

    columns: Tensor  # [level]
    values: Tensor  # [level]
    log_shares: Tensor  # [class, level]: how common the value is in its column

    @classmethod
    def fit(cls, auxiliary: Records, device: torch.device) -> "Levels | None":
        most = min(_MOST_LEVELS, len(auxiliary) // _RECORDS_PER_LEVEL)
        seen = [np.unique(column) for column in auxiliary.features.T]
        discrete = [index for index, values in enumerate(seen) if 2 <= len(values) <= most]
        variances = auxiliary.features.var(0)
        if variances[discrete].sum() <= _LEAST_VARIANCE_SHARE * variances.sum():
            return None
        columns = np.repeat(discrete, [len(seen[index]) for index in discrete])
        values = np.concatenate([seen[index] for index in discrete])
        has = auxiliary.features[:, columns] == values
        classes = [has[auxiliary.labels == label] for label in np.unique(auxiliary.labels)]
        log_shares = np.log([(each.sum(0) + 0.5) / (len(each) + 1) for each in classes]).astype(np.float32)
        return cls(*(torch.from_numpy(each).to(device) for each in (columns, values, log_shares)))

    def best(self, merits: Tensor, width: int) -> Tensor:
        """From merits [trial, 1, level, record], each column's best level, or −1: [trial, 1, width, record]."""
        columns = self.columns[:, None].expand_as(merits)
        shape = (*merits.shape[:2], width, merits.shape[3])
        top = merits.new_full(shape, -torch.inf).scatter_reduce_(2, columns, merits, "amax")
        numbers = torch.arange(len(self.columns), device=merits.device)[:, None]
        winners = numbers.where(merits == top.gather(2, columns), -1)
        return winners.new_full(shape, -1).scatter_reduce_(2, columns, winners, "amax")

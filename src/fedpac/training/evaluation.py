"""Which held-out records a model gets wrong, and the error that this comes to."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpac.data.split import Records
from fedpac.models.factors import Parameters
from fedpac.models.network import Network
from fedpac.sections import Metric
from fedpac.training.federation import is_finite

Mistakes: TypeAlias = NDArray[np.float64]
"""[..., record]: 1 where the record is misclassified, or the share of several models that miss it."""

_BLOCK = 2048  # Records at a time, so that a large test part does not set the size of a chunk.


def _blocks(weights: Parameters, records: Records) -> Iterator[tuple[Tensor, Tensor]]:
    features, labels = (torch.from_numpy(each).to(weights[0].device) for each in (records.features, records.labels))
    runs = len(weights[0])
    return zip(features.T.expand(runs, 1, -1, -1).split(_BLOCK, 3), labels[None, None].split(_BLOCK, 2), strict=True)


def mistakes(network: Network, weights: Parameters, records: Records) -> Mistakes:
    """As [run, record]. A run that diverged gets every record wrong."""
    blocks = _blocks(weights, records)
    wrong = [network.logits(weights, features).max(2).indices != labels for features, labels in blocks]  # Beats argmax.
    return np.asarray((torch.cat(wrong, 2)[:, 0] | ~is_finite(weights)[:, None]).cpu().numpy(), dtype=np.float64)


def held_out_losses(network: Network, weights: Parameters, records: Records) -> Tensor:
    """As [run, record]."""
    return torch.cat([network.losses(weights, *block) for block in _blocks(weights, records)], 2)[:, 0]


def constant_mistakes(pool: Records, records: Records) -> Mistakes:
    """Those of always guessing the pool's commonest class, as [record]."""
    return np.asarray(records.labels != np.bincount(pool.labels).argmax(), dtype=np.float64)


def groups(labels: NDArray[np.int64], metric: Metric) -> list[NDArray[np.bool_]]:
    """The sets of records whose mean errors the metric averages."""
    if metric == "error":
        return [np.ones(len(labels), dtype=np.bool_)]
    return [labels == label for label in np.unique(labels)]


def error_rates(wrong: Mistakes, labels: NDArray[np.int64], metric: Metric) -> NDArray[np.float64]:
    """Reduce the record axis to the metric."""
    return np.asarray(np.mean([wrong[..., group].mean(-1) for group in groups(labels, metric)], axis=0))

"""Which held-out records a model gets wrong, and the error that this comes to."""

from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from fedpac.data.split import Records
from fedpac.models.dense import DenseNetwork
from fedpac.models.factors import Parameters
from fedpac.sections import Metric
from fedpac.training.federation import is_finite

Mistakes: TypeAlias = NDArray[np.float64]
"""[..., record]: 1 where the record is misclassified, or the share of several models that miss it."""

_BLOCK = 2048  # Records at a time, so that a large test part does not set the size of a chunk.


def mistakes(network: DenseNetwork, weights: Parameters, records: Records) -> Mistakes:
    """As [run, record]. A run that diverged gets every record wrong."""
    features = torch.from_numpy(records.features).to(weights[0].device).T.expand(len(weights[0]), 1, -1, -1)
    predicted = torch.cat([network.logits(weights, block).argmax(2) for block in features.split(_BLOCK, 3)], 2)
    predicted = predicted[:, 0].where(is_finite(weights)[:, None], -1)
    return np.asarray(predicted.cpu().numpy() != records.labels, dtype=np.float64)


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

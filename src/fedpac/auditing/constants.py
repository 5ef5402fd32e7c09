"""Estimates of the constants in the paper's statements. All are in the encoded units that the model sees."""

import math

import numpy as np
import torch

from fedpac.attacks.prior import geometric_medians
from fedpac.auditing.bench import Bench
from fedpac.auditing.distortion import finite
from fedpac.auditing.trajectory import Trajectory
from fedpac.data.split import Development
from fedpac.randomness import TrialStreams
from fedpac.sections.paper import Constants
from fedpac.seeds import Seed
from fedpac.training.federation import checked_rounds, draw_clients, gather
from fedpac.training.setting import Setting

_PAIRED_RECORDS = 128
_LOSS_RECORDS = 2048
_ROUNDS_SAMPLED = 8


def diameter(data: Development) -> float:
    """D: the diagonal of the box that holds the records, which for images is all that pixels can be."""
    box = data.encoding.box()
    corners = np.concatenate([data.auxiliary.features, data.pool.features]) if box is None else box
    return float(np.linalg.norm(np.ptp(corners.astype(np.float64), axis=0)))


def least_blind_distance(data: Development) -> float:
    """The mean distance of the pool's records from their own class's geometric median, which no guess beats."""
    features, total = torch.from_numpy(data.pool.features).double(), 0.0
    for label in np.unique(data.pool.labels):
        group = features[torch.from_numpy(data.pool.labels == label)]
        total += float(torch.cdist(geometric_medians(group, group.new_ones(1, len(group)), 100), group).sum())
    return total / len(features)


def estimate_constants(bench: Bench, setting: Setting, trajectory: Trajectory, seed: Seed) -> Constants:
    """c_a and c_b come from same-label pairs along one run, and C and M from its last weights."""
    pool, network, device = bench.data.pool, setting.client.network, bench.engine.device
    streams, every = TrialStreams(seed, [0], device), max(setting.rounds // _ROUNDS_SAMPLED, 1)
    records, labels = gather(pool, torch.arange(min(len(pool), _LOSS_RECORDS), device=device)[None, None])
    paired, paired_labels = records[..., :_PAIRED_RECORDS].double(), labels[..., :_PAIRED_RECORDS]
    apart = torch.cdist(paired[0, 0].T, paired[0, 0].T, compute_mode="donot_use_mm_for_euclid_dist")
    is_pair = (paired_labels[0] == paired_labels[0].T) & (apart > 0)
    ratios = []
    for number, step in enumerate(checked_rounds(setting, pool, draw_clients(setting, pool, streams), streams)):
        if number % every == 0:
            wide = tuple(layer.double() for layer in step.before)
            gradients = network.backpropagate(wide, paired, paired_labels).gradients
            gram = gradients.inner_pairs(gradients)[0, 0]
            squared = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
            ratios.append((apart / squared.clamp_min(0).sqrt())[is_pair])
    found, last = torch.cat(ratios), network.backpropagate(step.after, records, labels)
    residual = trajectory.residual
    return Constants(
        c_a=finite(float(found.min())) if len(found) else None,
        c_b=finite(float(found.max())) if len(found) else None,
        c_2=residual and residual * math.sqrt(trajectory.iterations),
        residual=residual,
        lipschitz_weights=finite(float(last.gradients.squared_norms.max().sqrt())),
        lipschitz_features=finite(float(torch.linalg.vector_norm(last.record_slope(), dim=2).max())),
        max_loss=finite(float(network.losses(step.after, records, labels).max())),
        diameter=diameter(bench.data),
    )

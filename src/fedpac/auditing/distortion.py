"""The paper's measures of a run that need no attack: Δ_up, Δ_two and ε_u."""

import math
from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fedpac.auditing.bench import Bench
from fedpac.auditing.scoring import Values
from fedpac.data.split import Records
from fedpac.models.factors import Parameters, flattened
from fedpac.protections.chain import UNPROTECTED
from fedpac.randomness import TrialStreams
from fedpac.seeds import Seed
from fedpac.training.evaluation import held_out_losses
from fedpac.training.federation import Setting, checked_rounds, draw_clients, endless_rounds


@dataclass(frozen=True)
class Distortion:
    """Means over runs, and over rounds where they apply. None where unprotected steps diverge at this rate."""

    uplink: float | None  # Δ_up: ‖δ‖ of Eq. 8, which includes what the clip took away.
    two_way: float | None  # Δ_two: how far one round's weights lie from those of an undistorted round.
    drift: float | None
    generalisation_loss: float | None  # ε_u


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _distance(ours: Parameters, theirs: Parameters) -> Tensor:
    """In the first view, as [trial]."""
    return (flattened(ours)[:, 0].double() - flattened(theirs)[:, 0]).square().sum(1).sqrt()


def _measure(bench: Bench, setting: Setting, test: Records, seed: Seed, trials: range) -> Values:
    pool, rate, network = bench.data.pool, setting.learning_rate, setting.client.network
    bare, streams = setting.with_client(protection=UNPROTECTED), TrialStreams(seed, trials, bench.engine.device)
    uplinks, two_ways = [], []
    for step in checked_rounds(setting, pool, draw_clients(setting, pool, streams), streams):
        true = bare.client.walk(step.before, step.hand, rate, lambda gradient: gradient).moved
        uplinks.append(_distance(step.upload.values, true))
        two_ways.append(rate * _distance(step.mean, UNPROTECTED.mean(true)))
    undistorted = tuple(layer - rate * each for layer, each in zip(step.before, UNPROTECTED.mean(true), strict=True))
    own_loss = network.losses(undistorted, step.hand.features[:, :1], step.hand.labels[:, :1]).mean((1, 2))
    # The same streams give the same clients, first weights and minibatches.
    streams = TrialStreams(seed, trials, bench.engine.device)
    paired = deque(islice(endless_rounds(bare, pool, draw_clients(bare, pool, streams), streams), bare.rounds), 1)[0]
    columns = [
        torch.stack(uplinks).mean(0),
        torch.stack(two_ways).mean(0),
        _distance(step.after, paired.after),
        (held_out_losses(network, step.after, test).mean(1) - own_loss).abs().double(),
    ]
    return np.asarray(torch.stack(columns, 1).cpu().numpy())


def measure_distortion(bench: Bench, setting: Setting, test: Records, seed: Seed, trials: range) -> Distortion:
    work = partial(_measure, bench, setting, test, seed)
    means = np.concatenate(bench.engine.map_trials(work, trials, 2 * setting.round_floats)).mean(0)
    return Distortion(*map(finite, means))

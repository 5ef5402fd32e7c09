"""The paper's measures of a run that need no attack: Δ_up, Δ_two and ε_u."""

import math
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fedpac.auditing.bench import Bench
from fedpac.auditing.scoring import Values
from fedpac.data.split import Records
from fedpac.models.factors import Parameters, flattened, side_by_side
from fedpac.protections.chain import UNPROTECTED
from fedpac.randomness import TrialStreams
from fedpac.seeds import Seed
from fedpac.training.evaluation import held_out_losses
from fedpac.training.federation import checked_rounds, draw_clients, endless_rounds, rows_of
from fedpac.training.setting import Setting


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


def _measure(bench: Bench, setting: Setting, test: Records | None, seed: Seed, trials: range) -> Values:
    pool, rate, network = bench.data.pool, setting.learning_rate, setting.client.network
    bare, streams = setting.with_client(protection=UNPROTECTED), TrialStreams(seed, trials, bench.engine.device)
    uplinks, two_ways, deal = [], [], draw_clients(setting, pool, streams)
    for step in checked_rounds(setting, pool, deal, streams):
        walks = (
            replace(turn.client, protection=UNPROTECTED).walk(step.before, turn.hand, rate, lambda gradient: gradient)
            for turn in step.turns
        )
        true = side_by_side([walk.moved for walk in walks])
        true_mean = UNPROTECTED.mean(true, setting.weights)
        uplinks.append(_distance(step.uploads, true))
        two_ways.append(rate * _distance(step.mean, true_mean))
    undistorted, hand = (
        tuple(layer - rate * each for layer, each in zip(step.before, true_mean, strict=True)),
        step.turns[0].hand,
    )
    losses, (_, shares) = (
        network.losses(undistorted, hand.features[:, :1], hand.labels[:, :1])[:, 0],
        rows_of(pool, deal[0][:, 0]),
    )
    own_loss = losses.mean(1) if shares is None else (losses * shares).sum(1) / shares.sum(1)
    # The same streams give the same clients, first weights and minibatches.
    streams = TrialStreams(seed, trials, bench.engine.device)
    paired = deque(islice(endless_rounds(bare, pool, draw_clients(bare, pool, streams), streams), bare.rounds), 1)[0]
    columns = [
        torch.stack(uplinks).mean(0),
        torch.stack(two_ways).mean(0),
        _distance(step.after, paired.after),
        (own_loss - (math.nan if test is None else held_out_losses(network, step.after, test).mean(1))).abs().double(),
    ]
    return np.asarray(torch.stack(columns, 1).cpu().numpy())


def measure_distortion(bench: Bench, setting: Setting, test: Records | None, seed: Seed, trials: range) -> Distortion:
    work = partial(_measure, bench, setting, test, seed)
    means = np.concatenate(bench.engine.map_trials(work, trials, 2 * setting.round_floats)).mean(0)
    return Distortion(*map(finite, means))

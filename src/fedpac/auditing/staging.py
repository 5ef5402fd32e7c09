"""Set up a chunk of trials: train, then hand each attacker what its threat model grants and no more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedpac.attacks.observation import Observation, Remainders, Uploads
from fedpac.attacks.suite import Suite
from fedpac.attacks.view import View
from fedpac.auditing.bench import Bench
from fedpac.data.split import Records
from fedpac.randomness import TrialStreams
from fedpac.seeds import Seed
from fedpac.training.federation import Setting, draw_clients, gather, record_transcript

TARGETS_PER_CLASS = 8
_JITTER = 0.05  # Of the prior's spread.


@dataclass(frozen=True, eq=False)
class Truth:
    records: Tensor  # [trial, 1, feature, record], in the order of the view's labels
    is_target: Tensor  # [trial, record]; the others only pad a trial to the chunk's width
    indices: Tensor  # [trial, record] in the pool


def sorted_by_label(pool: Records, hand: Tensor) -> Tensor:
    """Sort pool indices [trial, record] by class. Within a class they keep their random order."""
    labels = torch.from_numpy(pool.labels[hand.cpu().numpy()]).to(hand.device)
    return hand.gather(1, labels.argsort(stable=True))


def _targets(labels: Tensor, classes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Among sorted labels [trial, record], the positions to attack, and which of them count."""
    rank = torch.arange(labels.shape[1], device=labels.device) - torch.searchsorted(labels, labels)
    is_target = (rank < TARGETS_PER_CLASS) & torch.isin(labels, labels.new_tensor(classes))
    positions = (~is_target).byte().argsort(stable=True)[:, : TARGETS_PER_CLASS * len(classes)].sort().values
    return positions, is_target.gather(1, positions)


def stage(bench: Bench, setting: Setting, suite: Suite, seed: Seed, trials: range) -> tuple[View, Truth]:
    pool, client, attacker = bench.data.pool, setting.client, suite.attacker
    streams = TrialStreams(seed, trials, bench.engine.device)
    hands = draw_clients(setting, pool, streams)
    transcript = record_transcript(setting, pool, hands, streams)
    indices = sorted_by_label(pool, hands[:, 0])
    records, labels = gather(pool, indices[:, None])
    observation: Observation
    if attacker == "server":
        observation, is_target = Uploads(transcript.uploads), torch.ones_like(indices, dtype=torch.bool)
    else:
        # The upload less all records but one is the upload less all of them, plus that one.
        everyone = client.update(transcript.weights, records, labels).shares.summed()
        unexplained = tuple(upload - clean for upload, clean in zip(transcript.uploads, everyone, strict=True))
        positions, is_target = _targets(labels[:, 0], suite.classes or range(bench.data.classes))
        indices = indices.gather(1, positions)
        records, labels = gather(pool, indices[:, None])
        observation = Remainders(unexplained, client.update(transcript.weights, records, labels).shares)
    guess = suite.blind(labels)
    start = guess + _JITTER * bench.prior.spread * streams.normal_like(guess) if attacker == "server" else guess
    view = View(client, transcript.weights, observation, labels, bench.prior, guess, start)
    return view, Truth(records, is_target, indices)


def decoys(bench: Bench, truth: Truth, seed: Seed, trials: range) -> Tensor:
    """Other records with the same labels: from the rest of the pool, or auxiliary where a class has none."""
    pool, auxiliary, drawn = bench.data.pool, bench.data.auxiliary, []
    for trial, held in zip(trials, truth.indices.cpu().numpy(), strict=True):
        others = np.setdiff1d(np.arange(len(pool)), held)
        others = seed.child(trial, "decoys").generator().permutation(others)
        rows = []
        for label, count in zip(*np.unique(pool.labels[held], return_counts=True), strict=True):
            alike = pool.features[others[pool.labels[others] == label][:count]]
            alike = alike if len(alike) else auxiliary.features[auxiliary.labels == label]
            rows.append(alike[np.arange(count) % len(alike)])
        drawn.append(np.concatenate(rows))
    return torch.from_numpy(np.stack(drawn)).mT[:, None].to(bench.engine.device)


def trial_floats(bench: Bench, setting: Setting, suite: Suite) -> int:
    """About how many numbers one attack trial keeps in memory at its peak."""
    network = setting.client.network
    samples = attacked = setting.client.samples
    if suite.attacker == "informed":
        attacked = min(samples, TARGETS_PER_CLASS * (len(suite.classes) or bench.data.classes))
    # Auxiliary records are replayed beside the attacked ones, but without their slopes.
    replayed = max(samples, suite.most_replayed(bench.prior))
    per_round = (14 * attacked + 5 * replayed) * sum(network.widths[1:]) + 6 * network.parameter_count
    prior = attacked * bench.data.width * (bench.data.classes + 10)
    return setting.round_floats + setting.rounds * per_round + prior

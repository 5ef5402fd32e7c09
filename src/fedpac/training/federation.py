"""Whole federated runs, many at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeAlias

import torch
from torch import Tensor

from fedpac.data.split import Records
from fedpac.errors import DivergedError, InputError
from fedpac.models.factors import Parameters, flattened, side_by_side
from fedpac.protections.base import Upload
from fedpac.protections.encrypt import Encrypt
from fedpac.randomness import TrialStreams
from fedpac.training.client import Client, Hand, Walk
from fedpac.training.setting import Setting

Mean: TypeAlias = Callable[[Parameters], Parameters]
"""From uploads [trial, client, ...] to their weighted average [trial, 1, ...]."""
Deal: TypeAlias = tuple[Tensor, ...]
"""For each cohort, its people in the pool, as [trial, client, person]."""


@dataclass(frozen=True, eq=False)
class Turn:
    """A cohort's part in a round. Its views are the clients."""

    client: Client
    hand: Hand
    walk: Walk
    upload: Upload


@dataclass(frozen=True, eq=False)
class Round:
    before: Parameters
    turns: list[Turn]
    uploads: Parameters
    mean: Parameters
    after: Parameters


def gather(records: Records, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Look up [trial, view, record] indices, giving features [trial, view, feature, record] and labels."""
    rows = indices.cpu().numpy()
    features = torch.from_numpy(records.features[rows]).to(indices.device).mT.contiguous()
    return features, torch.from_numpy(records.labels[rows]).to(indices.device)


def rows_of(pool: Records, people: Tensor) -> tuple[Tensor, Tensor | None]:
    """The records of people [..., person], and each one's weight in its person. A person's spare rows weigh 0."""
    if pool.people is None:
        return people, None
    rows = torch.from_numpy(pool.people[people.cpu().numpy()]).to(people.device)
    return rows.flatten(-2), ((rows >= 0) / (rows >= 0).sum(-1, keepdim=True)).flatten(-2)


def draw_clients(setting: Setting, pool: Records, streams: TrialStreams) -> Deal:
    """Deal out disjoint people. A larger m only adds to each hand."""
    hands = []
    for cohort in setting.cohorts:
        roster, count = torch.from_numpy(pool.roster(cohort.site)).to(streams.device), cohort.client.samples
        dealt = roster[streams.permutation(len(roster))[:, : cohort.views * count]]
        hands.append(dealt.reshape(-1, count, cohort.views).mT)
    return tuple(hands)


def endless_rounds(
    setting: Setting,
    pool: Records,
    deal: Deal,
    streams: TrialStreams,
    rates: Sequence[float] = (),
    mean: Mean | None = None,
) -> Iterator[Round]:
    """Train from fresh weights. The server's step is Eq. 9.

    `rates` gives each trial a learning rate of its own, and `mean` stands in for the simulated server.
    """
    dealt, shares = [rows_of(pool, people) for people in deal], setting.weights
    held = [(each.client, *gather(pool, rows), part) for each, (rows, part) in zip(setting.cohorts, dealt, strict=True)]
    steppers = [replace(client, network=client.network.holding(features)) for client, features, *_ in held]
    weights = setting.client.network.initial(streams)
    rate = weights[0].new_tensor(rates or [setting.learning_rate]).view(-1, 1, 1, 1)
    while True:
        turns = []
        for (client, features, labels, parts), stepper in zip(held, steppers, strict=True):
            hand = client.sample(features, labels, parts, streams)
            upload, walk = stepper.upload(weights, hand, rate, streams)
            turns.append(Turn(client, hand, walk, upload))
        uploads = side_by_side([turn.upload.values for turn in turns])
        average = mean(uploads) if mean else setting.client.protection.mean(uploads, shares)
        stepped = tuple(layer.addcmul(each, rate, value=-1) for layer, each in zip(weights, average, strict=True))
        yield Round(weights, turns, uploads, average, stepped)
        weights = stepped


def is_finite(weights: Parameters) -> Tensor:
    """Whether each trial's weights are still usable, as [trial]. Their squares must be finite too."""
    return torch.stack([layer.square().sum((1, 2, 3)).isfinite() for layer in weights]).all(0)


def _breakdown(setting: Setting, uploads: Parameters, number: int) -> DivergedError:
    protection = setting.client.protection
    if cipher := protection.find(Encrypt):
        try:
            cipher.encoding(setting.weights).require_in_range(float(flattened(uploads).abs().max()))
        except InputError as error:
            return DivergedError(f"Training stopped in round {number}. {error}")
    return DivergedError(
        f"Training diverged in round {number} with protection {protection.spec} and "
        f"learning rate {setting.learning_rate:g}. Lower the learning rate or the noise."
    )


def checked_rounds(
    setting: Setting, pool: Records, deal: Deal, streams: TrialStreams, mean: Mean | None = None
) -> Iterator[Round]:
    """The planned rounds, with an error that names the round in which any run diverges."""
    for number, step in enumerate(islice(endless_rounds(setting, pool, deal, streams, mean=mean), setting.rounds), 1):
        if not is_finite(step.after).all():
            raise _breakdown(setting, step.uploads, number)
        yield step

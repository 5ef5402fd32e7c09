"""Whole federated runs, many at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeAlias

import torch
from torch import Tensor

from fedpac.data.split import Records
from fedpac.errors import DivergedError, InputError
from fedpac.models.factors import Parameters, flattened
from fedpac.protections.base import Upload
from fedpac.protections.chain import Chain
from fedpac.protections.encrypt import Encrypt
from fedpac.protections.gaussian import Gaussian
from fedpac.randomness import TrialStreams
from fedpac.sections import DifferentialPrivacy, Training
from fedpac.training.client import Client, Hand, Walk

Mean: TypeAlias = Callable[[Parameters], Parameters]
"""From uploads [trial, client, ...] to their average [trial, 1, ...]."""


@dataclass(frozen=True)
class Setting:
    """Everything that fixes the distribution of a run on a given pool."""

    client: Client
    clients: int
    rounds: int
    learning_rate: float

    def with_client(self, *, samples: int | None = None, protection: Chain | None = None) -> "Setting":
        schedule = replace(self.client.schedule, samples=samples or self.client.samples)
        return replace(self, client=Client(self.client.network, protection or self.client.protection, schedule))

    def privacy(self, delta: float) -> DifferentialPrivacy:
        protection, schedule = self.client.protection, self.client.schedule
        epsilon, noise = protection.epsilon(schedule, self.rounds, delta), protection.find(Gaussian)
        return DifferentialPrivacy(
            epsilon=epsilon,
            delta=delta,
            unit="client" if noise and not noise.record_clip else "record",
            record_epsilon=noise.for_one_record().epsilon(schedule, self.rounds, delta) if noise else epsilon,
            noise_deviation=self.client.deviation,
        )

    @property
    def training(self) -> Training:
        return Training(
            model=self.client.network.spec,
            clients=self.clients,
            rounds=self.rounds,
            local_steps=self.client.schedule.local_steps,
            batch_size=self.client.schedule.batch_size,
            learning_rate=self.learning_rate,
        )

    @property
    def upload_bytes(self) -> int:
        return self.client.protection.upload_bytes(self.client.network, self.clients)

    @property
    def round_floats(self) -> int:
        """About how many numbers one round of one run keeps in memory."""
        network, steps = self.client.network, self.client.schedule.local_steps
        return self.clients * 4 * (self.client.samples * sum(network.widths) + steps * network.parameter_count)


@dataclass(frozen=True, eq=False)
class Round:
    """Its views are the clients, except in the shared weights."""

    before: Parameters
    hand: Hand
    walk: Walk
    upload: Upload
    mean: Parameters
    after: Parameters


def gather(records: Records, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Look up [trial, view, record] indices, giving features [trial, view, feature, record] and labels."""
    rows = indices.cpu().numpy()
    features = torch.from_numpy(records.features[rows]).to(indices.device).mT.contiguous()
    return features, torch.from_numpy(records.labels[rows]).to(indices.device)


def draw_clients(setting: Setting, pool: Records, streams: TrialStreams) -> Tensor:
    """Deal out disjoint records as [trial, client, record]. A larger m only adds to each hand."""
    dealt = streams.permutation(len(pool))[:, : setting.clients * setting.client.samples]
    return dealt.reshape(-1, setting.client.samples, setting.clients).mT


def endless_rounds(
    setting: Setting,
    pool: Records,
    hands: Tensor,
    streams: TrialStreams,
    rates: Sequence[float] = (),
    mean: Mean | None = None,
) -> Iterator[Round]:
    """Train from fresh weights. The server's step is Eq. 9, whose weights are equal for equal counts.

    `rates` gives each trial a learning rate of its own, and `mean` stands in for the simulated server.
    """
    client, (features, labels) = setting.client, gather(pool, hands)
    rate = features.new_tensor(rates or [setting.learning_rate]).view(-1, 1, 1, 1)
    weights = client.network.initial(streams)
    while True:
        hand = client.sample(features, labels, streams)
        upload, walk = client.upload(weights, hand, rate, streams)
        average = (mean or client.protection.mean)(upload.values)
        stepped = tuple(layer.addcmul(each, rate, value=-1) for layer, each in zip(weights, average, strict=True))
        yield Round(weights, hand, walk, upload, average, stepped)
        weights = stepped


def is_finite(weights: Parameters) -> Tensor:
    """Whether each trial's weights are still usable, as [trial]. Their squares must be finite too."""
    return torch.stack([layer.square().sum((1, 2, 3)).isfinite() for layer in weights]).all(0)


def _breakdown(setting: Setting, upload: Upload, number: int) -> DivergedError:
    protection = setting.client.protection
    if cipher := protection.find(Encrypt):
        try:
            cipher.encoding(setting.clients).require_in_range(float(flattened(upload.values).abs().max()))
        except InputError as error:
            return DivergedError(f"Training stopped in round {number}. {error}")
    return DivergedError(
        f"Training diverged in round {number} with protection {protection.spec} and "
        f"learning rate {setting.learning_rate:g}. Lower the learning rate or the noise."
    )


def checked_rounds(
    setting: Setting, pool: Records, hands: Tensor, streams: TrialStreams, mean: Mean | None = None
) -> Iterator[Round]:
    """The planned rounds, with an error that names the round in which any run diverges."""
    for number, step in enumerate(islice(endless_rounds(setting, pool, hands, streams, mean=mean), setting.rounds), 1):
        if not is_finite(step.after).all():
            raise _breakdown(setting, step.upload, number)
        yield step

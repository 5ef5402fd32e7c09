"""Whole federated runs, many at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from fedpac.data.split import Records
from fedpac.errors import DivergedError
from fedpac.models.factors import Parameters
from fedpac.protections.base import Protection
from fedpac.randomness import TrialStreams
from fedpac.training.client import Client


@dataclass(frozen=True)
class Setting:
    """Everything that fixes the distribution of a run on a given pool."""

    client: Client
    clients: int
    rounds: int
    learning_rate: float

    def with_client(self, *, samples: int | None = None, protection: Protection | None = None) -> "Setting":
        client = Client(self.client.network, protection or self.client.protection, samples or self.client.samples)
        return replace(self, client=client)

    @property
    def round_floats(self) -> int:
        """About how many numbers one round of one run keeps in memory."""
        network = self.client.network
        return self.clients * 4 * (self.client.samples * sum(network.widths) + network.parameter_count)


@dataclass(frozen=True, eq=False)
class Round:
    before: Parameters  # [trial, 1, ...]
    uploads: Parameters  # [trial, client, ...]
    after: Parameters  # [trial, 1, ...]


@dataclass(frozen=True, eq=False)
class Transcript:
    """All that the server saw of one client: each upload, and the weights that it was made at."""

    weights: Parameters  # [trial, round, ...]
    uploads: Parameters  # [trial, round, ...]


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
    setting: Setting, pool: Records, hands: Tensor, streams: TrialStreams, rates: Sequence[float] = ()
) -> Iterator[Round]:
    """Train from fresh weights. The server's step is Eq. 9, whose weights are equal for equal counts.

    `rates` gives each trial a learning rate of its own.
    """
    features, labels = gather(pool, hands)
    rate = features.new_tensor(rates or [setting.learning_rate]).view(-1, 1, 1, 1)
    weights = setting.client.network.initial(streams)
    while True:
        uploads = setting.client.upload(weights, features, labels, streams)
        stepped = tuple(
            layer.addcmul(upload.mean(1, keepdim=True), rate, value=-1)
            for layer, upload in zip(weights, uploads, strict=True)
        )
        yield Round(weights, uploads, stepped)
        weights = stepped


def is_finite(weights: Parameters) -> Tensor:
    """Whether each trial's weights are still usable, as [trial]. Their squares must be finite too."""
    return torch.stack([layer.square().sum((1, 2, 3)).isfinite() for layer in weights]).all(0)


def checked_rounds(setting: Setting, pool: Records, hands: Tensor, streams: TrialStreams) -> Iterator[Round]:
    """The planned rounds, with an error that names the round in which any run diverges."""
    for number, step in enumerate(islice(endless_rounds(setting, pool, hands, streams), setting.rounds), 1):
        if not is_finite(step.after).all():
            raise DivergedError(
                f"Training diverged in round {number} with protection {setting.client.protection.spec} and "
                f"learning rate {setting.learning_rate:g}. Lower the learning rate or the noise."
            )
        yield step


def record_transcript(setting: Setting, pool: Records, hands: Tensor, streams: TrialStreams) -> Transcript:
    """Train, and keep what the first client sent. Clients are drawn alike, so it stands for each of them."""
    weights, uploads = [], []
    for step in checked_rounds(setting, pool, hands, streams):
        weights.append(step.before)
        uploads.append([layer[:, :1].clone() for layer in step.uploads])
    return Transcript(
        tuple(torch.cat(layer, 1) for layer in zip(*weights, strict=True)),
        tuple(torch.cat(layer, 1) for layer in zip(*uploads, strict=True)),
    )

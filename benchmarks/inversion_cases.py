"""The models, the captured gradients and the score of `inversion.py`. The peer's environment imports this too."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

BEST_DECIBELS = 100.0  # What an exact record scores.


def build(kind: str) -> nn.Module:
    """With PyTorch's own initial weights, the same in every call."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "table":
            return nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 2))
        if kind == "MLP":
            return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
        return nn.Sequential(
            *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
        )


def train(model: nn.Module, records: Tensor, labels: Tensor, epochs: int) -> None:
    optimiser, order = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), torch.Generator().manual_seed(0)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels), generator=order).split(32):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(records[batch]), labels[batch]).backward()
            optimiser.step()


@dataclass(frozen=True, eq=False)
class Capture:
    """Every tensor has a leading trial axis."""

    records: Tensor
    labels: Tensor
    gradients: dict[str, Tensor]
    noise_std: Tensor

    @classmethod
    def of(cls, model: nn.Module, records: Tensor, labels: Tensor, shape: tuple[int, int], ratio: float) -> "Capture":
        """`shape` is trials by batch. The noise's deviation is `ratio` times each trial's RMS gradient entry."""
        random, names = torch.Generator().manual_seed(shape[1]), [name for name, _ in model.named_parameters()]
        dealt = torch.stack([torch.randperm(len(labels), generator=random)[: shape[1]] for _ in range(shape[0])])
        sent, deviations = [], []
        for batch in dealt:
            loss = nn.functional.cross_entropy(model(records[batch]), labels[batch])
            clean = torch.autograd.grad(loss, list(model.parameters()))
            deviations.append(ratio * torch.cat([each.flatten() for each in clean]).square().mean().sqrt())
            sent.append([each + deviations[-1] * torch.randn(each.shape, generator=random) for each in clean])
        gradients = dict(zip(names, map(torch.stack, zip(*sent, strict=True)), strict=True))
        return cls(records[dealt], labels[dealt], gradients, torch.stack(deviations))

    def first(self, trials: int) -> "Capture":
        gradients = {name: each[:trials] for name, each in self.gradients.items()}
        return Capture(self.records[:trials], self.labels[:trials], gradients, self.noise_std[:trials])


def decibels(rebuilt: Tensor, records: Tensor) -> np.ndarray:
    """Each record's −10 log₁₀ of its mean squared error after optimal matching, as [trial, record].

    For pixels in [0, 1] that is the PSNR.
    """
    errors = (records.flatten(2)[:, :, None].double() - rebuilt.flatten(2)[:, None]).square().mean(3).numpy()
    matched = np.stack([each[linear_sum_assignment(each)] for each in errors])
    return -10 * np.log10(np.maximum(matched, 10 ** (-BEST_DECIBELS / 10)))

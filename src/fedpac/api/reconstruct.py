"""`fedpac.reconstruct` and `fedpac.recover_labels`: the server's attack, on gradients that were captured anywhere."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedpac.api.evidence import CAUSES, PIXEL_RANGE, SAMPLED_TRIALS, Evidence, some_of
from fedpac.attacks.suite import ROW_SPACE, Member, for_one_round
from fedpac.auditing.calibration import Calibration
from fedpac.auditing.inversion import Captured, Inverter
from fedpac.engine import start_engine
from fedpac.protections.base import Schedule
from fedpac.protections.chain import UNPROTECTED
from fedpac.training.client import Client

_EXACT = 1e-8  # A share of the squared gradient that only rounding leaves.
_CLOSE = 1e-5  # No calibration could improve on records that leave less.
_UNEXPLAINED = 0.3


class _Job:
    """Fills in the records, some trials at a time."""

    def __init__(self, evidence: Evidence, labels: Tensor) -> None:
        self._evidence, self._labels, self._variances = evidence, labels, evidence.variances.float()
        client = Client(evidence.network, UNPROTECTED, Schedule(labels.shape[1]))
        self._inverter, self._held_out = Inverter(client, evidence.weights, evidence.prior), evidence.held_out
        self.records = evidence.prior.medians.cpu()[labels]
        self.unexplained = torch.full_like(self._variances, torch.inf)

    def _captured(self, trials: list[int]) -> Captured:
        device = self._evidence.engine.device
        noise, labels = self._variances[trials].view(-1, 1, 1, 1).to(device), self._labels[trials, None].to(device)
        return Captured(self._evidence.gradients.packed(trials, device), noise, labels)

    def _attack(self, member: Member, calibration: Calibration | None, trials: list[int]) -> None:
        captured = self._captured(trials)
        records = self._inverter.attack(member, captured)
        unexplained = self._inverter.unexplained(records, captured)
        if calibration:
            is_close = (captured.noise_variance == 0) & (unexplained < _CLOSE).view_as(captured.noise_variance)
            records = records.where(is_close, calibration(records, captured.labels))
        is_better = unexplained.cpu() < self.unexplained[trials]  # Than an earlier member's, if there was one.
        better = torch.tensor(trials)[is_better]
        self.records[better], self.unexplained[better] = records[:, 0].mT.cpu()[is_better], unexplained.cpu()[is_better]

    def _run(self, member: Member, calibration: Calibration | None, chosen: Tensor) -> None:
        engine = self._evidence.engine
        chunks = engine.chunks(chosen.nonzero()[:, 0].tolist(), self._inverter.trial_floats)
        list(engine.map_here(partial(self._attack, member, calibration), chunks))

    def _choose_stand_ins(self, chosen: Tensor) -> None:
        """With no auxiliary images: the kind of invented ones whose gradients are most like these."""
        evidence, first = self._evidence, self._inverter
        captured = self._captured(chosen.nonzero()[:SAMPLED_TRIALS, 0].tolist())
        kinds = [(first, None), *((replace(first, prior=prior), held) for prior, held in evidence.other_priors())]
        misfits = list(evidence.engine.map_here(lambda kind: kind[0].misfit(captured), kinds))
        self._inverter, self._held_out = kinds[int(np.argmin(misfits))]

    def solve(self, is_clean: bool) -> None:
        """The trials without noise, or those with."""
        left, first = (self._variances == 0) == is_clean, self._inverter
        exact = for_one_round(first.prior, first.client, is_clean).get(ROW_SPACE) if is_clean else None
        if exact and left.any():
            self._run(exact, None, left)
            left &= self.unexplained > _EXACT
        if not left.any():
            return
        if self._evidence.stand_ins and first.prior is self._evidence.prior:
            self._choose_stand_ins(left)
        inverter = self._inverter
        members = [
            each for each in for_one_round(inverter.prior, inverter.client, is_clean).values() if each is not exact
        ]
        member, calibration = members[0], None
        if self._held_out and (len(members) > 1 or inverter.prior.pixels):
            rehearse = partial(inverter.rehearse, held_out=self._held_out, noise_variances=self._variances[left])
            best = min(self._evidence.engine.map_here(rehearse, members), key=lambda each: each.error)
            member, calibration = best.member, best.calibration
        self._run(member, calibration, left)


def _rebuild(evidence: Evidence, labels: Tensor) -> Tensor:
    job = _Job(evidence, labels)
    for is_clean in (True, False):
        job.solve(is_clean)
    if len(odd := (job.unexplained > _UNEXPLAINED).nonzero()):
        evidence.warn(
            f"The records leave much of the gradient unexplained in {some_of(odd, len(labels))}. That is a failed "
            f"attack, and no evidence of privacy. {CAUSES}"
        )
    return job.records.view(*labels.shape, *evidence.shape)


def reconstruct(
    model: nn.Module,
    gradients: Mapping[str, Any],
    labels: Any = None,
    auxiliary: tuple[Any, Any] | None = None,
    noise_std: Any = 0.0,
    box: tuple[Any, Any] | None = PIXEL_RANGE,
    *,
    shape: Sequence[int] | None = None,
    batch_size: int | None = None,
    device: str = "auto",
) -> Tensor:
    """Rebuild the records behind gradients of the mean cross-entropy, as [trials, batch, ...] on the CPU.

    `gradients` maps each trained parameter's name to an array [trials, ...] of any framework, all taken at the model's
    present weights. `labels` is [trials, batch], and record j has label j. Without them, they are those of
    `recover_labels`. `auxiliary` is other records like these, with their labels. `noise_std` is the deviation of the
    noise on each entry, as one number or one for each trial. `box` is the range of a record's values: the default gives
    way where the records are no pixels in it. `shape` is one record's, where neither `auxiliary` nor the model tells.

    A poor reconstruction is never evidence of privacy.
    """
    notices: list[str] = []
    with start_engine(device) as engine, torch.no_grad():
        evidence = Evidence.read(engine, model, gradients, auxiliary, noise_std, box, shape, notices.append)
        records = _rebuild(evidence, evidence.labels(labels, batch_size))
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    return records


def recover_labels(
    model: nn.Module,
    gradients: Mapping[str, Any],
    auxiliary: tuple[Any, Any] | None = None,
    noise_std: Any = 0.0,
    box: tuple[Any, Any] | None = PIXEL_RANGE,
    *,
    shape: Sequence[int] | None = None,
    batch_size: int | None = None,
    device: str = "auto",
) -> Tensor:
    """The labels behind the gradients, sorted, as [trials, batch]. The arguments are those of `reconstruct`."""
    notices: list[str] = []
    with start_engine(device) as engine, torch.no_grad():
        evidence = Evidence.read(engine, model, gradients, auxiliary, noise_std, box, shape, notices.append)
        labels = evidence.labels(None, batch_size)
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    return labels

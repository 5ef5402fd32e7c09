"""Attack trials. A trial is one whole fresh training run, and gives at most one score per group."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedpac.attacks.suite import Suite
from fedpac.attacks.view import View
from fedpac.auditing import staging
from fedpac.auditing.bench import Bench
from fedpac.auditing.scoring import Values, distances, matched, score
from fedpac.seeds import Seed
from fedpac.training.federation import Setting


@dataclass(frozen=True, eq=False)
class Trials:
    """Scores in trial order. A group is a class for the informed attacker, and all records for the server."""

    member_scores: Values  # [trial, member, group]
    targets: NDArray[np.int64]  # [trial, group]: how many records were attacked. None gives no score.
    exposed: NDArray[np.int64]  # [trial, group]: how many of those came out with under half their blind error
    floor: Values  # [trial]; the server's only

    def __len__(self) -> int:
        return len(self.targets)

    @classmethod
    def join(cls, parts: Sequence["Trials"]) -> "Trials":
        return cls(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(cls)))

    def by_group(self, member: int | None = None) -> list[Values]:
        """Each group's i.i.d. scores: one member's, or in each trial the best member's."""
        scores = self.member_scores.max(1) if member is None else self.member_scores[:, member]
        return [each[count > 0] for each, count in zip(scores.T, self.targets.T, strict=True)]

    def means(self, member: int | None = None) -> Values:
        """The mean score of each group that has any."""
        return np.array([scores.mean() for scores in self.by_group(member) if len(scores)])

    def exposed_share(self) -> float:
        """The worst group's, so that a small class is not diluted."""
        return float((self.exposed.sum(0) / np.maximum(self.targets.sum(0), 1)).max())


def aligned(suite: Suite, view: View, guesses: Sequence[Tensor], truth: Tensor) -> list[Tensor]:
    """The informed attacker knows which record it is after. The server's must be matched to the truth."""
    return [matched(guess, truth, view.labels) if suite.attacker == "server" else guess for guess in guesses]


def _errors(suite: Suite, view: View, guesses: Sequence[Tensor], truth: Tensor) -> Values:
    """As [trial, guess, record]."""
    return np.stack([distances(guess, truth) for guess in aligned(suite, view, guesses, truth)], 1)


def _run_chunk(bench: Bench, setting: Setting, suite: Suite, seed: Seed, trials: range) -> Trials:
    view, truth = staging.stage(bench, setting, suite, seed, trials)
    guesses = [view.blind, *suite.attack(view)]
    errors = _errors(suite, view, guesses, truth.records)
    membership = truth.is_target.cpu().numpy()[..., None]  # [trial, record, group]
    if suite.attacker == "informed":
        membership = membership & (view.labels[:, 0, :, None].cpu().numpy() == np.arange(bench.data.classes))
    totals = np.einsum("tmr,trg->tmg", errors, membership)
    is_exposed = errors[:, 1:].min(1) < errors[:, 0] / 2
    floor = np.zeros(len(trials))
    if suite.attacker == "server":
        others = _errors(suite, view, guesses, staging.decoys(bench, truth, seed, trials)).sum(2)
        winner = 1 + totals[:, 1:, 0].argmin(1)
        floor = score(others[np.arange(len(trials)), winner], others[:, 0])
    exposed = (is_exposed[..., None] & membership).sum(1)
    return Trials(score(totals[:, 1:], totals[:, :1]), membership.sum(1), exposed, floor)


def run_trials(bench: Bench, setting: Setting, suite: Suite, seed: Seed, trials: range) -> Trials:
    """Trial i depends on the seed and on i alone, so more can be added later."""
    work = partial(_run_chunk, bench, setting, suite, seed)
    return Trials.join(bench.engine.map_trials(work, trials, staging.trial_floats(bench, setting, suite)))

"""The bound on utility loss, in the form of the paper's Corollary 1.

Of J fresh runs, the worst loses at least as much as a share 1 − η of all runs, except with probability
(1 − η)^J ≤ α/2. Which run that is does not depend on the test records, so its bound at level α/2 holds,
and the largest of the J bounds is no smaller.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedpac.auditing.bench import Bench
from fedpac.auditing.scoring import Values
from fedpac.data.split import Records
from fedpac.sections import GOOD_RUN_SHARE, Bound, Metric, UtilityLoss
from fedpac.seeds import Seed
from fedpac.stats import betting
from fedpac.training.evaluation import Mistakes, constant_mistakes, error_rates, groups
from fedpac.training.reference import Reference
from fedpac.training.setting import Setting
from fedpac.training.tuning import fresh_runs


def runs_needed(alpha: float) -> int:
    return math.ceil(math.log(alpha / 2) / math.log(GOOD_RUN_SHARE))


def loss_bounds(differences: Values, labels: NDArray[np.int64], metric: Metric, alpha: float) -> Values:
    """Bound each run's mean of paired differences [run, record] in [−1, 1], at level α/2.

    For balanced error the classes share that level, and their bounds are averaged.
    """
    sets = groups(labels, metric)
    bounds = [betting.upper_bounds((differences[:, each] + 1) / 2, alpha / 2 / len(sets)) for each in sets]
    return np.asarray(2 * np.mean(bounds, axis=0) - 1)


@dataclass(frozen=True, eq=False)
class Comparison:
    """Fresh runs beside the reference and the constant guess, on the same held-out records."""

    runs: Mistakes  # [run, record]
    diverged: NDArray[np.bool_]  # [run]
    reference: Mistakes  # [record]
    constant: Mistakes  # [record]
    labels: NDArray[np.int64]
    metric: Metric
    alpha: float
    sites: NDArray[np.int64] | None = None  # [record]

    def select(self, rows: NDArray[np.int64]) -> "Comparison":
        parts = self.runs[:, rows], self.diverged, self.reference[rows], self.constant[rows], self.labels[rows]
        return Comparison(*parts, self.metric, self.alpha)

    def at_site(self, site: int) -> Bound:
        """On that site's own records. Simulated clients have none, and share one figure."""
        loss = (self if self.sites is None else self.select(np.flatnonzero(self.sites == site))).summary
        return Bound(mean=loss.mean, upper=loss.upper)

    def _worst_bound(self, baseline: Mistakes) -> float:
        if self.metric == "error":
            return 2 * betting.largest_upper_bound((self.runs - baseline + 1) / 2, self.alpha / 2) - 1
        return float(loss_bounds(self.runs - baseline, self.labels, self.metric, self.alpha).max())

    @cached_property
    def over_constant(self) -> float:
        """The bound on the extra error over the constant guess, which must be below zero."""
        return self._worst_bound(self.constant)

    @cached_property
    def summary(self) -> UtilityLoss:
        mean = float(error_rates(self.runs - self.reference, self.labels, self.metric).mean())
        return UtilityLoss(
            mean=mean,
            upper=1.0 if self.diverged.any() else max(self._worst_bound(self.reference), mean),
            runs=len(self.runs),
            metric=self.metric,
            reference_error=float(error_rates(self.reference, self.labels, self.metric)),
            constant_error=float(error_rates(self.constant, self.labels, self.metric)),
            beats_constant=self.over_constant < 0,
            diverged_runs=int(self.diverged.sum()),
        )

    def exceeds(self, cap: float) -> bool:
        """Whether most runs are shown to lose more than the cap."""
        lowers = -loss_bounds(self.reference - self.runs, self.labels, self.metric, self.alpha)
        return bool(np.median(lowers) > cap)


def compare(
    bench: Bench,
    setting: Setting,
    reference: Reference,
    held_out: Records,
    seed: Seed,
    runs: int | None = None,
) -> Comparison:
    count = runs or runs_needed(bench.alpha)
    [(wrong, diverged)] = fresh_runs(bench.engine, [setting], bench.data.pool, held_out, seed, count)
    baselines = reference.mistakes(held_out), constant_mistakes(bench.data.pool, held_out)
    return Comparison(wrong, diverged, *baselines, held_out.labels, bench.metric, bench.alpha, held_out.sites)

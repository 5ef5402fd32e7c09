"""Leakage column by column. A mean over all columns can hide the few that are rebuilt exactly."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fedpac.attacks.suite import Suite
from fedpac.auditing import staging
from fedpac.auditing.bench import Bench
from fedpac.auditing.run import is_factored
from fedpac.auditing.scoring import Values, score
from fedpac.auditing.trials import run_trials
from fedpac.data.encoding import Encoding
from fedpac.sections.columns import ColumnLeakage
from fedpac.seeds import Seed
from fedpac.training.setting import Setting

_TRIALS = 32
_FEWEST_TRIALS = 4
_COSTLY_TRIALS = 8  # Where a trial costs twenty times the usual.
_SERVER_RECORDS = 2000  # Over all its trials.
_SCOUTING_SHARE = 4  # One trial with every member, for this many with the best.
_ROUNDING = 1e-4  # A blind guess that is this near on average is exact, and leaves nothing to learn.


@dataclass(frozen=True, eq=False)
class _Sums:
    """Over the attacked records. The first guess is the blind one, and the members follow."""

    records: Values  # [group]
    distances: Values  # [guess, group]
    errors: Values  # [guess, group, column]
    right: Values  # [guess, group, column]


def _column_errors(encoding: Encoding, guess: NDArray[np.float32], truth: NDArray[np.float32]) -> Values:
    """From [record, feature] to the Euclidean distance within each column, as [record, column]."""
    starts = [span.start for _, span in encoding.spans()]
    return np.asarray(np.sqrt(np.add.reduceat(np.square(guess.astype(np.float64) - truth), starts, axis=1)))


def _sum_chunk(bench: Bench, setting: Setting, suite: Suite, seed: Seed, trials: range) -> _Sums:
    view, truth = staging.stage(bench, setting, suite, seed, trials)
    guesses = [truth.align(each) for each in (view.blind, *suite.attack(view))]
    true, *rows = (each[:, 0].mT[truth.is_target].cpu().numpy() for each in (truth.records, *guesses))
    labels = truth.groups[truth.is_target].cpu().numpy()
    groups = np.eye(bench.data.classes)[labels].T if suite.attacker == "informed" else np.ones((1, len(labels)))
    encoding = bench.data.encoding
    errors = np.stack([_column_errors(encoding, each, true) for each in rows])
    values, *named = (np.nan_to_num(encoding.decode(each), nan=-1) for each in (true, *rows))
    return _Sums(
        groups.sum(1), np.linalg.norm(errors, axis=2) @ groups.T, groups @ errors, groups @ (np.stack(named) == values)
    )


def _trial_count(setting: Setting, suite: Suite) -> int:
    most = _TRIALS if is_factored(setting) else _COSTLY_TRIALS
    if suite.attacker == "informed":
        return most
    return min(most, max(_SERVER_RECORDS // setting.attacked.samples, _FEWEST_TRIALS))


def _best_members(bench: Bench, setting: Setting, suite: Suite, seed: Seed, trials: int) -> Suite:
    """The members that win some group."""
    if len(suite.members) == 1:
        return suite
    scouted = run_trials(bench, setting, suite, seed, range(trials))
    winners = np.stack([scouted.means(index) for index in range(len(suite.members))]).argmax(0)
    return replace(suite, members=tuple(suite.members[index] for index in np.unique(winners)))


def measure_columns(bench: Bench, setting: Setting, suite: Suite, seed: Seed) -> tuple[ColumnLeakage, ...]:
    """Each column in the class where it leaks most, by that class's best member. The worst column comes first."""
    encoding = bench.data.encoding
    if encoding.image:
        return ()
    bench, count = bench.folds_for(suite.attacker, setting)[0], _trial_count(setting, suite)
    suite = _best_members(bench, setting, replace(suite, classes=()), seed.child("members"), count // _SCOUTING_SHARE)
    work = partial(_sum_chunk, bench, setting, suite, seed.child("columns"))
    parts = bench.engine.map_trials(work, range(count), staging.trial_floats(bench, setting, suite))
    records, distances, errors, right = (
        np.sum(each, 0) for each in zip(*((p.records, p.distances, p.errors, p.right) for p in parts), strict=True)
    )
    met = np.flatnonzero(records)
    best = 1 + distances[1:, met].argmin(0)
    blind_errors = np.where(errors[0, met] > _ROUNDING * records[met, None], errors[0, met], 0.0)
    leakages = score(errors[best, met], blind_errors)  # [group that was met, column]
    found = []
    for index, (column, worst) in enumerate(zip(encoding.columns, leakages.argmax(0), strict=True)):
        group, is_named = met[worst], column.kind == "categorical" and column.is_used
        found.append(
            ColumnLeakage(
                name=column.name,
                kind=column.kind,
                leakage=leakages[worst, index],
                worst_class=encoding.classes[group] if suite.attacker == "informed" else None,
                records=round(records[group]),
                right=right[best[worst], group, index] / records[group] if is_named else None,
                blind_right=right[0, group, index] / records[group] if is_named else None,
            )
        )
    return tuple(sorted(found, key=lambda each: -each.leakage))

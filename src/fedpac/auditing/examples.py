"""A few records of one trial beside what each attacker made of them, for the report's pictures."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedpac.attacks.suite import for_clean_uploads
from fedpac.auditing.leakage import Evidence
from fedpac.auditing.staging import stage
from fedpac.examples import Examples, Pictures
from fedpac.training.setting import Setting

_SHOWN = 10


def _first_trial(evidence: Evidence) -> tuple[NDArray[np.int64], list[Pictures]]:
    """Labels, then originals, blind guess and best reconstruction of the first records of each class."""
    suite = evidence.suite
    staged = (
        stage(fold, evidence.setting, suite, evidence.seed, range(1))
        for fold in evidence.bench.folds_for(suite.attacker, evidence.setting)
    )
    view, truth = next(each for each in staged if each[1].is_target.any())
    blind, best = map(truth.align, [view.blind, min(suite.attack(view), key=lambda guess: truth.error(guess)[0])])
    labels, rows = view.labels[0, 0].cpu().numpy(), np.flatnonzero(truth.is_target[0].cpu().numpy())
    rows = rows[labels[rows].argsort(kind="stable")]
    rank = np.arange(len(rows)) - np.searchsorted(labels[rows], labels[rows])
    shown = rows[np.sort(rank.argsort(kind="stable")[:_SHOWN])]
    return labels[shown], [each[0, 0].T.cpu().numpy()[shown] for each in (truth.records, blind, best)]


def collect_examples(evidence: Sequence[Evidence], bare: Setting) -> tuple[Examples, ...]:
    """The same trial holds the same records with and without protection. None is picked for its looks."""
    bench = evidence[0].bench
    if evidence[0].setting == bare:
        jobs = list(evidence)
    else:
        suites = [
            replace(each.suite, members=for_clean_uploads(each.suite.attacker, bench.prior, bare.client))
            for each in evidence
        ]
        jobs = [replace(each, setting=bare, suite=suite) for each, suite in zip(evidence, suites, strict=True)]
        jobs += evidence
    trials = list(bench.engine.map(_first_trial, jobs, keep=False))
    examples = []
    for index, each in enumerate(evidence):
        (labels, (originals, blind, unprotected)), *protected = trials[index :: len(evidence)]
        names = tuple(bench.data.encoding.classes[label] for label in labels)
        rebuilt = protected[0][1][2] if protected else None
        examples.append(Examples(each.suite.attacker, names, originals, blind, unprotected, rebuilt))
    return tuple(examples)

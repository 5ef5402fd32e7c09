"""A rough map of leakage and utility around a setting, for the report and the advice. It decides nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedpac.auditing.leakage import Evidence
from fedpac.auditing.selection import contenders, core_suite
from fedpac.errors import AttackError, DivergedError
from fedpac.planning.noise import Probe, gaussian_of, round_up, with_multiplier
from fedpac.planning.samples import ROUGH_RUNS, Forecaster
from fedpac.protections.gaussian import LARGEST_MULTIPLIER
from fedpac.sections import MapPoint
from fedpac.seeds import Seed
from fedpac.training.federation import Setting

_TRIALS = {"server": 2, "informed": 12}
_WEAKEST_MU = 8.0  # The map reaches down at least to noise at which the run is only this μ-GDP.


def _multipliers(setting: Setting) -> list[float]:
    centre = gaussian_of(setting).multiplier
    span = max(centre * _WEAKEST_MU / math.sqrt(setting.rounds), 4.0)
    lower = 2 if span < 8 else 4
    weaker = [round_up(centre / span ** (step / lower)) for step in range(lower, 0, -1)]
    return [*weaker, centre, *([2 * centre] if 2 * centre <= LARGEST_MULTIPLIER else [])]


def _counts(centre: int, most: int) -> list[int]:
    wanted = (centre // 2, 2 * centre) if centre < most else (centre // 4, centre // 2)
    return sorted({centre, *(min(max(count, 1), most) for count in wanted)})


def survey(evidence: Sequence[Evidence], forecast: Forecaster, seed: Seed) -> tuple[MapPoint, ...]:
    """Each attacker runs its core members; the informed one on the classes that the evidence found worst."""
    bench, setting = evidence[0].bench, evidence[0].setting
    bench.engine.progress.stage("Mapping the neighbourhood")
    points = []
    for samples in _counts(setting.client.samples, forecast.most_samples(setting)):
        column = setting.with_client(samples=samples)
        suites = [replace(core_suite(bench, column, each.suite.attacker, seed), classes=contenders(each.trials)) for each in evidence]
        for multiplier in _multipliers(setting):
            cell = forecast(forecast.tuned(with_multiplier(column, multiplier)), ROUGH_RUNS)
            probes = [Probe(suite, cell.setting, _TRIALS[suite.attacker]) for suite in suites]
            try:
                means = np.concatenate([probe.run(bench, multiplier, seed).means() for probe in probes])
                leakage = float(means.max()) if len(means) else None
            except (DivergedError, AttackError):
                leakage = None  # Shown as unknown, never as zero.
            points.append(
                MapPoint(
                    samples=samples,
                    multiplier=multiplier,
                    leakage=leakage,
                    utility_loss=cell.loss.mean,
                    utility_upper=cell.loss.upper,
                    beats_constant=cell.loss.beats_constant,
                )
            )
    return tuple(points)

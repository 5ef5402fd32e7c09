"""A rough map of leakage and utility around a setting, for the report and the advice. It decides nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fedpac.attacks.suite import Suite
from fedpac.auditing.bench import Bench
from fedpac.auditing.findings import Findings
from fedpac.auditing.leakage import Evidence
from fedpac.auditing.selection import contenders, core_suite
from fedpac.errors import AttackError, DivergedError
from fedpac.planning.noise import Probe, gaussian_of, with_multiplier
from fedpac.planning.samples import ROUGH_RUNS, Forecaster
from fedpac.protections.gaussian import LARGEST_MULTIPLIER
from fedpac.rounding import round_up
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


def _leakage(bench: Bench, suites: Sequence[Suite], setting: Setting, seed: Seed) -> float | None:
    """None where it could not be measured, which must never show as zero."""
    multiplier = gaussian_of(setting).multiplier
    try:
        means = [Probe(each, setting, _TRIALS[each.attacker]).run(bench, multiplier, seed).means() for each in suites]
    except (DivergedError, AttackError):
        return None
    return max(float(each.max()) for each in means) if all(len(each) for each in means) else None


def survey(evidence: Sequence[Evidence], findings: Findings, forecast: Forecaster, seed: Seed) -> tuple[MapPoint, ...]:
    """The attackers are the certificate's. The informed one goes after the classes that leaked most there."""
    bench, reported = evidence[0].bench, findings.setting
    bench.engine.progress.stage("Mapping other sample counts and noise levels")
    points = []
    for samples in _counts(reported.client.samples, forecast.most_samples(reported)):
        column = reported.with_client(samples=samples)
        suites = [
            replace(
                each.suite,
                blind=core_suite(bench, column, each.suite.attacker, seed).blind,
                classes=contenders(each.trials),
            )
            for each in evidence
        ]
        for multiplier in _multipliers(reported):
            setting = with_multiplier(column, multiplier)
            leakage: float | None = findings.leakage.mean
            loss = findings.utility_loss
            if setting != reported:
                cell = forecast(forecast.tuned(setting), ROUGH_RUNS)
                leakage, loss = _leakage(bench, suites, cell.setting, seed), cell.loss
            points.append(
                MapPoint(
                    samples=samples,
                    multiplier=multiplier,
                    leakage=leakage,
                    utility_loss=loss.mean,
                    utility_upper=loss.upper,
                    beats_constant=loss.beats_constant,
                    is_reported=setting == reported,
                )
            )
    return tuple(points)

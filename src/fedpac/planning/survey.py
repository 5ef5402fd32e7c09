"""A rough map of leakage and utility around a setting, for the report and the advice. It decides nothing."""

from collections.abc import Sequence
from dataclasses import replace

from fedpac.attacks.suite import Suite
from fedpac.auditing.bench import Bench
from fedpac.auditing.findings import Findings
from fedpac.auditing.selection import contenders, core_suite
from fedpac.errors import AttackError, DivergedError
from fedpac.planning.families import LARGEST_STRENGTH, strength_of, with_strength
from fedpac.planning.goal import Goal
from fedpac.planning.noise import Probe
from fedpac.planning.samples import ROUGH_RUNS, Forecaster
from fedpac.rounding import round_up
from fedpac.sections import UtilityLoss
from fedpac.sections.search import MapPoint
from fedpac.seeds import Seed
from fedpac.training.setting import Setting

_TRIALS = {"server": 2, "informed": 12}
_TUNING_RUNS = 4
_FAR_BEHIND = 0.25  # A server with under this share of the leakage would lead nowhere on the map.
_MOST_LEAKAGE = 0.45  # The map reaches down to about the noise that leaks this much.


def _strengths(findings: Findings) -> list[float]:
    centre, leakage = strength_of(findings.setting), findings.leakage
    informed = leakage.informed.mean if leakage.informed else leakage.mean
    span = max(_MOST_LEAKAGE / max(informed, 1e-3), 4.0)  # Leakage goes roughly as one over the noise.
    lower = 2 if span < 8 else 4
    weaker = [round_up(centre / span ** (step / lower)) for step in range(lower, 0, -1)]
    return [*weaker, centre, *([2 * centre] if 2 * centre <= LARGEST_STRENGTH else [])]


def _counts(centre: int, least: int, most: int) -> list[int]:
    wanted = (centre // 2, 2 * centre) if centre < most else (centre // 4, centre // 2)
    return sorted({centre, *(min(max(count, least), most) for count in wanted)})


def _leakage(bench: Bench, suites: Sequence[Suite], setting: Setting, seed: Seed) -> float | None:
    """None where it could not be measured, which must never show as zero."""
    try:
        means = [Probe(each, setting, _TRIALS[each.attacker]).run(bench, seed).means() for each in suites]
    except (DivergedError, AttackError):
        return None
    return max(float(each.max()) for each in means) if all(len(each) for each in means) else None


def survey(
    bench: Bench, goal: Goal, findings: Findings, reported_loss: UtilityLoss, forecast: Forecaster, seed: Seed
) -> tuple[MapPoint, ...]:
    """The attackers are the certificate's. The informed one goes after the site and the classes that leaked most.

    A family whose noise is not searched has no map.
    """
    reported = findings.setting
    if not (goal.family.searches_noise and findings.evidence):
        return ()
    bench.engine.progress.stage("Mapping other sample counts and noise levels")
    points, target = [], findings.worst_site.target
    for samples in _counts(
        reported.client.samples, reported.client.schedule.batch_size or 1, forecast.most_samples(reported)
    ):
        column = reported.with_client(samples=samples)
        suites = [
            replace(
                each.suite,
                blind=core_suite(bench, replace(column, target=target), each.suite.attacker, seed).blind,
                classes=contenders(each.trials),
            )
            for each in findings.worst
            if each.suite.attacker == "informed" or each.mean >= _FAR_BEHIND * findings.leakage.mean
        ]
        for strength in _strengths(findings):
            setting = with_strength(column, strength)
            leakage: float | None = findings.leakage.mean
            loss = reported_loss
            if setting != reported:
                cell = forecast(forecast.tuned(setting, _TUNING_RUNS), ROUGH_RUNS)
                leakage, loss = _leakage(bench, suites, replace(cell.setting, target=target), seed), cell.loss
            points.append(
                MapPoint(
                    samples=samples,
                    strength=strength,
                    leakage=leakage,
                    utility_loss=loss.mean,
                    utility_upper=loss.upper,
                    beats_constant=loss.beats_constant,
                    is_reported=setting == reported,
                )
            )
    return tuple(points)

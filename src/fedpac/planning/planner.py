"""The whole search: pilot, certificate, control, map and advice."""

from dataclasses import dataclass
from typing import Literal

from fedpac.auditing.bench import Bench
from fedpac.auditing.findings import Findings, conclude
from fedpac.auditing.utility import compare
from fedpac.data.split import Records
from fedpac.planning.advice import advise
from fedpac.planning.certify import certify
from fedpac.planning.goal import Goal, warn_of_limits
from fedpac.planning.pilot import run_pilot
from fedpac.planning.samples import Forecaster
from fedpac.planning.survey import survey
from fedpac.sections import Candidate, MapPoint, UtilityLoss
from fedpac.seeds import Seed
from fedpac.training.federation import Setting
from fedpac.training.reference import Reference

_BLIND_SPOT = "The attacks are weak even without protection, so they cannot vouch for it. "


@dataclass(frozen=True, eq=False)
class Planned:
    status: Literal["certified", "not_certified", "inconclusive"]
    findings: Findings
    candidates: tuple[Candidate, ...]
    map: tuple[MapPoint, ...]
    advice: tuple[str, ...]


def find_plan(
    bench: Bench, goal: Goal, recipe: Setting, reference: Reference, test: Records, seed: Seed, pictures: bool
) -> Planned:
    """`recipe` gives the model, the clients, the rounds and any fixed rate. The rest is searched."""
    warn_of_limits(bench, goal)
    forecast = Forecaster(bench, goal, reference, seed.child("pilot", "utility"))
    proposal = run_pilot(bench, goal, recipe, forecast, seed.child("pilot"))
    certificate = certify(bench, goal, proposal, reference, test, seed.child("certificate"))
    findings = conclude(certificate.evidence, certificate.comparison, seed, pictures)
    points = survey(certificate.evidence, findings, forecast, seed.child("map"))
    control = findings.leakage.control
    if not control.passed:
        cure = "Try another --model." if "informed" in goal.attackers else "Use --attacker both."
        return Planned("inconclusive", findings, certificate.candidates, points, (_BLIND_SPOT + cure,))
    if certificate.passed:
        return Planned("certified", findings, certificate.candidates, points, ())

    def retest(setting: Setting) -> UtilityLoss:
        return compare(bench, forecast.tuned(setting), reference, test, seed.child("advice")).summary()

    advice = advise(bench, goal, findings, points, retest)
    return Planned("not_certified", findings, certificate.candidates, points, advice)

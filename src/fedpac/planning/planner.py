"""The whole search: a pilot and a certificate for each family, then the map and the advice for the best."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedpac.auditing.bench import Bench
from fedpac.auditing.findings import Findings, attacked, conclude, is_evidence
from fedpac.auditing.utility import compare, runs_needed
from fedpac.data.split import Records
from fedpac.planning.advice import advise
from fedpac.planning.certify import certify
from fedpac.planning.families import Family
from fedpac.planning.goal import Goal, warn_of_limits
from fedpac.planning.outlook import estimate_outlook, outlook_of
from fedpac.planning.pilot import run_pilot
from fedpac.planning.samples import Forecaster
from fedpac.planning.survey import survey
from fedpac.protections import vouching
from fedpac.sections import UtilityLoss
from fedpac.sections.search import Candidate, EncryptionOutlook, MapPoint, PlanStatus
from fedpac.seeds import Seed
from fedpac.training.reference import Reference
from fedpac.training.setting import Setting

_ADVICE_RUNS = 4  # Times a certificate's, so that the next certificate's worst run is seldom worse.
_WEAK_ATTACKS = "the attacks are weak even without protection, so they cannot vouch for it"
_NO_REPLAY = "the attacks' model of training does not give the real uploads, so they cannot vouch for it"
_STILL_GAINING = "an attack was still gaining when its budget ran out, so the leakage may be higher than measured"


@dataclass(frozen=True, eq=False)
class Searched:
    """One family."""

    goal: Goal
    forecast: Forecaster
    status: PlanStatus
    reason: str | None
    findings: Findings
    utility_loss: UtilityLoss
    candidates: tuple[Candidate, ...]
    seconds: float

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """The fewest records among those certified, or else the nearest miss of a family that could be."""
        findings, caps = self.findings, self.goal.caps
        miss = max(findings.leakage.upper / caps.max_leakage, self.utility_loss.upper / caps.max_utility_loss)
        if self.status == "certified":
            return False, False, findings.setting.client.samples
        return True, not _could_pass(self.goal), miss


@dataclass(frozen=True, eq=False)
class Planned:
    best: Searched
    families: tuple[Searched, ...]
    family_alpha: float
    map: tuple[MapPoint, ...]
    encryption: EncryptionOutlook
    advice: tuple[str, ...]


def _could_pass(goal: Goal) -> bool:
    return vouching.could_vouch(goal.family.template, goal.attackers)


def search_family(
    bench: Bench, goal: Goal, recipe: Setting, reference: Reference, test: Records, seed: Seed
) -> Searched:
    started, forecast = time.perf_counter(), Forecaster(bench, goal, reference, seed.child("pilot", "utility"))
    proposal = run_pilot(bench, goal, recipe, forecast, seed.child("pilot"))
    certificate = certify(bench, goal, proposal, reference, test, seed.child("certificate"))
    findings = conclude(bench, certificate.setting, certificate.evidence, certificate.comparison, goal.caps, seed)
    status: PlanStatus = "certified"
    reason: str | None = None
    if not findings.leakage.control.passed:
        status, reason = "inconclusive", _WEAK_ATTACKS if findings.leakage.control.replays else _NO_REPLAY
    elif not certificate.passed:
        status, reason = "not_certified", f"it {certificate.candidates[0].outcome.replace(' ', ' the ')} cap"
    elif not is_evidence(findings.setting, goal.attackers):
        status, reason = "inconclusive", vouching.REASON
    elif findings.leakage.still_gaining:
        status, reason = "inconclusive", _STILL_GAINING
    return Searched(
        goal,
        forecast,
        status,
        reason,
        findings,
        certificate.comparison.summary,
        certificate.candidates,
        time.perf_counter() - started,
    )


def find_plan(
    bench: Bench,
    goal: Goal,
    families: Sequence[Family],
    recipe: Setting,
    reference: Reference,
    test: Records,
    seed: Seed,
) -> Planned:
    """`recipe` gives the model, the clients, the schedule and any fixed rate. The rest is searched.

    The families that could be certified share α evenly, so their tests may share seeds and test records.
    """
    goals = [replace(goal, family=each, attackers=attacked(goal.attackers, each.template)) for each in families]
    bench = replace(bench, alpha=bench.alpha / max(sum(map(_could_pass, goals)), 1))
    warn_of_limits(bench, goal)
    searched = tuple(search_family(bench, each, recipe, reference, test, seed) for each in goals)
    best = min(searched, key=lambda each: each.rank)
    findings, forecast = best.findings, best.forecast
    points = survey(bench, best.goal, findings, best.utility_loss, forecast, seed.child("map"))
    encrypted = [each for each in searched if each.findings.setting.client.protection.is_encrypted]
    if measured := [each.findings.setting for each in encrypted if each.status == "certified"]:
        outlook = outlook_of(min(measured, key=lambda each: each.client.samples), is_enough=True)
    else:
        outlook = estimate_outlook(findings.setting, best.goal, forecast)
        if best.status == "certified":  # Less noise needs no more records, whatever the rough forecast says.
            certified = findings.setting.client.samples
            outlook = outlook.model_copy(update={"samples": min(outlook.samples or certified, certified)})

    def retest(setting: Setting) -> UtilityLoss:
        runs = _ADVICE_RUNS * runs_needed(bench.alpha)
        return compare(bench, forecast.tuned(setting), reference, test, seed.child("advice"), runs).summary

    advice: tuple[str, ...] = ()
    if best.status == "not_certified":
        advice = advise(bench, best.goal, findings, best.utility_loss, points, outlook, retest)
    elif best.reason == _WEAK_ATTACKS:
        cure = "Use --attacker both." if best.goal.attackers == ("server",) else "Try another --model."
        advice = (f"{_WEAK_ATTACKS.capitalize()}. {cure}",)
    elif best.reason == _NO_REPLAY:
        advice = (f"{_NO_REPLAY.capitalize()}. Check that the model gives the same output for the same input.",)
    elif best.reason == _STILL_GAINING:
        advice = (f"{_STILL_GAINING.capitalize()}. Ask for more noise, with a lower --max-leakage or --max-epsilon.",)
    elif best.reason:
        advice = (
            f"{best.goal.family.name} is not certified: {best.reason}. Lead the chain with gaussian, and cap it with "
            f"--max-epsilon {vouching.LARGEST_EPSILON} or less.",
        )
    return Planned(best, searched, bench.alpha, points, outlook, advice)

"""The certificate: test the pilot's candidates in their fixed order, on fresh seeds and the test part."""

from dataclasses import dataclass

from fedpac.auditing.bench import Bench
from fedpac.auditing.leakage import Evidence
from fedpac.auditing.utility import Comparison, compare
from fedpac.data.split import Records
from fedpac.errors import DivergedError
from fedpac.planning.goal import Goal
from fedpac.planning.pilot import Proposal
from fedpac.sections.search import Candidate, Outcome
from fedpac.seeds import Seed
from fedpac.stats.sequence import fixed_sequence
from fedpac.training.reference import Reference
from fedpac.training.setting import Setting


@dataclass(frozen=True, eq=False)
class Certificate:
    """The evidence on the smallest candidate that passed, or on the safest one if none did."""

    passed: bool
    setting: Setting
    evidence: list[Evidence]
    comparison: Comparison
    candidates: tuple[Candidate, ...]


def certify(
    bench: Bench, goal: Goal, proposal: Proposal, reference: Reference, test: Records, seed: Seed
) -> Certificate:
    """Every candidate gets the same seeds, which the fixed sequence allows: a run of bad luck then
    counts once for the whole list, and not once for each entry."""
    caps, progress = goal.caps, bench.engine.progress
    comparisons: dict[Setting, Comparison] = {}
    evidence: dict[Setting, list[Evidence]] = {}
    outcomes: dict[Setting, Outcome] = {}

    def attack(setting: Setting) -> list[Evidence]:
        if setting not in evidence:
            fresh = [
                Evidence(bench, site, suite, seed.child("leakage"), count)
                for suite, count in proposal.tests
                for site in setting.each_target()
            ]
            progress.expect(sum(each.planned for each in fresh))
            evidence[setting] = [
                each.in_full() if goal.trials else each.until_decided(caps.max_leakage) for each in fresh
            ]
        return evidence[setting]

    def outcome(setting: Setting) -> Outcome:
        progress.stage(f"Certifying {setting.client.samples} records per client")
        comparisons[setting] = compare(bench, setting, reference, test, seed.child("utility"))
        if not comparisons[setting].summary.meets(caps.max_utility_loss):
            return "failed utility"
        try:
            if not all(each.holds(caps.max_leakage) for each in attack(setting)):
                return "failed leakage"
        except DivergedError:
            return "failed utility"
        return "passed" if goal.meets_epsilon(setting) else "failed epsilon"

    passed = fixed_sequence(proposal.ladder, lambda each: outcomes.setdefault(each, outcome(each)) == "passed")
    reported = passed[-1] if passed else proposal.ladder[0]
    candidates = tuple(
        Candidate(
            samples=each.client.samples,
            protection=each.client.protection.spec,
            learning_rate=each.learning_rate,
            outcome=outcomes.get(each, "not reached"),
        )
        for each in proposal.ladder
    )
    return Certificate(bool(passed), reported, attack(reported), comparisons[reported], candidates)

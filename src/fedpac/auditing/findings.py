"""Everything that is measured about one setting, and the audit that measures it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fedpac.auditing.bench import Bench
from fedpac.auditing.control import run_control, unprotected
from fedpac.auditing.examples import collect_examples
from fedpac.auditing.leakage import Evidence, summarise
from fedpac.auditing.selection import choose_suite
from fedpac.auditing.utility import Comparison, compare
from fedpac.data.split import Records
from fedpac.examples import Examples
from fedpac.sections import Attacker, Caps, Leakage, UtilityLoss
from fedpac.seeds import Seed
from fedpac.training.federation import Setting
from fedpac.training.reference import Reference


@dataclass(frozen=True, eq=False)
class Findings:
    setting: Setting
    leakage: Leakage
    utility_loss: UtilityLoss
    examples: tuple[Examples, ...]


def conclude(evidence: Sequence[Evidence], comparison: Comparison, seed: Seed, pictures: bool) -> Findings:
    """Add the control, without which the evidence means nothing, and the pictures."""
    bench, setting = evidence[0].bench, evidence[0].setting
    bench.engine.progress.stage("Control: attacking unprotected uploads")
    bare = unprotected(bench, setting, seed.child("control", "rate"))
    control = run_control(bench, bare, [each.suite.attacker for each in evidence], seed.child("control"))
    examples = collect_examples(evidence, bare) if pictures else ()
    return Findings(setting, summarise(evidence, control), comparison.summary(), examples)


AuditStatus = Literal["measured", "holds", "exceeded", "inconclusive"]


def audit_setting(
    bench: Bench,
    setting: Setting,
    reference: Reference,
    test: Records,
    trials: Mapping[Attacker, int],
    caps: Caps | None,
    stop_early: bool,
    seed: Seed,
    pictures: bool,
) -> tuple[AuditStatus, Findings]:
    """Measure a setting, and judge it against a plan's leakage and utility caps if there are any."""
    evidence = []
    for attacker, planned in trials.items():
        bench.engine.progress.stage(f"Choosing the {attacker} attacker's members")
        suite = choose_suite(bench, [setting], attacker, seed.child("pilot"))
        bench.engine.progress.stage(
            f"Attacking {'up to ' if caps and stop_early else ''}{planned} runs as the {attacker} attacker"
        )
        bench.engine.progress.expect(planned)
        fresh = Evidence(bench, setting, suite, seed.child("leakage"), planned)
        evidence.append(fresh.until_decided(caps.max_leakage) if caps and stop_early else fresh.in_full())
    bench.engine.progress.stage("Measuring utility")
    comparison = compare(bench, setting, reference, test, seed.child("utility"))
    findings = conclude(evidence, comparison, seed, pictures)
    if caps and (comparison.exceeds(caps.max_utility_loss) or any(e.exceeds(caps.max_leakage) for e in evidence)):
        return "exceeded", findings
    if not findings.leakage.control.passed:
        return "inconclusive", findings
    if caps is None:
        return "measured", findings
    holds = findings.leakage.upper <= caps.max_leakage and findings.utility_loss.meets(caps.max_utility_loss)
    return "holds" if holds else "inconclusive", findings

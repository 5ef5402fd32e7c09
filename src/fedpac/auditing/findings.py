"""The evidence that a verdict on one setting rests on, and the audit that gathers it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fedpac.auditing.bench import Bench
from fedpac.auditing.control import run_control, unprotected
from fedpac.auditing.leakage import Evidence, summarise
from fedpac.auditing.selection import choose_suite
from fedpac.auditing.utility import Comparison, compare
from fedpac.data.split import Records
from fedpac.protections.chain import Chain
from fedpac.sections import Attacker, Caps, Leakage, UtilityLoss
from fedpac.seeds import Seed
from fedpac.training.federation import Setting
from fedpac.training.reference import Reference


@dataclass(frozen=True, eq=False)
class Findings:
    setting: Setting
    leakage: Leakage
    utility_loss: UtilityLoss
    evidence: Sequence[Evidence]
    bare: Setting  # The same recipe without protection.


def attacked(attackers: Iterable[Attacker], protection: Chain) -> tuple[Attacker, ...]:
    """Under encryption the server has nothing to attack, and the informed attacker is a client with the key."""
    return tuple(each for each in attackers if each != "server" or not protection.is_encrypted)


def can_vouch(protection: Chain, attackers: Sequence[Attacker]) -> bool:
    """Without noise, only the cost of the search stands between an attacker and the record."""
    return protection.adds_noise or not attackers


def conclude(
    bench: Bench, setting: Setting, evidence: Sequence[Evidence], comparison: Comparison, seed: Seed
) -> Findings:
    """Add the control, without which the evidence means nothing."""
    bench.engine.progress.stage("Control: attacking unprotected uploads")
    bare = unprotected(bench, setting, seed.child("control", "rate"))
    control = run_control(bench, bare, [each.suite.attacker for each in evidence], seed.child("control"))
    leakage = summarise(evidence, control, setting.client.protection.is_encrypted)
    return Findings(setting, leakage, comparison.summary(), evidence, bare)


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
) -> tuple[AuditStatus, Findings]:
    """Measure a setting, and judge it against a plan's leakage and utility caps if there are any."""
    evidence = []
    for attacker in attacked(trials, setting.client.protection):
        planned = trials[attacker]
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
    findings = conclude(bench, setting, evidence, comparison, seed)
    if caps and (comparison.exceeds(caps.max_utility_loss) or any(e.exceeds(caps.max_leakage) for e in evidence)):
        return "exceeded", findings
    if not findings.leakage.control.passed:
        return "inconclusive", findings
    if caps is None:
        return "measured", findings
    holds = findings.leakage.upper <= caps.max_leakage and findings.utility_loss.meets(caps.max_utility_loss)
    holds &= can_vouch(setting.client.protection, [each.suite.attacker for each in evidence])
    return "holds" if holds else "inconclusive", findings

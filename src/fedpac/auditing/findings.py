"""The evidence that a verdict on one setting rests on, and the audit that gathers it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fedpac import defaults
from fedpac.auditing.bench import Bench
from fedpac.auditing.budget import grow_budget
from fedpac.auditing.control import run_control, unprotected
from fedpac.auditing.leakage import Evidence, at_site, summarise
from fedpac.auditing.selection import choose_suite
from fedpac.auditing.utility import Comparison
from fedpac.protections.chain import Chain
from fedpac.protections.vouching import can_vouch
from fedpac.sections import PLAINLY_LEAKY, Attacker, Caps, Leakage, Site, Standing, UtilityLoss
from fedpac.seeds import Seed
from fedpac.training.setting import Setting

AuditStatus = Literal["measured", "holds", "exceeded", "inconclusive"]


def attacked(attackers: Iterable[Attacker], protection: Chain) -> tuple[Attacker, ...]:
    """Under encryption the server has nothing to attack, and the informed attacker is a client with the key."""
    return tuple(each for each in attackers if each != "server" or not protection.is_encrypted)


def is_evidence(setting: Setting, attackers: Collection[Attacker]) -> bool:
    return can_vouch(setting.client.protection, attackers, setting.privacy(defaults.DELTA).record_epsilon)


def sites_for_pilot(targets: Sequence[Setting], attacker: Attacker) -> list[Setting]:
    """The server is strongest at the smallest site. The informed attacker needs the largest too, for its classes."""
    by_count = sorted(targets, key=lambda each: each.attacked.samples)
    return by_count[:1] if attacker == "server" else list(dict.fromkeys([by_count[0], by_count[-1]]))


@dataclass(frozen=True, eq=False)
class Findings:
    setting: Setting
    leakage: Leakage
    evidence: Sequence[Evidence]  # For each attacker and site.
    comparison: Comparison | None  # None at a single site, which cannot measure the federation's model.
    utility_loss: UtilityLoss | None
    bare: Setting  # The same recipe without protection.

    @property
    def worst(self) -> list[Evidence]:
        """Each attacker's evidence on the site that leaks most."""
        site = max(self.evidence, key=lambda each: each.mean).setting if self.evidence else None
        return [each for each in self.evidence if each.setting == site]

    @property
    def worst_site(self) -> Setting:
        return self.worst[0].setting if self.evidence else self.setting

    def standing(self, cap: float, site: int | None = None) -> Standing:
        """Of the leakage at one site, or at all."""
        here = self.evidence if site is None else [each for each in self.evidence if each.covers(site)]
        if any(each.exceeds(cap) for each in here):
            return "exceeded"
        is_sound = is_evidence(self.setting, [each.suite.attacker for each in here])
        holds = is_sound and self.leakage.can_reassure and all(each.holds(cap) for each in here)
        return "holds" if holds else "inconclusive"

    def status(self, caps: Caps | None) -> AuditStatus:
        """Judged by the leakage and utility caps, if there are any."""
        if caps is None:
            is_telling = self.leakage.can_reassure or self.leakage.mean >= PLAINLY_LEAKY
            return "measured" if self.leakage.control.passed and is_telling else "inconclusive"
        if self.comparison and self.comparison.exceeds(caps.max_utility_loss):
            return "exceeded"
        standing = self.standing(caps.max_leakage)
        is_useful = self.utility_loss is None or self.utility_loss.meets(caps.max_utility_loss)
        return standing if is_useful or standing == "exceeded" else "inconclusive"

    def sites(self, names: Sequence[str], caps: Caps | None) -> tuple[Site, ...]:
        counts = self.setting.counts
        return tuple(
            Site(
                name=name,
                samples=counts[site],
                weight=counts[site] / sum(counts),
                leakage=at_site([each for each in self.evidence if each.covers(site)]),
                leakage_status=self.standing(caps.max_leakage, site) if caps else None,
                utility_loss=self.comparison.at_site(site) if self.comparison else None,
            )
            for site, name in enumerate(names)
        )


def conclude(
    bench: Bench,
    setting: Setting,
    evidence: Sequence[Evidence],
    comparison: Comparison | None,
    caps: Caps | None,
    seed: Seed,
) -> Findings:
    """Add the control, without which the evidence means nothing."""
    bench.engine.progress.stage("Control: attacking unprotected uploads")
    bare = unprotected(bench, setting, seed.child("control", "rate"))
    targets = [replace(bare, target=site) for site in sorted({each.setting.target for each in evidence} or {0})]
    budgets = {each.suite.attacker: each.suite.budget for each in evidence}
    control = run_control(bench, targets, budgets, seed.child("control"), caps.max_leakage if caps else None)
    leakage = summarise(evidence, control, setting.client.protection.is_encrypted)
    return Findings(setting, leakage, evidence, comparison, comparison.summary if comparison else None, bare)


def gather_evidence(
    bench: Bench, targets: Sequence[Setting], trials: Mapping[Attacker, int], cap: float | None, seed: Seed
) -> list[Evidence]:
    """Attack each of these sites. With a `cap`, stop once it is decided."""
    evidence, progress = [], bench.engine.progress
    for attacker in attacked(trials, targets[0].client.protection):
        progress.stage(f"Choosing the {attacker} attacker's members and budget")
        sites, pilot = sites_for_pilot(targets, attacker), seed.child("pilot")
        suite = grow_budget(bench, sites, choose_suite(bench, sites, attacker, pilot), pilot)
        planned = trials[attacker]
        where = f" at each of {len(targets)} sites" if len(targets) > 1 else ""
        progress.stage(f"Attacking {'up to ' if cap else ''}{planned} runs{where} as the {attacker} attacker")
        progress.expect(planned * len(targets))
        for setting in targets:
            fresh = Evidence(bench, setting, suite, seed.child("leakage"), planned)
            evidence.append(fresh.until_decided(cap) if cap else fresh.in_full())
    return evidence

"""`fedpac.audit`."""

from concurrent.futures import Executor
from os import PathLike
from typing import Unpack

from fedpac import defaults
from fedpac.api.inputs import Sources
from fedpac.api.job import start_job
from fedpac.api.recipe import (
    PlanSource,
    Recipe,
    Wishes,
    check_attackers,
    check_confidence,
    check_recipe,
    check_trials,
)
from fedpac.auditing.duration import Workload
from fedpac.auditing.findings import Findings, conclude, gather_evidence
from fedpac.auditing.study import study_setting
from fedpac.auditing.utility import compare
from fedpac.data.loading import ReadingOptions, Source
from fedpac.engine.placement import Placement
from fedpac.errors import InputError
from fedpac.models.choice import Model, Weights
from fedpac.protections.spec import Spec
from fedpac.results.kinds import Audit, RecordsPin
from fedpac.sections import Attacker

_RUNS = 100  # About, to tune and to bound the utility.
_PLAN_TRIALS_FACTOR = 3  # A plan's trials stopped as soon as they passed, and fresh ones may need more.


def _planned_trials(recipe: Recipe, attacker: str | None, trials: int | None) -> dict[Attacker, int]:
    """By default, a plan is checked by the attackers that certified it."""
    earlier = {name: each.trials for name, each in recipe.plan.leakage.attackers.items()} if recipe.plan else {}
    if attacker is None:
        attacker = next(iter(earlier)) if len(earlier) == 1 else defaults.ATTACKER
    attackers = check_attackers(attacker, recipe)
    usual = {name: max(_PLAN_TRIALS_FACTOR * earlier.get(name, 0), defaults.AUDIT_TRIALS) for name in attackers}
    return dict.fromkeys(attackers, trials) if trials else usual


def _objection(recipe: Recipe, findings: Findings) -> str | None:
    """What keeps bounds that are under the caps from confirming a plan."""
    inputs = recipe.inputs
    if recipe.plan and recipe.plan.leakage.informed and not findings.leakage.informed:
        return "the plan was certified against the informed attacker, who was not run"
    if inputs.home and inputs.home.is_thin and findings.evidence:
        return "the attacker had too few similar records to be strong. Give it public ones with --auxiliary"
    if recipe.setting.attacked.samples < inputs.planned_count:
        return "this site has fewer records than the plan's utility counts on"
    return None


def audit(
    data: Source,
    *,
    samples: int | None = None,
    protection: Spec | None = None,
    plan: PlanSource | None = None,
    single_site: bool = False,
    delta: float | None = None,
    metric: str | None = None,
    confidence: float | None = None,
    trials: int | None = None,
    attacker: str | None = None,
    phase_two: bool = False,
    model: Model | None = None,
    weights: Weights | None = None,
    clients: int | None = None,
    rounds: int | None = None,
    local_steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    auxiliary: Source | None = None,
    skew: float | None = None,
    seed: int = defaults.SEED,
    device: str = defaults.DEVICE,
    workers: int | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    out: str | PathLike[str] | None = None,
    quiet: bool = False,
    show_records: bool = False,
    **reading: Unpack[ReadingOptions],
) -> Audit:
    """Attack one setting, and measure its leakage and utility loss.

    Give `samples` and `protection`, or a `plan` to check against its caps. A keyword left at None takes
    the plan's value, or else the default of `fedpac.plan`. With `single_site`, the data is one site's, and
    the records that it would train on are attacked.
    """
    wishes = Wishes(
        samples, protection, model, clients, rounds, local_steps, batch_size, learning_rate, metric, delta, weights
    )
    recipe = check_recipe(Sources(data, reading, auxiliary, skew), wishes, seed, plan, single_site)
    planned, inputs = _planned_trials(recipe, attacker, check_trials(trials)), recipe.inputs
    if single_site and phase_two:
        raise InputError("phase_two needs test records, which a single site does not set aside. Leave out one of them.")
    if confidence is None:
        confidence = recipe.plan.confidence if recipe.plan else defaults.CONFIDENCE
    caps, test = recipe.plan.caps if recipe.plan else None, None if single_site else inputs.test
    with start_job(
        recipe, device, Placement(workers, cluster, executor), out, quiet, check_confidence(confidence)
    ) as job:
        job.announce(Workload(_RUNS, planned, has_reference=not single_site))
        bench, setting, streams = job.bench, job.tuned_setting(), job.seed("audit")
        targets = [setting] if single_site else setting.each_target()
        evidence = gather_evidence(bench, targets, planned, caps.max_leakage if caps and not trials else None, streams)
        comparison = None if test is None else compare(bench, setting, job.reference(), test, streams.child("utility"))
        findings = conclude(bench, setting, evidence, comparison, caps, streams)
        status = findings.status(caps)
        reason = _objection(recipe, findings) if status == "holds" else None
        if caps and not caps.allows(setting.privacy(recipe.delta).record_epsilon):
            status = "exceeded"
        study = study_setting(
            bench, findings, test, caps, streams, pictures=job.shows(show_records), phase_two=phase_two
        )
        result = job.measured(
            Audit,
            findings,
            study,
            caps,
            status="inconclusive" if reason and status == "holds" else status,
            samples_per_client=(setting.attacked if single_site else setting.client).samples,
            phase_two=study.phase_two,
            reason=reason,
            checked_records=tuple((inputs.home.records + 1).tolist()) if inputs.home else (),
        )
        if inputs.home and recipe.plan:
            result._pin = RecordsPin(sha256=inputs.home.digest)
        return job.deliver(result)

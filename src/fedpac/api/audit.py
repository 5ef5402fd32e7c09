"""`fedpac.audit`."""

from os import PathLike

from fedpac import defaults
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
from fedpac.auditing.findings import audit_setting
from fedpac.auditing.study import study_setting
from fedpac.data.loading import Source, load
from fedpac.protections.spec import Spec
from fedpac.results.kinds import Audit
from fedpac.sections import Attacker

_PLAN_TRIALS_FACTOR = 3  # A plan's trials stopped as soon as they passed, and fresh ones may need more.


def _planned_trials(recipe: Recipe, attacker: str | None, trials: int | None) -> dict[Attacker, int]:
    """By default, a plan is checked by the attackers that certified it."""
    earlier = {name: each.trials for name, each in recipe.plan.leakage.attackers.items()} if recipe.plan else {}
    if attacker is None:
        attacker = next(iter(earlier)) if len(earlier) == 1 else defaults.ATTACKER
    attackers = check_attackers(attacker, recipe)
    usual = {name: max(_PLAN_TRIALS_FACTOR * earlier.get(name, 0), defaults.AUDIT_TRIALS) for name in attackers}
    return dict.fromkeys(attackers, trials) if trials else usual


def audit(
    data: Source,
    *,
    samples: int | None = None,
    protection: Spec | None = None,
    plan: PlanSource | None = None,
    delta: float | None = None,
    metric: str | None = None,
    confidence: float | None = None,
    trials: int | None = None,
    attacker: str | None = None,
    phase_two: bool = False,
    model: str | None = None,
    clients: int | None = None,
    rounds: int | None = None,
    local_steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    seed: int = defaults.SEED,
    device: str = defaults.DEVICE,
    out: str | PathLike[str] | None = None,
    quiet: bool = False,
    show_records: bool = False,
) -> Audit:
    """Attack one setting, and measure its leakage and utility loss.

    Give `samples` and `protection`, or a `plan` to check against its caps. A keyword left at None takes
    the plan's value, or else the default of `fedpac.plan`.
    """
    wishes = Wishes(samples, protection, model, clients, rounds, local_steps, batch_size, learning_rate, metric, delta)
    recipe = check_recipe(load(data), wishes, seed, plan)
    planned = _planned_trials(recipe, attacker, check_trials(trials))
    if confidence is None:
        confidence = recipe.plan.confidence if recipe.plan else defaults.CONFIDENCE
    caps = recipe.plan.caps if recipe.plan else None
    with start_job(recipe, device, out, quiet, check_confidence(confidence)) as job:
        job.require_attack_memory()
        setting, pictures = job.tuned_setting(), show_records or recipe.dataset.public
        status, findings = audit_setting(
            job.bench, setting, job.reference(), recipe.test, planned, caps, trials is None, job.seed("audit")
        )
        if caps and not caps.allows(setting.privacy(recipe.delta).record_epsilon):
            status = "exceeded"
        study = study_setting(
            job.bench, findings, recipe.test, caps, job.seed("audit"), pictures=pictures, phase_two=phase_two
        )
        fields = {"samples_per_client": setting.client.samples, "caps": caps, "phase_two": study.phase_two}
        return job.deliver(job.measured(Audit, findings, study, status=status, **fields))

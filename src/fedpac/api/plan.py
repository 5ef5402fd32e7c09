"""`fedpac.plan`."""

from collections.abc import Sequence
from concurrent.futures import Executor
from os import PathLike
from typing import Unpack

from fedpac import checks, defaults
from fedpac.api.inputs import Sources
from fedpac.api.job import Job, start_job
from fedpac.api.recipe import (
    Recipe,
    Wishes,
    check_attackers,
    check_cipher,
    check_confidence,
    check_recipe,
    check_trials,
)
from fedpac.auditing.duration import Workload
from fedpac.auditing.study import study_setting
from fedpac.data.loading import ReadingOptions, Source
from fedpac.engine.placement import Placement
from fedpac.errors import InputError
from fedpac.models.choice import Model, Weights
from fedpac.planning.families import LARGEST_STRENGTH, Family, parse_families, with_strength
from fedpac.planning.goal import Goal, default_utility_cap
from fedpac.planning.planner import Searched, find_plan
from fedpac.results.kinds import Plan
from fedpac.sections import Attacker, Bound, Caps, Cost
from fedpac.sections.search import FamilyResult
from fedpac.training.setting import Setting

_EPSILON_RANGE = (1e-6, 1e9)
# What one family's search and certificate usually take.
_USUAL_COUNT = 200
_USUAL_RUNS = 800
_USUAL_TRIALS: dict[Attacker, int] = {"server": 100, "informed": 400}


def _usual_work(
    recipe: Recipe, attackers: Sequence[Attacker], families: int, trials: int | None
) -> tuple[Workload, Setting]:
    data, setting = recipe.inputs.data, recipe.setting
    most = max(data.site_sizes) if data.site_sizes else len(data.pool.rows) // setting.clients
    counts = {name: families * (_USUAL_TRIALS[name] + (trials or 0)) for name in attackers}
    usual = setting.with_client(samples=max(min(_USUAL_COUNT, most), setting.client.samples))
    return Workload(families * _USUAL_RUNS, counts, has_reference=True), usual


def _check_family(family: Family, recipe: Setting, max_epsilon: float | None, delta: float) -> None:
    check_cipher(family.template, recipe)
    if max_epsilon and "multiplier" in family.open:
        most = with_strength(recipe.with_client(protection=family.template), LARGEST_STRENGTH)
        if (most.privacy(delta).record_epsilon or 0) > max_epsilon:
            raise InputError(f"max_epsilon {max_epsilon:g} at delta {delta:g} needs too large a multiplier. Raise it.")


def _family_result(job: Job, searched: Searched, alpha: float) -> FamilyResult:
    findings, setting = searched.findings, searched.findings.setting
    return FamilyResult(
        family=searched.goal.family.name,
        status=searched.status,
        reason=searched.reason,
        confidence=1 - alpha,
        samples=setting.client.samples,
        protection=setting.client.protection.spec,
        training=setting.training,
        leakage=Bound(mean=findings.leakage.mean, upper=findings.leakage.upper),
        utility_loss=Bound(mean=searched.utility_loss.mean, upper=searched.utility_loss.upper),
        dp=setting.privacy(job.recipe.delta),
        cost=Cost(bytes_per_upload=setting.upload_bytes, seconds=round(searched.seconds, 1)),
        candidates=searched.candidates,
    )


def plan(
    data: Source,
    *,
    max_leakage: float = defaults.MAX_LEAKAGE,
    max_utility_loss: float | None = None,
    max_epsilon: float | None = None,
    delta: float = defaults.DELTA,
    metric: str = defaults.METRIC,
    protections: str | Sequence[str] = defaults.PROTECTIONS,
    confidence: float = defaults.CONFIDENCE,
    trials: int | None = None,
    attacker: str = defaults.ATTACKER,
    model: Model = defaults.MODEL,
    weights: Weights | None = None,
    clients: int | None = None,
    rounds: int = defaults.ROUNDS,
    local_steps: int = defaults.LOCAL_STEPS,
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
) -> Plan:
    """Find and certify the fewest records per client, with their protection, that meet the caps.

    Check the result's `status`: a plan that is not certified is returned too, with advice. The keywords
    are the flags of `fedpac plan`, those of `fedpac.load` included. Files are written only when `out` names a folder.
    """
    max_leakage = checks.fraction("max_leakage", max_leakage)
    if max_utility_loss is not None:
        max_utility_loss = checks.fraction("max_utility_loss", max_utility_loss)
    if max_epsilon is not None:
        max_epsilon = checks.within("max_epsilon", max_epsilon, *_EPSILON_RANGE)
    families = parse_families(protections)
    trials, confidence = check_trials(trials), check_confidence(confidence)
    # The count and the protection are the search's to fill in.
    fewest = 1 if batch_size is None else checks.whole("batch_size", batch_size, 1, 10**12)
    wishes = Wishes(
        fewest, "none", model, clients, rounds, local_steps, batch_size, learning_rate, metric, delta, weights
    )
    recipe = check_recipe(Sources(data, reading, auxiliary, skew), wishes, seed)
    attackers = check_attackers(attacker, recipe)
    for family in families:
        _check_family(family, recipe.setting, max_epsilon, recipe.delta)
    with start_job(recipe, device, Placement(workers, cluster, executor), out, quiet, confidence) as job:
        job.announce(*_usual_work(recipe, attackers, len(families), trials))
        reference = job.reference()
        if max_utility_loss is None:
            max_utility_loss = default_utility_cap(job.bench, reference)
        caps = Caps(max_leakage=max_leakage, max_utility_loss=max_utility_loss, max_epsilon=max_epsilon)
        goal = Goal(caps, attackers, families[0], recipe.delta, trials, recipe.tune_rate, len(recipe.inputs.test))
        found = find_plan(job.bench, goal, families, recipe.setting, reference, recipe.inputs.test, job.seed("plan"))
        best, pictures = found.best, job.shows(show_records)
        result = job.measured(
            Plan,
            best.findings,
            study_setting(
                job.bench, best.findings, recipe.inputs.test, caps, job.seed("plan"), pictures=pictures, phase_two=False
            ),
            caps,
            status=best.status,
            samples_per_client=best.findings.setting.client.samples if best.status == "certified" else None,
            advice=found.advice,
            candidates=best.candidates,
            families=tuple(_family_result(job, each, found.family_alpha) for each in found.families),
            encryption=found.encryption,
            map=found.map,
        )
        return job.deliver(result)

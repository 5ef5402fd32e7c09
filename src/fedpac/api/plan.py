"""`fedpac.plan`."""

from os import PathLike

from fedpac import checks, defaults
from fedpac.api.job import start_job
from fedpac.api.recipe import Wishes, check_attackers, check_confidence, check_recipe, check_trials
from fedpac.data.loading import Source, load
from fedpac.errors import InputError
from fedpac.planning.goal import Goal, default_utility_cap
from fedpac.planning.planner import find_plan
from fedpac.protections.gaussian import LARGEST_MULTIPLIER, multiplier_for
from fedpac.results.kinds import Plan
from fedpac.rounding import round_up
from fedpac.sections import Caps

_EPSILON_RANGE = (1e-6, 1e9)


def _least_multiplier(max_epsilon: float | None, rounds: int, delta: float) -> float:
    if max_epsilon is None:
        return 0.0
    # Rounded to the safe side, with room for the rounding of epsilon itself.
    least = round_up(multiplier_for(max_epsilon, rounds, delta) * (1 + 1e-6), 3)
    if least > LARGEST_MULTIPLIER:
        raise InputError(f"max_epsilon {max_epsilon:g} at delta {delta:g} needs a multiplier of {least:g}. Raise it.")
    return least


def plan(
    data: Source,
    *,
    max_leakage: float = defaults.MAX_LEAKAGE,
    max_utility_loss: float | None = None,
    max_epsilon: float | None = None,
    delta: float = defaults.DELTA,
    metric: str = defaults.METRIC,
    protections: str = defaults.PROTECTIONS,
    confidence: float = defaults.CONFIDENCE,
    trials: int | None = None,
    attacker: str = defaults.ATTACKER,
    model: str = defaults.MODEL,
    clients: int = defaults.CLIENTS,
    rounds: int = defaults.ROUNDS,
    learning_rate: float | None = None,
    seed: int = defaults.SEED,
    device: str = defaults.DEVICE,
    out: str | PathLike[str] | None = None,
    quiet: bool = False,
    show_records: bool = False,
) -> Plan:
    """Find and certify the fewest records per client, with their protection, that meet the caps.

    Check the result's `status`: a plan that is not certified is returned too, with advice. The keywords
    are the flags of `fedpac plan`. Files are written only when `out` names a folder.
    """
    max_leakage = checks.fraction("max_leakage", max_leakage)
    if max_utility_loss is not None:
        max_utility_loss = checks.fraction("max_utility_loss", max_utility_loss)
    if max_epsilon is not None:
        max_epsilon = checks.within("max_epsilon", max_epsilon, *_EPSILON_RANGE)
    checks.choice("family of protections to search", protections, ("gaussian",))
    trials, confidence = check_trials(trials), check_confidence(confidence)
    # The count and the protection are the search's to fill in.
    recipe = check_recipe(load(data), Wishes(1, "none", model, clients, rounds, learning_rate, metric, delta), seed)
    attackers = check_attackers(attacker, recipe)
    least_multiplier = _least_multiplier(max_epsilon, recipe.setting.rounds, recipe.delta)
    with start_job(recipe, device, out, quiet, confidence) as job:
        job.require_attack_memory()
        reference = job.reference()
        if max_utility_loss is None:
            max_utility_loss = default_utility_cap(job.bench, reference)
        caps = Caps(max_leakage=max_leakage, max_utility_loss=max_utility_loss, max_epsilon=max_epsilon)
        goal = Goal(caps, attackers, least_multiplier, trials, recipe.tune_rate, len(recipe.test))
        pictures = show_records or recipe.dataset.public
        found = find_plan(job.bench, goal, recipe.setting, reference, recipe.test, job.seed("plan"), pictures)
        result = job.measured(
            Plan,
            found.findings,
            status=found.status,
            samples_per_client=found.findings.setting.client.samples if found.status == "certified" else None,
            caps=caps,
            advice=found.advice,
            candidates=found.candidates,
            map=found.map,
        )
        return job.deliver(result)

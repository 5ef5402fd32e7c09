"""Notice a certified plan whose setting or caps were changed by hand. This catches slips, not forgery."""

import math

from fedpac.errors import InputError
from fedpac.results.kinds import Plan


def contradiction(plan: Plan) -> str | None:
    """The first thing in a certified plan that its own evidence does not bear out."""
    if plan.samples_per_client is None:
        return None
    samples, leakage = plan.samples_per_client, plan.leakage
    certified = [each for each in plan.families if each.status == "certified"]
    for part, ours, name in (
        ("samples", samples, "count"),
        ("protection", plan.protection, "protection"),
        ("training", plan.training, "training"),
        ("dp", plan.dp, "epsilon"),
    ):
        if not (certified := [each for each in certified if getattr(each, part) == ours]):
            return f"its {name} is not the one that was certified"
    counts, is_one_pool = [site.samples for site in plan.sites], plan.scope.sites == "simulated" and not plan.scope.skew
    bounds = [leakage, *leakage.attackers.values(), *(leakage.informed.by_class.values() if leakage.informed else ())]
    if len(plan.sites) != plan.training.clients or samples != max(counts) or (is_one_pool and min(counts) != samples):
        return "its sites are not those that were measured"
    if not all(math.isclose(site.weight, site.samples / sum(counts)) for site in plan.sites):
        return "a site's count is not the one that was certified"
    if max(each.upper for each in bounds) > plan.caps.max_leakage or not leakage.can_reassure:
        return "its leakage breaks the cap or the control"
    if not (plan.utility_loss.meets(plan.caps.max_utility_loss) and plan.caps.allows(plan.dp.record_epsilon)):
        return "its utility loss or its epsilon breaks a cap"
    return None


def require_unedited(plan: Plan, name: str) -> None:
    if fault := contradiction(plan):
        raise InputError(f"{name} was edited: {fault}. Plan again, or check it with `fedpac audit --plan`.")

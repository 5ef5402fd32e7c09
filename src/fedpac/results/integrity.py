"""Notice a certified plan whose setting or caps were changed by hand. This catches slips, not forgery."""

import math

from fedpac.errors import InputError
from fedpac.models.dense import DenseNetwork
from fedpac.protections.spec import parse_protection
from fedpac.results.kinds import Plan


def _same(ours: float | None, stored: float | None) -> bool:
    return ours is stored if ours is None or stored is None else math.isclose(ours, stored, rel_tol=1e-6)


def contradiction(plan: Plan) -> str | None:
    """The first thing in a certified plan that its own evidence does not bear out."""
    if plan.samples_per_client is None:
        return None
    samples, training, leakage, encoding = plan.samples_per_client, plan.training, plan.leakage, plan.encoding
    protection = parse_protection(plan.protection)
    width = len(encoding.image.means if encoding.image else encoding.columns)
    parameters = DenseNetwork.parse(training.model, width, len(encoding.classes)).parameter_count
    epsilon = protection.epsilon(training.rounds, plan.dp.delta)
    passed = [(each.samples, each.learning_rate) for each in plan.candidates if each.outcome == "passed"]
    bounds = [leakage, *leakage.attackers.values(), *(leakage.informed.by_class.values() if leakage.informed else ())]
    if (samples, training.learning_rate) not in passed:
        return "its count and learning rate are not those of a candidate that passed"
    if len(plan.sites) != training.clients or any(site.samples != samples for site in plan.sites):
        return "its sites are not those that were measured"
    if not _same(protection.likelihood(samples).deviation, plan.dp.noise_deviation):
        return "its protection does not give the noise that was measured"
    if not _same(epsilon, plan.dp.epsilon):
        return "its rounds and protection do not give its epsilon"
    if protection.upload_bytes(parameters) != plan.cost.bytes_per_upload:
        return "its model is not of the size that was measured"
    if max(each.upper for each in bounds) > plan.caps.max_leakage or not leakage.control.passed:
        return "its leakage breaks the cap or the control"
    if not (plan.utility_loss.meets(plan.caps.max_utility_loss) and plan.caps.allows(plan.dp.epsilon)):
        return "its utility loss or its epsilon breaks a cap"
    return None


def require_unedited(plan: Plan, name: str) -> None:
    if fault := contradiction(plan):
        raise InputError(f"{name} was edited: {fault}. Plan again, or check it with `fedpac audit --plan`.")

"""What the paper says of the attacker's second phase: learning a classifier from its reconstructions."""

import math

from fedpac.theory.evaluation import Evaluation, correction, evaluation, unknown, vacuous_if
from fedpac.theory.inputs import checked, require_together
from fedpac.theory.magnitude import UNDEFINED, Figure, magnitude

_ASSUMED = ("assumption_4_1", "assumption_4_3", "assumption_4_4", "distortion_within_diameter")


def _factor(epsilon: float, delta: float) -> float:
    return min(2 * delta - 1, 1 - epsilon)


def _conditions(delta: float) -> dict[str, bool | None]:
    return {**unknown(*_ASSUMED), "delta_above_half": delta > 0.5}


@checked
def attacker_samples(*, epsilon: float, delta: float, c_a: float, delta_up: float) -> Evaluation:
    """Theorem 4.2, Eq. 15: an (ε, δ)-PAC attacker needs at least min(2δ − 1, 1 − ε) · 2^(c_a² Δ_up²) samples."""
    factor = _factor(epsilon, delta)
    size = magnitude(2) ** (magnitude(c_a) * delta_up) ** 2 * abs(factor)
    figure = size.figure
    if factor < 0:
        figure = Figure(None if figure.value is None else -figure.value, None)
    return evaluation("attacker-samples", figure, vacuous_if(float(size) <= 1), _conditions(delta))


@checked
def unlearnable(*, samples: int, epsilon: float, delta: float | None = None, c_a: float | None = None) -> Evaluation:
    """Corollary 2: no attacker PAC-learns once Δ_up > ln(m / (1 − ε)).

    `delta` and `c_a` give, as the corrected form, the threshold that Theorem 4.2 implies.
    """
    require_together(delta=delta, c_a=c_a)
    corrected = None
    if delta is not None and c_a is not None:
        factor = _factor(epsilon, delta)
        corrected = correction(
            "sqrt(log2(m / min(2 delta - 1, 1 - epsilon))) / c_a, as Theorem 4.2 implies",
            (magnitude(math.log2(samples / factor)) ** 0.5 / c_a).figure if factor > 0 else UNDEFINED,
            "informative",
            _conditions(delta),
            relation="above",
        )
    threshold = magnitude(math.log(samples) - math.log1p(-epsilon))
    conditions = unknown(*_ASSUMED, "distortion_above_threshold")
    return evaluation("unlearnable", threshold.figure, "informative", conditions, corrected=corrected)

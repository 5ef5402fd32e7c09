"""Upper bounds on the paper's leakage ε_p (Definition 4.1)."""

import math
from fractions import Fraction
from statistics import NormalDist

from fedpac.errors import InputError
from fedpac.theory.evaluation import Evaluation, correction, evaluation, unknown, vacuous_if
from fedpac.theory.inputs import checked, require_together
from fedpac.theory.magnitude import exactly, magnitude

# The GDP bound never reaches 1, but past this it reads 1.000 once rounded up.
_AS_GOOD_AS_ONE = 0.999


def distortion_conditions(
    *, c_a: float, diameter: float, delta_up: float, c_b: float | None, residual: float | None
) -> dict[str, bool | None]:
    """What the numbers alone tell of the preconditions of Theorem 4.1."""
    gate = None
    if c_b is not None and residual is not None:
        gate = Fraction(c_a) * Fraction(delta_up) >= 2 * Fraction(c_b) * Fraction(residual)
    return {
        "assumption_4_1": False if c_b is not None and c_b < c_a else None,
        "assumption_4_2": None,
        "distortion_within_diameter": c_a * delta_up <= diameter,
        "gate": gate,
    }


@checked
def leakage(
    *,
    samples: int,
    gamma: float,
    c_a: float,
    diameter: float,
    delta_up: float,
    c_b: float | None = None,
    residual: float | None = None,
) -> Evaluation:
    """Theorem 4.1, Eq. 12: ε_p ≤ 1 + sqrt(ln(2/γ) / 2m) − c_a Δ_up / 2D, with probability 1 − γ.

    `c_b` and `residual` (r, the paper's c_2/√T) decide the gate Δ_up ≥ 2 (c_b/c_a) r, and give the corrected form.
    """
    require_together(c_b=c_b, residual=residual)
    conditions = distortion_conditions(c_a=c_a, diameter=diameter, delta_up=delta_up, c_b=c_b, residual=residual)
    shift = Fraction(c_a) * Fraction(delta_up) / Fraction(diameter)
    bound = 1 + Fraction(math.sqrt((math.log(2) - math.log(gamma)) / (2 * samples))) - shift / 2
    terms: dict[str, float | None] = {"probability": 1 - gamma}
    corrected = None
    if c_b is not None and residual is not None:
        terms["gate"] = (magnitude(c_b) / c_a * residual * 2).figure.value
        direct = 1 - shift + Fraction(c_b) * Fraction(residual) / Fraction(diameter)
        corrected = correction(
            "1 - (c_a Delta_up - c_b r) / D, for that attacker alone",
            exactly(direct),
            vacuous_if(direct >= 1),
            {name: conditions[name] for name in ("assumption_4_1", "distortion_within_diameter")},
        )
    return evaluation("leakage", exactly(bound), vacuous_if(bound >= 1), conditions, corrected=corrected, terms=terms)


@checked
def gdp_leakage(
    *, blind: float, rounds: int | None = None, multiplier: float | None = None, mu: float | None = None
) -> Evaluation:
    """Under μ-GDP, every attacker's unmatched leakage is ε_p ≤ Φ(Φ⁻¹(b*) + μ), with b* the best blind ε_p.

    Give `mu`, or `rounds` and `multiplier` for μ = √R / z. A record's score lies in [0, 1], so it is a randomised
    test between the real transcript and the one without that record.
    """
    require_together(rounds=rounds, multiplier=multiplier)
    if mu is None and rounds is not None and multiplier is not None:
        mu = math.sqrt(rounds) / multiplier
    elif mu is None or rounds is not None:
        raise InputError("Give either mu, or rounds and multiplier.")
    bound = blind if blind in (0, 1) else math.erfc(-(NormalDist().inv_cdf(blind) + mu) / math.sqrt(2)) / 2
    return evaluation(
        "gdp-leakage",
        exactly(Fraction(bound)),
        vacuous_if(bound > _AS_GOOD_AS_ONE),
        unknown("independent_records", "blind_is_best"),
        terms={"mu": mu if math.isfinite(mu) else None},
    )

"""Gaussian differential privacy (Dong, Roth and Su), converted exactly to (ε, δ).

R full-batch steps with noise multiplier z are μ-GDP with μ = √R / z for zeroing one record.
"""

import math
from collections.abc import Callable

from scipy.special import log_ndtr

_LARGEST_MU = 1e6  # Its ε is 5e11. Past it the formula loses its digits, and there is nothing to promise.


def gdp_delta(mu: float, epsilon: float) -> float:
    """δ(ε) = Φ(μ/2 − ε/μ) − e^ε Φ(−μ/2 − ε/μ), in log space because e^ε overflows."""
    first = float(log_ndtr(mu / 2 - epsilon / mu))
    second = epsilon + float(log_ndtr(-mu / 2 - epsilon / mu))
    return -math.exp(first) * math.expm1(min(second - first, 0.0))


def _safe_edge(is_safe: Callable[[float], bool], safe: float, unsafe: float) -> float:
    """Bisect, and return the end that is on the safe side."""
    for _ in range(100):
        middle = (safe + unsafe) / 2
        safe, unsafe = (middle, unsafe) if is_safe(middle) else (safe, middle)
    return safe


def gdp_epsilon(mu: float, delta: float) -> float | None:
    """The least ε at which μ-GDP gives δ, or None if μ is too large to guarantee anything."""
    if mu > _LARGEST_MU:
        return None
    if gdp_delta(mu, 0.0) <= delta:
        return 0.0
    enough = mu * (mu / 2 + math.sqrt(2 * math.log(1 / delta)))  # The first term alone is under δ here.
    return _safe_edge(lambda epsilon: gdp_delta(mu, epsilon) <= delta, enough, 0.0)


def gdp_mu(epsilon: float, delta: float) -> float:
    """The largest μ that stays within (ε, δ)."""
    enough = delta  # δ(ε) ≤ δ(0) < μ.
    return _safe_edge(lambda mu: gdp_delta(mu, epsilon) <= delta, enough, _LARGEST_MU)

"""Numbers as readers see them. A bound is always rounded up, so that rounding never flatters it."""

import math


def _ceiling(value: float, decimals: int) -> float:
    return float(math.ceil(round(value * 10**decimals, 6)) / 10**decimals)


def estimate(value: float) -> str:
    return f"{value:.3f}"


def bound(value: float) -> str:
    return f"{_ceiling(value, 3):.3f}"


def per_hundred(value: float) -> str:
    """A cap, exactly."""
    return f"{100 * value:.6g}"


def percent(value: float) -> str:
    """An estimate."""
    return f"{100 * value:.1f}%".replace(".0%", "%")


def epsilon(value: float) -> str:
    return f"{_ceiling(value, 2):g}" if value < 100 else f"{math.ceil(value):,}"

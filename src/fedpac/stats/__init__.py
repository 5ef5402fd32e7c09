"""Confidence bounds and tests. Pure functions of numbers, with no torch."""

from fedpac.stats.betting import upper_bound

__all__ = ["upper_bound"]

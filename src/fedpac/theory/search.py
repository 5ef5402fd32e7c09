"""The best value of a statement's free constant."""

import math
from collections.abc import Callable

from fedpac.theory.magnitude import Magnitude

_STEPS = 32
_PASSES = 6


def least(cost: Callable[[float], Magnitude | None], low: float, high: float) -> float:
    """The point of [low, high] with the least cost, for a cost with one valley. None is an infinite cost.

    A grid that closes in, since the costs are infinite over whole stretches, where a bracketing search stalls.
    """

    def log_cost(point: float) -> float:
        found = cost(point)
        return math.inf if found is None else found.log

    for _ in range(_PASSES):
        start, width = math.log(low), math.log(high) - math.log(low)
        grid = [low, *(max(low, math.exp(start + width * step / _STEPS)) for step in range(1, _STEPS)), high]
        costs = [log_cost(point) for point in grid]
        best = costs.index(min(costs))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, _STEPS)]
    return grid[best]

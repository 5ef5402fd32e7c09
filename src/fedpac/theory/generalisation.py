"""Bounds on the paper's utility loss ε_u (Definition 5.1) through a cover of the records."""

import math
from typing import NamedTuple

from fedpac.theory.cover import is_enough, printed_count
from fedpac.theory.evaluation import Evaluation, evaluation, unknown, vacuous_if
from fedpac.theory.inputs import checked
from fedpac.theory.magnitude import Magnitude, magnitude


class Problem(NamedTuple):
    """The constants that all the statements of section 5 share."""

    lipschitz: float
    max_loss: float
    dimension: int
    diameter: float
    eta: float

    def spread(self, radius: Magnitude) -> Magnitude:
        """M sqrt(2N ln 2 + 2 ln(1/η)): the last term of Eq. 20, times √m."""
        count = printed_count(self.dimension, self.diameter, radius)
        return (count * (2 * math.log(2)) + -2 * math.log(self.eta)) ** 0.5 * self.max_loss

    def loss_bound(self, radius: float, delta_two: float, samples: int) -> Magnitude:
        """The right side of Eq. 20."""
        ball = magnitude(radius)
        return (ball + delta_two) * self.lipschitz + self.spread(ball) / math.sqrt(samples)

    def is_trivial(self, bound: Magnitude) -> bool:
        """Two means of losses in [0, M] never differ by more than M."""
        return bound >= magnitude(self.max_loss)

    def conditions(self, radius: Magnitude) -> dict[str, bool | None]:
        count = printed_count(self.dimension, self.diameter, radius)
        return {
            **unknown("independent_records", "lipschitz_loss", "loss_bounded"),
            "cover_suffices": is_enough(count, self.dimension, self.diameter, radius),
        }


@checked
def utility(
    *,
    lipschitz: float,
    radius: float,
    delta_two: float,
    max_loss: float,
    dimension: int,
    diameter: float,
    eta: float,
    samples: int,
) -> Evaluation:
    """Theorem 5.1, Eq. 20: ε_u ≤ Cλ + CΔ_two + M sqrt((2N ln 2 + 2 ln(1/η)) / m), with probability 1 − η."""
    problem = Problem(lipschitz, max_loss, dimension, diameter, eta)
    bound = problem.loss_bound(radius, delta_two, samples)
    conditions = {**problem.conditions(magnitude(radius)), "radius_above_distortion": radius > delta_two}
    status = vacuous_if(problem.is_trivial(bound))
    return evaluation("utility", bound.figure, status, conditions, terms={"probability": 1 - eta})


@checked
def encryption(
    *, lipschitz: float, radius: float, max_loss: float, dimension: int, diameter: float, eta: float, samples: int
) -> Evaluation:
    """Theorem 5.6, Eq. 26: Theorem 5.1 with Δ_two = 0, as Lemma 5.5 has it for homomorphic encryption."""
    problem = Problem(lipschitz, max_loss, dimension, diameter, eta)
    bound = problem.loss_bound(radius, 0, samples)
    conditions = {**problem.conditions(magnitude(radius)), "no_two_way_distortion": None}
    status = vacuous_if(problem.is_trivial(bound))
    return evaluation("encryption", bound.figure, status, conditions, terms={"probability": 1 - eta})

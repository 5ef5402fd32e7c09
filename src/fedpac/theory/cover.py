"""How many balls of a radius cover a set of a diameter."""

from fedpac.theory.evaluation import Evaluation, correction, evaluation, vacuous_if
from fedpac.theory.inputs import checked
from fedpac.theory.magnitude import Magnitude, magnitude


def printed_count(dimension: int, diameter: float, radius: Magnitude) -> Magnitude:
    """N = (2d)^(2D/λ² + 1), Lemma D.4."""
    return magnitude(2 * dimension) ** (magnitude(diameter) * 2 / radius**2 + 1)


def _sufficient_count(features: int, diameter: float, radius: Magnitude) -> Magnitude:
    return (magnitude(diameter) * 2 / radius + 1) ** features


def is_enough(count: Magnitude, features: int, diameter: float, radius: Magnitude) -> bool | None:
    """True where that many balls surely cover the set. Otherwise unknown, since the set may be thin."""
    return radius >= magnitude(diameter) or count >= _sufficient_count(features, diameter, radius) or None


@checked
def covering(*, dimension: int, diameter: float, radius: float, features: int | None = None) -> Evaluation:
    """Lemma D.4: N = (2d)^(2D/λ² + 1) balls of radius λ cover a set of diameter D.

    The corrected form is (1 + 2D/λ)^features. The lemma is false where N is under (D/2λ)^features, which a ball of
    diameter D needs by volume alone.
    """
    features = features or dimension
    ball = magnitude(radius)
    count, sufficient = printed_count(dimension, diameter, ball), _sufficient_count(features, diameter, ball)
    by_volume = (magnitude(diameter) / 2 / ball) ** features
    return evaluation(
        "covering",
        count.figure,
        vacuous_if(count.figure.value is None),
        {"holds_for_every_set": count >= by_volume and is_enough(count, features, diameter, ball)},
        corrected=correction(
            "(1 + 2 D / lambda)^features", sufficient.figure, vacuous_if(sufficient.figure.value is None), {}
        ),
        terms={"log10_needed_by_volume": by_volume.figure.log10},
    )

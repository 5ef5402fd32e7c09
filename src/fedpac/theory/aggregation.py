"""How the clients' distortions add up in one round."""

import math
from collections.abc import Sequence

from fedpac.errors import InputError
from fedpac.theory.evaluation import Evaluation, correction, evaluation
from fedpac.theory.inputs import checked
from fedpac.theory.magnitude import magnitude


@checked
def distortion(*, learning_rate: float, client_samples: Sequence[int], deltas: Sequence[Sequence[float]]) -> Evaluation:
    """Theorem 5.2, Eq. 21 and 22: Δ_two = Δ_up = ‖δ_k‖, if all clients add the same vector δ_k.

    Where they differ, the value is their mean norm. The corrected form is Eq. 106, rate × ‖Σ w_k δ_k‖, with w_k a
    client's share of the records.
    """
    sizes = sorted({len(vector) for vector in deltas})
    if len(sizes) > 1:
        raise InputError(f"deltas must all have one length, but one has {sizes[0]} numbers and one {sizes[-1]}.")
    # Scaling keeps the sums within float64.
    scale = max(abs(each) for vector in deltas for each in vector) or 1.0
    vectors = [[each / scale for each in vector] for vector in deltas]
    uplink = magnitude(math.fsum(math.hypot(*vector) for vector in vectors) / len(vectors)) * scale
    total = [
        math.fsum(count * each for count, each in zip(client_samples, column, strict=True))
        for column in zip(*vectors, strict=True)
    ]
    two_way = magnitude(math.hypot(*total)) / sum(client_samples) * scale * learning_rate
    return evaluation(
        "distortion",
        uplink.figure,
        "informative",
        {"same_distortion": all(vector == deltas[0] for vector in deltas)},
        corrected=correction("rate * ||sum of w_k delta_k||", two_way.figure, "informative", {}, relation="equal to"),
    )

"""From what a user names as the model to the network that computes it."""

import math

from fedpac.models.dense import DenseNetwork
from fedpac.models.layout import Shape
from fedpac.models.network import Network


def build_network(model: object, shape: Shape, classes: int, weights: object = None) -> Network:
    """`shape` is `Encoding.shape`."""
    return DenseNetwork.parse(model, math.prod(shape), classes)


def network_for(
    spec: str,
    fingerprint: str | None,
    model: object,
    shape: Shape,
    classes: int,
    weights: object = None,
    *,
    is_trained: bool = False,
) -> Network:
    """The network that a stored file names by `spec` and `fingerprint`. `model` is None unless the user gave one.

    With `is_trained`, `weights` is the state in a model file and not where training starts.
    """
    return build_network(spec, shape, classes)

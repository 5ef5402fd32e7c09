"""The shape of one record, where only the model is there to tell it."""

import math
from collections.abc import Iterator

import torch
from torch import nn

from fedpac.errors import InputError
from fedpac.models.layout import Shape
from fedpac.models.source import private_copy

_LONGEST_SIDE = 96


def _square_images(channels: int) -> Iterator[Shape]:
    return ((channels, side, side) for side in range(1, _LONGEST_SIDE + 1))


def _fits(module: nn.Module, shape: Shape) -> bool:
    try:
        out = module(torch.zeros(2, *shape, device="cpu"))
    except Exception:  # A user's forward may raise anything at a shape that it does not expect.
        return False
    return isinstance(out, torch.Tensor) and out.dim() == 2 and len(out) == 2


def infer_shape(model: nn.Module) -> Shape:
    """A first linear layer's width, or the smallest square image that a convolutional model of one size takes."""
    module = private_copy(model).eval()
    first = next((each for each in module.modules() if isinstance(each, nn.Linear | nn.Conv2d)), None)
    with torch.no_grad():
        if isinstance(first, nn.Linear) and _fits(module, (first.in_features,)):
            return (first.in_features,)
        if isinstance(first, nn.Conv2d):
            for shape in _square_images(first.in_channels):
                for form in (shape, (math.prod(shape),)):
                    if _fits(module, form):
                        if not _fits(module, (shape[0], 2 * shape[1] + 32, 2 * shape[2] + 32)):
                            return form
                        raise InputError("The model takes images of any size. Pass theirs, as in shape=(3, 32, 32).")
    raise InputError(
        "The model does not tell a record's shape. Pass auxiliary records, or shape=(3, 32, 32) or the like."
    )

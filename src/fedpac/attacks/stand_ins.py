"""Records to fit a prior on, where an attacker has too few of its own or none."""

import numpy as np
import torch
from numpy.typing import NDArray

from fedpac.attacks.pixels import Pixels
from fedpac.data.split import Records
from fedpac.seeds import Seed

FEWEST_RECORDS = 4  # In all. With fewer, the attacker does as if it had none.
_FEWEST = 2  # Of a class, for it to have a spread of its own.
_BORROWED = 16
_INVENTED = 64
_DEVIATION = 0.25  # Of the box's width.


def for_every_class(known: Records, classes: int) -> Records:
    """A class with too few records borrows some of all the others'."""
    lacking = np.flatnonzero(np.bincount(known.labels, minlength=classes) < _FEWEST)
    borrowed = known.features[:_BORROWED]
    return Records(
        np.concatenate([known.features, np.tile(borrowed, (len(lacking), 1))]),
        np.concatenate([known.labels, lacking.repeat(len(borrowed))]),
    )


def invented(features: int, classes: int, box: NDArray[np.float32] | None, pixels: Pixels | None) -> Records:
    """Smooth random images, or standard normal rows, in mirrored pairs around the box's middle."""
    half = max(_INVENTED // classes // 2, 1)
    draws = Seed(0).child("stand-ins").generator().standard_normal((half * classes, features), np.float32)
    draws = pixels.smoothed(torch.from_numpy(draws)).numpy() if pixels else draws
    draws = np.concatenate([draws, -draws])
    if box is not None:
        draws = (box.mean(0) + _DEVIATION * (box[1] - box[0]) * draws).clip(box[0], box[1])
    return Records(draws, np.arange(len(draws)) % classes)

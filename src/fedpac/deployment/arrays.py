"""Named arrays, which is how weights and uploads travel and are stored."""

import hashlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from fedpac.models.factors import Parameters

Arrays: TypeAlias = dict[str, NDArray[Any]]


def from_parameters(values: Parameters) -> Arrays:
    """Of one trial and one view."""
    return {f"block {number}": layer[0, 0].numpy() for number, layer in enumerate(values)}


def to_parameters(arrays: Arrays) -> Parameters:
    return tuple(torch.tensor(arrays[f"block {number}"])[None, None] for number in range(len(arrays)))


def upload_like(weights: Arrays) -> Arrays:
    """Zeros in the form of an upload. Whole numbers, such as BatchNorm's counter, take no noise and are never sent."""
    return {name: np.zeros(each.shape, np.float32) for name, each in sorted(weights.items()) if each.dtype.kind == "f"}


def misfit(arrays: Arrays, like: Arrays) -> str | None:
    """Why these cannot stand for arrays `like` those. It quotes no value."""
    if arrays.keys() != like.keys():
        return "it has other tensors than the model"
    for name, wanted in like.items():
        given = arrays[name]
        if given.shape != wanted.shape or given.dtype != wanted.dtype:
            return f"its {name!r} is {given.dtype} of shape {given.shape}, not {wanted.dtype} of shape {wanted.shape}"
        if given.dtype.kind not in "fiub":
            return f"its {name!r} is {given.dtype}, not real numbers"
        # As in the simulator, which counts a run as diverged once a square overflows.
        if not torch.from_numpy(given.astype(np.float64)).float().square().sum().isfinite():
            return f"its {name!r} holds NaN, infinity or a value too large to square"
    return None


def unusable(weights: Arrays) -> str | None:
    """Why these are no model's weights, whichever model it is."""
    return misfit(weights, weights) if upload_like(weights) else "it has no floating-point tensor"


def flatten(upload: Arrays) -> NDArray[np.float32]:
    return np.concatenate([upload[name].ravel() for name in sorted(upload)])


def stepped(weights: Arrays, mean: NDArray[np.float64], rate: float) -> Arrays:
    """Eq. 9, from the flat mean of the uploads. It is elementwise, so that every machine gets the same bits."""
    after, start = dict(weights), 0
    with np.errstate(over="ignore"):
        for name in upload_like(weights):
            before = weights[name]
            step = rate * mean[start : start + before.size].reshape(before.shape)
            after[name], start = np.asarray(before - step, dtype=before.dtype), start + before.size
    return after


def digest(arrays: Mapping[str, NDArray[Any]], *texts: str) -> str:
    hashed = hashlib.sha256(repr(texts).encode())
    for name, each in sorted(arrays.items()):
        hashed.update(repr((name, each.dtype.str, each.shape)).encode() + each.tobytes())
    return hashed.hexdigest()

"""Turn a built-in name or a pair of arrays into a `Dataset`."""

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedpac import checks
from fedpac.data.dataset import Dataset, Feature
from fedpac.errors import InputError

Source: TypeAlias = Dataset | str | tuple[ArrayLike, ArrayLike]

BUILT_IN = ("digits", "breast-cancer", "wine")
MOST_CLASSES = 100
_LARGEST_VALUE = 1e100  # Its square, summed over the records, still fits a float64.


def load(data: Source) -> Dataset:
    """Load `digits`, `breast-cancer` or `wine`, or wrap a pair `(x, y)`.

    `x` is a table of numbers [record, column], or grey images [record, height, width] with pixels in
    [0, 1]. `y` holds one class label per record.
    """
    if isinstance(data, Dataset):
        return data
    if isinstance(data, str):
        return _built_in(checks.choice("data", data, BUILT_IN))
    if isinstance(data, tuple) and len(data) == 2:
        return _from_arrays(*data)
    raise InputError(
        f"data must be one of {', '.join(BUILT_IN)}, or a pair (x, y) of arrays, not a {type(data).__name__}."
    )


def _built_in(name: str) -> Dataset:
    from sklearn import datasets  # Takes a second to import, which arrays need not pay.

    bunch = getattr(datasets, f"load_{name.replace('-', '_')}")()
    labels = bunch.target_names[bunch.target]
    if name == "digits":
        return replace(_from_arrays(bunch.images / 16, labels), name=name, public=True)
    columns = tuple(Feature(str(column)) for column in bunch.feature_names)
    return replace(_from_arrays(bunch.data, labels), name=name, columns=columns, public=True)


def _from_arrays(x: ArrayLike, y: ArrayLike) -> Dataset:
    values = _numbers(x)
    classes, labels = _classes(y, len(values))
    is_image = values.ndim == 3
    return Dataset(
        name="your data",
        features=values.reshape(len(values), -1),
        labels=labels,
        classes=classes,
        columns=() if is_image else tuple(Feature(f"column {index + 1}") for index in range(values.shape[1])),
        image_shape=(values.shape[1], values.shape[2]) if is_image else None,
    )


def _numbers(x: ArrayLike) -> NDArray[np.float64]:
    try:
        if np.iscomplexobj(x):
            raise TypeError("it is complex")
        values = np.array(x, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"x must be a rectangular array of real numbers: {error}") from None
    if values.ndim not in (2, 3) or values.size == 0:
        raise InputError(f"x must have shape [record, column] or [record, height, width], not {values.shape}.")
    bad = np.argwhere(~(np.abs(values) <= _LARGEST_VALUE))
    if len(bad):
        raise InputError(f"x{bad[0].tolist()} is {values[tuple(bad[0])]}. Fill in or drop such values.")
    if values.ndim == 3 and (values.min() < 0 or values.max() > 1):
        raise InputError(
            f"Pixels must lie in [0, 1], but x runs from {values.min():g} to {values.max():g}. Rescale it."
        )
    return values


def _classes(y: ArrayLike, records: int) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    try:
        given: NDArray[Any] = np.asarray(y)
        names, labels = np.unique(given, return_inverse=True)
    except (TypeError, ValueError):
        raise InputError("y must hold labels of one kind, with none missing.") from None
    if given.shape != (records,):
        raise InputError(f"y must hold one label for each of the {records} records, not shape {given.shape}.")
    if any(name != name for name in names):
        raise InputError("y holds NaN. Drop the records that have no label.")
    if not 2 <= len(names) <= MOST_CLASSES:
        raise InputError(
            f"y must have from 2 to {MOST_CLASSES} classes, not {len(names)}. "
            "FedPAC trains classifiers: put a continuous outcome into bands."
        )
    return tuple(str(name) for name in names), labels.astype(np.int64)

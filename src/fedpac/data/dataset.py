"""Labelled records as the user gave them, before any split or encoding."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Dataset:
    """What `fedpac.load` returns. Pass it to `plan`, `audit` or `train`."""

    name: str
    features: NDArray[np.float64] = field(repr=False)  # [record, column]
    labels: NDArray[np.int64] = field(repr=False)  # [record], indices into `classes`
    classes: tuple[str, ...]
    columns: tuple[str, ...] = field(repr=False)  # Empty for images.
    image_shape: tuple[int, int] | None = None
    public: bool = False  # Only published records may appear in a report unasked.

    def __len__(self) -> int:
        return len(self.labels)

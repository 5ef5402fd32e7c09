"""The one seeded split into auxiliary, pool and test records."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedpac.data.dataset import Dataset
from fedpac.data.encoding import Encoding
from fedpac.errors import InputError
from fedpac.seeds import Seed

AUXILIARY_SHARE = 0.2
POOL_SHARE = 0.5
TEST_SHARE = 0.3


@dataclass(frozen=True, eq=False)
class Records:
    """Encoded records, in the random order of the split."""

    features: NDArray[np.float32]  # [record, feature]
    labels: NDArray[np.int64]  # [record]

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True, eq=False)
class Development:
    """The records that tuning and attacks may use. The test part is not reachable from here."""

    auxiliary: Records
    pool: Records
    encoding: Encoding

    @property
    def classes(self) -> int:
        return len(self.encoding.classes)

    @property
    def width(self) -> int:
        return int(self.pool.features.shape[1])


def split(data: Dataset, seed: int, encoding: Encoding | None = None) -> tuple[Development, Records]:
    """Return the development records and the test part. The encoding is fitted unless a plan brings it."""
    order = Seed(seed).child("split").generator().permutation(len(data))
    cuts = [round(len(data) * AUXILIARY_SHARE), round(len(data) * (AUXILIARY_SHARE + POOL_SHARE))]
    parts = np.split(order, cuts)
    for name, part in zip(("auxiliary", "pool", "test"), parts, strict=True):
        missing = np.setdiff1d(np.arange(len(data.classes)), data.labels[part])
        if missing.size:
            raise InputError(
                f"Class {data.classes[missing[0]]!r} has {np.sum(data.labels == missing[0])} records, and the "
                f"random split left none for the {name} part. Bring more, or merge it with another class."
            )
    encoding = encoding or Encoding.fit(data, parts[0])
    features = encoding.apply(data)
    auxiliary, pool, test = (Records(features[part], data.labels[part]) for part in parts)
    return Development(auxiliary, pool, encoding), test

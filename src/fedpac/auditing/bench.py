"""What stays the same for every measurement in one job."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedpac.attacks.prior import Prior
from fedpac.data.split import Development
from fedpac.engine import Engine
from fedpac.sections import Metric


@dataclass(frozen=True, eq=False)
class Bench:
    """It holds no test record, so nothing that is tuned with it can have seen one."""

    engine: Engine
    data: Development
    metric: Metric
    alpha: float  # 1 − confidence
    may_attack: NDArray[np.bool_] | None = None  # [person] in the pool. None for all.
    folds: tuple["Bench", ...] = ()  # Where the prior comes from a site's own records, a trial uses one of these.

    @cached_property
    def prior(self) -> Prior:
        return Prior.fit(self.data.auxiliary, self.data.encoding.box(), self.engine.device)

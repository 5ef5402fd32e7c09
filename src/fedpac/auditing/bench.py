"""What stays the same for every measurement in one job."""

from dataclasses import dataclass
from functools import cached_property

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

    @cached_property
    def prior(self) -> Prior:
        encoding = self.data.encoding
        return Prior.fit(self.data.auxiliary, encoding.box(), encoding.one_hot(), self.engine.device)

"""What stays the same for every measurement in one job."""

from dataclasses import dataclass, field, fields

import numpy as np
from numpy.typing import NDArray

from fedpac.attacks.blind import BlindGuess
from fedpac.attacks.pixels import Pixels
from fedpac.attacks.prior import Prior
from fedpac.data.localise import as_at_site
from fedpac.data.split import Development
from fedpac.engine import Engine
from fedpac.engine.naming import Shared
from fedpac.sections import Metric


@dataclass(frozen=True, eq=False)
class Bench(Shared):
    """It holds no test record, so nothing that is tuned with it can have seen one."""

    engine: Engine
    data: Development
    metric: Metric
    alpha: float  # 1 − confidence
    may_attack: NDArray[np.bool_] | None = None  # [person] in the pool. None for all.
    folds: tuple["Bench", ...] = ()  # Where the prior comes from a site's own records, a trial uses one of these.
    _priors: dict[int | None, Prior] = field(default_factory=dict, init=False)
    _guesses: dict[tuple[int, str], BlindGuess] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[type["Bench"], tuple[object, ...]]:
        """A worker fits its own priors, which can be far larger than the records."""
        return Bench, tuple(getattr(self, each.name) for each in fields(self) if each.init)

    @property
    def prior(self) -> Prior:
        return self.prior_at(None)

    def prior_at(self, site: int | None) -> Prior:
        auxiliary, encoding = self.data.auxiliary, self.data.encoding
        site = None if auxiliary.sites is None else site
        if site not in self._priors:
            known = auxiliary if site is None else as_at_site(auxiliary, site, encoding)
            pixels = Pixels.of(encoding.image.shape) if encoding.image else None
            self._priors[site] = Prior.fit(known, encoding.box(), encoding.one_hot(), self.engine.device, pixels)
        return self._priors[site]

    def blind_at(self, site: int, kind: str) -> BlindGuess:
        if (site, kind) not in self._guesses:
            self._guesses[site, kind] = BlindGuess(self.prior_at(site), kind)
        return self._guesses[site, kind]

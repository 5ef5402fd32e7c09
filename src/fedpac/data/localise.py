"""The auxiliary records as they would look at one site. An attacker knows which site it attacks."""

import numpy as np
from numpy.typing import NDArray

from fedpac.data.encoding import Encoding
from fedpac.data.split import Records

_STANDARD_ERRORS = 3.0  # A smaller difference between a site and the rest may be luck.
_FEWEST_FOR_CONSTANT = 10


def _differing(own: NDArray[np.float32], rest: NDArray[np.float32]) -> NDArray[np.bool_]:
    """The features whose mean differs, from records less their class's mean."""
    spread = np.concatenate([own, rest]).std(0) * np.sqrt(1 / len(own) + 1 / len(rest))
    return np.asarray(np.abs(own.mean(0) - rest.mean(0)) > _STANDARD_ERRORS * spread + 1e-6)


def as_at_site(auxiliary: Records, site: int, encoding: Encoding) -> Records:
    """The site's own records, then the other sites', which a site's few would be too thin a prior without.

    Where the site differs, a borrowed record takes the column's value from one of the site's own, of its class if
    there is one. A borrowed image is shifted.
    """
    if auxiliary.sites is None or not 0 < (is_own := auxiliary.sites == site).sum() < len(auxiliary):
        return auxiliary
    own, rest = auxiliary.select(is_own), auxiliary.select(~is_own)
    means = np.stack([auxiliary.features[auxiliary.labels == label].mean(0) for label in range(len(encoding.classes))])
    ours, theirs = (each.features - means[each.labels] for each in (own, rest))
    differs, borrowed = _differing(ours, theirs), rest.features.copy()
    if (box := encoding.box()) is not None:
        borrowed = np.clip(borrowed + differs * (ours.mean(0) - theirs.mean(0)), box[0], box[1])
    for label in np.unique(rest.labels):
        rows, alike = np.flatnonzero(rest.labels == label), np.flatnonzero(own.labels == label)
        donors = own.features[np.resize(alike if len(alike) else np.arange(len(own)), len(rows))]
        for _, span in encoding.spans():
            is_constant = len(own) >= _FEWEST_FOR_CONSTANT and not np.ptp(own.features[:, span], axis=0).any()
            # A value that is merely common, like a rare flag's zero, is constant among a few records anywhere.
            is_unusual = is_constant and (rest.features[:, span] == own.features[0, span]).all(1).mean() < 0.5
            if differs[span].any() or is_unusual:
                borrowed[rows, span] = donors[:, span]
    return Records(np.concatenate([own.features, borrowed]), np.concatenate([own.labels, rest.labels]))

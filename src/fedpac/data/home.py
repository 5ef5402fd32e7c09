"""One site by itself: the very records that it will train on, and stand-ins for what it does not have."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fedpac.data.dataset import Dataset
from fedpac.data.encoding import Encoding
from fedpac.data.split import Development, Indices, Records, people_of, take, with_every_class
from fedpac.errors import InputError

FOLDS = 4


@dataclass(frozen=True, eq=False)
class Fold:
    """The site is the first of `data`'s. The others hold the attacker's auxiliary records, repeated to their counts."""

    data: Development
    may_attack: NDArray[np.bool_]  # [person] in the pool


@dataclass(frozen=True, eq=False)
class Home:
    folds: tuple[Fold, ...]  # Several where the prior must come from the training records themselves.
    stand_in: str  # Where the prior and the peers' records came from, in words.


def training_people(data: Dataset, count: int, seed: int, rows: int) -> tuple[Indices, Indices]:
    """Those that a site trains on, which depend on its file and the plan alone, and those that it has to spare."""
    people = people_of(data, seed, rows)
    people = np.pad(people, ((0, 0), (0, rows - people.shape[1])), constant_values=-1)
    return people[:count], people[count:]


def _federation(own: Records, known: Records, peers: Sequence[int], name: str, encoding: Encoding) -> Development:
    borrowed = np.arange(sum(peers)) % len(known)
    alone = np.full((len(borrowed), own.rows.shape[1]), -1)
    alone[:, 0] = len(own) + np.arange(len(borrowed))
    pool = Records(
        np.concatenate([own.features, known.features[borrowed]]),
        np.concatenate([own.labels, known.labels[borrowed]]),
        np.repeat(np.arange(1 + len(peers)), [len(own), *peers]),
        None if own.people is None else np.concatenate([own.people, alone]),
    )
    auxiliary = with_every_class(Records(known.features, known.labels), len(encoding.classes))
    return Development(auxiliary, pool, encoding, (name, *(f"stand-in {number + 1}" for number in range(len(peers)))))


def at_home(
    data: Dataset,
    name: str,
    people: tuple[Indices, Indices],
    peers: Sequence[int],
    encoding: Encoding,
    public: Dataset | None,
) -> Home:
    """`people` are those of `training_people`, and `peers` the other sites' counts.

    A record must never be in the prior of the attack on it. Without other records, each fold is therefore attacked
    with the rest as its prior, which the informed attacker knows anyway.
    """
    (chosen, spare), features = people, encoding.apply(data)
    own = take(features, replace(data, sites=None), chosen)

    def fold(known: Records, attacked: NDArray[np.bool_]) -> Fold:
        return Fold(_federation(own, known, peers, name, encoding), np.pad(attacked, (0, sum(peers))))

    everyone = np.ones(len(chosen), dtype=np.bool_)
    if public:
        known = take(encoding.apply(public), public, people_of(public, 0))
        return Home((fold(known, everyone),), f"the records of {public.name}")
    if len(spare) >= len(chosen):
        return Home((fold(take(features, data, spare), everyone),), "the records that this site does not train on")
    if len(chosen) == 1:
        raise InputError("One person alone leaves the attacker no similar records. Give public ones with --auxiliary.")
    count, turns = min(FOLDS, len(chosen)), own.person_classes.argsort(kind="stable").argsort()
    folds = (turns % count == number for number in range(count))
    return Home(
        tuple(fold(take(features, data, np.concatenate([chosen[~each], spare])), each) for each in folds),
        f"this site's own records, less the 1 in {count} that a trial attacked",
    )

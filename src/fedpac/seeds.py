"""Named random streams, so that no two stages or trials share randomness by accident."""

import hashlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Seed:
    """A user's seed and a path of names under it. Different paths give independent streams."""

    root: int
    path: tuple[str | int, ...] = ()

    def child(self, *names: str | int) -> "Seed":
        return Seed(self.root, self.path + names)

    def generator(self) -> np.random.Generator:
        digest = hashlib.sha256(repr((self.root, self.path)).encode()).digest()
        return np.random.Generator(np.random.PCG64(int.from_bytes(digest)))

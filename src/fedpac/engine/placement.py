"""Where a job's chunks run."""

import os
from concurrent.futures import Executor
from dataclasses import dataclass

from fedpac import checks
from fedpac.engine.cluster import Cluster
from fedpac.engine.pools import Borrowed, Pool, Processes
from fedpac.errors import InputError

_MOST_WORKERS = 4096
_MOST_PER_CORE = 4


@dataclass(frozen=True)
class Placement:
    """`workers` alone starts local processes. With a cluster or an executor, it is how many chunks go out at once."""

    workers: int | None = None
    cluster: str | None = None
    executor: Executor | None = None

    def __post_init__(self) -> None:
        if self.cluster is not None and not (isinstance(self.cluster, str) and self.cluster.strip()):
            raise InputError(
                f"cluster must be a Dask scheduler's address, such as tcp://HOST:8786, not {self.cluster!r}."
            )
        if self.executor is not None and not isinstance(self.executor, Executor):
            raise InputError(f"executor must be a concurrent.futures.Executor, not {self.executor!r}.")
        if self.cluster and self.executor:
            raise InputError("Give a cluster or an executor, not both.")
        if self.workers is not None:
            is_local = not (self.cluster or self.executor)
            checks.whole("workers", self.workers, 1, _MOST_PER_CORE * _cores() if is_local else _MOST_WORKERS)

    @property
    def is_elsewhere(self) -> bool:
        return bool(self.workers or self.cluster or self.executor)

    def open(self) -> Pool | None:
        if self.cluster:
            return Cluster(self.cluster.strip(), self.workers)
        if self.executor:
            return Borrowed(self.executor, self.workers or getattr(self.executor, "_max_workers", None) or _cores())
        return Processes(self.workers) if self.workers else None


def _cores() -> int:
    return os.cpu_count() or 1


HERE = Placement()

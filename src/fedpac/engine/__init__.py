"""Runs chunks of trials: on every core, on a GPU, or in other processes, and never one that is already finished.

A chunk is a pure function of its arguments. On a CPU each core takes whole chunks, because
the tensors are too small for torch to gain much from splitting one operation.
"""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar, cast

import torch

from fedpac.engine.naming import SOFTWARE, Incidental, Names, require_portable
from fedpac.engine.outcomes import from_bytes, to_bytes
from fedpac.engine.parcels import Packer
from fedpac.engine.placement import HERE, Placement
from fedpac.engine.pools import Pool
from fedpac.engine.store import Store
from fedpac.engine.threads import Threads
from fedpac.engine.worker import prepare_memory
from fedpac.errors import FedPACError, InputError, TooLargeError, is_out_of_memory
from fedpac.progress import Progress

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")
Numbers = TypeVar("Numbers", bound=Sequence[int])

_CPU_CHUNK_BYTES = 64 * 2**20
_GPU_MEMORY_SHARE = 0.25
_LEAST_SHARED_FLOATS = 750_000  # Under this, threads lose more time to Python's lock than they gain.
_SMALLER = "Use a smaller model, or fewer rounds, samples or features."


def resolve_device(name: object) -> torch.device:
    if not isinstance(name, str) or not re.fullmatch("auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise InputError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name!r}, but torch finds {torch.cuda.device_count()} GPUs. Use 'cpu'.")
    return device


def _memory_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # Windows does not say.
        return math.inf


@dataclass(frozen=True)
class Engine(Incidental):
    """Of all this, a chunk may use only the device."""

    device: torch.device
    workers: int = 1  # How many chunks run at once. No result may depend on it.
    progress: Progress = field(default_factory=Progress)
    _threads: Threads = field(default_factory=lambda: Threads(1))
    _pool: Pool | None = None
    _store: Store | None = None
    _packer: Packer = field(default_factory=lambda: Packer(Names()))

    def __reduce__(self) -> tuple[type["Engine"], tuple[torch.device]]:
        return Engine, (self.device,)

    def require_memory(self, floats: int, *, per_process: bool = False) -> None:
        """Refuse a job whose smallest chunks, one trial for each worker, cannot fit. Threads share what is
        `per_process`. Other machines are taken to be like this one, with one worker each."""
        copies = self.workers if (self._pool.is_local if self._pool else not per_process) else 1
        needed, memory = 4 * floats * copies, _memory_bytes(self.device)
        if needed > memory:
            raise TooLargeError(
                f"This job needs about {needed / 2**30:,.0f} GB, and the {self.device.type} has "
                f"{memory / 2**30:,.0f} GB. {_SMALLER}"
            )

    def chunks(self, trials: Numbers, floats_per_trial: int) -> list[Numbers]:
        """Cut the trials into even chunks that fit the memory budget, and on a CPU into pairs where that pays.

        The cuts never depend on the workers. They change the rounding, on which a search can take another turn.
        """
        self.require_memory(floats_per_trial)
        on_gpu = self.device.type == "cuda"
        budget = _GPU_MEMORY_SHARE * _memory_bytes(self.device) if on_gpu else _CPU_CHUNK_BYTES
        largest = max(1, int(budget // (4 * floats_per_trial)))
        step = 1 if on_gpu or len(trials) * floats_per_trial < 2 * _LEAST_SHARED_FLOATS else 2
        count = min(len(trials), step * math.ceil(len(trials) / (largest * step)))
        edges = [index * len(trials) // count for index in range(count + 1)]
        return [cast(Numbers, trials[start:stop]) for start, stop in pairwise(edges)]

    def map(
        self, work: Callable[[Job], Outcome], jobs: Sequence[Job], floats: float = math.inf, *, keep: bool = True
    ) -> Iterator[Outcome]:
        """Results come in the order of the jobs, never of completion, which would void the bounds.

        `work` is a module's function, or a `partial` of one, that depends on its arguments alone and returns data.
        An outcome is kept on disk until the job ends: pass `keep=False` if it holds records or reconstructions.
        `floats` is a job's size. In threads, small ones take turns.
        """
        require_portable(work)
        names = self._packer.names
        shared, runs = names.of((SOFTWARE, self.device.type, work)), []
        for job in jobs:
            name = names.of((shared, job))
            run = (
                partial(self._pool.run, self._packer.pack((work, job)))
                if self._pool
                else partial(self._compute_bytes, work, job)
            )
            runs.append(partial(self._unless_kept, name.digest if keep and name.is_lasting else None, run))
        return self._in_order(runs, math.inf if self._pool else floats)

    def map_here(self, work: Callable[[Job], Outcome], jobs: Sequence[Job]) -> Iterator[Outcome]:
        """Any function, in this process, with nothing kept."""
        return self._in_order([partial(self._compute, work, job) for job in jobs], math.inf)

    def map_trials(
        self, work: Callable[[Numbers], Outcome], trials: Numbers, floats_per_trial: int, *, keep: bool = True
    ) -> list[Outcome]:
        """Work through the trials in chunks, as `map` does, and report each as it is done."""
        chunks, outcomes = self.chunks(trials, floats_per_trial), []
        for chunk, outcome in zip(chunks, self.map(work, chunks, keep=keep), strict=True):
            outcomes.append(outcome)
            self.progress.advance(len(chunk))
        return outcomes

    def _in_order(self, runs: Sequence[Callable[[], Outcome]], floats: float) -> Iterator[Outcome]:
        if floats < _LEAST_SHARED_FLOATS:
            return (self._threads.submit(run).result() for run in runs)
        return self._threads.map(lambda run: run(), runs)

    def _compute(self, work: Callable[[Job], Outcome], job: Job) -> Outcome:
        with self._threads.stoppable():
            return _without_autograd(work, job)

    def _compute_bytes(self, work: Callable[[Job], object], job: Job) -> bytes:
        return to_bytes(self._compute(work, job))

    def _unless_kept(self, name: str | None, run: Callable[[], bytes]) -> Any:
        """Every outcome passes through bytes, so it is the same whether computed here, sent or read back."""
        if not (name and self._store):
            return from_bytes(run(), self.device)
        if (outcome := self._store.get(name)) is None:
            self._store.put(name, outcome := run())
        return from_bytes(outcome, self.device)


def _without_autograd(work: Callable[[Job], Outcome], job: Job) -> Outcome:
    with torch.inference_mode():
        return work(job)


@contextmanager
def start_engine(
    device: str = "auto", progress: Progress | None = None, placement: Placement = HERE, store: Store | None = None
) -> Iterator[Engine]:
    """Unless placed elsewhere, use as many cores as torch would. Leave torch's thread count as it was."""
    chosen = resolve_device("cpu" if placement.is_elsewhere and device == "auto" else device)
    if placement.is_elsewhere and chosen.type != "cpu":
        raise InputError(f"Workers compute on their CPUs. Leave out device {device!r}, or the workers.")
    prepare_memory()
    with ExitStack() as ending:
        ending.callback(torch.set_num_threads, cores := torch.get_num_threads())
        pool = placement.open()
        workers = pool.size if pool else cores if chosen.type == "cpu" else 1
        threads = Threads(workers)
        for step in (pool.close, threads.stop, pool.stop) if pool else (threads.stop,):  # They run last to first.
            ending.callback(step)
        try:
            yield Engine(chosen, workers, progress or Progress(), threads, pool, store)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise FedPACError(f"The {chosen.type} ran out of memory. {_SMALLER}") from None

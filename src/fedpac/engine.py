"""Runs chunks of trials on every core, or on a GPU.

A chunk is a pure function of its setting and seed. On a CPU each core takes whole chunks, because
the tensors are too small for torch to gain much from splitting one operation.
"""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch

from fedpac.errors import FedPACError, InputError, TooLargeError
from fedpac.progress import Progress

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

_CPU_CHUNK_BYTES = 64 * 2**20
_GPU_MEMORY_SHARE = 0.25
_LEAST_SHARED_FLOATS = 750_000  # Under this, workers lose more time to Python's lock than they gain.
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
class Engine:
    device: torch.device
    workers: int
    progress: Progress
    _executor: Executor

    def require_memory(self, floats_per_trial: int) -> None:
        """Refuse a job whose smallest chunks, one trial for each worker, cannot fit."""
        needed, memory = 4 * floats_per_trial * self.workers, _memory_bytes(self.device)
        if needed > memory:
            raise TooLargeError(
                f"This job needs about {needed / 2**30:,.0f} GB, and the {self.device.type} has "
                f"{memory / 2**30:,.0f} GB. {_SMALLER}"
            )

    def chunks(self, trials: range, floats_per_trial: int) -> list[range]:
        """Cut the trials into even chunks that fit the memory budget, and keep as many workers busy as pays."""
        self.require_memory(floats_per_trial)
        on_gpu = self.device.type == "cuda"
        budget = _GPU_MEMORY_SHARE * _memory_bytes(self.device) if on_gpu else _CPU_CHUNK_BYTES
        largest = max(1, int(budget // (4 * floats_per_trial)))
        workers = min(self.workers, max(1, len(trials) * floats_per_trial // _LEAST_SHARED_FLOATS))
        count = min(len(trials), workers * math.ceil(len(trials) / (largest * workers)))
        edges = [index * len(trials) // count for index in range(count + 1)]
        return [trials[start:stop] for start, stop in pairwise(edges)]

    def map(self, work: Callable[[Job], Outcome], jobs: Sequence[Job], floats: float = math.inf) -> Iterator[Outcome]:
        """Results come in the order of the jobs, never of completion, which would void the bounds.

        `floats` is a job's size. Small ones take turns.
        """
        run = partial(_without_autograd, work)
        if floats < _LEAST_SHARED_FLOATS:
            return (self._executor.submit(run, job).result() for job in jobs)
        return self._executor.map(run, jobs)

    def map_trials(self, work: Callable[[range], Outcome], trials: range, floats_per_trial: int) -> list[Outcome]:
        """Work through the trials in chunks, and report each as it is done."""
        chunks, outcomes = self.chunks(trials, floats_per_trial), []
        for chunk, outcome in zip(chunks, self.map(work, chunks), strict=True):
            outcomes.append(outcome)
            self.progress.advance(len(chunk))
        return outcomes


def _without_autograd(work: Callable[[Job], Outcome], job: Job) -> Outcome:
    with torch.inference_mode():
        return work(job)


def _prepare_worker() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Confident records make denormal errors, which are slow on many CPUs.


@contextmanager
def start_engine(device: str = "auto", progress: Progress | None = None) -> Iterator[Engine]:
    """Use as many cores as torch would, and leave torch's thread count as it was."""
    chosen, threads = resolve_device(device), torch.get_num_threads()
    workers = threads if chosen.type == "cpu" else 1
    # glibc hands freed memory back to the system, to fault it in again a step later, until it has seen a
    # block this large come and go. The block is never touched, so it costs nothing elsewhere.
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
    executor = ThreadPoolExecutor(workers, "fedpac", _prepare_worker)
    try:
        yield Engine(chosen, workers, progress or Progress(), executor)
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch reports it as a plain RuntimeError.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise FedPACError(f"The {chosen.type} ran out of memory. {_SMALLER}") from None
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)

"""What runs in a worker, be it a local process, a Dask worker or one of a user's executor."""

import os
import pickle
import queue
import secrets
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from fedpac.engine.naming import SOFTWARE
from fedpac.engine.outcomes import to_bytes
from fedpac.engine.parcels import unpack
from fedpac.errors import FedPACError

IDLE_SECONDS = 600  # After that long without a chunk, a worker drops a job's records. Its sender may have been killed.
_TOKEN = secrets.token_hex(8)


@dataclass(frozen=True)
class Missing:
    """The answer of a worker that lacks these parcels."""

    names: tuple[str, ...]
    worker: str


@dataclass
class _Shelf:
    opened: dict[str, object] = field(default_factory=dict)
    used: float = field(default_factory=time.monotonic)


_shelves: dict[str, _Shelf] = {}
_lock = threading.Lock()


def prepare_thread() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Confident records make denormal errors, which are slow on many CPUs.


def prepare_memory() -> None:
    # glibc hands freed memory back to the system, to fault it in again a step later, until it has seen a
    # block this large come and go. The block is never touched, so it costs nothing elsewhere.
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def forget(job: str) -> None:
    _shelves.pop(job, None)


def _forget_when_idle(job: str) -> None:
    while job in _shelves and time.monotonic() - _shelves.get(job, _Shelf()).used < IDLE_SECONDS:
        time.sleep(IDLE_SECONDS / 10)
    forget(job)


def _shelf(job: str) -> _Shelf:
    if not (shelf := _shelves.get(job)):
        shelf = _shelves[job] = _Shelf()
        prepare_memory()
        threading.Thread(target=_forget_when_idle, args=(job,), daemon=True).start()
    shelf.used = time.monotonic()
    return shelf


def _opened(content: bytes, shelf: _Shelf) -> object:
    try:
        return unpack(content, shelf.opened)
    except (ImportError, AttributeError) as error:
        raise FedPACError(
            f"A worker cannot load your model or protection: {error}. Install what it imports on every worker."
        ) from None


def run_chunk(
    software: str, job: str, call: bytes, needed: Sequence[str], parcels: Mapping[str, bytes]
) -> bytes | Missing:
    if software != SOFTWARE:
        raise FedPACError(f"A worker has {SOFTWARE}, and this machine has {software}. Install the same on both.")
    with _lock:
        shelf = _shelf(job)
        if missing := tuple(name for name in needed if name not in shelf.opened and name not in parcels):
            return Missing(missing, f"{_TOKEN}-{os.getpid()}")  # Forked workers share the token.
        for name in needed:
            if name not in shelf.opened:
                shelf.opened[name] = _opened(parcels[name], shelf)
    work, chunk = cast(tuple[Any, object], _opened(call, shelf))
    threads = torch.get_num_threads()
    prepare_thread()
    try:
        with torch.inference_mode():
            return to_bytes(work(chunk))
    finally:  # The worker may have other work than FedPAC's.
        shelf.used = time.monotonic()
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def _portable(error: Exception) -> Exception:
    try:
        copy = cast(Exception, pickle.loads(pickle.dumps(error)))
    except Exception:
        copy = RuntimeError(repr(error))
    if not isinstance(error, FedPACError):
        copy.add_note("In a worker:\n" + "".join(traceback.format_exception(error)))
    return copy


def serve(answers_descriptor: int) -> None:
    """A local process answers the requests on its stdin, and ends the moment that closes, even in mid-chunk."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    with os.fdopen(answers_descriptor, "wb") as answers:
        while True:
            try:
                answer: object = run_chunk(*requests.get())
            except Exception as error:
                answer = _portable(error)
            try:
                pickle.dump(answer, answers)
                answers.flush()
            except BrokenPipeError:
                os._exit(0)

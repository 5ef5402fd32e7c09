"""Other processes that take chunks: FedPAC's own on this machine, or those of a user's executor."""

import os
import pickle
import queue
import secrets
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, wait
from contextlib import suppress
from typing import TypeVar

from fedpac.engine.naming import SOFTWARE
from fedpac.engine.parcels import Task
from fedpac.engine.worker import Missing, run_chunk
from fedpac.errors import FedPACError

Answer = TypeVar("Answer")

_ATTEMPTS = 3  # A chunk that ends this many workers is itself the cause.
_POLL_SECONDS = 0.2
# It never imports the user's script, which therefore needs no __main__ guard. Whatever it prints goes to stderr.
_WORKER = "import os; out = os.dup(1); os.dup2(2, 1); from fedpac.engine.worker import serve; serve(out)"


class Pool(ABC):
    """`run` blocks until its chunk is done, and up to `size` threads call it at once."""

    is_local = False

    def __init__(self, size: int) -> None:
        self.size = size
        self.job = secrets.token_hex(8)
        self.stopped = threading.Event()

    @abstractmethod
    def run(self, task: Task) -> bytes: ...

    def stop(self) -> None:
        """Make every `run` end soon."""
        self.stopped.set()

    def close(self) -> None:  # noqa: B027
        """No `run` is left."""

    def request(self, task: Task, enclosed: Iterable[str]) -> tuple[str, str, bytes, list[str], dict[str, bytes]]:
        return SOFTWARE, self.job, task.call, list(task.parcels), {name: task.parcels[name] for name in enclosed}

    def result(self, future: Future[Answer]) -> Answer:
        while not future.done():
            if self.stopped.is_set():
                future.cancel()
                raise CancelledError
            wait([future], _POLL_SECONDS)
        return future.result()


class Processes(Pool):
    """A process that dies is replaced, and its chunk alone is run again."""

    is_local = True

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._started: list[subprocess.Popen[bytes]] = []
        self._idle: queue.LifoQueue[subprocess.Popen[bytes]] = queue.LifoQueue()
        self._lock = threading.Lock()
        try:
            for _ in range(size):
                self._idle.put(self._start())
        except BaseException:
            self.stop()
            self.close()
            raise

    def _start(self) -> subprocess.Popen[bytes]:
        settings = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        settings["PYTHONPATH"] = os.pathsep.join(os.fspath(each) or os.curdir for each in sys.path)
        with self._lock:
            if self.stopped.is_set():
                raise CancelledError
            try:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _WORKER],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | settings,
                    start_new_session=True,  # Ctrl-C is for this process to answer.
                )
            except OSError as error:
                raise FedPACError(f"Cannot start a worker process: {error.strerror}. Use fewer workers.") from None
            self._started.append(process)
        return process

    def _converse(self, process: subprocess.Popen[bytes], task: Task) -> bytes | Exception:
        assert process.stdin and process.stdout
        answer: bytes | Exception | Missing = Missing((), "")
        while isinstance(answer, Missing):
            pickle.dump(self.request(task, answer.names), process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        return answer

    def run(self, task: Task) -> bytes:
        process = self._idle.get()
        try:
            for _ in range(_ATTEMPTS):
                try:
                    answer = self._converse(process, task)
                except (EOFError, OSError, pickle.UnpicklingError):
                    process.kill()
                    status, process = process.wait(), self._start()
                    continue
                if isinstance(answer, Exception):
                    raise answer
                return answer
        finally:
            self._idle.put(process)
        raise FedPACError(
            f"{_ATTEMPTS} worker processes in a row died on one chunk, the last with status {status}. "
            "If memory ran out, use fewer workers."
        )

    def stop(self) -> None:
        with self._lock:
            super().stop()
            for process in self._started:
                process.kill()

    def close(self) -> None:
        for process in self._started:
            with suppress(OSError):  # It closes the pipes and waits.
                process.__exit__(None, None, None)


class Borrowed(Pool):
    """A user's executor, which stays open afterwards."""

    def __init__(self, executor: Executor, size: int) -> None:
        super().__init__(size)
        self._executor = executor

    def _ask(self, task: Task, enclosed: Iterable[str]) -> bytes | Missing:
        try:
            try:
                future = self._executor.submit(run_chunk, *self.request(task, enclosed))
            except RuntimeError as error:  # It has been shut down.
                raise BrokenExecutor(error) from None
            return self.result(future)
        except (BrokenExecutor, CancelledError) as error:
            reason = str(error).rstrip(".") or "it cancelled a chunk"
            raise FedPACError(f"The executor has stopped working: {reason}. Pass a new one.") from None

    def run(self, task: Task) -> bytes:
        """An executor cannot address a worker. So parcels are enclosed only once the same worker has asked twice,
        which shows that no worker that has them is free."""
        asked: set[str] = set()
        enclosed: frozenset[str] = frozenset()
        while isinstance(answer := self._ask(task, enclosed), Missing):
            if answer.worker in asked or len(asked) >= self.size:
                enclosed = enclosed.union(answer.names)
            asked.add(answer.worker)
        return answer

"""A Dask cluster as a pool. Its workers need FedPAC, and its scheduler does not."""

import logging
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from fedpac.engine.parcels import Task
from fedpac.engine.pools import Pool
from fedpac.engine.worker import Missing, forget, run_chunk
from fedpac.errors import FedPACError, InputError

_WAIT_SECONDS = 120  # For a cluster's first worker.


def _relay() -> Callable[..., tuple[object, str]]:
    def relay(call: bytes, names: list[str], *parcels: bytes) -> tuple[object, str]:
        """A nested function travels by value, so the scheduler has nothing to import."""
        from distributed import get_worker

        function, arguments = pickle.loads(call)
        return function(*arguments, dict(zip(names, parcels, strict=True))), get_worker().address

    return relay


class Cluster(Pool):
    """Each parcel leaves this machine once. The scheduler holds it, so that it outlives any worker."""

    def __init__(self, address: str, size: int | None) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError(
                "A cluster needs the extra fedpac[dask]. In FedPAC's folder, run: pip install '.[dask]'"
                "\nWithout that folder: pip install 'dask[distributed]>=2025.1'"
            ) from None
        self._address, self._lock, self._relay = address, threading.Lock(), _relay()
        self._uploaded: dict[str, object] = {}
        try:
            self._client: Any = distributed.Client(address, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"Cannot reach a Dask scheduler at {address!r}: {str(error).rstrip('.')}. "
                "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
            ) from None
        try:
            self._client.wait_for_workers(1, timeout=_WAIT_SECONDS)
            super().__init__(size or sum(self._client.nthreads().values()) or 1)
        except BaseException as error:
            self._client.close()
            if isinstance(error, TimeoutError):
                raise FedPACError(f"The cluster at {address!r} has no worker. Start some with `dask worker`.") from None
            raise

    def _upload(self, name: str, content: bytes) -> object:
        import dask

        with self._lock, dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
            if name not in self._uploaded:
                self._uploaded[name] = self._client.submit(bytes, content, key=f"fedpac-{self.job}-{name}")
            return self._uploaded[name]

    def _ask(self, task: Task, enclosed: list[str], worker: str | None) -> tuple[bytes | Missing, str]:
        call = pickle.dumps((run_chunk, self.request(task, ())[:-1]))
        parcels = [self._upload(name, task.parcels[name]) for name in enclosed]
        place = {"workers": [worker], "allow_other_workers": True} if worker else {}
        executor = self._client.get_executor(pure=False, **place)
        answer: tuple[bytes | Missing, str] = self.result(executor.submit(self._relay, call, enclosed, *parcels))
        return answer

    def run(self, task: Task) -> bytes:
        from distributed import KilledWorker

        enclosed: list[str] = []
        try:
            answer, worker = self._ask(task, enclosed, None)
            while isinstance(answer, Missing):
                enclosed = [*enclosed, *answer.names]
                answer, worker = self._ask(task, enclosed, worker)
        except ImportError as error:
            raise FedPACError(f"A worker of the cluster lacks FedPAC: {error}. Install it on every worker.") from None
        except KilledWorker:
            raise FedPACError("Several of the cluster's workers died on one chunk. Give each more memory.") from None
        except Exception as error:
            if isinstance(error, CancelledError) or self._client.status != "running":
                raise FedPACError(f"The connection to the cluster at {self._address!r} was lost.") from None
            raise
        return answer

    def close(self) -> None:
        """Take the records off the workers. Those that cannot be reached drop them by themselves later."""
        if self._client.status == "running":
            with suppress(Exception):
                self._client.run(forget, self.job, on_error="ignore", callback_timeout=5)
        logger = logging.getLogger("distributed.client")  # It logs a traceback if closed while it reconnects.
        was_disabled, logger.disabled = logger.disabled, True
        try:
            self._client.close()
        finally:
            logger.disabled = was_disabled

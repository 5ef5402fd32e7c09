"""The engine's threads, which can be stopped in mid-chunk so that Ctrl-C need not wait for one."""

import ctypes
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from fedpac.engine.worker import prepare_thread


class _Stopped(BaseException):
    pass


class Threads(ThreadPoolExecutor):
    def __init__(self, count: int) -> None:
        super().__init__(count, "fedpac", prepare_thread)
        self._computing: set[int] = set()
        self._guard = threading.Lock()
        self._is_stopped = False

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """For pure computation alone, which leaves nothing half done."""
        try:
            with self._guard:
                if self._is_stopped:
                    raise _Stopped
                self._computing.add(threading.get_ident())
            yield
        finally:
            with self._guard:
                self._computing.discard(threading.get_ident())

    def stop(self) -> None:
        self.shutdown(wait=False, cancel_futures=True)
        with self._guard:
            self._is_stopped = True
            for thread in self._computing:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Stopped))
        self.shutdown()

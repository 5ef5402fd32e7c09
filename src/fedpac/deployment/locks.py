"""One process at a time in a site's or the server's folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedpac.errors import FedPACError


@contextmanager
def locked(path: Path, seconds: float, busy: str) -> Iterator[None]:
    """Wait that long for the lock, and then fail with the words `busy`. A killed process's lock is freed."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, timeout=seconds))
        except Timeout:
            raise FedPACError(busy) from None
        except OSError as error:
            raise FedPACError(f"Cannot write to {str(path.parent)!r}: {error.strerror}.") from None
        yield

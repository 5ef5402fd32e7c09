"""Learn-then-Test with a fixed sequence."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Candidate = TypeVar("Candidate")


def fixed_sequence(candidates: Iterable[Candidate], passes: Callable[[Candidate], bool]) -> list[Candidate]:
    """Test in the given order, stop at the first failure, and return those that passed.

    If the order was fixed before the evidence was drawn and each test has level α, a bad candidate is
    returned with probability at most α: the first bad one in the list must pass for that to happen.
    The tests may share their evidence.
    """
    passed = []
    for candidate in candidates:
        if not passes(candidate):
            break
        passed.append(candidate)
    return passed

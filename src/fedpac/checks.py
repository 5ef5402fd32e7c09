"""Checks of arguments at the edge. Every comparison is written so that NaN fails it."""

import difflib
from collections.abc import Collection
from numbers import Integral, Real
from os import PathLike
from pathlib import Path

from fedpac.errors import InputError


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"{name} must be a number, not {value!r}.")
    return float(value)


def fraction(name: str, value: object) -> float:
    """Return a number that lies strictly between 0 and 1."""
    number = _number(name, value)
    if not 0 < number < 1:
        raise InputError(f"{name} must lie strictly between 0 and 1, not {number:g}.")
    return number


def within(name: str, value: object, low: float, high: float) -> float:
    """Return a number that lies in [low, high]."""
    number = _number(name, value)
    if not low <= number <= high:
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {number:g}.")
    return number


def whole(name: str, value: object, low: int, high: int) -> int:
    """Return an integer that lies in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")
    return int(value)


def path(name: str, value: object) -> Path:
    if not isinstance(value, str | PathLike) or value == "":
        raise InputError(f"{name} must be a path, not {value!r}.")
    return Path(value).expanduser()


def unknown(kind: str, value: object, known: Collection[str]) -> InputError:
    """Build the error for a name that is not among the known ones."""
    close = difflib.get_close_matches(str(value).lower(), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"Unknown {kind} {value!r}.{hint} Choose from: {', '.join(known)}.")


def choice(kind: str, value: object, known: Collection[str]) -> str:
    """Return a name that is among the known ones."""
    if not isinstance(value, str) or value not in known:
        raise unknown(kind, value, known)
    return value


def unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """For `json.loads`, which would let the last of two equal keys win."""
    fields: dict[str, object] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {key!r} stands twice")
        fields[key] = value
    return fields

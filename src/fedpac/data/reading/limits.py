"""The most that FedPAC reads. `docs/data.md` states these limits."""

from fedpac.errors import TooLargeError

MOST = {
    "bytes": 4_000_000_000,  # Of one file, as stored and once unpacked.
    "rows": 20_000_000,
    "columns": 20_000,
    "values": 500_000_000,  # Rows times columns, or images times pixels times channels.
    "cells": 50_000_000,  # Of a sheet, which is held whole and as Python objects.
    "pixels": 4096 * 4096,  # Of one image.
    "categories": 10_000,
    "classes": 100,
    "sites": 1_000,
}


def require(what: str, unit: str, count: int, cure: str = "Bring a sample of it.") -> None:
    if count > MOST[unit]:
        raise TooLargeError(f"{what} has more than {MOST[unit]:,} {unit}, which is the limit. {cure}")


def require_table(what: str, rows: int, columns: int) -> None:
    require(what, "rows", rows)
    require(what, "columns", columns, "Bring fewer.")
    require(what, "values", rows * columns)

"""Which of a table's columns leak. `docs/encoding.md` explains each field."""

from typing import Literal

from pydantic import PositiveInt

from fedpac.sections import Section, Share


class ColumnLeakage(Section):
    """An estimate with no bound. It names a column and a class, and holds no value of any record."""

    name: str
    kind: Literal["numeric", "date", "categorical"]
    leakage: Share  # Of the blind guess's error on this column, what the attack removes.
    worst_class: str | None  # Whose records the figures are for. None for the server, which is scored on all.
    records: PositiveInt  # How many attacked records lie behind the figures.
    right: Share | None  # How often the attack names the category. None for numbers and dates.
    blind_right: Share | None

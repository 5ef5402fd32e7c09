"""An evaluation as readers see it."""

import math
import textwrap
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context
from typing import TYPE_CHECKING

from fedpac.theory.wording import CONDITIONS, STATUSES, Relation

if TYPE_CHECKING:
    from fedpac.theory.evaluation import Evaluation, Form

_ROUNDING = {"at most": ROUND_CEILING, "above": ROUND_CEILING, "at least": ROUND_FLOOR, "equal to": ROUND_HALF_EVEN}
_VERDICTS = {False: "fails", None: "unknown", True: "holds"}


def _rounded(value: float, digits: int, relation: Relation) -> str:
    number = Context(prec=digits, rounding=_ROUNDING[relation]).create_decimal(repr(value))
    return f"{float(number):,.{max(digits, 7)}g}" if math.isfinite(number) else f"{number:g}"


def number(form: "Form") -> str | None:
    """A form's value, rounded so that it claims no more than it does exactly. None where it has no value."""
    if form.value is not None:
        return _rounded(form.value, 5, form.relation)
    return None if form.log10 is None else f"10^{_rounded(form.log10, 6, form.relation).replace(',', '')}"


def _outcome(form: "Form") -> str:
    shown = number(form)
    return f"{form.relation} {shown}" if shown else "without a figure: it is undefined, or too large to hold"


def describe(found: "Evaluation") -> str:
    """The status comes first, so that nobody reads a figure before knowing whether it applies."""
    paragraphs = [f"{found.statement}: {found.status.replace('_', ' ')}. {STATUSES[found.status]}"]
    if found.status != "infeasible":
        paragraphs.append(f"By its formula, {found.quantity} is {_outcome(found)}.")
    if corrected := found.corrected:
        outcome, status = _outcome(corrected), corrected.status.replace("_", " ")
        paragraphs.append(f"Corrected, it is {outcome} ({status}): {corrected.formula}.")
    if found.measured is not None:
        paragraphs.append(f"Measured: {found.measured:.5g}.")
    lines = [textwrap.fill(paragraph, 100) for paragraph in (*paragraphs, found.note)]
    conditions = [
        f"  {verdict:<9}{CONDITIONS.get(name, name)}"
        for truth, verdict in _VERDICTS.items()
        for name, holds in found.preconditions.items()
        if holds is truth
    ]
    return "\n".join([*lines, "", "Preconditions:", *conditions])

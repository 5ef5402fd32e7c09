"""What a user should know about their input before trusting any verdict on it."""

import math
from collections.abc import Iterator

import numpy as np

from fedpac.api.recipe import Recipe
from fedpac.data.split import split
from fedpac.results.integrity import contradiction
from fedpac.results.kinds import Plan

_RARE_CLASS = 0.2  # Of an even share.
_MANY_COPIES = 0.05


def _made_on_other_records(plan: Plan, recipe: Recipe) -> bool:
    """The same records would give the same counts and the same encoding."""
    ours = split(recipe.dataset, plan.seeds.split)[0].encoding.apply(recipe.dataset)
    same_count = (plan.scope.pool_records, plan.scope.test_records) == (len(recipe.data.pool), len(recipe.test))
    return not (same_count and np.allclose(ours, plan.encoding.apply(recipe.dataset), atol=1e-5))


def notices(recipe: Recipe) -> Iterator[str]:
    pool = recipe.data.pool
    shares = np.bincount(pool.labels) / len(pool)
    if recipe.metric == "error" and shares.min() < _RARE_CLASS / len(shares):
        yield (
            f"Class {recipe.dataset.classes[int(shares.argmin())]!r} is only {shares.min():.1%} of the pool, so a "
            "model that ignores it still has a low error. Consider --metric balanced-error."
        )
    known = {row.tobytes() for row in pool.features}
    if (copies := np.mean([row.tobytes() in known for row in recipe.test.features])) > _MANY_COPIES:
        yield (
            f"{copies:.0%} of the test records also stand in the pool. If they are copies and not different people, "
            "the utility bound is too kind, and a copied person leaks more than is shown."
        )
    if recipe.delta * len(pool) >= 1:
        yield (
            f"A delta of {recipe.delta:g} allows about {math.floor(recipe.delta * len(pool))} of the pool's "
            f"{len(pool):,} records to be given away outright. Choose one well under {1 / len(pool):.1g}."
        )
    if recipe.plan and _made_on_other_records(recipe.plan, recipe):
        yield "The plan was made on other records than these, so its certificate does not cover them."
    if recipe.plan and (fault := contradiction(recipe.plan)):
        yield f"The plan was edited, and its certificate is void: {fault}."

"""Confidence bounds on an attacker's leakage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedpac.attacks.suite import Suite
from fedpac.auditing.bench import Bench
from fedpac.auditing.scoring import Values
from fedpac.auditing.trials import Trials, run_trials
from fedpac.sections import ClassLeakage, Control, InformedLeakage, Leakage, ServerLeakage
from fedpac.seeds import Seed
from fedpac.stats import betting
from fedpac.training.federation import Setting

_BATCH = 8


@dataclass(frozen=True, eq=False)
class Evidence:
    """One attacker's trials on one setting. Their number is planned before the first is run."""

    bench: Bench
    setting: Setting
    suite: Suite
    seed: Seed
    planned: int
    parts: tuple[Trials, ...] = ()

    @property
    def trials(self) -> Trials:
        return Trials.join(self.parts)

    def _extended(self, count: int, classes: tuple[int, ...] = ()) -> "Evidence":
        done = sum(len(part) for part in self.parts)
        more = range(done, min(done + count, self.planned))
        part = run_trials(self.bench, self.setting, replace(self.suite, classes=classes), self.seed, more)
        return replace(self, parts=(*self.parts, part))

    def in_full(self) -> "Evidence":
        """All the planned trials, on every class."""
        return self._extended(self.planned)

    def until_decided(self, cap: float) -> "Evidence":
        """Stop attacking a group once it is shown to be under the cap, and stop altogether once one is
        shown to be over it. The bound holds at every step, so it allows both."""
        batch = max(_BATCH, 2 * self.bench.engine.workers, self.planned // 32)
        evidence = self._extended(batch)
        while len(evidence.trials) < self.planned and not evidence.exceeds(cap):
            undecided = tuple(np.flatnonzero(evidence.uppers() > cap).tolist())
            if not undecided:
                break
            evidence = evidence._extended(batch, undecided)
        return evidence

    def uppers(self) -> Values:
        """One bound per group. All must hold, so they need not share α. None lies under its own mean."""
        return np.array(
            [
                max(
                    float(betting.upper_bounds(scores, self.bench.alpha, self.planned)),
                    scores.sum() / max(len(scores), 1),
                )
                for scores in self.trials.by_group()
            ]
        )

    def holds(self, cap: float) -> bool:
        return bool(self.uppers().max() <= cap)

    def exceeds(self, cap: float) -> bool:
        """Whether some group is shown to leak more. Any group may show it, so here they do share α."""
        groups = self.trials.by_group()
        level = self.bench.alpha / len(groups)
        return any(betting.p_value(1 - scores, 1 - max(cap, 1e-12), level, self.planned) <= level for scores in groups)


def _summary(evidence: Evidence) -> ServerLeakage | InformedLeakage:
    trials, uppers = evidence.trials, evidence.uppers()
    shared = {
        "mean": trials.means().max(),
        "upper": uppers.max(),
        "trials": len(trials),
        "exposed": trials.exposed_share(),
        "members": evidence.suite.members,
        "blind_guess": evidence.suite.blind.kind,
    }
    if evidence.suite.attacker == "server":
        return ServerLeakage.model_validate(shared | {"floor": trials.floor.mean()})
    by_class = {
        name: ClassLeakage(mean=scores.mean() if len(scores) else None, upper=upper, trials=len(scores))
        for name, scores, upper in zip(evidence.bench.data.encoding.classes, trials.by_group(), uppers, strict=True)
    }
    return InformedLeakage.model_validate(shared | {"by_class": by_class})


_CIPHERTEXT_ONLY = ServerLeakage(
    mean=0, upper=0, trials=0, exposed=0, floor=0, members=(), blind_guess=None, by_assumption=True
)


def summarise(evidence: Sequence[Evidence], control: Control, is_encrypted: bool = False) -> Leakage:
    """The mean and the bound are each the worse of the attackers'."""
    summaries = [*map(_summary, evidence), *([_CIPHERTEXT_ONLY] if is_encrypted else [])]
    worse = max(summaries, key=lambda each: each.upper)
    return Leakage(
        mean=max(each.mean for each in summaries),
        upper=worse.upper,
        trials=worse.trials,
        server=next((each for each in summaries if isinstance(each, ServerLeakage)), None),
        informed=next((each for each in summaries if isinstance(each, InformedLeakage)), None),
        control=control,
    )

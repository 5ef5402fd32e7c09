"""The pilot's search for the least noise that meets the leakage cap with a margin."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from fedpac.attacks.suite import Suite
from fedpac.auditing.bench import Bench
from fedpac.auditing.run import is_factored
from fedpac.auditing.selection import contenders, pilot_trials
from fedpac.auditing.trials import Trials, run_trials
from fedpac.planning.families import LARGEST_STRENGTH, strength_of, with_strength
from fedpac.planning.goal import MOST_TRIALS, Goal
from fedpac.rounding import round_up
from fedpac.seeds import Seed
from fedpac.training.setting import Setting

AIM = 0.8  # The share of the cap that the mean leakage should come to.
_AIM_OVER_FLOOR = 0.7  # The share of the way from the server's floor to the cap, where that is more.
_REACH = 25  # The most that one search lowers the noise by.
_CLOSE_ENOUGH = (0.93, 1.03)
_NEARLY = 1.15
_LARGEST_STEP = 4.0
_MOST_STEPS = 6
_SPARE_TRIALS = 5  # The pilot's margin is itself an estimate, and trials that are not needed are not run.
_FEWEST_TRIALS = 32
_FIRST_LOOK = 24
_COSTLY_SHARE = 1 / 3  # Of the usual pilot trials, where the observation must be written out.


@dataclass(frozen=True, eq=False)
class Probe:
    """One attacker on one candidate, for a few pilot trials."""

    suite: Suite
    setting: Setting
    usual_trials: int

    def run(self, bench: Bench, seed: Seed) -> Trials:
        is_cheap = self.suite.attacker == "server" or is_factored(self.setting)
        usual = self.usual_trials if is_cheap else math.ceil(_COSTLY_SHARE * self.usual_trials)
        return run_trials(
            bench, self.setting, self.suite, seed, range(pilot_trials(self.suite.attacker, self.setting, usual))
        )

    def focused(self, bench: Bench, seed: Seed) -> "Probe":
        """Leave out the classes that a first look shows to be far from the worst, which saves most of the time."""
        if self.suite.attacker == "server":
            return self
        look = replace(self, usual_trials=_FIRST_LOOK).run(bench, seed)
        return replace(self, suite=replace(self.suite, classes=contenders(look)))


def _pressure(trials: Trials, cap: float) -> float:
    """The leakage over what it should come to. No noise removes the floor, so the aim stays above it."""
    floor = float(trials.floor.mean())
    return float(trials.means().max(initial=1e-4)) / max(
        1e-6, AIM * cap, floor + _AIM_OVER_FLOOR * (cap - floor), 1.1 * floor
    )


def _solve(run: Callable[[float], Trials], cap: float, start: float, least: float) -> float:
    """A secant search on log scales. Return the least strength tried whose pressure is low enough.

    Where none is, more noise may not have helped, so return the least that did nearly as well as any.
    """
    seen: dict[float, float] = {}
    strength, slope, most = max(start, least), 0.8, LARGEST_STRENGTH
    while strength not in seen and len(seen) < _MOST_STEPS:
        seen[strength] = _pressure(run(strength), cap)
        if _CLOSE_ENOUGH[0] <= seen[strength] <= _CLOSE_ENOUGH[1]:
            break
        if len(seen) > 1:
            (before, was), (now, found) = list(seen.items())[-2:]
            slope = min(max(-math.log(found / was) / math.log(now / before), 0.2), 3.0)
        reach = math.log(_LARGEST_STEP)
        step = math.exp(min(max(math.log(seen[strength] / 0.99) / slope, -reach), reach))
        strength = min(max(round_up(strength * step), least), most)
    enough = _CLOSE_ENOUGH[1] if min(seen.values()) <= _CLOSE_ENOUGH[1] else _NEARLY * min(seen.values())
    return min(tried for tried in seen if seen[tried] <= enough)


def calibrate(
    bench: Bench, goal: Goal, setting: Setting, probes: Sequence[Probe], seed: Seed
) -> tuple[Setting, list[Trials]]:
    """The setting with the noise at which every probe meets its aim, and each probe's trials at its own noise.

    The last probe searches freely. The others only raise its answer, which they seldom need to.
    """
    if not goal.family.searches_noise:
        return setting, [probe.run(bench, seed) for probe in probes]

    def run(probe: Probe, strength: float) -> Trials:
        resized = goal.resized(with_strength(setting, strength), probe.setting.client.samples)
        return replace(
            probe, setting=replace(resized, learning_rate=probe.setting.learning_rate, target=probe.setting.target)
        ).run(bench, seed)

    strength = strength_of(setting)
    least = strength_of(goal.within_epsilon(with_strength(setting, round_up(strength / _REACH))))
    pilots: list[Trials] = []
    for probe in reversed(probes):
        tried = cache(partial(run, probe))
        strength = least = _solve(tried, goal.caps.max_leakage, strength, least)
        pilots.insert(0, tried(strength))
    return with_strength(setting, strength), pilots


def trials_needed(suite: Suite, pilot: Trials, cap: float, alpha: float) -> int:
    """How many trials the slowest group should need to show that it is under the cap, with some to spare."""
    needed = 0.0
    groups = pilot.by_group()
    for scores in [groups[label] for label in suite.classes or pilot.groups]:
        if not len(scores):
            return MOST_TRIALS
        slack = cap - float(scores.mean())
        if slack <= 0:
            return 2 * _FEWEST_TRIALS  # No number will do. This many show by how much the cap is missed.
        moment = slack**2 + float(scores.var())
        bet = min(slack / moment, 0.9 / (1 - cap))
        growth = (bet * slack - bet**2 * moment / 2) * len(scores) / len(pilot)
        needed = max(needed, math.log(1 / alpha) / growth)
    return min(max(8 * math.ceil(_SPARE_TRIALS * needed / 8), _FEWEST_TRIALS), MOST_TRIALS)

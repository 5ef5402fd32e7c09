"""The pilot: cheap, with no guarantee. It orders the candidates and fixes how they will be tested."""

from dataclasses import dataclass, replace

import torch

from fedpac.attacks.suite import Suite
from fedpac.auditing.bench import Bench
from fedpac.auditing.selection import choose_suite, core_suite
from fedpac.errors import DivergedError
from fedpac.planning.goal import Goal
from fedpac.planning.noise import Probe, calibrate, gaussian_of, trials_needed, with_multiplier
from fedpac.planning.samples import Forecaster
from fedpac.protections.gaussian import CLIP_RANGE, Gaussian
from fedpac.randomness import TrialStreams
from fedpac.sections import Attacker
from fedpac.seeds import Seed
from fedpac.training.federation import Setting
from fedpac.training.tuning import usual_learning_rate

_CLIP_SHARES = (0.4, 0.8, 0.15)  # Of the median gradient norm before training. The first is the start.
_FIRST_MU = 2.2  # The noise starts where the whole run is about this μ-GDP.
_FIRST_COUNT = 100
_ROUGH_TRIALS = {"server": 2, "informed": 24}
_CAREFUL_TRIALS = {"server": 8, "informed": 96}
_SAME_NOISE = 1.5  # Members chosen at one multiplier are trusted within this factor of it.
_MOST_PASSES = 3


@dataclass(frozen=True, eq=False)
class Proposal:
    """Fixed before any evidence is drawn."""

    ladder: list[Setting]  # Safest first.
    tests: list[tuple[Suite, int]]  # Each attacker, with its planned number of trials.


def _median_gradient_norm(bench: Bench, setting: Setting, seed: Seed) -> float:
    network = setting.client.network
    weights = network.initial(TrialStreams(seed, [0], bench.engine.device))
    return float(torch.median(network.backpropagate(weights, *bench.prior.population).gradients.squared_norms) ** 0.5)


def _choose_clip(bench: Bench, goal: Goal, recipe: Setting, forecast: Forecaster, seed: Seed) -> Setting:
    """Give each clip the noise that it needs and a rate that suits it, and keep the one that loses least."""
    norm = _median_gradient_norm(bench, recipe, seed.child("norm"))
    clips = [min(max(float(f"{share * norm:.1g}"), CLIP_RANGE[0]), CLIP_RANGE[1]) for share in _CLIP_SHARES]
    multiplier = max(round(recipe.rounds**0.5 / _FIRST_MU, 1), goal.least_multiplier)
    first_count = min(_FIRST_COUNT, forecast.most_samples(recipe))
    start = recipe.with_client(samples=first_count, protection=Gaussian(clips[0], multiplier))
    if goal.tune_rate:
        start = replace(start, learning_rate=usual_learning_rate(start.client.protection))
    start = forecast.rough_count(start)
    attacker = goal.attackers[-1]  # The informed one, where it takes part.
    probe = Probe(core_suite(bench, start, attacker, seed), start, _ROUGH_TRIALS[attacker]).focused(
        bench, seed.child("clip")
    )
    tried, failure = [], None
    for clip in clips:
        setting = start.with_client(protection=Gaussian(clip, multiplier))
        if goal.tune_rate:
            setting = forecast.tuned(replace(setting, learning_rate=start.learning_rate * clips[0] / clip))
        try:
            multiplier, _ = calibrate(bench, goal, [replace(probe, setting=setting)], seed.child("clip"))
        except DivergedError as error:
            failure = error
        else:
            tried.append(forecast(with_multiplier(setting, multiplier)))
    if failure and not tried:
        raise failure
    return min(tried, key=lambda each: each.loss.mean + each.loss.upper).setting


def _probed(attacker: Attacker, ladder: list[Setting]) -> list[Setting]:
    """The server's leakage changes with m, so it is probed at both ends. The informed one's hardly does."""
    return list(dict.fromkeys([ladder[0], ladder[-1]])) if attacker == "server" else [ladder[len(ladder) // 2]]


def _choose_members(bench: Bench, goal: Goal, ladder: list[Setting], attacker: Attacker, seed: Seed) -> Suite:
    """Beside the informed attacker, who knows more, the server is only tried where it is strongest."""
    settings = _probed(attacker, ladder)
    return choose_suite(bench, settings[-1:] if "informed" in goal.attackers else settings, attacker, seed)


def run_pilot(bench: Bench, goal: Goal, recipe: Setting, forecast: Forecaster, seed: Seed) -> Proposal:
    progress = bench.engine.progress
    progress.stage("Pilot: the clip and the learning rate")
    setting = _choose_clip(bench, goal, recipe, forecast, seed)
    ladder = forecast.ladder(setting)
    for _ in range(_MOST_PASSES):
        progress.stage("Pilot: the strongest attacks")
        suites = [_choose_members(bench, goal, ladder, each, seed) for each in goal.attackers]
        progress.stage("Pilot: the noise and the sample count")
        probes = [
            Probe(suite, rung, _CAREFUL_TRIALS[suite.attacker]).focused(bench, seed.child("noise"))
            for suite in suites
            for rung in _probed(suite.attacker, ladder)
        ]
        multiplier, pilots = calibrate(bench, goal, probes, seed.child("noise"))
        moved = multiplier / gaussian_of(setting).multiplier
        setting = with_multiplier(setting, multiplier)
        ladder = forecast.ladder(setting)
        if 1 / _SAME_NOISE <= moved <= _SAME_NOISE:
            break
    else:  # The noise never settled, so the members were chosen for another setting than the last.
        suites = [_choose_members(bench, goal, ladder, each, seed) for each in goal.attackers]
    needed = dict.fromkeys(goal.attackers, 0)
    for probe, pilot in zip(probes, pilots, strict=True):
        count = trials_needed(probe.suite, pilot, goal.caps.max_leakage, bench.alpha)
        needed[probe.suite.attacker] = max(needed[probe.suite.attacker], count)
    return Proposal(ladder, [(suite, goal.trials or needed[suite.attacker]) for suite in suites])

"""Check that the attacks work at all, because a failed attack is never evidence of privacy."""

from collections.abc import Collection
from dataclasses import replace

from fedpac.attacks.suite import FOR_CLEAN_UPLOADS, GAUSSIAN_PRIOR
from fedpac.auditing.bench import Bench
from fedpac.auditing.selection import core_suite, pilot_trials
from fedpac.auditing.trials import Trials, run_trials
from fedpac.protections.chain import UNPROTECTED
from fedpac.sections import LEAST_CONTROL, LEAST_SERVER_LEAD, Attacker, Control
from fedpac.seeds import Seed
from fedpac.training.federation import Setting
from fedpac.training.tuning import tune_learning_rate, usual_learning_rate

_TRIALS = 8


def unprotected(bench: Bench, setting: Setting, seed: Seed) -> Setting:
    """The same recipe without protection. It gets its own rate, as one that suits a clip can diverge."""
    if setting.client.protection == UNPROTECTED:
        return setting
    bare = setting.with_client(protection=UNPROTECTED)
    bare = replace(bare, learning_rate=usual_learning_rate(bare.client))
    return tune_learning_rate(bench.engine, bare, bench.data, bench.metric, seed)


def run_control(bench: Bench, bare: Setting, attackers: Collection[Attacker], seed: Seed) -> Control:
    def attack(attacker: Attacker, members: tuple[str, ...]) -> Trials:
        suite = replace(core_suite(bench, bare, attacker, seed), members=members)
        return run_trials(bench, bare, suite, seed, range(pilot_trials(attacker, bare, _TRIALS)))

    # The descent alone: the closed form is exact here, and would hide that the search under noise is broken.
    informed = float(attack("informed", (GAUSSIAN_PRIOR,)).means().min())
    lead = None
    if list(attackers) == ["server"]:
        server = attack("server", FOR_CLEAN_UPLOADS["server"])
        lead = float(server.means()[0] - server.floor.mean())
    passed = informed >= LEAST_CONTROL and (lead is None or lead >= LEAST_SERVER_LEAD)
    return Control(passed=passed, informed=informed, server_over_floor=lead)

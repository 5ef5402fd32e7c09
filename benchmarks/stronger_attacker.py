"""Does a certificate survive ten times the attack's budget, twice the auxiliary records, and every member?

python benchmarks/stronger_attacker.py [digits] [adult] [--plans FOLDER]

The extra auxiliary records come from the test part, which no client holds. The blind guess gets them too.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from studies import KEYWORDS, attackers_of, header, reopened, row, source

import fedpac
from fedpac.attacks.suite import SUITES
from fedpac.auditing.selection import contenders, usable
from fedpac.auditing.trials import run_trials
from fedpac.data.split import Records

BUDGET = 10
TRIALS = {"server": 4, "informed": 128}
TRIALS_OF_EVERY_MEMBER = {"server": 2, "informed": 48}


def with_more_auxiliary(bench, test):
    known = bench.data.auxiliary
    more = test.select(np.arange(len(known)))
    both = Records(np.concatenate([known.features, more.features]), np.concatenate([known.labels, more.labels]))
    return replace(bench, data=replace(bench.data, auxiliary=both), folds=()).knowing_others()


def worst(trials, member=None):
    """The worst class's mean, and its standard error."""
    scores = max((each for each in trials.by_group(member) if len(each)), key=np.mean)
    return scores.mean(), scores.std(ddof=1) / np.sqrt(len(scores))


def attack(job, suite):
    """Every condition attacks the same fresh runs."""
    setting, seed = job.recipe.setting, job.seed("stronger attacker")
    wiser, longer = with_more_auxiliary(job.bench, job.recipe.inputs.test), replace(suite, budget=BUDGET * suite.budget)
    conditions = {
        "as certified": (job.bench, suite),
        "10 times the budget": (job.bench, longer),
        "twice the auxiliary records": (wiser, suite),
        "both": (wiser, longer),
    }
    found = {}
    for name, (bench, each) in conditions.items():
        found[name] = worst(trials := run_trials(bench, setting, each, seed, range(TRIALS[suite.attacker])))
    members = usable(SUITES[suite.attacker], wiser, setting, suite.attacker)
    everyone = replace(longer, members=members, classes=contenders(trials))
    trials = run_trials(wiser, setting, everyone, seed, range(TRIALS_OF_EVERY_MEMBER[suite.attacker]))
    found["both, the best of all members"] = max(worst(trials, member) for member in range(len(members)))
    found["both, and the truth picks among all members"] = worst(trials)
    return found


def main(names, plans):
    print(header("data", "cap", "attack", "server", "informed", "cap broken"))
    for name in names:
        data = source(name)
        plan = fedpac.Plan.load(plans / name) if plans else fedpac.plan(data, quiet=True, **KEYWORDS[name])
        with reopened(data, plan) as job:
            found, cap = [attack(job, suite) for suite in attackers_of(plan)], plan.caps.max_leakage
        for condition in found[0]:
            figures = [each[condition] for each in found]
            cells = (f"{mean:.3f} ± {error:.3f}" for mean, error in figures)
            row(name, cap, condition, *cells, "yes" if max(figures)[0] > cap else "no")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["digits", "adult"])
    parser.add_argument("--plans", type=Path, help="take the plans that plan_profile.py --out saved there")
    main(**vars(parser.parse_args()))

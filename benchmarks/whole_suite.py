"""What a digits plan leaks to every member at once, beside the members that its pilot kept.

python benchmarks/whole_suite.py fedpac-out/plan
"""

import sys
from dataclasses import fields, replace

import fedpac
from fedpac.api.inputs import Sources
from fedpac.api.job import start_job
from fedpac.api.recipe import Wishes, check_recipe
from fedpac.attacks.suite import SUITES, applicable
from fedpac.auditing.selection import core_suite
from fedpac.auditing.trials import run_trials

TRIALS = {"server": 8, "informed": 200}

if __name__ == "__main__":
    plan = fedpac.Plan.load(sys.argv[1])
    recipe = check_recipe(Sources("digits", {}), Wishes(*[None] * len(fields(Wishes))), 1, plan)
    by_class = [each.mean for each in plan.leakage.informed.by_class.values()]
    with start_job(recipe, "auto", None, quiet=True) as job:
        print("| attacker | trials | best single member | the plan's members | all members |")
        print("| --- | --- | --- | --- | --- |")
        for attacker, measured in plan.leakage.attackers.items():
            names = applicable(SUITES[attacker], job.bench.prior, recipe.setting.client)
            seed = job.seed("whole suite")
            suite = core_suite(job.bench, recipe.setting, attacker, seed)
            suite = replace(suite, members=names, classes=(by_class.index(max(by_class)),))
            scores = run_trials(job.bench, recipe.setting, suite, seed, range(TRIALS[attacker])).member_scores.max(2)
            kept = scores[:, [names.index(name) for name in measured.members]]
            figures = scores.mean(0).max(), kept.max(1).mean(), scores.max(1).mean()
            print(f"| {attacker} | {len(scores)} | " + " | ".join(f"{each:.3f}" for each in figures) + " |")

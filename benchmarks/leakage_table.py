"""What both attackers get from some settings, with `fedpac.audit`.

python benchmarks/leakage_table.py
"""

from studies import header, on_every_core, row, source

import fedpac

TRIALS = 8
SETTINGS = (
    ("digits", 200, "none"),
    ("digits", 100, "gaussian:clip=1,multiplier=0.5"),
    ("digits", 100, "gaussian:clip=1,multiplier=2"),
    ("digits", 8, "topk:keep=0.1"),
    ("adult", 64, "none"),
)


def measure(setting):
    name, samples, protection = setting
    rate = 2 if protection.startswith("gaussian") else None
    keywords = {"samples": samples, "protection": protection, "learning_rate": rate, "trials": TRIALS}
    return [
        f"{each.mean:.3f}" for each in fedpac.audit(source(name), quiet=True, **keywords).leakage.attackers.values()
    ]


if __name__ == "__main__":
    print(header("data", "records", "protection", "server", "informed"))
    for (name, samples, protection), means in zip(SETTINGS, on_every_core(measure, SETTINGS), strict=True):
        row(name, samples, f"`{protection}`", *means)
